//! A finding as the operator reads it: what was seen, and what to do about it.

use std::collections::BTreeSet;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::observation::FindingKind::{self, *};
use super::observation::{DataPart, Observation};
use super::snippets::Snippets;
use crate::clock::unix_seconds;
use crate::juju::OfferUuid;
use crate::juju::kubernetes::PLACEHOLDER_PORT;

const MAX_LISTED: usize = 8;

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

/// All the observations of one kind on one offer.
#[derive(Default)]
pub struct Evidence<'a> {
    observations: BTreeSet<&'a Observation>,
    /// The consuming units concerned.
    units: BTreeSet<i64>,
    /// The keys that are a secret's.
    secret_keys: BTreeSet<&'a str>,
    last_seen: u64,
}

impl<'a> Evidence<'a> {
    pub fn add(&mut self, part: DataPart, observation: &'a Observation, last_seen: SystemTime) {
        self.observations.insert(observation);
        self.last_seen = self.last_seen.max(unix_seconds(last_seen));
        match part {
            DataPart::ConsumingUnit(id) => _ = self.units.insert(id),
            DataPart::Secret(_) => _ = self.secret_keys.insert(&observation.key),
            _ => {}
        }
    }
}

impl Finding {
    pub fn new(
        kind: FindingKind,
        controller: &str,
        offer: OfferUuid,
        seen: &Evidence<'_>,
        snippets: &mut Snippets<'_>,
    ) -> Self {
        let observations = Vec::from_iter(seen.observations.iter().copied());
        let keys = first_few(observations.iter().map(|observation| observation.key.clone()));
        let addresses = first_few(observations.iter().filter_map(|observation| observation.address()));
        let placed = keys.iter().map(|key| match seen.secret_keys.contains(key.as_str()) {
            true => format!("{key} in a secret"),
            false => key.clone(),
        });
        Self {
            kind,
            controller: controller.to_owned(),
            offer,
            summary: summary(kind, &Vec::from_iter(placed).join(", "), &addresses.join(", "), seen),
            remedy: remedy(kind).to_owned(),
            keys,
            addresses,
            snippet: snippets.write(kind, controller, offer, &observations),
            last_seen: seen.last_seen,
        }
    }
}

fn first_few<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.collect::<BTreeSet<_>>().into_iter().take(MAX_LISTED).collect()
}

fn summary(kind: FindingKind, keys: &str, addresses: &str, seen: &Evidence<'_>) -> String {
    let rewritten = |harm: &str| {
        let places = first_few(seen.observations.iter().filter_map(|seen| seen.became.as_deref()));
        format!("a rewrite ({keys}) turns {addresses} into {}, {harm}", places.join(", "))
    };
    let named = format!("relation data ({keys}) names {addresses}");
    match kind {
        ClusterInternalAddress => format!("{named}, known only inside the offering cluster"),
        PrivateAddress => format!("{named}, private to the offering cloud"),
        MachineName => format!("{named}, known only to the offering cloud's DNS"),
        PlaceholderPort => {
            let at = if addresses.is_empty() { String::new() } else { format!(", in {addresses}") };
            format!("relation data ({keys}) names Juju's placeholder port {PLACEHOLDER_PORT}{at}")
        }
        ConsumerAddress => format!("a consumer's {named}, internal to the consumer's cloud"),
        MissingEgressSubnets => {
            let units: Vec<_> = seen.units.iter().take(MAX_LISTED).map(|id| format!("unit {id}")).collect();
            format!("a consumer publishes no egress-subnets for {}", units.join(", "))
        }
        EgressNotAdded => {
            format!(
                "a consumer's relation data ({keys}) is no list of networks, so `egress` is not added to it"
            )
        }
        UnreachableSecretBackend => {
            format!("secrets are kept at {addresses}, which consuming units probably cannot reach")
        }
        InBandAddresses => rewritten("but this workload then hands its clients its own addresses"),
        MergedAddresses => rewritten("so different ports or units lead to one place"),
        PortMismatch => rewritten("but cannot give clients the service's port"),
        NameInIpField => rewritten("a name where the charm expects an IP address"),
        RewrittenHttps => rewritten("which the workload's certificate may not name"),
        DryRun => {
            let change = |observation: &&Observation| {
                Some(format!("in {}, {}", observation.key, observation.change.as_ref()?))
            };
            format!("dry run: {}", first_few(seen.observations.iter().filter_map(change)).join("; "))
        }
    }
}

fn remedy(kind: FindingKind) -> &'static str {
    match kind {
        ClusterInternalAddress | MachineName => {
            "Export these addresses to the consumer's cloud, or give each a service and a rewrite."
        }
        PrivateAddress => {
            "Unless the consumer's cloud has a route there, export these addresses to it, or give each a \
             service and a rewrite."
        }
        PlaceholderPort => {
            "Nothing answers on that port. Have the charm open and publish its real port, or forward that \
             port from the application's pods with a service."
        }
        ConsumerAddress => {
            "If the offered application dials these addresses and has no route there, export them from a \
             gateway in the consumer's cloud and import them here. No rewrite works in this direction."
        }
        MissingEgressSubnets => {
            "The offered application may never admit such a unit. If this lasts, set egress-subnets on the \
             consuming model, or add here the network that its traffic arrives from: behind a service, this \
             gateway's own address."
        }
        EgressNotAdded => {
            "Take this key out of `egress_keys`. An application that admits only the address in it must see \
             that address as its client's, which takes a VPN or peered networks."
        }
        UnreachableSecretBackend => {
            "Units read secrets from the backend itself. List it in this controller's secret_backends, so \
             that the gateway reads them instead, or set the offering model's secret backend to `internal`."
        }
        InBandAddresses => {
            "A rewrite reaches only the first connection. Export the workload's addresses instead."
        }
        MergedAddresses => {
            "Unless any of them will do for every client, give each its own service and a rule with \
             HOST:PORT in `from`, or export them and remove the rule."
        }
        PortMismatch => {
            "The port is implied, or in another key. Advertise the service on the workload's own port, or \
             export the address and remove the rule."
        }
        NameInIpField => {
            "Advertise the service at an IP address, take this key out of the rule, or export the address \
             and remove the rule."
        }
        RewrittenHttps => {
            "Unless the certificate has the service's host, add it there, or export the address and remove \
             the rule."
        }
        DryRun => "Remove dry_run from the rule to make these changes.",
    }
}
