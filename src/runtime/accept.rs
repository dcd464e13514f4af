//! From a new connection, on a socket or a link, to whatever serves it.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout};
use tracing::Instrument;

use super::Running;
use super::generation::Generation;
use super::plan::AcceptTarget;
use super::sockets::{Accepted, OnAccept};
use crate::controller::Caller;
use crate::link::{Arrival, Deliver, HubDrain};
use crate::net::{ClientPrefix, Origin, Stream, proxy_header};
use crate::status;
use crate::telemetry::{ConnectionSpan, Reason, Refusal};
use crate::text::excerpt;
use crate::tunnel::Importer;
use crate::tunnel::cluster::OnConnection;

/// How long a caller that may be a load balancer's probe has to show it, by hanging up.
const PROBE_TIMEOUT: Duration = Duration::from_millis(500);
/// Such callers hold no slot. Those over this bound are judged at once.
static POSSIBLE_PROBES: Semaphore = Semaphore::const_new(64);
/// Admin connections are counted apart, so that health checks are answered when the gateway is full.
const MAX_ADMIN_CONNECTIONS: usize = 64;
/// Oldest first.
static ADMIN_CONNECTIONS: Mutex<VecDeque<(SocketAddr, AbortHandle)>> = Mutex::new(VecDeque::new());

pub fn from_sockets(running: &Arc<Running>) -> OnAccept {
    let running = Arc::downgrade(running);
    Arc::new(move |configured, accepted| {
        let Some(running) = running.upgrade() else { return };
        match accepted {
            Ok(Accepted::Connection(socket, peer)) => running.accept_from_socket(configured, socket, peer),
            Ok(Accepted::Datagram(socket, packet, peer)) => {
                if let Some(importer) = running.current().importer.clone() {
                    importer.serve_datagram(socket, packet, peer);
                }
            }
            Err(error) => {
                let (at, detail) = (configured.to_string(), format!("cannot accept a connection: {error}"));
                running.process.proxy.refusals.record(&at, Reason::AcceptFailed, None, &detail);
                running.process.connections.evict_one();
            }
        }
    })
}

pub fn from_links(running: Weak<Running>) -> Deliver {
    Arc::new(move |arrival| {
        if let Some(running) = running.upgrade() {
            running.accept_from_link(arrival);
        }
    })
}

pub fn from_pod_ports(running: Weak<Running>) -> OnConnection {
    Arc::new(move |socket, peer| {
        let Some(running) = running.upgrade() else { return };
        let origin = Origin { peer: SocketAddr::new(peer.ip().to_canonical(), peer.port()), link: None };
        let (generation, target) = (running.current(), &AcceptTarget::Importer);
        let verdict = check_origin(&generation, target, &origin);
        running.dispatch(&generation, target, Stream::Tcp(socket), origin, verdict, None);
    })
}

impl Running {
    fn accept_from_socket(self: Arc<Self>, configured: SocketAddr, socket: TcpStream, peer: SocketAddr) {
        let generation = self.current();
        let Some(listener) = generation.listeners.get(&configured) else { return };
        if listener.proxy_protocol_from.contains(peer.ip()) {
            tokio::spawn(self.accept_from_balancer(configured, socket, peer));
        } else {
            self.dispatch_unless_probe(configured, socket, peer, false);
        }
    }

