//! The one rule for what is a problem, for `status`, `doctor` and the page.

use super::certificates::days_left;
use super::model::{ControllerStatus, Status};
use super::table::counted;
use crate::service::TargetState;

#[derive(Default)]
pub struct Assessment {
    /// What keeps the gateway from doing all that it was told to. Healthy means none.
    pub problems: Vec<String>,
    /// What needs attention but stops nothing yet.
    pub warnings: Vec<String>,
    /// What could not be checked.
    pub notes: Vec<String>,
}

impl Assessment {
    pub fn of(status: &Status) -> Self {
        Self { problems: problems(status), warnings: warnings(status), notes: Vec::new() }
    }
}

fn problems(status: &Status) -> Vec<String> {
    // Scripts may match either command's words in its JSON, so each keeps its own.
    let (no_address, no_target) = match status.is_from_doctor {
        true => ("usable address", "target that answers"),
        false => ("healthy address", "healthy target"),
    };
    let mut all = Vec::from_iter(status.draining.then(|| "the gateway is draining".to_owned()));
    if let Some(error) = &status.reload.error {
        all.push(format!("the last reload failed, so the old configuration is serving: {error}"));
    }
    for controller in status.controllers.iter().filter(|controller| !controller.upstream.healthy) {
        all.push(format!("controller {} has no {no_address}", controller.name));
    }
    for ControllerStatus { name, traffic, .. } in &status.controllers {
        let cause = traffic.locked_out.as_ref().map(|lockout| lockout.explain());
        all.extend(cause.map(|cause| format!("no consumer gets in to controller {name}: {cause}")));
    }
    all.extend(status.access.problems.iter().cloned());
    all.extend(status.differences.iter().cloned());
    for moved in status.controllers.iter().flat_map(|controller| &controller.traffic.migrations) {
        let (model, to, lacks) = (moved.model, &moved.to, moved.lacks.join(", "));
        all.push(format!("model {model} has moved to controller {to}, which lacks its {lacks}"));
    }
    for service in status.services.iter().filter(|service| !service.healthy) {
        all.push(format!("service {} has no {no_target}", service.name));
    }
    for name in status.links.iter().filter(|link| !link.is_up()).map(|link| &link.name) {
        all.push(match status.is_from_doctor {
            true => format!("no hub accepts link {name}"),
            false => format!("link {name} is down"),
        });
    }
    for site in status.sites().filter(|site| site.links.is_empty()) {
        all.push(format!("site {} is not linked", site.name));
    }
    for export in status.exports.iter().filter(|export| export.importers.is_empty()) {
        all.push(format!("export {} has no importer", export.name));
    }
    for import in status.imports.iter().filter(|import| !import.is_up()) {
        all.push(format!("import {} has no link to its exporter", import.name));
    }
    if let Some(error) = status.importer.as_ref().and_then(|importer| importer.table_error.as_ref()) {
        all.push(format!("the importer gives new names no address: {error}"));
    }
    for site in status.sites() {
        for port in site.ports.iter().filter(|port| port.unserved) {
            let (site, target, listen) = (&site.name, &port.target, port.listen);
            all.push(format!(
                "site {site} does not serve {target}, so {listen} leads nowhere; \
                 name the port after a controller, service or export whose `links` has the link to this hub"
            ));
        }
    }
    let expired = status.certificates.iter().filter(|certificate| certificate.has_expired(status.time));
    all.extend(expired.filter_map(|certificate| certificate.warning(status.time)));
    all
}

fn warnings(status: &Status) -> Vec<String> {
    let mut all = status.warnings.clone();
    if status.log_lines_dropped_total > 0 {
        let lines = counted(status.log_lines_dropped_total, "line");
        let audit = status.audit_lines_dropped_total;
        all.push(format!("the log has lost {lines}, {audit} of the audit trail; check what reads the gateway's standard error"));
    }
    for ControllerStatus { name, upstream, traffic, .. } in &status.controllers {
        all.extend(traffic.warnings().iter().map(|warning| format!("controller {name} {warning}")));
        all.extend(upstream.warnings().iter().map(|warning| format!("controller {name}: {warning}")));
    }
    all.extend(status.access.warnings.iter().cloned());
    all.extend(status.importer.iter().filter_map(|importer| importer.table_warning.clone()));
    if status.is_from_doctor {
        add_warnings_about_addresses(status, &mut all);
    }
    let valid = status.certificates.iter().filter(|certificate| !certificate.has_expired(status.time));
    all.extend(valid.filter_map(|certificate| certificate.warning(status.time)));
    all
}

/// A running gateway leaves these to its tables, because single addresses come and go.
fn add_warnings_about_addresses(status: &Status, all: &mut Vec<String>) {
    for controller @ ControllerStatus { name, upstream, .. } in &status.controllers {
        let failing = upstream.candidates.iter().filter(|address| address.failed_stage.is_some()).count();
        if upstream.healthy && failing > 0 {
            all.push(format!("controller {name} works, but not at {failing} of its addresses"));
        }
        if let Some(days) = controller.certificate_expiry().and_then(|time| days_left(time, status.time)) {
            all.push(format!("controller {name} serves a certificate that expires within {days} days"));
        }
    }
    for link in &status.links {
        if link.is_up() && link.hubs.iter().any(|hub| hub.session.is_none()) {
            all.push(format!("link {} works, but not to every address of its hub", link.name));
        }
    }
    for service in &status.services {
        if service.healthy && service.targets.iter().any(|target| target.state != TargetState::Healthy) {
            all.push(format!("service {} works, but not to every target", service.name));
        }
    }
}
