//! Counts open connections, and makes room for new ones at the cost of those that have proved nothing.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Source;

#[derive(Clone, Copy)]
pub struct Capacity {
    pub total: usize,
    pub per_source: usize,
}

/// The key of the limit that was reached.
#[derive(Debug, PartialEq, Eq)]
pub struct Full(pub &'static str);

#[derive(Clone, Default)]
pub struct Admission(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    open: usize,
    last_id: u64,
    sources: HashMap<Source, Counts>,
}

#[derive(Default)]
struct Counts {
    open: usize,
    strangers: usize,
    /// Connections that have proved nothing yet, oldest first.
    evictable: BTreeMap<u64, Arc<Notify>>,
}

/// One connection's place. Dropping it frees the place.
pub struct Ticket {
    admission: Admission,
    source: Source,
    id: u64,
    eviction: Arc<Notify>,
    is_stranger: bool,
}

impl Admission {
    pub fn admit(&self, ip: IpAddr, capacity: Capacity) -> Result<Ticket, Full> {
        let source = Source::from(ip);
        let mut table = self.0.lock();
        let (open, evictable) =
            table.sources.get(&source).map_or((0, 0), |own| (own.open, own.evictable.len()));
        if open >= capacity.per_source {
            return Err(Full("max_connections_per_source"));
        }
        if table.open >= capacity.total && !table.evict_from_more_than(evictable) {
            return Err(Full("max_connections"));
        }
        table.open += 1;
        table.last_id += 1;
        let (id, eviction) = (table.last_id, Arc::new(Notify::new()));
        let own = table.sources.entry(source).or_default();
        own.open += 1;
        own.evictable.insert(id, eviction.clone());
        Ok(Ticket { admission: self.clone(), source, id, eviction, is_stranger: false })
    }

    /// For when the system runs out of descriptors before the limit is reached.
    pub fn evict_one(&self) {
        self.0.lock().evict_from_more_than(0);
    }

    pub fn open(&self) -> usize {
        self.0.lock().open
    }
}

impl Table {
    /// Takes from the source that holds most, so that a flood pushes out its own connections first.
    fn evict_from_more_than(&mut self, count: usize) -> bool {
        let greediest =
            self.sources.values_mut().filter(|counts| counts.evictable.len() > count).max_by_key(|counts| {
                (counts.evictable.len(), Reverse(counts.evictable.first_key_value().map(|(id, _)| *id)))
            });
        let victim = greediest.and_then(|counts| counts.evictable.pop_first());
        victim.map(|(_, eviction)| eviction.notify_one()).is_some()
    }
}

impl Ticket {
    /// Counts the connection among its source's strangers until [`Ticket::trust`].
    pub fn enter_as_stranger(&mut self, per_source: usize) -> Result<(), Full> {
        let mut table = self.admission.0.lock();
        let own = table.sources.entry(self.source).or_default();
        if own.strangers >= per_source {
            return Err(Full("max_strangers_per_source"));
        }
        own.strangers += usize::from(!std::mem::replace(&mut self.is_stranger, true));
        Ok(())
    }

    pub fn is_stranger(&self) -> bool {
        self.is_stranger
    }

    /// From now on the connection keeps its place.
    pub fn trust(&mut self) {
        if let Some(own) = self.admission.0.lock().sources.get_mut(&self.source) {
            own.evictable.remove(&self.id);
            own.strangers -= usize::from(std::mem::take(&mut self.is_stranger));
        }
    }

    /// Ends when the place has been given to another, and the connection must close at once.
    pub fn evicted(&self) -> impl Future<Output = ()> + use<> {
        self.eviction.clone().notified_owned()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.trust();
        let mut table = self.admission.0.lock();
        table.open -= 1;
        if let Some(own) = table.sources.get_mut(&self.source) {
            own.open -= 1;
            if own.open == 0 {
                table.sources.remove(&self.source);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const CAPACITY: Capacity = Capacity { total: 4, per_source: 3 };

    fn admit(admission: &Admission, host: u8) -> Result<Ticket, Full> {
        admission.admit([192, 0, 2, host].into(), CAPACITY)
    }

    #[test]
    fn a_full_gateway_evicts_the_oldest_stranger_of_the_greediest_source() {
        let admission = Admission::default();
        let mut tickets = [1, 2, 2, 2].map(|host| admit(&admission, host).unwrap());
        tickets[1].trust();
        assert_eq!(admit(&admission, 2).err(), Some(Full("max_connections_per_source")));
        let _newcomer = admit(&admission, 3).unwrap();
        let evicted = tickets.each_ref().map(|ticket| ticket.evicted().now_or_never().is_some());
        assert_eq!(evicted, [false, false, true, false]);
        assert_eq!(admit(&admission, 3).err(), Some(Full("max_connections")));
    }

    #[test]
    fn trusted_connections_keep_their_places_until_they_end() {
        let admission = Admission::default();
        let mut tickets = Vec::from([1, 2, 3, 4].map(|host| admit(&admission, host).unwrap()));
        tickets.iter_mut().for_each(Ticket::trust);
        assert_eq!(admit(&admission, 5).err(), Some(Full("max_connections")));
        tickets.clear();
        assert_eq!((admission.open(), admission.0.lock().sources.len()), (0, 0));
    }

    #[test]
    fn a_trusted_connection_is_no_longer_counted_as_a_stranger() {
        let admission = Admission::default();
        let [mut first, mut second] = [1, 1].map(|host| admit(&admission, host).unwrap());
        first.enter_as_stranger(1).unwrap();
        assert_eq!(second.enter_as_stranger(1), Err(Full("max_strangers_per_source")));
        first.trust();
        assert_eq!(second.enter_as_stranger(1), Ok(()));
    }
}
