//! The `/v1/status` document, from which the page, the tables and the metrics are all made.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::table::counted;
use super::{CertificateStatus, certificates};
use crate::clock::unix_seconds;
use crate::config::{self, Auth, Config};
use crate::controller::TrafficStatus;
use crate::controller::upstream::UpstreamStatus;
use crate::inspect::workload::Finding;
use crate::juju::ControllerUuid;
use crate::keys::Keys;
use crate::link::{HubStatus, LinkStatus};
use crate::net::HostPort;
use crate::service::ServiceStatus;
use crate::telemetry::{RecentRefusal, RefusalCount, Refusals, dropped_log_lines};

/// Raised only when a field goes or changes its meaning. Readers skip fields that they do not know.
pub const FORMAT_VERSION: u32 = 1;

/// Times are in seconds since 1970.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub format_version: u32,
    /// The release of cmr-gateway.
    pub version: String,
    pub gateway_id: String,
    /// When this was taken, by the clock that the other times are from.
    pub time: u64,
    pub started: u64,
    pub draining: bool,
    pub listeners: Vec<ListenerStatus>,
    pub reload: ReloadStatus,
    pub warnings: Vec<String>,
    pub certificates: Vec<CertificateStatus>,
    pub controllers: Vec<ControllerStatus>,
    pub services: Vec<ServiceStatus>,
    /// By the name of a controller or service.
    pub entrances: BTreeMap<String, EntranceStatus>,
    pub links: Vec<LinkStatus>,
    pub hub: Option<HubStatus>,
    pub findings: Vec<Finding>,
    /// Newest first.
    pub recent_refusals: Vec<RecentRefusal>,
    pub refusal_counts: Vec<RefusalCount>,
    pub log_lines_dropped_total: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListenerStatus {
    /// `admin`, `controller`, `service`, `hub` or `site`.
    pub role: String,
    /// Of that controller, service or site. A socket that controllers share is named by its address.
    pub name: String,
    pub configured: SocketAddr,
    /// What is bound, which differs from `configured` if that has port 0.
    pub address: SocketAddr,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReloadStatus {
    pub last_attempt: Option<u64>,
    /// Why the last attempt failed. The configuration from before it is still in force.
    pub error: Option<String>,
    pub attempts_total: u64,
    pub failures_total: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ControllerStatus {
    pub name: String,
    pub uuid: ControllerUuid,
    pub auth: Auth,
    pub advertise: Vec<HostPort>,
    pub upstream: UpstreamStatus,
    pub traffic: TrafficStatus,
}

/// Where the configuration lets callers reach a controller or service.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct EntranceStatus {
    pub listen: Option<SocketAddr>,
    pub links: Vec<String>,
}

impl Status {
    /// What follows from the files and the refusals. The caller adds what is running.
    pub fn new(config: &Config, keys: &Keys, started: SystemTime, refusals: &Refusals) -> Self {
        let controllers = config.controllers.iter().map(|(name, controller)| (name, &controller.entrances));
        let services = config.services.iter().map(|(name, service)| (name, &service.entrances));
        Self {
            format_version: FORMAT_VERSION,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            gateway_id: keys.gateway_id().to_owned(),
            time: unix_seconds(SystemTime::now()),
            started: unix_seconds(started),
            warnings: config.warnings.clone(),
            certificates: certificates(config, Some(keys)),
            entrances: controllers
                .chain(services)
                .map(|(name, way)| (name.to_string(), way.into()))
                .collect(),
            recent_refusals: refusals.recent(),
            refusal_counts: refusals.counts(),
            log_lines_dropped_total: dropped_log_lines(),
            ..Self::default()
        }
    }

    /// What keeps this gateway from doing all that it was told to. Healthy means none.
    pub fn problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        if self.draining {
            problems.push("the gateway is draining".to_owned());
        }
        if let Some(error) = &self.reload.error {
            problems.push(format!("the last reload failed, so the old configuration is serving: {error}"));
        }
        for controller in self.controllers.iter().filter(|controller| !controller.upstream.healthy) {
            problems.push(format!("controller {} has no healthy address", controller.name));
        }
        for moved in self.controllers.iter().flat_map(|controller| &controller.traffic.migrations) {
            let (model, to, lacks) = (moved.model, &moved.to, moved.lacks.join(", "));
            problems.push(format!("model {model} has moved to controller {to}, which lacks its {lacks}"));
        }
        for service in self.services.iter().filter(|service| !service.healthy) {
            problems.push(format!("service {} has no healthy target", service.name));
        }
        for link in self.links.iter().filter(|link| !link.is_up()) {
            problems.push(format!("link {} is down", link.name));
        }
        for site in self.hub.iter().flat_map(|hub| &hub.sites).filter(|site| site.links.is_empty()) {
            problems.push(format!("site {} is not linked", site.name));
        }
        let expired = self.certificates.iter().filter(|certificate| certificate.has_expired(self.time));
        problems.extend(expired.filter_map(|certificate| certificate.warning(self.time)));
        problems
    }

    /// What needs attention but stops nothing yet.
    pub fn cautions(&self) -> Vec<String> {
        let mut cautions = self.warnings.clone();
        if self.log_lines_dropped_total > 0 {
            let lines = counted(self.log_lines_dropped_total, "line");
            cautions.push(format!("the log has lost {lines}; check what reads the gateway's standard error"));
        }
        for ControllerStatus { name, upstream, traffic, .. } in &self.controllers {
            if !traffic.unadmitted.is_empty() {
                let macaroons = counted(traffic.unadmitted.len() as u64, "macaroon");
                cautions.push(format!("controller {name} has {macaroons} still to be admitted"));
            }
            cautions
                .extend(upstream.cache_warning.iter().map(|warning| format!("controller {name}: {warning}")));
        }
        let valid = self.certificates.iter().filter(|certificate| !certificate.has_expired(self.time));
        cautions.extend(valid.filter_map(|certificate| certificate.warning(self.time)));
        cautions
    }
}

impl ControllerStatus {
    pub fn new(controller: &config::Controller, upstream: UpstreamStatus, traffic: TrafficStatus) -> Self {
        Self {
            name: controller.name.to_string(),
            uuid: controller.uuid,
            auth: controller.auth,
            advertise: controller.advertise.clone(),
            upstream,
            traffic,
        }
    }
}

impl ReloadStatus {
    pub fn record(&mut self, now: SystemTime, error: Option<String>) {
        self.last_attempt = Some(unix_seconds(now));
        self.attempts_total += 1;
        self.failures_total += u64::from(error.is_some());
        self.error = error;
    }
}

impl From<&config::Entrances> for EntranceStatus {
    fn from(entrances: &config::Entrances) -> Self {
        Self { listen: entrances.listen, links: entrances.links.iter().map(ToString::to_string).collect() }
    }
}
