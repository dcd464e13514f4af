//! Which tables a status has, and what is in them.

pub use super::findings::findings;
use super::link_ends::{self, EndKind};
use super::model::{ControllerStatus, Status};
use super::problems::Assessment;
use super::table::{Cell, State, Table, Tone, code, joined, milliseconds, text};
use crate::config::Auth;
use crate::controller::UnadmittedStatus;
use crate::controller::upstream::{AddressOrigin, CandidateStatus, Eligibility};
use crate::dial::{HealthState, Stage};
use crate::juju::OfferUuid;
use crate::service::TargetState;

const REFUSALS_SHOWN: usize = 20;

/// Those that have something to show, and first those that show something wrong.
pub fn all(status: &Status) -> impl Iterator<Item = Table> {
    let all: [fn(&Status) -> Table; _] = [
        controllers,
        |status| addresses(&status.controllers),
        consumers,
        lost_access,
        unadmitted,
        migrations,
        services,
        |status| link_ends::table(status, EndKind::EXPORT),
        |status| link_ends::table(status, EndKind::IMPORT),
        importer,
        imported_services,
        |status| link_ends::table(status, EndKind::LINK),
        |status| link_ends::table(status, EndKind::SITE),
        findings,
        refusals,
        credentials,
        listeners,
    ];
    let mut tables = all.map(|section| section(status));
    tables.sort_by_key(Table::tone);
    tables.into_iter().filter(|table| !table.rows.is_empty())
}

/// The gateway's state, and the line that follows it.
pub fn headline(status: &Status, assessment: &Assessment) -> (State, String) {
    let health = State::of_health(assessment.problems.is_empty());
    let state = if status.draining { State("draining", Tone::Doubtful) } else { health };
    let uptime = time_since(status, status.started);
    (state, format!("version {}, gateway id {}, up for {uptime}", status.version, status.gateway_id))
}

fn controllers(status: &Status) -> Table {
    Table::new("Controllers", &status.controllers, |controller| {
        let auth = match controller.auth {
            Auth::Enforce => "enforce",
            Auth::Observe => "observe",
            Auth::Off => "off",
        };
        [
            ("Controller", text(&controller.name)),
            ("State", Cell::State(State::of_health(controller.upstream.healthy))),
            ("Auth", text(auth)),
            ("Advertised", code(joined(&controller.advertise))),
            ("Best address", code(joined(&controller.upstream.best))),
            ("Connections", text(controller.traffic.connections)),
            ("Calls", text(controller.traffic.calls_total)),
        ]
    })
}

pub fn addresses(controllers: &[ControllerStatus]) -> Table {
    let all =
        controllers.iter().flat_map(|it| it.upstream.candidates.iter().map(move |address| (it, address)));
    let all = Vec::from_iter(all);
    let advice = all.iter().filter_map(|(controller, address)| {
        // A learned address that is never dialled needs no remedy while another one works.
        let is_unused = address.verdict == Eligibility::Never && address.source == AddressOrigin::Learned;
        let remedy = address.remedy.as_ref().filter(|_| !(is_unused && controller.upstream.healthy))?;
        Some((format!("{}: {remedy}", address.label()), None))
    });
    Table::new("Controller addresses", &all, |(controller, address)| {
        [
            ("Controller", text(&controller.name)),
            ("Address", code(address.label())),
            ("Source", text(address.source.as_str())),
            ("Rank", text(joined(address.rank))),
            ("State", Cell::State(address_state(address))),
            ("Checks", Cell::History(address.history.clone())),
            ("Round trip", text(milliseconds(address.round_trip_ms.filter(|_| address.is_healthy())))),
            ("Why", text(address_reason(address))),
        ]
    })
    .with_advice(advice)
}

fn address_reason(address: &CandidateStatus) -> String {
    let reason = match address.verdict {
        Eligibility::Eligible => address.reason.clone(),
        verdict => format!("{}: {}", verdict.as_str(), address.reason),
    };
    match (address.failed_stage.map(Stage::as_str), &address.error, &address.space) {
        (Some(stage), Some(error), _) => format!("failed at {stage}: {error}"),
        (.., Some(space)) => format!("{reason} ({space})"),
        _ if reason == address.source.as_str() => String::new(),
        _ => reason,
    }
}

pub fn address_state(address: &CandidateStatus) -> State {
    match (address.verdict, address.health) {
        (Eligibility::Never, _) => State("never dialled", Tone::Idle),
        (Eligibility::Skipped, _) => State("skipped", Tone::Doubtful),
        (_, None | Some(HealthState::Unknown)) => State("unchecked", Tone::Doubtful),
        _ => State::of_health(address.is_healthy()),
    }
}

fn consumers(status: &Status) -> Table {
    Table::new("Consumers", status.per_controller(|c| &c.traffic.consumers), |(controller, live)| {
        [
            ("Label", text(joined(&live.consumer.label))),
            ("Controller", text(&controller.name)),
            ("Offer", offer(&live.consumer.offer_url, live.consumer.offer)),
            ("Grant", code(joined(&live.consumer.grant))),
            ("User", text(joined(&live.consumer.user))),
            ("From", code(live.consumer.source)),
            ("Open", text(live.connections)),
            ("Active", text(ago(status, live.last_activity))),
        ]
    })
}

