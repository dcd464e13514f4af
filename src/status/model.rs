//! The `/v1/status` document, from which the problems, the tables, the page and the metrics are all made.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::certificates::{CertificateStatus, certificates};
use super::replicas::ReplicaFingerprint;
use crate::access::AccessStatus;
use crate::clock::unix_seconds;
use crate::config::{self, Auth, Config};
use crate::controller::TrafficStatus;
use crate::controller::upstream::UpstreamStatus;
use crate::credentials::Listed;
use crate::inspect::workload::Finding;
use crate::juju::ControllerUuid;
use crate::keys::Keys;
use crate::link::{HubStatus, LinkStatus, SiteStatus};
use crate::net::HostPort;
use crate::service::ServiceStatus;
use crate::telemetry::{RecentRefusal, RefusalCount};
use crate::tunnel::{ExportStatus, ImportStatus, ImporterStatus, ServiceImporterStatus};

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
    /// The name of the machine or pod, which tells replicas apart.
    pub host: String,
    pub access: AccessStatus,
    pub trust: Option<ReplicaFingerprint>,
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
    pub exports: Vec<ExportStatus>,
    pub imports: Vec<ImportStatus>,
    pub importer: Option<ImporterStatus>,
    pub kubernetes_importer: Option<ServiceImporterStatus>,
    /// By the name of a controller, service or export.
    pub entrances: BTreeMap<String, Entrances>,
    pub links: Vec<LinkStatus>,
    pub hub: Option<HubStatus>,
    pub findings: Vec<FindingStatus>,
    /// Newest first.
    pub recent_refusals: Vec<RecentRefusal>,
    pub refusal_counts: Vec<RefusalCount>,
    pub log_lines_dropped_total: u64,
    /// Those of `log_lines_dropped_total` that were of the audit trail.
    pub audit_lines_dropped_total: u64,
    /// Only for the page. There may be thousands, so they have a route of their own.
    #[serde(skip)]
    pub credentials: Vec<Listed>,
    /// How it differs from a replica that `status` asked too.
    #[serde(skip)]
    pub differences: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FindingStatus {
    #[serde(flatten)]
    pub finding: Finding,
    #[serde(default)]
    pub offer_url: Option<String>,
}

impl std::ops::Deref for FindingStatus {
    type Target = Finding;

    fn deref(&self) -> &Finding {
        &self.finding
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListenerStatus {
    /// `admin`, `controller`, `service`, `export`, `importer`, `dns`, `hub` or `site`.
    pub role: String,
    /// Of that controller, service, export or site. A socket that several share is named by its address.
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

/// Where the configuration lets callers reach a controller, service or export.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Entrances {
    pub listen: Option<SocketAddr>,
    pub links: Vec<String>,
}

impl Status {
    /// What follows from the configuration and the keys. The caller adds what is running.
    pub fn new(config: &Config, keys: Option<&Keys>) -> Self {
        let entrances = config.entrances().map(|(name, config::Entrances { listen, links, .. })| {
            (
                name.to_string(),
                Entrances { listen: *listen, links: links.iter().map(ToString::to_string).collect() },
            )
        });
        Self {
            format_version: FORMAT_VERSION,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            gateway_id: keys.map(Keys::gateway_id).unwrap_or_default().to_owned(),
            host: crate::access::host_name(),
            time: unix_seconds(SystemTime::now()),
            warnings: config.warnings.clone(),
            certificates: certificates(config, keys),
            entrances: entrances.collect(),
            ..Self::default()
        }
    }

    /// None unless this gateway is a hub.
    pub fn sites(&self) -> impl Iterator<Item = &SiteStatus> {
        self.hub.iter().flat_map(|hub| &hub.sites)
    }

    /// The items of one list of every controller, each with its controller.
    pub fn per_controller<'a, T: 'a>(
        &'a self,
        list: impl Fn(&'a ControllerStatus) -> &'a Vec<T>,
    ) -> Vec<(&'a ControllerStatus, &'a T)> {
        self.controllers.iter().flat_map(|c| list(c).iter().map(move |item| (c, item))).collect()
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

    /// The earliest expiry among the certificates that its addresses serve.
    pub fn certificate_expiry(&self) -> Option<u64> {
        self.upstream.candidates.iter().filter_map(|address| address.certificate_expires).min()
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
