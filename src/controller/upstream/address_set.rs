//! A controller's current candidates, with the tasks that resolve and watch them.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;

use super::context::{Context, Destination};
use super::endpoint::{Endpoint, Liveness};
use super::health::{self, HealthSummary};
use super::learned::Learned;
use super::monitor::Monitor;
use super::policy::{self, AddressOrigin, Candidate, Rule};
use super::status::CandidateStatus;
use super::warm::keep_warm;
use crate::config::CaCert;
use crate::dial::{HealthState, HostWatcher, Resolution, Route};
use crate::net::Host;

#[derive(Default)]
pub struct AddressSet {
    /// The candidates include those from the cache, which is read in the background.
    pub has_cached: bool,
    /// Follows the names in `answers`. Its task asks for a refresh at each new answer.
    dns: Option<(HostWatcher, AbortOnDropHandle<()>)>,
    /// These outlive a change of resolver, until the new one has answers of its own.
    answers: BTreeMap<String, Resolution>,
    learned: Learned,
    candidates: Vec<Candidate>,
    /// The eligible routes, and those no longer listed that still carry connections.
    monitored: BTreeMap<Route, Monitored>,
    /// In the order of `candidates`, with their ranks.
    eligible: Vec<(Arc<Endpoint>, u8)>,
}

struct Monitored {
    endpoint: Arc<Endpoint>,
    /// The best candidate that led here, when one last did.
    candidate: Candidate,
    _tasks: [AbortOnDropHandle<()>; 2],
}

impl Drop for Monitored {
    fn drop(&mut self) {
        self.endpoint.set_liveness(Liveness::Forbidden);
        self.endpoint.warm.set_wanted(false);
    }
}

impl AddressSet {
    /// Brings everything in line with the settings, the learned addresses, DNS and health.
    pub fn refresh(&mut self, context: &Arc<Context>) {
        let controller = context.settings().controller.clone();
        self.has_cached = context.is_cache_loaded();
        self.learned.clone_from(&context.learned.borrow());
        let learned = self.learned.addresses();
        self.follow_names(context, &controller, &learned);
        self.candidates = policy::candidates(&controller, &learned, &self.answers);
        self.add_eligible(context, &controller.ca_cert);
        self.remove_unlisted(&controller);
        let best = self.best();
        for monitored in self.monitored.values() {
            monitored
                .endpoint
                .warm
                .set_wanted(best.as_ref().is_some_and(|best| Arc::ptr_eq(best, &monitored.endpoint)));
        }
    }

    /// The addresses to try, best first.
    pub fn dial_order(&self) -> Vec<Arc<Endpoint>> {
        let summaries: Vec<HealthSummary> =
            self.eligible.iter().map(|(endpoint, rank)| endpoint.health.lock().summary(*rank)).collect();
        health::order(&summaries).into_iter().map(|index| self.eligible[index].0.clone()).collect()
    }

    /// With no healthy address, one that works but has yet to earn back its place.
    pub fn best(&self) -> Option<Arc<Endpoint>> {
        let order = self.dial_order();
        let healthy = order.iter().find(|endpoint| endpoint.health.lock().state() == HealthState::Healthy);
        healthy.or_else(|| order.iter().find(|endpoint| endpoint.health.lock().is_working())).cloned()
    }

    pub fn endpoints(&self) -> impl Iterator<Item = &Arc<Endpoint>> {
        self.monitored.values().map(|monitored| &monitored.endpoint)
    }

    pub fn has(&self, rule: Rule) -> bool {
        self.candidates.iter().any(|candidate| candidate.rule == rule)
    }

    /// Closes every connection, and forgets every address's health.
    pub fn forget_addresses(&mut self) {
        self.monitored.clear();
    }

    pub fn forget_resolver(&mut self) {
        self.dns = None;
    }

