//! What operators have entered, and what a replica remembers of it, so that a revocation never merely vanishes.
//!
//! Each revocation is known by its subject and its time. It stays in force until a record of an undo names it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Revocations;
use crate::config::{AccessLists, Action, Admitted, Change, Name, Subject};
use crate::juju::{ControllerUuid, ModelUuid};

/// Stands for the time of an entry that has no record: one made by hand, or by an older release.
const UNRECORDED: &str = "";

/// By fingerprint, and then by the controller that lists it.
pub type Admissions = BTreeMap<String, BTreeMap<ControllerUuid, Admitted>>;
/// The controllers that each model has migrated from.
pub type Moves = BTreeMap<ModelUuid, BTreeSet<ControllerUuid>>;

#[derive(Default)]
pub struct Entries {
    pub revoked: BTreeSet<Subject>,
    pub admitted: Admissions,
    pub changes: Vec<Change>,
    pub controllers: BTreeMap<Name, ControllerUuid>,
    /// Some of the store could not be read.
    pub is_partial: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    #[serde(with = "as_pairs")]
    pub revoked: Revocations,
    pub moves: Moves,
    /// The changes that are in the audit trail already.
    pub logged: BTreeSet<String>,
}

impl Entries {
    pub fn new(lists: AccessLists, controllers: BTreeMap<Name, ControllerUuid>) -> Self {
        let ids = lists.revoked_ids.into_iter().map(|id| Subject::Id { id });
        let users = lists.revoked_users.into_iter();
        let users = users
            .filter_map(|(name, user)| Some(Subject::User { user, controller: *controllers.get(&name)? }));
        let (revoked, mut admitted) = (ids.chain(users).collect(), Admissions::new());
        for ((name, fingerprint), entry) in lists.admitted {
            if let Some(&controller) = controllers.get(&name) {
                admitted.entry(fingerprint).or_default().insert(controller, entry);
            }
        }
        Self { revoked, admitted, changes: lists.changes, controllers, is_partial: false }
    }

    /// The records of this action that no undo names.
    pub fn standing(&self, action: Action) -> BTreeMap<&Subject, Vec<&str>> {
        let (lifted, mut standing) = (self.lifted(), BTreeMap::<_, Vec<_>>::new());
        for Change { subject, at, .. } in self.changes.iter().filter(|change| change.action == action) {
            if !lifted.contains(&(subject, at)) {
                standing.entry(subject).or_default().push(&**at);
            }
        }
        standing
    }

    fn lifted(&self) -> BTreeSet<(&Subject, &str)> {
        let undone = self.changes.iter().filter(|change| change.action == Action::Lifted);
        let named = undone.flat_map(|undo| {
            undo.lifts.iter().map(String::as_str).chain([UNRECORDED]).map(|at| (&undo.subject, at))
        });
        named.collect()
    }

    /// Whether the entries hold this revocation. A user of a controller that has no table can have only a record.
    pub fn holds(&self) -> impl Fn(&Subject) -> bool {
        let recorded = self.standing(Action::Revoked);
        let configured: BTreeSet<_> = self.controllers.values().collect();
        move |subject| match subject {
            Subject::User { controller, .. } if !configured.contains(controller) => {
                recorded.contains_key(subject)
            }
            _ => self.revoked.contains(subject),
        }
    }
}

impl Memory {
    /// Afterwards, `revoked` is what is in force. All that `entries` list is among it.
    pub fn learn(&mut self, entries: &Entries) {
        let lifted = entries.lifted();
        self.revoked.retain(|subject, times| {
            times.retain(|at| !lifted.contains(&(subject, at)));
            !times.is_empty()
        });
        let (recorded, undone) = (entries.standing(Action::Revoked), entries.standing(Action::Lifted));
        // An entry that is back beside the record of its undo takes that record's time, which only a later undo names.
        let unrecorded = entries.revoked.iter().filter(|subject| !recorded.contains_key(subject));
        let unrecorded =
            unrecorded.map(|subject| (subject, undone.get(subject).map_or(&[UNRECORDED][..], Vec::as_slice)));
        for (subject, times) in
            recorded.iter().map(|(subject, times)| (*subject, &times[..])).chain(unrecorded)
        {
            self.revoked.entry(subject.clone()).or_default().extend(times.iter().map(|&at| at.to_owned()));
        }
    }

    pub fn merge(&mut self, other: Self) {
        other
            .revoked
            .into_iter()
            .for_each(|(subject, times)| self.revoked.entry(subject).or_default().extend(times));
        other.moves.into_iter().for_each(|(model, from)| self.moves.entry(model).or_default().extend(from));
        self.logged.extend(other.logged);
    }

    /// The revocations that are in force although `entries` do not hold them.
    pub fn missing_from(&self, entries: &Entries) -> Vec<Subject> {
        let is_held = entries.holds();
        self.revoked.keys().filter(|subject| !is_held(subject)).cloned().collect()
    }
}

/// JSON has no keys but text.
mod as_pairs {
    use serde::{Deserialize, Deserializer, Serializer};

    use super::Revocations;

    pub fn serialize<S: Serializer>(revoked: &Revocations, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(revoked)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Revocations, D::Error> {
        Vec::deserialize(deserializer).map(Revocations::from_iter)
    }
}
