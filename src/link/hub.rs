//! What a hub keeps for one site: its ports, whose callers are carried over the site's links.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio_util::task::TaskTracker;

use super::message::Opening;
use super::protocol::opener;
use super::{Acceptor, AcceptorSettings, AcceptorStatus, LinkContext, PortStatus, Roles, SiteStatus};
use crate::access::Access;
use crate::config::Name;
use crate::keys::Keys;
use crate::net::{Entrance, Stream, copy};
use crate::telemetry::{Reason, Refusal};

pub struct HubSite {
    pub acceptor: Arc<Acceptor>,
    ports: Entrance<Ports>,
}

/// By the site's name for what the port leads to.
type Ports = BTreeMap<Name, (SocketAddr, Arc<Port>)>;

#[derive(Default)]
struct Port {
    /// The callers that may be relays, and so may yet need this port for a discharge.
    relays: TaskTracker,
    connections: TaskTracker,
    connections_total: AtomicU64,
}

impl HubSite {
    /// Starts one, or gives `running` these settings, which closes only the links and callers that they forbid.
    pub fn reconfigure(
        running: Option<Arc<Self>>,
        (name, ports): (&Name, &BTreeMap<Name, SocketAddr>),
        keys: &Arc<Keys>,
        access: &Arc<Access>,
        context: &LinkContext,
    ) -> Arc<Self> {
        let settings = AcceptorSettings {
            keys: keys.clone(),
            access: access.clone(),
            check_origin: Arc::new(|_| Ok(())),
            targets: ports.keys().map(ToString::to_string).collect(),
        };
        let site = running.unwrap_or_else(|| {
            let acceptor = Acceptor::new(Roles::HUB, name.clone(), settings.clone(), context, None);
            Arc::new(Self { acceptor, ports: Entrance::new(Ports::new()) })
        });
        let ports = ports
            .iter()
            .map(|(target, &listen)| (target.clone(), (listen, site.port(target).unwrap_or_default())));
        site.ports.reconfigure(ports.collect());
        site.acceptor.reconfigure(settings);
        site
    }

    /// Serves one connection on the port for `target`, until it ends.
    pub async fn serve(&self, target: &str, stream: Stream, peer: SocketAddr) -> Result<(), Refusal> {
        let removed = || Refusal::new(Reason::NotLinked, format!("the port for {target} was removed"));
        let port = self.port(target).ok_or_else(removed)?;
        // A site starts no relay through a hub that drains.
        let _relay = (!self.acceptor.is_draining()).then(|| port.relays.token());
        let carry = pin!(async {
            let opening = Opening::Caller { target: target.to_owned(), peer };
            let opened = opener::open(&opening, || self.acceptor.connections()).await;
            let channel = opened.map_err(|why| why.refusal("site", &format!("a caller for {target}")))?;
            let _open = port.connections.token();
            port.connections_total.fetch_add(1, Relaxed);
            copy::carry(stream, channel.into(), &[]).await;
            Ok(())
        });
        self.ports.guard(|ports| ports.get(target).map(drop).ok_or_else(removed), carry).await
    }

    /// After [`Acceptor::drain`], waits until no caller of this port can be given a challenge. Returns whether
    /// the port has ever had a caller.
    pub async fn relays_ended(&self, target: &str) -> bool {
        let Some(port) = self.port(target) else { return false };
        port.relays.close();
        port.relays.wait().await;
        port.connections_total.load(Relaxed) > 0
    }

    /// Resets every caller, and refuses new ones. The links stay.
    pub fn close(&self) {
        self.ports.close();
    }

    fn port(&self, target: &str) -> Option<Arc<Port>> {
        Some(self.ports.settings().get(target)?.1.clone())
    }

    pub fn status(&self, name: &str) -> SiteStatus {
        let (connections, ports) = (self.acceptor.connections(), self.ports.settings());
        let ports = ports.iter().map(|(target, (listen, port))| PortStatus {
            target: target.to_string(),
            listen: *listen,
            unserved: !connections.is_empty() && connections.iter().all(|link| link.peer_lacks(target)),
            connections: port.connections.len() as u64,
            connections_total: port.connections_total.load(Relaxed),
        });
        let AcceptorStatus { links, last_error, totals } = self.acceptor.status();
        SiteStatus { name: name.to_owned(), links, ports: ports.collect(), last_error, totals }
    }
}
