//! What is compared with what.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::contenders::{BOTH_CORES, FIRST_CORE, GATEWAY, Kind, Stage};
use crate::messages::Calls;
use crate::relations::Start;
use crate::report::Figures;
use crate::rewrites::{self, Shape};
use crate::workloads::{Exchange, Workload};

pub const MOST_CONTROLLERS: usize = 200;

/// The first column is compared with the best of the others.
pub struct Comparison {
    pub name: &'static str,
    pub title: &'static str,
    pub columns: Vec<(&'static str, Trial)>,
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

pub fn all() -> Vec<Comparison> {
    let calls = |connections, tasks, exchange| Workload::Calls { connections, tasks, exchange };
    let single = |connections| calls(connections, 64, Exchange::Pipelined(1));
    let pipelined = calls(8, 8, Exchange::Pipelined(32));
    let each = |kinds: &[(&'static str, Kind)], load| {
        kinds.iter().map(|&(name, kind)| (name, Trial::Proxy(kind, load))).collect::<Vec<_>>()
    };
    let with_buffers = |buffer_kib| {
        [
            ("gateway", GATEWAY),
            ("HAProxy", Kind::HaProxy { buffer_kib }),
            ("nginx", Kind::Nginx { buffer_kib }),
        ]
    };
    // One whole TLS record, or for large messages enough to spare the peers system calls.
    let (proxies, roomy) = (with_buffers(16), with_buffers(256));
    let (linked, pair) = (("hub and site", Kind::Linked), ("two HAProxies", Kind::HaProxyPair));
    let serving = |controllers| Kind::Gateway { controllers, cores: FIRST_CORE };
    let cores = [("two cores", Kind::Gateway { controllers: 1, cores: BOTH_CORES }), ("one core", GATEWAY)];
    let starting = |saas, round_trip, restart_delay| {
        let (round_trip, restart_delay) =
            (Duration::from_millis(round_trip), Duration::from_secs(restart_delay));
        let trial = |has_gateway| Trial::Relations(Start { saas, round_trip, restart_delay, has_gateway });
        vec![("gateway", trial(true)), ("no gateway", trial(false))]
    };
    let rewriting = |shape| {
        let sizes = [("30 MiB", 30), ("10 MiB", 10), ("3 MiB", 3)];
        sizes.map(|(name, mib)| (name, Trial::Rewrite(shape, mib))).into()
    };
    [
        (
            "reconnect",
            "2,000 SAAS with expired macaroons connect at once, and retry after 3 s",
            starting(2000, 0, 3),
        ),
        ("reconnect-15", "The same with Juju's 15 s", starting(2000, 0, 15)),
        ("far", "One relation with an expired macaroon starts, 150 ms away", starting(1, 150, 15)),
        ("calls", "64 connections, one 1.5 KB call in flight on each", each(&proxies, single(64))),
        ("pipelined", "8 connections, 32 calls in flight on each", each(&proxies, pipelined)),
        ("large", "8 connections, 256 KiB each way", each(&roomy, calls(8, 8, Exchange::Large))),
        ("crowded", "64 connections, calls of 200 units", each(&roomy, calls(64, 64, Exchange::Crowded))),
        ("connect", "New connection, upgrade and Login", each(&proxies, Workload::Connect)),
        ("memory", "5,000 logged-in connections", each(&proxies, Workload::Idle { connections: 5000 })),
        ("service", "A service, bulk TCP", each(&proxies[..2], Workload::Bulk)),
        ("link-service", "Bulk TCP over a link", each(&[linked, pair], Workload::Bulk)),
        (
            "tunnel",
            "Bulk TCP through an import and an export",
            each(&[("importer and exporter", Kind::Tunnel), pair], Workload::RedirectedBulk),
        ),
        ("link", "Single calls over a link", each(&[linked, proxies[0]], single(64))),
        ("rewrite-units", "Rewriting two hosts in every unit", rewriting(Shape::Units)),
        ("rewrite-list", "Rewriting one list of addresses", rewriting(Shape::List)),
        ("rewrite-egress", "Adding an egress network to every unit", rewriting(Shape::Egress)),
        (
            "connections",
            "64 calls in flight over many connections",
            [each(&[("9,000", GATEWAY)], single(9000)), each(&[("900", GATEWAY)], single(900))].concat(),
        ),
        (
            "controllers",
            "900 connections over many controllers",
            each(&[("200", serving(MOST_CONTROLLERS)), ("20", serving(20))], single(900)),
        ),
        ("cores", "Pipelined calls, the second core shared with the load", each(&cores, pipelined)),
        ("cores-crowded", "The same with calls of 200 units", each(&cores, calls(64, 64, Exchange::Crowded))),
    ]
    .map(|(name, title, columns)| Comparison { name, title, columns })
    .into()
}
