//! A consuming controller: what it stores, and handles on its offers and relations.

mod connection;
mod dial;
mod relation;
mod workers;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::watch;
use tokio::task::JoinSet;

pub use self::connection::Connection;
pub use self::dial::{DIAL_BUDGET, Remote, Routes};
pub use self::relation::{Relation, RelationView};
use super::{Data, Fault, Release, new_uuid, strings, text};

/// Dropping it stops every worker.
pub struct Consumer {
    shared: Arc<Shared>,
    workers: Mutex<JoinSet<()>>,
}

struct Shared {
    release: Release,
    routes: Routes,
    model_uuid: String,
    restart_delay: Duration,
    /// One record for each offering controller's tag, shared by all of its offers. The last writer wins.
    controllers: Mutex<BTreeMap<String, Remote>>,
    counts: Mutex<Counts>,
    failed_discharges: Mutex<BTreeMap<String, u64>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Of the relation workers alone.
    pub logins: u64,
    pub restarts: u64,
    /// Those that the consumer asked for itself.
    pub discharges: u64,
    pub suspensions: u64,
    pub terminations: u64,
    /// Changes and watchers that an error code made a worker drop without a retry.
    pub losses: u64,
    /// Updaters that took a clean close for the end of their work. Before 4.0 Juju does not restart them.
    pub updaters_ended: u64,
}

impl Counts {
    pub fn is_unharmed(&self) -> bool {
        self.suspensions + self.terminations + self.losses == 0
    }
}

/// A consumed offer.
#[derive(Clone)]
pub struct Saas {
    offer: Arc<Consumed>,
    relations: watch::Sender<Vec<Relation>>,
}

struct Consumed {
    consumer: Arc<Shared>,
    /// Changes when the model migrates.
    controller_tag: Mutex<String>,
    model_uuid: String,
    uuid: String,
    endpoint: String,
    /// Kept for ever, and so nearly always expired.
    macaroon: Value,
    status: Mutex<SaasStatus>,
    shown_status: Mutex<SaasStatus>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SaasStatus {
    Connecting,
    Active,
    /// The worker failed, and will try again.
    Error(Fault),
    /// Irreversible.
    Terminated,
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

impl Shared {
    fn controller(&self, tag: &str) -> Result<Remote, Fault> {
        self.controllers.lock().get(tag).cloned().ok_or_else(|| Fault::uncoded("unknown controller"))
    }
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

impl Consumed {
    fn is_v4(&self) -> bool {
        self.consumer.release == Release::V4_0
    }

    fn show(&self, status: SaasStatus) {
        self.shown_status.lock().clone_from(&status);
        *self.status.lock() = status;
    }

    fn controller(&self) -> Result<Remote, Fault> {
        let tag = self.controller_tag.lock().clone();
        self.consumer.controller(&tag)
    }
}
