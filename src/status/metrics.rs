//! The Prometheus view of a status. Label values are names from the configuration or fixed words.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeGaugeValue, EncodeMetric, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::Status;
use crate::controller::upstream::{CandidateStatus, Eligibility, HealthState};
use crate::link::{SessionStatus, Totals};
use crate::service::TargetState;

pub fn render(status: Status) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("cmr_gateway");
    registry.register_collector(Box::new(Snapshot(status)));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry)?;
    Ok(text)
}

#[derive(Debug)]
struct Snapshot(Status);

impl Collector for Snapshot {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let mut out = Output(encoder);
        [gateway, traffic, controllers, services, links, sites]
            .iter()
            .try_for_each(|part| part(&mut out, &self.0))
    }
}

fn gateway(out: &mut Output, status: &Status) -> fmt::Result {
    let whole = [(Labels::new(), status)];
    let identity = [(vec![("version", &*status.version), ("gateway_id", &*status.gateway_id)], ())];
    out.gauge("info", "Always 1", &identity, |()| 1)?;
    out.gauge("start_time_seconds", "When the process started", &whole, |status| status.started)?;
    out.flag("ready", "Whether it is listening and not draining", &whole, |status| !status.draining)?;
    out.counter("reloads", "Attempts to reload", &whole, |status| status.reload.attempts_total)?;
    out.counter("reload_failures", "Reloads that failed", &whole, |status| status.reload.failures_total)?;
    out.flag("last_reload_successful", "Whether the files on disk are in force", &whole, |s| {
        s.reload.error.is_none()
    })?;
    out.counter("log_lines_dropped", "Lines that the log's reader was too slow for", &whole, |status| {
        status.log_lines_dropped_total
    })?;

    let certificates = labelled(&status.certificates, |c| vec![("role", &c.role), ("name", &c.name)]);
    out.gauge("certificate_expiry_time_seconds", "When a certificate expires", &certificates, |c| c.expires)?;
    let refusals = labelled(&status.refusal_counts, |r| vec![("at", &r.at), ("reason", &r.reason)]);
    out.counter("refusals", "Connections, requests and calls refused", &refusals, |refusal| refusal.count)?;

    let mut findings = BTreeMap::<Labels, u64>::new();
    for finding in &status.findings {
        *findings
            .entry(vec![("controller", &finding.controller), ("kind", finding.kind.name())])
            .or_default() += 1;
    }
    out.gauge("findings", "Current findings in relation data", &Vec::from_iter(findings), |count| count)
}

fn traffic(out: &mut Output, status: &Status) -> fmt::Result {
    let all = status.controllers.iter().map(|c| (vec![("controller", &*c.name)], &c.traffic));
    let all = Vec::from_iter(all);
    out.gauge("open_connections", "Consumers' connections now", &all, |traffic| traffic.connections)?;
    out.counter("connections", "Consumers' connections", &all, |traffic| traffic.connections_total)?;
    out.counter("calls", "Calls from consumers", &all, |traffic| traffic.calls_total)?;
    out.counter("discharges", "Discharge requests", &all, |traffic| traffic.discharges_total)?;
    out.counter("discharge_failures", "Those that failed", &all, |traffic| traffic.discharge_failures_total)?;
    let results = split(&all, "result", &["renewed", "refused", "failed"]);
    out.counter("renewals", "Macaroons that the gateway tried to renew", &results, |(traffic, result)| {
        match result {
            "renewed" => traffic.renewals_total,
            "refused" => traffic.renewals_refused_total,
            _ => traffic.renewals_failed_total,
        }
    })?;
    out.counter("grants_issued", "Grants issued to logged-in users", &all, |traffic| {
        traffic.grants_issued_total
    })?;
    out.gauge("unadmitted_macaroons", "Seen with no grant", &all, |traffic| traffic.unadmitted.len())
}

fn controllers(out: &mut Output, status: &Status) -> fmt::Result {
    let all = labelled(&status.controllers, |controller| vec![("controller", &controller.name)]);
    out.flag("controller_healthy", "Whether it has a healthy address", &all, |c| c.upstream.healthy)?;
    let states = ["healthy", "unhealthy", "unchecked", "skipped", "never"];
    out.gauge(
        "controller_addresses",
        "Its candidate addresses",
        &split(&all, "state", &states),
        |(c, state)| c.upstream.candidates.iter().filter(|address| address_state(address) == state).count(),
    )?;
    let round_trips = all.iter().filter_map(|(labels, controller)| {
        let best = controller.upstream.candidates.iter().find(|address| address.is_healthy())?;
        Some((labels.clone(), best.round_trip_ms? / 1000.0))
    });
    out.gauge(
        "controller_round_trip_seconds",
        "To its best healthy address",
        &Vec::from_iter(round_trips),
        |s| s,
    )?;
    out.gauge("controller_warm_connections", "Opened ahead of need", &all, |c| c.upstream.warm_connections)?;
    out.counter("controller_opens", "Connections and discharges that reached it", &all, |c| {
        c.upstream.opened_total
    })?;
    out.counter("controller_failovers", "Opens that needed another address", &all, |c| {
        c.upstream.failovers_total
    })?;
    out.counter("controller_unreachable", "Times that no address served", &all, |c| {
        c.upstream.unreachable_total
    })?;
    out.counter("controller_checks", "Health checks", &all, |c| c.upstream.checks_total)?;
    out.counter("controller_check_failures", "Failed health checks", &all, |c| {
        c.upstream.failed_checks_total
    })?;
    out.counter("controller_health_changes", "Changes of an address's health", &all, |c| {
        c.upstream.health_changes_total
    })
}

