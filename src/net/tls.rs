//! A TLS stream that holds no buffer while idle. tokio-rustls keeps 4 to 32 KiB for each connection.

pub mod records;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

use self::records::Records;
use super::stream::{Stream, limit_unsent, reset_on_close};

/// Large reads save system calls.
const LARGE_READ: usize = 128 << 10;
/// For plaintext that must be kept until somebody asks for it.
const SMALL_READ: usize = 16 << 10;
const LARGEST_WRITE: usize = 64 << 10;

thread_local! {
    /// Read buffers, which cost connections nothing: one for each thread, and another for each level of
    /// TLS inside TLS.
    static SCRATCH: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// `work` may itself read from a [`Tls`], so the thread's list is not borrowed while it runs.
fn with_scratch<T>(work: impl FnOnce(&mut [u8]) -> T) -> T {
    let spare = SCRATCH.with_borrow_mut(Vec::pop);
    let mut scratch = spare.unwrap_or_else(|| vec![0; records::MAX_UNFINISHED + LARGE_READ]);
    let outcome = work(&mut scratch);
    SCRATCH.with_borrow_mut(|spare| spare.push(scratch));
    outcome
}

pub struct Tls {
    stream: Stream,
    records: Records,
    /// How much of the records' output has been written.
    sent: usize,
    unread: BytesMut,
}

impl Tls {
    pub async fn accept(config: Arc<ServerConfig>, stream: Stream) -> io::Result<Self> {
        Self::handshake(stream, Records::server(config)?).await
    }

    pub async fn connect(
        config: Arc<ClientConfig>,
        name: ServerName<'static>,
        stream: Stream,
    ) -> io::Result<Self> {
        Self::handshake(stream, Records::client(config, name)?).await
    }

    async fn handshake(stream: Stream, records: Records) -> io::Result<Self> {
        let mut tls = Self { stream, records, sent: 0, unread: BytesMut::new() };
        loop {
            tls.flush().await?;
            if !tls.records.state().is_handshaking() {
                return Ok(tls);
            }
            poll_fn(|cx| tls.poll_fill(cx)).await?;
        }
    }

    pub fn peer_certificates(&self) -> &[CertificateDer<'static>] {
        self.records.state().peer_certificates().unwrap_or_default()
    }

    /// Keeps a peer that does not read from filling megabytes of the kernel's buffers, which no budget sees.
    pub fn limit_kernel_backlog(&self) {
        if let Stream::Tcp(socket) = &self.stream {
            limit_unsent(socket, 64 << 10);
        }
    }

    /// A link needs no such choice: its hub resets the caller when the link breaks.
    pub fn reset_on_close(&self, is_wanted: bool) {
        if let Stream::Tcp(socket) = &self.stream {
            reset_on_close(socket, is_wanted);
        }
    }

    /// The memory taken by what waits for the peer to read.
    pub fn backlog(&self) -> usize {
        self.records.output.len()
    }

    /// Reads once, and little unless `may_read_much`. Hands over all the plaintext that this gives.
    /// The end of the stream is an error.
    pub fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        may_read_much: bool,
        mut take: impl FnMut(&[u8]),
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return self.poll_decrypt(cx, if may_read_much { LARGE_READ } else { SMALL_READ }, &mut take);
        }
        take(&std::mem::take(&mut self.unread));
        Poll::Ready(Ok(()))
    }

    /// Takes all of `plaintext` whatever it returns, and is ready once everything so far has been flushed.
    pub fn poll_send(&mut self, cx: &mut Context<'_>, plaintext: &[u8]) -> Poll<io::Result<()>> {
        if !plaintext.is_empty() {
            self.records.encrypt(plaintext)?;
        }
        while self.sent < self.records.output.len() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.records.output[self.sent..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.sent += written,
            }
        }
        (self.records.output, self.sent) = (Vec::new(), 0);
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    /// Sends `last_bytes` and close_notify, then waits for the peer's FIN: closing with unread input would reset
    /// the connection, and the peer might never see them.
    pub async fn finish(&mut self, last_bytes: &[u8]) -> io::Result<()> {
        self.write_all(last_bytes).await?;
        self.flush().await?;
        // Not before: a peer that has missed them must see an error, not an orderly end.
        self.reset_on_close(false);
        self.shutdown().await?;
        tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await.map(drop)
    }

    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut unread = std::mem::take(&mut self.unread);
        let polled = self.poll_decrypt(cx, SMALL_READ, &mut |plaintext| unread.extend_from_slice(plaintext));
        self.unread = unread;
        polled
    }

    fn poll_decrypt(
        &mut self,
        cx: &mut Context<'_>,
        most: usize,
        take: &mut dyn FnMut(&[u8]),
    ) -> Poll<io::Result<()>> {
        if self.records.has_peer_closed() {
            return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
        }
        with_scratch(|scratch| {
            let room = self.records.unfinished_len();
            let mut buffer = ReadBuf::new(&mut scratch[room..room + most]);
            ready!(Pin::new(&mut self.stream).poll_read(cx, &mut buffer))?;
            let arrived = buffer.filled().len();
            if arrived == 0 {
                let error = io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection");
                return Poll::Ready(Err(error));
            }
            let outcome = self.records.decrypt(&mut scratch[..room + arrived], take);
            if outcome.is_err() {
                // The alert tells the peer why, but is not worth waiting for.
                let _ = self.poll_send(cx, &[]);
            }
            Poll::Ready(outcome)
        })
    }
}

impl AsyncRead for Tls {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() && !self.records.has_peer_closed() {
            ready!(self.poll_fill(cx))?;
        }
        let given = buffer.remaining().min(self.unread.len());
        buffer.put_slice(&self.unread[..given]);
        self.unread.advance(given);
        if self.unread.is_empty() {
            self.unread = BytesMut::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tls {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_send(cx, &[]))?;
        let taken = data.len().min(LARGEST_WRITE);
        // What cannot go now goes with the next write or flush.
        let _ = self.poll_send(cx, &data[..taken])?;
        Poll::Ready(Ok(taken))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_send(cx, &[])
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.records.close()?;
        ready!(self.poll_send(cx, &[]))?;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
