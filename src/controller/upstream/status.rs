//! What `status`, `doctor` and the metrics say about a controller's addresses.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::health::{AddressHealth, ProbeResult, milliseconds};
use super::learned::Learned;
use super::policy::{AddressOrigin, Candidate, Eligibility, Rule};
use super::remedies::remedy;
use crate::clock::unix_seconds;
use crate::dial::{Failure, HealthState, Resolution, Stage};
use crate::juju::address::{Scope, scope_of};
use crate::net::Host;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct UpstreamStatus {
    /// An address works, even if it has not stayed up for long enough to be called healthy.
    pub healthy: bool,
    /// The working address that new connections try first.
    pub best: Option<String>,
    /// The eligible ones first, by rank.
    pub candidates: Vec<CandidateStatus>,
    pub warm_connections: usize,
    /// Why the learned addresses could not be read from `state_dir`, or saved there.
    pub cache_warning: Option<String>,
    /// Connections and discharge requests that reached the controller.
    pub opened_total: u64,
    /// Connections that used a warm connection.
    pub opened_warm_total: u64,
    /// Those of them that the first address tried did not serve.
    pub failovers_total: u64,
    /// Connections and discharge requests that failed, or were given up, before any address served them.
    pub unreachable_total: u64,
    pub checks_total: u64,
    pub failed_checks_total: u64,
    pub health_changes_total: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CandidateStatus {
    /// As configured or learned. A name has one candidate for each of its IPs.
    pub address: String,
    pub ip: Option<IpAddr>,
    pub source: AddressOrigin,
    /// Addresses of one node of the controller have the same number, which is not Juju's.
    pub node: Option<usize>,
    pub scope: Option<Scope>,
    pub space: Option<String>,
    pub verdict: Eligibility,
    pub reason: String,
    /// From 1, the best, to 6. Only eligible candidates have a rank and a health.
    pub rank: Option<u8>,
    pub health: Option<HealthState>,
    /// Where the latest check failed.
    pub failed_stage: Option<Stage>,
    pub error: Option<String>,
    pub remedy: Option<String>,
    pub round_trip_ms: Option<f64>,
    pub server_version: Option<String>,
    /// In seconds since 1970.
    pub certificate_expires: Option<u64>,
    /// Consumer connections that use it now.
    pub connections: usize,
    /// Oldest first.
    pub history: Vec<ProbeResult>,
}

impl CandidateStatus {
    pub(super) fn new(
        candidate: &Candidate,
        learned: &Learned,
        answers: &BTreeMap<String, Resolution>,
        health: Option<&AddressHealth>,
    ) -> Self {
        let answer = candidate.listed.as_ref().and_then(|listed| answers.get(listed.host.name()?));
        let dns_error =
            answer.and_then(|answer| answer.error.as_ref()).filter(|_| candidate.rule == Rule::Unresolved);
        let dns_failure = dns_error.cloned().map(Failure::from);
        let failure = health.and_then(|health| health.failure.as_ref()).or(dns_failure.as_ref());
        let state = health.map(AddressHealth::state);
        let scope = candidate.ip.map(|ip| scope_of(&Host::Ip(ip))).filter(|&scope| scope != Scope::Unknown);
        let is_on_probation = state == Some(HealthState::Unhealthy) && failure.is_none();
        let remedy = failure.map(|failure| remedy(failure, candidate.source)).or(match candidate.rule {
            _ if is_on_probation => {
                Some("It works again. Until it has stayed up for a while, healthy addresses go first.")
            }
            _ if health.is_some_and(|health| health.is_unsteady) => Some(
                "Its link keeps stalling, so steadier addresses go first. Look for packet loss on the path.",
            ),
            // Such an address leads to the controller only from its own machine, or from inside its fan network.
            Rule::LearnedPrivate if matches!(scope, Some(Scope::LocalMachine | Scope::LocalFan)) => None,
            Rule::LearnedPrivate => Some(
                "If the gateway should use it, add it to `addresses` or to a space with use = \"allow\".",
            ),
            Rule::ClusterInternal => {
                Some("If the gateway runs in that cluster, add the name to `addresses`.")
            }
            Rule::NeverSpace | Rule::NotRoutable if candidate.source == AddressOrigin::Configured => {
                Some("Replace it in `addresses` with an address that is meant for clients.")
            }
            _ => None,
        });
        Self {
            address: candidate.text.clone(),
            ip: candidate.ip,
            source: candidate.source,
            node: learned.node_of(&candidate.text),
            scope,
            space: candidate.space.as_deref().map(str::to_owned),
            verdict: candidate.rule.verdict(),
            reason: candidate.rule.reason().to_owned(),
            rank: candidate.rule.rank(),
            health: state,
            failed_stage: failure.map(|failure| failure.stage),
            error: failure.map(|failure| failure.detail.clone()),
            remedy: remedy.map(str::to_owned),
            round_trip_ms: health.and_then(|health| health.round_trip).map(milliseconds),
            server_version: health.and_then(|health| health.server_version.clone()),
            certificate_expires: health.and_then(|health| health.certificate_expiry).map(unix_seconds),
            connections: 0,
            history: health.map(|health| health.history.iter().cloned().collect()).unwrap_or_default(),
        }
    }

    pub fn is_healthy(&self) -> bool {
        self.health == Some(HealthState::Healthy)
    }

    /// The address, and for a name also the IP that this candidate stands for.
    pub fn label(&self) -> String {
        let is_name =
            crate::net::HostPort::parse(&self.address, None).is_ok_and(|a| matches!(a.host, Host::Name(_)));
        match self.ip {
            Some(ip) if is_name => format!("{} ({ip})", self.address),
            _ => self.address.clone(),
        }
    }
}

impl UpstreamStatus {
    /// Each follows "controller NAME: ".
    pub fn warnings(&self) -> Vec<String> {
        let nodes = self.nodes_not_dialled().into_iter().map(|addresses| {
            format!(
                "its node at {addresses} is not dialled, so it cannot take over from the others; add an address \
                 of that node to `addresses`, or its network to a space with use = \"allow\""
            )
        });
        self.cache_warning.iter().cloned().chain(nodes).collect()
    }

    /// The addresses of each. If no node is dialled at its own address, a load balancer may reach them all.
    fn nodes_not_dialled(&self) -> Vec<String> {
        let is_dialled =
            |found: &&CandidateStatus| found.rank.is_some() || found.reason == Rule::Resolving.reason();
        let mut nodes = BTreeMap::<_, Vec<_>>::new();
        for candidate in &self.candidates {
            if let Some(node) = candidate.node {
                nodes.entry(node).or_default().push(candidate);
            }
        }
        let mut dialled = self.candidates.iter().filter(|candidate| candidate.rank.is_some());
        let reaches_a_node =
            dialled.any(|found| found.node.is_some() || found.scope == Some(Scope::LocalMachine));
        let others =
            nodes.values().filter(|node| reaches_a_node && nodes.len() > 1 && !node.iter().any(is_dialled));
        others.map(|node| Vec::from_iter(node.iter().map(|candidate| candidate.label())).join(", ")).collect()
    }
}