fn address_state(address: &CandidateStatus) -> &'static str {
    match (address.verdict, address.health) {
        (Eligibility::Eligible, None | Some(HealthState::Unknown)) => "unchecked",
        (Eligibility::Eligible, Some(health)) => health.as_str(),
        (verdict, _) => verdict.as_str(),
    }
}

fn services(out: &mut Output, status: &Status) -> fmt::Result {
    let all = labelled(&status.services, |service| vec![("service", &service.name)]);
    out.flag("service_healthy", "Whether it has a healthy target", &all, |service| service.healthy)?;
    out.gauge("service_targets", "Its targets", &all, |service| service.targets.len())?;
    out.gauge("service_healthy_targets", "Its healthy targets", &all, |service| {
        service.targets.iter().filter(|target| target.state == TargetState::Healthy).count()
    })?;
    out.gauge("service_open_connections", "Callers connected now", &all, |service| service.connections)?;
    out.counter("service_connections", "Callers joined to a target", &all, |service| {
        service.connections_total
    })?;
    out.counter("service_failures", "Callers for whom no target answered", &all, |service| {
        service.failures_total
    })?;
    out.counter("service_received_bytes", "From callers", &all, |service| service.bytes_from_callers)?;
    out.counter("service_sent_bytes", "To callers", &all, |service| service.bytes_to_callers)
}

fn links(out: &mut Output, status: &Status) -> fmt::Result {
    let ends = status.links.iter().map(|link| {
        let sessions = link.hubs.iter().filter_map(|hub| hub.session.as_ref());
        (vec![("link", &*link.name)], End::new(sessions, link.totals))
    });
    link_ends(out, "link", &Vec::from_iter(ends))
}

fn sites(out: &mut Output, status: &Status) -> fmt::Result {
    let ends = status.hub.iter().flat_map(|hub| &hub.sites).map(|site| {
        (vec![("site", &*site.name)], End::new(site.links.iter().map(|link| &link.session), site.totals))
    });
    link_ends(out, "site", &Vec::from_iter(ends))
}

/// A site's link or a hub's site, which are counted alike.
#[derive(Clone, Copy)]
struct End {
    sessions: usize,
    streams: u64,
    totals: Totals,
}

impl End {
    fn new<'a>(sessions: impl Iterator<Item = &'a SessionStatus> + Clone, totals: Totals) -> Self {
        Self {
            sessions: sessions.clone().count(),
            streams: sessions.map(|session| session.streams).sum(),
            totals,
        }
    }
}

fn link_ends(out: &mut Output, kind: &str, ends: &[(Labels, End)]) -> fmt::Result {
    let name = |suffix| format!("{kind}_{suffix}");
    out.gauge(&name("open_sessions"), "Connections between site and hub that are up", ends, |end| {
        end.sessions
    })?;
    out.counter(&name("sessions"), "Times that one came up", ends, |end| end.totals.links_total)?;
    out.gauge(&name("open_streams"), "Callers carried now", ends, |end| end.streams)?;
    out.counter(&name("streams"), "Callers carried", ends, |end| end.totals.streams_total)?;
    out.counter(&name("sent_bytes"), "Callers' bytes sent", ends, |end| end.totals.sent_bytes_total)?;
    out.counter(&name("received_bytes"), "Callers' bytes received", ends, |end| {
        end.totals.received_bytes_total
    })
}

type Labels<'a> = Vec<(&'static str, &'a str)>;

fn labelled<'a, T>(items: &'a [T], labels: impl Fn(&'a T) -> Labels<'a>) -> Vec<(Labels<'a>, &'a T)> {
    items.iter().map(|item| (labels(item), item)).collect()
}

/// One series for each of `values` of a further label.
fn split<'a, T: Copy>(
    series: &[(Labels<'a>, T)],
    label: &'static str,
    values: &[&'static str],
) -> Vec<(Labels<'a>, (T, &'static str))> {
    let each = series.iter().flat_map(|(labels, item)| {
        values.iter().map(move |&value| ([&labels[..], &[(label, value)]].concat(), (*item, value)))
    });
    each.collect()
}

struct Output<'a>(DescriptorEncoder<'a>);

impl Output<'_> {
    fn flag<T: Copy>(
        &mut self,
        name: &str,
        help: &str,
        series: &[(Labels, T)],
        value: impl Fn(T) -> bool,
    ) -> fmt::Result {
        self.gauge(name, help, series, |item| u64::from(value(item)))
    }

    fn gauge<T: Copy, V: EncodeGaugeValue>(
        &mut self,
        name: &str,
        help: &str,
        series: &[(Labels, T)],
        value: impl Fn(T) -> V,
    ) -> fmt::Result {
        self.family(name, help, MetricType::Gauge, series, |item| ConstGauge::new(value(item)))
    }

    /// The library adds `_total` to the name.
    fn counter<T: Copy>(
        &mut self,
        name: &str,
        help: &str,
        series: &[(Labels, T)],
        value: impl Fn(T) -> u64,
    ) -> fmt::Result {
        self.family(name, help, MetricType::Counter, series, |item| ConstCounter::new(value(item)))
    }

    fn family<T: Copy, M: EncodeMetric>(
        &mut self,
        name: &str,
        help: &str,
        kind: MetricType,
        series: &[(Labels, T)],
        metric: impl Fn(T) -> M,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        series.iter().try_for_each(|(labels, item)| metric(*item).encode(family.encode_family(labels)?))
    }
}
