//! Which tables there are, and what is in them.

use std::fmt::Display;

use super::table::{Advice, Cell, Section, State, Tone, ago, milliseconds};
use crate::config::Auth;
use crate::controller::upstream::{CandidateStatus, Eligibility, HealthState};
use crate::link::SessionStatus;
use crate::service::TargetState;
use crate::status::Status;

const REFUSALS_SHOWN: usize = 20;

/// Those that have something to show.
pub fn sections(status: &Status) -> Vec<Section> {
    let all = [
        controllers,
        addresses,
        consumers,
        lost_access,
        unadmitted,
        migrations,
        services,
        links,
        sites,
        findings,
        refusals,
        listeners,
    ];
    all.into_iter().map(|section| section(status)).filter(|section| !section.rows.is_empty()).collect()
}

fn section(
    title: &'static str,
    columns: &'static [&'static str],
    rows: impl Iterator<Item = Vec<Cell>>,
) -> Section {
    Section { title, columns, rows: rows.collect(), advice: Vec::new() }
}

fn controllers(status: &Status) -> Section {
    let rows = status.controllers.iter().map(|controller| {
        vec![
            Cell::text(&controller.name),
            Cell::State(State::of_health(controller.upstream.healthy)),
            Cell::text(match controller.auth {
                Auth::Enforce => "enforce",
                Auth::Observe => "observe",
                Auth::Off => "off",
            }),
            Cell::code(joined(&controller.advertise)),
            Cell::code(joined(&controller.upstream.best)),
            Cell::text(controller.traffic.connections),
            Cell::text(controller.traffic.calls_total),
        ]
    });
    section(
        "Controllers",
        &["Controller", "State", "Auth", "Advertised", "Best address", "Connections", "Calls"],
        rows,
    )
}

fn addresses(status: &Status) -> Section {
    let all = || {
        status.controllers.iter().flat_map(|c| c.upstream.candidates.iter().map(move |address| (c, address)))
    };
    let rows = all().map(|(controller, address)| {
        let why = match (address.failed_stage, &address.error, &address.space) {
            (Some(stage), Some(error), _) => format!("{}: {error}", stage.as_str()),
            (.., Some(space)) => format!("{} ({space})", address.reason),
            _ if address.reason == address.source.as_str() => String::new(),
            _ => address.reason.clone(),
        };
        vec![
            Cell::text(&controller.name),
            Cell::code(address.label()),
            Cell::text(address.source.as_str()),
            Cell::text(joined(address.rank)),
            Cell::State(address_state(address)),
            Cell::History(address.history.clone()),
            Cell::text(milliseconds(address.round_trip_ms.filter(|_| address.is_healthy()))),
            Cell::text(why),
        ]
    });
    // An address that is left alone on purpose needs no remedy while another one works.
    let failing = all().filter(|(c, address)| !c.upstream.healthy || address.verdict != Eligibility::Never);
    let advice = failing.filter_map(|(_, address)| {
        Some(Advice { text: format!("{}: {}", address.label(), address.remedy.as_ref()?), snippet: None })
    });
    let columns = &["Controller", "Address", "Source", "Rank", "State", "Checks", "Round trip", "Why"];
    Section { advice: advice.collect(), ..section("Controller addresses", columns, rows) }
}

pub fn address_state(address: &CandidateStatus) -> State {
    match (address.verdict, address.health) {
        (Eligibility::Never, _) => State("never dialled", Tone::Idle),
        (Eligibility::Skipped, _) => State("skipped", Tone::Doubtful),
        (_, None | Some(HealthState::Unknown)) => State("unchecked", Tone::Doubtful),
        _ => State::of_health(address.is_healthy()),
    }
}

fn consumers(status: &Status) -> Section {
    let rows = status.controllers.iter().flat_map(|controller| {
        controller.traffic.consumers.iter().map(|live| {
            vec![
                Cell::text(&controller.name),
                Cell::code(joined(live.consumer.offer)),
                Cell::code(joined(&live.consumer.grant)),
                Cell::text(joined(&live.consumer.user)),
                Cell::code(live.consumer.source),
                Cell::text(live.connections),
                Cell::text(ago(status, live.last_activity)),
                Cell::text(joined(&live.consumer.label)),
            ]
        })
    });
    section("Consumers", &["Controller", "Offer", "Grant", "User", "From", "Open", "Active", "Label"], rows)
}

fn lost_access(status: &Status) -> Section {
    let rows = status.controllers.iter().flat_map(|controller| {
        controller.traffic.lost_access.iter().map(|refused| {
            vec![
                Cell::text(&controller.name),
                Cell::code(joined(refused.consumer.offer)),
                Cell::text(joined(&refused.consumer.user)),
                Cell::code(refused.consumer.source),
                Cell::text(ago(status, refused.last_seen)),
            ]
        })
    });
    let text = "The controller no longer lets these users consume these offers, so Juju stops their relations. \
                If that is not meant, run `juju grant USER consume OFFER`.";
    Section {
        advice: vec![Advice { text: text.into(), snippet: None }],
        ..section("Refused by the controller", &["Controller", "Offer", "User", "From", "Last seen"], rows)
    }
}

fn migrations(status: &Status) -> Section {
    let all =
        || status.controllers.iter().flat_map(|c| c.traffic.migrations.iter().map(move |moved| (c, moved)));
    let rows = all().map(|(from, moved)| {
        vec![
            Cell::code(moved.model),
            Cell::text(&from.name),
            Cell::text(&moved.to),
            Cell::text(joined(&moved.lacks)),
        ]
    });
    let advice = all().map(|(_, moved)| Advice {
        text: format!("For model {}, set these under [controllers.{}]:", moved.model, moved.to),
        snippet: Some(moved.lines.clone()),
    });
    Section {
        advice: advice.collect(),
        ..section("Migrated models", &["Model", "From", "To", "Lacks"], rows)
    }
}

