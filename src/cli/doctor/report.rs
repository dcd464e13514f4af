//! What `doctor` found, which is also its JSON, and how grave each finding is.

use serde::Serialize;

use super::advertise::{AdvertiseCheck, Outcome};
use crate::cli::status::Answer;
use crate::config::{Config, Controller};
use crate::controller::UnadmittedStatus;
use crate::controller::upstream::{self, AddressOrigin, CandidateStatus, Eligibility};
use crate::inspect::workload::Finding;
use crate::juju::ControllerUuid;
use crate::link;
use crate::service::TargetDiagnosis;
use crate::status::{CertificateStatus, FetchError};

const FORMAT_VERSION: u32 = 1;
const DAY: u64 = 24 * 60 * 60;
const CERTIFICATE_NOTICE: u64 = 30 * DAY;

#[derive(Default, Serialize)]
pub struct Report {
    pub format_version: u32,
    /// There are no problems.
    pub healthy: bool,
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
    pub controllers: Vec<ControllerReport>,
    pub links: Vec<LinkReport>,
    pub services: Vec<ServiceReport>,
    pub advertised: Vec<AdvertiseCheck>,
    pub certificates: Vec<CertificateStatus>,
    pub gateways: Vec<GatewayReport>,
}

#[derive(Serialize)]
pub struct ControllerReport {
    pub name: String,
    pub uuid: ControllerUuid,
    pub healthy: bool,
    #[serde(flatten)]
    pub found: upstream::Diagnosis,
}

#[derive(Serialize)]
pub struct LinkReport {
    pub name: String,
    pub healthy: bool,
    pub hubs: Vec<HubReport>,
    /// Controllers and services that name this link, and to which no hub gives a port.
    pub without_port: Vec<String>,
}

#[derive(Serialize)]
pub struct HubReport {
    pub address: String,
    pub version: Option<String>,
    pub targets: Vec<String>,
    pub failed_stage: Option<&'static str>,
    pub error: Option<String>,
    pub remedy: Option<&'static str>,
}

#[derive(Serialize)]
pub struct ServiceReport {
    pub name: String,
    pub healthy: bool,
    pub targets: Vec<TargetDiagnosis>,
}

/// What only a running gateway knows.
#[derive(Default, Serialize)]
pub struct GatewayReport {
    pub admin: String,
    pub running: bool,
    /// Why it gave no status.
    pub error: Option<String>,
    pub reload_error: Option<String>,
    pub findings: Vec<Finding>,
    pub unadmitted: Vec<Unadmitted>,
}

#[derive(Serialize)]
pub struct Unadmitted {
    pub controller: String,
    #[serde(flatten)]
    pub macaroon: UnadmittedStatus,
}

impl ControllerReport {
    pub fn new(controller: &Controller, found: upstream::Diagnosis) -> Self {
        let healthy = found.candidates.iter().any(CandidateStatus::is_healthy);
        Self { name: controller.name.to_string(), uuid: controller.uuid, healthy, found }
    }

    /// The earliest among its addresses.
    pub fn certificate_expiry(&self) -> Option<u64> {
        self.found.candidates.iter().filter_map(|candidate| candidate.certificate_expires).min()
    }

    /// An address that is left alone on purpose needs no remedy while another one works.
    pub fn needing_remedy(&self) -> impl Iterator<Item = &CandidateStatus> {
        self.found.candidates.iter().filter(|candidate| {
            let is_left_alone =
                candidate.verdict == Eligibility::Never && candidate.source == AddressOrigin::Learned;
            candidate.remedy.is_some() && !(self.healthy && is_left_alone)
        })
    }
}

impl LinkReport {
    pub fn new(name: &str, found: Vec<link::Diagnosis>, config: &Config) -> Self {
        let hubs: Vec<HubReport> = found.into_iter().map(HubReport::from).collect();
        let healthy = hubs.iter().any(|hub| hub.error.is_none());
        let controllers =
            config.controllers.values().map(|controller| (&controller.name, &controller.entrances));
        let services = config.services.values().map(|service| (&service.name, &service.entrances));
        let without_port = controllers
            .chain(services)
            .filter(|(_, entrances)| healthy && entrances.links.contains(name))
            .map(|(target, _)| target.to_string())
            .filter(|target| !hubs.iter().any(|hub| hub.targets.contains(target)))
            .collect();
        Self { name: name.to_owned(), healthy, hubs, without_port }
    }
}

impl From<link::Diagnosis> for HubReport {
    fn from(found: link::Diagnosis) -> Self {
        let (accepted, failure) = (found.outcome.as_ref().ok(), found.outcome.as_ref().err());
        let is_name = found.hub != found.address;
        Self {
            address: if is_name {
                format!("{} ({})", found.hub, found.address.host)
            } else {
                found.hub.to_string()
            },
            version: accepted.map(|accepted| accepted.hub_version.clone()),
            targets: accepted.map(|accepted| accepted.targets.clone()).unwrap_or_default(),
            failed_stage: failure.map(|failure| failure.stage),
            error: failure.map(|failure| failure.error.clone()),
            remedy: failure.map(|failure| failure.remedy),
        }
    }
}

impl ServiceReport {
    pub fn new(name: &str, targets: Vec<TargetDiagnosis>) -> Self {
        Self { name: name.to_owned(), healthy: targets.iter().any(|target| target.fault.is_none()), targets }
    }
}

