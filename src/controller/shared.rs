//! The limits and task lists that span all controllers.

use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::findings;
use super::lockout::Lockouts;
use crate::config::Limits;
use crate::credentials::History;
use crate::net::RateLimiter;
use crate::telemetry::{Reason, Refusal, Refusals};

/// What the proxies of all controllers share.
#[derive(Default)]
pub struct Shared {
    pub refusals: Refusals,
    pub findings: findings::Store,
    pub credentials: Arc<History>,
    pub relays: TaskTracker,
    /// Connections that are not relays. Even a silent connection may be about to ask for a discharge.
    pub requests: TaskTracker,
    pub budget: crate::net::MemoryBudget,
    pub(super) rate_limiters: [Mutex<RateLimiter>; 3],
    pub(super) strangers_time: Mutex<RateLimiter>,
    pub(super) strangers_reads: Mutex<RateLimiter>,
    pub(super) large: LargeMessages,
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

impl Shared {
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

/// An inspection makes a few copies of its message, which `max_buffered` does not see.
const BYTES_AT_ONCE: u32 = 64 << 20;
/// The least that an inspection counts as, so that there are at most 16 threads.
const LEAST_BYTES: u32 = BYTES_AT_ONCE / 16;

/// Where large messages wait to be inspected, away from the runtime's threads.
pub(super) struct LargeMessages(Arc<Semaphore>);

impl Default for LargeMessages {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(BYTES_AT_ONCE as usize)))
    }
}

impl LargeMessages {
    /// Waits until a message of this size may be inspected. Even the largest leaves room for others.
    pub async fn enter(&self, size: usize) -> Option<OwnedSemaphorePermit> {
        let bytes = u32::try_from(size).unwrap_or(u32::MAX).clamp(LEAST_BYTES, BYTES_AT_ONCE * 3 / 4);
        self.0.clone().acquire_many_owned(bytes).await.ok()
    }
}
