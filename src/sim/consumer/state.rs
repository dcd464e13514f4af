//! What a consuming controller stores.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::Value;

use super::{Remote, Routes};
use crate::sim::{Fault, Release};

pub(super) struct Shared {
    pub release: Release,
    pub routes: Routes,
    pub model_uuid: String,
    pub restart_delay: Duration,
    /// One record for each offering controller's tag, shared by all of its offers. The last writer wins.
    pub controllers: Mutex<BTreeMap<String, Remote>>,
    pub counts: Mutex<Counts>,
    pub failed_discharges: Mutex<BTreeMap<String, u64>>,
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

pub(super) struct Consumed {
    pub consumer: Arc<Shared>,
    /// Changes when the model migrates.
    pub controller_tag: Mutex<String>,
    pub model_uuid: String,
    pub uuid: String,
    pub endpoint: String,
    /// Kept for ever, and so nearly always expired.
    pub macaroon: Value,
    pub status: Mutex<SaasStatus>,
    pub shown_status: Mutex<SaasStatus>,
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

impl Shared {
    pub(super) fn controller(&self, tag: &str) -> Result<Remote, Fault> {
        self.controllers.lock().get(tag).cloned().ok_or_else(|| Fault::uncoded("unknown controller"))
    }
}

impl Consumed {
    pub(super) fn is_v4(&self) -> bool {
        self.consumer.release == Release::V4_0
    }

    pub(super) fn show(&self, status: SaasStatus) {
        self.shown_status.lock().clone_from(&status);
        *self.status.lock() = status;
    }

    pub(super) fn controller(&self) -> Result<Remote, Fault> {
        let tag = self.controller_tag.lock().clone();
        self.consumer.controller(&tag)
    }
}
