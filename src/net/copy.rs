//! Carries bytes between two streams so that each end sees what it would on a direct connection:
//! half-close, back-pressure, and a reset when the other end fails.

mod error;
mod socket;
#[cfg(target_os = "linux")]
mod splice;
#[cfg(test)]
mod tests;

use std::future::{pending, poll_fn};
use std::io;
use std::net::Shutdown;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWrite, Interest};
use tokio::net::TcpStream;

use self::error::{CopyError, unless_blocked};
use self::socket::Socket;
use super::stream::reset_on_close;
use super::{Io, Stream};

/// A buffer of this size exists only while it holds data. With a link's headers it still fits one TCP segment
/// of the kernel's, which takes just under 64 KiB.
const CHUNK: usize = 63 << 10;
/// A read of this size suggests that more follows, and that a pipe will pay for its extra calls.
const BULK: usize = 16 << 10;
/// How long to go on delivering what an end sent before it broke: often its reason.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// An idle connection to a peer that has vanished ends after four of these.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// The bytes that have passed each way.
#[derive(Default)]
pub struct Traffic {
    pub from_caller: AtomicU64,
    pub to_caller: AtomicU64,
}

/// Copies until both directions have ended, adding to each of `counts` as the bytes pass.
///
/// After an error, or if the future is dropped or the process killed, both streams are reset, so that neither
/// end takes a cut transfer for a whole one. A stream that is no socket is dropped without a shutdown.
pub async fn both_ways(caller: Stream, target: Stream, counts: &[&Traffic]) -> io::Result<()> {
    let (a, b) = (&SharedStream::from(caller), &SharedStream::from(target));
    let sent = |bytes| counts.iter().for_each(|count| _ = count.from_caller.fetch_add(bytes, Relaxed));
    let received = |bytes| counts.iter().for_each(|count| _ = count.to_caller.fetch_add(bytes, Relaxed));
    let (mut forth, mut back) = (pin!(one_way(a, b, sent)), pin!(one_way(b, a, received)));
    tokio::select! {
        outcome = &mut forth => conclude(outcome, a, b, back).await?,
        outcome = &mut back => conclude(outcome, b, a, forth).await?,
    }
    for end in [a, b] {
        if let SharedStream::Socket(socket) = end {
            reset_on_close(&*socket.watched()?, false);
        }
    }
    Ok(())
}

/// Copies until `from` has no more, and leaves `to` open.
async fn one_way(from: &SharedStream, to: &SharedStream, count: impl Fn(u64)) -> Result<(), CopyError> {
    let mut is_bulk = false;
    loop {
        let spliced = match (from, to) {
            #[cfg(target_os = "linux")]
            (SharedStream::Socket(from), SharedStream::Socket(to)) if is_bulk => {
                splice::once(from, to).await?
            }
            _ => None,
        };
        let moved = match spliced {
            Some(moved) => moved,
            None => match from.read_chunk().await.map_err(CopyError::Read)? {
                None => continue,
                Some(chunk) if chunk.is_empty() => return Ok(()),
                Some(chunk) => to.write_all(&chunk).await.map(|()| chunk.len()).map_err(CopyError::Write)?,
            },
        };
        count(moved as u64);
        is_bulk = moved >= BULK;
    }
}

/// Acts on the `outcome` of the direction that stopped first, and finishes the `reverse` one.
async fn conclude(
    outcome: Result<(), CopyError>,
    from: &SharedStream,
    to: &SharedStream,
    reverse: impl Future<Output = Result<(), CopyError>>,
) -> io::Result<()> {
    match outcome {
        Err(CopyError::Read(error)) => Err(error),
        Err(CopyError::Write(error)) => {
            let _ = tokio::time::timeout(LAST_WORDS, reverse).await;
            Err(error)
        }
        Ok(()) => {
            let rest = async {
                tokio::select! {
                    biased;
                    outcome = reverse => match outcome {
                        Ok(()) => from.shut_down().await,
                        Err(CopyError::Read(error) | CopyError::Write(error)) => Err(error),
                    },
                    // Nothing reads `from` any more, so nothing else would notice that it is gone.
                    error = from.failure() => Err(error),
                }
            };
            tokio::try_join!(to.shut_down(), rest).map(drop)
        }
    }
}

/// A stream that both directions use at once. They run in one task, so the lock is never contended.
enum SharedStream {
    Socket(Socket),
    Other(Mutex<Box<dyn Io>>),
}

impl From<Stream> for SharedStream {
    fn from(stream: Stream) -> Self {
        match stream {
            Stream::Tcp(socket) => {
                reset_on_close(&socket, true);
                // A socket that refuses its options is broken, which its first use reports.
                let _ = tune(&socket);
                Self::Socket(Socket::new(socket))
            }
            Stream::Other(other) => Self::Other(Mutex::new(other)),
        }
    }
}

impl SharedStream {
    /// An empty chunk is the end of the stream. `None` means that a socket had nothing after all.
    async fn read_chunk(&self) -> io::Result<Option<Vec<u8>>> {
        match self {
            Self::Socket(socket) => {
                let socket = socket.watched()?;
                poll_fn(|cx| socket.poll_read_ready(cx)).await?;
                let mut chunk = Vec::with_capacity(CHUNK);
                Ok(unless_blocked(socket.try_read_buf(&mut chunk))?.map(|_| chunk))
            }
            Self::Other(other) => {
                poll_fn(|cx| {
                    let mut chunk = Vec::with_capacity(CHUNK);
                    ready!(pin!(other.lock().read_buf(&mut chunk)).poll(cx))?;
                    Poll::Ready(Ok(Some(chunk)))
                })
                .await
            }
        }
    }

    async fn write_all(&self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let written = match self {
                Self::Socket(socket) => {
                    let socket = socket.watched()?;
                    poll_fn(|cx| socket.poll_write_ready(cx)).await.and_then(|()| socket.try_write(data))
                }
                Self::Other(other) => poll_fn(|cx| Pin::new(&mut *other.lock()).poll_write(cx, data)).await,
            };
            match unless_blocked(written)? {
                Some(0) => return Err(io::ErrorKind::WriteZero.into()),
                Some(written) => data = &data[written..],
                None => {}
            }
        }
        match self {
            Self::Socket(_) => Ok(()),
            Self::Other(other) => poll_fn(|cx| Pin::new(&mut *other.lock()).poll_flush(cx)).await,
        }
    }

    async fn shut_down(&self) -> io::Result<()> {
        match self {
            Self::Socket(socket) => SockRef::from(&*socket.watched()?).shutdown(Shutdown::Write),
            Self::Other(other) => poll_fn(|cx| Pin::new(&mut *other.lock()).poll_shutdown(cx)).await,
        }
    }

    /// Waits until a socket is reset or its keepalive gives up.
    async fn failure(&self) -> io::Error {
        let Self::Socket(socket) = self else { return pending().await };
        let error = async {
            let socket = socket.watched()?;
            socket.ready(Interest::ERROR).await?;
            socket.take_error()
        };
        match error.await {
            Ok(Some(error)) | Err(error) => error,
            Ok(None) => io::ErrorKind::ConnectionReset.into(),
        }
    }
}

fn tune(socket: &TcpStream) -> io::Result<()> {
    // Nagle's algorithm would only delay what the sender has already batched.
    socket.set_nodelay(true)?;
    let socket = SockRef::from(socket);
    // Such a timeout would also end a live peer that only stopped reading for a while.
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(None)?;
    socket
        .set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE).with_retries(3))
}
