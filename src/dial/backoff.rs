//! Pauses between retries, and the jitter that keeps many clients from acting in step.

use std::time::Duration;

/// Pauses that double up to a limit, each with jitter.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    latest: Duration,
    jitter: fn(Duration) -> Duration,
}

impl Backoff {
    /// Each pause is [`jittered`].
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, latest: Duration::ZERO, jitter: jittered }
    }

    /// Each pause is [`shortened`], so that none is over `longest`.
    pub(super) fn capped(first: Duration, longest: Duration) -> Self {
        Self { jitter: shortened, ..Self::new(first, longest) }
    }

    pub fn next_pause(&mut self) -> Duration {
        self.latest = (self.latest * 2).max(self.first).min(self.longest);
        (self.jitter)(self.latest)
    }

    pub fn reset(&mut self) {
        self.latest = Duration::ZERO;
    }
}

/// Within a quarter either way, so that checks which started together drift apart.
pub fn jittered(period: Duration) -> Duration {
    period.mul_f64(0.75 + 0.5 * fastrand::f64())
}

/// Between half and all of `period`, so that the clients of a restarted server do not all come at once.
pub(super) fn shortened(period: Duration) -> Duration {
    period.mul_f64(0.5 + 0.5 * fastrand::f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_to_a_limit_and_differ() {
        let (first, longest) = (Duration::from_millis(100), Duration::from_secs(3));
        let mut backoff = Backoff::capped(first, longest);
        let pauses: Vec<Duration> = (0..1000).map(|_| backoff.next_pause()).collect();
        assert!(pauses[0] <= first);
        assert!(pauses[10..].iter().all(|pause| (longest / 2..=longest).contains(pause)));
        assert!(pauses[10..].iter().any(|pause| *pause != pauses[10]));
        backoff.reset();
        assert!(backoff.next_pause() <= first);
    }
}
