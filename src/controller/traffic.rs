//! What one controller's consumers are doing, for status and metrics.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use lru::LruCache;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::lockout::LockoutStatus;
use super::migration::{self, MigrationStatus};
use crate::credentials::History;
use crate::inspect::{Credential, Rules, StoredMacaroon};
use crate::juju::{ControllerUuid, ModelUuid, OfferUuid};
use crate::text::{counted, excerpt};

/// Callers make up what these lists hold, so they must not grow with it.
const MAX_LISTED: NonZeroUsize = NonZeroUsize::new(5000).unwrap();
/// A suspended relation asks no more, so its entry has to outlast the wait for an operator.
const LOST_ACCESS_LISTED_SECONDS: u64 = 24 * 3600;
const MAX_REDIRECTED_SOURCES: usize = 64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TrafficStatus {
    pub connections: u64,
    pub connections_total: u64,
    pub calls_total: u64,
    /// The models, and `/api`, whose anonymous Login the gateway can answer by itself.
    pub remembered_logins: usize,
    /// The dials to the controller that wait for a turn or have one.
    pub pending_dials: usize,
    pub discharges_total: u64,
    pub discharge_failures_total: u64,
    pub grants_issued_total: u64,
    pub consumers: Vec<ConsumerStatus>,
    pub unadmitted: Vec<UnadmittedStatus>,
    /// The macaroons that cannot be admitted, because the grant in them is revoked.
    pub revoked_macaroons: Vec<UnadmittedStatus>,
    pub renewals_total: u64,
    pub renewals_refused_total: u64,
    pub renewals_failed_total: u64,
    pub secret_fetches_total: u64,
    pub secret_fetches_refused_total: u64,
    pub secret_fetches_failed_total: u64,
    pub lost_access: Vec<LostAccessStatus>,
    pub migrations: Vec<MigrationStatus>,
    /// Present while a caller keeps failing and no consumer gets in.
    pub locked_out: Option<LockoutStatus>,
    /// How far the controller's clock is ahead, if its latest discharge was three minutes or more off.
    pub clock_skew_seconds: Option<i64>,
}

impl TrafficStatus {
    /// Each follows "controller NAME ".
    pub fn warnings(&self) -> Vec<String> {
        let unadmitted = self.unadmitted.len() as u64;
        let unadmitted =
            (unadmitted > 0).then(|| format!("has {} still to be admitted", counted(unadmitted, "macaroon")));
        let skew = self.clock_skew_seconds.map(|seconds| {
            let way = if seconds < 0 { "behind" } else { "ahead of" };
            let minutes = counted((seconds.unsigned_abs() + 30) / 60, "minute");
            format!("has a clock about {minutes} {way} this machine's; check time synchronisation on both")
        });
        unadmitted.into_iter().chain(skew).collect()
    }
}

/// A user for whom the controller has refused a discharge, and has given none since.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LostAccessStatus {
    #[serde(flatten)]
    pub consumer: Consumer,
    pub last_seen: u64,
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
    #[serde(default)]
    pub offer_url: Option<String>,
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
    #[serde(default)]
    pub offer_url: Option<String>,
    pub user: String,
    /// The id of a grant in it whose key is retired.
    #[serde(default)]
    pub grant: Option<String>,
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
    pub clock_skew: Mutex<Option<i64>>,
    /// With the number of connections.
    consumers: Mutex<BTreeMap<Consumer, (Arc<ConsumerActivity>, usize)>>,
    /// By `RenewalOutcome`.
    pub renewals_total: [AtomicU64; 3],
    /// By `FetchOutcome`.
    pub secret_fetches_total: [AtomicU64; 3],
    unadmitted: Recent<String, UnadmittedStatus>,
    lost_access: Recent<(Option<OfferUuid>, Option<String>), LostAccessStatus>,
    /// Where models have moved to, and the consumers that were sent there.
    redirects: Recent<ModelUuid, (ControllerUuid, BTreeSet<IpAddr>)>,
}

struct Recent<K, V>(Mutex<LruCache<K, V>>);

impl<K: Hash + Eq, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(MAX_LISTED)))
    }
}

impl Consumer {
    fn of(credential: &Credential, source: IpAddr) -> Self {
        Self {
            offer: credential.offer(),
            offer_url: None,
            grant: credential.grant().map(|grant| grant.id.clone()),
            label: credential
                .grant()
                .and_then(|grant| grant.label.as_deref())
                .map(|label| excerpt(label, 200)),
            user: credential.user().map(|user| excerpt(user, 200)),
            source,
        }
    }

    /// With what its credential does not carry.
    fn described(&self, rules: &Rules, history: &History) -> Self {
        Self {
            offer_url: self.offer.and_then(|offer| history.offer_url(offer)),
            label: self.label.clone().or_else(|| rules.shared.access.label_of(self.grant.as_ref()?)),
            ..self.clone()
        }
    }
}

