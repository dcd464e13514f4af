//! One export: the streams that its importers open, and the workloads that they lead to.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::cluster::{Catalog, Listing};
use super::policy::Policy;
use super::probe::{Outcome, Probe, Reply};
use super::status::ExportStatus;
use crate::access::Access;
use crate::keys::Keys;
use crate::link::message::Opening;
use crate::link::{
    AcceptedLink, Acceptor, AcceptorSettings, AcceptorStatus, Channel, Incoming, LinkContext, Roles,
};
use crate::net::{
    Capacity, Carrier, Entrance, Forwards, HostPort, LinkIo, Origin, SlotTable, Stream, WorkloadConnection,
    copy,
};
use crate::telemetry::{Reason, Refusal};

pub struct Export {
    pub acceptor: Arc<Acceptor>,
    entrance: Entrance<ExportSettings>,
    failures: AtomicU64,
    is_stopping: AtomicBool,
    context: LinkContext,
}

/// Each workload's connection takes one of `slots`, and is one of the `forwards` that a drain waits for.
pub struct ExportSettings {
    pub policy: Policy,
    pub capacity: Capacity,
    pub slots: SlotTable,
    pub forwards: Forwards,
}

impl Export {
    /// Starts one, or gives `running` these settings, which closes only the links and connections that they forbid.
    pub fn reconfigure(
        running: Option<Arc<Self>>,
        settings: ExportSettings,
        keys: &Arc<Keys>,
        access: &Arc<Access>,
        context: &LinkContext,
    ) -> Arc<Self> {
        let (config, name) = (settings.policy.export.clone(), settings.policy.export.name.clone());
        let check_origin = Arc::new(move |origin: &Origin| {
            if origin.link.is_none() && config.entrances.listen.is_none() {
                return Err(Refusal::new(
                    Reason::UnknownExport,
                    "the export is no longer served at this address",
                ));
            }
            origin.check(config.allow_from.as_ref(), &config.entrances.links)
        });
        let links = AcceptorSettings {
            keys: keys.clone(),
            access: access.clone(),
            check_origin,
            targets: vec![name.to_string()],
        };
        if let Some(export) = running {
            export.acceptor.reconfigure(links);
            export.entrance.reconfigure(settings);
            return export;
        }
        let context = &LinkContext { streams: settings.forwards.export_streams.clone(), ..context.clone() };
        Arc::new_cyclic(|export: &Weak<Self>| {
            let export = export.clone();
            let on_stream = move |link: &Arc<AcceptedLink>, opening, incoming| {
                export.upgrade().map_or(Ok(()), |export| export.answer(link, opening, incoming))
            };
            Self {
                acceptor: Acceptor::new(Roles::TUNNEL, name, links, context, Some(Box::new(on_stream))),
                entrance: Entrance::new(settings),
                failures: AtomicU64::new(0),
                is_stopping: AtomicBool::new(false),
                context: context.clone(),
            }
        })
    }

    pub fn catalog(&self) -> Option<Arc<Catalog>> {
        self.entrance.settings().policy.catalog.clone()
    }

    /// Leaves new streams unanswered until their link ends. An importer gives up on a stream that is declined,
    /// but takes this one to another replica, even one behind the same address.
    pub fn stop_answering(&self) {
        self.is_stopping.store(true, Relaxed);
    }

    /// Resets every connection, and refuses new ones. The links stay.
    pub fn close(&self) {
        self.entrance.close();
    }

