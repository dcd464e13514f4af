//! Who reaches whom: one path, from callers to targets, for each thing that the gateway carries.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use crate::controller::{ConsumerStatus, TrafficStatus};
use crate::link::PortStatus;
use crate::service::ServiceStatus;
use crate::status::link_ends::{EndKind, LinkEnd};
use crate::status::model::{ControllerStatus, Status};
use crate::status::sections::{address_state, target_state};
use crate::status::table::{State, Tone, counted, joined, milliseconds};
use crate::tunnel::ExportStatus;

pub struct Path {
    pub callers: Vec<Node>,
    pub entrances: Vec<Node>,
    pub route: Node,
    pub targets: Vec<Node>,
}

pub struct Node {
    pub title: String,
    pub note: String,
    pub tone: Tone,
    /// Connections pass through it now.
    pub is_busy: bool,
}

impl Node {
    pub fn new(title: impl ToString, note: impl ToString, tone: Tone) -> Self {
        Self { title: title.to_string(), note: note.to_string(), tone, is_busy: false }
    }

    /// A node whose note is its state, then its round trip and load if it has any.
    fn live(
        title: impl ToString,
        State(word, tone): State,
        round_trip_ms: Option<f64>,
        connections: u64,
    ) -> Self {
        let round_trip = milliseconds(round_trip_ms.filter(|_| tone == Tone::Good));
        let load = if connections > 0 { counted(connections, "connection") } else { String::new() };
        let parts: Vec<&str> =
            [word, &round_trip, &load].into_iter().filter(|part| !part.is_empty()).collect();
        Self { is_busy: connections > 0, ..Self::new(title, parts.join(" · "), tone) }
    }

    fn caller(title: impl ToString, connections: u64) -> Self {
        let tone = if connections > 0 { Tone::Good } else { Tone::Idle };
        Self { is_busy: connections > 0, ..Self::new(title, counted(connections, "connection"), tone) }
    }
}

pub fn of(status: &Status) -> Vec<Path> {
    let controllers = status.controllers.iter().map(|controller| of_controller(status, controller));
    let services = status.services.iter().map(|service| of_service(status, service));
    let [sites, exports, imports] =
        [EndKind::SITE, EndKind::EXPORT, EndKind::IMPORT].map(|kind| status.link_ends(kind));
    let ports =
        status.sites().zip(&sites).flat_map(|(site, end)| site.ports.iter().map(|port| of_port(end, port)));
    let exports = status.exports.iter().zip(&exports).map(|(export, end)| of_export(status, export, end));
    let imports = imports.iter().map(|end| of_import(status, end));
    controllers.chain(services).chain(exports).chain(imports).chain(ports).collect()
}

fn of_controller(status: &Status, controller: &ControllerStatus) -> Path {
    let upstream = &controller.upstream;
    let targets = upstream.candidates.iter().map(|address| {
        Node::live(address.label(), address_state(address), address.round_trip_ms, address.connections as u64)
    });
    Path {
        callers: consumers(&controller.traffic),
        entrances: entrances(status, &controller.name, controller.traffic.connections),
        route: Node::new(&controller.name, "controller", State::of_health(upstream.healthy).1),
        targets: targets.collect(),
    }
}

/// One node for each address that consumers come from, the busiest first.
fn consumers(traffic: &TrafficStatus) -> Vec<Node> {
    let mut by_source = BTreeMap::<IpAddr, (u64, BTreeSet<&str>)>::new();
    for ConsumerStatus { consumer, connections, .. } in &traffic.consumers {
        let (total, names) = by_source.entry(consumer.source).or_default();
        *total += *connections as u64;
        names.extend(consumer.label.as_deref().or(consumer.user.as_deref()));
    }
    let mut sources = Vec::from_iter(by_source);
    sources.sort_by_key(|(_, (connections, _))| Reverse(*connections));
    let node = |(source, (connections, names)): (IpAddr, (u64, BTreeSet<&str>))| {
        let mut node = Node::caller(source, connections);
        if !names.is_empty() {
            (node.title, node.note) =
                (Vec::from_iter(names).join(", "), format!("{connections} open · {source}"));
        }
        node
    };
    if sources.is_empty() {
        vec![Node::caller("consumers", traffic.connections)]
    } else {
        sources.into_iter().map(node).collect()
    }
}

