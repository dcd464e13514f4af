//! A bound on the work in flight at one address, and the queue in front of it.
//!
//! The newest caller goes first. In an overload the oldest is about to give up, and serving in order of
//! arrival would spend every permit on a caller that has no time left to use it. Callers that never give
//! up come after those, and in order of arrival.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

#[derive(Clone, Default)]
pub struct LifoSemaphore(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    limit: usize,
    taken: usize,
    /// By rank. The back goes first.
    waiting: BTreeMap<u32, VecDeque<oneshot::Sender<Permit>>>,
    last_success: Option<Instant>,
}

/// Goes to the next caller when it is dropped.
pub struct Permit(Option<LifoSemaphore>);

impl LifoSemaphore {
    /// Waits until fewer than `limit` permits are taken.
    pub async fn take(&self, limit: usize, wait: &QueueTime) -> Permit {
        self.take_ranked(limit, 0, wait).await
    }

    /// [`Self::take`], after every caller of a lower `rank`.
    pub async fn take_ranked(&self, limit: usize, rank: u32, wait: &QueueTime) -> Permit {
        let handed_over = {
            let mut queue = self.0.lock();
            queue.limit = limit;
            if queue.taken < limit {
                queue.taken += 1;
                return Permit(Some(self.clone()));
            }
            let waiting = queue.waiting.entry(rank).or_default();
            if waiting.len() == waiting.capacity() {
                waiting.retain(|waiter| !waiter.is_closed());
            }
            let (sender, receiver) = oneshot::channel();
            match wait.1 {
                Patience::Hurried => waiting.push_back(sender),
                Patience::Patient => waiting.push_front(sender),
            }
            receiver
        };
        wait.0.lock().queue = Some((self.clone(), Instant::now()));
        let permit = handed_over.await.unwrap_or(Permit(None));
        let not_counted = wait.not_counted();
        *wait.0.lock() = Waited { not_counted, queue: None };
        permit
    }
}

impl Permit {
    /// Ends the permit, and tells those who wait that the address works.
    pub fn succeed(self) {
        if let Some(semaphore) = &self.0 {
            semaphore.0.lock().last_success = Some(Instant::now());
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let Some(semaphore) = self.0.take() else { return };
        loop {
            let mut queue = semaphore.0.lock();
            let next = if queue.taken > queue.limit {
                None
            } else {
                queue.waiting.values_mut().find_map(VecDeque::pop_back)
            };
            let Some(next) = next else {
                queue.taken -= 1;
                return;
            };
            drop(queue);
            match next.send(Permit(Some(semaphore.clone()))) {
                Ok(()) => return,
                Err(mut unwanted) => unwanted.0 = None,
            }
        }
    }
}

/// Whether a caller is about to give up.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Patience {
    #[default]
    Hurried,
    Patient,
}

/// How long one attempt has waited for permits.
#[derive(Clone, Default)]
pub struct QueueTime(Arc<Mutex<Waited>>, Patience);

#[derive(Default)]
struct Waited {
    not_counted: Duration,
    /// Where the attempt waits now, and since when.
    queue: Option<(LifoSemaphore, Instant)>,
}

impl QueueTime {
    pub fn new(patience: Patience) -> Self {
        Self(Arc::default(), patience)
    }

    /// The time spent behind others that succeeded, which says nothing against the address. Time behind
    /// others that hang is counted.
    pub fn not_counted(&self) -> Duration {
        let waited = self.0.lock();
        let current = waited.queue.as_ref().and_then(|(semaphore, since)| {
            semaphore.0.lock().last_success.map(|success| success.saturating_duration_since(*since))
        });
        waited.not_counted + current.unwrap_or_default()
    }
}
