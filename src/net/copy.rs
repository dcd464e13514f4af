//! Carries bytes between two streams so that each end sees what it would on a direct connection:
//! half-close, back-pressure, and a reset when the other end fails.

mod splice;
#[cfg(test)]
mod tests;

use std::future::{pending, poll_fn};
use std::io;
use std::net::Shutdown;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWrite, Interest};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::sleep;

use self::splice::Socket;
use super::stream::reset_on_close;
use super::{LinkIo, Stream, limit_unsent};

/// A buffer of this size exists only while it holds data. With a link's headers it still fits one TCP segment
/// of the kernel's, which takes just under 64 KiB.
const CHUNK: usize = 63 << 10;
/// From a link, whose records are already in memory. Each write to a socket wakes its reader, so fewer cost less.
const LINK_CHUNK: usize = 4 * CHUNK;
/// A read of this size suggests that more follows, and that a pipe will pay for its extra calls.
const BULK: usize = 16 << 10;
/// How long to go on delivering what an end sent before it broke: often its reason.
const DRAIN_AFTER_ERROR: Duration = Duration::from_secs(1);
/// An idle connection to a peer that has vanished ends after four of these.
const KEEPALIVE: Duration = Duration::from_secs(30);
/// Beside a link. With more, a stalled reader would look like a fast one to the link's window for megabytes.
const MAX_UNSENT: u32 = 128 << 10;
/// A socket that has not moved for this long is taken to have full buffers.
const STALL: Duration = Duration::from_millis(250);
/// Such a socket's buffer in one direction. Linux lets a receive buffer grow past this only for a fast transfer, and
/// only while it has memory to spare, so counting more would reset healthy uploads when their server pauses.
const STALLED_BUFFER: isize = 128 << 10;

enum CopyError {
    Read(io::Error),
    Write(io::Error),
}

/// The bytes that have passed each way.
#[derive(Default)]
pub struct Traffic {
    pub from_caller: AtomicU64,
    pub to_caller: AtomicU64,
}

/// Copies until both directions have ended, adding to each of `counts` as the bytes pass.
///
/// After an error, or if the future is dropped or the process killed, an end that has not been sent all its data
/// is reset, so that it cannot take a cut transfer for a whole one. A stream that is no socket is dropped without
/// a shutdown.
pub async fn carry(caller: Stream, target: Stream, counts: &[&Traffic]) {
    let error = both_ways(caller, target, counts).await.err();
    tracing::debug!(error = error.map(tracing::field::display), "a carried connection ended");
}

async fn both_ways(caller: Stream, target: Stream, counts: &[&Traffic]) -> io::Result<()> {
    let abandoned = match (&caller, &target) {
        (Stream::Link(link), other) | (other, Stream::Link(link)) => {
            if let Stream::Tcp(socket) = other {
                limit_unsent(socket, MAX_UNSENT);
            }
            Some(link.abandoned())
        }
        _ => None,
    };
    let (a, b) = (&SharedStream::from(caller), &SharedStream::from(target));
    let sent = |bytes| counts.iter().for_each(|count| _ = count.from_caller.fetch_add(bytes, Relaxed));
    let received = |bytes| counts.iter().for_each(|count| _ = count.to_caller.fetch_add(bytes, Relaxed));
    let copy = async {
        let (mut forth, mut back) = (pin!(one_way(a, b, sent)), pin!(one_way(b, a, received)));
        let (outcome, is_forth) = tokio::select! {
            outcome = &mut forth => (outcome, true),
            outcome = &mut back => (outcome, false),
        };
        // Boxed, so that the ending takes no room in an idle connection.
        if is_forth {
            Box::pin(conclude(outcome, a, b, back)).await
        } else {
            Box::pin(conclude(outcome, b, a, forth)).await
        }
    };
    tokio::select! {
        outcome = copy => outcome,
        Some(()) = OptionFuture::from(abandoned.as_ref().map(|token| token.cancelled())) => Err(io::ErrorKind::ConnectionAborted.into()),
    }
}

/// Copies until `from` has no more, and leaves `to` open. Returns how much that was.
async fn one_way(from: &SharedStream, to: &SharedStream, count: impl Fn(u64)) -> Result<usize, CopyError> {
    let (mut is_bulk, mut total) = (false, 0usize);
    loop {
        let spliced = match (from, to) {
            (SharedStream::Socket(from), SharedStream::Socket(to)) if is_bulk => {
                splice::once(from, to).await?
            }
            _ => None,
        };
        let moved = match spliced {
            Some(moved) => moved,
            None => match from.read_chunk(to).await.map_err(CopyError::Read)? {
                None => continue,
                Some(chunk) if chunk.is_empty() => return Ok(total),
                Some(mut chunk) => {
                    // It may wait long for a slow reader, and a link's budget counts only its length.
                    chunk.shrink_to_fit();
                    to.write_all(&chunk, from).await.map(|()| chunk.len()).map_err(CopyError::Write)?
                }
            },
        };
        count(moved as u64);
        (is_bulk, total) = (moved >= BULK, total.saturating_add(moved));
    }
}

