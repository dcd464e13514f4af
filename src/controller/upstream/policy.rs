//! Which of a controller's addresses may be dialled, in what order, and why. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::context::Destination;
use crate::config::{CaCert, Name, Space, SpaceUse};
use crate::dial::{Resolution, Route};
use crate::juju::DEFAULT_PORT;
use crate::juju::address::is_public;
use crate::net::{Host, HostPort, Networks, forbidden};

/// Each one costs a probe connection, and controllers and DNS decide how many there are.
const MAX_ELIGIBLE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AddressOrigin {
    Configured,
    Learned,
}

impl AddressOrigin {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Configured => "configured",
            Self::Learned => "learned",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Eligibility {
    Eligible,
    /// Not now, but perhaps later with no change of configuration.
    Skipped,
    Never,
}

impl Eligibility {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Eligible => "eligible",
            Self::Skipped => "skipped",
            Self::Never => "never",
        }
    }
}

/// The rule that decided a candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    NeverSpace,
    Malformed,
    NotRoutable,
    ClusterInternal,
    Resolving,
    Unresolved,
    PreferredSpace,
    ConfiguredPublic,
    Configured,
    LeftToProxy,
    LearnedPublic,
    AllowedSpace,
    SameNetwork,
    LearnedPrivate,
    TooMany,
}

impl Rule {
    /// 1 is the best. `None` is not dialled.
    pub fn rank(self) -> Option<u8> {
        match self {
            Self::PreferredSpace => Some(1),
            Self::ConfiguredPublic => Some(2),
            Self::Configured | Self::LeftToProxy => Some(3),
            Self::LearnedPublic => Some(4),
            Self::AllowedSpace => Some(5),
            Self::SameNetwork => Some(6),
            _ => None,
        }
    }

    pub fn verdict(self) -> Eligibility {
        match self {
            Self::Resolving | Self::Unresolved | Self::TooMany => Eligibility::Skipped,
            _ if self.rank().is_some() => Eligibility::Eligible,
            _ => Eligibility::Never,
        }
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::NeverSpace => "in a never space",
            Self::Malformed => "blank or malformed",
            Self::NotRoutable => "unspecified, link-local or multicast",
            Self::ClusterInternal => "cluster-internal name",
            Self::Resolving => "waiting for DNS",
            Self::Unresolved => "does not resolve",
            Self::PreferredSpace => "in a preferred space",
            Self::ConfiguredPublic => "configured and public",
            Self::Configured => "configured",
            Self::LeftToProxy => "left for the proxy to resolve",
            Self::LearnedPublic => "learned and public",
            Self::AllowedSpace => "in an allowed space",
            Self::SameNetwork => "on the network of a configured address",
            Self::LearnedPrivate => "learned and not public",
            Self::TooMany => "too many better addresses",
        }
    }
}

/// One IP of a listed address, or the address itself when it has none or a proxy resolves it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate {
    /// As it was configured or learned. Safe to print.
    pub text: String,
    pub listed: Option<HostPort>,
    pub ip: Option<IpAddr>,
    pub source: AddressOrigin,
    pub space: Option<Name>,
    pub rule: Rule,
}

impl Candidate {
    /// What to dial, if anything: the IP that was judged, or a name for the proxy to resolve.
    pub fn target(&self) -> Option<HostPort> {
        let listed = self.rule.rank().and(self.listed.as_ref())?;
        Some(HostPort { host: self.ip.map_or_else(|| listed.host.clone(), Host::Ip), port: listed.port })
    }

    /// Candidates with the same route share their health. Its host differs from its target only where
    /// certificates are checked by host name.
    pub fn route(&self, ca: &CaCert) -> Option<Route> {
        let target = self.target()?;
        let host = if *ca == CaCert::System { self.listed.clone()? } else { target.clone() };
        Some(Route { target, host })
    }

    /// Whether connections made to this candidate may stay, now that it is no longer in the list. An
    /// address that merely left DNS or the controller's own list is not forbidden.
    pub fn is_still_allowed(&self, controller: &Destination, awaiting_dns: bool) -> bool {
        let is_listed = self.listed.as_ref().is_some_and(|listed| controller.addresses.contains(listed));
        // The address may yet come back under a new name.
        let was_removed = self.source == AddressOrigin::Configured && !is_listed && !awaiting_dns;
        let is_allowed = self.ip.map_or(controller.proxy.is_some(), |ip| {
            match judge(&controller.spaces, self.source, ip).0 {
                // The name that put it on a configured network may merely have left DNS.
                Rule::LearnedPrivate if self.rule == Rule::SameNetwork => {
                    controller.addresses.iter().any(|address| address.host.name().is_some())
                        || configured_networks(controller, &BTreeMap::new()).contains(ip)
                }
                rule => rule.rank().is_some(),
            }
        });
        is_allowed && !was_removed
    }
}

/// Every candidate: the eligible ones first, by rank and then in the order listed.
pub fn candidates(
    controller: &Destination,
    learned: &[String],
    answers: &BTreeMap<String, Resolution>,
) -> Vec<Candidate> {
    let mut all: Vec<Candidate> = listings(controller, learned)
        .into_iter()
        .flat_map(|listing| expand(controller, listing, answers))
        .collect();
    let networks = configured_networks(controller, answers);
    for private in all.iter_mut().filter(|candidate| candidate.rule == Rule::LearnedPrivate) {
        if private.ip.is_some_and(|ip| networks.contains(ip) && !ip.is_loopback()) {
            private.rule = Rule::SameNetwork;
        }
    }
    all.sort_by_key(|candidate| candidate.rule.rank().unwrap_or(u8::MAX));
    for surplus in all.iter_mut().skip(MAX_ELIGIBLE).filter(|candidate| candidate.rule.rank().is_some()) {
        surplus.rule = Rule::TooMany;
    }
    all
}

