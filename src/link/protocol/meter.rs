//! The measurements that a link shares with its streams.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::time::Instant;

use super::window::WindowBudget;
use crate::link::Totals;
use crate::net::Stream;

/// What all the links between one site and one hub have in common.
#[derive(Debug, Default)]
pub struct LinkCounters {
    pub links: AtomicU64,
    pub streams: AtomicU64,
    pub sent: AtomicU64,
    pub received: AtomicU64,
    pub budget: Arc<WindowBudget>,
}

impl LinkCounters {
    pub fn totals(&self) -> Totals {
        Totals {
            links_total: self.links.load(Relaxed),
            streams_total: self.streams.load(Relaxed),
            sent_bytes_total: self.sent.load(Relaxed),
            received_bytes_total: self.received.load(Relaxed),
        }
    }
}

/// One link's figures.
#[derive(Debug, Default)]
pub struct Meter {
    pub counters: Arc<LinkCounters>,
    pub round_trip: Mutex<Option<Duration>>,
    pub open_streams: AtomicU64,
}

impl Meter {
    pub fn round_trip(&self) -> Duration {
        self.round_trip.lock().unwrap_or_default()
    }
}

/// When a socket last delivered anything.
#[derive(Clone, Debug, Default)]
pub struct LastHeard(Arc<Mutex<Option<Instant>>>);

impl LastHeard {
    pub fn get(&self) -> Option<Instant> {
        *self.0.lock()
    }
}

/// A link's socket. Any byte counts as a heartbeat, so a heartbeat that queues behind a bulk transfer
/// does not end the link.
pub struct Wire {
    stream: Stream,
    heard: LastHeard,
}

impl Wire {
    pub fn new(stream: Stream) -> (Self, LastHeard) {
        shorten_queue(&stream);
        let heard = LastHeard::default();
        (Self { stream, heard: heard.clone() }, heard)
    }

    pub fn read_ahead(&mut self, bytes: usize) {
        let socket = std::mem::replace(&mut self.stream, Stream::Other(Box::new(tokio::io::empty())));
        self.stream = Stream::Other(Box::new(BufReader::with_capacity(bytes, socket)));
    }
}

/// Keeps little unsent data in the kernel, where streams cannot take turns and where a stalled
/// reader would look like a fast one for megabytes. A link works without it, only worse.
pub fn shorten_queue(stream: &Stream) {
    if let Stream::Tcp(socket) = stream {
        let _ = socket.set_nodelay(true);
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(socket).set_tcp_notsent_lowat(128 << 10);
    }
}

impl AsyncRead for Wire {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        let outcome = Pin::new(&mut self.stream).poll_read(cx, buf);
        if buf.filled().len() > before {
            *self.heard.0.lock() = Some(Instant::now());
        }
        outcome
    }
}

impl AsyncWrite for Wire {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, data)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
