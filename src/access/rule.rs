//! The one rule for what is revoked.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use aws_lc_rs::digest::{SHA256, digest};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::memory::{Admissions, Moves};
use super::{Entries, Memory, Revocations, Store};
use crate::config::{Admitted, Name, Subject};
use crate::juju::{ControllerUuid, ModelUuid, canonical_user};
use crate::keys::Grant;
use crate::telemetry::{Reason, Refusal};
use crate::text::excerpt;

/// A controller redirects only for a model that it once had, so only a faulty one comes near this.
const MAX_MOVED_MODELS: usize = 100_000;

/// The revocations and admissions that are in force.
#[derive(Default)]
pub struct Access {
    pub(super) revoked: Revocations,
    pub(super) admitted: Admissions,
    controllers: BTreeMap<Name, ControllerUuid>,
    names: BTreeMap<ControllerUuid, Name>,
    /// Shared with its successors, and written at once: a redirected consumer arrives within milliseconds.
    pub(super) moves: Arc<RwLock<Moves>>,
    digest: OnceLock<String>,
    /// False until the store has been read. Anything may be revoked then, so the gateway lets nobody in.
    pub is_known: bool,
}

/// What `/v1/access` says of one subject.
#[derive(Debug, Serialize, Deserialize)]
pub struct Standing {
    /// The time of each revocation that is in force.
    pub revocations: BTreeSet<String>,
    pub admitted: Vec<Admitted>,
}

impl Access {
    pub(super) fn new(revoked: Revocations, entries: Entries, moves: Arc<RwLock<Moves>>) -> Self {
        let Entries { admitted, controllers, .. } = entries;
        let names = controllers.iter().rev().map(|(name, uuid)| (*uuid, name.clone())).collect();
        Self { revoked, admitted, controllers, names, moves, digest: OnceLock::new(), is_known: true }
    }

    /// What a gateway that started from `store` now would enforce.
    pub fn stored(store: &dyn Store) -> Self {
        Self::of(store.memory().ok().flatten().unwrap_or_default(), store.entries())
    }

    fn of(mut memory: Memory, entries: Entries) -> Self {
        memory.learn(&entries);
        Self::new(memory.revoked, entries, Arc::new(RwLock::new(memory.moves)))
    }

    #[cfg(any(test, fuzzing))]
    pub fn listed(config: &crate::config::Config) -> Arc<Self> {
        let controllers = crate::config::Location::of(config, "".as_ref()).controllers;
        Arc::new(Self::of(Memory::default(), Entries::new(config.access.clone(), controllers)))
    }

    #[cfg(test)]
    pub fn revoking(ids: &[&str]) -> Arc<Self> {
        let revoked = ids.iter().map(|id| Subject::id(id)).collect();
        Arc::new(Self::of(Memory::default(), Entries { revoked, ..Entries::default() }))
    }

    /// For the id of a grant, an invitation or an admin token, or a macaroon's fingerprint.
    pub fn is_revoked(&self, id: &str) -> bool {
        self.revoked.contains_key(&Subject::id(id))
    }

    pub fn check_id(&self, id: &str) -> Result<(), Refusal> {
        if self.is_revoked(id) { Err(revoked_grant(id)) } else { Ok(()) }
    }

    /// For a grant that is used on `controller`.
    pub fn check_grant(&self, grant: &Grant, controller: ControllerUuid) -> Result<(), Refusal> {
        std::iter::once(&grant.id).chain(&grant.replaces).try_for_each(|id| self.check_id(id))?;
        let has_claims = |(_, entry): &(_, &Admitted)| {
            (entry.model, entry.offer, &entry.user) == (grant.model, grant.offer, &grant.user)
        };
        let issuer = if grant.admitted {
            let admission = self.admission(&grant.id, controller, grant.model).filter(has_claims);
            Some(admission.ok_or_else(|| revoked_grant(&grant.id))?.0)
        } else {
            grant.controller
        };
        issuer.map_or(Ok(()), |issuer| self.check_user(&grant.user, issuer, None))?;
        self.check_user(&grant.user, controller, Some(grant.model))
    }

