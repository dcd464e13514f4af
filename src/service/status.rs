//! What `status` shows of a service.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::net::HostPort;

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
