//! Dialling, directly or through an HTTP CONNECT proxy.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use super::HostPort;
use crate::secret::Secret;

const MAX_RESPONSE_HEAD: usize = 16 << 10;

/// An HTTP CONNECT proxy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proxy {
    pub address: HostPort,
    /// `user:password`, percent-decoded.
    pub credentials: Option<Secret>,
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("the proxy wants credentials (HTTP 407)")]
    CredentialsMissing,
    #[error("the proxy rejected the credentials (HTTP 407)")]
    CredentialsRejected,
    #[error("the proxy could not reach the target (HTTP {0})")]
    TargetUnreachable(u16),
    #[error("the proxy refused the tunnel (HTTP {0})")]
    Refused(u16),
    #[error("the proxy's answer is not HTTP")]
    NotHttp,
    #[error("the connection to the proxy failed: {0}")]
    Io(io::Error),
}

/// Opens a socket that sends small writes at once, and that the kernel gives up a minute after its peer
/// vanishes. The keepalives also hold an idle connection's place in NAT tables.
pub async fn tcp(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    let (socket, pace) = (SockRef::from(&stream), Duration::from_secs(15));
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(pace).with_interval(pace).with_retries(3))?;
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(4 * pace))?;
    Ok(stream)
}

/// Asks the proxy at the other end of `stream` for a tunnel. Afterwards the stream leads to `target`.
pub async fn tunnel(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    proxy: &Proxy,
    target: &HostPort,
) -> Result<(), ConnectError> {
    let authorization = proxy.credentials.as_ref().map_or_else(String::new, |credentials| {
        format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(credentials.expose()))
    });
    let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{authorization}\r\n");
    stream.write_all(request.as_bytes()).await.map_err(ConnectError::Io)?;
    match read_status(stream).await? {
        200..=299 => Ok(()),
        407 if proxy.credentials.is_some() => Err(ConnectError::CredentialsRejected),
        407 => Err(ConnectError::CredentialsMissing),
        status @ 502..=504 => Err(ConnectError::TargetUnreachable(status)),
        status => Err(ConnectError::Refused(status)),
    }
}

/// Reads byte by byte, because what follows the head belongs to the tunnel.
async fn read_status(stream: &mut (impl AsyncRead + Unpin)) -> Result<u16, ConnectError> {
    let mut head = Vec::new();
    while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
        head.push(stream.read_u8().await.map_err(ConnectError::Io)?);
        if head.len() > MAX_RESPONSE_HEAD || !head.iter().zip(b"HTTP/").all(|(got, expected)| got == expected)
        {
            return Err(ConnectError::NotHttp);
        }
    }
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut response = httparse::Response::new(&mut headers);
    response.parse(&head).ok().and(response.code).ok_or(ConnectError::NotHttp)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The outcome, what the proxy was sent, and what is left for the tunnel.
    async fn ask(credentials: Option<&str>, answer: &str) -> (Result<(), ConnectError>, String, String) {
        let address = HostPort::parse("[2001:db8::1]:17070", None).unwrap();
        let proxy = Proxy { address: address.clone(), credentials: credentials.map(Secret::new) };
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
        assert!(sent.ends_with("Proxy-Authorization: Basic YTpi\r\n\r\n"), "{sent}");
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
            let error = ask(credentials, answer).await.0.unwrap_err().to_string();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
