//! The limits and task lists that span all controllers.

use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::lockout::Lockouts;
use super::{budget, findings, large};
use crate::config::Limits;
use crate::credentials::History;
use crate::net::RateLimiter;
use crate::telemetry::{Reason, Refusal, Refusals};

/// What the proxies of all controllers share.
#[derive(Default)]
pub struct ProxyShared {
    pub refusals: Refusals,
    pub findings: findings::Store,
    pub credentials: Arc<History>,
    pub relays: TaskTracker,
    /// Connections that are not relays. Even one that has said nothing yet may be asking for a discharge.
    pub requests: TaskTracker,
    pub(super) budget: budget::MemoryBudget,
    pub(super) rate_limiters: [Mutex<RateLimiter>; 3],
    pub(super) strangers_time: Mutex<RateLimiter>,
    pub(super) large: large::Queue,
    pub(super) lockouts: Mutex<Lockouts>,
}

#[derive(Clone, Copy)]
pub(super) enum Rate {
    Handshakes,
    Discharges,
    FailedLogins,
}

impl Rate {
    pub(super) fn limit(self, limits: &Limits) -> (u32, Reason) {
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

    pub(super) fn spend(&self, rate: Rate, source: IpAddr, limits: &Limits) -> Result<(), Refusal> {
        let (per_minute, reason) = rate.limit(limits);
        let is_allowed =
            self.rate_limiters[rate as usize].lock().spend(source.into(), per_minute, Instant::now());
        if is_allowed { Ok(()) } else { Err(Refusal::limit(reason)) }
    }
}
