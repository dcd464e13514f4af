//! All that one reader knows of the objects, what it should write, and what an operator must mend. No I/O.

use std::sync::Arc;

use super::object::{self, ACCESS, ALL, Contents, Fault, MAX_BYTES, RECORDS, index_of_record, size};
use super::{Data, Object};
use crate::access::Entry;
use crate::credentials::{Record, issued};

/// What pods remember stops here, so that there is room left for revocations.
const MAX_BYTES_FOR_MEMORY: usize = MAX_BYTES / 4 * 3;
const ENTRIES_PER_OBJECT: usize = 500;
/// An object with less room than this may have dropped a record.
const LARGE_RECORD_BYTES: usize = 4_000;

pub struct Mirror {
    state: String,
    slots: Vec<Slot>,
    /// Each counts the changes of what is known.
    pub access_changes: u64,
    pub record_changes: u64,
}

#[derive(Clone, Default)]
struct Slot {
    /// As the object was last seen.
    found: Option<Result<(), Fault>>,
    revision: Option<String>,
    /// All that the object has held, and what is yet to be written to it.
    known: Arc<Contents>,
    bytes: usize,
    was_read: bool,
    /// `known` has something that the object lacks.
    is_ahead: bool,
}

impl Mirror {
    pub fn new(state: &str) -> Self {
        Self {
            state: state.to_owned(),
            slots: vec![Slot::default(); ALL.len()],
            access_changes: 0,
            record_changes: 0,
        }
    }

    pub fn name(&self, index: usize) -> String {
        object::name(&self.state, index)
    }

    pub fn observe(&mut self, index: usize, object: &Object) {
        let slot = &mut self.slots[index];
        if object.revision.is_some() && object.revision == slot.revision {
            return;
        }
        let decoded = Contents::decode(&object.data);
        (slot.found, slot.revision) =
            (Some(decoded.as_ref().map(drop).map_err(|it| *it)), object.revision.clone());
        let Ok(stored) = decoded else { return };
        let mut joined = stored.clone();
        joined.join(&slot.known);
        slot.is_ahead = joined != stored;
        if !std::mem::replace(&mut slot.was_read, true) || joined != *slot.known {
            self.set(index, joined);
        }
    }

    fn set(&mut self, index: usize, contents: Contents) {
        (self.slots[index].bytes, self.slots[index].known) = (size(&contents), Arc::new(contents));
        *if ACCESS.contains(&index) { &mut self.access_changes } else { &mut self.record_changes } += 1;
    }

    /// Whether no revocation can be unknown. It stays true.
    pub fn has_read_access(&self) -> bool {
        self.slots[ACCESS].iter().all(|slot| slot.was_read)
    }

    /// Whether every access object must once have existed: nothing else is written until they all do.
    pub fn is_started(&self) -> bool {
        self.slots.iter().enumerate().any(|(index, slot)| match slot.found {
            None | Some(Err(Fault::Missing)) => false,
            Some(Ok(())) => RECORDS.contains(&index) || !slot.known.access.is_empty(),
            Some(Err(_)) => true,
        })
    }

    /// Whether a pod should write the object.
    pub fn is_due(&self, index: usize) -> bool {
        let slot = &self.slots[index];
        match slot.found {
            Some(Ok(())) => slot.is_ahead,
            Some(Err(Fault::Missing)) if RECORDS.contains(&index) => self.has_read_access(),
            Some(Err(Fault::Missing)) => {
                slot.was_read || !self.is_started() && self.slots.iter().all(|slot| slot.found.is_some())
            }
            _ => false,
        }
    }

    /// What a pod should write over `object`, if anything.
    pub fn replacement(&mut self, index: usize, object: &Object) -> Option<Data> {
        self.observe(index, object);
        self.is_due(index).then(|| self.slots[index].known.encode())
    }

    pub fn access(&self) -> Vec<Arc<Contents>> {
        self.slots[ACCESS].iter().map(|slot| slot.known.clone()).collect()
    }

    /// The sound access object that has the most room.
    pub fn emptiest(&self) -> Option<usize> {
        ACCESS
            .filter(|&index| self.slots[index].found == Some(Ok(())))
            .min_by_key(|&index| self.slots[index].bytes)
    }

    /// Adds a pod's memory, and returns whether all of it found room.
    pub fn remember(&mut self, entries: &[Entry]) -> bool {
        entries.chunks(ENTRIES_PER_OBJECT).all(|entries| {
            let has_room = |&index: &usize| self.slots[index].bytes + size(&entries) <= MAX_BYTES_FOR_MEMORY;
            let Some(index) = self.emptiest().filter(has_room) else { return false };
            self.change(index, |contents| contents.access.extend(entries.iter().cloned()));
            true
        })
    }

    /// A record that only moves a last use on, by less than `seconds`, is not worth a write.
    pub fn add_records(&mut self, records: Vec<Record>, seconds: u64) {
        let mut news = vec![Vec::new(); ALL.len()];
        for record in records {
            let index = index_of_record(&record.id);
            let is_known = self.slots[index].known.records.get(&record.id).is_some_and(|known| {
                let mut joined = known.clone();
                joined.absorb(record.clone());
                joined.last_used <= known.last_used.map(|time| time.saturating_add(seconds))
                    && Record { last_used: known.last_used, ..joined } == *known
            });
            news[index].extend((!is_known).then_some(record));
        }
        for (index, records) in news.into_iter().enumerate().filter(|(_, records)| !records.is_empty()) {
            self.change(index, |contents| contents.add_records(records));
        }
    }

    fn change(&mut self, index: usize, change: impl FnOnce(&mut Contents)) {
        let mut contents = Contents::clone(&self.slots[index].known);
        change(&mut contents);
        if contents != *self.slots[index].known {
            self.slots[index].is_ahead = true;
            self.set(index, contents);
        }
    }

    pub fn records(&self) -> issued::Contents {
        let records = self.slots[RECORDS].iter().flat_map(|slot| slot.known.records.values().cloned());
        let full = RECORDS.filter(|&index| self.slots[index].bytes + LARGE_RECORD_BYTES > MAX_BYTES);
        let warnings = full.map(|index| {
            format!("ConfigMap {} is full, so its oldest records are dropped", self.name(index))
        });
        issued::Contents { records: records.collect(), warnings: warnings.collect() }
    }

    /// What is wrong with the object, unless this reader is about to mend it.
    pub fn problem(&self, index: usize) -> Option<String> {
        let (name, slot) = (self.name(index), &self.slots[index]);
        let what = match slot.found?.err()? {
            Fault::Newer => "is in a newer format; upgrade cmr-gateway".into(),
            Fault::Damaged => {
                "is damaged, or was edited by hand; restore it from a backup, or delete it while a pod \
                               that is ready runs, which writes it again"
                    .into()
            }
            Fault::Missing if slot.was_read || RECORDS.contains(&index) || !self.is_started() => return None,
            Fault::Missing => format!(
                "is gone or empty, and may have held revocations; restore it from a backup. Only if they may all come \
                 back in, delete it and run `kubectl create configmap {name} --from-literal=forget=revocations`"
            ),
        };
        Some(format!("ConfigMap {name} {what}"))
    }
}
