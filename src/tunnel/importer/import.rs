//! One import: what it asks of its exporter.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use tokio::io::AsyncReadExt;

use crate::config;
use crate::dial::Resolver;
use crate::keys::unverified_id;
use crate::link::message::Opening;
use crate::link::{Channel, LinkContext, LinkDialer, LinkStatus};
use crate::net::{Carrier, Destinations, HostPort, Stream, WorkloadConnection, copy};
use crate::telemetry::Refusal;
use crate::tunnel::probe::{MAX_REPLY, Outcome, Probe, Reply};
use crate::tunnel::status::ImportStatus;

/// How long a connection waits for a link. Behind one address, a killed replica's takes a moment to replace.
const RELINK: Duration = Duration::from_secs(3);

/// Dropping it ends the links.
pub struct Import {
    pub links: LinkDialer,
    /// Of the invitation.
    token_id: Option<Arc<str>>,
}

impl Import {
    pub fn start(
        link: Arc<config::Link>,
        tls: Arc<ClientConfig>,
        resolver: &Resolver,
        context: &LinkContext,
    ) -> Arc<Self> {
        let token_id = unverified_id(link.invitation.token.expose()).map(Arc::from);
        Arc::new(Self { links: LinkDialer::start(link, tls, resolver, context, None), token_id })
    }

    pub async fn connect(&self, target: &HostPort, caller: SocketAddr) -> Result<Channel, Refusal> {
        let opening = Opening::Caller { target: target.to_string(), peer: caller };
        self.links.open(&opening, RELINK, &format!("a connection to {target}")).await
    }

    /// Joins a workload's connection to `target`, until it ends. `name` is this import's.
    pub async fn carry(
        self: Arc<Self>,
        name: &str,
        stream: Stream,
        caller: SocketAddr,
        target: &HostPort,
    ) -> Result<(), Refusal> {
        let (channel, id) = (Box::pin(self.connect(target, caller)).await?, self.token_id.clone());
        // Its links must end when a reload replaces it.
        drop(self);
        let audit =
            WorkloadConnection::begin(Carrier::Import { name, id: id.as_deref() }, caller.ip(), target);
        copy::carry(stream, channel.into(), &[&audit.traffic]).await;
        Ok(())
    }

    pub async fn open_names(&self) -> Result<Channel, Refusal> {
        self.links.open(&Opening::Names, RELINK, "the list of names").await
    }

    /// Waits for a link only as long as `relink`.
    pub async fn probe(&self, probe: &Probe, relink: Duration) -> Reply {
        let channel = match self
            .links
            .open(&Opening::Probe { target: probe.to_string() }, relink, "the question")
            .await
        {
            Ok(channel) => channel,
            Err(refusal) => return Reply::new(Outcome::Unknown, refusal),
        };
        let mut bytes = Vec::new();
        match channel.take(MAX_REPLY).read_to_end(&mut bytes).await {
            Ok(_) => Reply::parse(&bytes),
            Err(error) => Reply::new(Outcome::Unknown, error),
        }
    }

    pub fn status(&self, destinations: &Destinations) -> ImportStatus {
        let LinkStatus { name, site: export, hubs: exporters, totals } = self.links.status();
        ImportStatus { name, export, destinations: destinations.clone(), exporters, totals }
    }
}
