//! The WebSocket handshake, with the consumer and with the controller.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Request, Response};
use http_body_util::Full;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;

use crate::controller::upstream::{Lease, Upstream, is_quiet};
use crate::dial::Patience;
use crate::inspect::Path;
use crate::net::Tls;
use crate::net::http::{parse_response, read_head, write_head};
use crate::telemetry::{Reason, Refusal};

/// How long one address may take before the next is raced against it.
const HEDGE_DELAY: Duration = Duration::from_millis(250);
/// A consumer gives up after two seconds, and should hear why before then.
const TIMEOUT_WHILE_DOWN: Duration = Duration::from_millis(1800);
/// The Juju command line waits much longer, and so does a call.
const TIMEOUT: Duration = Duration::from_secs(8);
const MAX_RESPONSE_HEAD: usize = 4096;

pub fn acceptance<B>(request: &Request<B>) -> Result<Response<Full<Bytes>>, Refusal> {
    create_response_with_body(request, Default::default)
        .map_err(|_| Refusal::new(Reason::Malformed, "this path takes only a WebSocket upgrade"))
}

/// The consumer's `Host` goes upstream unchanged, so that the controller sends discharges back to it.
pub async fn open(
    upstream: &Upstream,
    host: &HeaderValue,
    path: Path,
    patience: Patience,
) -> Result<(Tls, Lease), Refusal> {
    let path = match path {
        Path::Controller => "/api".to_owned(),
        Path::Model(model) => format!("/model/{model}/api"),
    };
    let host = host.to_str().unwrap_or_default();
    let limit =
        if patience == Patience::Patient || upstream.is_healthy() { TIMEOUT } else { TIMEOUT_WHILE_DOWN };
    match tokio::time::timeout(limit, upstream.open(HEDGE_DELAY, patience, |tls| request(tls, host, &path)))
        .await
    {
        Ok(Ok(opened)) => Ok(opened),
        Ok(Err(why)) => Err(unreachable(why)),
        Err(_) => Err(unreachable(NO_ANSWER)),
    }
}

pub const NO_ANSWER: &str = "the gateway cannot reach the controller: no address answered in time";

pub fn unreachable(why: impl std::fmt::Display) -> Refusal {
    Refusal::new(Reason::UpstreamUnreachable, format!("{why}; run `cmr-gateway doctor` on the gateway"))
}

async fn request(mut tls: Tls, host: &str, path: &str) -> io::Result<Tls> {
    let key = generate_key();
    let request = format!(
        "GET {path} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: cmr-gateway\r\n\
         Connection: Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {key}\r\n\r\n"
    );
    write_head(&mut tls, &request).await?;
    let head = read_head(&mut tls, MAX_RESPONSE_HEAD).await?;
    let (status, headers) =
        parse_response(&head).ok_or_else(|| io::Error::other("the upgrade got no whole answer"))?;
    let is_accepted = headers.get("Sec-WebSocket-Accept") == Some(&derive_accept_key(key.as_bytes()));
    // A controller never sends the first frame, so nothing may follow the head.
    if status != 101 || !is_accepted || !is_quiet(&mut tls) {
        return Err(io::Error::other(format!("the upgrade was answered with HTTP {status}")));
    }
    Ok(tls)
}
