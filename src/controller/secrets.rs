//! Fetches a secret's value from one of a controller's `secret_backends`. Nothing is kept.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{HOST, LOCATION, RETRY_AFTER};
use http::{HeaderValue, Request, Response, StatusCode};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};

use super::Backend;
use super::fair_queue::{FairQueue, Tenant};
use super::upstream::Upstream;
use crate::config::{Controller, SpaceUse};
use crate::dial::{self, Attempt, Backoff, Failure, Pace, Route, race};
use crate::juju::secret_backend::{BackendTls, SecretRequest, Url};
use crate::keys::tls;
use crate::net::http::{Client, Error};
use crate::net::{Host, HostPort, Stream};
use crate::telemetry::{Reason, Refusal};

/// Kubernetes holds at most 1 MiB in a Secret, which base64 makes a third longer.
const MAX_BODY: usize = 2 << 20;
/// For each backend, so that a silent backend holds up no other.
const MAX_IN_FLIGHT: usize = 32;
/// For DNS, TCP and TLS each, so that the operator is told which stage was silent.
const STAGE_TIMEOUT: Duration = Duration::from_secs(8);
/// Between attempts on the IPs of one name.
const STAGGER: Duration = Duration::from_millis(150);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// How often a refused or broken connection is tried, as by Vault's client.
const CONNECTION_TRIES: u32 = 3;

/// The fetches in flight, by the address that is dialled.
#[derive(Default)]
pub struct SecretFetcher(Mutex<HashMap<HostPort, Arc<FairQueue<MAX_IN_FLIGHT>>>>);

/// Asks until the answer is final or `deadline` is near. A refusal is for the operator, and holds no
/// credential or value.
pub async fn fetch(
    backend: &Backend,
    tenant: &Tenant,
    request: &SecretRequest,
    deadline: Instant,
) -> Result<(StatusCode, Vec<u8>), Refusal> {
    let failed = |detail: String| Refusal::new(Reason::SecretFetchFailed, detail);
    let (mut url, mut redirects, mut broken) = (request.url.clone(), 0, 0);
    let (mut backoff, mut latest) = (Backoff::new(FIRST_PAUSE, LONGEST_PAUSE), None);
    loop {
        let (controller, address) = (backend.rules().controller.clone(), &url.address);
        let listed = controller.secret_backend(address);
        let listed =
            listed.ok_or_else(|| failed(format!("led to {address}, which is not in secret_backends")))?;
        let queue = backend.secrets.0.lock().entry(listed.dial.clone()).or_default().clone();
        let share = queue.paced_share(tenant, deadline).await?;
        let ask = async {
            let _held = (share, queue.turn(tenant).await);
            // Boxed, so that a fetch that waits takes little memory.
            let stream = Box::pin(connect(&controller, &backend.upstream, &listed.dial)).await?;
            Box::pin(get(stream, &url, request)).await
        };
        let Ok(answer) = timeout_at(deadline, ask).await else {
            return latest.unwrap_or_else(|| Err(failed(format!("{address}: no answer within 10s"))));
        };
        let (outcome, least_pause) = match answer {
            Ok(response) if response.status().is_redirection() && redirects < request.max_redirects => {
                (url, redirects) = (redirect(&response, &url).map_err(failed)?, redirects + 1);
                continue;
            }
            Ok(response) => {
                let pause = retry_after(&response);
                let body = if response.status().is_success() { response.body().to_vec() } else { Vec::new() };
                (Ok((response.status(), body)), pause)
            }
            Err(error) => {
                broken += 1;
                let may_pass = error.is::<hyper::Error>()
                    || error.downcast_ref().is_some_and(|failure: &Failure| !failure.cause.is_tls());
                let pause = (may_pass && broken < CONNECTION_TRIES).then_some(Duration::from_secs(1));
                (Err(failed(format!("{address}: {error}"))), pause)
            }
        };
        match least_pause.map(|least| least.max(backoff.next_pause())) {
            Some(pause) if pause < deadline.saturating_duration_since(Instant::now()) => {
                latest = Some(outcome);
                sleep(pause).await;
            }
            _ => return outcome,
        }
        (url, redirects) = (request.url.clone(), 0);
    }
}

/// The least pause before a response is asked for again, or `None` if it is final. Juju makes the token and its
/// Role in the very call that hands them out, so a denial can be early. Vault's 412 is a standby that lags.
fn retry_after(response: &Response<Bytes>) -> Option<Duration> {
    let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    matches!(response.status().as_u16(), 401 | 403 | 412 | 429 | 500 | 502..)
        .then(|| Duration::from_secs(seconds.unwrap_or(0)))
}

fn redirect(response: &Response<Bytes>, from: &Url) -> Result<Url, String> {
    let location = response.headers().get(LOCATION).and_then(|location| location.to_str().ok());
    match location.and_then(|location| from.join(location)) {
        Some(next) if next.has_tls || !from.has_tls => Ok(next),
        Some(_) => Err(format!("{} redirected from TLS to plain HTTP", from.address)),
        None => Err(format!("{} redirected to neither a URL nor a path from its root", from.address)),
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

async fn get(stream: Stream, url: &Url, secret: &SecretRequest) -> Result<Response<Bytes>, Error> {
    let mut client = if url.has_tls {
        let BackendTls { ca, server_name, client } = secret.tls.clone();
        let name = tls::name_of(server_name.as_ref().unwrap_or(&url.address.host));
        // The system's roots may have to be read from disk.
        let config = tokio::task::spawn_blocking(move || {
            tls::backend_config(&ca, client.as_ref().map(|(certificate, key)| (&**certificate, key.expose())))
        });
        Client::over(dial::tls(stream, config.await??, name, STAGE_TIMEOUT).await?).await?
    } else {
        Client::over(stream).await?
    };
    let mut request = Request::default();
    *request.uri_mut() = url.path.clone().into();
    *request.headers_mut() = secret.headers.clone();
    request.headers_mut().insert(HOST, HeaderValue::try_from(&url.host)?);
    client.send(request, MAX_BODY).await
}
