//! Checks everything once, puts the results in the status model, and judges what only `doctor` knows.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::AT_ONCE;
use super::advertise::{self, AdvertiseCheck, Outcome};
use super::tunnels::{self, TunnelCheck};
use crate::cli::status::Answer;
use crate::config::{self, Config};
use crate::controller::upstream;
use crate::controller::upstream::UpstreamStatus;
use crate::dial::Resolver;
use crate::keys::Keys;
use crate::link::{self, HubAddressStatus, LinkStatus, SessionStatus};
use crate::net::HostPort;
use crate::service::{self, ServiceStatus, TargetDiagnosis, TargetState, TargetStatus};
use crate::status::{Assessment, ControllerStatus, Status};

pub struct Checks {
    /// What a gateway would report after one check of each address.
    pub status: Status,
    /// More about each of `status.links`, in the same order.
    pub hubs: Vec<Vec<link::Diagnosis>>,
    /// More about each of `status.services`, in the same order.
    pub targets: Vec<Vec<TargetDiagnosis>>,
    pub tunnels: Vec<TunnelCheck>,
    pub advertised: Vec<AdvertiseCheck>,
    /// What the running gateways say of the controllers that were checked.
    pub gateways: Vec<Answer>,
    notes: Vec<String>,
}

impl Checks {
    /// `config` is the part of `whole` that is to be checked.
    pub async fn run(config: &Config, whole: &Config, target: Option<&HostPort>) -> anyhow::Result<Self> {
        let (keys, resolver) = (Keys::load(&config.keys_dir), &Resolver::new(&config.dns_servers));
        let total = config.controllers.len() + config.links.len() + config.services.len();
        let done = AtomicUsize::new(0);
        let tick = |kind: &str, name: &str| {
            progress(&format!("[{}/{total}] {kind} {name}", done.fetch_add(1, Relaxed) + 1))
        };
        progress("Checking what the gateway dials...");
        let controllers = stream::iter(config.controllers.values()).map(async |controller| {
            let found = upstream::diagnose(controller, config.health, resolver, &config.state_dir).await?;
            tick("controller", &controller.name);
            anyhow::Ok(ControllerStatus::new(controller, upstream_status(found), Default::default()))
        });
        let links = stream::iter(config.links.values()).map(async |link| {
            let hubs = link::diagnose(link.clone(), resolver.clone(), link::Roles::HUB).await?;
            tick("link", &link.name);
            anyhow::Ok((link_status(link, &hubs), hubs))
        });
        let services = stream::iter(config.services.values()).map(async |service| {
            let targets = service::diagnose(service, config.health, resolver).await;
            tick("service", &service.name);
            anyhow::Ok((service_status(service, &targets), targets))
        });
        let (controllers, (links, hubs), (services, targets), tunnels) = tokio::try_join!(
            controllers.buffered(AT_ONCE).try_collect(),
            links.buffered(AT_ONCE).try_collect::<(Vec<_>, Vec<_>)>(),
            services.buffered(AT_ONCE).try_collect::<(Vec<_>, Vec<_>)>(),
            tunnels::check_all(config, whole, target, resolver),
        )?;
        progress("Checking the advertised addresses...");
        let advertised = advertise::check_all(config, keys.as_ref().ok(), resolver).await;

        let from_files = Status::new(config, keys.as_ref().ok());
        let mut status = Status { is_from_doctor: true, controllers, links, services, ..from_files };
        status.warnings.extend(keys.err().map(|error| error.to_string()));
        Ok(Self { status, hubs, targets, tunnels, advertised, gateways: Vec::new(), notes: Vec::new() })
    }

    pub fn add_gateways(&mut self, answers: anyhow::Result<Vec<Answer>>, config: &Config) {
        match answers {
            Ok(answers) => self.gateways = answers,
            Err(error) => self.notes.push(format!("no running gateway was asked: {error}")),
        }
        for (status, _) in self.gateways.iter_mut().flat_map(|answer| &mut answer.result) {
            status.findings.retain(|finding| config.controllers.contains_key(finding.controller.as_str()));
            status.controllers.retain(|controller| config.controllers.contains_key(controller.name.as_str()));
        }
    }

    /// Controllers and services that name a working link, and to which none of its hubs gives a port.
    pub fn without_port(&self, link: &LinkStatus, hubs: &[link::Diagnosis]) -> Vec<&String> {
        let with_port = Vec::from_iter(hubs.iter().flat_map(|hub| &hub.outcome).flat_map(|ok| &ok.targets));
        let named =
            self.status.entrances.iter().filter(|(_, entrances)| entrances.links.contains(&link.name));
        named.map(|(name, _)| name).filter(|name| link.is_up() && !with_port.contains(name)).collect()
    }

