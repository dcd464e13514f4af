//! A byte stream that is either a socket or one stream of a link.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// One stream of a link, which can say more about itself than a plain stream.
pub trait LinkIo: Io {
    /// Waits until a write would be taken, and returns how much of it.
    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<usize>;
    /// Changes how many bytes of the kernel's count as held by the stream.
    fn count_kernel_bytes(&mut self, change: isize);
    /// Cancelled once the other end is gone.
    fn stopped(&self) -> CancellationToken;
    /// Cancelled once what the stream still holds is no longer worth delivering.
    fn abandoned(&self) -> CancellationToken;
}

/// Sockets are kept apart so that a service can copy between two of them inside the kernel.
pub enum Stream {
    Tcp(TcpStream),
    Link(Box<dyn LinkIo>),
    Other(Box<dyn Io>),
}

/// Chooses whether the peer sees an error or an orderly end when the socket closes, even by our death.
pub(super) fn reset_on_close(socket: &TcpStream, is_wanted: bool) {
    // It fails only on a socket that is broken already.
    let _ = socket2::SockRef::from(socket).set_linger(is_wanted.then_some(Duration::ZERO));
}

/// Keeps the kernel from queueing more than `bytes` that it cannot send yet.
pub fn limit_unsent(socket: &TcpStream, bytes: u32) {
    let _ = socket2::SockRef::from(socket).set_tcp_notsent_lowat(bytes);
}

impl Stream {
    /// For a caller that may not be served: a clean end would pass for an empty answer from the workload.
    /// A link's stream is reset anyway, unless it is shut down.
    pub fn reset_on_drop(&self) {
        if let Self::Tcp(socket) = self {
            reset_on_close(socket, true);
        }
    }

    fn io(self: Pin<&mut Self>) -> Pin<&mut dyn Io> {
        match self.get_mut() {
            Self::Tcp(socket) => Pin::new(socket),
            Self::Link(stream) => Pin::new(stream.as_mut()),
            Self::Other(other) => Pin::new(other.as_mut()),
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.io().poll_read(cx, buf)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.io().poll_write(cx, data)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.io().poll_write_vectored(cx, data)
    }

    fn is_write_vectored(&self) -> bool {
        match self {
            Self::Tcp(socket) => socket.is_write_vectored(),
            Self::Link(_) => false,
            Self::Other(other) => other.is_write_vectored(),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io().poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io().poll_shutdown(cx)
    }
}
