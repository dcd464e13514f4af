//! The memory that all connections together may hold: unfinished and unsent messages, and links' streams.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::ClientPrefix;

/// An ordinary call that arrives in pieces. It is not counted, so it is never refused and takes no lock.
const ALWAYS_ALLOWED: usize = 16 << 10;
/// The same for a link's stream. Less, because its caller may need no credential to fill it.
pub const STREAM_ALLOWANCE: usize = 2 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Granted,
    Stranger,
    Stream,
}

impl Class {
    /// What all of the class may hold together. A quarter is always there for those who hold a grant.
    fn part_of(self, limit: usize) -> usize {
        match self {
            Self::Granted => limit,
            Self::Stranger => limit / 4,
            Self::Stream => limit / 2,
        }
    }
}

#[derive(Clone, Default)]
pub struct MemoryBudget(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    holdings: HashMap<NonZeroU64, Holding>,
    /// By [`Class`].
    totals: [usize; 3],
    added: u64,
    /// For streams. A relay brings the limit with its rules.
    limit: Option<usize>,
}

struct Holding {
    source: ClientPrefix,
    bytes: usize,
    class: Class,
    since: Instant,
    waker: Waker,
}

/// One connection's part of the budget.
pub struct MemoryShare {
    table: Arc<Mutex<Table>>,
    source: ClientPrefix,
    /// `Some` while it is counted. If the table no longer has it, the connection must close.
    id: Option<NonZeroU64>,
    has_progressed: bool,
}

/// What one connection holds now.
#[derive(Clone, Copy)]
pub struct Held {
    pub bytes: usize,
    pub is_stranger: bool,
}

impl MemoryBudget {
    pub fn share(&self, source: ClientPrefix) -> MemoryShare {
        MemoryShare { table: self.0.clone(), source, id: None, has_progressed: false }
    }

    pub fn set_limit(&self, limit: usize) {
        self.0.lock().limit = Some(limit);
    }

    /// What all streams together may hold.
    pub fn for_streams(&self) -> usize {
        Class::Stream.part_of(self.0.lock().limit.unwrap_or(usize::MAX))
    }
}

impl MemoryShare {
    /// Returns false if this connection must close to make room. If another's growth decides that later,
    /// `waker` is woken.
    pub fn hold(&mut self, held: Held, limit: usize, waker: &Waker, now: Instant) -> bool {
        let class = if held.is_stranger { Class::Stranger } else { Class::Granted };
        self.hold_as(class, held.bytes, Some(limit), waker, now)
    }

    /// [`Self::hold`], for a link's stream.
    pub fn hold_stream(&mut self, bytes: usize, waker: &Waker, now: Instant) -> bool {
        self.hold_as(Class::Stream, bytes, None, waker, now)
    }

    /// What it holds counts as new from its next change. A long transfer always holds something, and would
    /// otherwise lose to streams that have just stalled.
    pub fn note_progress(&mut self) {
        self.has_progressed = true;
    }

    fn hold_as(
        &mut self,
        class: Class,
        bytes: usize,
        limit: Option<usize>,
        waker: &Waker,
        now: Instant,
    ) -> bool {
        let has_progressed = std::mem::take(&mut self.has_progressed);
        let is_free = bytes <= if class == Class::Stream { STREAM_ALLOWANCE } else { ALWAYS_ALLOWED };
        if self.id.is_none() && is_free {
            return true;
        }
        let mut table = self.table.lock();
        let (before, since) = match self.id.map(|id| table.remove(id)) {
            Some(Some(old)) => (old.bytes, if has_progressed { now } else { old.since }),
            Some(None) => return false,
            None => (0, now),
        };
        if is_free {
            self.id = None;
            return true;
        }
        table.added += 1;
        let id = *self.id.get_or_insert(NonZeroU64::MIN.saturating_add(table.added));
        table.totals[class as usize] += bytes;
        table.holdings.insert(id, Holding { source: self.source, bytes, class, since, waker: waker.clone() });
        let limit = limit.or(table.limit).unwrap_or(usize::MAX);
        // Others are not closed for a holding that could never fit.
        if bytes > before && bytes > class.part_of(limit) {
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
    fn remove(&mut self, id: NonZeroU64) -> Option<Holding> {
        let holding = self.holdings.remove(&id)?;
        self.totals[holding.class as usize] -= holding.bytes;
        Some(holding)
    }

    fn make_room(&mut self, limit: usize, now: Instant) {
        loop {
            let is_over = |class: &Class| self.totals[*class as usize] > class.part_of(limit);
            let only = [Class::Stranger, Class::Stream].into_iter().find(is_over);
            if only.is_none() && self.totals.iter().sum::<usize>() <= limit {
                return;
            }
            let Some(heaviest) = self.heaviest(only, now).and_then(|id| self.remove(id)) else { return };
            heaviest.waker.wake();
        }
    }

    /// Weighs bytes by how long they have been held: first the sources, then the heaviest one's connections.
    /// By size alone, one large message in transit would lose to many small ones that never end.
    fn heaviest(&self, only: Option<Class>, now: Instant) -> Option<NonZeroU64> {
        let weight = |holding: &Holding| {
            holding.bytes as u128 * now.saturating_duration_since(holding.since).as_micros().max(1)
        };
        let candidates =
            self.holdings.iter().filter(|(_, holding)| only.is_none_or(|class| holding.class == class));
        let mut sources = HashMap::<ClientPrefix, u128>::new();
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
            assert_eq!(f.budget.0.lock().totals, [0; 3]);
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
    fn streams_get_half_and_displace_only_each_other() {
        let f = Fixture::new();
        f.budget.set_limit(LIMIT);
        let [mut grantee, mut first, mut second] = [1, 2, 3].map(|host| f.share(host));
        let stream = |share: &mut MemoryShare, bytes, second| {
            share.hold_stream(bytes, Waker::noop(), f.start + Duration::from_secs(second))
        };
        assert!(f.hold(&mut grantee, LIMIT / 2, false, 0) && stream(&mut first, LIMIT / 2, 1));
        assert!(stream(&mut second, STREAM_ALLOWANCE + 1, 2));
        assert!(!stream(&mut first, 0, 2) && f.hold(&mut grantee, LIMIT / 2, false, 2));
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
