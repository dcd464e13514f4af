//! What `doctor` found, as tables or as JSON.

use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};

use super::checks::Checks;
use super::tunnels;
use crate::cli::status::Answer;
use crate::link;
use crate::net::Host;
use crate::status::table::{Table, code, joined, text, write_messages};
use crate::status::{Assessment, ControllerStatus, Status, counted, sections};

const FORMAT_VERSION: u32 = 1;

pub fn write_tables(checks: &Checks, assessment: &Assessment, mut out: impl Write) -> io::Result<()> {
    let Checks { status, hubs, targets, .. } = checks;
    let hub_remedies = hubs.iter().flatten().filter_map(|hub| {
        Some((format!("{}: {}", hub_label(hub), hub.outcome.as_ref().err()?.remedy), None))
    });
    let target_remedies = targets.iter().flatten().filter_map(|target| {
        let label = target.configured.label(target.address.map(|address| address.ip()));
        Some((format!("{label}: {}", target.fault.as_ref()?.remedy), None))
    });
    // The columns that are left out need a running gateway.
    let tables = [
        sections::controllers(status).without_columns(&["Connections", "Calls"]),
        sections::addresses(status).without_columns(&["Checks"]),
        sections::services(status).without_columns(&["Connections"]).with_advice(target_remedies),
        sections::links(status)
            .without_columns(&["Since", "Round trip", "Streams"])
            .with_advice(hub_remedies),
        tunnels::table(&checks.tunnels),
        versions(checks),
        advertised(checks),
        certificates(status),
    ];
    tables.iter().try_for_each(|table| table.write(&mut out))?;
    for answer in &checks.gateways {
        let Some(live) = answer.status() else { continue };
        for table in [sections::findings(live), sections::unadmitted(live)] {
            Table { title: format!("{}, from {}", table.title, answer.endpoint), ..table }.write(&mut out)?;
        }
    }
    let Assessment { problems, warnings, notes } = assessment;
    writeln!(out)?;
    for (kind, messages) in [("note", notes), ("warning", warnings), ("problem", problems)] {
        write_messages(&mut out, kind, messages)?;
    }
    let [problems, warnings] = [problems, warnings].map(|list| list.len() as u64);
    writeln!(out, "{}, {}.", counted(problems, "problem"), counted(warnings, "warning"))
}

fn versions(checks: &Checks) -> Table {
    let controllers =
        checks.status.controllers.iter().filter_map(|ControllerStatus { name, uuid, upstream, .. }| {
            let version = upstream.candidates.iter().find_map(|address| address.server_version.as_ref())?;
            Some((format!("controller {name}"), format!("Juju {version}"), format!("uuid {uuid}")))
        });
    let hubs = checks.hubs.iter().flatten().filter_map(|hub| {
        let accepted = hub.outcome.as_ref().ok()?;
        let ports = format!("ports for [{}]", joined(&accepted.targets));
        Some((format!("hub {}", hub_label(hub)), accepted.hub_version.clone(), ports))
    });
    Table::new("Who answered", controllers.chain(hubs), |(peer, version, detail)| {
        [("Peer", text(peer)), ("Version", text(version)), ("Detail", text(detail))]
    })
}

fn advertised(checks: &Checks) -> Table {
    Table::new("Advertised addresses", &checks.advertised, |found| {
        let detail = joined(found.detail.as_ref().map(|detail| format!(": {detail}")));
        [
            ("Address", code(found.address.label(found.ip))),
            ("For", text(format!("{} {}", found.kind, found.name))),
            ("Check", text(format!("{}{detail}", found.outcome.words()))),
        ]
    })
}

fn certificates(status: &Status) -> Table {
    let configured = status.certificates.iter().map(|found| (found.to_string(), found.expires));
    let served = status.controllers.iter().filter_map(|controller| {
        Some((format!("served by controller {}", controller.name), controller.certificate_expiry()?))
    });
    Table::new("Certificates", configured.chain(served), |(what, expires)| {
        let date = time::OffsetDateTime::from(UNIX_EPOCH + Duration::from_secs(expires)).date();
        [("Certificate", text(what)), ("Expires", text(date))]
    })
}

fn hub_label(link::Diagnosis { hub, address, .. }: &link::Diagnosis) -> String {
    hub.label(if let Host::Ip(ip) = address.host { Some(ip) } else { None })
}

pub fn json(checks: &Checks, Assessment { problems, warnings, notes }: &Assessment) -> Value {
    let status = &checks.status;
    let controllers = status.controllers.iter().map(|ControllerStatus { name, uuid, upstream, .. }| {
        json!({
            "name": name, "uuid": uuid, "healthy": upstream.healthy,
            "candidates": upstream.candidates, "cache_warning": upstream.cache_warning,
        })
    });
    let links = status.links.iter().zip(&checks.hubs).map(|(link, hubs)| {
        let (without_port, hubs) =
            (checks.without_port(link, hubs), Value::from_iter(hubs.iter().map(hub_json)));
        json!({ "name": link.name, "healthy": link.is_up(), "hubs": hubs, "without_port": without_port })
    });
    let services = (status.services.iter().zip(&checks.targets)).map(
        |(service, targets)| json!({ "name": service.name, "healthy": service.healthy, "targets": targets }),
    );
    let tunnels = |kind| Vec::from_iter(checks.tunnels.iter().filter(|tunnel| tunnel.kind == kind));
    json!({
        "format_version": FORMAT_VERSION, "healthy": problems.is_empty(),
        "problems": problems, "warnings": warnings, "notes": notes,
        "controllers": Value::from_iter(controllers),
        "links": Value::from_iter(links),
        "services": Value::from_iter(services),
        "imports": tunnels("import"),
        "exports": tunnels("export"),
        "advertised": checks.advertised,
        "certificates": status.certificates,
        "gateways": Value::from_iter(checks.gateways.iter().map(gateway_json)),
    })
}

fn hub_json(hub: &link::Diagnosis) -> Value {
    let (accepted, failure) = (hub.outcome.as_ref().ok(), hub.outcome.as_ref().err());
    json!({
        "address": hub_label(hub),
        "version": accepted.map(|accepted| &accepted.hub_version),
        "targets": accepted.map_or(&[][..], |accepted| &accepted.targets),
        "failed_stage": failure.map(|failure| failure.stage),
        "error": failure.map(|failure| &failure.error),
        "remedy": failure.map(|failure| &failure.remedy),
    })
}

fn gateway_json(answer: &Answer) -> Value {
    let empty = Status::default();
    let status = answer.status().unwrap_or(&empty);
    let unadmitted =
        status.per_controller(|c| &c.traffic.unadmitted).into_iter().map(|(controller, seen)| {
            let mut entry = json!(seen);
            entry["controller"] = json!(controller.name);
            entry
        });
    json!({
        "admin": answer.endpoint.to_string(),
        "running": answer.is_running(),
        "error": answer.result.as_ref().err().map(ToString::to_string),
        "reload_error": status.reload.error,
        "findings": status.findings,
        "unadmitted": Value::from_iter(unadmitted),
    })
}
