//! One thing seen in one setting, and how it leaves `inspect`, which keeps none. Findings are made of these.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::examine::Interface;
use super::hosts::Mention;
use super::reachability::encoded_ip;
use crate::config::Config;
use crate::juju::OfferUuid;
use crate::net::{Destinations, Host, HostPort};
use crate::text::excerpt;

/// For one unit or application.
const MAX_OBSERVATIONS_OF_A_KIND: usize = 8;
const MAX_KEY_CHARS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    ClusterInternalAddress,
    PrivateAddress,
    MachineName,
    PlaceholderPort,
    ConsumerAddress,
    MissingEgressSubnets,
    /// `egress_keys` names a setting that is no list of networks.
    EgressNotAdded,
    UnreachableSecretBackend,
    InBandAddresses,
    /// Observed for each rewritten address, and reported only if that [`Observation::is_merged_with`] another.
    MergedAddresses,
    PortMismatch,
    NameInIpField,
    RewrittenHttps,
    /// No fault: what a rule with `dry_run` would have changed.
    DryRun,
}

impl FindingKind {
    /// As in JSON, for a metric label.
    pub fn name(self) -> &'static str {
        match self {
            Self::ClusterInternalAddress => "cluster_internal_address",
            Self::PrivateAddress => "private_address",
            Self::MachineName => "machine_name",
            Self::PlaceholderPort => "placeholder_port",
            Self::ConsumerAddress => "consumer_address",
            Self::MissingEgressSubnets => "missing_egress_subnets",
            Self::EgressNotAdded => "egress_not_added",
            Self::UnreachableSecretBackend => "unreachable_secret_backend",
            Self::InBandAddresses => "in_band_addresses",
            Self::MergedAddresses => "merged_addresses",
            Self::PortMismatch => "port_mismatch",
            Self::NameInIpField => "name_in_ip_field",
            Self::RewrittenHttps => "rewritten_https",
            Self::DryRun => "dry_run",
        }
    }
}

/// Who names an address. Charms copy each other's, and the greatest publisher of an address is its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Publisher {
    /// In the key `data`, where the `data_interfaces` library keeps a copy of the other side's settings.
    ConsumersCopy,
    OfferersCopy,
    Consumer,
    Offerer,
}

impl Publisher {
    pub(super) fn of(is_offerer: bool, key: &str) -> Self {
        match (is_offerer, key) {
            (false, "data") => Self::ConsumersCopy,
            (true, "data") => Self::OfferersCopy,
            (false, _) => Self::Consumer,
            (true, _) => Self::Offerer,
        }
    }

    /// Whether the address is the other side's, and so no fault of this one.
    pub fn copies(self, owner: Self) -> bool {
        let is_offerer = |publisher| matches!(publisher, Self::Offerer | Self::OfferersCopy);
        self < owner && is_offerer(self) != is_offerer(owner)
    }
}

/// An observation holds no part of a value but an address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Observation {
    pub kind: FindingKind,
    pub key: String,
    pub host: Option<Host>,
    pub port: Option<u16>,
    /// What a dry run would have done.
    pub change: Option<String>,
    /// Where a rewrite has sent the client.
    pub became: Option<String>,
    /// Set where the address may be a copy of the other side's.
    pub publisher: Option<Publisher>,
    /// An export or import carried the address when it was seen. A reload may end that, so it is still stored.
    pub was_covered: bool,
}

impl Observation {
    pub fn new(kind: FindingKind, key: &str) -> Self {
        Self {
            kind,
            key: excerpt(key, MAX_KEY_CHARS),
            host: None,
            port: None,
            change: None,
            became: None,
            publisher: None,
            was_covered: false,
        }
    }

    pub(super) fn at(kind: FindingKind, key: &str, mention: &Mention<'_>) -> Self {
        Self { host: mention.host(), port: mention.port.filter(|&port| port != 0), ..Self::new(kind, key) }
    }

    pub fn add_to(self, observations: &mut Vec<Self>) {
        let is_alike = |other: &&Self| (other.kind, other.was_covered) == (self.kind, self.was_covered);
        if observations.iter().filter(is_alike).count() < MAX_OBSERVATIONS_OF_A_KIND
            && !observations.contains(&self)
        {
            observations.push(self);
        }
    }

    pub fn address(&self) -> Option<String> {
        Some(address(self.host.as_ref()?, self.port))
    }

    /// Whether this observation alone showed a fault when it was made.
    pub fn is_fault(&self) -> bool {
        !self.was_covered && self.kind != FindingKind::MergedAddresses
    }

