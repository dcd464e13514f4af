//! The memory that all connections together may hold in unfinished and unsent messages.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::net::Source;

/// An ordinary call that arrives in pieces. It is not counted, so it is never refused and takes no lock.
const ALWAYS_ALLOWED: usize = 16 << 10;
/// Strangers together get this fraction, so that the rest is there for those who hold a grant.
const STRANGERS_PART: usize = 4;

#[derive(Default)]
pub struct MemoryBudget(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    holdings: HashMap<NonZeroU64, Holding>,
    total: usize,
    strangers_total: usize,
    added: u64,
}

struct Holding {
    source: Source,
    bytes: usize,
    is_stranger: bool,
    since: Instant,
    waker: Waker,
}

/// One connection's part of the budget.
pub struct MemoryShare {
    table: Arc<Mutex<Table>>,
    source: Source,
    /// `Some` while it is counted. If the table no longer has it, the connection must close.
    id: Option<NonZeroU64>,
}

/// What one connection holds now.
#[derive(Clone, Copy)]
pub struct Held {
    pub bytes: usize,
    pub is_stranger: bool,
}

impl MemoryBudget {
    pub fn share(&self, source: Source) -> MemoryShare {
        MemoryShare { table: self.0.clone(), source, id: None }
    }
}

impl MemoryShare {
    /// Returns false if this connection must close to make room. If another's growth decides that later,
    /// `waker` is woken.
    pub fn hold(&mut self, held: Held, limit: usize, waker: &Waker, now: Instant) -> bool {
        let Held { bytes, is_stranger } = held;
        if self.id.is_none() && bytes <= ALWAYS_ALLOWED {
            return true;
        }
        let mut table = self.table.lock();
        let (before, since) = match self.id.map(|id| table.remove(id)) {
            Some(Some(old)) => (old.bytes, old.since),
            Some(None) => return false,
            None => (0, now),
        };
        if bytes <= ALWAYS_ALLOWED {
            self.id = None;
            return true;
        }
        table.added += 1;
        let id = *self.id.get_or_insert(NonZeroU64::MIN.saturating_add(table.added));
        table.insert(id, Holding { source: self.source, bytes, is_stranger, since, waker: waker.clone() });
        // Others are not closed for one that could never fit.
        if bytes > before && bytes > limit / if is_stranger { STRANGERS_PART } else { 1 } {
            table.remove(id);
        } else if bytes > before {
            table.make_room(limit, now);
        }
        table.holdings.contains_key(&id)
    }
}

impl Drop for MemoryShare {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.table.lock().remove(id);
        }
    }
}

impl Table {
    fn insert(&mut self, id: NonZeroU64, holding: Holding) {
        self.total += holding.bytes;
        self.strangers_total += if holding.is_stranger { holding.bytes } else { 0 };
        self.holdings.insert(id, holding);
    }

    fn remove(&mut self, id: NonZeroU64) -> Option<Holding> {
        let holding = self.holdings.remove(&id)?;
        self.total -= holding.bytes;
        self.strangers_total -= if holding.is_stranger { holding.bytes } else { 0 };
        Some(holding)
    }

    fn make_room(&mut self, limit: usize, now: Instant) {
        loop {
            let only_strangers = self.strangers_total > limit / STRANGERS_PART;
            if !only_strangers && self.total <= limit {
                return;
            }
            let Some(heaviest) = self.heaviest(only_strangers, now).and_then(|id| self.remove(id)) else {
                return;
            };
            heaviest.waker.wake();
        }
    }

    /// Weighs bytes by how long they have been held: first the sources, then the heaviest one's connections.
    /// By size alone, one large message in transit would lose to many small ones that never end.
    fn heaviest(&self, only_strangers: bool, now: Instant) -> Option<NonZeroU64> {
        let weight = |holding: &Holding| {
            holding.bytes as u128 * now.saturating_duration_since(holding.since).as_micros().max(1)
        };
        let candidates = self.holdings.iter().filter(|(_, holding)| holding.is_stranger || !only_strangers);
        let mut sources = HashMap::<Source, u128>::new();
        for (_, holding) in candidates.clone() {
            *sources.entry(holding.source).or_default() += weight(holding);
        }
        let (source, _) = sources.into_iter().max_by_key(|&(_, weight)| weight)?;
        let own = candidates.filter(|(_, holding)| holding.source == source);
        own.max_by_key(|(_, holding)| weight(holding)).map(|(id, _)| *id)
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;
    use std::time::Duration;

    use super::*;

    const LIMIT: usize = 400_000;

    struct Fixture {
        budget: MemoryBudget,
        start: Instant,
    }

    impl Fixture {
        fn new() -> Self {
            Self { budget: MemoryBudget::default(), start: Instant::now() }
        }

        fn share(&self, host: u8) -> MemoryShare {
            self.budget.share(IpAddr::from([192, 0, 2, host]).into())
        }

        fn hold(&self, share: &mut MemoryShare, bytes: usize, is_stranger: bool, second: u64) -> bool {
            let now = self.start + Duration::from_secs(second);
            share.hold(Held { bytes, is_stranger }, LIMIT, Waker::noop(), now)
        }
    }

    #[test]
    fn a_large_newcomer_displaces_old_small_holdings_of_any_number_of_sources() {
        for sources in [1, 20] {
            let f = Fixture::new();
            let mut old: Vec<_> = (0..20).map(|n| f.share(n % sources)).collect();
            assert!(old.iter_mut().all(|share| f.hold(share, 20_000, false, 0)));
            let mut newcomer = f.share(0);
            assert!(f.hold(&mut newcomer, 100_000, false, 20) && f.hold(&mut newcomer, 200_000, false, 21));
            old.retain_mut(|share| f.hold(share, 20_000, false, 21));
            assert_eq!(old.len(), 10);
            drop((old, newcomer));
            assert_eq!(f.budget.0.lock().total, 0);
        }
    }

    #[test]
    fn a_source_is_weighed_as_a_whole() {
        let f = Fixture::new();
        let (mut slow, mut many) = (f.share(1), [2; 3].map(|host| f.share(host)));
        assert!(f.hold(&mut slow, 130_000, false, 0));
        assert!(many.iter_mut().all(|share| f.hold(share, 90_000, false, 0)));
        assert!(f.hold(&mut slow, 140_000, false, 5));
    }

    #[test]
    fn the_strangers_quarter_is_their_own() {
        let f = Fixture::new();
        let [mut grantee, mut first, mut second] = [1, 2, 3].map(|host| f.share(host));
        assert!(f.hold(&mut grantee, 250_000, false, 0) && f.hold(&mut first, 100_000, true, 1));
        assert!(f.hold(&mut second, 20_000, true, 2));
        assert!(!f.hold(&mut first, 100_000, true, 2) && f.hold(&mut grantee, 250_000, false, 2));
    }

    #[test]
    fn what_can_never_fit_or_is_small_displaces_nobody() {
        let f = Fixture::new();
        let mut full = f.share(1);
        assert!(f.hold(&mut full, LIMIT, false, 0));
        assert!(f.hold(&mut f.share(2), ALWAYS_ALLOWED, true, 1));
        assert!(
            !f.hold(&mut f.share(2), LIMIT / 4 + 1, true, 1) && !f.hold(&mut f.share(2), LIMIT + 1, false, 1)
        );
        assert!(f.hold(&mut full, LIMIT, false, 2));
    }
}
