//! One export: its importers' links, and the streams that they open.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Once};

use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;

use crate::access::Access;
use crate::config::Name;
use crate::keys::{ExportToken, Keys};
use crate::link::hello::Malformed;
use crate::link::message::{Notice, Opening};
use crate::link::{self, Channel, Incoming, LinkConnection, LinkCounters, SiteLinkStatus, Upgraded};
use crate::net::{Capacity, Carrier, Forwards, HostPort, Slot, SlotTable, Stream, WorkloadConnection};
use crate::secret::Secret;
use crate::telemetry::{Reason, Refusal, Refusals};
use crate::tunnel::policy::Policy;
use crate::tunnel::probe::{Outcome, Probe, Reply};
use crate::tunnel::status::ExportStatus;

/// Links of all importers to one export.
const MAX_LINKS: usize = 256;

#[derive(Clone)]
pub struct ExportSettings {
    pub policy: Policy,
    pub keys: Arc<Keys>,
    pub access: Arc<Access>,
    pub capacity: Capacity,
}

/// An importer, as it is judged again at each reload.
pub struct Peer {
    pub source: SocketAddr,
    /// The link to a hub that it came by, if any.
    pub link: Option<Name>,
    pub token: Secret,
    pub token_id: String,
}

pub struct Export {
    name: Name,
    /// Every open connection follows these, to learn whether it may stay.
    settings: watch::Sender<Arc<ExportSettings>>,
    state: Mutex<State>,
    counters: Arc<LinkCounters>,
    failures: AtomicU64,
    draining: AtomicBool,
    /// Tells every link to look at `draining` again.
    changes: watch::Sender<()>,
    refusals: Refusals,
    slots: SlotTable,
    forwards: Forwards,
}

#[derive(Default)]
struct State {
    links: Vec<(Arc<Peer>, Arc<LinkConnection>)>,
    last_error: Option<String>,
    is_closed: bool,
}

impl ExportSettings {
    fn check(&self, peer: &Peer) -> Result<(), Refusal> {
        let (export, claims) = (&self.policy.export, verify(&self.keys, &peer.token)?);
        if self.access.is_revoked(&claims.id) {
            let detail = format!(
                "invitation {} is revoked; run `cmr-gateway invite --export {}` for a new one",
                claims.id, export.name
            );
            return Err(Refusal::new(Reason::LinkRevoked, detail));
        }
        if peer.link.as_ref().is_some_and(|link| !export.entrances.links.contains(link)) {
            return Err(Refusal::new(Reason::NotLinked, "the export is no longer served over this link"));
        }
        if peer.link.is_none() && export.entrances.listen.is_none() {
            return Err(Refusal::new(
                Reason::UnknownExport,
                "the export is no longer served at this address",
            ));
        }
        if export.allows_source(peer.source.ip()) { Ok(()) } else { Err(Refusal::source_not_allowed()) }
    }
}

pub fn verify(keys: &Keys, token: &Secret) -> Result<ExportToken, Refusal> {
    keys.verify(token.expose()).map_err(|error| {
        Refusal::new(
            Reason::LinkToken,
            format!("{error}; run `cmr-gateway invite --export NAME` on the exporter"),
        )
    })
}

impl Export {
    /// Each workload's connection takes one of `slots`, and is one of the `forwards` that a drain waits for.
    pub fn start(
        settings: ExportSettings,
        refusals: Refusals,
        slots: SlotTable,
        forwards: Forwards,
    ) -> Arc<Self> {
        Arc::new(Self {
            name: settings.policy.export.name.clone(),
            settings: watch::Sender::new(Arc::new(settings)),
            state: Mutex::default(),
            counters: Arc::default(),
            failures: AtomicU64::new(0),
            draining: AtomicBool::new(false),
            changes: watch::Sender::default(),
            refusals,
            slots,
            forwards,
        })
    }

    /// Closes the links and connections that the new settings forbid, and no others.
    pub fn reconfigure(&self, settings: ExportSettings) {
        let state = self.state.lock();
        for (peer, connection) in &state.links {
            if let Err(refusal) = settings.check(peer) {
                connection.close(&refusal.detail);
            }
        }
        self.settings.send_replace(Arc::new(settings));
    }

    pub fn set_access(&self, access: Arc<Access>) {
        self.reconfigure(ExportSettings { access, ..(*self.settings()).clone() });
    }

    /// Asks importers to prefer other replicas.
    pub fn drain(&self) {
        self.draining.store(true, Relaxed);
        self.changes.send_replace(());
    }

