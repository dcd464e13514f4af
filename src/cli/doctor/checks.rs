//! Checks everything once, and judges the results.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::SystemTime;

use anyhow::bail;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{AT_ONCE, advertise};
use crate::cli::Usage;
use crate::cli::gateways::Answer;
use crate::clock::unix_seconds;
use crate::config::Config;
use crate::controller::upstream::{self, UpstreamStatus};
use crate::dial::{Check, CheckStage, Fault, Resolver};
use crate::keys::Keys;
use crate::net::{Destinations, HostPort};
use crate::status::table::joined;
use crate::status::{Assessment, CertificateStatus, ControllerStatus, EndKind, certificates};
use crate::tunnel::Policy;
use crate::tunnel::cluster::Catalog;
use crate::tunnel::machine::{Machine, Setup};
use crate::{link, service, tunnel};

/// The checks of one thing that the configuration names.
pub struct Checked {
    /// `controller`, `service`, `link`, `hub`, `import` or `export`.
    pub kind: &'static str,
    /// Empty for the hub.
    pub name: String,
    pub checks: Vec<Check>,
}

pub struct Checks {
    pub controllers: Vec<ControllerStatus>,
    /// Each with the controllers, services and exports that name it, and to which none of its hubs gives a port.
    pub links: Vec<(Checked, Vec<String>)>,
    pub services: Vec<Checked>,
    pub tunnels: Vec<Checked>,
    pub advertised: Vec<Checked>,
    pub certificates: Vec<CertificateStatus>,
    /// What the running gateways say of the controllers that were checked.
    pub gateways: Vec<Answer>,
    warnings: Vec<String>,
    notes: Vec<String>,
}

impl Checked {
    pub fn new(kind: &'static str, name: &str, checks: Vec<Check>) -> Self {
        Self { kind, name: name.to_owned(), checks }
    }

    /// One address of a hub or an exporter is enough, and so is one target of a service.
    pub fn is_healthy(&self) -> bool {
        if ["link", "service"].contains(&self.kind) {
            return self.checks.iter().any(Check::has_passed);
        }
        let is_linked =
            self.checks.iter().any(|check| check.stage == CheckStage::Token && check.has_passed());
        let is_spare =
            |check: &Check| is_linked && [CheckStage::Link, CheckStage::Token].contains(&check.stage);
        self.checks.iter().all(|check| check.has_passed() || is_spare(check))
    }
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
            let hubs = Checked::new(
                "link",
                &link.name,
                link::diagnose(link.clone(), resolver, link::Roles::HUB).await?,
            );
            tick("link", &link.name);
            let without_port = without_port(config, &hubs);
            anyhow::Ok((hubs, without_port))
        });
        let services = stream::iter(config.services.values()).map(async |service| {
            let targets = service::diagnose(service, config.health, resolver).await;
            tick("service", &service.name);
            anyhow::Ok(Checked::new("service", &service.name, targets))
        });
        let (controllers, links, services, tunnels) = tokio::try_join!(
            controllers.buffered(AT_ONCE).try_collect(),
            links.buffered(AT_ONCE).try_collect(),
            services.buffered(AT_ONCE).try_collect(),
            check_tunnels(config, whole, target, resolver),
        )?;
        progress("Checking the advertised addresses...");
        Ok(Self {
            controllers,
            links,
            services,
            tunnels,
            advertised: advertise::check_all(config, keys.as_ref().ok(), resolver).await,
            certificates: certificates(config, keys.as_ref().ok()),
            gateways: Vec::new(),
            warnings: config
                .warnings
                .iter()
                .cloned()
                .chain(keys.err().map(|error| error.to_string()))
                .collect(),
            notes: Vec::new(),
        })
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

    /// In the words that `status` has too, and then what only `doctor` knows.
    pub fn assess(&self) -> Assessment {
        let mut all =
            Assessment { problems: Vec::new(), warnings: self.warnings.clone(), notes: self.notes.clone() };
        let now = unix_seconds(SystemTime::now());
        all.add_controllers(&self.controllers);
        self.controllers.iter().for_each(|controller| all.add_addresses(controller, now));
        self.services.iter().for_each(|service| all.add_service(&service.name, service.is_healthy()));
        for (link @ Checked { name, .. }, without_port) in &self.links {
            all.problems.extend((!link.is_healthy()).then(|| EndKind::LINK.problem(name)));
            let remedy = "add it to this site's `ports` on the hub";
            all.warnings.extend(
                without_port.iter().map(|it| format!("the hub of link {name} gives {it} no port; {remedy}")),
            );
        }
        for checked @ Checked { kind, name, checks } in self.dialled() {
            match checks.iter().rfind(|check| !check.has_passed()) {
                Some(_) if checked.is_healthy() => {
                    all.warnings.push(format!("{kind} {name} works, but not to every address"))
                }
                Some(Check { stage, detail, .. }) if ["import", "export"].contains(kind) => {
                    all.problems.push(format!("{kind} {name} fails at {stage}: {}", joined(detail)));
                }
                _ => {}
            }
        }
        all.add_certificates(&self.certificates, now);
        let is_running = self.gateways.iter().any(Answer::is_running);
        self.advertised
            .iter()
            .flat_map(|it| &it.checks)
            .for_each(|check| assess_advertised(check, is_running, &mut all));
        self.gateways.iter().for_each(|answer| assess_gateway(answer, &mut all));
        for (status, answer) in self.gateways.iter().filter_map(|answer| Some((answer.status()?, answer))) {
            all.add_cluster(status, &format!("{}: ", answer.endpoint));
        }
        all
    }

    /// All that the gateway dials, apart from controllers.
    pub fn dialled(&self) -> impl Iterator<Item = &Checked> {
        self.services.iter().chain(self.links.iter().map(|(link, _)| link)).chain(&self.tunnels)
    }
}

