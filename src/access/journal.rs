//! The store of replicas that share their state: a set of entries that only grows, beside a read-only configuration.
//!
//! Any two copies of the set are joined by their union, so no order of writes loses an entry. Whoever keeps the set
//! reads it before, and writes [`Journal::into_added`] after.

use std::cell::RefCell;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::edits::Planner;
use super::{Author, Edit, EditError, Entries, Files, Memory, Outcome, Store};
use crate::config::{Action, Admitted, Change, Location, Subject, ValueError};
use crate::juju::{ControllerUuid, ModelUuid};

/// The first two are an operator's, and the others are the replicas' [`Memory`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Entry {
    Change(Change),
    /// The change's `lifts` name the admissions that this one corrects.
    Admission {
        change: Change,
        controller: ControllerUuid,
        claims: Admitted,
    },
    /// A revocation that a configuration has listed, with its time.
    Remembered(Subject, String),
    Moved(ModelUuid, ControllerUuid),
    Logged(String),
}

pub struct Journal<'a> {
    location: &'a Location,
    stored: BTreeSet<&'a Entry>,
    added: RefCell<Vec<Entry>>,
}

impl<'a> Journal<'a> {
    pub fn new(location: &'a Location, stored: impl IntoIterator<Item = &'a Entry>) -> Self {
        Self { location, stored: stored.into_iter().collect(), added: RefCell::default() }
    }

    pub fn into_added(self) -> Vec<Entry> {
        self.added.into_inner()
    }

    fn changes(&self) -> impl Iterator<Item = &'a Change> {
        self.stored.iter().filter_map(|entry| match entry {
            Entry::Change(change) | Entry::Admission { change, .. } => Some(change),
            _ => None,
        })
    }

    fn admissions(&self) -> impl Iterator<Item = (&'a String, ControllerUuid, &'a Change, &'a Admitted)> {
        self.stored.iter().filter_map(|entry| match entry {
            Entry::Admission {
                change: change @ Change { subject: Subject::Id { id }, .. },
                controller,
                claims,
            } => Some((id, *controller, change, claims)),
            _ => None,
        })
    }

    /// Adds the journal's entries. An admission in `entries` outranks the journal's.
    fn join(&self, mut entries: Entries) -> Entries {
        entries.changes.extend(self.changes().cloned());
        let own: BTreeSet<_> = self.changes().map(|change| (&change.subject, &*change.at)).collect();
        let standing = entries.standing(Action::Revoked).into_iter();
        let standing =
            standing.filter(|(subject, times)| times.iter().any(|at| own.contains(&(*subject, *at))));
        let revoked: Vec<_> = standing.map(|(subject, _)| subject.clone()).collect();
        entries.revoked.extend(revoked);
        let corrected: BTreeSet<_> = self
            .admissions()
            .flat_map(|(id, _, change, _)| change.lifts.iter().map(move |at| (id, at)))
            .collect();
        for (id, controller, change, claims) in self.admissions() {
            if !corrected.contains(&(id, &change.at))
                && entries.controllers.values().any(|it| *it == controller)
            {
                entries
                    .admitted
                    .entry(id.clone())
                    .or_default()
                    .entry(controller)
                    .or_insert_with(|| claims.clone());
            }
        }
        entries
    }
}

impl Store for Journal<'_> {
    fn entries(&self) -> Entries {
        self.join(Files(self.location).entries())
    }

    fn edit(&self, edits: &[Edit], author: &Author, is_dry_run: bool) -> Result<Outcome, EditError> {
        let (configured, mut all) = (Files(self.location).entries(), self.entries());
        for edit in edits {
            match edit {
                Edit::Lift(subject, _) if configured.revoked.contains(subject) => {
                    let remedy =
                        "remove it there, wait until every pod has that configuration, and run this again";
                    return Err(ValueError::new("the configuration lists this revocation", remedy).into());
                }
                // Nobody can take a wrong admission out of the journal, so a new one corrects it.
                Edit::Admit { controller, fingerprint, claims }
                    if !configured.admitted.contains_key(fingerprint) =>
                {
                    let earlier = all.admitted.entry(fingerprint.clone()).or_default();
                    earlier.retain(|uuid, earlier| uuid != controller || earlier.covers(claims));
                }
                _ => {}
            }
        }
        let own = self.join(Entries { controllers: configured.controllers, ..Entries::default() });
        let mut planner = Planner::new(author, own, all, self.memory().ok().flatten().unwrap_or_default());
        let planned = edits.iter().map(|edit| planner.plan(edit)).collect::<Result<Vec<_>, _>>()?;
        let is_new = planned.iter().map(|entries| !entries.is_empty()).collect();
        for mut entry in planned.into_iter().flatten().filter(|_| !is_dry_run) {
            if let Entry::Admission { change, controller, .. } = &mut entry {
                let earlier = self
                    .admissions()
                    .filter(|(_, uuid, it, _)| uuid == controller && it.subject == change.subject);
                change.lifts = earlier.map(|(.., it, _)| it.at.clone()).collect();
            }
            self.added.borrow_mut().push(entry);
        }
        Ok(Outcome { place: String::new(), is_new, snippet: String::new(), warning: None })
    }

    fn memory(&self) -> Result<Option<Memory>, String> {
        let mut memory = Memory::default();
        for &entry in &self.stored {
            match entry {
                Entry::Remembered(subject, at)
                | Entry::Change(Change { action: Action::Revoked, subject, at, .. }) => {
                    memory.revoked.entry(subject.clone()).or_default().insert(at.clone())
                }
                Entry::Moved(model, from) => memory.moves.entry(*model).or_default().insert(*from),
                Entry::Logged(change) => memory.logged.insert(change.clone()),
                Entry::Change(_) | Entry::Admission { .. } => false,
            };
        }
        Ok((!self.stored.is_empty()).then_some(memory))
    }

    fn save_memory(&self, memory: &Memory) -> Result<(), String> {
        let (saved, mut added) = (self.memory()?.unwrap_or_default(), self.added.borrow_mut());
        for (subject, times) in &memory.revoked {
            let new =
                times.iter().filter(|at| !saved.revoked.get(subject).is_some_and(|it| it.contains(*at)));
            added.extend(new.map(|at| Entry::Remembered(subject.clone(), at.clone())));
        }
        let moves =
            memory.moves.iter().flat_map(|(model, from)| from.iter().map(|it| Entry::Moved(*model, *it)));
        added.extend(moves.filter(|entry| !self.stored.contains(entry)));
        added.extend(memory.logged.difference(&saved.logged).cloned().map(Entry::Logged));
        Ok(())
    }
}
