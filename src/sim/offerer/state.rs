//! What the nodes share: the world, and what callers have done.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::watch;

use super::{Identity, World};
use crate::sim::Data;

const CALLS_KEPT: usize = 2000;
const CALL_TEXT_KEPT: usize = 16 << 10;

pub(super) struct State {
    pub identity: Identity,
    /// Watchers wake for changes to this alone, so consumers' writes cost them nothing.
    pub world: watch::Sender<World>,
    pub history: Mutex<History>,
}

/// What callers have done to the controller.
#[derive(Default)]
pub struct History {
    /// By relation token.
    pub relations: BTreeMap<String, Joined>,
    /// The latest calls and plain HTTP requests, oldest first.
    pub calls: VecDeque<Call>,
    pub discharges: u64,
    pub refused_discharges: u64,
    /// The requests that [`World::holds_relation_discharges`] has kept waiting.
    pub held_discharges: u64,
    /// The connections that have carried a plain HTTP request.
    pub http_connections: u64,
    /// When it plays a consuming controller: the `Application.Consume` item that made each SAAS.
    pub saas: BTreeMap<String, Value>,
    /// The names in `saas` whose offer has been removed.
    pub terminated_saas: BTreeSet<String>,
    /// Likewise: the latest `external-controller` given for each controller tag.
    pub external_controllers: BTreeMap<String, Value>,
}

/// A relation as the offerer knows it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Joined {
    pub offer_uuid: String,
    pub user: String,
    pub key: String,
    pub application_token: String,
    pub data: Data,
    pub ingress: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub node: usize,
    pub host: String,
    pub path: String,
    /// `Facade.Method`, or the HTTP method of a plain request.
    pub name: String,
    /// The message as it arrived, cut short if it was long.
    pub text: String,
}

impl History {
    pub fn calls_named(&self, name: &str) -> Vec<Call> {
        self.calls.iter().filter(|call| call.name == name).cloned().collect()
    }

    pub(super) fn record(&mut self, origin: &Origin, name: String, text: &str) {
        if self.calls.len() == CALLS_KEPT {
            self.calls.pop_front();
        }
        let text = text[..text.floor_char_boundary(CALL_TEXT_KEPT)].to_owned();
        self.calls.push_back(Call {
            node: origin.node,
            host: origin.host.clone(),
            path: origin.path.clone(),
            name,
            text,
        });
    }
}

/// Where a request came in.
pub(super) struct Origin {
    pub node: usize,
    pub host: String,
    pub path: String,
}