fn without_port(config: &Config, link: &Checked) -> Vec<String> {
    let with_port =
        Vec::from_iter(link.checks.iter().flat_map(|hub| &hub.answer).flat_map(|(_, targets)| targets));
    let named = config.entrances().filter(|(_, entrances)| entrances.links.contains(link.name.as_str()));
    named
        .map(|(name, _)| name.to_string())
        .filter(|name| link.is_healthy() && !with_port.contains(&name))
        .collect()
}

/// `whole` is the configuration before it was narrowed to `config`: every controller's `never` spaces count.
async fn check_tunnels(
    config: &Config,
    whole: &Config,
    target: Option<&HostPort>,
    resolver: &Resolver,
) -> anyhow::Result<Vec<Checked>> {
    let listed = |destinations: &Destinations| target.filter(|target| destinations.has_host(&target.host));
    let setup = Setup::of(config, &Machine::read(), &[]);
    let imports = stream::iter(config.imports.values()).map(async |import| {
        let checks =
            tunnel::diagnose_import(setup.as_ref(), import, listed(&import.destinations), resolver).await?;
        anyhow::Ok(Checked::new("import", &import.link.name, checks))
    });
    let exports = config.exports.values().filter_map(|export| Some((export, listed(&export.destinations)?)));
    let is_imported = config.imports.values().any(|import| listed(&import.destinations).is_some());
    if let Some(target) = target.filter(|_| !is_imported && exports.clone().next().is_none()) {
        let host = &target.host;
        bail!(Usage(format!(
            "{host} is in the `hosts` of no import or export; check its spelling, or add it to one"
        )));
    }
    let mut all: Vec<_> = imports.buffered(AT_ONCE).try_collect().await?;
    for (export, target) in exports {
        let mut policy = Policy::new(export.clone(), whole, resolver.clone());
        let domain = whole.kubernetes.as_ref().map(|kubernetes| &kubernetes.cluster_domain);
        policy.catalog = domain.map(|domain| Catalog::reconfigure(None, &export.destinations, domain));
        all.push(Checked::new("export", &export.name, tunnel::diagnose_export(&policy, target).await));
    }
    Ok(all)
}

fn assess_advertised(
    check: &Check,
    is_running: bool,
    Assessment { problems, warnings, notes }: &mut Assessment,
) {
    let (list, remedy) = match check.fault {
        None => return,
        Some(Fault::Elsewhere) => {
            (problems, "; point it at this gateway's port, with nothing between that ends TLS")
        }
        Some(Fault::Unresolved) => (warnings, " here; make sure that it does where it is dialled"),
        Some(Fault::Refused) => {
            (notes, ", because `allow_from` leaves it out; add it there to check the address from here")
        }
        Some(_) if is_running => (
            warnings,
            " from here; check `listen`, the firewall and any load balancer or hub, or test from outside, \
             because many networks do not loop a public address back",
        ),
        Some(_) => (notes, ", as expected while no gateway runs"),
    };
    let line = format!("the advertised address {} {}{remedy}", check.subject, advertise::outcome(check).1);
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

fn progress(line: &str) {
    // A closed standard error is no reason to stop.
    let _ = writeln!(io::stderr(), "{line}");
}
