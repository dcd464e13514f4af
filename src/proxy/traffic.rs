//! What one controller's consumers are doing, for status and metrics.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::config;
use crate::inspect::{Pass, StoredMacaroon};
use crate::juju::{ModelUuid, OfferUuid};
use crate::telemetry::excerpt;

/// Callers make up these claims, so the list must not grow with them.
const MAX_UNADMITTED: usize = 5000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TrafficStatus {
    pub connections: u64,
    pub connections_total: u64,
    pub calls_total: u64,
    pub discharges_total: u64,
    pub discharge_failures_total: u64,
    pub grants_issued_total: u64,
    pub consumers: Vec<ConsumerStatus>,
    pub unadmitted: Vec<UnadmittedStatus>,
}

/// The open connections from one address that use one grant.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConsumerStatus {
    #[serde(flatten)]
    pub consumer: Consumer,
    pub connections: usize,
    pub last_activity: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Consumer {
    pub offer: Option<OfferUuid>,
    /// Absent outside `enforce` for a consumer that has none.
    pub grant: Option<String>,
    pub label: Option<String>,
    pub user: Option<String>,
    pub source: IpAddr,
}

/// A stored offer macaroon that was seen with no grant. Nothing vouches for its claims.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UnadmittedStatus {
    pub fingerprint: String,
    pub model: ModelUuid,
    pub offer: OfferUuid,
    pub user: String,
    pub source: IpAddr,
    pub last_seen: u64,
}

#[derive(Default)]
pub struct Traffic {
    pub connections_total: AtomicU64,
    pub connections_ended: AtomicU64,
    pub calls_total: AtomicU64,
    pub discharges_total: AtomicU64,
    pub discharge_failures_total: AtomicU64,
    pub grants_issued_total: AtomicU64,
    /// With the number of connections.
    consumers: Mutex<BTreeMap<Consumer, (Arc<Presence>, usize)>>,
    unadmitted: Mutex<BTreeMap<String, UnadmittedStatus>>,
}

/// Shared by the connections of one consumer.
pub struct Presence {
    consumer: Consumer,
    pub last_activity: AtomicU64,
}

impl Traffic {
    /// To be paired with [`Traffic::leave`].
    pub fn join(&self, pass: &Pass, source: IpAddr, now: u64) -> Arc<Presence> {
        let consumer = Consumer {
            offer: pass.offer(),
            grant: pass.grant().map(|grant| grant.id.clone()),
            label: pass.grant().and_then(|grant| grant.label.as_deref()).map(|label| excerpt(label, 200)),
            user: pass.user().map(|user| excerpt(user, 200)),
            source,
        };
        let mut consumers = self.consumers.lock();
        let (presence, connections) = consumers
            .entry(consumer.clone())
            .or_insert_with(|| (Arc::new(Presence { consumer, last_activity: now.into() }), 0));
        *connections += 1;
        presence.last_activity.store(now, Relaxed);
        presence.clone()
    }

    pub fn leave(&self, presence: &Presence) {
        let mut consumers = self.consumers.lock();
        if let Some((_, connections)) = consumers.get_mut(&presence.consumer) {
            *connections -= 1;
            if *connections == 0 {
                consumers.remove(&presence.consumer);
            }
        }
    }

    /// Returns whether the macaroon is new to the list.
    pub fn note_unadmitted(&self, macaroon: StoredMacaroon, source: IpAddr, now: u64) -> bool {
        let StoredMacaroon { fingerprint, model, offer, user } = macaroon;
        let mut list = self.unadmitted.lock();
        let entry =
            UnadmittedStatus { fingerprint: fingerprint.clone(), model, offer, user, source, last_seen: now };
        let is_new = list.insert(fingerprint, entry).is_none();
        if list.len() > MAX_UNADMITTED
            && let Some(oldest) =
                list.values().min_by_key(|entry| entry.last_seen).map(|e| e.fingerprint.clone())
        {
            list.remove(&oldest);
        }
        is_new
    }

    pub fn status(&self, controller: &config::Controller) -> TrafficStatus {
        let consumers = self
            .consumers
            .lock()
            .values()
            .map(|(presence, connections)| ConsumerStatus {
                consumer: presence.consumer.clone(),
                connections: *connections,
                last_activity: presence.last_activity.load(Relaxed),
            })
            .collect();
        let mut unadmitted = self.unadmitted.lock();
        unadmitted.retain(|fingerprint, _| !controller.admitted.contains_key(fingerprint));
        let ended = self.connections_ended.load(Relaxed);
        let connections_total = self.connections_total.load(Relaxed);
        TrafficStatus {
            connections: connections_total.saturating_sub(ended),
            connections_total,
            calls_total: self.calls_total.load(Relaxed),
            discharges_total: self.discharges_total.load(Relaxed),
            discharge_failures_total: self.discharge_failures_total.load(Relaxed),
            grants_issued_total: self.grants_issued_total.load(Relaxed),
            consumers,
            unadmitted: unadmitted.values().cloned().collect(),
        }
    }
}