    /// The rule that `status` has too, and then what only `doctor` knows.
    pub fn assess(&self) -> Assessment {
        let mut all = Assessment { notes: self.notes.clone(), ..Assessment::of(&self.status) };
        for (link @ LinkStatus { name, .. }, hubs) in self.status.links.iter().zip(&self.hubs) {
            let remedy = "add it to this site's `ports` on the hub";
            for target in self.without_port(link, hubs) {
                all.warnings.push(format!("the hub of link {name} gives {target} no port; {remedy}"));
            }
        }
        self.tunnels.iter().for_each(|tunnel| tunnel.assess(&mut all));
        let is_running = self.gateways.iter().any(Answer::is_running);
        self.advertised.iter().for_each(|check| assess_advertised(check, is_running, &mut all));
        self.gateways.iter().for_each(|answer| assess_gateway(answer, &mut all));
        all
    }
}

fn assess_advertised(
    AdvertiseCheck { address, outcome, .. }: &AdvertiseCheck,
    is_running: bool,
    all: &mut Assessment,
) {
    let Assessment { problems, warnings, notes } = all;
    let (list, remedy) = match outcome {
        Outcome::Reached | Outcome::Resolved => return,
        Outcome::Elsewhere => {
            (problems, "; point it at this gateway's port, with nothing between that ends TLS")
        }
        Outcome::Unresolved => (warnings, " here; make sure that it does where it is dialled"),
        Outcome::NotAllowed => {
            (notes, ", because `allow_from` leaves it out; add it there to check the address from here")
        }
        Outcome::NoAnswer if is_running => (
            warnings,
            " from here; check `listen`, the firewall and any load balancer or hub, or test from outside, \
             because many networks do not loop a public address back",
        ),
        Outcome::NoAnswer => (notes, ", as expected while no gateway runs"),
    };
    let line = format!("the advertised address {address} {}{remedy}", outcome.words());
    if !list.contains(&line) {
        list.push(line);
    }
}

fn assess_gateway(answer: &Answer, Assessment { warnings, notes, .. }: &mut Assessment) {
    let admin = &answer.endpoint;
    match &answer.result {
        Err(error) if answer.is_running() => notes.push(format!("{admin} gave no status: {error}")),
        Err(_) => notes.push(format!("no gateway runs at {admin}, so live traffic was not examined")),
        Ok((status, _)) => {
            if status.reload.error.is_some() {
                warnings.push(format!("{admin} serves an old configuration; `cmr-gateway status` says why"));
            }
            if !status.findings.is_empty() {
                warnings.push(format!("{admin} has findings about addresses in relation data"));
            }
            if status.controllers.iter().any(|controller| !controller.traffic.unadmitted.is_empty()) {
                warnings.push(format!("{admin} has seen macaroons that auth = \"enforce\" would refuse"));
            }
        }
    }
}

fn upstream_status(upstream::Diagnosis { candidates, cache_warning }: upstream::Diagnosis) -> UpstreamStatus {
    let best = candidates.iter().find(|address| address.is_healthy()).map(|address| address.label());
    UpstreamStatus { healthy: best.is_some(), best, candidates, cache_warning, ..Default::default() }
}

/// A hub that would accept the link counts as linked.
fn link_status(link: &config::Link, hubs: &[link::Diagnosis]) -> LinkStatus {
    let hubs = hubs.iter().map(|link::Diagnosis { hub, address, outcome }| HubAddressStatus {
        hub: hub.clone(),
        address: address.clone(),
        session: outcome.is_ok().then(|| SessionStatus { responsive: true, ..Default::default() }),
        error: outcome
            .as_ref()
            .err()
            .map(|failure| format!("failed at {}: {}", failure.stage, failure.error)),
    });
    let (name, site) = (link.name.to_string(), link.invitation.name.to_string());
    LinkStatus { name, site, hubs: hubs.collect(), totals: Default::default() }
}

fn service_status(service: &config::Service, targets: &[TargetDiagnosis]) -> ServiceStatus {
    let statuses = targets.iter().map(|TargetDiagnosis { configured, address, fault }| TargetStatus {
        configured: configured.clone(),
        address: *address,
        state: if fault.is_none() { TargetState::Healthy } else { TargetState::Unhealthy },
        detail: fault.as_ref().map(|fault| fault.detail.clone()),
        connections: 0,
    });
    ServiceStatus {
        name: service.name.to_string(),
        advertise: service.advertise.clone(),
        healthy: targets.iter().any(|target| target.fault.is_none()),
        connections: 0,
        connections_total: 0,
        failures_total: 0,
        bytes_from_callers: 0,
        bytes_to_callers: 0,
        targets: statuses.collect(),
    }
}

fn progress(line: &str) {
    // A closed standard error is no reason to stop.
    let _ = writeln!(io::stderr(), "{line}");
}
