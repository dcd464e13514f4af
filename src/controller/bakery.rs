//! Asks the controller's macaroon bakery, for the gateway or for a consumer. A consumer's discharge that
//! fails suspends a relation, so it is tried for a long while: the consumer waits without a timeout.

use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use memchr::memmem;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Backend;
use super::fair_queue::Tenant;
use super::routes::HttpResponse;
use super::upgrade;
use crate::controller::upstream::{Node, StatusClass, Upstream};
use crate::juju::macaroon::ThirdPartyCaveat;
use crate::telemetry::{Reason, Refusal};

const MAX_REQUEST_BODY: usize = 16 << 10;
const TIMEOUT: Duration = Duration::from_secs(10);
/// Outlasts a controller's restart. A challenge lives three minutes, so a much later answer is of no use.
const DISCHARGE_TIMEOUT: Duration = Duration::from_secs(150);

/// Before a discharger is asked the same again.
const PAUSE: Duration = Duration::from_millis(500);

const REQUEST_HEADERS: &[&str] =
    &["content-type", "accept", "cookie", "user-agent", "bakery-protocol-version"];
const RESPONSE_HEADERS: &[&str] =
    &["content-type", "set-cookie", "www-authenticate", "bakery-protocol-version"];

/// What a discharger's answer means. The bakery gives HTTP 500 for nearly every error, so only its text tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Issued,
    /// The user may not consume the offer.
    Denied,
    /// The request is at fault, and anyone can send such a request.
    Invalid,
    /// The controller is at fault, as when its database is locked.
    Trouble,
}

impl Outcome {
    pub fn of(answer: &Response<Bytes>) -> Self {
        let says =
            |texts: &[&str]| texts.iter().any(|text| memmem::find(answer.body(), text.as_bytes()).is_some());
        match answer.status().as_u16() {
            200..=299 => Self::Issued,
            _ if says(&["permission denied", "missing permission"]) => Self::Denied,
            408 | 429 => Self::Trouble,
            400..=499 => Self::Invalid,
            _ if says(&["caveat id", "decode", "caveat not recognized", "not valid", "yaml"]) => {
                Self::Invalid
            }
            _ => Self::Trouble,
        }
    }
}

/// A consumer's request as the controller is to get it.
pub async fn outgoing(
    request: Request<Incoming>,
    host: &HeaderValue,
    body_deadline: Instant,
) -> Result<Request<Full<Bytes>>, Refusal> {
    let (head, body) = request.into_parts();
    let body = timeout_at(body_deadline, Limited::new(body, MAX_REQUEST_BODY).collect()).await;
    let body = body.map_err(|_| Refusal::limit(Reason::HandshakeTimeout))?;
    let body =
        body.map_err(|_| Refusal::new(Reason::Malformed, "the request's body is broken or over 16 KiB"))?;

    let mut outgoing = Request::new(Full::new(body.to_bytes()));
    *outgoing.method_mut() = head.method;
    *outgoing.uri_mut() = head.uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
    *outgoing.headers_mut() = only(REQUEST_HEADERS, &head.headers);
    outgoing.headers_mut().insert(header::HOST, host.clone());
    Ok(outgoing)
}

pub async fn forward(backend: &Backend, request: &Request<Full<Bytes>>) -> Result<HttpResponse, Refusal> {
    let answer = timeout(TIMEOUT, ask(&backend.upstream, None, request)).await;
    Ok(answer.map_err(|_| upgrade::unreachable(upgrade::NO_ANSWER))?.map(Full::new))
}

/// Forwards a consumer's own request to discharge an offer's challenge.
pub async fn forward_discharge(
    backend: &Backend,
    request: &Request<Full<Bytes>>,
    source: IpAddr,
) -> Result<HttpResponse, Refusal> {
    let caveat = request.uri().query().and_then(|query| ThirdPartyCaveat::from_query(query).ok());
    let challenged = caveat.and_then(|caveat| backend.renewals.lock().take_passed_on(&caveat));
    // A caveat that this gateway did not pass on may be made up, and is not worth as many tries.
    let retry_until =
        Instant::now() + if challenged.is_some() { DISCHARGE_TIMEOUT - TIMEOUT } else { TIMEOUT };
    let tenant = Tenant::of(challenged.as_deref(), source);
    let answer = timeout(DISCHARGE_TIMEOUT, async {
        let _share = backend.discharger.share(&tenant).await;
        discharge(backend, &tenant, None, request, retry_until).await
    })
    .await;
    let outcome = answer.as_ref().map_or(Outcome::Trouble, |(outcome, _)| *outcome);
    backend.traffic.discharges_total.fetch_add(1, Relaxed);
    match (outcome, challenged) {
        (Outcome::Issued, Some(credential)) => backend.traffic.note_access(&credential),
        (Outcome::Denied, Some(credential)) => backend.note_refused_discharge(&credential, source),
        (Outcome::Trouble, _) | (Outcome::Invalid, Some(_)) => {
            backend.traffic.discharge_failures_total.fetch_add(1, Relaxed);
        }
        _ => {}
    }
    Ok(answer.map_err(|_| upgrade::unreachable(upgrade::NO_ANSWER))?.1.map(Full::new))
}

/// Asks again after trouble until `retry_until`, and after a first denial: Juju also says "permission denied"
/// when it cannot read the permission. The caller holds a share, and sets the deadline.
pub async fn discharge(
    backend: &Backend,
    tenant: &Tenant,
    first: Option<&Node>,
    request: &Request<Full<Bytes>>,
    retry_until: Instant,
) -> (Outcome, Response<Bytes>) {
    let mut was_denied = false;
    loop {
        let turn = backend.discharger.turn(tenant).await;
        let answer = ask(&backend.upstream, first, request).await;
        drop(turn);
        match Outcome::of(&answer) {
            Outcome::Denied if !was_denied => was_denied = true,
            Outcome::Trouble if Instant::now() < retry_until => {}
            outcome => return (outcome, answer),
        }
        sleep(PAUSE).await;
    }
}

/// The controller's answer, which may be a refusal. `first` is the node to ask first. This tries until some
/// node answers, so the caller sets the deadline. `request` needs a `Host`, and a URI that is only a path.
async fn ask(upstream: &Upstream, first: Option<&Node>, request: &Request<Full<Bytes>>) -> Response<Bytes> {
    let path = request.uri().path();
    // Boxed, so that a connection which may renew does not carry a TLS handshake's state while it idles.
    let mut answer = Box::pin(upstream.request(first, request, |status| StatusClass::of(path, status))).await;
    *answer.headers_mut() = only(RESPONSE_HEADERS, answer.headers());
    answer.extensions_mut().clear();
    answer
}

fn only(names: &[&str], headers: &HeaderMap) -> HeaderMap {
    let wanted = headers.iter().filter(|(name, _)| names.contains(&name.as_str()));
    wanted.map(|(name, value)| (name.clone(), value.clone())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_permission_error_is_a_denial() {
        for (status, message, expected) in [
            (200, "", Outcome::Issued),
            (500, "cannot discharge: permission denied", Outcome::Denied),
            (500, "cannot discharge: database is locked", Outcome::Trouble),
            (429, "", Outcome::Trouble),
            (403, "<html>Forbidden</html>", Outcome::Invalid),
            (500, "cannot discharge: discharger cannot decode caveat id: too short", Outcome::Invalid),
        ] {
            let answer = Response::builder().status(status).body(Bytes::from(message)).unwrap();
            assert_eq!(Outcome::of(&answer), expected, "{message}");
        }
    }
}
