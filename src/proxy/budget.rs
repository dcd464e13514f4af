//! The memory that all connections together may hold in unfinished and unsent messages.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// An ordinary call that arrives in pieces. It is never refused, or whoever filled the budget would stop everyone.
const ALWAYS_ALLOWED: usize = 16 << 10;

#[derive(Default)]
pub struct Budget(Arc<AtomicUsize>);

/// One connection's part of the budget.
pub struct Share {
    total: Arc<AtomicUsize>,
    held: usize,
}

impl Budget {
    pub fn share(&self) -> Share {
        Share { total: self.0.clone(), held: 0 }
    }
}

impl Share {
    /// Records what the connection now holds. Returns false if it grew and took the total past `ceiling`.
    pub fn hold(&mut self, bytes: usize, ceiling: usize) -> bool {
        let bytes = if bytes > ALWAYS_ALLOWED { bytes } else { 0 };
        let before = std::mem::replace(&mut self.held, bytes);
        if bytes > before {
            return self.total.fetch_add(bytes - before, Ordering::Relaxed) + (bytes - before) <= ceiling;
        }
        if bytes < before {
            self.total.fetch_sub(before - bytes, Ordering::Relaxed);
        }
        true
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.hold(0, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_growth_past_the_ceiling_fails() {
        let budget = Budget::default();
        let (mut first, mut second) = (budget.share(), budget.share());
        assert!(first.hold(60_000, 100_000) && second.hold(40_000, 100_000));
        assert!(!second.hold(40_001, 100_000));
        assert!(first.hold(60_000, 100_000));
        drop(second);
        assert!(first.hold(100_000, 100_000));
    }

    #[test]
    fn a_full_budget_still_allows_small_messages() {
        let budget = Budget::default();
        let (mut first, mut second) = (budget.share(), budget.share());
        assert!(first.hold(100_000, 100_000) && second.hold(ALWAYS_ALLOWED, 100_000));
        assert!(!second.hold(ALWAYS_ALLOWED + 1, 100_000));
    }
}