    fn answer(
        self: Arc<Self>,
        link: &Arc<AcceptedLink>,
        opening: Opening,
        incoming: Incoming,
    ) -> Result<(), Refusal> {
        let malformed = |error| Refusal::new(Reason::LinkStream, format!("{error}"));
        let settings = self.entrance.settings();
        // Called once the stream has been judged, so that a refused one evicts nobody.
        let open_slot = || {
            let slot = settings.slots.open_slot(link.origin.peer.ip(), settings.capacity);
            let mut slot = slot.map_err(Refusal::limit)?;
            slot.trust();
            Ok::<_, Refusal>(slot)
        };
        if self.is_stopping.load(Relaxed) {
            let slot = open_slot()?;
            tokio::spawn(async move {
                incoming.hold().await;
                drop(slot);
            });
            return Ok(());
        }
        self.entrance.settings_if_open()?;
        match opening {
            Opening::Names => {
                let (slot, channel) = (open_slot()?, incoming.accept());
                tokio::spawn(async move {
                    // The importer asks again, and then hears of the new settings.
                    tokio::select! { _ = announce(&settings.policy, channel) => {}, () = self.entrance.replaced(&settings) => {} }
                    drop(slot);
                });
            }
            Opening::Caller { target, peer: unit } => {
                let target = HostPort::parse(&target, None).map_err(malformed)?;
                settings.policy.lists(&target.host, Some(target.port))?;
                // Accepted before the dial, so that a slow target is not taken for a dead link.
                let (slot, channel, link) = (open_slot()?, incoming.accept(), link.clone());
                settings.forwards.spawn(async move {
                    if let Err(refusal) = self.forward(&target, channel, &link, unit).await {
                        self.context.refuse(
                            &self.entrance.settings().policy.export.name,
                            &refusal,
                            link.origin.peer,
                        );
                    }
                    drop(slot);
                });
            }
            Opening::Probe { target } => {
                let probe = Probe::parse(&target).map_err(malformed)?;
                let (slot, mut channel) = (open_slot()?, incoming.accept());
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

    async fn forward(
        &self,
        target: &HostPort,
        channel: Channel,
        link: &AcceptedLink,
        unit: SocketAddr,
    ) -> Result<(), Refusal> {
        // Boxed, so that the attempts take no room in a connection's task afterwards. A dial ends with its stream,
        // so that no request from a link that has been revoked meanwhile is delivered.
        let dial = async { self.entrance.settings().policy.connect(target).await };
        let Some(socket) = Box::pin(channel.stopped().run_until_cancelled_owned(dial)).await else {
            return Ok(());
        };
        let socket = socket.inspect_err(|_| _ = self.failures.fetch_add(1, Relaxed))?;
        let (ip, name) = (
            socket.peer_addr().ok().map(|address| address.ip()),
            self.entrance.settings().policy.export.name.clone(),
        );
        let carrier = Carrier::Export { name: &name, id: &link.token_id, unit: unit.ip() };
        let audit = WorkloadConnection::begin(carrier, link.origin.peer.ip(), target);
        let check =
            |ExportSettings { policy, .. }: &ExportSettings| match ip.filter(|&ip| !policy.may_dial(ip)) {
                Some(ip) => Err(Refusal::new(Reason::NotExported, format!("{ip} is now in a `never` space"))),
                None => Ok(policy.lists(&target.host, Some(target.port))?),
            };
        let carry = pin!(async {
            copy::carry(channel.into(), Stream::Tcp(socket), &[&audit.traffic]).await;
            Ok(())
        });
        self.entrance.guard(check, carry).await
    }

    pub fn status(&self) -> ExportStatus {
        let (AcceptorStatus { links, last_error, totals }, config) =
            (self.acceptor.status(), self.entrance.settings().policy.export.clone());
        ExportStatus {
            name: config.name.to_string(),
            destinations: config.destinations.clone(),
            advertise: config.advertise.clone(),
            importers: links,
            last_error,
            failures_total: self.failures.load(Relaxed),
            cluster: self.catalog().map(|catalog| catalog.snapshot().status.clone()),
            is_linked_elsewhere: None,
            totals,
        }
    }
}

/// Sends a listing now and after each change, until the importer leaves.
async fn announce(policy: &Policy, mut channel: Channel) -> std::io::Result<()> {
    let (export, end) = (&policy.export.destinations, &mut [0]);
    let Some(catalog) = &policy.catalog else {
        channel.write_all(&Listing::exact(export, "it has no [kubernetes] table").render(export)).await?;
        return channel.read(end).await.map(drop);
    };
    let mut snapshots = catalog.snapshots.clone();
    loop {
        let line = snapshots.borrow_and_update().line.clone();
        channel.write_all(&line).await?;
        tokio::select! {
            true = async { snapshots.wait_for(|snapshot| snapshot.line != line).await.is_ok() } => {}
            outcome = channel.read(end) => return outcome.map(drop),
        }
    }
}

impl From<Reply> for Refusal {
    fn from(Reply { outcome, detail }: Reply) -> Self {
        Self::new(
            if outcome == Outcome::NotExported { Reason::NotExported } else { Reason::NoTarget },
            detail,
        )
    }
}
