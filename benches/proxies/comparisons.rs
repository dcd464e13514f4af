//! What is compared with what.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Resource, getrlimit};

use crate::contenders::{BOTH_CORES, FIRST_CORE, GATEWAY, Kind, Stage};
use crate::messages::Calls;
use crate::relations::Start;
use crate::report::{Figures, Row};
use crate::rewrites::{self, Shape};
use crate::workloads::{Exchange, Workload};

pub const MOST_CONTROLLERS: usize = 200;

/// The first column is compared with the best of the others.
pub struct Comparison {
    pub name: &'static str,
    pub columns: Vec<(String, Trial)>,
    /// A comparison with none runs only when it is named.
    pub rows: Vec<Row>,
    pub most_rounds: usize,
}

#[derive(Clone, Copy)]
pub enum Trial {
    Proxy(Kind, Workload),
    Relations(Start),
    /// Of an event of so many MiB.
    Rewrite(Shape, usize),
}

impl Trial {
    /// A proxy has the first core to itself. Simulators share both with a gateway, or have both.
    pub fn cores_of_load(self) -> &'static str {
        if let Self::Relations(_) = self { BOTH_CORES } else { "1" }
    }

    pub async fn run(self, stage: &Stage, calls: &Arc<Calls>) -> Result<Figures> {
        match self {
            Self::Proxy(kind, workload) => workload.run(&stage.start(kind).await?, calls).await,
            Self::Relations(start) => start.measure(stage).await,
            Self::Rewrite(shape, mib) => rewrites::measure(stage, calls, shape, mib).await,
        }
    }
}

impl Comparison {
    fn new(name: &'static str, columns: &[(&str, Trial)]) -> Self {
        let columns = columns.iter().map(|&(name, trial)| (name.to_owned(), trial)).collect();
        Self { name, columns, rows: Vec::new(), most_rounds: usize::MAX }
    }

    fn of_proxies(name: &'static str, kinds: &[(&str, Kind)], load: Workload) -> Self {
        Self::new(name, &Vec::from_iter(kinds.iter().map(|&(name, kind)| (name, Trial::Proxy(kind, load)))))
    }

    fn row(mut self, table: &'static str, label: &'static str, figures: &'static [&'static str]) -> Self {
        self.rows.push(Row { table, label, figures });
        self
    }

    fn cpu(self, label: &'static str) -> Self {
        self.row("CPU µs", label, &["CPU µs each"])
    }

    fn cpu_and_latency(self, label: &'static str) -> Self {
        self.cpu(label).row("Latency under that load: p50 / p99, in ms", label, &["p50 ms", "p99 ms"])
    }

    fn rounds(self, most_rounds: usize) -> Self {
        Self { most_rounds, ..self }
    }
}

pub fn all() -> Vec<Comparison> {
    [relations(), beside_peers(), bulk(), rewriting(), scaling()].into_iter().flatten().collect()
}

fn relations() -> Vec<Comparison> {
    let near = |saas| Start { saas, logins_at_once: saas, round_trip: Duration::ZERO, has_gateway: true };
    let with_and_without = |name, label, start| {
        let [with, without] =
            [true, false].map(|has_gateway| Trial::Relations(Start { has_gateway, ..start }));
        let comparison = Comparison::new(name, &[("Gateway", with), ("No gateway", without)]);
        comparison.row("Seconds until all work", label, &["seconds"]).rounds(3)
    };
    // The load and the gateway each take two descriptors for a SAAS.
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let thousands = (descriptors.saturating_sub(1500) / 2000).clamp(2, 20) as usize;
    let scale = |name, label, logins_at_once| {
        let [most, usual] =
            [Start { logins_at_once, ..near(thousands * 1000) }, near(2000)].map(Trial::Relations);
        let table = "A restart through the gateway, for each SAAS: ms / the gateway's CPU ms / its peak KiB";
        Comparison::new(name, &[(&format!("{thousands},000 SAAS"), most), ("2,000 SAAS", usual)])
            .row(table, label, &["ms per SAAS", "CPU ms per SAAS", "peak KiB per SAAS"])
            .rounds(3)
    };
    let far = Start { round_trip: Duration::from_millis(150), ..near(1) };
    vec![
        with_and_without("far", "One relation, with the consumer 150 ms away", far),
        with_and_without("restart", "2,000 SAAS at once", near(2000)),
        scale("restart-paced", "2,000 logins at a time", 2000),
        scale("restart-scale", "All logins at once", thousands * 1000),
    ]
}

