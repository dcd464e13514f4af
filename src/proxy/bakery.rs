//! Forwards the macaroon bakery's HTTP requests. A discharge that fails suspends a relation, so they are
//! tried on every node, and again for a while: the consumer waits without a timeout.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::routes::Answer;
use super::{Backend, upgrade};
use crate::inspect::Refusal;
use crate::net::Tls;
use crate::reach::{Upstream, jittered};

const MAX_REQUEST_BODY: usize = 16 << 10;
const MAX_RESPONSE_BODY: usize = 256 << 10;
const HEDGE: Duration = Duration::from_secs(1);
/// After this a connection is taken to be lost, and a new one stands a better chance.
const LONGEST_ROUND: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// Outlasts a controller's restart. A challenge lives three minutes, so a much later answer is of no use.
const DISCHARGE_PATIENCE: Duration = Duration::from_secs(150);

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
) -> Result<Answer, Refusal> {
    let (head, body) = request.into_parts();
    let body = timeout_at(body_deadline, Limited::new(body, MAX_REQUEST_BODY).collect()).await;
    let body = body.map_err(|_| Refusal::limit("handshake_timeout"))?;
    let body =
        body.map_err(|_| Refusal::denied("malformed", "the request's body is broken or over 16 KiB"))?;

    let mut outgoing = Request::new(Full::new(body.to_bytes()));
    *outgoing.method_mut() = head.method;
    *outgoing.uri_mut() = head.uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
    *outgoing.headers_mut() = only(REQUEST_HEADERS, &head.headers);
    outgoing.headers_mut().insert(header::HOST, host.clone());

    let patience = if is_discharge { DISCHARGE_PATIENCE } else { LONGEST_ROUND };
    let answer = timeout(patience, persist(&backend.upstream, &outgoing)).await;
    if is_discharge {
        backend.traffic.discharges_total.fetch_add(1, Relaxed);
        let has_failed = !answer.as_ref().is_ok_and(|answer| !answer.status().is_server_error());
        backend.traffic.discharge_failures_total.fetch_add(has_failed.into(), Relaxed);
    }
    answer.map_err(|_| upgrade::unreachable(upgrade::NO_ANSWER))
}

async fn persist(upstream: &Upstream, request: &Request<Full<Bytes>>) -> Answer {
    let mut pause = FIRST_PAUSE;
    loop {
        // The bakery gives 500 for a refusal too, so if no node does better, that is the controller's answer.
        let refusal = Mutex::new(None);
        let attempt = |tls| async {
            let answer = send(tls, request.clone()).await?;
            let status = answer.status();
            if status == StatusCode::INTERNAL_SERVER_ERROR {
                *refusal.lock() = Some(answer);
            } else if !status.is_server_error() && !status.is_redirection() {
                return Ok(answer);
            }
            Err(io::Error::other(format!("a bakery request was answered with HTTP {}", status.as_u16())))
        };
        let opened = timeout(LONGEST_ROUND, upstream.open(HEDGE, attempt)).await.ok().and_then(Result::ok);
        if let Some(answer) = opened.map(|(answer, _lease)| answer).or(refusal.into_inner()) {
            return answer;
        }
        sleep(jittered(pause)).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

async fn send(tls: Tls, request: Request<Full<Bytes>>) -> io::Result<Answer> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(tls)).await.map_err(io::Error::other)?;
    // Dropping the sender, as this does when it ends, lets the connection end too.
    let exchange = async move {
        let (head, body) = sender.send_request(request).await.map_err(io::Error::other)?.into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BODY).collect().await.map_err(io::Error::other)?;
        let mut answer = Response::new(Full::new(body.to_bytes()));
        *answer.status_mut() = head.status;
        *answer.headers_mut() = only(RESPONSE_HEADERS, &head.headers);
        Ok(answer)
    };
    tokio::join!(exchange, connection).0
}

fn only(names: &[&str], headers: &HeaderMap) -> HeaderMap {
    let wanted = headers.iter().filter(|(name, _)| names.contains(&name.as_str()));
    wanted.map(|(name, value)| (name.clone(), value.clone())).collect()
}
