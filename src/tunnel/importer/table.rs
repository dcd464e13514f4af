//! Which address of the pool stands for which name. No I/O.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest;
use ipnet::Ipv4Net;
use tokio::time::Instant;

use crate::config::Name;

/// Clients keep an address for far longer than its TTL, so it is given to another name only after this.
const REUSE_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

/// How often open connections count as a use, and each import's addresses are counted anew.
pub const SWEEP: Duration = Duration::from_secs(60);

pub struct AddressTable {
    pool: Ipv4Net,
    by_address: HashMap<Ipv4Addr, Entry>,
    by_name: HashMap<Arc<str>, Ipv4Addr>,
    /// The addresses that are not idle, by import. A name may be in none since a reload.
    held: HashMap<Option<Name>, usize>,
    counted: Option<Instant>,
}

struct Entry {
    /// An open connection holds a clone, which keeps the entry from being reused.
    name: Arc<str>,
    last_used: Instant,
}

impl Entry {
    fn is_open(&self) -> bool {
        Arc::strong_count(&self.name) > 2
    }

    /// Its last connection may have closed up to one sweep after `last_used`.
    fn is_idle(&self, now: Instant) -> bool {
        !self.is_open() && now >= self.last_used + SWEEP + REUSE_AFTER
    }
}

impl AddressTable {
    pub fn new(pool: Ipv4Net) -> Self {
        Self {
            pool,
            by_address: HashMap::new(),
            by_name: HashMap::new(),
            held: HashMap::new(),
            counted: None,
        }
    }

    /// All of the pool but its first and last address.
    pub fn capacity(&self) -> u32 {
        self.pool.hostmask().to_bits().saturating_sub(1)
    }

    pub fn len(&self) -> usize {
        self.by_address.len()
    }

    pub fn entries(&self) -> impl Iterator<Item = (Ipv4Addr, &str)> {
        self.by_address.iter().map(|(&address, entry)| (address, &*entry.name))
    }

    /// Counts as a use.
    pub fn address_of(&mut self, name: &str, now: Instant) -> Option<Ipv4Addr> {
        let address = *self.by_name.get(name)?;
        self.name_at(address, now).map(|_| address)
    }

    /// Counts as a use, and the address stays in use while the name is held.
    pub fn name_at(&mut self, address: Ipv4Addr, now: Instant) -> Option<Arc<str>> {
        let entry = self.by_address.get_mut(&address)?;
        entry.last_used = now;
        Some(entry.name.clone())
    }

    /// To be called every [`SWEEP`], so that an address was last used when its last connection closed.
    pub fn touch_open(&mut self, now: Instant) {
        self.by_address.values_mut().filter(|entry| entry.is_open()).for_each(|entry| entry.last_used = now);
    }

    /// Whether the import of `name` may take one more address: it must not hold more than are left. An address comes
    /// back only after a day, so room is kept even for an import that has not asked yet, or does not exist yet.
    pub fn has_share_left(
        &mut self,
        name: &str,
        import_of: impl Fn(&str) -> Option<Name>,
        now: Instant,
    ) -> bool {
        if self.counted.is_none_or(|counted| now >= counted + SWEEP) {
            self.held.clear();
            for entry in self.by_address.values().filter(|entry| !entry.is_idle(now)) {
                *self.held.entry(import_of(&entry.name)).or_default() += 1;
            }
            self.counted = Some(now);
        }
        let left = (self.capacity() as usize).saturating_sub(self.held.values().sum());
        left > 0 && self.held.get(&import_of(name)).is_none_or(|&held| held <= left)
    }

    /// Counts a new name against its import's share.
    pub fn count_for(&mut self, import: Option<Name>) {
        *self.held.entry(import).or_default() += 1;
    }

    /// The address that a new name should get: the first free one from its hash on, so that a lost table mostly
    /// comes back the same. `None` if the pool is full of names in use.
    pub fn choose(&self, name: &str, now: Instant) -> Option<Ipv4Addr> {
        let capacity = u64::from(self.capacity());
        if self.len() as u64 >= capacity {
            let idle = self.by_address.iter().filter(|(_, entry)| entry.is_idle(now));
            return idle
                .min_by_key(|&(&address, entry)| (entry.last_used, address))
                .map(|(&address, _)| address);
        }
        let hash = u64::from(u32::from_be_bytes(
            *digest::digest(&digest::SHA256, name.as_bytes()).as_ref().first_chunk()?,
        ));
        let address =
            |step| Ipv4Addr::from_bits(self.pool.network().to_bits() + 1 + ((hash + step) % capacity) as u32);
        (0..capacity).map(address).find(|address| !self.by_address.contains_key(address))
    }

