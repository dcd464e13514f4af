//! Reaching a controller: which addresses may be dialled, which of them work, and dialling the best.
//!
//! [`policy`] judges addresses and [`health`] orders them, both without I/O. For each controller an
//! [`Upstream`] keeps an [`address_set`], with a [`monitor`] on each address that may be dialled.
//! Commands use [`check_once`], which starts nothing in the background.

mod address_set;
mod check_once;
mod context;
mod endpoint;
mod health;
mod learned;
mod monitor;
mod policy;
mod probe;
mod remedies;
mod request;
mod status;
mod warm;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio_util::task::AbortOnDropHandle;

pub use check_once::{CheckOnce, Diagnosis, diagnose};
pub use context::Destination;
pub use endpoint::{Lease, Node};
pub use health::ProbeResult;
pub use policy::{AddressOrigin, Eligibility};
pub use request::{StatusClass, discharge_request};
pub use status::{CandidateStatus, UpstreamStatus};
pub use warm::is_quiet;

use self::address_set::AddressSet;
use self::context::{Context, PACE, Settings, TlsDialer};
use self::endpoint::Endpoint;
use self::learned::Cache;
use self::policy::Rule;
use self::remedies::summary;
use crate::config::{self, CaCert, Controller};
use crate::dial::{Attempt, Dialer, Failure, HealthState, Pace, Patience, QueueTime, Resolver, Stage, race};
use crate::net::Tls;

/// How long a connection waits for a name's first answer or the cache, when there is nothing better to dial.
const FIRST_ANSWER: Duration = Duration::from_secs(1);
/// How often addresses that are neither listed nor in use are dropped.
const HOUSEKEEPING: Duration = Duration::from_secs(10);

