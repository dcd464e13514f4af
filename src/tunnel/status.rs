//! What exports and imports report.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::link::{AcceptedLinkStatus, DialledLinkStatus, Totals};
use crate::net::{Destinations, HostPort};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExportStatus {
    pub name: String,
    #[serde(flatten)]
    pub destinations: Destinations,
    #[serde(default)]
    pub advertise: Vec<HostPort>,
    pub importers: Vec<AcceptedLinkStatus>,
    /// Why a link last ended or was refused.
    pub last_error: Option<String>,
    /// Connections whose target did not resolve or answer.
    pub failures_total: u64,
    /// Present if it watches a cluster.
    #[serde(default)]
    pub cluster: Option<CatalogStatus>,
    /// Whether another replica has an importer. Only `status` knows.
    #[serde(skip)]
    pub is_linked_elsewhere: Option<bool>,
    #[serde(flatten)]
    pub totals: Totals,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImportStatus {
    pub name: String,
    /// The exporter's name for it.
    pub export: String,
    #[serde(flatten)]
    pub destinations: Destinations,
    pub exporters: Vec<DialledLinkStatus>,
    #[serde(flatten)]
    pub totals: Totals,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImporterStatus {
    pub listen: SocketAddr,
    pub dns_listen: Option<SocketAddr>,
    pub pool: Ipv4Net,
    /// How many names have an address, and how many could.
    pub names: u64,
    pub capacity: u64,
    /// Why the latest new name got no address.
    pub table_error: Option<String>,
    /// What was lost of the table when it was read.
    pub table_warning: Option<String>,
    #[serde(default)]
    pub setup: SetupStatus,
    pub dns_answers: DnsAnswers,
}

/// What the importer's latest test of its own machine found.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SetupStatus {
    pub rule_error: Option<String>,
    pub dns_error: Option<String>,
    /// Imported hosts that would cut this machine off, and so are not applied.
    pub mistakes: Vec<String>,
}

impl SetupStatus {
    pub const REMEDY: &str =
        "run `sudo cmr-gateway routes --apply`, or with the package see `journalctl -u cmr-gateway-routes`";

    pub fn problems(&self) -> Vec<String> {
        let failures =
            [("redirect rule", &self.rule_error), ("DNS", &self.dns_error)].map(|(part, error)| {
                error
                    .as_ref()
                    .map(|error| format!("the importer's {part} does not work: {error}; {}", Self::REMEDY))
            });
        failures.into_iter().flatten().chain(self.mistakes.iter().cloned()).collect()
    }
}

/// Counts by response code.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct DnsAnswers {
    pub noerror: u64,
    pub nxdomain: u64,
    pub servfail: u64,
    pub refused: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CatalogStatus {
    /// How many it announces.
    pub names: usize,
    /// The first exported Services that have no ready pod, as `NAMESPACE/NAME`.
    pub unready: Vec<String>,
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceImporterStatus {
    pub names: Vec<ImportedName>,
    /// Whether this is the replica that changes the cluster's objects.
    pub is_writer: bool,
    /// Whether the Services select this pod, and it listens on all their ports.
    pub is_listening: bool,
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImportedName {
    pub host: String,
    pub import: String,
    /// The full name of the Service that selects the importer's pods for it.
    pub service: String,
    /// Absent while that Service does not exist.
    pub cluster_ip: Option<IpAddr>,
    /// The pod port for each of the host's.
    pub ports: BTreeMap<u16, u16>,
}