impl GatewayReport {
    pub fn new(answer: Answer, config: &Config) -> Self {
        let admin = answer.endpoint.to_string();
        let mut status = match answer.result {
            Ok((status, _)) => status,
            Err(error) => {
                let running = !matches!(error, FetchError::Unreachable(_));
                return Self { admin, running, error: Some(error.to_string()), ..Self::default() };
            }
        };
        status.findings.retain(|finding| config.controllers.contains_key(finding.controller.as_str()));
        status.controllers.retain(|controller| config.controllers.contains_key(controller.name.as_str()));
        let unadmitted = status.controllers.into_iter().flat_map(|controller| {
            let macaroons = controller.traffic.unadmitted.into_iter();
            macaroons.map(move |macaroon| Unadmitted { controller: controller.name.clone(), macaroon })
        });
        let (reload_error, findings) = (status.reload.error, status.findings);
        Self { admin, running: true, error: None, reload_error, findings, unadmitted: unadmitted.collect() }
    }
}

impl Report {
    /// A problem stops traffic. A warning may, or will. A note only says what could not be checked.
    pub fn conclude(&mut self, now: u64) {
        self.judge_controllers(now);
        self.judge_links_and_services();
        self.judge_advertised();
        self.judge_gateways();
        for certificate in &self.certificates {
            let list = if certificate.has_expired(now) { &mut self.problems } else { &mut self.warnings };
            list.extend(certificate.warning(now));
        }
        (self.format_version, self.healthy) = (FORMAT_VERSION, self.problems.is_empty());
    }

    fn judge_controllers(&mut self, now: u64) {
        for controller @ ControllerReport { name, healthy, found, .. } in &self.controllers {
            let failing =
                found.candidates.iter().filter(|candidate| candidate.failed_stage.is_some()).count();
            if !healthy {
                self.problems.push(format!("controller {name} has no usable address"));
            } else if failing > 0 {
                self.warnings.push(format!("controller {name} works, but not at {failing} of its addresses"));
            }
            self.warnings
                .extend(found.cache_warning.iter().map(|warning| format!("controller {name}: {warning}")));
            let expiry = controller.certificate_expiry();
            if let Some(left @ ..CERTIFICATE_NOTICE) = expiry.map(|expiry| expiry.saturating_sub(now)) {
                let days = left.div_ceil(DAY).max(2);
                self.warnings
                    .push(format!("controller {name} serves a certificate that expires within {days} days"));
            }
        }
    }

    fn judge_links_and_services(&mut self) {
        for LinkReport { name, healthy, hubs, without_port } in &self.links {
            if !healthy {
                self.problems.push(format!("no hub accepts link {name}"));
            } else if hubs.iter().any(|hub| hub.error.is_some()) {
                self.warnings.push(format!("link {name} works, but not to every address of its hub"));
            }
            self.warnings.extend(without_port.iter().map(|target| {
                format!(
                    "the hub of link {name} gives {target} no port; add it to this site's `ports` on the hub"
                )
            }));
        }
        for ServiceReport { name, healthy, targets } in &self.services {
            if !healthy {
                self.problems.push(format!("service {name} has no target that answers"));
            } else if targets.iter().any(|target| target.fault.is_some()) {
                self.warnings.push(format!("service {name} works, but not to every target"));
            }
        }
    }

    fn judge_advertised(&mut self) {
        let is_running = self.gateways.iter().any(|gateway| gateway.running);
        for AdvertiseCheck { address, outcome, .. } in &self.advertised {
            let (list, remedy) = match outcome {
                Outcome::Reached | Outcome::Resolved => continue,
                Outcome::Elsewhere => (
                    &mut self.problems,
                    "; point it at this gateway's port, with nothing between that ends TLS",
                ),
                Outcome::Unresolved => {
                    (&mut self.warnings, " here; make sure that it does where it is dialled")
                }
                Outcome::NotAllowed => (
                    &mut self.notes,
                    ", because `allow_from` leaves it out; add it there to check the address from here",
                ),
                Outcome::NoAnswer if is_running => (
                    &mut self.warnings,
                    " from here; check `listen`, the firewall and any load balancer or hub, or test from outside, \
                     because many networks do not loop a public address back",
                ),
                Outcome::NoAnswer => (&mut self.notes, ", as expected while no gateway runs"),
            };
            let line = format!("the advertised address {address} {}{remedy}", outcome.words());
            if !list.contains(&line) {
                list.push(line);
            }
        }
    }

    fn judge_gateways(&mut self) {
        for GatewayReport { admin, running, error, reload_error, findings, unadmitted } in &self.gateways {
            match error {
                Some(error) if *running => self.notes.push(format!("{admin} gave no status: {error}")),
                Some(_) => {
                    self.notes.push(format!("no gateway runs at {admin}, so live traffic was not examined"))
                }
                None => {}
            }
            if reload_error.is_some() {
                self.warnings
                    .push(format!("{admin} serves an old configuration; `cmr-gateway status` says why"));
            }
            if !findings.is_empty() {
                self.warnings.push(format!("{admin} has findings about addresses in relation data"));
            }
            if !unadmitted.is_empty() {
                self.warnings
                    .push(format!("{admin} has seen macaroons that auth = \"enforce\" would refuse"));
            }
        }
    }
}
