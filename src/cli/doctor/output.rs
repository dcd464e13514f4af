//! What `doctor` found, as tables or as JSON.

use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};

use super::advertise;
use super::checks::{Checked, Checks};
use crate::cli::gateways::Answer;
use crate::dial::Check;
use crate::status::table::{Cell, State, Table, Tone, code, joined, text, write_messages};
use crate::status::{Assessment, ControllerStatus, Status, counted, sections};

const FORMAT_VERSION: u32 = 1;

pub fn write_tables(checks: &Checks, assessment: &Assessment, mut out: impl Write) -> io::Result<()> {
    // One check of each address makes no history.
    let addresses = sections::addresses(&checks.controllers).without_columns(&["Checks"]);
    let tables = [addresses, dialled(checks), versions(checks), advertised(checks), certificates(checks)];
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

fn rows<'a>(all: impl IntoIterator<Item = &'a Checked>) -> impl Iterator<Item = (String, &'a Check)> {
    all.into_iter()
        .flat_map(|it| it.checks.iter().map(move |check| (format!("{} {}", it.kind, it.name), check)))
}

fn dialled(checks: &Checks) -> Table {
    let remedy =
        |(_, check): (_, &Check)| Some((format!("{}: {}", check.label(), check.remedy.as_ref()?), None));
    Table::new("Services, links, imports and exports", rows(checks.dialled()), |(name, check)| {
        let state = if check.has_passed() { State("passed", Tone::Good) } else { State("failed", Tone::Bad) };
        [
            ("Name", text(name)),
            ("Stage", text(check.stage)),
            ("Subject", code(check.label())),
            ("State", Cell::State(state)),
            ("Why", text(joined(&check.detail))),
        ]
    })
    .with_advice(rows(checks.dialled()).filter_map(remedy))
}

fn versions(checks: &Checks) -> Table {
    let controllers =
        checks.controllers.iter().filter_map(|ControllerStatus { name, uuid, upstream, .. }| {
            let version = upstream.candidates.iter().find_map(|address| address.server_version.as_ref())?;
            Some((format!("controller {name}"), format!("Juju {version}"), format!("uuid {uuid}")))
        });
    let hubs = checks.links.iter().flat_map(|(link, _)| &link.checks).filter_map(|hub| {
        let (version, targets) = hub.answer.as_ref()?;
        Some((format!("hub {}", hub.label()), version.clone(), format!("ports for [{}]", joined(targets))))
    });
    Table::new("Who answered", controllers.chain(hubs), |(peer, version, detail)| {
        [("Peer", text(peer)), ("Version", text(version)), ("Detail", text(detail))]
    })
}

fn advertised(checks: &Checks) -> Table {
    Table::new("Advertised addresses", rows(&checks.advertised), |(name, check)| {
        let detail = joined(check.detail.as_ref().map(|detail| format!(": {detail}")));
        let outcome = format!("{}{detail}", advertise::outcome(check).1);
        [("Address", code(check.label())), ("For", text(name)), ("Check", text(outcome))]
    })
}

fn certificates(checks: &Checks) -> Table {
    let configured = checks.certificates.iter().map(|found| (found.to_string(), found.expires));
    let served = checks.controllers.iter().filter_map(|controller| {
        Some((format!("served by controller {}", controller.name), controller.certificate_expiry()?))
    });
    Table::new("Certificates", configured.chain(served), |(what, expires)| {
        let date = time::OffsetDateTime::from(UNIX_EPOCH + Duration::from_secs(expires)).date();
        [("Certificate", text(what)), ("Expires", text(date))]
    })
}

pub fn json(checks: &Checks, Assessment { problems, warnings, notes }: &Assessment) -> Value {
    let controllers = checks.controllers.iter().map(|ControllerStatus { name, uuid, upstream, .. }| {
        json!({
            "name": name, "uuid": uuid, "healthy": upstream.healthy,
            "candidates": upstream.candidates, "cache_warning": upstream.cache_warning,
        })
    });
    let entry = |it: &Checked, list: &str, item: fn(&Check) -> Value| json!({ "name": it.name, "healthy": it.is_healthy(), list: Value::from_iter(it.checks.iter().map(item)) });
    let links = checks.links.iter().map(|(link, without_port)| {
        let mut link = entry(link, "hubs", hub_json);
        link["without_port"] = json!(without_port);
        link
    });
    let tunnels = |kind| {
        Value::from_iter(
            checks.tunnels.iter().filter(|it| it.kind == kind).map(|it| entry(it, "stages", stage_json)),
        )
    };
    let advertised = checks.advertised.iter().flat_map(|it| it.checks.iter().map(move |check| (it, check)));
    let advertised = advertised.map(|(it, check)| {
        json!({
            "kind": it.kind, "name": it.name, "address": check.subject, "ip": check.address.map(|to| to.ip()),
            "outcome": advertise::outcome(check).0, "detail": check.detail,
        })
    });
    json!({
        "format_version": FORMAT_VERSION, "healthy": problems.is_empty(),
        "problems": problems, "warnings": warnings, "notes": notes,
        "controllers": Value::from_iter(controllers),
        "links": Value::from_iter(links),
        "services": Value::from_iter(checks.services.iter().map(|it| entry(it, "targets", target_json))),
        "imports": tunnels("import"),
        "exports": tunnels("export"),
        "advertised": Value::from_iter(advertised),
        "certificates": checks.certificates,
        "gateways": Value::from_iter(checks.gateways.iter().map(gateway_json)),
    })
}

fn hub_json(check: &Check) -> Value {
    let (version, targets) = check.answer.clone().unzip();
    json!({
        "address": check.label(), "version": version, "targets": targets.unwrap_or_default(),
        "failed_stage": check.fault.map(|_| check.stage), "error": check.detail, "remedy": check.remedy,
    })
}

fn target_json(check: &Check) -> Value {
    let fault =
        check.fault.map(|cause| json!({ "cause": cause, "detail": check.detail, "remedy": check.remedy }));
    json!({ "configured": check.subject, "address": check.address, "fault": fault })
}

fn stage_json(check: &Check) -> Value {
    let subject = check.address.map_or(check.subject.clone(), |address| address.to_string());
    json!({ "stage": check.stage, "subject": subject, "error": check.detail, "remedy": check.remedy })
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
