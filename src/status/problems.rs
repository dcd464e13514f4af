//! The one rule for what is a problem, for `status`, `doctor` and the page.

use super::certificates::{CertificateStatus, days_left};
use super::link_ends::EndKind;
use super::model::{ControllerStatus, Status};
use super::table::counted;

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
        let mut all = Self { problems: problems(status), warnings: warnings(status), notes: Vec::new() };
        all.add_controllers(&status.controllers);
        status.services.iter().for_each(|service| all.add_service(&service.name, service.healthy));
        all.add_certificates(&status.certificates, status.time);
        all.add_cluster(status, "");
        all.add_unlinked_exports(status);
        all
    }

    /// What a pod has found in its cluster. Each message starts with `prefix`.
    pub fn add_cluster(&mut self, status: &Status, prefix: &str) {
        let importer =
            status.kubernetes_importer.iter().map(|it| (String::new(), &it.problems, &it.warnings));
        let exports = status.exports.iter().filter_map(|export| {
            export
                .cluster
                .as_ref()
                .map(|it| (format!("export {}: ", export.name), &it.problems, &it.warnings))
        });
        for (subject, problems, warnings) in importer.chain(exports) {
            self.problems.extend(problems.iter().map(|it| format!("{prefix}{subject}{it}")));
            self.warnings.extend(warnings.iter().map(|it| format!("{prefix}{subject}{it}")));
        }
    }

    /// Behind a load balancer an importer links to one replica, and the others cannot know that it has.
    fn add_unlinked_exports(&mut self, status: &Status) {
        for export in status.exports.iter().filter(|export| export.importers.is_empty()) {
            let problem = EndKind::EXPORT.problem(&export.name);
            match export.is_linked_elsewhere {
                Some(true) => {}
                None if export.cluster.is_some() => self.warnings.push(format!("{problem} at this replica")),
                _ => self.problems.push(problem),
            }
        }
    }

    pub fn add_controllers(&mut self, controllers: &[ControllerStatus]) {
        for ControllerStatus { name, upstream, .. } in controllers {
            self.problems
                .extend((!upstream.healthy).then(|| format!("controller {name} has no healthy address")));
            self.warnings
                .extend(upstream.warnings().iter().map(|warning| format!("controller {name}: {warning}")));
        }
    }

    /// For `doctor`. A running gateway leaves these to its tables, because single addresses come and go.
    pub fn add_addresses(&mut self, controller: &ControllerStatus, now: u64) {
        let ControllerStatus { name, upstream, .. } = controller;
        let failing = upstream.candidates.iter().filter(|address| address.failed_stage.is_some()).count();
        if upstream.healthy && failing > 0 {
            self.warnings.push(format!("controller {name} works, but not at {failing} of its addresses"));
        }
        if let Some(days) = controller.certificate_expiry().and_then(|time| days_left(time, now)) {
            self.warnings
                .push(format!("controller {name} serves a certificate that expires within {days} days"));
        }
    }

    pub fn add_service(&mut self, name: &str, is_healthy: bool) {
        self.problems.extend((!is_healthy).then(|| format!("service {name} has no healthy target")));
    }

    pub fn add_certificates(&mut self, certificates: &[CertificateStatus], now: u64) {
        for certificate in certificates {
            let list = if certificate.has_expired(now) { &mut self.problems } else { &mut self.warnings };
            list.extend(certificate.warning(now));
        }
    }
}

fn problems(status: &Status) -> Vec<String> {
    let mut all = Vec::from_iter(status.draining.then(|| "the gateway is draining".to_owned()));
    if let Some(error) = &status.reload.error {
        all.push(format!("the last reload failed, so the old configuration is serving: {error}"));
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
    for kind in EndKind::ALL.into_iter().filter(|kind| *kind != EndKind::EXPORT) {
        all.extend(
            status.link_ends(kind).iter().filter(|end| !end.is_up()).map(|end| kind.problem(end.name)),
        );
    }
    if let Some(error) = status.importer.as_ref().and_then(|importer| importer.table_error.as_ref()) {
        all.push(format!("the importer gives new names no address: {error}"));
    }
    all.extend(status.importer.iter().flat_map(|importer| importer.setup.problems()));
    for site in status.sites() {
        for port in site.ports.iter().filter(|port| port.unserved) {
            let (site, target, listen) = (&site.name, &port.target, port.listen);
            all.push(format!(
                "site {site} does not serve {target}, so {listen} leads nowhere; \
                 name the port after a controller, service or export whose `links` has the link to this hub"
            ));
        }
    }
    all
}

fn warnings(status: &Status) -> Vec<String> {
    let mut all = status.warnings.clone();
    if status.log_lines_dropped_total > 0 {
        let lines = counted(status.log_lines_dropped_total, "line");
        let audit = status.audit_lines_dropped_total;
        all.push(format!("the log has lost {lines}, {audit} of the audit trail; check what reads the gateway's standard error"));
    }
    for ControllerStatus { name, traffic, .. } in &status.controllers {
        all.extend(traffic.warnings().iter().map(|warning| format!("controller {name} {warning}")));
    }
    all.extend(status.access.warnings.iter().cloned());
    all.extend(status.importer.iter().filter_map(|importer| importer.table_warning.clone()));
    all
}