/// Why no address served. The text is for consumers, and names no address.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the gateway cannot reach the controller: {0}")]
pub struct Unreachable(&'static str);

/// One controller, as the rest of the gateway sees it: a source of connections that work.
pub struct Upstream {
    context: Arc<Context>,
    addresses: Arc<Mutex<AddressSet>>,
    _tasks: [AbortOnDropHandle<()>; 2],
}

impl Upstream {
    /// `tls` trusts the controller's `ca_cert`.
    pub fn start(
        controller: Arc<Controller>,
        tls: Arc<ClientConfig>,
        health: config::Health,
        resolver: Resolver,
        state_dir: &Path,
    ) -> Arc<Self> {
        let tcp = Dialer::new(&resolver, controller.proxy.as_ref());
        Self::start_on(tcp, controller, tls, health, resolver, state_dir)
    }

    fn start_on(
        tcp: Dialer,
        controller: Arc<Controller>,
        tls: Arc<ClientConfig>,
        health: config::Health,
        resolver: Resolver,
        state_dir: &Path,
    ) -> Arc<Self> {
        let controller = Arc::new(Destination::from(&*controller));
        let dialer = TlsDialer { tcp, tls, ca: controller.ca_cert.clone() };
        let cache = Cache::new(state_dir, controller.uuid);
        let settings = Settings { controller, health, resolver, dialer, cache };
        let context = Arc::new(Context::new(settings));
        let addresses = Arc::new(Mutex::new(AddressSet::default()));
        addresses.lock().refresh(&context);
        let tasks = [
            tokio::spawn(supervise(addresses.clone(), context.clone())),
            tokio::spawn(context.clone().keep_cache()),
        ];
        Arc::new(Self { context, addresses, _tasks: tasks.map(AbortOnDropHandle::new) })
    }

    /// Keeps the health and connections of every address that the new settings still allow.
    pub fn reconfigure(
        &self,
        controller: Arc<Controller>,
        tls: Arc<ClientConfig>,
        health: config::Health,
        resolver: Resolver,
        state_dir: &Path,
    ) {
        let (old, controller) = (self.context.settings(), Arc::new(Destination::from(&*controller)));
        let same_resolver = resolver == old.resolver;
        let same_way =
            (&controller.ca_cert, &controller.proxy) == (&old.controller.ca_cert, &old.controller.proxy);
        let dialer = if same_way && same_resolver {
            old.dialer.clone()
        } else {
            let tcp = old.dialer.tcp.rerouted(&resolver, controller.proxy.as_ref());
            TlsDialer { tcp, tls, ca: controller.ca_cert.clone() }
        };
        let cache = Cache::new(state_dir, controller.uuid);
        let new = Arc::new(Settings { controller, health, resolver, dialer, cache });
        let same_controller = new.controller.uuid == old.controller.uuid;

        let mut addresses = self.addresses.lock();
        self.context.apply(new.clone());
        if !same_controller || !still_trusts(&old.controller.ca_cert, &new.controller.ca_cert) {
            addresses.forget_addresses();
        }
        if !same_resolver {
            addresses.forget_resolver();
        }
        if !same_way || new.health != old.health {
            for endpoint in addresses.endpoints() {
                endpoint.warm.flush();
                endpoint.idle.flush();
                endpoint.request_check();
            }
        }
        addresses.refresh(&self.context);
    }

    /// Runs `exchange` on a verified connection to the best address. When that fails, or takes longer
    /// than `hedge` beyond the round trips it needs, the next is tried as well. The first success wins,
    /// so `exchange` must be safe to repeat. The caller sets the deadline.
    pub async fn open<T, F>(
        &self,
        hedge: Duration,
        patience: Patience,
        exchange: impl Fn(Tls) -> F,
    ) -> Result<(T, Lease), Unreachable>
    where
        F: Future<Output = io::Result<T>>,
    {
        let counters = &self.context.counters;
        let unreachable = UnreachableGuard::new(&counters.unreachable);
        let order = self.dial_order().await.inspect_err(|_| unreachable.mark_failed())?;
        let settings = self.context.settings();

        // A warm connection is an extra attempt, so that if it is dead its address still gets its turn.
        let mut warm = order.first().and_then(|best| best.warm.take());
        let has_warm = warm.is_some();
        let endpoints: Vec<&Arc<Endpoint>> =
            order.first().filter(|_| has_warm).into_iter().chain(&order).collect();
        let is_warm = |number| has_warm && number == 0;
        let suspect = |number: usize| {
            if is_warm(number) {
                endpoints[number].warm.flush();
            } else {
                unreachable.mark_failed();
                endpoints[number].suspect();
            }
        };
        let attempt = |number: usize| {
            let (endpoint, warm, queue_time) =
                (*endpoints.get(number)?, warm.take(), QueueTime::new(patience));
            let round_trips = if is_warm(number) { 1 } else { settings.fresh_trips() };
            let (dialer, exchange, wait) = (&settings.dialer, &exchange, queue_time.clone());
            let work = async move {
                let stream = match warm {
                    Some(stream) => stream,
                    None => endpoint.dial(dialer, &wait).await.inspect_err(|_| suspect(number))?,
                };
                let outcome = exchange(stream).await.inspect_err(|_| suspect(number));
                outcome.map_err(|error| Failure::of_io(Stage::Upgrade, &error))
            };
            Some(
                Attempt::new(number, hedge + endpoint.round_trip() * round_trips, work)
                    .not_counting(queue_time),
            )
        };
        let pace = if patience == Patience::Patient { Pace::Steady } else { PACE };
        let (winner, value) = race(pace, attempt, suspect).await.map_err(|failures| {
            let of_best = failures.iter().find(|(number, _)| *number == usize::from(has_warm));
            Unreachable(of_best.map_or(NO_ADDRESS, |(_, failure)| summary(failure)))
        })?;

        let endpoint = endpoints[winner];
        if !endpoint.is_alive() || endpoint.health.lock().failure.is_some() {
            endpoint.request_check();
        }
        unreachable.mark_answered();
        counters.opened.fetch_add(1, Relaxed);
        counters.opened_warm.fetch_add(is_warm(winner).into(), Relaxed);
        counters.failovers.fetch_add((!Arc::ptr_eq(endpoint, endpoints[0])).into(), Relaxed);
        Ok((value, endpoint.lease()))
    }

    pub fn is_healthy(&self) -> bool {
        self.addresses.lock().best().is_some()
    }

    /// What the latest full check of the best address found. `None` while no address works.
    pub fn server_version(&self) -> Option<String> {
        self.addresses.lock().best()?.health.lock().server_version.clone()
    }

    /// To the best address, without the time spent in its queues.
    pub fn round_trip(&self) -> Duration {
        self.addresses.lock().best().map(|best| best.health.lock().shortest_round_trip()).unwrap_or_default()
    }

    /// The way into the controller's network: its resolver, and its proxy if it has one.
    pub fn dialer(&self) -> crate::dial::Dialer {
        self.context.settings().dialer.tcp.clone()
    }

    pub fn status(&self) -> UpstreamStatus {
        let (addresses, counters) = (self.addresses.lock(), &self.context.counters);
        let best = addresses.best();
        UpstreamStatus {
            healthy: best.is_some(),
            best: best.map(|best| best.route.target.to_string()),
            candidates: addresses.status(&self.context.settings().controller.ca_cert),
            warm_connections: addresses.endpoints().map(|endpoint| endpoint.warm.count()).sum(),
            cache_warning: self.context.cache_warning.lock().clone(),
            opened_total: counters.opened.load(Relaxed),
            opened_warm_total: counters.opened_warm.load(Relaxed),
            failovers_total: counters.failovers.load(Relaxed),
            unreachable_total: counters.unreachable.load(Relaxed),
            checks_total: counters.checks.load(Relaxed),
            failed_checks_total: counters.failed_checks.load(Relaxed),
            health_changes_total: counters.health_changes.load(Relaxed),
        }
    }

    /// The addresses to try, best first. Never empty.
    async fn dial_order(&self) -> Result<Vec<Arc<Endpoint>>, Unreachable> {
        let deadline = tokio::time::Instant::now() + FIRST_ANSWER;
        loop {
            let refreshed = self.context.refreshed.notified();
            let so_far = {
                let addresses = self.addresses.lock();
                let order = Some(addresses.dial_order())
                    .filter(|order| !order.is_empty())
                    .ok_or_else(|| why_no_address(&addresses));
                let awaits_cache = !addresses.has_cached && addresses.best().is_none();
                let awaits_dns = order.is_err() && addresses.has(Rule::Resolving);
                if !awaits_cache && !awaits_dns {
                    return order;
                }
                order
            };
            if tokio::time::timeout_at(deadline, refreshed).await.is_err() {
                return so_far;
            }
        }
    }
}

async fn supervise(addresses: Arc<Mutex<AddressSet>>, context: Arc<Context>) {
    loop {
        let _ = tokio::time::timeout(HOUSEKEEPING, context.changed.notified()).await;
        addresses.lock().refresh(&context);
        context.refreshed.notify_waiters();
    }
}

/// Counts a caller that no address served, also when it gives up and drops the future. One that leaves
/// before any address has failed or been late says nothing about the controller.
struct UnreachableGuard<'a> {
    counter: &'a AtomicU64,
    has_failed: AtomicBool,
    was_answered: AtomicBool,
}