    /// Replaces whatever had this address or this name. An address outside the pool is ignored.
    pub fn insert(&mut self, address: Ipv4Addr, name: &str, now: Instant) {
        if address <= self.pool.network() || address >= self.pool.broadcast() {
            return;
        }
        self.remove(address);
        let name = Arc::<str>::from(name);
        if let Some(old) = self.by_name.insert(name.clone(), address) {
            self.by_address.remove(&old);
        }
        self.by_address.insert(address, Entry { name, last_used: now });
    }

    pub fn remove(&mut self, address: Ipv4Addr) {
        if let Some(entry) = self.by_address.remove(&address) {
            self.by_name.remove(&entry.name);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn resolve(table: &mut AddressTable, name: &str, now: Instant) -> Option<Ipv4Addr> {
        let address = table.address_of(name, now).or_else(|| table.choose(name, now))?;
        if table.address_of(name, now).is_none() {
            table.insert(address, name, now);
        }
        Some(address)
    }

    proptest! {
        #[test]
        fn an_address_keeps_its_name_until_the_pool_is_full_and_it_has_been_idle_for_a_day(
            steps in prop::collection::vec((0..12_u8, 0..9_u32), 0..200),
        ) {
            let pool: Ipv4Net = "198.18.0.8/29".parse().unwrap();
            let (mut table, mut now) = (AddressTable::new(pool), Instant::now());
            let mut model = BTreeMap::<Ipv4Addr, (String, Instant)>::new();
            for (number, hours) in steps {
                now += HOUR * hours;
                let name = format!("pg-{number}.db");
                let known = model.iter().find(|(_, (other, _))| *other == name).map(|(&address, _)| address);
                let is_idle = |(_, used): &(String, Instant)| now >= *used + 24 * HOUR + SWEEP;
                let Some(address) = resolve(&mut table, &name, now) else {
                    prop_assert!(known.is_none() && model.len() == 6 && !model.values().any(is_idle));
                    continue;
                };
                prop_assert!(pool.hosts().any(|host| host == address));
                match (known, model.get(&address)) {
                    (Some(known), _) => prop_assert_eq!(address, known),
                    (None, Some(old)) => prop_assert!(model.len() == 6 && is_idle(old)),
                    (None, None) => {}
                }
                model.insert(address, (name, now));
                let entries: BTreeMap<_, _> = table.entries().collect();
                prop_assert!(entries.into_iter().eq(model.iter().map(|(&address, (name, _))| (address, &**name))));
            }
        }
    }

    #[test]
    fn a_lost_table_comes_back_the_same_in_any_order() {
        let names: Vec<String> =
            (0..20).map(|unit| format!("pg-{unit}.pg-endpoints.db.svc.cluster.local")).collect();
        let fill = |names: &mut dyn Iterator<Item = &String>| {
            let mut table = AddressTable::new("198.18.0.0/16".parse().unwrap());
            names
                .map(|name| (name.clone(), resolve(&mut table, name, Instant::now())))
                .collect::<BTreeMap<_, _>>()
        };
        assert_eq!(fill(&mut names.iter()), fill(&mut names.iter().rev()));
    }

    #[test]
    fn an_address_is_reused_only_a_day_after_its_last_connection_has_closed() {
        let (mut table, start) = (AddressTable::new("198.18.0.0/30".parse().unwrap()), Instant::now());
        let addresses = ["a", "b"].map(|name| resolve(&mut table, name, start).unwrap());
        let open = addresses.map(|address| table.name_at(address, start));
        assert_eq!(table.choose("c", start + 48 * HOUR), None);
        table.touch_open(start + 48 * HOUR);
        drop(open);
        assert_eq!(table.choose("c", start + 72 * HOUR), None);
        assert!(table.choose("c", start + 73 * HOUR).is_some());
    }

    #[test]
    fn an_import_takes_half_of_what_the_others_leave_and_idle_addresses_count_for_nobody() {
        let (mut table, start) = (AddressTable::new("198.18.0.0/24".parse().unwrap()), Instant::now());
        let import_of = |name: &str| Some(name.split_once('.')?.1.into());
        let mut flood = |import: &str, hours: u32| {
            let (now, names) =
                (start + hours * HOUR, (0..300).map(|number| format!("{hours}-{number}.{import}")));
            let takes = |name: &String| {
                let is_given =
                    table.has_share_left(name, import_of, now) && resolve(&mut table, name, now).is_some();
                is_given.then(|| table.count_for(import_of(name))).is_some()
            };
            names.filter(takes).count()
        };
        assert_eq!([flood("a", 0), flood("b", 0), flood("a", 1), flood("c", 1)], [128, 64, 0, 32]);
        assert_eq!(flood("b", 30), 128);
    }
}
