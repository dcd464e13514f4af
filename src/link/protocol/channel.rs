//! One stream of a link, as a byte stream that behaves like a socket.
//!
//! A [`Channel`] only touches buffers. Its [`Pump`] runs as a task, like the kernel behind a socket:
//! it empties the HTTP/2 stream whether or not anyone reads, so no reader can hold up the link.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use h2::{RecvStream, SendStream};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::hello::Malformed;
use super::meter::Meter;
use super::record::{Decoder, HEADER, MAX_VALUE, Record};
use super::window::{self, Window};

/// The most that waits for the pump, and so the largest data record.
pub const MAX_OUTBOUND: usize = 64 << 10;
/// Small records share buffers, so that their number does not decide the memory that they take.
const MIN_INBOUND_BUFFER: usize = 2 << 10;
/// A writer that pauses for this long gives back its spare credit, for other streams to use.
const IDLE: Duration = Duration::from_secs(3);

/// Shutting down is a half-close. Dropping it without a shutdown delivers what was written and
/// then a reset.
pub struct Channel(Arc<Shared>);

pub struct Pump(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    meter: Arc<Meter>,
    spent: CancellationToken,
}

struct State {
    inbound: VecDeque<BytesMut>,
    window: Window,
    /// Credit not yet sent to the other end.
    to_grant: usize,
    end_received: bool,
    end_read: bool,

