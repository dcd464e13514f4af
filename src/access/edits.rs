//! What an edit means, whichever store it is made in: whether it is needed and allowed, and the records that it leaves.

use std::collections::BTreeSet;

use super::{Author, Edit, Entries, Entry, Memory};
use crate::config::{Action, Admitted, Change, Subject, ValueError};
use crate::juju::ControllerUuid;

pub(super) struct Planner<'a> {
    author: &'a Author,
    /// Of the place that edits go to. A revocation that only the configuration has is written again, since that may be
    /// made from a template.
    own: Entries,
    all: Entries,
    in_force: Memory,
}

impl<'a> Planner<'a> {
    pub fn new(author: &'a Author, own: Entries, all: Entries, mut memory: Memory) -> Self {
        memory.learn(&all);
        Self { author, own, all, in_force: memory }
    }

    /// What to add to the store, which is nothing if the edit is made already.
    pub fn plan(&mut self, edit: &Edit) -> Result<Vec<Entry>, ValueError> {
        Ok(match edit {
            Edit::Revoke(subject) => Vec::from_iter(self.revoke(subject)),
            Edit::Lift(subject, elsewhere) => self.lift(subject, elsewhere),
            Edit::Admit { controller, fingerprint, claims } => {
                Vec::from_iter(self.admit(*controller, fingerprint, claims)?)
            }
        })
    }

    fn revoke(&mut self, subject: &Subject) -> Option<Entry> {
        let is_held = match subject {
            Subject::User { controller, .. } if !self.is_configured(controller) => self.own.holds()(subject),
            _ => !self.own.revoked.insert(subject.clone()),
        };
        (!is_held).then(|| Entry::Change(self.record(Action::Revoked, subject)))
    }

    fn lift(&mut self, subject: &Subject, elsewhere: &BTreeSet<String>) -> Vec<Entry> {
        let mut lifts = self.in_force.revoked.remove(subject).unwrap_or_default();
        // A replica that only lacks the file needs no second record.
        let undone =
            self.all.changes.iter().filter(|it| it.action == Action::Lifted && it.subject == *subject);
        let is_named = |at: &String| undone.clone().any(|undo| at.is_empty() || undo.lifts.contains(at));
        lifts.extend(elsewhere.iter().filter(|at| !is_named(at)).cloned());
        if lifts.is_empty() {
            return Vec::new();
        }
        lifts.retain(|at| !at.is_empty());
        let mut entries = vec![Entry::Change(Change { lifts, ..self.record(Action::Lifted, subject) })];
        // The entry `user-bob` revoked both bob and a user of that very name.
        if let Subject::User { user, controller } = subject {
            let tag = Subject::User { user: format!("user-{user}"), controller: *controller };
            if !self.all.standing(Action::Revoked).contains_key(&tag) {
                entries.extend(self.lift(&tag, &BTreeSet::new()));
            }
        }
        entries
    }

    fn admit(
        &mut self,
        controller: ControllerUuid,
        id: &str,
        claims: &Admitted,
    ) -> Result<Option<Entry>, ValueError> {
        let user = Subject::User { user: claims.user.clone(), controller };
        let earlier = self.all.admitted.get(id).and_then(|entries| entries.get(&controller));
        let (undo, remove) =
            ("undo that with `cmr-gateway revoke --undo` first", "remove it from `admitted` first");
        let (obstacle, remedy) = match earlier {
            _ if self.in_force.revoked.contains_key(&Subject::id(id)) => {
                ("this fingerprint is revoked", undo)
            }
            _ if self.in_force.revoked.contains_key(&user) => ("this macaroon's user is revoked", undo),
            Some(earlier) if earlier.covers(claims) => return Ok(None),
            Some(earlier) if earlier.has_claims_of(claims) => {
                ("this fingerprint is already admitted, without this label", remove)
            }
            Some(_) => ("this fingerprint is already admitted with other claims", remove),
            None if !self.is_configured(&controller) => {
                ("no controller has that UUID", "run `cmr-gateway check`")
            }
            None => {
                self.all.admitted.entry(id.to_owned()).or_default().insert(controller, claims.clone());
                let change = self.record(Action::Admitted, &Subject::id(id));
                return Ok(Some(Entry::Admission { change, controller, claims: claims.clone() }));
            }
        };
        Err(ValueError::new(obstacle, remedy))
    }

    fn is_configured(&self, controller: &ControllerUuid) -> bool {
        self.all.controllers.values().any(|uuid| uuid == controller)
    }

    fn record(&self, action: Action, subject: &Subject) -> Change {
        let Author { by, at } = self.author.clone();
        Change { action, subject: subject.clone(), by, at, lifts: BTreeSet::new() }
    }
}
