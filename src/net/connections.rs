//! Counts open connections, and makes room for new ones by evicting strangers: those with no grant or token.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::ClientPrefix;
use crate::telemetry::Reason;

/// A source may hold this many connections without a grant before it is evicted first. Otherwise a flood of one
/// connection from each of many sources would outrank every consumer, whose address updater never shows a grant.
const FREE_STRANGERS: usize = 32;

#[derive(Clone, Copy)]
pub struct Capacity {
    pub total: usize,
    pub per_source: usize,
    /// Of the total, the strangers.
    pub strangers: usize,
}

#[derive(Clone, Default)]
pub struct SlotTable(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    open: usize,
    strangers: usize,
    last_id: u64,
    sources: HashMap<ClientPrefix, Counts>,
    /// The sources that have strangers. The last is evicted from first.
    ranking: BTreeMap<Rank, ClientPrefix>,
}

/// A source's excess, then whether all its connections are strangers, then the age of its oldest stranger.
type Rank = (usize, bool, Reverse<u64>);

#[derive(Default)]
struct Counts {
    open: usize,
    relaying_strangers: usize,
    /// Oldest first.
    strangers: BTreeMap<u64, Arc<SetOnce<Reason>>>,
}

/// Counts one connection against the limits until it is dropped.
pub struct Slot {
    connections: SlotTable,
    source: ClientPrefix,
    id: u64,
    eviction: Arc<SetOnce<Reason>>,
    is_stranger: bool,
}

impl SlotTable {
    pub fn open_slot(&self, ip: IpAddr, capacity: Capacity) -> Result<Slot, Reason> {
        let source = ClientPrefix::from(ip);
        let mut table = self.0.lock();
        let (open, excess) = table.sources.get(&source).map_or((0, 0), |own| (own.open, own.excess()));
        if open >= capacity.per_source {
            return Err(Reason::MaxConnectionsPerSource);
        }
        if table.open >= capacity.total {
            table.make_room(excess, Reason::MaxConnections)?;
        } else if table.strangers >= capacity.strangers {
            table.make_room(excess, Reason::MaxStrangers)?;
        }
        table.last_id += 1;
        let (id, eviction) = (table.last_id, Arc::new(SetOnce::new()));
        table.update(source, |own| {
            own.open += 1;
            own.strangers.insert(id, eviction.clone());
        });
        Ok(Slot { connections: self.clone(), source, id, eviction, is_stranger: false })
    }

    /// For when the system runs out of descriptors before the limit is reached.
    pub fn evict_one(&self) {
        let _ = self.0.lock().make_room(0, Reason::MaxConnections);
    }

    pub fn open(&self) -> usize {
        self.0.lock().open
    }
}

impl Table {
    /// Evicts from the source with the largest excess, unless the new connection's source has as much.
    fn make_room(&mut self, own_excess: usize, limit: Reason) -> Result<(), Reason> {
        let (&(excess, ..), &source) = self.ranking.last_key_value().ok_or(limit)?;
        if own_excess > 0 && own_excess >= excess {
            return Err(limit);
        }
        let (_, eviction) = self.update(source, |counts| counts.strangers.pop_first()).ok_or(limit)?;
        let _ = eviction.set(limit);
        Ok(())
    }

    /// Changes one source's counts, and all that follows from them.
    fn update<T>(&mut self, source: ClientPrefix, change: impl FnOnce(&mut Counts) -> T) -> T {
        let counts = self.sources.entry(source).or_default();
        self.open -= counts.open;
        self.strangers -= counts.strangers.len();
        if let Some(rank) = counts.rank() {
            self.ranking.remove(&rank);
        }
        let outcome = change(counts);
        self.open += counts.open;
        self.strangers += counts.strangers.len();
        self.ranking.extend(counts.rank().map(|rank| (rank, source)));
        if counts.open == 0 {
            self.sources.remove(&source);
        }
        outcome
    }
}

impl Counts {
    /// Strangers beyond the free ones. Each trusted connection allows one more, for its discharge request.
    fn excess(&self) -> usize {
        let trusted = self.open - self.strangers.len();
        self.strangers.len().saturating_sub(FREE_STRANGERS + trusted)
    }

    fn rank(&self) -> Option<Rank> {
        let is_unknown = self.strangers.len() == self.open;
        self.strangers.first_key_value().map(|(&oldest, _)| (self.excess(), is_unknown, Reverse(oldest)))
    }
}

