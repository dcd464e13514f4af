//! One import's links: one to each address of its exporter.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustls::ClientConfig;
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use crate::config;
use crate::dial::{Peers, Protocol, Resolver, Route};
use crate::link::message::{Notice, Opening};
use crate::link::{self, Channel, LinkClient, LinkCounters, Opener, Roles, Unserved, Upgraded};
use crate::net::{Destinations, HostPort};
use crate::telemetry::{Reason, Refusal, Refusals};
use crate::tunnel::probe::{MAX_REPLY, Outcome, Probe, Reply};
use crate::tunnel::status::ImportStatus;

/// How long a connection waits for a link. Behind one address, a killed replica's takes a moment to replace.
const RELINK: Duration = Duration::from_secs(3);

/// Dropping it ends the links.
pub struct Import {
    /// Of the invitation.
    pub(super) token_id: Option<String>,
    links: Arc<ExporterLinks>,
    _task: AbortOnDropHandle<()>,
}

struct ExporterLinks {
    client: LinkClient,
    peers: Peers<Arc<Opener>>,
    counters: Arc<LinkCounters>,
    refusals: Refusals,
}

impl Import {
    pub fn start(
        link: Arc<config::Link>,
        tls: Arc<ClientConfig>,
        resolver: &Resolver,
        refusals: Refusals,
    ) -> Arc<Self> {
        let token_id = crate::keys::unverified_id(link.invitation.token.expose());
        let (addresses, client) =
            (link.invitation.addresses.clone(), LinkClient::new(link, tls, resolver, Roles::TUNNEL));
        let links =
            Arc::new(ExporterLinks { client, peers: Peers::new(), counters: Arc::default(), refusals });
        let task = tokio::spawn(Peers::keep(links.clone(), links.client.dialer.clone(), addresses));
        Arc::new(Self { token_id, links, _task: AbortOnDropHandle::new(task) })
    }

    pub async fn connect(&self, target: &HostPort, caller: SocketAddr) -> Result<Channel, Refusal> {
        let opened = self.open(&Opening::Caller { target: target.to_string(), peer: caller }, RELINK).await;
        opened.map_err(|why| {
            let (reason, why) = explain(why);
            Refusal::new(reason, format!("a connection to {target} was reset: {why}"))
        })
    }

    /// Waits for a link only as long as `relink`.
    pub async fn probe(&self, probe: &Probe, relink: Duration) -> Reply {
        let channel = match self.open(&Opening::Probe { target: probe.to_string() }, relink).await {
            Ok(channel) => channel,
            Err(why) => return Reply::new(Outcome::Unknown, explain(why).1),
        };
        let mut bytes = Vec::new();
        match channel.take(MAX_REPLY).read_to_end(&mut bytes).await {
            Ok(_) => Reply::parse(&bytes),
            Err(error) => Reply::new(Outcome::Unknown, error),
        }
    }

    async fn open(&self, opening: &Opening, relink: Duration) -> Result<Channel, Unserved> {
        let (peers, deadline) = (&self.links.peers, Instant::now() + relink);
        let mut changes = peers.changes();
        loop {
            let choose =
                |asked: &[_]| link::best(peers.all().into_iter().filter_map(|peer| peer.session), asked);
            match link::open(opening, choose).await {
                Err(Unserved::NoLink) if timeout_at(deadline, changes.changed()).await.is_ok() => {}
                outcome => return outcome,
            }
        }
    }

    pub fn status(&self, destinations: &Destinations) -> ImportStatus {
        let ExporterLinks { client, peers, counters, .. } = &*self.links;
        ImportStatus {
            name: client.link.name.to_string(),
            export: client.link.invitation.name.to_string(),
            destinations: destinations.clone(),
            exporters: client.statuses(peers, |opener| opener.connection.status()),
            totals: counters.totals(),
        }
    }
}

fn explain(why: Unserved) -> (Reason, &'static str) {
    match why {
        Unserved::NoLink | Unserved::Draining => (Reason::LinkDown, "no link to the exporter is up"),
        Unserved::Unanswered => (Reason::LinkDown, "the exporter did not answer"),
        Unserved::Full => (Reason::LinkFull, "every link to the exporter is full"),
        Unserved::Declined => {
            (Reason::LinkDeclined, "the exporter does not list that host and port, or is at a limit")
        }
    }
}

impl Protocol for ExporterLinks {
    type Opened = Upgraded;
    type Session = Arc<Opener>;

    fn peers(&self) -> &Peers<Self::Session> {
        &self.peers
    }

    async fn open(&self, route: &Route) -> Result<Upgraded, String> {
        self.client.link_to(route, &self.refusals).await
    }

    async fn serve(&self, route: &Route, upgraded: Upgraded) -> String {
        let on_notice = |opener: &Arc<Opener>| {
            if self.peers.set_up(route, opener.clone()) {
                self.counters.links.fetch_add(1, Relaxed);
                tracing::info!(import = &*self.client.link.name, address = %route.target, "link up");
            }
        };
        Opener::run(upgraded, self.counters.clone(), self.peers.changes(), Notice::default, on_notice).await
    }

    fn is_busy(opener: &Self::Session) -> bool {
        opener.connection.open_streams() > 0
    }

    fn on_down(&self, route: &Route, reason: &str) {
        tracing::warn!(import = &*self.client.link.name, address = %route.target, reason, "link down");
    }

    fn on_retired(&self, route: &Route) {
        tracing::info!(import = &*self.client.link.name, address = %route.target, "an exporter's address has left DNS");
    }
}