fn unadmitted(status: &Status) -> Section {
    let rows = status.controllers.iter().flat_map(|controller| {
        controller.traffic.unadmitted.iter().map(|macaroon| {
            vec![
                Cell::text(&controller.name),
                Cell::code(&macaroon.fingerprint),
                Cell::code(macaroon.offer),
                Cell::code(macaroon.source),
                Cell::text(ago(status, macaroon.last_seen)),
                Cell::text(&macaroon.user),
            ]
        })
    });
    let text =
        "Nothing vouches for these claims. Run `cmr-gateway admit FINGERPRINT` for each that you recognise.";
    let columns = &["Controller", "Fingerprint", "Offer", "From", "Last seen", "User"];
    Section {
        advice: vec![Advice { text: text.into(), snippet: None }],
        ..section("Still to be admitted", columns, rows)
    }
}

fn services(status: &Status) -> Section {
    let rows = status.services.iter().flat_map(|service| {
        service.targets.iter().map(|target| {
            vec![
                Cell::text(&service.name),
                Cell::code(&service.advertise),
                Cell::code(target.configured.label(target.address.map(|address| address.ip()))),
                Cell::State(target_state(target.state)),
                Cell::text(target.connections),
                Cell::text(joined(&target.detail)),
            ]
        })
    });
    section("Services", &["Service", "Advertised", "Target", "State", "Connections", "Why"], rows)
}

pub fn target_state(state: TargetState) -> State {
    match state {
        TargetState::Healthy => State::of_health(true),
        TargetState::Unhealthy => State::of_health(false),
        TargetState::Unchecked => State("unchecked", Tone::Doubtful),
        TargetState::Unresolved => State("unresolved", Tone::Bad),
        TargetState::Refused => State("never dialled", Tone::Idle),
    }
}

fn links(status: &Status) -> Section {
    let rows = status.links.iter().flat_map(|link| {
        link.hubs.iter().map(|hub| {
            let mut row = vec![Cell::text(&link.name), Cell::text(&link.site), Cell::code(&hub.address)];
            row.extend(session_cells(status, hub.session.as_ref()));
            row.push(Cell::text(joined(&hub.error)));
            row
        })
    });
    section("Links", &["Link", "As site", "Hub", "State", "Since", "Round trip", "Streams", "Why"], rows)
}

fn sites(status: &Status) -> Section {
    let mut rows = Vec::new();
    for site in status.hub.iter().flat_map(|hub| &hub.sites) {
        let ports = joined(site.ports.iter().map(|port| format!("{} on {}", port.target, port.listen)));
        let unlinked = site.links.is_empty().then_some(None);
        for link in site.links.iter().map(Some).chain(unlinked) {
            let mut row =
                vec![Cell::text(&site.name), Cell::text(&ports), Cell::code(joined(link.map(|l| l.source)))];
            row.extend(session_cells(status, link.map(|link| &link.session)));
            row.push(link.map_or(Cell::text(joined(&site.last_error)), |link| Cell::code(&link.token_id)));
            rows.push(row);
        }
    }
    let columns = &["Site", "Ports", "From", "State", "Since", "Round trip", "Streams", "Token, or why"];
    section("Sites", columns, rows.into_iter())
}

fn session_cells(status: &Status, session: Option<&SessionStatus>) -> [Cell; 4] {
    [
        Cell::State(link_state(session)),
        Cell::text(joined(session.map(|session| ago(status, session.since)))),
        Cell::text(milliseconds(session.and_then(|session| session.round_trip_ms))),
        Cell::text(joined(session.map(|session| session.streams))),
    ]
}

pub fn link_state(session: Option<&SessionStatus>) -> State {
    match session {
        None => State("down", Tone::Bad),
        Some(session) if !session.responsive => State("silent", Tone::Doubtful),
        Some(session) if session.peer_draining => State("draining", Tone::Doubtful),
        Some(_) => State("up", Tone::Good),
    }
}

fn findings(status: &Status) -> Section {
    let numbered = || (1..).zip(&status.findings);
    let rows = numbered().map(|(number, finding)| {
        vec![
            Cell::text(number),
            Cell::text(&finding.controller),
            Cell::code(finding.offer),
            Cell::text(ago(status, finding.last_seen)),
            Cell::text(&finding.summary),
        ]
    });
    let advice = numbered().map(|(number, finding)| Advice {
        text: format!("Finding {number}: {}", finding.remedy),
        snippet: finding.snippet.clone(),
    });
    let columns = &["#", "Controller", "Offer", "Last seen", "Finding"];
    Section { advice: advice.collect(), ..section("Findings in relation data", columns, rows) }
}

fn refusals(status: &Status) -> Section {
    let rows = status.recent_refusals.iter().take(REFUSALS_SHOWN).map(|refusal| {
        vec![
            Cell::text(ago(status, refusal.last_seen)),
            Cell::text(refusal.count),
            Cell::text(&refusal.at),
            Cell::code(joined(refusal.source)),
            Cell::code(&refusal.reason),
            Cell::text(&refusal.detail),
        ]
    });
    section("Recent refusals", &["Last seen", "Times", "At", "From", "Reason", "Detail"], rows)
}

fn listeners(status: &Status) -> Section {
    let rows = status.listeners.iter().map(|listener| {
        vec![Cell::code(listener.address), Cell::text(&listener.role), Cell::text(&listener.name)]
    });
    section("Listeners", &["Address", "Role", "Name"], rows)
}

/// Also turns an `Option` into its text or nothing.
fn joined<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