    /// Empty, or room for a header and then data for which credit is already taken.
    outbound: Vec<u8>,
    credit: usize,
    to_return: usize,
    last_write: Instant,
    writing: Writing,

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

#[derive(Debug, thiserror::Error)]
enum Broken {
    #[error(transparent)]
    Link(#[from] h2::Error),
    #[error(transparent)]
    Peer(#[from] Malformed),
}

impl Channel {
    pub fn new(meter: Arc<Meter>) -> (Self, Pump) {
        let now = Instant::now();
        let state = State {
            inbound: VecDeque::new(),
            window: Window::new(meter.counters.budget.clone(), now),
            to_grant: 0,
            end_received: false,
            end_read: false,
            outbound: Vec::new(),
            credit: window::INITIAL,
            to_return: 0,
            last_write: now,
            writing: Writing::Open,
            channel_dropped: false,
            pump_stopped: false,
            is_reset: false,
            reader: None,
            writer: None,
            pump: None,
        };
        meter.open_streams.fetch_add(1, Relaxed);
        let shared = Arc::new(Shared { state: Mutex::new(state), meter, spent: CancellationToken::new() });
        (Self(shared.clone()), Pump(shared))
    }

    /// Cancelled once the other end is gone, unless it ended cleanly and that end is still unread.
    pub fn spent(&self) -> CancellationToken {
        self.0.spent.clone()
    }
}

impl AsyncRead for Channel {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let state = &mut *self.0.state.lock();
        if state.is_reset {
            return Poll::Ready(Err(gone(io::ErrorKind::ConnectionReset)));
        }
        if state.inbound.is_empty() {
            state.end_read = state.end_received;
            if state.pump_stopped {
                self.0.spent.cancel();
            }
            return match (state.end_received, state.pump_stopped) {
                (true, _) => Poll::Ready(Ok(())),
                (false, true) => Poll::Ready(Err(gone(io::ErrorKind::ConnectionReset))),
                (false, false) => wait(&mut state.reader, cx),
            };
        }
        let room = buf.remaining();
        while let Some(front) = state.inbound.front_mut().filter(|_| buf.remaining() > 0) {
            let count = front.len().min(buf.remaining());
            buf.put_slice(&front[..count]);
            front.advance(count);
            state.inbound.pop_front_if(|front| front.is_empty());
        }
        let read = room - buf.remaining();
        state.to_grant += state.window.on_read(read, self.0.meter.round_trip(), Instant::now());
        if state.to_grant > 0 {
            wake(&mut state.pump);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Channel {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let state = &mut *self.0.state.lock();
        if state.pump_stopped || state.is_reset || state.writing != Writing::Open {
            return Poll::Ready(Err(gone(io::ErrorKind::BrokenPipe)));
        }
        if data.is_empty() {
            return Poll::Ready(Ok(0));
        }
        let waiting = state.outbound.len().saturating_sub(HEADER);
        let count = data.len().min(state.credit).min(MAX_OUTBOUND - waiting);
        if count == 0 {
            return wait(&mut state.writer, cx);
        }
        if waiting == 0 {
            // With room for the records that may follow the data.
            state.outbound.reserve(count + 4 * HEADER);
            state.outbound.extend([0; HEADER]);
        }
        state.outbound.extend_from_slice(&data[..count]);
        state.credit -= count;
        state.last_write = Instant::now();
        self.0.meter.counters.sent.fetch_add(count as u64, Relaxed);
        wake(&mut state.pump);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        let state = &mut *self.0.state.lock();
        if state.writing == Writing::Open && !state.is_reset {
            state.writing = Writing::ShutDown;
            wake(&mut state.pump);
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let state = &mut *self.0.state.lock();
        state.channel_dropped = true;
        state.inbound.clear();
        wake(&mut state.pump);
    }
}

impl Pump {
    pub fn is_wanted(&self) -> bool {
        !self.0.state.lock().channel_dropped
    }

    /// Returns what makes the [`Channel`] fail as a reset socket does. What was written is still delivered.
    pub fn resetter(&self) -> impl FnOnce() + use<> {
        let shared = self.0.clone();
        move || {
            let state = &mut *shared.state.lock();
            state.is_reset = true;
            wake(&mut state.reader);
            wake(&mut state.writer);
        }
    }

    /// Runs until both ends have closed the stream, or it breaks.
    pub async fn run(self, mut send: SendStream<Bytes>, mut receive: RecvStream) {
        if let Err(error) = self.carry(&mut send, &mut receive).await {
            tracing::debug!(%error, "a link's stream broke");
            send.send_reset(h2::Reason::CANCEL);
        }
    }

    async fn carry(&self, send: &mut SendStream<Bytes>, receive: &mut RecvStream) -> Result<(), Broken> {
        let mut decoder = Decoder::default();
        let mut idle = pin!(sleep(IDLE));
        let mut has_left = false;
        loop {
            let has_spare_credit = self.0.state.lock().credit > window::INITIAL;
            tokio::select! {
                chunk = receive.data() => {
                    let Some(chunk) = chunk.transpose()? else { break };
                    receive.flow_control().release_capacity(chunk.len())?;
                    self.accept(&mut decoder, &chunk)?;
                }
                (records, is_last) = poll_fn(|cx| self.poll_records(send, cx)), if !has_left => {
                    send.send_data(records, is_last)?;
                    has_left = is_last;
                }
                () = &mut idle, if has_spare_credit => idle.as_mut().reset(self.return_credit_if_idle()),
            }
            tokio::task::coop::consume_budget().await;
        }
        if !has_left {
            send.send_data(Bytes::new(), true)?;
        }
        Ok(())
    }

    fn accept(&self, decoder: &mut Decoder, mut chunk: &[u8]) -> Result<(), Malformed> {
        let state = &mut *self.0.state.lock();
        while let Some(record) = decoder.next(&mut chunk) {
            match record {
                Record::Data(_) if state.end_received => return Err(Malformed("data followed the end")),
                Record::Data(data) => {
                    state.window.on_data(data.len())?;
                    self.0.meter.counters.received.fetch_add(data.len() as u64, Relaxed);
                    state.keep(data);
                    wake(&mut state.reader);
                }
                Record::Credit(bytes) => {
                    state.credit = state.credit.saturating_add(bytes);
                    wake(&mut state.writer);
                }
                Record::Return(bytes) => state.window.on_return(bytes)?,
                Record::End => {
                    state.end_received = true;
                    wake(&mut state.reader);
                }
            }
        }
        Ok(())
    }

    /// Waits until there is something to send and room for it. Also says whether it is the last.
    fn poll_records(&self, send: &mut SendStream<Bytes>, cx: &mut Context<'_>) -> Poll<(Bytes, bool)> {
        {
            let state = &mut *self.0.state.lock();
            let has_records = state.outbound.len() + state.to_grant + state.to_return > 0;
            if !has_records && state.writing != Writing::ShutDown && !state.channel_dropped {
                return wait(&mut state.pump, cx);
            }
        }
        send.reserve_capacity(1);
        if send.capacity() == 0 {
            // If the stream has broken instead, sending says so.
            ready!(send.poll_capacity(cx));
        }
        let state = &mut *self.0.state.lock();
        let records = state.take_records();
        wake(&mut state.writer);
        Poll::Ready((records.into(), state.channel_dropped))
    }

    /// Returns when to look again.
    fn return_credit_if_idle(&self) -> Instant {
        let (state, now) = (&mut *self.0.state.lock(), Instant::now());
        if now < state.last_write + IDLE {
            return state.last_write + IDLE;
        }
        let spare = state.credit.saturating_sub(window::INITIAL).min(MAX_VALUE - state.to_return);
        state.credit -= spare;
        state.to_return += spare;
        now + IDLE
    }
}

impl Drop for Pump {
    fn drop(&mut self) {
        let state = &mut *self.0.state.lock();
        state.pump_stopped = true;
        state.outbound = Vec::new();
        if !state.end_received || state.end_read {
            self.0.spent.cancel();
        }
        wake(&mut state.reader);
        wake(&mut state.writer);
        self.0.meter.open_streams.fetch_sub(1, Relaxed);
    }
}

impl State {
    /// Copies, because a slice of HTTP/2's read buffer would keep all of that buffer alive.
    fn keep(&mut self, mut data: &[u8]) {
        if self.channel_dropped {
            return;
        }
        if let Some(last) = self.inbound.back_mut() {
            let (fits, rest) = data.split_at(data.len().min(last.capacity() - last.len()));
            last.extend_from_slice(fits);
            data = rest;
        }
        if !data.is_empty() {
            let mut buffer = BytesMut::with_capacity(data.len().max(MIN_INBOUND_BUFFER));
            buffer.extend_from_slice(data);
            self.inbound.push_back(buffer);
        }
    }

    fn take_records(&mut self) -> Vec<u8> {
        let mut records = std::mem::take(&mut self.outbound);
        if let Some((header, data)) = records.split_first_chunk_mut() {
            *header = Record::Data(data).header();
        }
        while self.to_grant > 0 {
            let bytes = self.to_grant.min(MAX_VALUE);
            self.to_grant -= bytes;
            records.extend(Record::Credit(bytes).header());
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
