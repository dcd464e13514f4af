//! Staggered attempts, best first, of which none can hold up the rest.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until};

use super::semaphore::QueueTime;

/// While attempts hang and there is no other to start, one is asked for again this often.
const POLL: Duration = Duration::from_millis(200);
/// With [`Pace::AllBy`], so many get a head start each. When they all hang, order matters less than time.
const MAX_STAGGERED: usize = 4;

#[derive(Clone, Copy)]
pub enum Pace {
    /// Every attempt gets its head start.
    Steady,
    /// Every attempt has started after this long.
    AllBy(Duration),
}

pub struct Attempt<K, F> {
    key: K,
    head_start: Duration,
    queue_time: Option<QueueTime>,
    work: F,
}

impl<K, F> Attempt<K, F> {
    /// `key` tells the caller which attempt won, failed or is overdue.
    pub fn new(key: K, head_start: Duration, work: F) -> Self {
        Self { key, head_start, queue_time: None, work }
    }

    /// Adds the time that `queue_time` does not count to the head start.
    pub fn not_counting(self, queue_time: QueueTime) -> Self {
        Self { queue_time: Some(queue_time), ..self }
    }
}

/// Runs attempts until one succeeds, or else returns every error in the order in which they came.
///
/// `next` is told how many have started, and gives another if there is one. It is asked when the latest
/// has failed or used up its head start, and `overdue` hears of each that has used it up.
pub async fn race<K: Clone, T, E, F: Future<Output = Result<T, E>>>(
    pace: Pace,
    mut next: impl FnMut(usize) -> Option<Attempt<K, F>>,
    mut overdue: impl FnMut(K),
) -> Result<(K, T), Vec<(K, E)>> {
    let last_start = if let Pace::AllBy(limit) = pace { Some(Instant::now() + limit) } else { None };
    let capped = |time: Instant| last_start.map_or(time, |last_start| time.min(last_start));
    let (mut running, mut errors, mut started) = (FuturesUnordered::new(), Vec::new(), 0);
    loop {
        let (mut latest, mut due, mut queued) = (None, Instant::now() + POLL, None);
        match next(started) {
            Some(Attempt { key, head_start, queue_time, work }) => {
                started += 1;
                (latest, due, queued) = (Some(key.clone()), Instant::now() + head_start, queue_time);
                running.push(async move { (started, key, work.await) });
                if last_start.is_some() && running.len() > MAX_STAGGERED || capped(due) <= Instant::now() {
                    continue;
                }
            }
            None if running.is_empty() => return Err(errors),
            None => {}
        }
        let not_counted = || queued.as_ref().map_or(Duration::ZERO, QueueTime::not_counted);
        loop {
            let deadline = if latest.is_some() { capped(due + not_counted()) } else { due };
            tokio::select! {
                biased;
                Some((number, key, outcome)) = running.next() => match outcome {
                    Ok(value) => return Ok((key, value)),
                    Err(error) => {
                        errors.push((key, error));
                        if number == started || latest.is_none() {
                            break;
                        }
                    }
                },
                () = sleep_until(deadline) => {
                    let now = Instant::now();
                    if let Some(key) = latest.take_if(|_| now >= capped(due) + not_counted()) {
                        overdue(key);
                    }
                    if latest.is_none() || last_start.is_some_and(|last_start| now >= last_start) {
                        break;
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAD_START: Duration = Duration::from_millis(250);

    /// Each attempt ends after so many milliseconds, well or not.
    async fn run(pace: Pace, script: &[(u64, bool)]) -> (Result<usize, Vec<usize>>, Vec<usize>, u128) {
        let (start, mut overdue) = (Instant::now(), Vec::new());
        let attempt = |number: usize| {
            let &(delay, succeeds) = script.get(number)?;
            Some(Attempt::new(number, HEAD_START, async move {
                tokio::time::sleep(Duration::from_millis(delay)).await;
                succeeds.then_some(()).ok_or(())
            }))
        };
        let outcome = race(pace, attempt, |number| overdue.push(number)).await;
        let outcome = outcome.map(|won| won.0).map_err(|errors| errors.iter().map(|lost| lost.0).collect());
        (outcome, overdue, start.elapsed().as_millis())
    }

    #[tokio::test(start_paused = true)]
    async fn the_next_starts_at_a_failure_or_after_the_head_start() {
        assert_eq!(run(Pace::Steady, &[]).await, (Err(vec![]), vec![], 0));
        assert_eq!(run(Pace::Steady, &[(10, false), (9000, true), (5, true)]).await, (Ok(2), vec![1], 265));
        assert_eq!(run(Pace::Steady, &[(900, false), (5, false)]).await, (Err(vec![1, 0]), vec![0], 900));
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_steady_pace_waits_for_each_of_many_that_hang() {
        let script = [vec![(9000, false); 6], vec![(5, true)]].concat();
        assert_eq!(run(Pace::Steady, &script).await.2, 1505);
        assert_eq!(run(Pace::AllBy(Duration::from_secs(5)), &script).await.2, 1005);
        assert_eq!(run(Pace::AllBy(Duration::from_millis(300)), &script).await.2, 305);
    }

    #[tokio::test(start_paused = true)]
    async fn an_attempt_that_becomes_possible_later_joins_one_that_hangs() {
        let possible = Instant::now() + Duration::from_secs(1);
        let attempt = |number: usize| {
            let work = tokio::time::sleep(Duration::from_secs(if number == 0 { 9 } else { 0 }));
            let work = futures_util::FutureExt::map(work, Ok::<(), ()>);
            (number == 0 || Instant::now() >= possible).then(|| Attempt::new(number, HEAD_START, work))
        };
        assert_eq!(race(Pace::Steady, attempt, drop).await, Ok((1, ())));
    }
}
