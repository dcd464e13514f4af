//! A tunnel through an HTTP CONNECT proxy.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tokio::io::{AsyncRead, AsyncWrite};

use super::failure::{Cause, Failure, Stage};
use crate::net::{HostPort, HttpProxy, http};

const MAX_RESPONSE_HEAD: usize = 16 << 10;

/// Asks the proxy at the other end of `stream` for a tunnel. Afterwards the stream leads to `target`.
pub async fn tunnel(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    proxy: &HttpProxy,
    target: &HostPort,
) -> Result<(), Failure> {
    let authorization = proxy.credentials.as_ref().map_or_else(String::new, |credentials| {
        format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(credentials.expose()))
    });
    // Some proxies turn away a client that does not name itself.
    let request = format!(
        "CONNECT {target} HTTP/1.1\r\nHost: {target}\r\nUser-Agent: cmr-gateway\r\n{authorization}\r\n"
    );
    let failure = |cause, detail: &str| Failure::new(Stage::Proxy, cause, detail);
    let broken = |error| failure(Cause::Other, &format!("the connection to the proxy failed: {error}"));
    http::write_head(stream, &request).await.map_err(broken)?;
    let head = http::read_head(stream, MAX_RESPONSE_HEAD).await.map_err(broken)?;
    let (status, _) =
        http::parse_response(&head).ok_or_else(|| failure(Cause::Other, "the proxy's answer is not HTTP"))?;
    let (cause, what) = match status {
        200..=299 => return Ok(()),
        407 if proxy.credentials.is_some() => (Cause::Credentials, "rejected the credentials"),
        407 => (Cause::Credentials, "wants credentials"),
        502..=504 => (Cause::BeyondProxy, "could not reach the target"),
        _ => (Cause::Refused, "refused the tunnel"),
    };
    Err(failure(cause, &format!("the proxy {what} (HTTP {status})")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::secret::Secret;

    /// The outcome, what the proxy was sent, and what is left for the tunnel.
    async fn ask(credentials: Option<&str>, answer: &str) -> (Result<(), Failure>, String, String) {
        let address = HostPort::parse("[2001:db8::1]:17070", None).unwrap();
        let proxy = HttpProxy { address: address.clone(), credentials: credentials.map(Secret::new) };
        let mut stream = tokio::io::join(answer.as_bytes(), Vec::new());
        let outcome = tunnel(&mut stream, &proxy, &address).await;
        let (left, sent) = stream.into_inner();
        (outcome, String::from_utf8(sent).unwrap(), String::from_utf8(left.to_vec()).unwrap())
    }

    #[tokio::test]
    async fn a_tunnel_sends_credentials_and_leaves_the_targets_bytes() {
        let (outcome, sent, left) = ask(Some("a:b"), "HTTP/1.0 200 OK\r\nVia: x\r\n\r\nhello").await;
        outcome.unwrap();
        assert!(sent.starts_with("CONNECT [2001:db8::1]:17070 HTTP/1.1\r\n"), "{sent}");
        assert!(
            sent.ends_with("User-Agent: cmr-gateway\r\nProxy-Authorization: Basic YTpi\r\n\r\n"),
            "{sent}"
        );
        assert_eq!(left, "hello");
    }

    #[tokio::test]
    async fn failures_are_reported_as_the_proxys() {
        let endless = format!("HTTP/1.1 200 OK\r\nX: {}", "x".repeat(MAX_RESPONSE_HEAD));
        for (credentials, answer, expected) in [
            (None, "HTTP/1.1 407 No\r\n\r\n", "the proxy wants credentials"),
            (Some("a:b"), "HTTP/1.1 407 No\r\n\r\n", "the proxy rejected the credentials"),
            (None, "HTTP/1.1 403 No\r\n\r\n", "the proxy refused the tunnel (HTTP 403)"),
            (None, "HTTP/1.1 503 No\r\n\r\n", "the proxy could not reach the target"),
            (None, "SSH-2.0", "the proxy's answer is not HTTP"),
            (None, &endless, "the proxy's answer is not HTTP"),
            (None, "HTTP/1.1 2", "the connection to the proxy failed"),
        ] {
            let error = ask(credentials, answer).await.0.unwrap_err().detail;
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
