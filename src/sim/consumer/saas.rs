//! A consumed offer, as tests and `demo` see it.

use std::sync::Arc;

use tokio::sync::watch;

use super::state::{Consumed, SaasStatus};
use super::{Relation, Remote};
use crate::sim::{Data, Fault};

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