    pub fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        state.links.iter().for_each(|(_, connection)| connection.close("the export has ended"));
    }

    pub fn settings(&self) -> Arc<ExportSettings> {
        self.settings.borrow().clone()
    }

    /// Whether this importer would get a link now.
    pub(super) fn check(&self, peer: &Peer) -> Result<(), Refusal> {
        self.check_with(&mut self.state.lock(), peer)
    }

    fn check_with(&self, state: &mut State, peer: &Peer) -> Result<(), Refusal> {
        let outcome = if state.is_closed {
            Err(Refusal::new(Reason::Draining, "the export has ended"))
        } else if state.links.len() >= MAX_LINKS {
            Err(Refusal::new(Reason::LinkFull, format!("export {} already has {MAX_LINKS} links", self.name)))
        } else {
            self.settings().check(peer)
        };
        outcome.inspect_err(|refusal| state.last_error = Some(refusal.detail.clone()))
    }

    /// Serves an importer's link until it ends.
    pub(super) async fn serve(self: &Arc<Self>, upgraded: Upgraded, peer: Peer) {
        let (peer, listed) = (Arc::new(peer), Once::new());
        let own = || Notice { draining: self.draining.load(Relaxed), ..Notice::default() };
        let on_notice = |connection: &Arc<LinkConnection>| listed.call_once(|| self.enter(&peer, connection));
        let on_stream = |connection: &Arc<LinkConnection>, opening, incoming| {
            // A stream may overtake the first notice, and no revocation would find a link that is not listed.
            on_notice(connection);
            if !connection.is_closed() {
                self.open_stream(connection, &peer, opening, incoming)
                    .unwrap_or_else(|refusal| self.refuse(&refusal, &peer));
            }
        };
        let reason = link::respond(
            upgraded,
            self.counters.clone(),
            self.changes.subscribe(),
            own,
            on_notice,
            on_stream,
        )
        .await;
        tracing::warn!(export = &*self.name, source = %peer.source, reason, "link down");
        let mut state = self.state.lock();
        state.links.retain(|(other, _)| !Arc::ptr_eq(other, &peer));
        state.last_error = Some(reason);
    }

    fn enter(&self, peer: &Arc<Peer>, connection: &Arc<LinkConnection>) {
        let mut state = self.state.lock();
        // A reload may have come since the hello.
        if let Err(refusal) = self.check_with(&mut state, peer) {
            return connection.close(&refusal.detail);
        }
        state.links.push((peer.clone(), connection.clone()));
        self.counters.links.fetch_add(1, Relaxed);
        tracing::info!(target: "audit", export = &*self.name, source = %peer.source, id = peer.token_id, "link up");
    }

    fn open_stream(
        self: &Arc<Self>,
        connection: &LinkConnection,
        peer: &Arc<Peer>,
        opening: Result<Opening, Malformed>,
        incoming: Incoming,
    ) -> Result<(), Refusal> {
        let malformed = |error: &dyn std::fmt::Display| Refusal::new(Reason::LinkStream, error.to_string());
        let settings = self.settings();
        match opening.map_err(|error| malformed(&error))? {
            Opening::Caller { target, peer: unit } => {
                let target = HostPort::parse(&target, None).map_err(|error| malformed(&error))?;
                settings.policy.lists(&target.host, Some(target.port)).map_err(refusal_of)?;
                let (slot, (channel, pump)) =
                    (self.slot(peer, &settings)?, Channel::new(connection.meter.clone()));
                self.counters.streams.fetch_add(1, Relaxed);
                // Accepted before the dial, so that a slow target is not taken for a dead link.
                tokio::spawn(incoming.accept(pump));
                self.forwards.spawn(self.clone().forward(target, channel, peer.clone(), unit, slot));
            }
            Opening::Probe { target } => {
                let probe = Probe::parse(&target).map_err(|error| malformed(&error))?;
                let (slot, (mut channel, pump)) = (self.slot(peer, &settings)?, Channel::new(Arc::default()));
                tokio::spawn(incoming.accept(pump));
                tokio::spawn(async move {
                    let _ = channel.write_all(&settings.policy.answer(&probe).await.render()).await;
                    let _ = channel.shutdown().await;
                    drop(slot);
                });
            }
            Opening::Control => {}
        }
        Ok(())
    }

    fn slot(&self, peer: &Peer, settings: &ExportSettings) -> Result<Slot, Refusal> {
        let mut slot = self.slots.open_slot(peer.source.ip(), settings.capacity).map_err(Refusal::limit)?;
        slot.trust();
        Ok(slot)
    }

    async fn forward(
        self: Arc<Self>,
        target: HostPort,
        channel: Channel,
        peer: Arc<Peer>,
        unit: SocketAddr,
        _slot: Slot,
    ) {
        // Boxed, so that the attempts take no room in a connection's task afterwards.
        let socket = match Box::pin(self.settings().policy.connect(&target)).await {
            Ok(socket) => socket,
            Err(reply) => {
                self.failures.fetch_add(1, Relaxed);
                return self.refuse(&refusal_of(reply), &peer);
            }
        };
        let (ip, mut settings) = (socket.peer_addr().map(|address| address.ip()), self.settings.subscribe());
        let carrier = Carrier::Export { name: &self.name, id: &peer.token_id, unit: unit.ip() };
        let audit = WorkloadConnection::begin(carrier, peer.source.ip(), &target);
        let counts = [&audit.traffic];
        let is_forbidden = |ExportSettings { policy, .. }: &ExportSettings| {
            policy.lists(&target.host, Some(target.port)).is_err()
                || ip.as_ref().is_ok_and(|&ip| !policy.may_dial(ip))
        };
        tokio::select! {
            biased;
            () = async { drop(settings.wait_for(|settings| is_forbidden(settings)).await) } => {
                tracing::info!(export = &*self.name, %target, "closed a connection that is no longer allowed");
            }
            () = link::carry(Stream::Tcp(socket), channel, false, &counts) => {}
        }
    }

    fn refuse(&self, refusal: &Refusal, peer: &Peer) {
        self.refusals.record(&self.name, refusal.reason, Some(peer.source.ip()), &refusal.detail);
    }

    pub fn status(&self) -> ExportStatus {
        let state = self.state.lock();
        let importers = state.links.iter().map(|(peer, connection)| SiteLinkStatus {
            source: peer.source,
            token_id: peer.token_id.clone(),
            session: connection.status(),
        });
        ExportStatus {
            name: self.name.to_string(),
            destinations: self.settings().policy.export.destinations.clone(),
            advertise: self.settings().policy.export.advertise.clone(),
            importers: importers.collect(),
            last_error: state.last_error.clone(),
            failures_total: self.failures.load(Relaxed),
            totals: self.counters.totals(),
        }
    }
}

fn refusal_of(reply: Reply) -> Refusal {
    Refusal::new(
        if reply.outcome == Outcome::NotExported { Reason::NotExported } else { Reason::NoTarget },
        reply.detail,
    )
}
