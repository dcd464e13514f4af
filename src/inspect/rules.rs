//! Everything that decides what passes to and from one controller. A reload replaces it whole.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::workload::Coverage;
use crate::access::Access;
use crate::config::{self, Config, Limits, Rewrite};
use crate::juju::{ControllerUuid, ModelUuid, OfferUuid};
use crate::keys::Keys;
use crate::net::HostPort;
use crate::telemetry::{Reason, Refusal};

pub struct Rules {
    pub controller: Arc<config::Controller>,
    pub advertised: Advertised,
    pub shared: Arc<SharedRules>,
}

/// The part that is the same for every controller.
pub struct SharedRules {
    pub keys: Arc<Keys>,
    pub access: Arc<Access>,
    pub limits: Limits,
    rewrites: BTreeMap<OfferUuid, Vec<Rewrite>>,
    pub(super) coverage: Coverage,
    /// Where a migrated model may send its consumers.
    pub controllers: BTreeMap<ControllerUuid, Arc<config::Controller>>,
}

/// What consumers are told in place of a controller's addresses and CA.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Advertised {
    pub addresses: Vec<HostPort>,
    pub ca_pem: String,
}

impl Advertised {
    pub(super) fn of(controller: &config::Controller, keys: &Keys) -> Self {
        let ca_pem = controller.tls.as_ref().map_or(keys.ca_pem(), |tls| &tls.ca);
        Self { addresses: controller.advertise.clone(), ca_pem: ca_pem.to_owned() }
    }
}

impl SharedRules {
    pub fn new(config: &Config, keys: Arc<Keys>, access: Arc<Access>) -> Arc<Self> {
        let mut rewrites = BTreeMap::<_, Vec<_>>::new();
        for rewrite in &config.rewrites {
            rewrites.entry(rewrite.offer).or_default().push(rewrite.clone());
        }
        let controllers = config.controllers.values().map(|c| (c.uuid, c.clone())).collect();
        let limits = config.limits;
        Arc::new(Self { keys, access, limits, rewrites, coverage: Coverage::of(config), controllers })
    }

    pub fn rewrites_of(&self, offer: OfferUuid) -> &[Rewrite] {
        self.rewrites.get(&offer).map_or(&[], Vec::as_slice)
    }
}

impl Rules {
    pub fn new(controller: Arc<config::Controller>, shared: Arc<SharedRules>) -> Self {
        Self { advertised: Advertised::of(&controller, &shared.keys), controller, shared }
    }

    /// `model` is `None` for a login to the controller.
    pub(super) fn check_user(&self, user: &str, model: Option<ModelUuid>) -> Result<(), Refusal> {
        self.shared.access.check_user(user, self.controller.uuid, model)
    }
}

impl config::Controller {
    pub(super) fn check_offer(&self, offer: OfferUuid) -> Result<(), Refusal> {
        if !self.allows_offer(offer) {
            let detail = format!("offer {offer} is not in this gateway's allow_offers");
            return Err(Refusal::new(Reason::OfferNotAllowed, detail));
        }
        Ok(())
    }
}
