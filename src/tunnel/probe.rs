//! What an importer asks about a host without connecting a caller to it, and the exporter's answer.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::net::{BadAddress, Host, HostPort};
use crate::text::excerpt;

/// More than any [`Reply`] takes.
pub const MAX_REPLY: u64 = 4 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Probe {
    /// Whether the name exists.
    Resolve(Host),
    /// Whether the port answers too.
    Connect(HostPort),
}

impl Probe {
    pub fn parse(target: &str) -> Result<Self, BadAddress> {
        Host::parse(target).map(Self::Resolve).or_else(|_| HostPort::parse(target, None).map(Self::Connect))
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Resolve(host) => host.fmt(f),
            Self::Connect(target) => target.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reply {
    pub outcome: Outcome,
    #[serde(default)]
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Found,
    NotExported,
    /// Or it has only IPs that are never dialled.
    NoSuchName,
    Unreachable,
    /// The exporter's DNS gave no answer. So is an outcome that this release does not know.
    #[serde(other)]
    Unknown,
}

impl Reply {
    pub fn new(outcome: Outcome, detail: impl fmt::Display) -> Self {
        Self { outcome, detail: excerpt(&detail.to_string(), 400) }
    }

    pub fn render(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }

    pub fn parse(bytes: &[u8]) -> Self {
        match serde_json::from_slice(bytes) {
            Ok(Self { outcome, detail }) => Self::new(outcome, detail),
            Err(_) => Self::new(Outcome::Unknown, "the exporter's answer is unreadable"),
        }
    }
}
