//! One stream of a link, as a byte stream that behaves like a socket.
//!
//! A [`Channel`] only touches buffers. Its [`Pump`] runs as a task, like the kernel behind a socket:
//! it empties the HTTP/2 stream whether or not anyone reads, so no reader can hold up the link.

mod pump;

use std::collections::VecDeque;
use std::io;
use std::net::Ipv4Addr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::meter::Meter;
use super::queue::{MAX_PIECE, Turns};
use super::record::{HEADER, MAX_VALUE, Record};
use super::window::{self, Window};
use crate::net::{LinkIo, MemoryShare, STREAM_ALLOWANCE, Stream};
use crate::telemetry::{Reason, Refusal};

/// Shutting down is a half-close. Dropping it without a shutdown delivers what was written and
/// then a reset.
pub struct Channel(Arc<Shared>);

pub struct Pump {
    shared: Arc<Shared>,
    /// Only callers count as traffic, and only they hold up a drain.
    caller: Option<TaskTrackerToken>,
}

struct Shared {
    state: Mutex<State>,
    meter: Arc<Meter>,
    is_caller: bool,
    stopped: CancellationToken,
    abandoned: CancellationToken,
    /// Cancels `abandoned`, for the memory budget.
    evict: Waker,
}

struct State {
    inbound: VecDeque<Vec<u8>>,
    /// Of the first buffer in `inbound`.
    already_read: usize,
    /// The memory of `inbound`.
    inbound_size: usize,
    /// The latest read, which the reader is taken to hold until it reads again.
    lent: usize,
    window: Window,
    /// Credit not yet sent to the other end. `Some(0)` is a heartbeat.
    to_grant: Option<usize>,
    end_received: bool,

    /// Empty, or room for a header and then data for which credit is already taken.
    outbound: Vec<u8>,
    turns: Turns,
    credit: usize,
    to_return: usize,
    last_write: Instant,
    writing: Writing,

    /// What the kernel holds for the socket that the stream is joined to, while that is stalled.
    in_kernel: usize,
    memory: MemoryShare,
    channel_dropped: bool,
    pump_stopped: bool,
    is_reset: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
    pump: Option<Waker>,
}

#[derive(Clone, Copy, PartialEq)]
enum Writing {
    Open,
    ShutDown,
    EndSent,
}

struct CancelOnWake(CancellationToken);

impl Wake for CancelOnWake {
    fn wake(self: Arc<Self>) {
        self.0.cancel();
    }
}

impl Channel {
    pub fn new(meter: Arc<Meter>, is_caller: bool) -> (Self, Pump) {
        let (now, budget) = (Instant::now(), &meter.context.budget);
        let state = State {
            inbound: VecDeque::new(),
            already_read: 0,
            inbound_size: 0,
            lent: 0,
            window: Window::new(meter.counters.budget.clone(), budget.for_streams() / 2, now),
            to_grant: None,
            end_received: false,
            outbound: Vec::new(),
            turns: Turns::new(meter.queue.clone()),
            credit: window::INITIAL,
            to_return: 0,
            last_write: now,
            writing: Writing::Open,
            in_kernel: 0,
            memory: budget.share(meter.peer.unwrap_or(Ipv4Addr::UNSPECIFIED.into()).into()),
            channel_dropped: false,
            pump_stopped: false,
            is_reset: false,
            reader: None,
            writer: None,
            pump: None,
        };
        meter.open_streams.fetch_add(is_caller.into(), Relaxed);
        let (caller, abandoned) =
            (is_caller.then(|| meter.context.streams.token()), CancellationToken::new());
        let (evict, stopped) = (Arc::new(CancelOnWake(abandoned.clone())).into(), CancellationToken::new());
        let shared =
            Arc::new(Shared { state: Mutex::new(state), meter, is_caller, stopped, abandoned, evict });
        (Self(shared.clone()), Pump { shared, caller })
    }

    /// Returns what sends the other end a record that means nothing.
    pub(super) fn heartbeat(&self) -> impl Fn() + use<> {
        let shared = self.0.clone();
        move || shared.state.lock().grant(0)
    }
}

impl From<Channel> for Stream {
    fn from(channel: Channel) -> Self {
        Self::Link(Box::new(channel))
    }
}

impl LinkIo for Channel {
    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<usize> {
        self.0.state.lock().poll_room(cx)
    }

    fn count_kernel_bytes(&mut self, change: isize) {
        let state = &mut *self.0.state.lock();
        state.in_kernel = state.in_kernel.saturating_add_signed(change);
        self.0.account(state);
    }

    fn stopped(&self) -> CancellationToken {
        self.0.stopped.clone()
    }

    fn abandoned(&self) -> CancellationToken {
        self.0.abandoned.clone()
    }
}