fn lost_access(status: &Status) -> Table {
    let advice = "The controller no longer lets these users consume these offers, so Juju stops their relations. \
                  If that is not meant, run `juju grant USER consume OFFER`.";
    let all = status.per_controller(|controller| &controller.traffic.lost_access);
    Table::new("Refused by the controller", all, |(controller, refused)| {
        [
            ("Controller", text(&controller.name)),
            ("Offer", offer(&refused.consumer.offer_url, refused.consumer.offer)),
            ("User", text(joined(&refused.consumer.user))),
            ("From", code(refused.consumer.source)),
            ("Last seen", text(ago(status, refused.last_seen))),
        ]
    })
    .with_advice([(advice.into(), None)])
}

pub fn unadmitted(status: &Status) -> Table {
    let advice =
        "Nothing vouches for these claims. Run `cmr-gateway admit FINGERPRINT` for each that you recognise.";
    let all = status.per_controller::<UnadmittedStatus>(|controller| &controller.traffic.unadmitted);
    Table::new("Still to be admitted", all, |(controller, macaroon)| {
        [
            ("Controller", text(&controller.name)),
            ("Fingerprint", code(&macaroon.fingerprint)),
            ("Offer", offer(&macaroon.offer_url, Some(macaroon.offer))),
            ("From", code(macaroon.source)),
            ("Last seen", text(ago(status, macaroon.last_seen))),
            ("User", text(&macaroon.user)),
        ]
    })
    .with_advice([(advice.into(), None)])
}

fn migrations(status: &Status) -> Table {
    let all = status.per_controller(|controller| &controller.traffic.migrations);
    let table = Table::new("Migrated models", &all, |(from, moved)| {
        [
            ("Model", code(moved.model)),
            ("From", text(&from.name)),
            ("To", text(&moved.to)),
            ("Lacks", text(joined(&moved.lacks))),
        ]
    });
    Table { needs_snippets: true, ..table }.with_advice(all.iter().map(|(_, moved)| {
        let advice = format!("For model {}, set these under [controllers.{}]:", moved.model, moved.to);
        (advice, Some(moved.lines.clone()))
    }))
}

fn services(status: &Status) -> Table {
    let all = status.services.iter().flat_map(|service| service.targets.iter().map(move |t| (service, t)));
    Table::new("Services", all, |(service, target)| {
        [
            ("Service", text(&service.name)),
            ("Advertised", code(&service.advertise)),
            ("Target", code(target.configured.label(target.address.map(|address| address.ip())))),
            ("State", Cell::State(target_state(target.state))),
            ("Connections", text(target.connections)),
            ("Why", text(joined(&target.detail))),
        ]
    })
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

fn importer(status: &Status) -> Table {
    Table::new(
        "Imported names",
        status.importer.iter().filter(|importer| importer.dns_listen.is_some()),
        |importer| {
            let answers = importer.dns_answers;
            [
                ("Pool", code(importer.pool)),
                ("In use", text(format!("{} of {}", importer.names, importer.capacity))),
                ("Answered", text(answers.noerror)),
                ("No such name", text(answers.nxdomain)),
                ("Failed", text(answers.servfail)),
                ("Refused", text(answers.refused)),
            ]
        },
    )
}

fn imported_services(status: &Status) -> Table {
    Table::new("Imported Services", status.kubernetes_importer.iter().flat_map(|it| &it.names), |name| {
        [
            ("Import", text(&name.import)),
            ("Host", code(&name.host)),
            ("ClusterIP", code(joined(name.cluster_ip))),
            ("Ports", text(joined(name.ports.iter().map(|(port, own)| format!("{port} at {own}"))))),
        ]
    })
}

fn refusals(status: &Status) -> Table {
    Table::new("Recent refusals", status.recent_refusals.iter().take(REFUSALS_SHOWN), |refusal| {
        [
            ("Last seen", text(ago(status, refusal.last_seen))),
            ("Times", text(refusal.count)),
            ("At", text(&refusal.at)),
            ("From", code(joined(refusal.source))),
            ("Reason", code(&refusal.reason)),
            ("Detail", text(&refusal.detail)),
        ]
    })
}

fn credentials(status: &Status) -> Table {
    super::credentials::table("Credentials", &status.credentials, status.time)
}

/// An offer has no known URL until a grant has named it.
pub(super) fn offer(url: &Option<String>, uuid: Option<OfferUuid>) -> Cell {
    code(url.clone().unwrap_or_else(|| joined(uuid)))
}

fn listeners(status: &Status) -> Table {
    Table::new("Listeners", &status.listeners, |listener| {
        [("Address", code(listener.address)), ("Role", text(&listener.role)), ("Name", text(&listener.name))]
    })
}

pub(super) fn ago(status: &Status, time: u64) -> String {
    time_since(status, time) + " ago"
}

fn time_since(status: &Status, time: u64) -> String {
    match status.time.saturating_sub(time) {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ 120..7_200 => format!("{} min", seconds / 60),
        seconds @ 7_200..172_800 => format!("{} h", seconds / 3_600),
        seconds => format!("{} days", seconds / 86_400),
    }
}
