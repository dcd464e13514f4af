//! From a new connection, on a socket or a link, to whatever serves it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};
use tracing::Instrument;

use super::Running;
use super::generation::Generation;
use super::plan::AcceptTarget;
use super::sockets::{Accepted, OnAccept};
use crate::config::Name;
use crate::controller::Caller;
use crate::link::{Arrival, HubDrain};
use crate::net::{Stream, proxy_header};
use crate::status;
use crate::telemetry::{ConnectionSpan, Reason, Refusal};
use crate::text::excerpt;
use crate::tunnel::Importer;

/// How long a caller that may be a health check has to show it, by hanging up.
const CHECK_PATIENCE: Duration = Duration::from_millis(500);
/// Such callers hold no slot. Those over this bound are judged at once.
static POSSIBLE_CHECKS: Semaphore = Semaphore::const_new(64);

pub fn from_sockets(running: &Arc<Running>) -> OnAccept {
    let running = Arc::downgrade(running);
    Arc::new(move |configured, accepted| {
        let Some(running) = running.upgrade() else { return };
        match accepted {
            Ok(Accepted::Connection(socket, peer)) => running.accept_from_socket(configured, socket, peer),
            Ok(Accepted::Datagram(socket, packet, peer)) => {
                if let Some(importer) = running.current().tunnels.importer.clone() {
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

pub fn from_links(running: Weak<Running>) -> Arc<dyn Fn(Arrival) + Send + Sync> {
    Arc::new(move |arrival| {
        if let Some(running) = running.upgrade() {
            running.accept_from_link(arrival);
        }
    })
}

impl Running {
    fn accept_from_socket(self: Arc<Self>, configured: SocketAddr, socket: TcpStream, peer: SocketAddr) {
        let generation = self.current();
        let Some(listener) = generation.listeners.get(&configured) else { return };
        if listener.proxy_protocol_from.contains(peer.ip()) {
            tokio::spawn(self.accept_from_balancer(configured, socket, peer));
        } else {
            self.dispatch_unless_check(configured, socket, peer, false);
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
                self.dispatch_unless_check(configured, socket, peer, peer == own);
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

    /// A health check hangs up without sending data. Only a caller that looks like one, or would be refused, is
    /// given time to, because a workload may speak first. Whatever is not a check is judged as `peer`.
    fn dispatch_unless_check(
        self: Arc<Self>,
        configured: SocketAddr,
        socket: TcpStream,
        peer: SocketAddr,
        has_checks_header: bool,
    ) {
        let generation = self.current();
        let Some(listener) = generation.listeners.get(&configured) else { return };
        let may_be_check = has_checks_header
            || !allows(&generation, &listener.target, peer.ip().to_canonical())
            || matches!(listener.target, AcceptTarget::Importer) && !Importer::is_redirected(&socket);
        let Some(permit) = may_be_check.then(|| POSSIBLE_CHECKS.try_acquire().ok()).flatten() else {
            return self.dispatch(&generation, &listener.target, Stream::Tcp(socket), peer, None);
        };
        tokio::spawn(async move {
            let has_hung_up =
                matches!(timeout(CHECK_PATIENCE, socket.peek(&mut [0])).await, Ok(Ok(0) | Err(_)));
            drop(permit);
            let generation = self.current();
            if let Some(listener) = generation.listeners.get(&configured).filter(|_| !has_hung_up) {
                self.dispatch(&generation, &listener.target, Stream::Tcp(socket), peer, None);
            }
        });
    }

    fn accept_from_link(self: Arc<Self>, Arrival { link, target, peer, stream, hub }: Arrival) {
        let generation = self.current();
        match generation.linked.get(&link).and_then(|targets| targets.get(target.as_str())) {
            // Only a controller's caller can be asking for a discharge, which no other hub would get.
            Some(AcceptTarget::Service(..) | AcceptTarget::Exports { .. }) if hub.is_replaced() => {
                let detail = "a caller came through a hub that is draining, and this site has another";
                self.refuse(&link, &Refusal::new(Reason::Draining, detail), peer);
            }
            Some(target) => self.dispatch(&generation, target, stream, peer, Some((link, hub))),
            None => {
                let name = excerpt(&target, 64);
                let detail = format!(
                    "the hub asked for \"{name}\", but no controller, service or export of that name lists this link"
                );
                self.refuse(&link, &Refusal::new(Reason::NotLinked, detail), peer);
            }
        }
    }

    fn dispatch(
        self: &Arc<Self>,
        generation: &Generation,
        target: &AcceptTarget,
        stream: Stream,
        peer: SocketAddr,
        link: Option<(Name, HubDrain)>,
    ) {
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        if let Err(refusal) = self.spawn_for(generation, target.clone(), stream, peer, link) {
            self.refuse(target.role().1, &refusal, peer);
        }
    }

    fn spawn_for(
        self: &Arc<Self>,
        generation: &Generation,
        target: AcceptTarget,
        stream: Stream,
        peer: SocketAddr,
        link: Option<(Name, HubDrain)>,
    ) -> Result<(), Refusal> {
        let trace = ConnectionSpan::open(target.role(), peer, link.as_ref().map(|(link, _)| &**link));
        let limits = generation.config.limits;
        let open_slot =
            || self.process.connections.open_slot(peer.ip(), generation.capacity).map_err(Refusal::limit);
        match target {
            AcceptTarget::Admin => {
                let permit = self.admin_slots.clone().try_acquire_owned();
                let permit = permit
                    .map_err(|_| Refusal::new(Reason::AdminBusy, "too many admin connections at once"))?;
                let serve = status::serve(stream, peer, self.clone());
                tokio::spawn(trace.run(permit, serve));
            }
            AcceptTarget::Controllers { index, .. } => {
                let port = generation.ports[index].clone();
                port.screen(peer.ip())?;
                let (link, hub) = link.unzip();
                // The caller owns `trace`, because a relay outlives this task.
                let (span, caller) = (trace.span.clone(), Caller { peer, link, slot: open_slot()?, trace });
                let serve = async move {
                    port.serve(stream, caller).await;
                    // Whatever still holds the stream is a relay, which could be given a challenge.
                    hub.into_iter().for_each(HubDrain::reset_stream_on_drain);
                };
                self.process.proxy.requests.spawn(serve.instrument(span));
            }
            AcceptTarget::Service(name) => {
                let (config, service) =
                    (&generation.config.services[&name], generation.services[&name].clone());
                // One that the service will refuse must not evict another first.
                let mut slot = config.allow_from.contains(peer.ip()).then(open_slot).transpose()?;
                slot.iter_mut().for_each(|slot| slot.trust());
                self.process
                    .forwards
                    .spawn(trace.run(slot, async move { service.serve(stream, peer).await }));
            }
            AcceptTarget::Exports { label, index } => {
                let (port, running) = (generation.tunnels.ports[index].clone(), self.clone());
                port.screen(peer.ip())?;
                self.process.proxy.count_handshake(peer.ip(), &limits)?;
                let mut slot = open_slot()?;
                let (evicted, deadline) = (slot.evicted(), Instant::now() + limits.handshake_timeout);
                tokio::spawn(trace.run((), async move {
                    let on_verified = || slot.trust();
                    tokio::select! {
                        outcome = port.serve(stream, peer, link.map(|(link, _)| link), deadline, on_verified) => {
                            outcome.unwrap_or_else(|refusal| running.refuse(&label, &refusal, peer));
                        }
                        _ = evicted => {}
                    }
                }));
            }
            AcceptTarget::Importer => {
                let (Some(importer), Stream::Tcp(socket)) = (generation.tunnels.importer.clone(), stream)
                else {
                    return Ok(());
                };
                // A clean close would look like an empty answer from the workload.
                let _ = socket.set_zero_linger();
                // One that the importer will refuse must not evict another first.
                let mut slot = importer.check_source(peer.ip()).is_ok().then(open_slot).transpose()?;
                slot.iter_mut().for_each(|slot| slot.trust());
                self.process
                    .forwards
                    .spawn(trace.run(slot, async move { importer.serve(socket, peer).await }));
            }
            AcceptTarget::Dns => {
                let Some(importer) = generation.tunnels.importer.clone() else { return Ok(()) };
                importer.check_source(peer.ip())?;
                let mut slot = open_slot()?;
                slot.trust();
                tokio::spawn(trace.run(slot, async move { importer.serve_dns(stream, peer).await }));
            }
            AcceptTarget::SitePort { site, name } => {
                let Some(hub) = generation.hub.clone() else { return Ok(()) };
                // Only the site can tell a stranger from a consumer, and it closes those that it refuses.
                let mut slot = open_slot()?;
                slot.trust();
                // Even during a drain, because the caller may be asking for a discharge.
                self.process.forwards.awaited.spawn(
                    trace.run(slot, async move { hub.serve_caller(&site, &name, stream, peer).await }),
                );
            }
            AcceptTarget::Hub => {
                let Some(hub) = generation.hub.clone() else { return Ok(()) };
                self.process.proxy.count_handshake(peer.ip(), &limits)?;
                let mut slot = open_slot()?;
                let evicted = slot.evicted();
                tokio::spawn(trace.run((), async move {
                    tokio::select! {
                        () = hub.serve_link(stream, peer, limits.handshake_timeout, || slot.trust()) => {}
                        _ = evicted => {}
                    }
                }));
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

/// Whether the target's `allow_from`, if it has one, holds this source.
fn allows(generation: &Generation, target: &AcceptTarget, source: IpAddr) -> bool {
    match target {
        AcceptTarget::Controllers { index, .. } => generation.ports[*index].allows(source),
        AcceptTarget::Service(name) => generation.config.services[name].allow_from.contains(source),
        AcceptTarget::Exports { index, .. } => generation.tunnels.ports[*index].screen(source).is_ok(),
        AcceptTarget::Importer | AcceptTarget::Dns => {
            generation.tunnels.importer.iter().all(|importer| importer.check_source(source).is_ok())
        }
        AcceptTarget::Admin | AcceptTarget::Hub | AcceptTarget::SitePort { .. } => true,
    }
}
