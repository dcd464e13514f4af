//! Keeps what `inspect` observed in each offer's relations, for as long as it is true and within fixed
//! bounds, and logs what is new.

use std::collections::{BTreeMap, HashSet};
use std::mem::discriminant;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use lru::LruCache;
use parking_lot::RwLock;

use crate::config::{Config, Name};
use crate::credentials::History;
use crate::inspect::workload::{
    Coverage, DataPart, Evidence, Finding, FindingKind, FindingObserver, Interface, Observation, Publisher,
    RelationId, Snippets,
};
use crate::juju::OfferUuid;
use crate::net::{Host, HostPort};

const MAX_RELATIONS: usize = 512;
/// So that one offer's consumers cannot crowd out the findings of the others.
const MAX_RELATIONS_PER_OFFER: usize = 16;
const MAX_UNITS_PER_SIDE: usize = 8;
/// In one relation. It fits all that one event from each side is examined for.
const MAX_DIGESTS: usize = 130;
/// Of relations' interfaces, and of addresses' owners. The longest unused is forgotten.
const MAX_REMEMBERED: NonZeroUsize = NonZeroUsize::new(50_000).unwrap();
/// How long an entry outlives its connection. A consumer that reconnects sends and gets everything again.
const LINGER: Duration = Duration::from_secs(15 * 60);
/// Secrets are read rarely, and each time on a new connection.
const SECRET_LINGER: Duration = Duration::from_secs(24 * 60 * 60);
/// At most this many lines are logged in a [`LINGER`].
const MAX_LOGGED: usize = 4096;
/// One message may describe thousands of units, each with an address of its own.
const MAX_LOGGED_PER_MESSAGE: usize = 16;

/// Clones share their contents.
#[derive(Clone, Default)]
pub struct Store(Arc<RwLock<Contents>>);

struct Contents {
    /// A relation with no entries is removed.
    relations: BTreeMap<RelationId, Entries>,
    /// For a relation in `relations`, the digest of each part that has shown something, whether or not its entry
    /// found room. It is forgotten when an entry goes, because a part that was crowded out may then fit.
    digests: BTreeMap<RelationId, BTreeMap<DataPart, u64>>,
    interfaces: LruCache<RelationId, Interface>,
    /// An offer's relations and secrets share its addresses.
    owners: LruCache<(OfferUuid, Host), Publisher>,
    logged: HashSet<(OfferUuid, Observation)>,
    logged_since: Option<SystemTime>,
}

/// Of one relation.
type Entries = BTreeMap<DataPart, Entry>;

struct Entry {
    observations: Vec<Observation>,
    connection: Arc<Connection>,
    /// The last time at which the observations were known to hold.
    last_seen: SystemTime,
}

struct Connection {
    controller: Name,
    is_open: AtomicBool,
}

/// One consumer connection's access to the store. Its entries do not expire until it is dropped,
/// because Juju sends nothing for as long as nothing changes.
pub struct Writer {
    store: Store,
    connection: Arc<Connection>,
    /// When the latest message with an observation arrived, and how many lines it has logged.
    message: (SystemTime, usize),
    /// Knows the offers' URLs, for the log.
    history: Option<Arc<History>>,
}

impl Writer {
    pub fn with_offer_urls(mut self, history: Arc<History>) -> Self {
        self.history = Some(history);
        self
    }
}

impl Store {
    pub fn writer(&self, controller: Name) -> Writer {
        let connection = Arc::new(Connection { controller, is_open: true.into() });
        Writer { store: self.clone(), connection, message: (SystemTime::UNIX_EPOCH, 0), history: None }
    }

    /// One finding for each kind that an offer has, leaving out what `config` exports or imports.
    pub fn status(&self, config: &Config, now: SystemTime) -> Vec<Finding> {
        self.0.write().expire(now);
        let (contents, coverage) = (self.0.read(), Coverage::of(config));
        let mut found = BTreeMap::<_, Evidence<'_>>::new();
        for (RelationId { offer, .. }, entries) in &contents.relations {
            for (part, Entry { observations, connection, last_seen }) in entries {
                let controller = &connection.controller;
                let is_covered = |seen| coverage.covers(seen) || is_listed_backend(seen, config, controller);
                let holds = |seen| !is_covered(seen) && contents.holds(*offer, seen, entries);
                for seen in observations.iter().filter(|seen| holds(seen)) {
                    found.entry((controller, *offer, seen.kind)).or_default().add(*part, seen, *last_seen);
                }
            }
        }
        let mut snippets = Snippets::new(config, &coverage);
        found
            .iter()
            .map(|((name, offer, kind), evidence)| Finding::new(*kind, name, *offer, evidence, &mut snippets))
            .collect()
    }
}

/// Replies no longer name a backend once it is listed, so no later observation would clear it.
fn is_listed_backend(seen: &Observation, config: &Config, controller: &str) -> bool {
    let address = seen.host.clone().zip(seen.port).map(|(host, port)| HostPort { host, port });
    seen.kind == FindingKind::UnreachableSecretBackend
        && address.and_then(|address| config.controllers.get(controller)?.secret_backend(&address)).is_some()
}

