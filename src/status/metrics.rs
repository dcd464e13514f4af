//! The Prometheus view of a status. Label values are names from the configuration or fixed words.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeGaugeValue, EncodeMetric, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::link_ends::EndKind;
use super::model::Status;
use crate::controller::upstream::{CandidateStatus, Eligibility};
use crate::dial::HealthState;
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
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        [gateway, traffic, controllers, services, links, tunnels]
            .iter()
            .try_for_each(|part| part(&mut out, &self.0))
    }
}

fn gateway(out: &mut DescriptorEncoder, status: &Status) -> fmt::Result {
    Series::new(out, "", [status], |s| vec![("version", &s.version), ("gateway_id", &s.gateway_id)]).gauge(
        "info",
        "Always 1",
        |_| 1,
    )?;
    let mut one = Series::new(out, "", [status], |_| Vec::new());
    one.gauge("start_time_seconds", "When the process started", |s| s.started)?;
    one.flag("ready", "Whether it is listening and not draining", |s| !s.draining)?;
    one.counter("reloads", "Attempts to reload", |s| s.reload.attempts_total)?;
    one.counter("reload_failures", "Reloads that failed", |s| s.reload.failures_total)?;
    one.flag("last_reload_successful", "Whether the files on disk are in force", |s| {
        s.reload.error.is_none()
    })?;
    let help = "Lines that the log's reader was too slow for";
    one.counter("log_lines_dropped", help, |s| s.log_lines_dropped_total)?;
    one.counter("audit_lines_dropped", "Those of the audit trail", |s| s.audit_lines_dropped_total)?;
    one.gauge("revocations_missing", "In force, but gone from the files", |s| s.access.missing)?;
    one.gauge("access_problems", "Problems with the store of revocations", |s| s.access.problems.len())?;

    let mut all = Series::new(out, "", &status.certificates, |c| vec![("role", &c.role), ("name", &c.name)]);
    all.gauge("certificate_expiry_time_seconds", "When a certificate expires", |c| c.expires)?;
    let mut all =
        Series::new(out, "", &status.refusal_counts, |r| vec![("at", &r.at), ("reason", &r.reason)]);
    all.counter("refusals", "Connections, requests and calls refused", |refusal| refusal.count)?;

    let mut findings = BTreeMap::<Labels, u64>::new();
    for finding in &status.findings {
        let labels = vec![("controller", &*finding.controller), ("kind", finding.kind.name())];
        *findings.entry(labels).or_default() += 1;
    }
    let mut all = Series::new(out, "", &findings, |(labels, _)| labels.clone());
    all.gauge("findings", "Current findings in relation data", |(_, count)| *count)
}

fn traffic(out: &mut DescriptorEncoder, status: &Status) -> fmt::Result {
    let mut all = Series::new(out, "", &status.controllers, |c| vec![("controller", &c.name)]);
    all.gauge("open_connections", "Consumers' connections now", |c| c.traffic.connections)?;
    all.counter("connections", "Consumers' connections", |c| c.traffic.connections_total)?;
    all.counter("calls", "Calls from consumers", |c| c.traffic.calls_total)?;
    all.counter("discharges", "Discharge requests", |c| c.traffic.discharges_total)?;
    all.counter("discharge_failures", "Those that failed", |c| c.traffic.discharge_failures_total)?;
    all.split("result", |c| {
        let (refused, failed) = (c.traffic.renewals_refused_total, c.traffic.renewals_failed_total);
        [("renewed", c.traffic.renewals_total), ("refused", refused), ("failed", failed)]
    })
    .counter("renewals", "Macaroons that the gateway tried to renew", |count| count)?;
    all.split("result", |c| {
        let (refused, failed) =
            (c.traffic.secret_fetches_refused_total, c.traffic.secret_fetches_failed_total);
        [("fetched", c.traffic.secret_fetches_total), ("refused", refused), ("failed", failed)]
    })
    .counter("secret_fetches", "Secrets that the gateway tried to read from a backend", |count| count)?;
    all.counter("grants_issued", "Grants issued to logged-in users", |c| c.traffic.grants_issued_total)?;
    let help = "Whether a caller keeps failing and no consumer gets in";
    all.flag("consumers_locked_out", help, |c| c.traffic.locked_out.is_some())?;
    all.gauge("unadmitted_macaroons", "Seen with no grant", |c| c.traffic.unadmitted.len())
}

