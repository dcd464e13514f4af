//! A finding as the operator reads it: what was seen, and what to do about it.

use serde::{Deserialize, Serialize};

use crate::juju::OfferUuid;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub controller: String,
    pub offer: OfferUuid,
    /// The names of the settings concerned.
    pub keys: Vec<String>,
    pub addresses: Vec<String>,
    /// One sentence, which names the keys and addresses.
    pub summary: String,
    pub remedy: String,
    /// TOML to add to the configuration.
    pub snippet: Option<String>,
    /// In seconds since 1970.
    pub last_seen: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    ClusterInternalAddress,
    PrivateAddress,
    PlaceholderPort,
    MissingEgressSubnets,
    UnreachableSecretBackend,
    /// No fault: what a rule with `dry_run` would have changed.
    DryRun,
}

impl FindingKind {
    /// As in JSON, for a metric label.
    pub fn name(self) -> &'static str {
        match self {
            Self::ClusterInternalAddress => "cluster_internal_address",
            Self::PrivateAddress => "private_address",
            Self::PlaceholderPort => "placeholder_port",
            Self::MissingEgressSubnets => "missing_egress_subnets",
            Self::UnreachableSecretBackend => "unreachable_secret_backend",
            Self::DryRun => "dry_run",
        }
    }
}