/// Where the controller's new nodes are expected: around each configured IP that is dialled, its subnet, or else its
/// /24 or /64. A name that has no IP now may have been in any of the subnets.
fn configured_networks(controller: &Destination, answers: &BTreeMap<String, Resolution>) -> Networks {
    let (subnets, mut networks) = (&controller.subnets.0, Vec::new());
    for address in &controller.addresses {
        let ips = match &address.host {
            Host::Ip(ip) => std::slice::from_ref(ip),
            Host::Name(name) => answers.get(name).map_or(&[][..], |answer| &answer.addresses),
        };
        if ips.is_empty() {
            networks.extend(subnets);
        }
        let is_dialled =
            |ip: &&IpAddr| judge(&controller.spaces, AddressOrigin::Configured, **ip).0.rank().is_some();
        for &ip in ips.iter().filter(is_dialled) {
            let subnet =
                subnets.iter().filter(|subnet| subnet.contains(&ip)).max_by_key(|subnet| subnet.prefix_len());
            networks.extend(subnet.copied().or(IpNet::new(ip, if ip.is_ipv4() { 24 } else { 64 }).ok()));
        }
    }
    Networks(networks)
}

/// The names that [`candidates`] needs answers for, and no others may be looked up.
pub fn names(controller: &Destination, learned: &[String]) -> BTreeSet<String> {
    let listings =
        listings(controller, learned).into_iter().filter(|listing| listing.rule == Rule::Resolving);
    listings.filter_map(|listing| Some(listing.listed?.host.name()?.to_owned())).collect()
}

/// One candidate for each distinct address, judged as far as that is possible without DNS.
fn listings(controller: &Destination, learned: &[String]) -> Vec<Candidate> {
    let configured =
        controller.addresses.iter().map(|address| (AddressOrigin::Configured, address.text_for_lookup()));
    let learned = learned.iter().map(|text| (AddressOrigin::Learned, text.clone()));
    let mut seen = BTreeSet::new();
    let listings = configured.chain(learned).map(|(source, text)| {
        let listed = HostPort::parse_for_lookup(&text, Some(DEFAULT_PORT)).ok();
        let ((rule, space), ip) = match listed.as_ref().map(|listed| &listed.host) {
            None => ((Rule::Malformed, None), None),
            Some(&Host::Ip(ip)) => (judge(&controller.spaces, source, ip), Some(ip)),
            Some(name) if source == AddressOrigin::Learned && name.is_cluster_internal() => {
                ((Rule::ClusterInternal, None), None)
            }
            Some(_) => ((Rule::Resolving, None), None),
        };
        let text = listed.as_ref().map_or(text, HostPort::to_string);
        Candidate { text, listed, ip, source, space, rule }
    });
    listings.filter(|listing| seen.insert(listing.text.clone())).collect()
}

fn expand(
    controller: &Destination,
    listing: Candidate,
    answers: &BTreeMap<String, Resolution>,
) -> Vec<Candidate> {
    let name = listing.listed.as_ref().filter(|_| listing.rule == Rule::Resolving);
    let answer = name.and_then(|name| answers.get(name.host.name()?));
    let Some(answer) = answer.filter(|answer| !answer.is_pending()) else { return vec![listing] };
    let proxy_resolves = controller.proxy.is_some() && listing.source == AddressOrigin::Configured;
    if answer.addresses.is_empty() {
        return vec![Candidate {
            rule: if proxy_resolves { Rule::LeftToProxy } else { Rule::Unresolved },
            ..listing
        }];
    }
    let judged = answer.addresses.iter().map(|&ip| {
        let (rule, space) = judge(&controller.spaces, listing.source, ip);
        Candidate { ip: Some(ip), space, rule, ..listing.clone() }
    });
    // Juju asks a proxy for the name, which may be all that the proxy allows. Only IPs can keep it out of a space.
    // A candidate with no rank sorts first.
    match judged.clone().min_by_key(|candidate| candidate.rule.rank()) {
        Some(best) if proxy_resolves && best.rule.rank().is_some() => vec![Candidate { ip: None, ..best }],
        _ => judged.collect(),
    }
}

/// The rule for an IP, and the space that weighs most among those that hold it.
fn judge(spaces: &[Space], source: AddressOrigin, ip: IpAddr) -> (Rule, Option<Name>) {
    let space = [SpaceUse::Never, SpaceUse::Prefer, SpaceUse::Allow]
        .into_iter()
        .find_map(|usage| spaces.iter().find(|space| space.usage == usage && space.cidrs.contains(ip)));
    let rule = match (space.map(|space| space.usage), source) {
        (Some(SpaceUse::Never), _) => Rule::NeverSpace,
        _ if forbidden(ip).is_some() => Rule::NotRoutable,
        (Some(SpaceUse::Prefer), _) => Rule::PreferredSpace,
        (_, AddressOrigin::Configured) if is_public(ip) => Rule::ConfiguredPublic,
        (_, AddressOrigin::Configured) => Rule::Configured,
        (_, AddressOrigin::Learned) if is_public(ip) => Rule::LearnedPublic,
        (Some(SpaceUse::Allow), AddressOrigin::Learned) => Rule::AllowedSpace,
        (None, AddressOrigin::Learned) => Rule::LearnedPrivate,
    };
    (rule, space.map(|space| space.name.clone()))
}