fn controllers(out: &mut DescriptorEncoder, status: &Status) -> fmt::Result {
    let mut all = Series::new(out, "controller_", &status.controllers, |c| vec![("controller", &c.name)]);
    all.flag("healthy", "Whether it has a healthy address", |c| c.upstream.healthy)?;
    all.split("state", |c| {
        let count = |state| c.upstream.candidates.iter().filter(|a| address_state(a) == state).count();
        ["healthy", "unhealthy", "unchecked", "skipped", "never"].map(|state| (state, count(state)))
    })
    .gauge("addresses", "Its candidate addresses", |count| count)?;
    all.family("round_trip_seconds", "To its best healthy address", MetricType::Gauge, |c| {
        let best = c.upstream.candidates.iter().find(|address| address.is_healthy())?;
        Some(ConstGauge::new(best.round_trip_ms? / 1000.0))
    })?;
    all.gauge("warm_connections", "Opened ahead of need", |c| c.upstream.warm_connections)?;
    all.counter("opens", "Connections and discharges that reached it", |c| c.upstream.opened_total)?;
    all.counter("failovers", "Opens that needed another address", |c| c.upstream.failovers_total)?;
    all.counter("unreachable", "Times that no address served", |c| c.upstream.unreachable_total)?;
    all.counter("checks", "Health checks", |c| c.upstream.checks_total)?;
    all.counter("check_failures", "Failed health checks", |c| c.upstream.failed_checks_total)?;
    all.counter("health_changes", "Changes of an address's health", |c| c.upstream.health_changes_total)
}

fn address_state(address: &CandidateStatus) -> &'static str {
    match (address.verdict, address.health) {
        (Eligibility::Eligible, None | Some(HealthState::Unknown)) => "unchecked",
        (Eligibility::Eligible, Some(health)) => health.as_str(),
        (verdict, _) => verdict.as_str(),
    }
}

fn services(out: &mut DescriptorEncoder, status: &Status) -> fmt::Result {
    let mut all = Series::new(out, "service_", &status.services, |service| vec![("service", &service.name)]);
    all.flag("healthy", "Whether it has a healthy target", |service| service.healthy)?;
    all.gauge("targets", "Its targets", |service| service.targets.len())?;
    all.gauge("healthy_targets", "Its healthy targets", |service| {
        service.targets.iter().filter(|target| target.state == TargetState::Healthy).count()
    })?;
    all.gauge("open_connections", "Callers connected now", |service| service.connections)?;
    all.counter("connections", "Callers joined to a target", |service| service.connections_total)?;
    all.counter("failures", "Callers for whom no target answered", |service| service.failures_total)?;
    all.counter("received_bytes", "From callers", |service| service.bytes_from_callers)?;
    all.counter("sent_bytes", "To callers", |service| service.bytes_to_callers)
}

fn links(out: &mut DescriptorEncoder, status: &Status) -> fmt::Result {
    for kind in EndKind::ALL {
        let (ends, prefix) = (status.link_ends(kind), format!("{}_", kind.name));
        let mut all = Series::new(out, &prefix, &ends, |end| vec![(kind.name, end.name)]);
        all.gauge("open_sessions", "Connections between the two gateways that are up", |end| {
            end.sessions().count()
        })?;
        all.counter("sessions", "Times that one came up", |end| end.totals.links_total)?;
        all.gauge("open_streams", "Callers carried now", |end| end.streams())?;
        all.counter("streams", "Callers carried", |end| end.totals.streams_total)?;
        all.counter("sent_bytes", "Callers' bytes sent", |end| end.totals.sent_bytes_total)?;
        all.counter("received_bytes", "Callers' bytes received", |end| end.totals.received_bytes_total)?;
    }
    let mut all = Series::new(out, "site_", status.sites(), |site| vec![("site", &site.name)]);
    all.gauge("unserved_ports", "Its ports on this hub that it does not serve", |site| {
        site.ports.iter().filter(|port| port.unserved).count()
    })
}