impl Default for Contents {
    fn default() -> Self {
        Self {
            relations: BTreeMap::new(),
            digests: BTreeMap::new(),
            interfaces: LruCache::sparse(MAX_REMEMBERED),
            owners: LruCache::sparse(MAX_REMEMBERED),
            logged: HashSet::new(),
            logged_since: None,
        }
    }
}

impl Contents {
    /// Judges an observation by what other events have brought. A copy of the other side's address is no
    /// finding, and `MergedAddresses` is one only if another address is rewritten to the same target.
    fn holds(&self, offer: OfferUuid, seen: &Observation, relation: &Entries) -> bool {
        let owner = seen.host.clone().and_then(|host| self.owners.peek(&(offer, host)));
        let is_copy = seen.publisher.zip(owner).is_some_and(|(publisher, owner)| publisher.copies(*owner));
        let mut others = relation.values().flat_map(|entry| &entry.observations);
        !is_copy
            && (seen.kind != FindingKind::MergedAddresses || others.any(|other| seen.is_merged_with(other)))
    }

    fn expire(&mut self, now: SystemTime) {
        self.relations.retain(|id, entries| {
            let before = entries.len();
            entries.retain(|part, entry| entry.refresh(*part, now));
            if entries.len() < before {
                self.digests.remove(id);
            }
            !entries.is_empty()
        });
    }

    fn insert(&mut self, id: RelationId, part: DataPart, entry: Entry, digest: Option<u64>) {
        if !self.relations.contains_key(&id) && !self.make_room(id.offer, entry.has_fault()) {
            return;
        }
        let digests = self.digests.entry(id).or_default();
        digests.remove(&part);
        digests.extend(digest.filter(|_| digests.len() < MAX_DIGESTS).map(|digest| (part, digest)));
        let entries = self.relations.entry(id).or_default();
        entries.insert(part, entry);
        // Each side's units count apart, so that many on one side do not hide the other.
        let side = entries.iter().filter(|(other, _)| discriminant(*other) == discriminant(&part));
        if side.clone().count() > MAX_UNITS_PER_SIDE
            && let Some((&oldest, _)) =
                side.min_by_key(|(_, entry)| (entry.is_connected(), entry.has_fault(), entry.last_seen))
        {
            entries.remove(&oldest);
        }
    }

    fn remove(&mut self, id: RelationId, part: Option<DataPart>) {
        let Some(entries) = self.relations.get_mut(&id) else { return };
        self.digests.remove(&id);
        entries.retain(|other, _| part.is_some_and(|part| part != *other));
        if entries.is_empty() {
            self.relations.remove(&id);
        }
    }

    /// At a limit, evicts the oldest relation that has no open connection or, for a fault, that has no fault.
    /// False if there is none.
    fn make_room(&mut self, offer: OfferUuid, is_for_fault: bool) -> bool {
        let [first, last] = [0, u64::MAX].map(|token_hash| RelationId { offer, token_hash });
        let mut rivals = self.relations.range(first..=last);
        if rivals.clone().count() < MAX_RELATIONS_PER_OFFER {
            if self.relations.len() < MAX_RELATIONS {
                return true;
            }
            rivals = self.relations.range(..);
        }
        let stays = |entry: &Entry| entry.is_connected() && (entry.has_fault() || !is_for_fault);
        let oldest = rivals
            .filter(|(_, entries)| !entries.values().any(stays))
            .min_by_key(|(_, entries)| entries.values().map(|entry| entry.last_seen).max());
        oldest.map(|(id, _)| *id).inspect(|&id| self.remove(id, None)).is_some()
    }

    /// The observations of a stored part that are findings.
    fn findings_in(&self, id: RelationId, part: DataPart) -> Vec<Observation> {
        let Some(entries) = self.relations.get(&id) else { return Vec::new() };
        let observations = entries.get(&part).into_iter().flat_map(|entry| &entry.observations);
        observations
            .filter(|seen| !seen.was_covered && self.holds(id.offer, seen, entries))
            .cloned()
            .collect()
    }

    fn should_log(&mut self, offer: OfferUuid, seen: &Observation, now: SystemTime) -> bool {
        let since = *self.logged_since.get_or_insert(now);
        if self.logged.len() == MAX_LOGGED && now.duration_since(since).is_ok_and(|age| age > LINGER) {
            (self.logged, self.logged_since) = (HashSet::new(), Some(now));
        }
        self.logged.len() < MAX_LOGGED && self.logged.insert((offer, seen.clone()))
    }
}

impl Entry {
    fn is_connected(&self) -> bool {
        self.connection.is_open.load(Relaxed)
    }

    fn has_fault(&self) -> bool {
        self.observations.iter().any(Observation::is_fault)
    }

