//! How much one stream may receive before its reader has caught up.
//!
//! A window starts small and follows the rate at which the stream is read, so a stalled reader
//! holds little and a fast one on a long path is not held back.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::Instant;

use super::hello::Malformed;

/// The credit with which each direction of a stream starts. Part of the protocol.
pub const INITIAL: usize = 64 << 10;
pub const MAX: usize = 16 << 20;
/// On a shorter path the wait is for the scheduler, not the network.
const MIN_ROUND_TRIP: Duration = Duration::from_millis(10);

/// What the windows of one site, export, link or import have grown by.
#[derive(Debug, Default)]
pub struct WindowBudget {
    spent: AtomicUsize,
}

impl WindowBudget {
    /// No window holds more than a sixth of what is free of `total`, so later streams can still grow.
    fn take(&self, wanted: usize, held: usize, total: usize) -> usize {
        let share = |spent: usize| wanted.min((total.saturating_sub(spent) / 6).saturating_sub(held));
        self.spent.fetch_update(Relaxed, Relaxed, |spent| Some(spent + share(spent))).map_or(0, share)
    }
}

#[derive(Debug)]
pub struct Window {
    /// The sum of `credit`, `read` and the bytes that wait for the reader.
    size: usize,
    /// What the sender may still send.
    credit: usize,
    /// Read since the last grant.
    read: usize,
    last_grant: Instant,
    budget: Arc<WindowBudget>,
    /// What all the windows that share `budget` may grow by.
    total: usize,
}

impl Window {
    pub fn new(budget: Arc<WindowBudget>, total: usize, now: Instant) -> Self {
        Self { size: INITIAL, credit: INITIAL, read: 0, last_grant: now, budget, total }
    }

    pub fn on_data(&mut self, bytes: usize) -> Result<(), Malformed> {
        self.credit = self.credit.checked_sub(bytes).ok_or(Malformed("data was sent without credit"))?;
        Ok(())
    }

    pub fn on_return(&mut self, bytes: usize) -> Result<(), Malformed> {
        let kept = self.credit.checked_sub(bytes).filter(|&kept| kept >= INITIAL);
        self.credit = kept.ok_or(Malformed("too much credit was returned"))?;
        let unclaimed = std::mem::take(&mut self.read);
        self.shrink(bytes + unclaimed);
        Ok(())
    }

    /// Returns the credit to send, which is mostly none. `round_trip` must leave out the time in queues, or the
    /// window would grow to fill them, and they with it.
    pub fn on_read(&mut self, bytes: usize, round_trip: Duration, now: Instant) -> usize {
        self.read += bytes;
        if self.read < self.size / 4 {
            return 0;
        }
        let read = std::mem::take(&mut self.read);
        let elapsed = now.duration_since(std::mem::replace(&mut self.last_grant, now));
        let per_round_trip = read as f64 * round_trip.max(MIN_ROUND_TRIP).div_duration_f64(elapsed);
        let grant = match self.size as f64 / per_round_trip {
            ..4.0 => read + self.grow(read),
            32.0.. => read - self.shrink(read),
            _ => read,
        };
        self.credit += grant;
        grant
    }

    fn grow(&mut self, wanted: usize) -> usize {
        let bytes = self.budget.take(wanted.min(MAX - self.size), self.size - INITIAL, self.total);
        self.size += bytes;
        bytes
    }

    fn shrink(&mut self, wanted: usize) -> usize {
        let bytes = wanted.min(self.size - INITIAL);
        self.size -= bytes;
        self.budget.spent.fetch_sub(bytes, Relaxed);
        bytes
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.shrink(self.size);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const BUDGET: usize = 128 << 20;
    const ROUND_TRIP: Duration = Duration::from_millis(100);

    /// The sender uses all its credit, and the reader takes it one `interval` later.
    fn cycle(window: &mut Window, interval: Duration) {
        let bytes = window.credit;
        window.on_data(bytes).unwrap();
        window.on_read(bytes, ROUND_TRIP, window.last_grant + interval);
    }

    fn grown(budget: &Arc<WindowBudget>) -> Window {
        let mut window = Window::new(budget.clone(), BUDGET, Instant::now());
        (0..8).for_each(|_| cycle(&mut window, ROUND_TRIP));
        window
    }

    #[test]
    fn a_window_follows_its_reader() {
        let budget = Arc::default();
        let mut window = grown(&budget);
        assert_eq!(window.size, MAX);
        cycle(&mut window, ROUND_TRIP * 100);
        assert_eq!((window.size, window.credit, budget.spent.load(Relaxed)), (INITIAL, INITIAL, 0));
    }

    #[test]
    fn all_windows_together_stay_within_the_budget() {
        let budget = Arc::default();
        let windows: Vec<Window> = (0..5000).map(|_| grown(&budget)).collect();
        assert!(windows.iter().map(|window| window.size - INITIAL).sum::<usize>() <= BUDGET);
        assert!(windows.iter().all(|window| window.credit >= INITIAL));
        drop(windows);
        assert_eq!(budget.spent.load(Relaxed), 0);
    }

    #[test]
    fn returned_credit_goes_back_to_the_budget() {
        let budget = Arc::default();
        let mut window = grown(&budget);
        assert!(window.on_return(MAX - INITIAL + 1).is_err());
        window.on_return(MAX - INITIAL).unwrap();
        assert_eq!(budget.spent.load(Relaxed), 0);
        assert!(window.on_data(INITIAL + 1).is_err());
    }

    proptest! {
        #[test]
        fn no_history_loses_credit(steps in prop::collection::vec((0..3u8, 1..MAX, 0..5000u64), 0..200)) {
            let mut now = Instant::now();
            let (mut window, mut waiting) = (Window::new(Arc::default(), BUDGET, now), 0);
            for (step, bytes, millis) in steps {
                now += Duration::from_millis(millis / 50 * (millis % 3));
                match step {
                    0 => {
                        waiting += bytes.min(window.credit);
                        window.on_data(bytes.min(window.credit)).unwrap();
                    }
                    1 => {
                        window.on_read(bytes.min(waiting), ROUND_TRIP, now);
                        waiting -= bytes.min(waiting);
                    }
                    _ => drop(window.on_return(bytes.min(window.credit.saturating_sub(INITIAL)))),
                }
                prop_assert_eq!(window.size, window.credit + window.read + waiting);
                prop_assert!((INITIAL..=MAX).contains(&window.size));
                prop_assert!(waiting > 0 || window.credit > 0);
            }
        }
    }
}