impl AsyncRead for Channel {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (state, room) = (&mut *self.0.state.lock(), buf.remaining());
        if state.is_reset {
            return Poll::Ready(Err(gone(io::ErrorKind::ConnectionReset)));
        }
        while let Some(front) = state.inbound.front().filter(|_| buf.remaining() > 0) {
            let unread = &front[state.already_read..];
            let count = unread.len().min(buf.remaining());
            buf.put_slice(&unread[..count]);
            state.already_read += count;
            if let Some(used) = state.inbound.pop_front_if(|front| front.len() == state.already_read) {
                (state.already_read, state.inbound_size) = (0, state.inbound_size - used.capacity());
            }
        }
        state.lent = room - buf.remaining();
        state.memory.note_progress();
        self.0.account(state);
        if state.lent == 0 && state.inbound.is_empty() {
            return match (state.end_received, state.pump_stopped) {
                (true, _) => Poll::Ready(Ok(())),
                (false, true) => Poll::Ready(Err(gone(io::ErrorKind::ConnectionReset))),
                (false, false) => wait(&mut state.reader, cx),
            };
        }
        if let bytes @ 1.. =
            state.window.on_read(state.lent, self.0.meter.round_trips().least, Instant::now())
        {
            state.grant(bytes);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Channel {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let state = &mut *self.0.state.lock();
        if !state.is_writable() {
            return Poll::Ready(Err(gone(io::ErrorKind::BrokenPipe)));
        }
        if data.is_empty() {
            return Poll::Ready(Ok(0));
        }
        let count = data.len().min(ready!(state.poll_room(cx)));
        if state.outbound.is_empty() {
            // With room for the records that may follow the data.
            state.outbound.reserve(count + 4 * HEADER);
            state.outbound.extend([0; HEADER]);
        }
        state.outbound.extend_from_slice(&data[..count]);
        state.credit -= count;
        state.last_write = Instant::now();
        self.0.meter.counters.sent.fetch_add(if self.0.is_caller { count as u64 } else { 0 }, Relaxed);
        self.0.account(state);
        wake(&mut state.pump);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        let state = &mut *self.0.state.lock();
        if state.is_writable() {
            state.writing = Writing::ShutDown;
            wake(&mut state.pump);
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let state = &mut *self.0.state.lock();
        (state.channel_dropped, state.in_kernel) = (true, 0);
        state.reset();
        wake(&mut state.pump);
        if !self.0.account(state) {
            let Refusal { reason, detail } = Refusal::limit(Reason::MaxBuffered);
            self.0.meter.context.refusals.record("links", reason, self.0.meter.peer, &detail);
        }
    }
}

impl Shared {
    /// Tells the budget what the stream holds. Returns false once the stream must close to make room.
    fn account(&self, state: &mut State) -> bool {
        let bytes = state.inbound_size + state.lent + state.outbound.capacity() + state.in_kernel;
        let may_stay = state.memory.hold_stream(bytes, &self.evict, Instant::now());
        if !may_stay {
            self.abandoned.cancel();
        }
        may_stay
    }
}

impl State {
    fn is_writable(&self) -> bool {
        !self.pump_stopped && !self.is_reset && self.writing == Writing::Open
    }

    /// A stream that cannot be written is always ready, so that a write can say so.
    fn poll_room(&mut self, cx: &Context<'_>) -> Poll<usize> {
        match self.credit.min(self.turns.piece.saturating_sub(self.outbound.len().saturating_sub(HEADER))) {
            _ if !self.is_writable() => Poll::Ready(MAX_PIECE),
            0 => wait(&mut self.writer, cx),
            room => Poll::Ready(room),
        }
    }

    fn grant(&mut self, bytes: usize) {
        *self.to_grant.get_or_insert(0) += bytes;
        wake(&mut self.pump);
    }

    /// Forgets what has arrived, and fails the reader and the writer.
    fn reset(&mut self) {
        (self.is_reset, self.inbound, self.inbound_size, self.lent) = (true, VecDeque::new(), 0, 0);
        wake(&mut self.reader);
        wake(&mut self.writer);
    }

    /// Copies, because a slice of HTTP/2's read buffer would keep all of that buffer alive. Small records share
    /// buffers, so that their number does not decide the memory that they take.
    fn keep(&mut self, mut data: &[u8]) {
        if self.is_reset {
            return;
        }
        if let Some(last) = self.inbound.back_mut() {
            let (fits, rest) = data.split_at(data.len().min(last.capacity() - last.len()));
            last.extend_from_slice(fits);
            data = rest;
        }
        if !data.is_empty() {
            let mut buffer = Vec::with_capacity(data.len().max(STREAM_ALLOWANCE));
            buffer.extend_from_slice(data);
            self.inbound_size += buffer.capacity();
            self.inbound.push_back(buffer);
        }
    }

    fn take_records(&mut self) -> Vec<u8> {
        let mut records = std::mem::take(&mut self.outbound);
        if let Some((header, data)) = records.split_first_chunk_mut() {
            *header = Record::Data(data).header();
        }
        while let Some(bytes) = self.to_grant {
            self.to_grant = bytes.checked_sub(MAX_VALUE);
            records.extend(Record::Credit(bytes.min(MAX_VALUE)).header());
        }
        if self.to_return > 0 {
            // Ahead of any data that was written since, which the kept credit must still cover.
            records.splice(..0, Record::Return(std::mem::take(&mut self.to_return)).header());
        }
        if self.writing == Writing::ShutDown {
            self.writing = Writing::EndSent;
            records.extend(Record::End.header());
        }
        records
    }
}

fn wait<T>(slot: &mut Option<Waker>, cx: &Context<'_>) -> Poll<T> {
    *slot = Some(cx.waker().clone());
    Poll::Pending
}

fn wake(slot: &mut Option<Waker>) {
    if let Some(waker) = slot.take() {
        waker.wake();
    }
}

fn gone(kind: io::ErrorKind) -> io::Error {
    io::Error::new(kind, "the link, or the connection at its other end, is gone")
}