/// Shared by the connections of one consumer.
pub struct ConsumerActivity {
    consumer: Consumer,
    pub last_activity: AtomicU64,
}

impl ConsumerActivity {
    pub fn grant(&self) -> Option<&str> {
        self.consumer.grant.as_deref()
    }
}

impl Traffic {
    /// To be paired with [`Traffic::leave`].
    pub fn join(&self, credential: &Credential, source: IpAddr, now: u64) -> Arc<ConsumerActivity> {
        let consumer = Consumer::of(credential, source);
        let mut consumers = self.consumers.lock();
        let (activity, connections) = consumers
            .entry(consumer.clone())
            .or_insert_with(|| (Arc::new(ConsumerActivity { consumer, last_activity: now.into() }), 0));
        *connections += 1;
        activity.last_activity.store(now, Relaxed);
        activity.clone()
    }

    pub fn leave(&self, activity: &ConsumerActivity) {
        let mut consumers = self.consumers.lock();
        if let Some((_, connections)) = consumers.get_mut(&activity.consumer) {
            *connections -= 1;
            if *connections == 0 {
                consumers.remove(&activity.consumer);
            }
        }
    }

    /// Returns whether the macaroon is new to the list.
    pub fn note_unadmitted(&self, macaroon: StoredMacaroon, source: IpAddr, now: u64) -> bool {
        let StoredMacaroon { fingerprint, model, offer, user, grant } = macaroon;
        let entry = UnadmittedStatus {
            fingerprint: fingerprint.clone(),
            model,
            offer,
            offer_url: None,
            user,
            grant,
            source,
            last_seen: now,
        };
        self.unadmitted.0.lock().put(fingerprint, entry).is_none()
    }

    pub fn note_lost_access(&self, credential: &Credential, source: IpAddr, now: u64) {
        let entry = LostAccessStatus { consumer: Consumer::of(credential, source), last_seen: now };
        self.lost_access.0.lock().put((credential.offer(), credential.user().map(str::to_owned)), entry);
    }

    pub fn note_access(&self, credential: &Credential) {
        self.lost_access.0.lock().pop(&(credential.offer(), credential.user().map(str::to_owned)));
    }

    pub fn note_redirect(&self, model: ModelUuid, target: ControllerUuid, source: IpAddr) {
        let mut redirects = self.redirects.0.lock();
        let (to, sources) = redirects.get_or_insert_mut(model, || (target, BTreeSet::new()));
        *to = target;
        if sources.len() < MAX_REDIRECTED_SOURCES {
            sources.insert(source);
        }
    }

    pub fn status(&self, rules: &Rules, history: &History, now: u64) -> TrafficStatus {
        let consumers = self
            .consumers
            .lock()
            .values()
            .map(|(activity, connections)| ConsumerStatus {
                consumer: activity.consumer.described(rules, history),
                connections: *connections,
                last_activity: activity.last_activity.load(Relaxed),
            })
            .collect();
        let mut unadmitted: Vec<_> =
            self.unadmitted.0.lock().iter().map(|(_, entry)| entry.clone()).collect();
        unadmitted.sort_by(|a, b| a.fingerprint.cmp(&b.fingerprint));
        unadmitted.iter_mut().for_each(|entry| entry.offer_url = history.offer_url(entry.offer));
        let (revoked_macaroons, mut unadmitted): (Vec<_>, Vec<_>) = unadmitted
            .into_iter()
            .partition(|entry| entry.grant.as_ref().is_some_and(|id| rules.shared.access.is_revoked(id)));
        unadmitted.retain(|entry| {
            rules.shared.access.admission(&entry.fingerprint, rules.controller.uuid, entry.model).is_none()
        });
        let mut lost_access: Vec<_> =
            self.lost_access.0.lock().iter().map(|(_, entry)| entry.clone()).collect();
        lost_access.retain(|entry| now < entry.last_seen + LOST_ACCESS_LISTED_SECONDS);
        lost_access.iter_mut().for_each(|entry| entry.consumer = entry.consumer.described(rules, history));
        let redirects = self.redirects.0.lock();
        let migrations = redirects.iter().filter_map(|(&model, (target, sources))| {
            migration::compare(model, &rules.controller, rules.shared.controllers.get(target)?, sources)
        });
        let [renewals_total, renewals_refused_total, renewals_failed_total] =
            self.renewals_total.each_ref().map(|count| count.load(Relaxed));
        let [secret_fetches_total, secret_fetches_refused_total, secret_fetches_failed_total] =
            self.secret_fetches_total.each_ref().map(|count| count.load(Relaxed));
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
            unadmitted,
            revoked_macaroons,
            renewals_total,
            renewals_refused_total,
            renewals_failed_total,
            secret_fetches_total,
            secret_fetches_refused_total,
            secret_fetches_failed_total,
            lost_access,
            migrations: migrations.collect(),
            clock_skew_seconds: *self.clock_skew.lock(),
            ..TrafficStatus::default()
        }
    }
}
