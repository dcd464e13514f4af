//! The links that a site or an importer dials: one to each address of its invitation, as DNS has them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustls::ClientConfig;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::client::{LinkClient, LinkError};
use super::hello::Purpose;
use super::message::{Notice, Opening};
use super::protocol::meter::{LinkCounters, Meter};
use super::protocol::opener::{self, Unserved};
use super::protocol::session::{LinkConnection, Peer};
use super::{Channel, Deliver, DialledLinkStatus, Incoming, LinkContext, LinkStatus, Roles, site};
use crate::config;
use crate::dial::{Peers, Protocol, Resolver, Route};
use crate::net::Io;
use crate::telemetry::{Reason, Refusal};

/// Dropping it ends the links.
pub struct LinkDialer {
    links: Arc<Links>,
    resolver: Resolver,
    _task: AbortOnDropHandle<()>,
}

struct Links {
    client: LinkClient,
    peers: Peers<Arc<LinkConnection>>,
    notice: watch::Sender<Notice>,
    counters: Arc<LinkCounters>,
    context: LinkContext,
    /// A site's. An importer opens the streams itself.
    deliver: Option<Deliver>,
    is_closed: AtomicBool,
}

impl LinkDialer {
    /// `tls` is [`super::client_config`] of the invitation's CA. With `deliver` this is a site, or else an importer.
    pub fn start(
        link: Arc<config::Link>,
        tls: Arc<ClientConfig>,
        resolver: &Resolver,
        context: &LinkContext,
        deliver: Option<Deliver>,
    ) -> Self {
        let (addresses, roles) =
            (link.invitation.addresses.clone(), if deliver.is_some() { Roles::HUB } else { Roles::TUNNEL });
        let links = Arc::new(Links {
            client: LinkClient::new(link, tls, resolver, roles),
            peers: Peers::new(),
            notice: watch::Sender::new(Notice { ends_relays: deliver.is_some(), ..Notice::default() }),
            counters: Arc::default(),
            context: context.clone(),
            deliver,
            is_closed: AtomicBool::new(false),
        });
        let task = tokio::spawn(Peers::keep(links.clone(), links.client.dialer.clone(), addresses));
        Self { links, resolver: resolver.clone(), _task: AbortOnDropHandle::new(task) }
    }

    /// Whether a reload to these settings can keep it.
    pub fn dials(&self, link: &config::Link, resolver: &Resolver) -> bool {
        *self.links.client.link == *link && self.resolver == *resolver
    }

    /// Opens a stream for `what`, which a refusal names. Waits for a link only as long as `relink`.
    pub async fn open(&self, opening: &Opening, relink: Duration, what: &str) -> Result<Channel, Refusal> {
        let (peers, deadline) = (&self.links.peers, Instant::now() + relink);
        let mut changes = peers.changes();
        loop {
            match opener::open(opening, || peers.sessions()).await {
                Err(Unserved::NoLink) if timeout_at(deadline, changes.changed()).await.is_ok() => {}
                outcome => return outcome.map_err(|why| why.refusal(self.links.client.roles.listener, what)),
            }
        }
    }

    /// Tells hubs what this site serves over the link, so that they can report a port that leads nowhere.
    pub fn set_targets(&self, targets: BTreeSet<String>) {
        self.links.notice.send_modify(|notice| notice.targets = Some(targets));
    }

    /// Asks hubs to prefer the site's other replicas. Where there is none, callers still arrive:
    /// those that are already here may need a new connection for a discharge.
    pub fn drain(&self) {
        self.links.notice.send_modify(|notice| notice.draining = true);
    }

    /// Declines every new caller, as a closed socket would, so that none is accepted and then cut off.
    pub fn close(&self) {
        self.links.is_closed.store(true, Relaxed);
    }

    /// Whether a link is up, or every address has failed.
    pub fn is_settled(&self) -> bool {
        let all = self.status().hubs;
        all.iter().any(|it| it.session.is_some())
            || !all.is_empty() && all.iter().all(|it| it.error.is_some())
    }

    pub fn status(&self) -> LinkStatus {
        let Links { client, peers, counters, .. } = &*self.links;
        let addresses = peers.all().into_iter().map(|peer| DialledLinkStatus {
            listed: peer.route.host,
            address: peer.route.target,
            session: peer.session.map(|connection| connection.status()),
            error: peer.error,
        });
        let unresolved = peers.unresolved().into_iter().map(|(listed, failure)| {
            let error =
                failure.map(|failure| LinkError::Dial(listed.host.clone(), failure).describe(client.roles));
            DialledLinkStatus { address: listed.clone(), listed, session: None, error }
        });
        LinkStatus {
            name: client.link.name.to_string(),
            site: client.link.invitation.name.to_string(),
            hubs: addresses.chain(unresolved).collect(),
            totals: counters.totals(),
        }
    }
}

impl Protocol for Links {
    type Opened = (Box<dyn Io>, Peer);
    type Session = Arc<LinkConnection>;

    fn peers(&self) -> &Peers<Self::Session> {
        &self.peers
    }

    /// A failure that is more than the network's is also recorded as a refusal.
    async fn open(&self, route: &Route) -> Result<Self::Opened, String> {
        self.client.dial(route, Purpose::Serve).await.map(|(io, peer, _)| (io, peer)).map_err(|error| {
            let text = error.describe(self.client.roles);
            let reason = match error {
                LinkError::Dial(_, failure) if failure.cause.is_certificate() => Reason::LinkHubCertificate,
                LinkError::Dial(..) => return text,
                LinkError::NotAGateway(_) => Reason::LinkHello,
                LinkError::Refused { .. } => Reason::LinkRefused,
            };
            self.context.refusals.record(
                &self.client.link.name,
                reason,
                None,
                &format!("{}: {text}", route.target),
            );
            text
        })
    }

    async fn serve(&self, route: &Route, (io, peer): Self::Opened) -> String {
        let (name, address) = (&self.client.link.name, route.socket_addr());
        let meter = Meter::new(&self.context, &self.counters, address.map(|address| address.ip()));
        let connection = &LinkConnection::new(peer, meter);
        let on_ready = || {
            self.peers.set_up(route, connection.clone());
            self.counters.links.fetch_add(1, Relaxed);
            let (link, import) = self.client.roles.log_fields(name);
            tracing::info!(link, import, address = %route.target, "link up");
        };
        let on_stream = self.deliver.as_ref().map(|deliver| {
            move |opening: Result<Opening, Refusal>, incoming: Incoming| {
                if self.is_closed.load(Relaxed) {
                    return;
                }
                let is_replaced = connection.is_draining()
                    && self.peers.sessions().iter().any(|other| !other.is_draining());
                if let Err(refusal) =
                    opening.and_then(|opening| site::answer(name, opening, incoming, is_replaced, deliver))
                {
                    self.context.refusals.record(name, refusal.reason, None, &refusal.detail);
                }
            }
        });
        connection.run(io, self.notice.subscribe(), on_ready, on_stream).await
    }

    fn is_busy(connection: &Self::Session) -> bool {
        connection.open_streams() > 0
    }

    fn on_down(&self, route: &Route, reason: &str) {
        let (link, import) = self.client.roles.log_fields(&self.client.link.name);
        tracing::warn!(link, import, address = %route.target, reason, "link down");
    }

    fn on_retired(&self, route: &Route) {
        let (link, import) = self.client.roles.log_fields(&self.client.link.name);
        tracing::info!(link, import, address = %route.target, "an address has left DNS");
    }
}
