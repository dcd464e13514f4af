//! One-off looks at a controller for commands: the same policy and checks, with no background work.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use serde::Serialize;
use tokio::time::Instant;

use super::dial::{Dialer, Route, real_network};
use super::failure::{Failure, Stage};
use super::health::AddressHealth;
use super::learned::{Cache, Learned};
use super::policy::{self, Candidate};
use super::status::CandidateStatus;
use super::{Resolution, Resolver, probe};
use crate::config::{self, Controller};
use crate::dial::race::{Entrant, LAST_START, race};
use crate::juju::client::Client;
use crate::keys::tls::{self, TlsError};
use crate::net::Tls;

/// The configured and cached addresses, then those they name. A third round allows for a change meanwhile.
const ROUNDS: usize = 3;
const HEDGE: Duration = Duration::from_millis(300);

#[derive(Clone, Debug, Serialize)]
pub struct Diagnosis {
    /// The eligible ones first, by rank.
    pub candidates: Vec<CandidateStatus>,
    pub cache_warning: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("no address of controller {0} works; check that it is running, and reachable from here:{1}")]
    Unreachable(config::Name, String),
}

/// Checks every eligible candidate once, learning as a running gateway would. Writes nothing.
pub async fn diagnose(
    controller: &Controller,
    health: config::Health,
    resolver: &Resolver,
    state_dir: &Path,
) -> Result<Diagnosis, TlsError> {
    let mut check_once = CheckOnce::new(controller, health, resolver, Some(state_dir))?;
    let mut checked: BTreeMap<Route, AddressHealth> = BTreeMap::new();
    let mut candidates = Vec::new();
    for _ in 0..ROUNDS {
        candidates = check_once.candidates().await;
        let mut routes = check_once.routes(&candidates);
        routes.retain(|route| !checked.contains_key(route));
        let findings = join_all(routes.iter().map(|route| check_once.check(route))).await;
        if let Some(learned) = findings.iter().find_map(|(_, learned)| learned.clone()) {
            check_once.learned = learned;
        }
        checked.extend(routes.into_iter().zip(findings.into_iter().map(|(health, _)| health)));
    }
    let describe = |candidate| {
        let health = Route::of(candidate, &controller.ca_cert).and_then(|route| checked.get(&route));
        CandidateStatus::new(candidate, &check_once.answers, health)
    };
    Ok(Diagnosis {
        candidates: candidates.iter().map(describe).collect(),
        cache_warning: check_once.cache_warning.clone(),
    })
}

/// Opens `path` on the best address that passes a full check, so a password sent on it reaches the
/// right controller. Nobody is logged in yet.
pub async fn dial(
    controller: &Controller,
    health: config::Health,
    resolver: &Resolver,
    state_dir: Option<&Path>,
    path: &str,
) -> Result<Client<Tls>, DialError> {
    let mut check_once = CheckOnce::new(controller, health, resolver, state_dir)?;
    let candidates = check_once.candidates().await;
    let routes = check_once.routes(&candidates);
    let attempt = |number: usize| check_once.open(&routes[number], path);
    let entrants: Vec<Entrant> = routes.iter().map(|_| Entrant::new(HEDGE)).collect();
    let failures = match race(&entrants, LAST_START, attempt, drop).await {
        Ok((_, client)) => return Ok(client),
        Err(failures) => failures,
    };
    let failed =
        routes.iter().zip(failures).map(|(route, failure)| format!("\n  {}: {failure}", route.target));
    let untried = candidates.iter().filter(|candidate| candidate.target().is_none());
    let untried = untried.map(|candidate| format!("\n  {}: {}", candidate.text, candidate.rule.reason()));
    Err(DialError::Unreachable(controller.name.clone(), failed.chain(untried).collect()))
}

struct CheckOnce<'a> {
    controller: &'a Controller,
    limit: Duration,
    resolver: &'a Resolver,
    dialer: Dialer,
    learned: Learned,
    cache_warning: Option<String>,
    answers: BTreeMap<String, Resolution>,
}

impl<'a> CheckOnce<'a> {
    fn new(
        controller: &'a Controller,
        health: config::Health,
        resolver: &'a Resolver,
        state_dir: Option<&Path>,
    ) -> Result<Self, TlsError> {
        let loaded = state_dir.map_or(Ok(None), |dir| Cache::new(dir, controller.uuid).load());
        Ok(Self {
            controller,
            limit: health.timeout,
            resolver,
            dialer: Dialer::new(
                controller,
                tls::client_config(&controller.ca_cert)?,
                resolver,
                real_network(),
            ),
            cache_warning: loaded.as_ref().err().map(ToString::to_string),
            learned: loaded.ok().flatten().unwrap_or_default(),
            answers: BTreeMap::new(),
        })
    }

    async fn candidates(&mut self) -> Vec<Candidate> {
        let learned = self.learned.addresses();
        let mut names = policy::names(self.controller, &learned);
        names.retain(|name| !self.answers.contains_key(name));
        let outcomes = join_all(names.iter().map(|name| self.resolver.lookup(name))).await;
        let answers = outcomes.into_iter().map(|outcome| Resolution::default().after(outcome));
        self.answers.extend(names.into_iter().zip(answers));
        policy::candidates(self.controller, &learned, &self.answers)
    }

    fn routes(&self, candidates: &[Candidate]) -> Vec<Route> {
        let mut routes = Vec::new();
        for route in candidates.iter().filter_map(|candidate| Route::of(candidate, &self.controller.ca_cert))
        {
            if !routes.contains(&route) {
                routes.push(route);
            }
        }
        routes
    }

    async fn check(&self, route: &Route) -> (AddressHealth, Option<Learned>) {
        let outcome = probe::check(&self.dialer, route, self.controller.uuid, self.limit).await;
        let mut health = AddressHealth::default();
        let round_trip = outcome.as_ref().map(|passed| passed.round_trip).map_err(Failure::clone);
        health.record(round_trip, Instant::now(), SystemTime::now());
        let Ok(mut passed) = outcome else { return (health, None) };
        health.server_version = Some(passed.login.server_version);
        health.certificate_expiry = passed.certificate_expiry;
        let mut learned = self.learned.clone();
        learned.set_servers(&passed.login.servers);
        if let Ok(Ok(first)) = tokio::time::timeout(self.limit, passed.probe.first_address()).await {
            learned.set_first_address(first.as_deref());
        }
        passed.probe.close();
        (health, Some(learned))
    }

    async fn open(&self, route: &Route, path: &str) -> Result<Client<Tls>, Failure> {
        probe::check(&self.dialer, route, self.controller.uuid, self.limit).await?.probe.close();
        let stream = self.dialer.dial(route, self.limit).await?;
        probe::stage(self.limit, Stage::Upgrade, Client::open(stream, &route.host.to_string(), path)).await
    }
}