    /// Whether rewrites sent two different ports or units to one place.
    pub fn is_merged_with(&self, other: &Self) -> bool {
        if other.kind != self.kind || other.became != self.became {
            return false;
        }
        let ports = self.port.zip(other.port);
        // In different keys, a host alone, or a name beside an IP, is often the same unit again.
        let is_ip = |seen: &Self| matches!(seen.host, Some(Host::Ip(_)));
        let are_comparable = self.key == other.key || ports.is_some() && is_ip(self) == is_ip(other);
        ports.is_some_and(|(one, another)| one != another) || self.host != other.host && are_comparable
    }
}

pub(super) fn address(host: &Host, port: Option<u16>) -> String {
    port.map_or_else(|| host.to_string(), |port| HostPort { host: host.clone(), port }.to_string())
}

/// A part of a relation that an event describes completely, so that new observations replace the old.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum DataPart {
    OfferingApplication,
    OfferingUnit(i64),
    ConsumingApplication,
    ConsumingUnit(i64),
    Firewall,
    SecretBackend,
    /// By a hash of its keys' names, because a reply does not name its secret.
    Secret(u64),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RelationId {
    pub offer: OfferUuid,
    /// A hash, because the consumer chooses the token and so its length.
    pub token_hash: u64,
}

impl RelationId {
    pub fn new(offer: OfferUuid, token: &str) -> Self {
        Self { offer, token_hash: BuildHasherDefault::<DefaultHasher>::new().hash_one(token) }
    }
}

pub trait FindingObserver {
    /// Only a registration names the interface, and the relation's later calls may use other connections.
    fn register(&mut self, relation: RelationId, interface: Interface);

    fn interface(&self, relation: RelationId) -> Interface;

    /// Notes that `publisher` names `host` in a relation of `offer`. Returns whose address it is.
    fn publish(&mut self, offer: OfferUuid, host: &Host, publisher: Publisher) -> Publisher;

    /// Without findings to clear, an event that holds nothing to observe stays unparsed.
    fn has_findings(&self, relation: RelationId) -> bool;

    /// These observations, which may be none, are now all that is true of `part`. `digest` is of all that they were
    /// made from.
    fn replace(
        &mut self,
        relation: RelationId,
        part: DataPart,
        observations: Vec<Observation>,
        digest: Option<u64>,
        now: SystemTime,
    );

    /// Whether `part` was last replaced with this digest. If so, what was observed then counts as seen now.
    fn confirm(&mut self, relation: RelationId, part: DataPart, digest: u64, now: SystemTime) -> bool;

    /// One part has gone, or with `None` the whole relation.
    fn clear(&mut self, relation: RelationId, part: Option<DataPart>);
}

/// Which addresses work across the clouds as they are, because an export or an import carries them.
#[derive(Default)]
pub struct Coverage {
    exported: Vec<Destinations>,
    imported: Vec<Destinations>,
    /// A random number for each load of the configuration, so that no observation is reused under other rules.
    pub(super) load: u64,
}

impl Coverage {
    pub fn of(config: &Config) -> Self {
        Self {
            exported: config.exports.values().map(|export| export.destinations.clone()).collect(),
            imported: config.imports.values().map(|import| import.destinations.clone()).collect(),
            load: fastrand::u64(..),
        }
    }

    /// What a rewrite has broken stays broken, because the client no longer dials the exported address.
    pub fn covers(&self, seen: &Observation) -> bool {
        use FindingKind::*;
        match seen.kind {
            ConsumerAddress => lists(&self.imported, seen),
            ClusterInternalAddress | PrivateAddress | MachineName => self.exports(seen),
            InBandAddresses | UnreachableSecretBackend => self.exports(seen),
            PlaceholderPort | MissingEgressSubnets | EgressNotAdded | DryRun => false,
            MergedAddresses | PortMismatch | NameInIpField | RewrittenHttps => false,
        }
    }

    pub(super) fn exports(&self, seen: &Observation) -> bool {
        lists(&self.exported, seen)
    }
}

/// Where the data gives no port, the host is enough.
fn lists(all: &[Destinations], seen: &Observation) -> bool {
    let Some(host) = &seen.host else { return false };
    let ip = host.name().and_then(encoded_ip).map(Host::Ip);
    let has_host = |listed: &Destinations| ip.iter().chain([host]).any(|host| listed.has_host(host));
    all.iter().any(|listed| has_host(listed) && seen.port.is_none_or(|port| listed.has_port(port)))
}