    async fn accept_from_balancer(
        self: Arc<Self>,
        configured: SocketAddr,
        mut socket: TcpStream,
        balancer: SocketAddr,
    ) {
        let limit = self.current().config.limits.handshake_timeout;
        let header = timeout(limit, proxy_header::read(&mut socket)).await;
        let generation = self.current();
        let Some(target) = generation.listeners.get(&configured).map(|listener| &listener.target) else {
            return;
        };
        match header {
            Ok(Ok(peer)) => {
                // A check's header names nobody, or the balancer's own end of the connection.
                let own = SocketAddr::new(balancer.ip().to_canonical(), balancer.port());
                let peer = peer.unwrap_or(own);
                self.dispatch_unless_probe(configured, socket, peer, peer == own);
            }
            // A balancer's health check connects and hangs up.
            Ok(Err(error))
                if matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) => {}
            Ok(Err(error)) => {
                let detail = format!("a caller in proxy_protocol_from sent no valid PROXY header: {error}");
                self.refuse(target.role().1, &Refusal::new(Reason::ProxyHeader, detail), balancer);
            }
            Err(_) => self.refuse(target.role().1, &Refusal::limit(Reason::HandshakeTimeout), balancer),
        }
    }

    /// A balancer's probe hangs up without sending data. Only a caller that looks like one, or would be refused,
    /// is given time to, because a workload may speak first. Whatever is not a probe is judged as `peer`.
    fn dispatch_unless_probe(
        self: Arc<Self>,
        configured: SocketAddr,
        socket: TcpStream,
        peer: SocketAddr,
        has_probes_header: bool,
    ) {
        let (generation, peer) = (self.current(), SocketAddr::new(peer.ip().to_canonical(), peer.port()));
        let Some(target) = generation.listeners.get(&configured).map(|listener| &listener.target) else {
            return;
        };
        let importer = generation.importer.as_ref().filter(|_| matches!(target, AcceptTarget::Importer));
        if importer.is_some_and(|importer| importer.answers_test(&socket, peer)) {
            return;
        }
        let origin = Origin { peer, link: None };
        let verdict = check_origin(&generation, target, &origin);
        let may_be_probe = has_probes_header
            || verdict.is_err()
            || matches!(target, AcceptTarget::Importer) && !Importer::is_redirected(&socket);
        let Some(permit) = may_be_probe.then(|| POSSIBLE_PROBES.try_acquire().ok()).flatten() else {
            return self.dispatch(&generation, target, Stream::Tcp(socket), origin, verdict, None);
        };
        tokio::spawn(async move {
            let has_hung_up =
                matches!(timeout(PROBE_TIMEOUT, socket.peek(&mut [0])).await, Ok(Ok(0) | Err(_)));
            drop(permit);
            // A reload may have come meanwhile.
            let generation = self.current();
            if let Some(listener) = generation.listeners.get(&configured).filter(|_| !has_hung_up) {
                let verdict = check_origin(&generation, &listener.target, &origin);
                self.dispatch(&generation, &listener.target, Stream::Tcp(socket), origin, verdict, None);
            }
        });
    }

    fn accept_from_link(self: Arc<Self>, Arrival { origin, target, stream, hub }: Arrival) {
        let (generation, link) = (self.current(), origin.link.as_deref().unwrap_or_default());
        match generation.linked.get(link).and_then(|targets| targets.get(target.as_str())) {
            // Only a controller's caller can be asking for a discharge, which no other hub would get.
            Some(AcceptTarget::Service(..) | AcceptTarget::Links { .. }) if hub.is_replaced => {
                let detail = "a caller came through a hub that is draining, and this site has another";
                self.refuse(link, &Refusal::new(Reason::Draining, detail), origin.peer);
            }
            Some(target) => {
                let verdict = check_origin(&generation, target, &origin);
                self.dispatch(&generation, target, stream, origin, verdict, Some(hub));
            }
            None => {
                let name = excerpt(&target, 64);
                let detail = format!(
                    "the hub asked for \"{name}\", but no controller, service or export of that name lists this link"
                );
                self.refuse(link, &Refusal::new(Reason::NotLinked, detail), origin.peer);
            }
        }
    }

    /// `verdict` is that of [`check_origin`]. A caller that is refused takes no slot, and so evicts nobody.
    fn dispatch(
        self: &Arc<Self>,
        generation: &Generation,
        target: &AcceptTarget,
        stream: Stream,
        origin: Origin,
        verdict: Result<(), Refusal>,
        hub: Option<HubDrain>,
    ) {
        if matches!(target, AcceptTarget::Service(_) | AcceptTarget::Importer | AcceptTarget::SitePort { .. })
        {
            stream.reset_on_drop();
        }
        let peer = origin.peer;
        if let Err(refusal) =
            verdict.and_then(|()| self.spawn_for(generation, target.clone(), stream, origin, hub))
        {
            self.refuse(target.role().1, &refusal, peer);
        }
    }

    fn spawn_for(
        self: &Arc<Self>,
        generation: &Generation,
        target: AcceptTarget,
        stream: Stream,
        origin: Origin,
        hub: Option<HubDrain>,
    ) -> Result<(), Refusal> {
        let (peer, limits, running) = (origin.peer, generation.config.limits, self.clone());
        let trace = ConnectionSpan::open(target.role(), peer, origin.link.as_deref());
        let open_slot =
            || self.process.connections.open_slot(peer.ip(), generation.capacity).map_err(Refusal::limit);
        let trusted_slot = || {
            let mut slot = open_slot()?;
            slot.trust();
            Ok::<_, Refusal>(slot)
        };
        let report = move |at: &str, outcome: Result<(), Refusal>| {
            outcome.unwrap_or_else(|refusal| running.refuse(at, &refusal, peer));
        };
        match target {
            AcceptTarget::Admin => {
                let task = tokio::spawn(trace.run((), status::serve(stream, peer, self.clone())));
                if let Some(evicted) = admit_admin(peer, task.abort_handle()) {
                    let detail = "too many admin connections at once, so an old one was closed";
                    self.refuse("admin", &Refusal::new(Reason::AdminBusy, detail), evicted);
                }
            }
            AcceptTarget::Controllers { index, .. } => {
                let port = generation.ports[index].clone();
                self.process.proxy.count_handshake(peer.ip(), &limits)?;
                // The caller owns `trace`, because a relay outlives this task.
                let (span, caller) =
                    (trace.span.clone(), Caller { peer, link: origin.link, slot: open_slot()?, trace });
                let serve = async move {
                    port.serve(stream, caller).await;
                    // If this became a WebSocket relay, reset it when the hub drains.
                    hub.into_iter().for_each(HubDrain::reset_stream_on_drain);
                };
                self.process.proxy.requests.spawn(serve.instrument(span));
            }
            AcceptTarget::Service(name) => {
                let service = generation.services[&name].clone();
                let serve = async move { report(&name, service.serve(stream, &origin).await) };
                self.process.forwards.spawn(trace.run(trusted_slot()?, serve));
            }
            AcceptTarget::Links { label, index, .. } => {
                self.process.proxy.count_handshake(peer.ip(), &limits)?;
                let (port, mut slot) = (generation.link_ports[index].clone(), open_slot()?);
                let (evicted, deadline) = (slot.evicted(), Instant::now() + limits.handshake_timeout);
                tokio::spawn(trace.run((), async move {
                    tokio::select! {
                        outcome = port.serve(stream, &origin, deadline, || slot.trust()) => report(&label, outcome),
                        _ = evicted => {}
                    }
                }));
            }
            AcceptTarget::Importer => {
                let (Stream::Tcp(socket), forwards) = (stream, &self.process.forwards) else { return Ok(()) };
                if let Some(importer) = generation.importer.clone() {
                    forwards
                        .spawn(trace.run(trusted_slot()?, async move { importer.serve(socket, peer).await }));
                } else if let Some(importer) = generation.service_importer.clone() {
                    forwards
                        .spawn(trace.run(trusted_slot()?, async move { importer.serve(socket, peer).await }));
                }
            }
            AcceptTarget::Dns => {
                let Some(importer) = generation.importer.clone() else { return Ok(()) };
                tokio::spawn(
                    trace.run(trusted_slot()?, async move { importer.serve_dns(stream, peer).await }),
                );
            }
            AcceptTarget::SitePort { site, name } => {
                let ports = generation.sites[&site].clone();
                let serve = async move { report(&site, ports.serve(&name, stream, peer).await) };
                // Trusted, because only the site can tell a stranger from a consumer. Awaited even during a
                // drain, because the caller may be asking for a discharge.
                self.process.forwards.awaited.spawn(trace.run(trusted_slot()?, serve));
            }
        }
        Ok(())
    }

    fn refuse(&self, at: &str, refusal: &Refusal, peer: SocketAddr) {
        self.process.proxy.refusals.record(
            at,
            refusal.reason,
            Some(peer.ip().to_canonical()),
            &refusal.detail,
        );
    }
}