/// Acts on the `outcome` of the direction that stopped first, and finishes the `reverse` one.
async fn conclude(
    outcome: Result<usize, CopyError>,
    from: &SharedStream,
    to: &SharedStream,
    reverse: impl Future<Output = Result<usize, CopyError>>,
) -> io::Result<()> {
    match outcome {
        Err(CopyError::Read(error)) => Err(error),
        Err(CopyError::Write(error)) => {
            let _ = tokio::time::timeout(DRAIN_AFTER_ERROR, reverse).await;
            Err(error)
        }
        Ok(total) => {
            let has_ended = Notify::new();
            let deliver = async {
                // All that `from` sent is delivered, even if `from` is gone by then.
                to.shut_down(total).await?;
                tokio::select! {
                    biased;
                    () = has_ended.notified() => Ok(()),
                    // Nothing reads `from` any more, so nothing else would notice that it is gone.
                    error = from.failure() => Err(error),
                }
            };
            let finish = async {
                let total =
                    reverse.await.map_err(|(CopyError::Read(error) | CopyError::Write(error))| error)?;
                has_ended.notify_one();
                from.shut_down(total).await
            };
            tokio::try_join!(finish, deliver).map(drop)
        }
    }
}

/// A stream that both directions use at once. They run in one task, so the lock is never contended.
enum SharedStream {
    Socket(Socket),
    Other(Mutex<Stream>),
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
            other => Self::Other(Mutex::new(other)),
        }
    }
}

impl SharedStream {
    /// An empty chunk is the end of the stream. `None` means that a socket had nothing after all. What a link has
    /// no room for is left in the kernel.
    async fn read_chunk(&self, to: &Self) -> io::Result<Option<Vec<u8>>> {
        match self {
            Self::Socket(socket) => {
                let socket = socket.watched()?;
                poll_fn(|cx| socket.poll_read_ready(cx)).await?;
                let room = to.counting_stall(|cx| to.poll_room(cx)).await;
                let mut chunk = Vec::with_capacity(room.min(CHUNK));
                Ok(unless_blocked(socket.try_read_buf(&mut chunk))?.map(|_| chunk))
            }
            Self::Other(other) => {
                poll_fn(|cx| {
                    let mut chunk = Vec::with_capacity(LINK_CHUNK);
                    ready!(pin!(other.lock().read_buf(&mut chunk)).poll(cx))?;
                    Poll::Ready(Ok(Some(chunk)))
                })
                .await
            }
        }
    }

    async fn write_all(&self, mut data: &[u8], from: &Self) -> io::Result<()> {
        while !data.is_empty() {
            let written = match self {
                Self::Socket(socket) => {
                    let socket = socket.watched()?;
                    let ready = from.counting_stall(|cx| socket.poll_write_ready(cx));
                    ready.await.and_then(|()| socket.try_write(data))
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

    fn with_link<T>(&self, work: impl FnOnce(&mut dyn LinkIo) -> T) -> Option<T> {
        let Self::Other(other) = self else { return None };
        if let Stream::Link(link) = &mut *other.lock() { Some(work(&mut **link)) } else { None }
    }

    fn poll_room(&self, cx: &mut Context<'_>) -> Poll<usize> {
        self.with_link(|link| link.poll_room(cx)).unwrap_or(Poll::Ready(CHUNK))
    }

    /// Waits for `poll`. If that takes long, a link's stream counts what the kernel holds for its socket meanwhile.
    /// Otherwise stalled streams could take all the machine's TCP memory, and so stop its other connections.
    async fn counting_stall<T>(&self, mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>) -> T {
        if matches!(self, Self::Socket(_)) {
            return poll_fn(poll).await;
        }
        // Boxed, so that the timer takes no room in an idle connection.
        let mut stall = None;
        let before_stall = poll_fn(|cx| match poll(cx) {
            Poll::Ready(outcome) => Poll::Ready(Some(outcome)),
            Poll::Pending => {
                stall.get_or_insert_with(|| Box::pin(sleep(STALL))).as_mut().poll(cx).map(|()| None)
            }
        });
        if let Some(outcome) = before_stall.await {
            return outcome;
        }
        self.with_link(|link| link.count_kernel_bytes(STALLED_BUFFER));
        let outcome = poll_fn(poll).await;
        self.with_link(|link| link.count_kernel_bytes(-STALLED_BUFFER));
        outcome
    }

    /// Ends a direction that has carried `total` bytes.
    async fn shut_down(&self, total: usize) -> io::Result<()> {
        match self {
            Self::Socket(socket) => {
                let socket = socket.watched()?;
                if total >= BULK {
                    all_sent(&socket).await;
                }
                reset_on_close(&socket, false);
                SockRef::from(&*socket).shutdown(Shutdown::Write)
            }
            Self::Other(other) => poll_fn(|cx| Pin::new(&mut *other.lock()).poll_shutdown(cx)).await,
        }
    }

    /// Waits until a socket is reset or its keepalive gives up, or the other end of a link's stream is gone.
    async fn failure(&self) -> io::Error {
        let socket = match self {
            Self::Socket(socket) => socket,
            Self::Other(_) => {
                let Some(stopped) = self.with_link(|link| link.stopped()) else { return pending().await };
                stopped.cancelled().await;
                return io::ErrorKind::ConnectionReset.into();
            }
        };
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

/// Waits until the peer has made room for all that was written. The kernel gives up on the rest of a closed
/// socket's data after a few minutes, and so would cut the answer of a reader who comes late.
async fn all_sent(socket: &TcpStream) {
    limit_unsent(socket, 1);
    // The runtime remembers the socket as writable. Only a new descriptor makes it ask the kernel again.
    if let Ok(twin) = SockRef::from(socket).try_clone().and_then(|twin| TcpStream::from_std(twin.into())) {
        let _ = twin.writable().await;
    }
}

fn unless_blocked(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}

fn tune(socket: &TcpStream) -> io::Result<()> {
    // Nagle's algorithm would only delay what the sender has already batched.
    socket.set_nodelay(true)?;
    let socket = SockRef::from(socket);
    // Such a timeout would also end a live peer that only stopped reading for a while.
    socket.set_tcp_user_timeout(None)?;
    socket
        .set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE).with_retries(3))
}
