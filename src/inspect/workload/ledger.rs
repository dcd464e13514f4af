//! Remembers what was noted in each relation, for as long as it is true and within fixed bounds.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::mem::discriminant;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::Context;
use super::finding::{Evidence, Finding, FindingKind, Note};
use crate::config::Name;
use crate::juju::OfferUuid;

const MAX_RELATIONS: usize = 512;
/// So that one offer's consumers cannot crowd out the findings of the others.
const MAX_RELATIONS_PER_OFFER: usize = 16;
const MAX_UNITS_PER_SIDE: usize = 8;
/// How long a note outlives its connection. A consumer that reconnects sends and gets everything again.
const LINGER: Duration = Duration::from_secs(15 * 60);
/// Secrets are read rarely, and each time on a new connection.
const SECRET_BACKEND_LINGER: Duration = Duration::from_secs(24 * 60 * 60);
/// At most this many notes are logged in a [`LINGER`].
const MAX_LOGGED: usize = 4096;
/// One event may describe thousands of units, each with an address of its own.
const MAX_LOGGED_PER_EVENT: usize = 16;
const SLOTS: usize = 8192;

/// Clones share one ledger.
#[derive(Clone, Default)]
pub struct Findings {
    shared: Arc<Shared>,
    connection: Option<Arc<()>>,
}

struct Shared {
    ledger: Mutex<Ledger>,
    /// How many relations in the ledger hash to each slot, so that a clean one takes no lock.
    occupied: Box<[AtomicU16]>,
    hasher: RandomState,
}

impl Default for Shared {
    fn default() -> Self {
        let occupied = (0..SLOTS).map(|_| AtomicU16::new(0)).collect();
        Self { ledger: Mutex::default(), occupied, hasher: RandomState::new() }
    }
}

#[derive(Default)]
struct Ledger {
    relations: BTreeMap<Key, BTreeMap<Subject, Entry>>,
    logged: HashSet<u64>,
    logged_since: Option<SystemTime>,
}

/// An offer, and a hash that stands for the relation's token.
type Key = (OfferUuid, u64);

/// What an event describes completely, so that new notes on it replace the old.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Application,
    OfferingUnit(i64),
    ConsumingUnit(i64),
    Firewall,
    SecretBackend,
}

struct Entry {
    notes: Vec<Note>,
    controller: Name,
    source: IpAddr,
    connection: Weak<()>,
    /// The last time at which the notes were known to hold.
    last_seen: SystemTime,
}

impl Findings {
    /// A handle for one consumer's connection. What is noted through it does not go stale while the
    /// handle lives, because Juju says nothing for as long as nothing changes.
    pub fn for_connection(&self) -> Self {
        Self { shared: self.shared.clone(), connection: Some(Arc::new(())) }
    }

    /// One finding for each kind that an offer has.
    pub fn status(&self, now: SystemTime) -> Vec<Finding> {
        let mut ledger = self.shared.ledger.lock();
        self.shared.sweep(&mut ledger, now);
        let mut found = BTreeMap::<(&Name, OfferUuid, FindingKind), Evidence<'_>>::new();
        for ((offer, _), subjects) in &ledger.relations {
            for (subject, entry) in subjects {
                for note in &entry.notes {
                    let evidence = found.entry((&entry.controller, *offer, note.kind)).or_insert(Evidence {
                        notes: BTreeSet::new(),
                        units: BTreeSet::new(),
                        source: entry.source,
                        last_seen: entry.last_seen,
                    });
                    evidence.notes.insert(note);
                    evidence.last_seen = evidence.last_seen.max(entry.last_seen);
                    if let Subject::ConsumingUnit(id) = subject {
                        evidence.units.insert(*id);
                    }
                }
            }
        }
        let finding = |((controller, offer, kind), seen): ((&Name, _, _), _)| {
            Finding::new(kind, controller, offer, &seen)
        };
        found.into_iter().map(finding).collect()
    }
}

impl Shared {
    fn slot(&self, (_, hash): Key) -> &AtomicU16 {
        &self.occupied[hash as usize % SLOTS]
    }

    fn remove(&self, ledger: &mut Ledger, key: Key) {
        if ledger.relations.remove(&key).is_some() {
            self.slot(key).fetch_sub(1, Relaxed);
        }
    }

    fn sweep(&self, ledger: &mut Ledger, now: SystemTime) {
        ledger.relations.retain(|key, subjects| {
            subjects.retain(|subject, entry| entry.still_holds(*subject, now));
            if subjects.is_empty() {
                self.slot(*key).fetch_sub(1, Relaxed);
            }
            !subjects.is_empty()
        });
    }

