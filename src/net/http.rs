//! HTTP/1.1: the head that precedes another protocol, and a client for whole requests.

use std::io;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_util::task::AbortOnDropHandle;

use super::stream::Io;

const MAX_HEADERS: usize = 100;

pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// Reads a GET's or a response's head byte by byte, because what follows belongs to another protocol. Over
/// TLS those reads are from memory. A head that is too long or starts wrongly is returned as far as it was read,
/// for the parser to refuse.
pub async fn read_head(stream: &mut (impl AsyncRead + Unpin), max_bytes: usize) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    let is_whole = |head: &[u8]| head.ends_with(b"\n\r\n") || head.ends_with(b"\n\n");
    let starts_well = |head: &[u8]| head.len() > 4 || b"GET ".starts_with(head) || b"HTTP".starts_with(head);
    while !is_whole(&head) && head.len() < max_bytes && starts_well(&head) {
        head.push(stream.read_u8().await?);
    }
    Ok(head)
}

pub async fn write_head(stream: &mut (impl AsyncWrite + Unpin), head: &str) -> io::Result<()> {
    stream.write_all(head.as_bytes()).await?;
    stream.flush().await
}

pub struct Headers<'a>(Vec<httparse::Header<'a>>);

impl<'a> Headers<'a> {
    /// The first with this name, if it is text.
    pub fn get(&self, name: &str) -> Option<&'a str> {
        str::from_utf8(self.0.iter().find(|header| header.name.eq_ignore_ascii_case(name))?.value).ok()
    }
}

/// The method, target and headers of a whole head.
pub fn parse_request(head: &[u8]) -> Option<(&str, &str, Headers<'_>)> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    request.parse(head).ok().filter(httparse::Status::is_complete)?;
    Some((request.method?, request.path?, Headers(request.headers.to_vec())))
}

/// The status and headers of a whole head.
pub fn parse_response(head: &[u8]) -> Option<(u16, Headers<'_>)> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut response = httparse::Response::new(&mut headers);
    response.parse(head).ok().filter(httparse::Status::is_complete)?;
    Some((response.code?, Headers(response.headers.to_vec())))
}

/// One connection, which is closed when this is dropped.
pub struct Client {
    sender: http1::SendRequest<Full<Bytes>>,
    _driver: AbortOnDropHandle<hyper::Result<()>>,
}

impl Client {
    pub async fn over(stream: impl Io + 'static) -> Result<Self, Error> {
        let (sender, driver) = http1::handshake(TokioIo::new(stream)).await?;
        Ok(Self { sender, _driver: AbortOnDropHandle::new(tokio::spawn(driver)) })
    }

    /// `request` needs a `Host`, and a URI that is only a path.
    pub async fn send(
        &mut self,
        request: Request<Full<Bytes>>,
        max_body: usize,
    ) -> Result<Response<Bytes>, Error> {
        self.sender.ready().await?;
        let (head, body) = self.sender.send_request(request).await?.into_parts();
        Ok(Response::from_parts(head, Limited::new(body, max_body).collect().await?.to_bytes()))
    }

    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }
}
