//! Trying several ways to a controller, best first, without letting any of them hold up the rest.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until};

use super::semaphore::QueueTime;

/// Every attempt has started by then, which leaves it time inside a consumer's two seconds.
pub const LAST_START: Duration = Duration::from_millis(1200);
/// So many attempts get a head start each. When they all hang, order matters less than time.
const IN_TURN: usize = 4;

pub struct Entrant {
    head_start: Duration,
    /// What this excuses is added to the head start.
    pub wait: QueueTime,
}

impl Entrant {
    pub fn new(head_start: Duration) -> Self {
        Self { head_start, wait: QueueTime::default() }
    }
}

/// Runs `attempt(0)`, `attempt(1)` and so on until one succeeds, and returns its number and result, or
/// else every error in order. The next starts when the latest has failed or used up its head start.
/// `overdue` hears of each that has used it up. All have started by `last_start`.
pub async fn race<T, E, F: Future<Output = Result<T, E>>>(
    entrants: &[Entrant],
    last_start: Duration,
    mut attempt: impl FnMut(usize) -> F,
    mut overdue: impl FnMut(usize),
) -> Result<(usize, T), Vec<E>> {
    let last_start = Instant::now() + last_start;
    let (mut running, mut errors) = (FuturesUnordered::new(), Vec::new());
    for (number, entrant) in entrants.iter().enumerate() {
        let work = attempt(number);
        running.push(async move { (number, work.await) });
        let due = Instant::now() + entrant.head_start;
        let deadline = || (due + entrant.wait.excused()).min(last_start);
        if running.len() > IN_TURN || deadline() <= Instant::now() {
            continue;
        }
        loop {
            tokio::select! {
                biased;
                Some((finished, outcome)) = running.next() => match outcome {
                    Ok(value) => return Ok((finished, value)),
                    Err(error) => {
                        errors.push((finished, error));
                        if finished == number {
                            break;
                        }
                    }
                },
                () = sleep_until(deadline()) => {
                    let (now, excused) = (Instant::now(), entrant.wait.excused());
                    if now >= due.min(last_start) + excused {
                        break overdue(number);
                    } else if now >= last_start {
                        break;
                    }
                }
            }
        }
    }
    while let Some((finished, outcome)) = running.next().await {
        match outcome {
            Ok(value) => return Ok((finished, value)),
            Err(error) => errors.push((finished, error)),
        }
    }
    errors.sort_by_key(|&(number, _)| number);
    Err(errors.into_iter().map(|(_, error)| error).collect())
}
