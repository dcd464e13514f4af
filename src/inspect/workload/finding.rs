//! A finding as the operator reads it: what was seen, and what to do about it.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::SystemTime;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::hosts::Mention;
use crate::clock::unix_seconds;
use crate::juju::OfferUuid;
use crate::juju::kubernetes::{PLACEHOLDER_PORT, headless_sibling};
use crate::net::{Host, HostPort};
use crate::text::excerpt;

/// For one unit or application.
const MAX_OBSERVATIONS_OF_A_KIND: usize = 8;
const MAX_LISTED: usize = 8;
const MAX_KEY_CHARS: usize = 64;
/// Stands in a snippet for a port that the relation data does not give.
const EXAMPLE_PORT: u16 = 8080;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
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

/// One thing seen in one setting. It holds no part of the value but an address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Observation {
    pub kind: FindingKind,
    pub key: String,
    pub host: Option<Host>,
    pub port: Option<u16>,
    /// What a dry run would have done.
    pub change: Option<String>,
}

impl Observation {
    pub fn new(kind: FindingKind, key: &str) -> Self {
        Self { kind, key: excerpt(key, MAX_KEY_CHARS), host: None, port: None, change: None }
    }

    pub(super) fn at(kind: FindingKind, key: &str, mention: &Mention<'_>) -> Self {
        Self { host: mention.host(), port: mention.port, ..Self::new(kind, key) }
    }

    pub fn add_to(self, observations: &mut Vec<Self>) {
        let alike = observations.iter().filter(|observation| observation.kind == self.kind).count();
        if alike < MAX_OBSERVATIONS_OF_A_KIND && !observations.contains(&self) {
            observations.push(self);
        }
    }

    pub fn address(&self) -> Option<String> {
        let host = self.host.clone()?;
        Some(match self.port {
            Some(port) => HostPort { host, port }.to_string(),
            None => host.to_string(),
        })
    }
}

/// A part of a relation that an event describes completely, so that new observations replace the old.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum DataPart {
    Application,
    OfferingUnit(i64),
    ConsumingUnit(i64),
    Firewall,
    SecretBackend,
}

/// All the observations of one kind on one offer.
pub struct Evidence<'a> {
    observations: BTreeSet<&'a Observation>,
    /// The consuming units concerned.
    units: BTreeSet<i64>,
    /// One of the consuming controllers.
    source: IpAddr,
    last_seen: SystemTime,
}

impl<'a> Evidence<'a> {
    pub fn new(source: IpAddr) -> Self {
        Self {
            observations: BTreeSet::new(),
            units: BTreeSet::new(),
            source,
            last_seen: SystemTime::UNIX_EPOCH,
        }
    }

    pub fn add(&mut self, part: DataPart, observation: &'a Observation, last_seen: SystemTime) {
        self.observations.insert(observation);
        self.last_seen = self.last_seen.max(last_seen);
        if let DataPart::ConsumingUnit(id) = part {
            self.units.insert(id);
        }
    }
}

impl Finding {
    pub fn new(kind: FindingKind, controller: &str, offer: OfferUuid, seen: &Evidence<'_>) -> Self {
        let keys = first_few(seen.observations.iter().map(|observation| observation.key.clone()));
        let addresses = first_few(seen.observations.iter().filter_map(|observation| observation.address()));
        let snippet = match kind {
            FindingKind::MissingEgressSubnets => {
                Some(format!("[[rewrites]]\noffer = \"{offer}\"\negress = [\"source\"]\n"))
            }
            FindingKind::UnreachableSecretBackend | FindingKind::DryRun => None,
            _ => service_snippet(offer, seen),
        };
        Self {
            kind,
            controller: controller.to_owned(),
            offer,
            summary: summary(kind, &keys.join(", "), &addresses.join(", "), seen),
            remedy: remedy(kind).to_owned(),
            keys,
            addresses,
            snippet,
            last_seen: unix_seconds(seen.last_seen),
        }
    }
}

fn first_few<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.collect::<BTreeSet<_>>().into_iter().take(MAX_LISTED).collect()
}