    /// When the ledger is full, a relation with no connection gives way, or else the newcomer does.
    fn make_room(&self, ledger: &mut Ledger, offer: OfferUuid) -> bool {
        let of_offer = (offer, 0)..=(offer, u64::MAX);
        let rivals = if ledger.relations.range(of_offer.clone()).count() >= MAX_RELATIONS_PER_OFFER {
            ledger.relations.range(of_offer)
        } else if ledger.relations.len() >= MAX_RELATIONS {
            ledger.relations.range(..)
        } else {
            return true;
        };
        let oldest = rivals
            .filter(|(_, subjects)| !subjects.values().any(Entry::is_connected))
            .min_by_key(|(_, subjects)| subjects.values().map(|entry| entry.last_seen).max())
            .map(|(key, _)| *key);
        oldest.map(|key| self.remove(ledger, key)).is_some()
    }
}

impl Ledger {
    fn is_first_mention(&mut self, hash: u64, now: SystemTime) -> bool {
        let since = *self.logged_since.get_or_insert(now);
        if self.logged.len() == MAX_LOGGED && now.duration_since(since).is_ok_and(|age| age > LINGER) {
            (self.logged, self.logged_since) = (HashSet::new(), Some(now));
        }
        self.logged.len() < MAX_LOGGED && self.logged.insert(hash)
    }
}

impl Entry {
    fn is_connected(&self) -> bool {
        self.connection.strong_count() > 0
    }

    fn still_holds(&mut self, subject: Subject, now: SystemTime) -> bool {
        if self.is_connected() {
            self.last_seen = now;
        }
        let linger = if subject == Subject::SecretBackend { SECRET_BACKEND_LINGER } else { LINGER };
        !now.duration_since(self.last_seen).is_ok_and(|age| age > linger)
    }
}

/// One relation's page in the ledger.
pub struct Relation<'a> {
    context: &'a Context<'a>,
    shared: &'a Shared,
    key: Key,
    /// How many more lines the event at hand may log.
    lines_left: Cell<usize>,
}

impl<'a> Relation<'a> {
    pub fn of(context: &'a Context<'a>, token: &str) -> Self {
        let shared = &context.findings.shared;
        let key = (context.offer, shared.hasher.hash_one((context.offer, token)));
        Self { context, shared, key, lines_left: Cell::new(MAX_LOGGED_PER_EVENT) }
    }

    /// True only if there is nothing to clear.
    pub fn is_clean(&self) -> bool {
        self.shared.slot(self.key).load(Relaxed) == 0
    }

    pub fn forget(&self) {
        self.shared.remove(&mut self.shared.ledger.lock(), self.key);
    }

    /// Replaces all that is known of `subject`.
    pub fn record(&self, subject: Subject, notes: Vec<Note>) {
        if notes.is_empty() {
            return self.clear(subject);
        }
        let Context { controller, offer, source, now, findings, .. } = *self.context;
        let mut ledger = self.shared.ledger.lock();
        let is_new = |note: &&Note| ledger.is_first_mention(self.shared.hasher.hash_one((offer, note)), now);
        let to_log: Vec<Note> = notes.iter().filter(is_new).take(self.lines_left.get()).cloned().collect();
        self.lines_left.set(self.lines_left.get() - to_log.len());
        let connection = findings.connection.as_ref().map_or_else(Weak::new, Arc::downgrade);
        let entry = Entry { notes, controller: controller.clone(), source, connection, last_seen: now };
        self.insert(&mut ledger, subject, entry);
        drop(ledger);
        for note in to_log {
            let (kind, key, address) = (note.kind.name(), &note.key, note.address());
            match &note.change {
                Some(change) => tracing::info!(%controller, %offer, key, change, "dry run of a rewrite"),
                None => tracing::info!(%controller, %offer, kind, key, address, "new finding; see `status`"),
            }
        }
    }

    fn insert(&self, ledger: &mut Ledger, subject: Subject, entry: Entry) {
        if !ledger.relations.contains_key(&self.key) {
            if !self.shared.make_room(ledger, self.context.offer) {
                return;
            }
            self.shared.slot(self.key).fetch_add(1, Relaxed);
        }
        let subjects = ledger.relations.entry(self.key).or_default();
        subjects.insert(subject, entry);
        // Each side's units count apart, so that many on one side do not hide the other.
        let alike = subjects.iter().filter(|(other, _)| discriminant(*other) == discriminant(&subject));
        if alike.clone().count() > MAX_UNITS_PER_SIDE
            && let Some((&oldest, _)) = alike.min_by_key(|(_, entry)| (entry.is_connected(), entry.last_seen))
        {
            subjects.remove(&oldest);
        }
    }

    fn clear(&self, subject: Subject) {
        if self.is_clean() {
            return;
        }
        let mut ledger = self.shared.ledger.lock();
        if let Some(subjects) = ledger.relations.get_mut(&self.key) {
            subjects.remove(&subject);
            if subjects.is_empty() {
                self.shared.remove(&mut ledger, self.key);
            }
        }
    }
}
