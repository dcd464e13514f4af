//! Forwards a workload's TCP port to its healthy targets.

mod checks;
mod diagnose;
mod dial;
mod pool;
mod status;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::watch;

pub use diagnose::{TargetDiagnosis, diagnose};
pub use status::{ServiceStatus, TargetState, TargetStatus};

use self::checks::Checks;
use self::pool::Pool;
use crate::config;
use crate::dial::Resolver;
use crate::net::{Carrier, HostPort, Stream, WorkloadConnection, copy};
use crate::telemetry::{Reason, Refusals};

pub struct Service {
    /// Every open connection follows these, to learn whether it may stay.
    settings: watch::Sender<Settings>,
    pool: Arc<Mutex<Pool>>,
    refusals: Refusals,
    joined: AtomicU64,
    failed: AtomicU64,
    traffic: copy::Traffic,
}

struct Settings {
    config: Arc<config::Service>,
    health: config::Health,
    /// `None` once the service is closed.
    checks: Option<Checks>,
}

impl Settings {
    fn allows(&self, peer: SocketAddr) -> bool {
        self.checks.is_some() && self.config.allow_from.contains(peer.ip())
    }
}

impl Service {
    /// Starts resolving and checking the targets, until the service is closed or dropped.
    pub fn start(
        config: Arc<config::Service>,
        health: config::Health,
        resolver: Resolver,
        refusals: Refusals,
    ) -> Arc<Self> {
        let pool = Arc::new(Mutex::new(Pool::new(config.name.clone())));
        let checks = Some(Checks::start(&pool, &config.targets, health, resolver));
        Arc::new(Self {
            settings: watch::Sender::new(Settings { config, health, checks }),
            pool,
            refusals,
            joined: AtomicU64::new(0),
            failed: AtomicU64::new(0),
            traffic: copy::Traffic::default(),
        })
    }

    /// Open connections stay, even to a target that is gone, unless `allow_from` now forbids them.
    pub fn reconfigure(&self, config: Arc<config::Service>, health: config::Health, resolver: Resolver) {
        self.settings.send_if_modified(|settings| {
            let same_resolver = settings.checks.as_ref().is_some_and(|checks| checks.resolver == resolver);
            if !same_resolver || settings.health != health || settings.config.targets != config.targets {
                settings.checks = Some(Checks::start(&self.pool, &config.targets, health, resolver));
            }
            let may_forbid = settings.config.allow_from != config.allow_from;
            (settings.config, settings.health) = (config, health);
            may_forbid
        });
    }

    /// Resets every connection, and refuses new ones.
    pub fn close(&self) {
        self.settings.send_modify(|settings| settings.checks = None);
    }

    /// Serves one caller to the end.
    pub async fn serve(&self, caller: Stream, peer: SocketAddr) {
        let mut settings = self.settings.subscribe();
        let (name, timeout, resolved) = {
            let settings = settings.borrow();
            let resolved = settings.checks.as_ref().filter(|_| settings.allows(peer)).map(Checks::resolved);
            (settings.config.name.clone(), settings.health.timeout, resolved)
        };
        let refuse = |reason, detail: &str| {
            self.refusals.record(&name, reason, Some(peer.ip().to_canonical()), detail);
        };
        let Some(resolved) = resolved else {
            match settings.borrow().checks {
                Some(_) => refuse(Reason::AllowFrom, "the caller is not in the service's allow_from"),
                None => refuse(Reason::Draining, "the service has ended"),
            }
            return reset(caller);
        };
        let forward = async {
            let _ = tokio::time::timeout(timeout, resolved).await;
            // Boxed, so that the attempts take no room in a connection's task afterwards.
            let (target, lease) = match Box::pin(dial::race(&self.pool, timeout)).await {
                Ok(won) => won,
                Err(why) => {
                    self.failed.fetch_add(1, Relaxed);
                    refuse(Reason::NoTarget, &why);
                    return reset(caller);
                }
            };
            self.joined.fetch_add(1, Relaxed);
            let address = HostPort::from(lease.address);
            let audit = WorkloadConnection::begin(Carrier::Service(&name), peer.ip(), &address);
            let error =
                copy::both_ways(caller, Stream::Tcp(target), &[&self.traffic, &audit.traffic]).await.err();
            let error = error.map(tracing::field::display);
            tracing::debug!(service = %name, %peer, to = %lease.address, error, "a connection ended");
        };
        tokio::select! {
            () = forward => {}
            () = async { drop(settings.wait_for(|settings| !settings.allows(peer)).await) } => {
                tracing::info!(service = %name, %peer, "closed a connection that is no longer allowed");
            }
        }
    }

    pub fn status(&self) -> ServiceStatus {
        let config = self.settings.borrow().config.clone();
        let pool = self.pool.lock();
        let targets = pool.status();
        ServiceStatus {
            name: config.name.to_string(),
            advertise: config.advertise.clone(),
            healthy: pool.has_working_target(),
            connections: pool.connections(),
            connections_total: self.joined.load(Relaxed),
            failures_total: self.failed.load(Relaxed),
            bytes_from_callers: self.traffic.from_caller.load(Relaxed),
            bytes_to_callers: self.traffic.to_caller.load(Relaxed),
            targets,
        }
    }
}

/// A clean close would look like an empty answer from the workload.
fn reset(caller: Stream) {
    if let Stream::Tcp(socket) = caller {
        let _ = socket.set_zero_linger();
    }
}