fn summary(kind: FindingKind, keys: &str, addresses: &str, seen: &Evidence<'_>) -> String {
    match kind {
        FindingKind::ClusterInternalAddress => {
            format!("relation data ({keys}) names {addresses}, known only inside the offering cluster")
        }
        FindingKind::PrivateAddress => {
            format!("relation data ({keys}) names {addresses}, private to the offering cloud")
        }
        FindingKind::PlaceholderPort => {
            let at = if addresses.is_empty() { String::new() } else { format!(", in {addresses}") };
            format!("relation data ({keys}) names Juju's placeholder port {PLACEHOLDER_PORT}{at}")
        }
        FindingKind::MissingEgressSubnets => {
            let units: Vec<_> = seen.units.iter().take(MAX_LISTED).map(|id| format!("unit {id}")).collect();
            format!("a consumer publishes no egress-subnets for {}", units.join(", "))
        }
        FindingKind::UnreachableSecretBackend => {
            format!("secrets are kept at {addresses}, which consuming units probably cannot reach")
        }
        FindingKind::DryRun => {
            let change = |observation: &&Observation| {
                Some(format!("in {}, {}", observation.key, observation.change.as_ref()?))
            };
            format!("dry run: {}", first_few(seen.observations.iter().filter_map(change)).join("; "))
        }
    }
}

fn remedy(kind: FindingKind) -> &'static str {
    match kind {
        FindingKind::ClusterInternalAddress => {
            "Forward the workload's port with a service and name that service in the data, once for each \
             address that clients use."
        }
        FindingKind::PrivateAddress => {
            "Unless the consumer's cloud has a route there, forward the workload's port with a service and \
             name that service in the data, once for each address that clients use."
        }
        FindingKind::PlaceholderPort => {
            "Nothing answers on that port. Have the charm open and publish its real port, or forward that \
             port from the application's pods with a service."
        }
        FindingKind::MissingEgressSubnets => {
            "The offered application may never admit such a unit. If this lasts, set egress-subnets on the \
             consuming model, or add here the network that its traffic arrives from: behind a service, this \
             gateway's own address."
        }
        FindingKind::UnreachableSecretBackend => {
            "Units read secrets from the backend itself, and the gateway does not change its address. Give \
             it an endpoint that both clouds reach, or set the offering model's secret backend to `internal`."
        }
        FindingKind::DryRun => "Remove dry_run from the rule to make these changes.",
    }
}

/// A service for one of the hosts. Joining several in one could send a primary's writes to a replica.
fn service_snippet(offer: OfferUuid, seen: &Evidence<'_>) -> Option<String> {
    let (observation, host) = seen
        .observations
        .iter()
        .filter_map(|observation| Some((observation, observation.host.as_ref()?)))
        .min_by_key(|(observation, _)| observation.port.is_none())?;
    let keys = seen
        .observations
        .iter()
        .filter(|other| other.host == observation.host)
        .map(|other| other.key.as_str());
    let keys = toml_edit::Array::from_iter(first_few(keys));
    let (port, advice) = match observation.port {
        Some(PLACEHOLDER_PORT) => (EXAMPLE_PORT, "  # the application's pods, and their real port"),
        None | Some(0) => (EXAMPLE_PORT, "  # with the workload's real port, here and below"),
        Some(port) => (port, ""),
    };
    let target = match observation.port {
        Some(PLACEHOLDER_PORT) => headless_sibling(host)
            .unwrap_or_else(|| Host::Name("APP-endpoints.MODEL.svc.cluster.local".to_owned())),
        _ => host.clone(),
    };
    let target = HostPort { host: target, port };
    let kind = observation.kind.name().split('_').next()?;
    let name = format!("{:.8}-{kind}", offer.to_string());
    let source = IpNet::from(seen.source.to_canonical());
    Some(format!(
        r#"[services.{name}]
targets = ["{target}"]{advice}
listen = "0.0.0.0:{port}"
advertise = "gateway.example.com:{port}"  # where consuming units reach this gateway
allow_from = ["{source}"]  # where they connect from

[[rewrites]]
offer = "{offer}"
service = "{name}"
keys = {keys}
from = ["{host}"]
"#
    ))
}
