//! Fetches a secret's value from one of a controller's `secret_backends`. Nothing is kept.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use http::header::{HOST, LOCATION};
use http::{HeaderValue, Request, Response, StatusCode};
use parking_lot::Mutex;

use super::upstream::Upstream;
use crate::config::{CaCert, Controller, SpaceUse};
use crate::dial::{self, Attempt, LifoSemaphore, Pace, QueueTime, Route, race};
use crate::juju::secret_backend::{BackendTls, Origin, SecretRequest};
use crate::keys::tls;
use crate::net::http::{Client, Error};
use crate::net::{Host, HostPort, Stream};

/// Kubernetes holds at most 1 MiB in a Secret, which base64 makes a third longer.
const MAX_BODY: usize = 2 << 20;
/// For each backend, so that a silent one holds up no other.
const MAX_IN_FLIGHT: usize = 32;
/// For DNS, TCP and TLS each, so that the operator is told which one was silent.
const STAGE_TIMEOUT: Duration = Duration::from_secs(8);
/// Between attempts on the IPs of one name.
const STAGGER: Duration = Duration::from_millis(150);

/// The fetches in flight, by listed backend.
#[derive(Default)]
pub struct SecretFetcher(Mutex<HashMap<HostPort, LifoSemaphore>>);

impl SecretFetcher {
    /// The caller sets the deadline. An error is for the operator, and holds no credential or value.
    pub async fn fetch(
        &self,
        controller: &Controller,
        upstream: &Upstream,
        request: &SecretRequest,
    ) -> Result<(StatusCode, Vec<u8>), String> {
        let ask = async |origin: &Origin| {
            let address = &origin.address;
            let listed = controller.secret_backend(address);
            let listed =
                listed.ok_or_else(|| format!("led to {address}, which is not in secret_backends"))?;
            let semaphore = self.0.lock().entry(listed.clone()).or_default().clone();
            let _permit = semaphore.take(MAX_IN_FLIGHT, &QueueTime::default()).await;
            let answer = async { get(connect(controller, upstream, listed).await?, origin, request).await };
            Box::pin(answer).await.map_err(|error| format!("{address}: {error}"))
        };
        let mut response = ask(&request.origin).await?;
        if let Some(next) = redirect(&response, &request.origin)? {
            drop(response);
            response = ask(&next).await?;
        }
        Ok((response.status(), response.into_body().into()))
    }
}

/// Only the origin is taken from `Location`: a Vault standby names the active node, and the same path.
fn redirect(response: &Response<Bytes>, from: &Origin) -> Result<Option<Origin>, String> {
    if !response.status().is_redirection() {
        return Ok(None);
    }
    let location = response.headers().get(LOCATION).and_then(|location| location.to_str().ok());
    match location.filter(|url| url.contains("://")).and_then(Origin::split) {
        Some((next, _)) if next.has_tls || !from.has_tls => Ok(Some(next)),
        Some(_) => Err(format!("{} redirected from TLS to plain HTTP", from.address)),
        None => Err(format!("{} redirected to no other server", from.address)),
    }
}

/// By the way that leads to the controller, and never into its `never` spaces.
async fn connect(controller: &Controller, upstream: &Upstream, address: &HostPort) -> Result<Stream, Error> {
    let dialer = upstream.dialer();
    let is_barred = |route: &Route| {
        let mut barred = controller.spaces.iter().filter(|space| space.usage == SpaceUse::Never);
        matches!(route.target.host, Host::Ip(ip) if barred.any(|space| space.cidrs.contains(ip)))
    };
    let mut routes = dial::within(STAGE_TIMEOUT, dial::Stage::Dns, dialer.routes(address)).await?;
    routes.retain(|route| !is_barred(route));
    let attempt = |number: usize| {
        Some(Attempt::new((), STAGGER, dialer.connect(&routes.get(number)?.target, STAGE_TIMEOUT)))
    };
    match race(Pace::Steady, attempt, drop).await {
        Ok(((), stream)) => Ok(stream),
        Err(mut failures) => Err(match failures.pop() {
            Some(((), last)) => last.into(),
            None => r#"it is in a space that has use = "never""#.into(),
        }),
    }
}

async fn get(stream: Stream, origin: &Origin, secret: &SecretRequest) -> Result<Response<Bytes>, Error> {
    let mut client = if origin.has_tls {
        let host = secret.tls.server_name.as_ref().unwrap_or(&origin.address.host);
        let settings = secret.tls.clone();
        // It may read the system's roots from disk.
        let config = tokio::task::spawn_blocking(move || tls_config(&settings)).await??;
        Client::over(dial::tls(stream, config, tls::name_of(host), STAGE_TIMEOUT).await?).await?
    } else {
        Client::over(stream).await?
    };
    let mut request = Request::default();
    *request.uri_mut() = secret.path.clone();
    *request.headers_mut() = secret.headers.clone();
    request.headers_mut().insert(HOST, HeaderValue::try_from(origin.address.to_string())?);
    client.send(request, MAX_BODY).await
}

fn tls_config(settings: &BackendTls) -> Result<std::sync::Arc<rustls::ClientConfig>, Error> {
    let ca = if settings.ca.trim().is_empty() { CaCert::System } else { tls::pinned(&settings.ca)? };
    Ok(match &settings.client {
        Some((certificate, key)) => tls::client_config_as(&ca, certificate, key.expose())?,
        None => tls::client_config(&ca)?,
    })
}