    /// A user who is revoked on a controller stays out of the models that have migrated from it.
    pub fn check_user(
        &self,
        user: &str,
        controller: ControllerUuid,
        model: Option<ModelUuid>,
    ) -> Result<(), Refusal> {
        let left = model.and_then(|model| self.moves.read().get(&model).cloned());
        let is_revoked_on =
            |controller| self.revoked.contains_key(&Subject::User { user: canonical_user(user), controller });
        if left.into_iter().flatten().chain([controller]).any(is_revoked_on) {
            let detail = format!("user {} is revoked at this gateway", excerpt(user, 80));
            return Err(Refusal::new(Reason::RevokedUser, detail));
        }
        Ok(())
    }

    /// The entry for a macaroon, and the controller that lists it. An entry follows its model when that migrates.
    pub fn admission(
        &self,
        fingerprint: &str,
        controller: ControllerUuid,
        model: ModelUuid,
    ) -> Option<(ControllerUuid, &Admitted)> {
        let entries = self.admitted.get(fingerprint)?;
        let own = entries.get_key_value(&controller);
        own.or_else(|| entries.iter().find(|(_, entry)| entry.model == model)).map(|(uuid, it)| (*uuid, it))
    }

    pub fn label_of(&self, fingerprint: &str) -> Option<String> {
        self.admitted.get(fingerprint)?.values().find_map(|entry| entry.label.clone())
    }

    pub fn is_admitted(&self, fingerprint: &str) -> bool {
        self.admitted.contains_key(fingerprint)
    }

    /// Each with its fingerprint, and the controller that lists it.
    pub fn admissions(&self) -> impl Iterator<Item = (&str, ControllerUuid, &Admitted)> {
        self.admitted
            .iter()
            .flat_map(|(id, entries)| entries.iter().map(move |(uuid, entry)| (&**id, *uuid, entry)))
    }

    pub fn standing(&self, subject: &Subject) -> Standing {
        let admitted = if let Subject::Id { id } = subject { self.admitted.get(id) } else { None };
        Standing {
            revocations: self.revoked.get(subject).cloned().unwrap_or_default(),
            admitted: admitted.into_iter().flat_map(BTreeMap::values).cloned().collect(),
        }
    }

    /// `from` has redirected a consumer of `model` to another controller.
    pub fn note_move(&self, model: ModelUuid, from: ControllerUuid) {
        let mut moves = self.moves.write();
        if moves.len() < MAX_MOVED_MODELS {
            moves.entry(model).or_default().insert(from);
        }
    }

    pub fn controller(&self, name: &str) -> Option<ControllerUuid> {
        self.controllers.get(name).copied()
    }

    /// The controller's name, or its UUID if the configuration no longer has it.
    pub fn name_of(&self, controller: ControllerUuid) -> String {
        self.names.get(&controller).map_or_else(|| controller.to_string(), Name::to_string)
    }

    /// Equal for replicas that enforce the same. Releases compare it with each other, so its input never changes.
    pub fn digest(&self) -> &str {
        self.digest.get_or_init(|| {
            let revoked = self.revoked.keys().map(|subject| match subject {
                Subject::Id { id } => json!(["id", id]),
                Subject::User { user, controller } => json!(["user", controller, user]),
            });
            let admitted = self
                .admissions()
                .map(|(id, uuid, a)| json!(["admitted", uuid, id, a.model, a.offer, a.user]));
            let entries: BTreeSet<String> = revoked.chain(admitted).map(|entry| entry.to_string()).collect();
            hex::encode(&digest(&SHA256, String::from_iter(entries).as_bytes()).as_ref()[..16])
        })
    }
}

fn revoked_grant(id: &str) -> Refusal {
    Refusal::new(Reason::RevokedGrant, format!("grant {id} is revoked"))
}