    pub fn status(&self, ca: &CaCert) -> Vec<CandidateStatus> {
        let describe = |candidate: &Candidate| {
            let monitored = candidate.route(ca).and_then(|route| self.monitored.get(&route));
            let health = monitored.map(|monitored| monitored.endpoint.health.lock());
            // Candidates that share a route must not count its connections twice.
            let owner = monitored.filter(|monitored| monitored.candidate == *candidate);
            CandidateStatus {
                connections: owner.map_or(0, |monitored| monitored.endpoint.leases()),
                ..CandidateStatus::new(candidate, &self.learned, &self.answers, health.as_deref())
            }
        };
        self.candidates.iter().map(describe).collect()
    }

    fn follow_names(&mut self, context: &Arc<Context>, controller: &Destination, learned: &[String]) {
        let names = policy::names(controller, learned);
        if self.dns.is_none() || !self.answers.keys().eq(&names) {
            self.dns = Some(start_following(&names, context));
        }
        self.answers.retain(|name, _| names.contains(name));
        for (name, latest) in
            names.into_iter().zip(self.dns.iter_mut().flat_map(|(follower, _)| follower.latest()))
        {
            let known = self.answers.entry(name).or_default();
            match latest.error {
                Some(error) if latest.addresses.is_empty() => *known = known.after(Err(error)),
                _ if latest.is_pending() => {}
                _ => *known = latest,
            }
        }
    }

    fn add_eligible(&mut self, context: &Arc<Context>, ca: &CaCert) {
        self.eligible.clear();
        for candidate in &self.candidates {
            let Some((route, rank)) = candidate.route(ca).zip(candidate.rule.rank()) else { continue };
            if self.eligible.iter().any(|(endpoint, _)| endpoint.route == route) {
                continue;
            }
            let monitored = match self.monitored.entry(route.clone()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(Monitored::start(route, candidate, context)),
            };
            monitored.candidate = candidate.clone();
            self.eligible.push((monitored.endpoint.clone(), rank));
        }
    }

    fn remove_unlisted(&mut self, controller: &Destination) {
        let awaiting_dns = self
            .candidates
            .iter()
            .any(|c| c.rule == Rule::Resolving && c.source == AddressOrigin::Configured);
        self.monitored.retain(|route, monitored| {
            // A proxy that was asked for a name may have dialled any of its IPs.
            let is_in_never_space = monitored.candidate.ip.is_none()
                && self
                    .candidates
                    .iter()
                    .any(|c| c.listed == monitored.candidate.listed && c.rule == Rule::NeverSpace);
            self.eligible.iter().any(|(endpoint, _)| endpoint.route == *route)
                || monitored.endpoint.leases() > 0
                    && !is_in_never_space
                    && monitored.candidate.is_still_allowed(controller, awaiting_dns)
        });
    }
}

fn start_following(names: &BTreeSet<String>, context: &Arc<Context>) -> (HostWatcher, AbortOnDropHandle<()>) {
    let follower = HostWatcher::new(&context.settings().resolver, names.iter().cloned().map(Host::Name));
    let (mut answers, context) = (follower.clone(), context.clone());
    let dns_task = tokio::spawn(async move {
        loop {
            answers.changed().await;
            context.changed.notify_one();
        }
    });
    (follower, AbortOnDropHandle::new(dns_task))
}

impl Monitored {
    fn start(route: Route, candidate: &Candidate, context: &Arc<Context>) -> Self {
        let endpoint = Arc::new(Endpoint::new(route));
        let monitor = tokio::spawn(Monitor::new(endpoint.clone(), candidate.source, context.clone()).run());
        let tasks = [monitor, tokio::spawn(keep_pools(endpoint.clone(), context.clone()))];
        Self { endpoint, candidate: candidate.clone(), _tasks: tasks.map(AbortOnDropHandle::new) }
    }
}

async fn keep_pools(endpoint: Arc<Endpoint>, context: Arc<Context>) {
    let warm = keep_warm(&endpoint.warm, &endpoint.route, &context, || endpoint.round_trip());
    tokio::join!(warm, endpoint.idle.keep_expiring());
}
