//! The state that all connections to one controller share.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::dials::Dials;
use super::fair_queue::FairQueue;
use super::lockout::Lockouts;
use super::logins::Logins;
use super::secrets::SecretFetcher;
use super::shared::{Rate, Shared};
use super::traffic::{self, TrafficStatus};
use super::upstream::Upstream;
use crate::clock::unix_seconds;
use crate::config::Name;
use crate::inspect::{Credential, RenewalCache, Rules};
use crate::telemetry::{Reason, Refusal};
use crate::text::excerpt;

/// One controller as the proxy serves it. A backend outlives reloads, and carries them to its connections.
pub struct Backend {
    pub(super) name: Name,
    pub upstream: Arc<Upstream>,
    pub(super) proxy: Arc<Shared>,
    pub(super) state: watch::Sender<BackendState>,
    pub(super) traffic: traffic::Traffic,
    pub(super) logins: Logins,
    pub(super) dials: Dials,
    pub(super) renewals: Mutex<RenewalCache>,
    pub(super) discharger: FairQueue<64>,
    pub(super) secrets: SecretFetcher,
}

#[derive(Clone)]
pub(super) struct BackendState {
    pub(super) rules: Arc<Rules>,
    pub(super) phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Serving,
    /// No new connections or calls. Each connection closes once its calls have finished.
    Draining,
    Stopped,
}

impl Backend {
    pub fn new(rules: Rules, upstream: Arc<Upstream>, proxy: Arc<Shared>) -> Arc<Self> {
        let name = rules.controller.name.clone();
        let state = watch::Sender::new(BackendState { rules: Arc::new(rules), phase: Phase::Serving });
        Arc::new(Self {
            name,
            upstream,
            proxy,
            state,
            traffic: traffic::Traffic::default(),
            logins: Logins::default(),
            dials: Dials::default(),
            renewals: Mutex::default(),
            discharger: FairQueue::default(),
            secrets: SecretFetcher::default(),
        })
    }

    pub fn rules(&self) -> Arc<Rules> {
        self.state.borrow().rules.clone()
    }

    /// Every open connection checks itself against the new rules.
    pub fn reconfigure(&self, rules: Rules) {
        self.state.send_modify(|state| state.rules = Arc::new(rules));
    }

    pub fn set_phase(&self, phase: Phase) {
        self.state.send_modify(|state| state.phase = phase);
    }

    pub fn traffic(&self) -> TrafficStatus {
        let now = unix_seconds(SystemTime::now());
        let locked_out = self.proxy.lockouts.lock().of(&self.name, now);
        TrafficStatus {
            locked_out,
            remembered_logins: self.logins.remembered(),
            pending_dials: self.dials.pending(),
            ..self.traffic.status(&self.rules(), &self.proxy.credentials, now)
        }
    }

    pub(super) fn refuse(&self, refusal: &Refusal, source: IpAddr) {
        self.proxy.refusals.record(&self.name, refusal.reason, Some(source), &refusal.detail);
        if Lockouts::counts(refusal.reason) {
            let now = unix_seconds(SystemTime::now());
            self.proxy.lockouts.lock().fail(vec![self.name.clone()], source, refusal.reason, now);
        }
    }

    /// The controller would not discharge a challenge that was made to the holder of `credential`.
    pub(super) fn note_refused_discharge(&self, credential: &Credential, source: IpAddr) {
        self.traffic.note_lost_access(credential, source, unix_seconds(SystemTime::now()));
        let user = excerpt(credential.user().unwrap_or("unknown"), 80);
        let offer = credential.offer().map_or_else(
            || "unknown".to_owned(),
            |offer| self.proxy.credentials.offer_url(offer).unwrap_or_else(|| offer.to_string()),
        );
        let detail = format!("the controller no longer lets user {user} consume offer {offer}");
        self.proxy.refusals.record(&self.name, Reason::DischargeRefused, Some(source), &detail);
    }

    pub(super) fn spend(&self, rate: Rate, source: IpAddr) -> Result<(), Refusal> {
        self.proxy.spend(rate, source, &self.rules().shared.limits)
    }

    pub(super) fn refund(&self, rate: Rate, source: IpAddr) {
        let (per_minute, _) = rate.limit(&self.rules().shared.limits);
        self.proxy.rate_limiters[rate as usize].lock().refund(source.into(), per_minute);
    }
}