fn tunnels(out: &mut DescriptorEncoder, status: &Status) -> fmt::Result {
    let mut all = Series::new(out, "export_", &status.exports, |export| vec![("export", &export.name)]);
    all.counter("failures", "Connections whose target did not resolve or answer", |export| {
        export.failures_total
    })?;
    let in_clusters =
        status.exports.iter().filter_map(|export| Some((&export.name, export.cluster.as_ref()?)));
    let in_clusters = Vec::from_iter(in_clusters);
    let mut all = Series::new(out, "export_", &in_clusters, |(name, _)| vec![("export", name)]);
    all.gauge("names", "Names that it announces", |(_, cluster)| cluster.names)?;
    all.gauge("problems", "What keeps it from reading its cluster", |(_, cluster)| cluster.problems.len())?;
    let unready = in_clusters.iter().flat_map(|&(name, it)| it.unready.iter().map(move |it| (name, it)));
    Series::new(out, "export_", unready, |(name, service)| vec![("export", name), ("service", service)])
        .flag("service_unready", "An exported Service that has no ready pod", |_| true)?;
    let mut one = Series::new(out, "importer_", &status.kubernetes_importer, |_| Vec::new());
    one.gauge("services", "Imported hosts that have a Service", |importer| {
        importer.names.iter().filter(|name| name.cluster_ip.is_some()).count()
    })?;
    one.gauge("problems", "What keeps imports from being Services", |importer| importer.problems.len())?;
    let mut one = Series::new(out, "importer_", &status.importer, |_| Vec::new());
    one.gauge("names", "Names that have an address from the pool", |importer| importer.names)?;
    one.gauge("pool_size", "Addresses in the pool", |importer| importer.capacity)?;
    one.flag("table_healthy", "Whether the latest new name got an address", |importer| {
        importer.table_error.is_none()
    })?;
    one.split("part", |importer| {
        let setup = &importer.setup;
        [
            ("rule", setup.rule_error.is_none() && setup.mistakes.is_empty()),
            ("dns", setup.dns_error.is_none()),
        ]
    })
    .flag("set_up", "Whether this machine's rule, and its DNS, lead to the importer", |works| works)?;
    one.split("code", |importer| {
        let answers = importer.dns_answers;
        [
            ("noerror", answers.noerror),
            ("nxdomain", answers.nxdomain),
            ("servfail", answers.servfail),
            ("refused", answers.refused),
        ]
    })
    .counter("dns_answers", "Answers to DNS questions", |count| count)
}

type Labels<'a> = Vec<(&'static str, &'a str)>;

/// Items with their labels. Each metric that is written has one series for each item.
struct Series<'a, 'out, T> {
    out: &'a mut DescriptorEncoder<'out>,
    prefix: &'a str,
    items: Vec<(Labels<'a>, T)>,
}

impl<'a, 'out, T: Copy> Series<'a, 'out, T> {
    fn new(
        out: &'a mut DescriptorEncoder<'out>,
        prefix: &'a str,
        items: impl IntoIterator<Item = T>,
        labels: impl Fn(T) -> Labels<'a>,
    ) -> Self {
        Self { out, prefix, items: items.into_iter().map(|item| (labels(item), item)).collect() }
    }

    /// Divides each item by a further label. `parts` gives each value of that label with its number.
    fn split<V, const N: usize>(
        &mut self,
        label: &'static str,
        parts: impl Fn(T) -> [(&'static str, V); N],
    ) -> Series<'_, 'out, V> {
        let items = self.items.iter().flat_map(|(labels, item)| {
            parts(*item).map(|(value, number)| ([&labels[..], &[(label, value)]].concat(), number))
        });
        Series { out: self.out, prefix: self.prefix, items: items.collect() }
    }

    fn flag(&mut self, name: &str, help: &str, value: impl Fn(T) -> bool) -> fmt::Result {
        self.gauge(name, help, |item| u64::from(value(item)))
    }

    fn gauge<V: EncodeGaugeValue>(&mut self, name: &str, help: &str, value: impl Fn(T) -> V) -> fmt::Result {
        self.family(name, help, MetricType::Gauge, |item| Some(ConstGauge::new(value(item))))
    }

    /// The library adds `_total` to the name.
    fn counter(&mut self, name: &str, help: &str, value: impl Fn(T) -> u64) -> fmt::Result {
        self.family(name, help, MetricType::Counter, |item| Some(ConstCounter::new(value(item))))
    }

    /// An item for which `metric` gives `None` has no series.
    fn family<M: EncodeMetric>(
        &mut self,
        name: &str,
        help: &str,
        kind: MetricType,
        metric: impl Fn(T) -> Option<M>,
    ) -> fmt::Result {
        let name = format!("{}{name}", self.prefix);
        let mut family = self.out.encode_descriptor(&name, help, None, kind)?;
        let mut present = self.items.iter().filter_map(|(labels, item)| Some((labels, metric(*item)?)));
        present.try_for_each(|(labels, metric)| metric.encode(family.encode_family(labels)?))
    }
}