impl<'a> UnreachableGuard<'a> {
    pub fn new(counter: &'a AtomicU64) -> Self {
        Self { counter, has_failed: false.into(), was_answered: false.into() }
    }

    pub fn mark_failed(&self) {
        self.has_failed.store(true, Relaxed);
    }

    /// The controller answered. This is final.
    pub fn mark_answered(&self) {
        self.was_answered.store(true, Relaxed);
    }
}

impl Drop for UnreachableGuard<'_> {
    fn drop(&mut self) {
        self.counter.fetch_add((*self.has_failed.get_mut() && !*self.was_answered.get_mut()).into(), Relaxed);
    }
}

const NO_ADDRESS: &str = "none of its addresses may be dialled";

fn why_no_address(addresses: &AddressSet) -> Unreachable {
    Unreachable(
        if addresses.endpoints().any(|endpoint| endpoint.health.lock().state() == HealthState::Unhealthy) {
            "another controller answers in its place"
        } else if addresses.has(Rule::Resolving) || addresses.has(Rule::Unresolved) {
            "its name does not resolve"
        } else {
            NO_ADDRESS
        },
    )
}

/// Whether a connection that was verified against `old` is good enough for `new`.
fn still_trusts(old: &CaCert, new: &CaCert) -> bool {
    match (old, new) {
        (CaCert::Pinned { roots: old, .. }, CaCert::Pinned { roots: new, .. }) => {
            old.iter().all(|root| new.contains(root))
        }
        _ => old == new,
    }
}

#[cfg(test)]
mod tests;