    /// Returns false if the entry has expired.
    fn refresh(&mut self, part: DataPart, now: SystemTime) -> bool {
        if self.is_connected() {
            self.last_seen = now;
        }
        let linger = if matches!(part, DataPart::SecretBackend | DataPart::Secret(_)) {
            SECRET_LINGER
        } else {
            LINGER
        };
        !now.duration_since(self.last_seen).is_ok_and(|age| age > linger)
    }
}

impl FindingObserver for Writer {
    fn register(&mut self, relation: RelationId, interface: Interface) {
        self.store.0.write().interfaces.put(relation, interface);
    }

    fn interface(&self, relation: RelationId) -> Interface {
        self.store.0.read().interfaces.peek(&relation).copied().unwrap_or_default()
    }

    fn publish(&mut self, offer: OfferUuid, host: &Host, publisher: Publisher) -> Publisher {
        let mut contents = self.store.0.write();
        let owner = contents.owners.get_or_insert_mut((offer, host.clone()), || publisher);
        *owner = publisher.max(*owner);
        *owner
    }

    fn has_findings(&self, relation: RelationId) -> bool {
        self.store.0.read().relations.contains_key(&relation)
    }

    fn replace(
        &mut self,
        relation: RelationId,
        part: DataPart,
        observations: Vec<Observation>,
        digest: Option<u64>,
        now: SystemTime,
    ) {
        if observations.is_empty() {
            return self.clear(relation, Some(part));
        }
        let (controller, offer) = (&self.connection.controller, relation.offer);
        let lines = if self.message.0 == now { self.message.1 } else { 0 };
        let mut contents = self.store.0.write();
        contents.insert(
            relation,
            part,
            Entry { observations, connection: self.connection.clone(), last_seen: now },
            digest,
        );
        let found =
            if lines < MAX_LOGGED_PER_MESSAGE { contents.findings_in(relation, part) } else { Vec::new() };
        let new = found.into_iter().filter(|seen| contents.should_log(offer, seen, now));
        let new: Vec<_> = new.take(MAX_LOGGED_PER_MESSAGE - lines).collect();
        drop(contents);
        self.message = (now, lines + new.len());
        for seen in new {
            let (kind, key, address) = (seen.kind.name(), &seen.key, seen.address());
            let offer_url = self.history.as_ref().and_then(|history| history.offer_url(offer));
            match &seen.change {
                Some(change) => {
                    tracing::info!(%controller, %offer, offer_url, key, change, "dry run of a rewrite")
                }
                None => {
                    tracing::info!(%controller, %offer, offer_url, kind, key, address, "new finding; see `status`")
                }
            }
        }
    }

    fn confirm(&mut self, relation: RelationId, part: DataPart, digest: u64, now: SystemTime) -> bool {
        let mut contents = self.store.0.write();
        if contents.digests.get(&relation).and_then(|digests| digests.get(&part)) != Some(&digest) {
            return false;
        }
        if let Some(entry) = contents.relations.get_mut(&relation).and_then(|entries| entries.get_mut(&part))
        {
            (entry.connection, entry.last_seen) = (self.connection.clone(), now);
        }
        true
    }

    fn clear(&mut self, relation: RelationId, part: Option<DataPart>) {
        // Most parts have no findings, and those need no exclusive lock.
        let has_part = |entries: &Entries| part.is_none_or(|part| entries.contains_key(&part));
        if self.store.0.read().relations.get(&relation).is_some_and(has_part) {
            self.store.0.write().remove(relation, part);
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.connection.is_open.store(false, Relaxed);
    }
}

#[cfg(any(test, fuzzing))]
impl Default for Writer {
    fn default() -> Self {
        Store::default().writer("prod".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_registrations_are_kept() {
        let offer = "0ffe0ffe-0000-4000-8000-000000000001".parse().unwrap();
        let relation = |number: usize| RelationId { offer, token_hash: number as u64 };
        let (mut writer, kafka) = (Writer::default(), Interface::of("kafka_client", "requirer", "kafka"));
        (0..=MAX_REMEMBERED.get()).for_each(|number| writer.register(relation(number), kafka));
        assert_eq!([0, 1].map(|number| writer.interface(relation(number))), [Interface::default(), kafka]);
    }

    #[test]
    fn a_message_logs_few_lines_and_an_observation_only_once() {
        let mut writer = Writer::default();
        let relation = RelationId::new("0ffe0ffe-0000-4000-8000-000000000001".parse().unwrap(), "r1");
        let mut lines_logged = |units: i64, second| {
            for unit in 0..units {
                let seen = vec![Observation::new(FindingKind::PrivateAddress, &unit.to_string())];
                let now = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
                writer.replace(relation, DataPart::OfferingUnit(unit), seen, None, now);
            }
            writer.message.1
        };
        assert_eq!([lines_logged(10_000, 1), lines_logged(16, 2), lines_logged(17, 3)], [16, 0, 1]);
    }
}
