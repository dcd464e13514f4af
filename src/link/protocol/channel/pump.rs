//! The task that moves one stream's records between its buffers and HTTP/2.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use h2::{RecvStream, SendStream};
use tokio::time::{Instant, sleep};

use super::{Pump, State, Writing, wait, wake};
use crate::link::protocol::hello::Malformed;
use crate::link::protocol::record::{Decoder, MAX_VALUE, Record};
use crate::link::protocol::window;

/// How long a reader has to take what is left of a stream that has broken.
const LINGER: Duration = Duration::from_secs(2);
/// A writer that pauses for this long gives back its spare credit, for other streams to use.
const IDLE: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
enum Broken {
    #[error(transparent)]
    Link(#[from] h2::Error),
    #[error(transparent)]
    Peer(#[from] Malformed),
    #[error("it was closed to make room in limits.max_buffered")]
    Evicted,
}

impl Pump {
    pub fn is_wanted(&self) -> bool {
        !self.shared.state.lock().channel_dropped
    }

    /// Runs until both ends have closed the stream, or it breaks. Without `halves` it has broken already.
    /// Once `reset` ends, the channel fails as a reset socket does, but what was written is still delivered.
    pub async fn run(self, halves: Option<(SendStream<Bytes>, RecvStream)>, reset: impl Future<Output = ()>) {
        let shared = self.shared.clone();
        if let Some((mut send, mut receive)) = halves {
            shared.meter.counters.streams.fetch_add(self.caller.is_some().into(), Relaxed);
            if let Err(error) = self.carry(&mut send, &mut receive, reset).await {
                tracing::debug!(%error, "a link's stream broke");
                send.send_reset(h2::Reason::CANCEL);
            }
        }
        drop(self);
        // A whole transfer waits for its reader, however late. A cut one must not wait on a peer that never reads.
        let is_cut = |state: &State| !state.end_received && !state.channel_dropped;
        if is_cut(&shared.state.lock()) {
            sleep(LINGER).await;
            shared.abandoned.cancel();
        }
    }

    async fn carry(
        &self,
        send: &mut SendStream<Bytes>,
        receive: &mut RecvStream,
        reset: impl Future<Output = ()>,
    ) -> Result<(), Broken> {
        let mut decoder = Decoder::default();
        let (mut idle, mut evicted) = (pin!(sleep(IDLE)), pin!(self.shared.abandoned.cancelled()));
        let (mut reset, mut has_left) = (pin!(reset.fuse()), false);
        loop {
            let has_spare_credit = self.shared.state.lock().credit > window::INITIAL;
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
                () = &mut reset => self.shared.state.lock().reset(),
                () = &mut evicted => {
                    self.shared.state.lock().reset();
                    return Err(Broken::Evicted);
                }
            }
            tokio::task::coop::consume_budget().await;
        }
        if !has_left {
            send.send_data(Bytes::new(), true)?;
        }
        Ok(())
    }

    fn accept(&self, decoder: &mut Decoder, mut chunk: &[u8]) -> Result<(), Malformed> {
        let state = &mut *self.shared.state.lock();
        while let Some(record) = decoder.next(&mut chunk) {
            match record {
                Record::Data(_) if state.end_received => return Err(Malformed("data followed the end")),
                Record::Data(data) => {
                    state.window.on_data(data.len())?;
                    let counted = if self.shared.is_caller { data.len() as u64 } else { 0 };
                    self.shared.meter.counters.received.fetch_add(counted, Relaxed);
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
        self.shared.account(state);
        Ok(())
    }

    /// Waits until there is something to send, and the stream's turn. Also says whether it is the last.
    fn poll_records(&self, send: &mut SendStream<Bytes>, cx: &mut Context<'_>) -> Poll<(Bytes, bool)> {
        {
            let state = &mut *self.shared.state.lock();
            let has_records = state.outbound.len() + state.to_return > 0 || state.to_grant.is_some();
            if !has_records && state.writing != Writing::ShutDown && !state.channel_dropped {
                return wait(&mut state.pump, cx);
            }
        }
        send.reserve_capacity(1);
        if send.capacity() == 0 {
            // If the stream has broken instead, sending says so.
            ready!(send.poll_capacity(cx));
        }
        let state = &mut *self.shared.state.lock();
        ready!(state.turns.poll_turn(state.outbound.len(), cx));
        let records = state.take_records();
        self.shared.account(state);
        wake(&mut state.writer);
        Poll::Ready((state.turns.send(records), state.channel_dropped))
    }

    /// Returns when to look again.
    fn return_credit_if_idle(&self) -> Instant {
        let (state, now) = (&mut *self.shared.state.lock(), Instant::now());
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
        let state = &mut *self.shared.state.lock();
        (state.pump_stopped, state.outbound) = (true, Vec::new());
        state.turns.leave();
        self.shared.account(state);
        self.shared.stopped.cancel();
        wake(&mut state.reader);
        wake(&mut state.writer);
        self.shared.meter.open_streams.fetch_sub(self.shared.is_caller.into(), Relaxed);
    }
}
