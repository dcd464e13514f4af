//! Controller traffic: TLS, the HTTP routes, and the WebSocket relay around `inspect`.

mod bakery;
mod budget;
mod exchange;
mod large;
mod migration;
mod port;
mod pump;
mod recorder;
mod relay;
mod renewals;
mod routes;
mod throttle;
mod traffic;
mod upgrade;
pub mod upstream;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

pub use port::Port;
pub use traffic::{ConsumerStatus, TrafficStatus, UnadmittedStatus};

use crate::clock::unix_seconds;
use crate::config::{self, Limits, Name};
use crate::controller::upstream::Upstream;
use crate::inspect::{Credential, RenewalCache, Rules};
use crate::net::{RateLimiter, Slot};
use crate::telemetry::{Reason, Refusal, Refusals};
use crate::text::excerpt;

/// What the proxies of all controllers share.
#[derive(Default)]
pub struct ProxyShared {
    pub refusals: Refusals,
    pub relays: TaskTracker,
    /// Connections that are not relays. Even one that has said nothing yet may be asking for a discharge.
    pub requests: TaskTracker,
    budget: budget::Budget,
    rate_limiters: [Mutex<RateLimiter>; 3],
    strangers_time: Mutex<RateLimiter>,
    large: large::Queue,
}

#[derive(Clone, Copy)]
enum Rate {
    Handshakes,
    Discharges,
    FailedLogins,
}

impl Rate {
    fn limit(self, limits: &Limits) -> (u32, Reason) {
        match self {
            Self::Handshakes => (limits.max_handshakes_per_minute, Reason::MaxHandshakesPerMinute),
            Self::Discharges => (limits.max_discharges_per_minute, Reason::MaxDischargesPerMinute),
            Self::FailedLogins => (limits.max_failed_logins_per_minute, Reason::MaxFailedLoginsPerMinute),
        }
    }
}

impl ProxyShared {
    pub fn count_handshake(&self, source: IpAddr, limits: &Limits) -> Result<(), Refusal> {
        self.spend(Rate::Handshakes, source, limits)
    }

    fn spend(&self, rate: Rate, source: IpAddr, limits: &Limits) -> Result<(), Refusal> {
        let (per_minute, reason) = rate.limit(limits);
        let is_allowed =
            self.rate_limiters[rate as usize].lock().spend(source.into(), per_minute, Instant::now());
        if is_allowed { Ok(()) } else { Err(Refusal::limit(reason)) }
    }
}

/// One connection, however it arrived.
pub struct Caller {
    pub peer: SocketAddr,
    /// The link that carries it, if any.
    pub link: Option<Name>,
    pub accepted: Instant,
    pub slot: Slot,
}

impl Caller {
    fn check(&self, controller: &config::Controller) -> Result<(), Refusal> {
        if self.link.as_ref().is_some_and(|link| !controller.entrances.links.contains(link)) {
            return Err(Refusal::new(Reason::NotLinked, "the controller is no longer served over this link"));
        }
        if controller.allows_source(self.peer.ip()) { Ok(()) } else { Err(Refusal::source_not_allowed()) }
    }
}

/// One controller as the proxy serves it. It outlives reloads, which reach its connections through it.
pub struct Backend {
    name: Name,
    pub upstream: Arc<Upstream>,
    proxy: Arc<ProxyShared>,
    state: watch::Sender<BackendState>,
    traffic: traffic::Traffic,
    renewals: Mutex<RenewalCache>,
}

#[derive(Clone)]
struct BackendState {
    rules: Arc<Rules>,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Serving,
    /// No new connections or calls. Each connection closes once its calls have finished.
    Draining,
    Stopped,
}

impl Backend {
    pub fn new(rules: Rules, upstream: Arc<Upstream>, proxy: Arc<ProxyShared>) -> Arc<Self> {
        let name = rules.controller.name.clone();
        let state = watch::Sender::new(BackendState { rules: Arc::new(rules), phase: Phase::Serving });
        Arc::new(Self {
            name,
            upstream,
            proxy,
            state,
            traffic: traffic::Traffic::default(),
            renewals: Mutex::default(),
        })
    }

    pub fn rules(&self) -> Arc<Rules> {
        self.state.borrow().rules.clone()
    }

    /// Every open connection checks itself against the new rules.
    pub fn set_rules(&self, rules: Rules) {
        self.state.send_modify(|state| state.rules = Arc::new(rules));
    }

    pub fn set_phase(&self, phase: Phase) {
        self.state.send_modify(|state| state.phase = phase);
    }

    pub fn traffic(&self) -> TrafficStatus {
        self.traffic.status(&self.rules(), unix_seconds(SystemTime::now()))
    }

    fn refuse(&self, refusal: &Refusal, source: IpAddr) {
        self.proxy.refusals.record(&self.name, refusal.reason, Some(source), &refusal.detail);
    }

    /// The controller would not discharge a challenge that was made to the holder of `credential`.
    fn note_refused_discharge(&self, credential: &Credential, source: IpAddr) {
        self.traffic.note_lost_access(credential, source, unix_seconds(SystemTime::now()));
        let user = excerpt(credential.user().unwrap_or("unknown"), 80);
        let offer = credential.offer().map_or_else(|| "unknown".to_owned(), |offer| offer.to_string());
        let detail = format!("the controller no longer lets user {user} consume offer {offer}");
        self.proxy.refusals.record(&self.name, Reason::DischargeRefused, Some(source), &detail);
    }

    fn spend(&self, rate: Rate, source: IpAddr) -> Result<(), Refusal> {
        self.proxy.spend(rate, source, &self.rules().shared.limits)
    }

    fn refund(&self, rate: Rate, source: IpAddr) {
        let (per_minute, _) = rate.limit(&self.rules().shared.limits);
        self.proxy.rate_limiters[rate as usize].lock().refund(source.into(), per_minute);
    }
}