fn of_service(status: &Status, service: &ServiceStatus) -> Path {
    let targets = service.targets.iter().map(|target| {
        let title = target.address.map_or(target.configured.to_string(), |address| address.to_string());
        Node::live(title, target_state(target.state), None, target.connections)
    });
    Path {
        callers: vec![Node::caller("workloads", service.connections)],
        entrances: entrances(status, &service.name, service.connections),
        route: Node::new(&service.name, "service", State::of_health(service.healthy).1),
        targets: targets.collect(),
    }
}

/// The other end of each link.
fn peers(end: &LinkEnd) -> Vec<Node> {
    let nodes = end.links.iter().map(|link| {
        let (round_trip, streams) =
            link.session.map_or((None, 0), |session| (session.round_trip_ms, session.streams));
        Node::live(link.peer.as_deref().unwrap_or("not linked"), link.state(), round_trip, streams)
    });
    nodes.collect()
}

fn of_export(status: &Status, export: &ExportStatus, end: &LinkEnd) -> Path {
    let ports = format!("on {}", joined(&export.destinations.ports));
    Path {
        callers: peers(end),
        entrances: entrances(status, end.name, end.streams()),
        route: Node::new(end.name, "export", State::of_health(end.is_up()).1),
        targets: export.destinations.hosts.iter().map(|hosts| Node::new(hosts, &ports, Tone::Idle)).collect(),
    }
}

fn of_import(status: &Status, end: &LinkEnd) -> Path {
    let sockets = status.listeners.iter().filter(|listener| listener.role == "importer");
    let socket = |address| Node { is_busy: end.streams() > 0, ..Node::new(address, "importer", Tone::Good) };
    Path {
        callers: vec![Node::caller("workloads", end.streams())],
        entrances: sockets.map(|listener| socket(listener.address)).collect(),
        route: Node::new(end.name, "import", State::of_health(end.is_up()).1),
        targets: peers(end),
    }
}

fn of_port(site: &LinkEnd, port: &PortStatus) -> Path {
    Path {
        callers: vec![Node::caller("callers", port.connections)],
        entrances: vec![Node {
            is_busy: port.connections > 0,
            ..Node::new(port.listen, "hub port", Tone::Good)
        }],
        route: Node::new(&port.target, format!("of site {}", site.name), State::of_health(site.is_up()).1),
        targets: peers(site),
    }
}

fn entrances(status: &Status, name: &str, connections: u64) -> Vec<Node> {
    let Some(entrances) = status.entrances.get(name) else { return Vec::new() };
    let socket = entrances.listen.map(|configured| {
        let bound = status.listeners.iter().find(|listener| listener.configured == configured);
        Node::new(bound.map_or(configured, |listener| listener.address), "socket", Tone::Good)
    });
    let links = status.links.iter().filter(|link| entrances.links.contains(&link.name)).map(|link| {
        let up = link.hubs.iter().filter(|hub| hub.session.is_some()).count();
        let title = link.hubs.first().map_or(link.name.clone(), |first| first.listed.to_string());
        let note = format!("link {} · {up} of {} up", link.name, link.hubs.len());
        let is_degraded = up > 0 && up < link.hubs.len();
        Node::new(title, note, if is_degraded { Tone::Doubtful } else { State::of_health(up > 0).1 })
    });
    let with_load = |node: Node| Node { is_busy: connections > 0 && node.tone != Tone::Bad, ..node };
    socket.into_iter().chain(links).map(with_load).collect()
}
