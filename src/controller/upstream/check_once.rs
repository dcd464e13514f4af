//! One-off looks at a controller for commands: the same policy and checks, with no background work.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::future::join_all;
use http::{Request, Response};
use http_body_util::Full;
use serde::Serialize;
use tokio::time::Instant;

use super::context::{Destination, PACE, TlsDialer};
use super::health::AddressHealth;
use super::learned::{Cache, Learned};
use super::policy::{self, Candidate};
use super::probe;
use super::request::{MAX_RESPONSE_BODY, StatusClass};
use super::status::CandidateStatus;
use crate::config::{self, Controller};
use crate::dial::{Attempt, Cause, Dialer, Failure, Resolution, Resolver, Route, Stage, race, within};
use crate::juju::client::Client;
use crate::keys::tls::{self, TlsError};
use crate::net::{self, Tls};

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
#[error("no address of controller {0} works; check that it is running, and reachable from here:{1}")]
pub struct NoAddressWorks(config::Name, String);

/// Checks every eligible candidate once, learning as a running gateway would. Writes nothing.
pub async fn diagnose(
    controller: &Controller,
    health: config::Health,
    resolver: &Resolver,
    state_dir: &Path,
) -> Result<Diagnosis, TlsError> {
    let controller = Destination::from(controller);
    let mut check_once = CheckOnce::new(&controller, health.timeout, resolver, Some(state_dir))?;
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
    let describe = |candidate: &Candidate| {
        let health = candidate.route(&controller.ca_cert).and_then(|route| checked.get(&route));
        CandidateStatus::new(candidate, &check_once.learned, &check_once.answers, health)
    };
    Ok(Diagnosis {
        candidates: candidates.iter().map(describe).collect(),
        cache_warning: check_once.cache_warning.clone(),
    })
}

/// A controller's addresses, as a command sees them.
pub struct CheckOnce<'a> {
    controller: &'a Destination,
    limit: Duration,
    resolver: &'a Resolver,
    dialer: TlsDialer,
    learned: Learned,
    cache_warning: Option<String>,
    answers: BTreeMap<String, Resolution>,
}

impl<'a> CheckOnce<'a> {
    /// `limit` is for each stage. Cached addresses in `state_dir` count too.
    pub fn new(
        controller: &'a Destination,
        limit: Duration,
        resolver: &'a Resolver,
        state_dir: Option<&Path>,
    ) -> Result<Self, TlsError> {
        let loaded = state_dir.map_or(Ok(None), |dir| Cache::new(dir, controller.uuid).load());
        Ok(Self {
            controller,
            limit,
            resolver,
            dialer: TlsDialer {
                tcp: Dialer::new(resolver, controller.proxy.as_ref()),
                tls: tls::client_config(&controller.ca_cert)?,
                ca: controller.ca_cert.clone(),
            },
            cache_warning: loaded.as_ref().err().map(ToString::to_string),
            learned: loaded.ok().flatten().unwrap_or_default(),
            answers: BTreeMap::new(),
        })
    }

    /// Opens `path` on the best address that passes a full check, so a password sent on it reaches the
    /// right controller. Nobody is logged in yet.
    pub async fn open(mut self, path: &str) -> Result<Client<Tls>, NoAddressWorks> {
        let candidates = self.candidates().await;
        // As from `juju`, `Host` is the address as it was written, by which a shared port may choose a controller.
        let as_listed = |route: Route| {
            let found = candidates
                .iter()
                .find(|found| found.route(&self.controller.ca_cert).as_ref() == Some(&route));
            Route { host: found.and_then(|found| found.listed.clone()).unwrap_or(route.host), ..route }
        };
        let outcome = self.race(&candidates, |route| self.open_at(as_listed(route), path)).await;
        outcome.map_err(|failures| self.explain(&candidates, failures))
    }

    /// The first node's final answer, or else a refusal.
    pub async fn request(
        mut self,
        request: &Request<Full<Bytes>>,
    ) -> Result<Response<Bytes>, NoAddressWorks> {
        let (candidates, refusal) = (self.candidates().await, OnceLock::new());
        let outcome = self.race(&candidates, |route| self.request_at(route, request, &refusal)).await;
        outcome.or_else(|failures| refusal.get().cloned().ok_or_else(|| self.explain(&candidates, failures)))
    }

    async fn race<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        candidates: &[Candidate],
        work: impl Fn(Route) -> F,
    ) -> Result<T, Vec<(usize, Failure)>> {
        let routes = self.routes(candidates);
        let attempt = |number: usize| Some(Attempt::new(number, HEDGE, work(routes.get(number)?.clone())));
        race(PACE, attempt, drop).await.map(|(_, value)| value)
    }

    fn explain(&self, candidates: &[Candidate], mut failures: Vec<(usize, Failure)>) -> NoAddressWorks {
        failures.sort_by_key(|&(number, _)| number);
        let failed = self.routes(candidates).into_iter().zip(failures);
        let proxy = self
            .controller
            .proxy
            .as_ref()
            .map(|proxy| format!(" through {}", proxy.address))
            .unwrap_or_default();
        let failed = failed.map(|(route, (_, failure))| format!("\n  {}{proxy}: {failure}", route.target));
        let untried = candidates.iter().filter(|candidate| candidate.target().is_none());
        let untried = untried.map(|candidate| format!("\n  {}: {}", candidate.text, candidate.rule.reason()));
        NoAddressWorks(self.controller.name.clone(), failed.chain(untried).collect())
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
        for route in candidates.iter().filter_map(|candidate| candidate.route(&self.controller.ca_cert)) {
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

    async fn open_at(&self, route: Route, path: &str) -> Result<Client<Tls>, Failure> {
        probe::check(&self.dialer, &route, self.controller.uuid, self.limit).await?.probe.close();
        let stream = self.dialer.dial(&route, self.limit).await?;
        probe::stage(self.limit, Stage::Upgrade, Client::open(stream, &route.host.to_string(), path)).await
    }

    async fn request_at(
        &self,
        route: Route,
        request: &Request<Full<Bytes>>,
        refusal: &OnceLock<Response<Bytes>>,
    ) -> Result<Response<Bytes>, Failure> {
        let stream = self.dialer.dial(&route, self.limit).await?;
        let exchange =
            async { net::http::Client::over(stream).await?.send(request.clone(), MAX_RESPONSE_BODY).await };
        let exchange =
            async { exchange.await.map_err(|error| Failure::new(Stage::Upgrade, Cause::Other, error)) };
        let answer = within(self.limit, Stage::Upgrade, exchange).await?;
        let status = answer.status();
        match StatusClass::of(request.uri().path(), status) {
            StatusClass::Final => return Ok(answer),
            StatusClass::Refusal => _ = refusal.set(answer),
            StatusClass::NoAnswer => {}
        }
        Err(Failure::new(Stage::Upgrade, Cause::Answered, format_args!("HTTP {status}")))
    }
}
