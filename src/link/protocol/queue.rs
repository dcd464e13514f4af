//! The turns that a link's streams take to send.
//!
//! HTTP/2 would send all that it is given in order, so a few bytes would wait for a turn of every bulk transfer.
//! It is given little at a time instead, and the stream that has been served least goes next.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

/// A stream that has been quiet may send this much ahead of the busy ones.
const HEAD_START: u64 = 64 << 10;
/// A busy stream's pieces are sized for a turn this often: large on a fast link, small on a crowded one.
const ROUND: Duration = Duration::from_millis(100);
const MIN_PIECE: usize = 2 << 10;
const FIRST_PIECE: usize = 16 << 10;
pub const MAX_PIECE: usize = 64 << 10;

#[derive(Default)]
pub struct SendQueue(Mutex<Queue>);

#[derive(Default)]
struct Queue {
    /// Given to HTTP/2, and not yet written by it.
    unsent: usize,
    /// How many bytes a stream would have sent by now, had it always been busy.
    clock: u64,
    /// By the clock's reading when the stream's piece is due, and then by arrival.
    waiting: BTreeMap<(u64, u64), Waker>,
    arrivals: u64,
}

/// One stream's turns.
pub struct Turns {
    queue: Arc<SendQueue>,
    /// The clock's reading when its latest piece was due.
    due: u64,
    /// Its key in the queue, and when it joined.
    place: Option<((u64, u64), Instant)>,
    /// The most data that it may have ready for its next turn.
    pub piece: usize,
}

impl Turns {
    pub fn new(queue: Arc<SendQueue>) -> Self {
        Self { queue, due: 0, place: None, piece: FIRST_PIECE }
    }

    /// Waits for the stream's turn to send `bytes`. Whoever waits must poll again when woken, or leave.
    pub fn poll_turn(&mut self, bytes: usize, cx: &Context<'_>) -> Poll<()> {
        let mut queue = self.queue.0.lock();
        let (key, since) = *self.place.get_or_insert_with(|| {
            queue.arrivals += 1;
            self.due = self.due.max(queue.clock.saturating_sub(HEAD_START));
            ((self.due + bytes as u64, queue.arrivals), Instant::now())
        });
        if queue.unsent >= 2 * self.piece
            || queue.waiting.first_key_value().is_some_and(|(first, _)| *first < key)
        {
            queue.waiting.insert(key, cx.waker().clone());
            return Poll::Pending;
        }
        queue.waiting.remove(&key);
        self.place = None;
        // The clock also runs while only newcomers are served, so that a run of them cannot starve the others.
        queue.clock = key.0.max(queue.clock + (bytes / (2 * queue.waiting.len() + 2)) as u64);
        let fitting = self.piece as f64 * ROUND.div_duration_f64(since.elapsed()).min(2.0);
        self.piece = (fitting as usize).clamp(MIN_PIECE, MAX_PIECE);
        Poll::Ready(())
    }

    /// Uses the turn. The next stream's comes when HTTP/2 has written enough, which it shows by dropping the result.
    pub fn send(&mut self, records: Vec<u8>) -> Bytes {
        self.due += records.len() as u64;
        let mut queue = self.queue.0.lock();
        queue.unsent += records.len();
        queue.wake_first();
        drop(queue);
        Bytes::from_owner(Unsent(records, self.queue.clone()))
    }

    pub fn leave(&mut self) {
        if let Some((key, _)) = self.place.take() {
            let mut queue = self.queue.0.lock();
            queue.waiting.remove(&key);
            queue.wake_first();
        }
    }
}

impl Queue {
    fn wake_first(&self) {
        self.waiting.values().take(1).for_each(Waker::wake_by_ref);
    }
}

struct Unsent(Vec<u8>, Arc<SendQueue>);

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        let mut queue = self.1.0.lock();
        queue.unsent -= self.0.len();
        queue.wake_first();
    }
}
