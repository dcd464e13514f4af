//! The one rule for what is revoked.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::RwLock;

use crate::config::{Admitted, Config};
use crate::juju::{ControllerUuid, ModelUuid, canonical_user};
use crate::keys::Grant;
use crate::telemetry::{Reason, Refusal};
use crate::text::excerpt;

#[derive(Default)]
pub struct Access {
    pub ids: BTreeSet<String>,
    pub users: BTreeMap<String, BTreeSet<ControllerUuid>>,
    pub admitted: BTreeMap<String, BTreeMap<ControllerUuid, Admitted>>,
    moves: Arc<RwLock<BTreeMap<ModelUuid, BTreeSet<ControllerUuid>>>>,
}

impl Access {
    /// What the configuration lists, with nothing that a gateway remembers.
    pub fn listed(config: &Config) -> Arc<Self> {
        let mut access = Self { ids: (*config.revoked_ids).clone(), ..Self::default() };
        for controller in config.controllers.values() {
            for user in &controller.revoked_users {
                access.users.entry(user.clone()).or_default().insert(controller.uuid);
            }
            for (id, entry) in &controller.admitted {
                access.admitted.entry(id.clone()).or_default().insert(controller.uuid, entry.clone());
            }
        }
        Arc::new(access)
    }

    #[cfg(test)]
    pub fn revoking(ids: &[&str]) -> Arc<Self> {
        Arc::new(Self { ids: ids.iter().map(|&id| id.to_owned()).collect(), ..Self::default() })
    }

    /// For the id of a grant, an invitation or an admin token, or a macaroon's fingerprint.
    pub fn is_revoked(&self, id: &str) -> bool {
        self.ids.contains(id)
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
        let Some(revoked_on) = self.users.get(&canonical_user(user)) else { return Ok(()) };
        let has_left =
            |model| self.moves.read().get(&model).is_some_and(|from| !from.is_disjoint(revoked_on));
        if revoked_on.contains(&controller) || model.is_some_and(has_left) {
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

    /// `from` has redirected a consumer of `model` to another controller.
    pub fn note_move(&self, model: ModelUuid, from: ControllerUuid) {
        self.moves.write().entry(model).or_default().insert(from);
    }
}

fn revoked_grant(id: &str) -> Refusal {
    Refusal::new(Reason::RevokedGrant, format!("grant {id} is revoked"))
}
