//! The controller itself, which owns the workers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::state::{Consumed, Counts, SaasStatus, Shared};
use super::{Relation, Remote, Routes, workers};
use crate::sim::{Data, Fault, Release, new_uuid, strings, text};

/// Dropping it stops every worker.
pub struct Consumer {
    shared: Arc<Shared>,
    workers: Mutex<JoinSet<()>>,
}

impl Consumer {
    /// A Juju 3.6. Juju's own `restart_delay` is 15 seconds.
    pub fn new(routes: Routes, restart_delay: Duration) -> Self {
        Self::of_release(Release::V3_6, routes, restart_delay)
    }

    pub fn of_release(release: Release, routes: Routes, restart_delay: Duration) -> Self {
        let (controllers, counts, failed_discharges) = Default::default();
        let model_uuid = new_uuid();
        let shared =
            Shared { release, routes, model_uuid, restart_delay, controllers, counts, failed_discharges };
        Self { shared: Arc::new(shared), workers: Mutex::default() }
    }

    /// Stores one result of `GetConsumeDetails`, or an offer file, and starts its workers.
    pub fn consume(&self, details: &Value) -> Result<Saas, Fault> {
        let (controller_tag, offer) = (self.repoint(details)?, &details["offer"]);
        let offer = Consumed {
            consumer: self.shared.clone(),
            controller_tag: Mutex::new(controller_tag),
            model_uuid: text(&offer["source-model-tag"]).trim_start_matches("model-").to_owned(),
            uuid: text(&offer["offer-uuid"]).to_owned(),
            endpoint: text(&offer["endpoints"][0]["name"]).to_owned(),
            macaroon: details["macaroon"].clone(),
            status: Mutex::new(SaasStatus::Connecting),
            shown_status: Mutex::new(SaasStatus::Connecting),
        };
        let saas = Saas { offer: Arc::new(offer), relations: watch::Sender::default() };
        self.workers.lock().spawn(workers::keep_relating(saas.clone()));
        Ok(saas)
    }

    /// What consuming an existing SAAS again does: only its controller's addresses and CA are replaced.
    /// Returns that controller's tag.
    pub fn repoint(&self, details: &Value) -> Result<String, Fault> {
        let controller = &details["external-controller"];
        let (tag, addresses) = (text(&controller["controller-tag"]), strings(&controller["addrs"]));
        let remote = Remote::new(&self.shared.routes, addresses, text(&controller["ca-cert"]))?;
        if self.shared.controllers.lock().insert(tag.to_owned(), remote).is_none() {
            self.workers.lock().spawn(workers::keep_addresses(self.shared.clone(), tag.to_owned()));
        }
        Ok(tag.to_owned())
    }

    pub fn counts(&self) -> Counts {
        *self.shared.counts.lock()
    }

    /// How many discharge requests have failed since this was last asked, by cause.
    pub fn take_failed_discharges(&self) -> BTreeMap<String, u64> {
        std::mem::take(&mut self.shared.failed_discharges.lock())
    }
}

/// A consumed offer.
#[derive(Clone)]
pub struct Saas {
    pub(super) offer: Arc<Consumed>,
    pub(super) relations: watch::Sender<Vec<Relation>>,
}

impl Saas {
    /// Relates a new application, which publishes `data`, to the offer's first endpoint.
    pub fn relate(&self, data: Data) -> Relation {
        let relation = Relation::new(self.offer.clone(), data);
        self.relations.send_modify(|relations| relations.push(relation.clone()));
        relation
    }

    /// How its worker is doing, as `juju debug-log` would tell.
    pub fn status(&self) -> SaasStatus {
        self.offer.status.lock().clone()
    }

    /// What `juju status` shows, which most failures never reach.
    pub fn shown_status(&self) -> SaasStatus {
        self.offer.shown_status.lock().clone()
    }

    /// The addresses and CA now stored for the offering controller.
    pub fn controller(&self) -> Result<Remote, Fault> {
        self.offer.controller()
    }
}