/// Judges a new caller by the target's `allow_from`, if it has one.
fn check_origin(generation: &Generation, target: &AcceptTarget, origin: &Origin) -> Result<(), Refusal> {
    let source = origin.peer.ip();
    match target {
        AcceptTarget::Controllers { index, .. } => {
            generation.ports[*index].allows(source).then_some(()).ok_or_else(Refusal::source_not_allowed)
        }
        AcceptTarget::Service(name) => generation.services[name].check_origin(origin),
        AcceptTarget::Links { index, .. } => generation.link_ports[*index].check_origin(origin),
        AcceptTarget::Importer | AcceptTarget::Dns => {
            generation.service_importer.iter().try_for_each(|importer| importer.check_source(source))?;
            generation.importer.iter().try_for_each(|importer| importer.check_source(source))
        }
        AcceptTarget::Admin | AcceptTarget::SitePort { .. } => Ok(()),
    }
}

/// A new admin connection always gets in. Over the limit, the source with most loses its oldest, which is returned.
fn admit_admin(peer: SocketAddr, task: AbortHandle) -> Option<SocketAddr> {
    let mut open = ADMIN_CONNECTIONS.lock();
    open.retain(|(_, task)| !task.is_finished());
    open.push_back((peer, task));
    if open.len() <= MAX_ADMIN_CONNECTIONS {
        return None;
    }
    let source = |index: usize| ClientPrefix::from(open[index].0.ip());
    let count = |index: &usize| (0..open.len()).filter(|&other| source(other) == source(*index)).count();
    let oldest = (0..open.len()).rev().max_by_key(count)?;
    let (evicted, task) = open.remove(oldest)?;
    task.abort();
    Some(evicted)
}
