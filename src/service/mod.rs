//! Forwards a workload's TCP port to its healthy targets.

mod checks;
mod diagnose;
mod dial;
mod pool;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use diagnose::diagnose;

use self::checks::Checks;
use self::pool::Pool;
use crate::config;
use crate::dial::Resolver;
use crate::net::{Carrier, Entrance, HostPort, Origin, Stream, WorkloadConnection, copy};
use crate::telemetry::{Reason, Refusal};

pub struct Service {
    entrance: Entrance<Settings>,
    pool: Arc<Mutex<Pool>>,
    joined: AtomicU64,
    failed: AtomicU64,
    traffic: copy::Traffic,
}

struct Settings {
    config: Arc<config::Service>,
    health: config::Health,
    checks: Arc<Checks>,
}

impl Settings {
    fn check(&self, origin: &Origin) -> Result<(), Refusal> {
        origin.check(Some(&self.config.allow_from), &self.config.entrances.links).map_err(|refusal| {
            match refusal.reason {
                Reason::SourceNotAllowed => {
                    Refusal::new(Reason::AllowFrom, "the caller is not in the service's allow_from")
                }
                _ => refusal,
            }
        })
    }
}

impl Service {
    /// Starts a service, or gives `running` these settings. Open connections stay, even to a target that is gone,
    /// unless `allow_from` or `links` now forbids them. The targets are checked until the service is dropped.
    pub fn reconfigure(
        running: Option<Arc<Self>>,
        config: Arc<config::Service>,
        health: config::Health,
        resolver: &Resolver,
    ) -> Arc<Self> {
        let pool = running.as_ref().map_or_else(
            || Arc::new(Mutex::new(Pool::new(config.name.clone()))),
            |service| service.pool.clone(),
        );
        let old = running.as_ref().map(|service| service.entrance.settings());
        let checks = match old.filter(|old| {
            old.checks.resolver == *resolver && old.health == health && old.config.targets == config.targets
        }) {
            Some(old) => old.checks.clone(),
            None => Arc::new(Checks::start(&pool, &config.targets, health, resolver.clone())),
        };
        let settings = Settings { config, health, checks };
        let Some(service) = running else {
            let (joined, failed, traffic) = Default::default();
            return Arc::new(Self { entrance: Entrance::new(settings), pool, joined, failed, traffic });
        };
        service.entrance.reconfigure(settings);
        service
    }

    /// Resets every connection, and refuses new ones.
    pub fn close(&self) {
        self.entrance.close();
    }

    pub fn check_origin(&self, origin: &Origin) -> Result<(), Refusal> {
        self.entrance.settings().check(origin)
    }

    /// Serves one caller to the end.
    pub async fn serve(&self, caller: Stream, origin: &Origin) -> Result<(), Refusal> {
        let forward = pin!(async {
            let (name, timeout, resolved) = {
                let Settings { config, health, checks } = &*self.entrance.settings();
                (config.name.clone(), health.timeout, checks.resolved())
            };
            let _ = tokio::time::timeout(timeout, resolved).await;
            // Boxed, so that the attempts take no room in a connection's task afterwards.
            let (target, lease) = Box::pin(dial::race(&self.pool, timeout)).await.map_err(|why| {
                self.failed.fetch_add(1, Relaxed);
                Refusal::new(Reason::NoTarget, why)
            })?;
            self.joined.fetch_add(1, Relaxed);
            let address = HostPort::from(lease.address);
            let audit = WorkloadConnection::begin(Carrier::Service(&name), origin.peer.ip(), &address);
            copy::carry(caller, Stream::Tcp(target), &[&self.traffic, &audit.traffic]).await;
            Ok(())
        });
        self.entrance.guard(|settings| settings.check(origin), forward).await
    }

    pub fn status(&self) -> ServiceStatus {
        let config = self.entrance.settings().config.clone();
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceStatus {
    pub name: String,
    pub advertise: HostPort,
    /// At least one target is healthy.
    pub healthy: bool,
    /// Open now.
    pub connections: u64,
    /// Callers that were joined to a target.
    pub connections_total: u64,
    /// Callers that were allowed, but for whom no target answered.
    pub failures_total: u64,
    pub bytes_from_callers: u64,
    pub bytes_to_callers: u64,
    pub targets: Vec<TargetStatus>,
}

/// One IP of a configured target, or a name that has none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TargetStatus {
    pub configured: HostPort,
    pub address: Option<SocketAddr>,
    pub state: TargetState,
    /// Why it is not healthy.
    pub detail: Option<String>,
    pub connections: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TargetState {
    Healthy,
    Unhealthy,
    /// Its first check has not ended.
    Unchecked,
    Unresolved,
    /// Link-local, unspecified or multicast, so never dialled.
    Refused,
}
