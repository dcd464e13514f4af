//! What is reported about links.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::net::HostPort;

/// The `[hub]` table, as seen on the hub.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HubStatus {
    pub sites: Vec<SiteStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SiteStatus {
    pub name: String,
    /// Empty while the site is unreachable.
    pub links: Vec<AcceptedLinkStatus>,
    pub ports: Vec<PortStatus>,
    /// Why a link of this site last ended or was refused.
    pub last_error: Option<String>,
    #[serde(flatten)]
    pub totals: Totals,
}

/// What a hub's site and an export report alike.
pub struct AcceptorStatus {
    pub links: Vec<AcceptedLinkStatus>,
    pub last_error: Option<String>,
    pub totals: Totals,
}

/// A site's link at a hub, or an importer's at an exporter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AcceptedLinkStatus {
    pub source: SocketAddr,
    /// What `revoke --id` takes.
    pub token_id: String,
    #[serde(flatten)]
    pub session: SessionStatus,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortStatus {
    /// The site's controller or service.
    pub target: String,
    pub listen: SocketAddr,
    /// The site is linked, and each of its replicas says that it serves nothing of this name.
    #[serde(default)]
    pub unserved: bool,
    pub connections: u64,
    pub connections_total: u64,
}

/// One `[links.*]` table, as seen on the site.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinkStatus {
    pub name: String,
    /// The hub's name for this gateway.
    pub site: String,
    pub hubs: Vec<DialledLinkStatus>,
    #[serde(flatten)]
    pub totals: Totals,
}

/// One address of a hub or an exporter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DialledLinkStatus {
    /// As the invitation gives it.
    #[serde(rename = "hub")]
    pub listed: HostPort,
    /// What is dialled: one IP of `listed`, or `listed` itself through a proxy or while it does not resolve.
    pub address: HostPort,
    /// Present while the link is up.
    pub session: Option<SessionStatus>,
    /// Why the link is down. Absent during the first attempt.
    pub error: Option<String>,
}

/// One established link, from either end.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SessionStatus {
    /// In seconds since 1970.
    pub since: u64,
    pub protocol_version: u32,
    /// The other end's release.
    pub peer_version: String,
    pub peer_draining: bool,
    /// False when the other end is overdue, but not yet given up.
    pub responsive: bool,
    pub round_trip_ms: Option<f64>,
    pub streams: u64,
}

/// Counters that outlive single links.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    /// How many times a link came up.
    pub links_total: u64,
    pub streams_total: u64,
    /// Callers' bytes, without the link's own.
    pub sent_bytes_total: u64,
    pub received_bytes_total: u64,
}