impl Slot {
    /// Counts the connection among its source's strangers until [`Slot::trust`].
    pub fn enter_as_stranger(&mut self, per_source: usize) -> Result<(), Reason> {
        let mut table = self.connections.0.lock();
        let own = table.sources.entry(self.source).or_default();
        if own.relaying_strangers >= per_source {
            return Err(Reason::MaxStrangersPerSource);
        }
        own.relaying_strangers += usize::from(!std::mem::replace(&mut self.is_stranger, true));
        Ok(())
    }

    pub fn is_stranger(&self) -> bool {
        self.is_stranger
    }

    /// From now on the connection cannot be evicted.
    pub fn trust(&mut self) {
        self.connections.0.lock().update(self.source, |own| {
            own.strangers.remove(&self.id);
            own.relaying_strangers -= usize::from(std::mem::take(&mut self.is_stranger));
        });
    }

    /// Ends when the slot has been given to another, and the connection must close at once.
    pub fn evicted(&self) -> impl Future<Output = Reason> + use<> {
        let eviction = self.eviction.clone();
        async move { *eviction.wait().await }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.trust();
        self.connections.0.lock().update(self.source, |own| own.open -= 1);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const CAPACITY: Capacity = Capacity { total: 100, per_source: 100, strangers: 100 };

    fn open_slot(connections: &SlotTable, host: u8) -> Result<Slot, Reason> {
        connections.open_slot([192, 0, 2, host].into(), CAPACITY)
    }

    fn fill(connections: &SlotTable, hosts: impl IntoIterator<Item = u8>) -> Vec<Slot> {
        hosts.into_iter().map(|host| open_slot(connections, host).unwrap()).collect()
    }

    fn evicted(slots: &[Slot]) -> Vec<usize> {
        (0..slots.len()).filter(|&index| slots[index].evicted().now_or_never().is_some()).collect()
    }

    #[test]
    fn a_full_gateway_evicts_the_oldest_stranger_of_the_source_with_most() {
        let connections = SlotTable::default();
        let mut slots = fill(&connections, [1; 40].into_iter().chain([2; 60]));
        slots[40].trust();
        assert_eq!(open_slot(&connections, 2).err(), Some(Reason::MaxConnections));
        let _newcomer = open_slot(&connections, 1).unwrap();
        assert_eq!(evicted(&slots), [41]);
    }

    #[test]
    fn one_connection_from_each_of_many_sources_does_not_lock_a_consumer_out() {
        let connections = SlotTable::default();
        let flood = fill(&connections, 1..=100);
        let consumer = fill(&connections, [200; FREE_STRANGERS]);
        assert_eq!((evicted(&flood), evicted(&consumer)), ((0..FREE_STRANGERS).collect(), vec![]));
    }

    #[test]
    fn trusted_connections_allow_their_source_more_strangers() {
        let connections = SlotTable::default();
        let mut slots = fill(&connections, [1; 66].into_iter().chain([2; 34]));
        slots[..20].iter_mut().for_each(Slot::trust);
        let _newcomer = open_slot(&connections, 1).unwrap();
        assert_eq!(evicted(&slots), [66]);
    }

    #[test]
    fn a_burst_from_many_sources_does_not_evict_a_known_consumers_discharge_request() {
        let connections = SlotTable::default();
        let mut consumer = fill(&connections, [255; 2]);
        consumer[0].trust();
        let mut flood = Vec::new();
        for host in 1..=250 {
            flood.push(open_slot(&connections, host).unwrap());
            flood.retain(|slot| slot.evicted().now_or_never().is_none());
        }
        assert_eq!((flood.len(), evicted(&consumer)), (98, vec![]));
    }

    #[test]
    fn trusted_connections_keep_their_slots_until_they_end() {
        let connections = SlotTable::default();
        let mut slots = fill(&connections, 1..=100);
        slots.iter_mut().for_each(Slot::trust);
        assert_eq!(open_slot(&connections, 200).err(), Some(Reason::MaxConnections));
        slots.clear();
        let table = connections.0.lock();
        assert_eq!((table.open, table.strangers, table.sources.len(), table.ranking.len()), (0, 0, 0, 0));
    }

    #[test]
    fn a_trusted_connection_is_no_longer_counted_as_a_stranger() {
        let connections = SlotTable::default();
        let [mut first, mut second] = [1, 1].map(|host| open_slot(&connections, host).unwrap());
        first.enter_as_stranger(1).unwrap();
        assert_eq!(second.enter_as_stranger(1), Err(Reason::MaxStrangersPerSource));
        first.trust();
        assert_eq!(second.enter_as_stranger(1), Ok(()));
    }
}