fn beside_peers() -> Vec<Comparison> {
    let with_buffers = |buffer_kib| {
        [
            ("Gateway", GATEWAY),
            ("HAProxy", Kind::HaProxy { buffer_kib }),
            ("nginx", Kind::Nginx { buffer_kib }),
        ]
    };
    // One whole TLS record, or for large messages enough to spare the peers system calls.
    let (proxies, roomy) = (&with_buffers(16), &with_buffers(256));
    let (compare, idle) = (Comparison::of_proxies, "Idle connections, in one round");
    vec![
        compare("calls", proxies, single(64)).cpu_and_latency("Single calls"),
        compare("pipelined", proxies, PIPELINED).cpu_and_latency("Pipelined calls"),
        compare("large", roomy, busy(8, Exchange::Large)).cpu_and_latency("256 KiB each way, in one value"),
        compare("crowded", roomy, busy(64, Exchange::Crowded))
            .cpu("Calls of 200 units with 23 settings each"),
        compare("findings", roomy, busy(64, Exchange::WithFindings))
            .cpu("The same with a new finding in every unit"),
        compare("connect", proxies, Workload::Connect)
            .cpu_and_latency("New connection, login and first call"),
        compare("memory", proxies, Workload::Idle { connections: 5000 })
            .row(idle, "5,000 with a watcher: KiB each", &["KiB idle"])
            .row(idle, "The same after 256 KiB each way", &["KiB after"])
            .rounds(1),
        compare("anonymous", proxies, Workload::Anonymous { connections: 2000 })
            .row(idle, "2,000 anonymous logins: connections to the controller", &["to the controller"])
            .rounds(1),
    ]
}

fn bulk() -> Vec<Comparison> {
    let compare = |name, label, ours, theirs, load| {
        let comparison = Comparison::of_proxies(name, &[("Gateway", ours), ("HAProxy", theirs)], load);
        comparison.row("Bulk TCP: CPU µs per MiB", label, &["CPU µs per MiB"])
    };
    let (pair, link) =
        (Kind::HaProxyPair, "A link: hub and site, against two HAProxies with TLS between them");
    let tunnel = "An importer and an exporter, against the same";
    vec![
        compare("service", "A service", GATEWAY, Kind::HaProxy { buffer_kib: 16 }, Workload::Bulk),
        compare("link-service", link, Kind::Linked, pair, Workload::Bulk),
        compare("tunnel", tunnel, Kind::Tunnel, pair, Workload::RedirectedBulk),
        Comparison::of_proxies(
            "link",
            &[("Hub and site", Kind::Linked), ("One gateway", GATEWAY)],
            single(64),
        )
        .row("CPU µs over a link", "Single calls", &["CPU µs each"]),
    ]
}

fn rewriting() -> Vec<Comparison> {
    let compare = |name, label, shape| {
        let sizes = [("3 MiB", Trial::Rewrite(shape, 3)), ("30 MiB", Trial::Rewrite(shape, 30))];
        Comparison::new(name, &sizes).row("CPU ms / MiB of peak memory", label, &["CPU ms", "peak MiB"])
    };
    vec![
        compare("rewrite-units", "Two hosts in every unit", Shape::Units),
        compare("rewrite-list", "One list of addresses", Shape::List),
        compare("rewrite-egress", "An egress network for every unit", Shape::Egress),
    ]
}

/// These have no row on the page.
fn scaling() -> Vec<Comparison> {
    let over = |connections| Trial::Proxy(GATEWAY, single(connections));
    let serving = |controllers| Kind::Gateway { controllers, cores: FIRST_CORE };
    let controllers = [("200", serving(MOST_CONTROLLERS)), ("20", serving(20))];
    let cores = [("two cores", Kind::Gateway { controllers: 1, cores: BOTH_CORES }), ("one core", GATEWAY)];
    vec![
        Comparison::new("connections", &[("9,000", over(9000)), ("900", over(900))]),
        Comparison::of_proxies("controllers", &controllers, single(900)),
        Comparison::of_proxies("cores", &cores, PIPELINED),
        Comparison::of_proxies("cores-crowded", &cores, busy(64, Exchange::Crowded)),
    ]
}

const PIPELINED: Workload = busy(8, Exchange::Pipelined(32));

fn single(connections: usize) -> Workload {
    Workload::Calls { connections, tasks: 64, exchange: Exchange::Pipelined(1) }
}

const fn busy(connections: usize, exchange: Exchange) -> Workload {
    Workload::Calls { connections, tasks: connections, exchange }
}
