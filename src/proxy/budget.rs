//! The memory that all connections together may hold in unfinished and unsent messages.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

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
        assert!(first.hold(60, 100) && second.hold(40, 100));
        assert!(!second.hold(41, 100));
        assert!(first.hold(60, 100));
        drop(second);
        assert!(first.hold(100, 100));
    }
}
