//! A report as tables for a terminal.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use tabwriter::TabWriter;

use super::report::{ControllerReport, GatewayReport, LinkReport, Report, ServiceReport};
use crate::controller::upstream::{Eligibility, Stage};
use crate::status::{counted, milliseconds};
use crate::text::printable;

pub fn write(report: &Report, out: impl Write) -> io::Result<()> {
    let mut page = Page::default();
    report.controllers.iter().for_each(|found| controller(&mut page, found));
    report.links.iter().for_each(|found| link(&mut page, found));
    report.services.iter().for_each(|found| service(&mut page, found));
    advertised(&mut page, report);
    certificates(&mut page, report);
    report.gateways.iter().for_each(|found| gateway(&mut page, found));
    conclusion(&mut page, report);

    let mut out = TabWriter::new(out).padding(2);
    writeln!(out, "{}", page.0.join("\n").trim_start())?;
    out.flush()
}

fn controller(page: &mut Page, report: &ControllerReport) {
    let columns = ["ADDRESS", "SOURCE", "SCOPE", "SPACE", "VERDICT", "CHECK", "ROUND TRIP"];
    let rows = report.found.candidates.iter().map(|candidate| {
        let verdict = match (candidate.rank, candidate.verdict) {
            (Some(rank), _) => format!("rank {rank}"),
            (None, Eligibility::Never) => format!("never: {}", candidate.reason),
            (None, verdict) => format!("{}: {}", verdict.as_str(), candidate.reason),
        };
        [
            candidate.label(),
            candidate.source.as_str().to_owned(),
            shown(candidate.scope.map(|scope| scope.as_str())),
            shown(candidate.space.as_ref()),
            verdict,
            check(candidate.is_healthy(), candidate.failed_stage.map(Stage::as_str)),
            milliseconds(candidate.round_trip_ms),
        ]
    });
    let version = report.found.candidates.iter().find_map(|candidate| candidate.server_version.as_ref());
    let version = version.map(|version| format!(", Juju {version}")).unwrap_or_default();
    page.table(&format!("Controller {} ({}{version})", report.name, report.uuid), columns, rows);
    for candidate in report.needing_remedy() {
        let what = candidate.error.as_ref().unwrap_or(&candidate.reason);
        page.advice(&candidate.label(), what, candidate.remedy.as_deref().unwrap_or_default());
    }
}

fn link(page: &mut Page, report: &LinkReport) {
    let rows = report.hubs.iter().map(|hub| {
        let check = check(hub.error.is_none(), hub.failed_stage);
        [hub.address.clone(), check, shown(hub.version.as_ref()), hub.targets.join(", ")]
    });
    page.table(&format!("Link {}", report.name), ["HUB", "CHECK", "VERSION", "PORTS FOR"], rows);
    for hub in &report.hubs {
        if let (Some(error), Some(remedy)) = (&hub.error, hub.remedy) {
            page.advice(&hub.address, error, remedy);
        }
    }
}

fn service(page: &mut Page, report: &ServiceReport) {
    let targets = || report.targets.iter().map(|t| (t.configured.label(t.address.map(|a| a.ip())), &t.fault));
    let rows =
        targets().map(|(label, fault)| [label, if fault.is_none() { "ok" } else { "failed" }.to_owned()]);
    page.table(&format!("Service {}", report.name), ["TARGET", "CHECK"], rows);
    for (label, fault) in targets() {
        if let Some(fault) = fault {
            page.advice(&label, &fault.detail, &fault.remedy);
        }
    }
}

fn advertised(page: &mut Page, report: &Report) {
    let rows = report.advertised.iter().map(|found| {
        let detail = found.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
        let owner = format!("{} {}", found.kind, found.name);
        [found.address.label(found.ip), owner, format!("{}{detail}", found.outcome.words())]
    });
    page.table("Advertised addresses", ["ADDRESS", "FOR", "CHECK"], rows);
}

fn certificates(page: &mut Page, report: &Report) {
    let configured =
        report.certificates.iter().map(|certificate| (certificate.to_string(), certificate.expires));
    let served = report.controllers.iter().filter_map(|controller| {
        Some((format!("served by controller {}", controller.name), controller.certificate_expiry()?))
    });
    let rows = configured.chain(served).map(|(what, expires)| [what, date(expires)]);
    page.table("Certificates", ["CERTIFICATE", "EXPIRES"], rows);
}

fn gateway(page: &mut Page, report: &GatewayReport) {
    if !report.findings.is_empty() {
        page.heading(&format!("Findings in relation data, from {}", report.admin));
    }
    for finding in &report.findings {
        page.advice(
            &format!("{}, offer {}", finding.controller, finding.offer),
            &finding.summary,
            &finding.remedy,
        );
        finding.snippet.iter().flat_map(|snippet| snippet.lines()).for_each(|line| page.line(6, line));
    }
    let rows = report.unadmitted.iter().map(|found| {
        let seen = &found.macaroon;
        let (offer, source) = (seen.offer.to_string(), seen.source.to_string());
        [seen.fingerprint.clone(), found.controller.clone(), offer, seen.user.clone(), source]
    });
    let columns = ["FINGERPRINT", "CONTROLLER", "OFFER", "USER", "FROM"];
    page.table(&format!("Macaroons still to be admitted, from {}", report.admin), columns, rows);
    if !report.unadmitted.is_empty() {
        page.line(
            2,
            "* Callers make these claims. For each that you recognise: cmr-gateway admit FINGERPRINT",
        );
    }
}

fn conclusion(page: &mut Page, report: &Report) {
    page.0.push(String::new());
    for (kind, messages) in
        [("note", &report.notes), ("warning", &report.warnings), ("problem", &report.problems)]
    {
        for message in messages {
            format!("{kind}: {message}").lines().for_each(|line| page.line(0, line));
        }
    }
    let [problems, warnings] = [&report.problems, &report.warnings].map(|list| list.len() as u64);
    page.line(0, &format!("{}, {}.", counted(problems, "problem"), counted(warnings, "warning")));
}

/// Lines, in which any text that a peer may have chosen is already printable.
#[derive(Default)]
struct Page(Vec<String>);

impl Page {
    fn heading(&mut self, title: &str) {
        self.0.extend([String::new(), printable(title)]);
    }

    fn line(&mut self, indent: usize, text: &str) {
        self.0.push(" ".repeat(indent) + &printable(text));
    }

    /// A table with no rows is left out.
    fn table<const N: usize>(
        &mut self,
        title: &str,
        columns: [&str; N],
        rows: impl Iterator<Item = [String; N]>,
    ) {
        let cell = |text: String| if text.is_empty() { "-".to_owned() } else { printable(&text) };
        let rows: Vec<String> = rows.map(|row| format!("  {}", row.map(cell).join("\t"))).collect();
        if !rows.is_empty() {
            self.heading(title);
            self.0.push(format!("  {}", columns.join("\t")));
            self.0.extend(rows);
        }
    }

    fn advice(&mut self, subject: &str, what: &str, remedy: &str) {
        self.line(2, &format!("* {subject}: {what}"));
        self.line(4, remedy);
    }
}

fn check(passed: bool, failed_stage: Option<&str>) -> String {
    if passed { "ok".to_owned() } else { shown(failed_stage.map(|stage| format!("failed at {stage}"))) }
}

fn shown(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn date(seconds: u64) -> String {
    time::OffsetDateTime::from(UNIX_EPOCH + Duration::from_secs(seconds)).date().to_string()
}
