//! A controller's current candidates, with the tasks that resolve and watch them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::context::Context;
use super::dial::Route;
use super::endpoint::{Endpoint, Pulse};
use super::idle::expire_idle;
use super::monitor::Monitor;
use super::policy::{self, AddressOrigin, Candidate, Rule};
use super::status::CandidateStatus;
use super::vitals::{self, Standing};
use super::warm::keep_warm;
use super::{HealthState, Resolution};
use crate::config::{CaCert, Controller};

#[derive(Default)]
pub struct Roster {
    /// The candidates include those from the cache, which is read in the background.
    pub has_cached: bool,
    lookups: BTreeMap<String, Lookup>,
    /// These outlive a change of resolver, until the new one has answers of its own.
    answers: BTreeMap<String, Resolution>,
    candidates: Vec<Candidate>,
    /// The eligible routes, and those no longer listed that still carry connections.
    members: BTreeMap<Route, Member>,
    /// In the order of `candidates`, with their ranks.
    eligible: Vec<(Arc<Endpoint>, u8)>,
}

struct Lookup {
    answer: watch::Receiver<Resolution>,
    _herald: AbortOnDropHandle<()>,
}

struct Member {
    endpoint: Arc<Endpoint>,
    /// The best candidate that led here, when one last did.
    candidate: Candidate,
    _tasks: [AbortOnDropHandle<()>; 3],
}

impl Drop for Member {
    fn drop(&mut self) {
        self.endpoint.set_pulse(Pulse::Forbidden);
        self.endpoint.warm.set_wanted(false);
    }
}

impl Roster {
    /// Brings everything in line with the settings, the learned addresses, DNS and health.
    pub fn refresh(&mut self, context: &Arc<Context>) {
        let controller = context.settings().controller.clone();
        self.has_cached = context.is_recalled();
        let learned = context.learned.borrow().addresses();
        self.follow_names(context, &controller, &learned);
        self.candidates = policy::candidates(&controller, &learned, &self.answers);
        self.enlist(context, &controller.ca_cert);
        self.dismiss(&controller);
        let best = self.best();
        for member in self.members.values() {
            member
                .endpoint
                .warm
                .set_wanted(best.as_ref().is_some_and(|best| Arc::ptr_eq(best, &member.endpoint)));
        }
    }

    /// The addresses to try, best first.
    pub fn plan(&self) -> Vec<Arc<Endpoint>> {
        let standings: Vec<Standing> =
            self.eligible.iter().map(|(endpoint, rank)| endpoint.vitals.lock().standing(*rank)).collect();
        vitals::order(&standings).into_iter().map(|index| self.eligible[index].0.clone()).collect()
    }

    pub fn best(&self) -> Option<Arc<Endpoint>> {
        self.plan().into_iter().find(|endpoint| endpoint.vitals.lock().state() == HealthState::Healthy)
    }

    pub fn endpoints(&self) -> impl Iterator<Item = &Arc<Endpoint>> {
        self.members.values().map(|member| &member.endpoint)
    }

    pub fn has(&self, rule: Rule) -> bool {
        self.candidates.iter().any(|candidate| candidate.rule == rule)
    }

    /// Closes every connection, and forgets every address's health.
    pub fn forget_addresses(&mut self) {
        self.members.clear();
    }

    pub fn forget_resolver(&mut self) {
        self.lookups.clear();
    }

    pub fn status(&self, ca: &CaCert) -> Vec<CandidateStatus> {
        let describe = |candidate| {
            let member = Route::of(candidate, ca).and_then(|route| self.members.get(&route));
            let vitals = member.map(|member| member.endpoint.vitals.lock());
            // Candidates that share a route must not count its connections twice.
            let owner = member.filter(|member| member.candidate == *candidate);
            CandidateStatus {
                connections: owner.map_or(0, |member| member.endpoint.leases()),
                ..CandidateStatus::new(candidate, &self.answers, vitals.as_deref())
            }
        };
        self.candidates.iter().map(describe).collect()
    }

    fn follow_names(&mut self, context: &Arc<Context>, controller: &Controller, learned: &[String]) {
        let names = policy::names(controller, learned);
        self.lookups.retain(|name, _| names.contains(name));
        self.answers.retain(|name, _| names.contains(name));
        for name in names {
            let lookup = self.lookups.entry(name.clone()).or_insert_with(|| Lookup::start(&name, context));
            let latest = lookup.answer.borrow().clone();
            let known = self.answers.entry(name).or_default();
            match latest.error {
                Some(error) if latest.addresses.is_empty() => *known = known.after(Err(error)),
                _ if latest.is_pending() => {}
                _ => *known = latest,
            }
        }
    }

    fn enlist(&mut self, context: &Arc<Context>, ca: &CaCert) {
        self.eligible.clear();
        for candidate in &self.candidates {
            let Some((route, rank)) = Route::of(candidate, ca).zip(candidate.rule.rank()) else { continue };
            if self.eligible.iter().any(|(endpoint, _)| endpoint.route == route) {
                continue;
            }
            let member = match self.members.entry(route.clone()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(Member::start(route, candidate, context)),
            };
            member.candidate = candidate.clone();
            self.eligible.push((member.endpoint.clone(), rank));
        }
    }

    fn dismiss(&mut self, controller: &Controller) {
        let awaiting_dns = self
            .candidates
            .iter()
            .any(|c| c.rule == Rule::Resolving && c.source == AddressOrigin::Configured);
        self.members.retain(|route, member| {
            self.eligible.iter().any(|(endpoint, _)| endpoint.route == *route)
                || member.endpoint.leases() > 0 && member.candidate.is_still_allowed(controller, awaiting_dns)
        });
    }
}

impl Lookup {
    fn start(name: &str, context: &Arc<Context>) -> Self {
        let answer = context.settings().resolver.watch(name);
        let (mut news, context) = (answer.clone(), context.clone());
        let herald = tokio::spawn(async move {
            while news.changed().await.is_ok() {
                context.changed.notify_one();
            }
        });
        Self { answer, _herald: AbortOnDropHandle::new(herald) }
    }
}

impl Member {
    fn start(route: Route, candidate: &Candidate, context: &Arc<Context>) -> Self {
        let endpoint = Arc::new(Endpoint::new(route));
        let tasks = [
            tokio::spawn(Monitor::new(endpoint.clone(), context.clone()).run()),
            tokio::spawn(keep_warm(endpoint.clone(), context.clone())),
            tokio::spawn(expire_idle(endpoint.clone())),
        ];
        Self { endpoint, candidate: candidate.clone(), _tasks: tasks.map(AbortOnDropHandle::new) }
    }
}
