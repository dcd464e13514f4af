//! Asks the controller's macaroon bakery, for the gateway or for a consumer. A consumer's discharge that
//! fails suspends a relation, so it is tried for a long while: the consumer waits without a timeout.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use tokio::time::{Instant, timeout, timeout_at};

use super::Backend;
use super::upgrade;
use crate::controller::upstream::{Node, Reply, Upstream};
use crate::telemetry::{Reason, Refusal};

const MAX_REQUEST_BODY: usize = 16 << 10;
const TIMEOUT: Duration = Duration::from_secs(10);
/// Outlasts a controller's restart. A challenge lives three minutes, so a much later answer is of no use.
const DISCHARGE_TIMEOUT: Duration = Duration::from_secs(150);

const REQUEST_HEADERS: &[&str] =
    &["content-type", "accept", "cookie", "user-agent", "bakery-protocol-version"];
const RESPONSE_HEADERS: &[&str] =
    &["content-type", "set-cookie", "www-authenticate", "bakery-protocol-version"];

pub async fn forward(
    request: Request<Incoming>,
    host: &HeaderValue,
    backend: &Backend,
    body_deadline: Instant,
    is_discharge: bool,
) -> Result<Response<Full<Bytes>>, Refusal> {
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

    let limit = if is_discharge { DISCHARGE_TIMEOUT } else { TIMEOUT };
    let answer = timeout(limit, ask(&backend.upstream, None, &outgoing)).await;
    if is_discharge {
        backend.traffic.discharges_total.fetch_add(1, Relaxed);
        let has_failed = !answer.as_ref().is_ok_and(|answer| !answer.status().is_server_error());
        backend.traffic.discharge_failures_total.fetch_add(has_failed.into(), Relaxed);
    }
    answer.map_err(|_| upgrade::unreachable(upgrade::NO_ANSWER))
}

/// The controller's answer, which may be a refusal. `first` is the node to ask first. This tries until some
/// node answers, so the caller sets the deadline. `request` needs a `Host`, and a URI that is only a path.
pub async fn ask(
    upstream: &Upstream,
    first: Option<&Node>,
    request: &Request<Full<Bytes>>,
) -> Response<Full<Bytes>> {
    let path = request.uri().path();
    // Boxed, so that a connection which may renew does not carry a TLS handshake's state while it idles.
    let mut answer = Box::pin(upstream.request(first, request, |status| Reply::of(path, status))).await;
    *answer.headers_mut() = only(RESPONSE_HEADERS, answer.headers());
    answer.extensions_mut().clear();
    answer.map(Full::new)
}

fn only(names: &[&str], headers: &HeaderMap) -> HeaderMap {
    let wanted = headers.iter().filter(|(name, _)| names.contains(&name.as_str()));
    wanted.map(|(name, value)| (name.clone(), value.clone())).collect()
}
