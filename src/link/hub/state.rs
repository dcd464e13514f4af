//! Which sites are linked to a hub, and the ports that it keeps for them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::access::Access;
use crate::config::Name;
use crate::keys::Keys;
use crate::link::meter::LinkCounters;
use crate::link::opener::Opener;
use crate::link::{HubStatus, PortStatus, SiteLinkStatus, SiteStatus};
use crate::secret::Secret;
use crate::telemetry::Refusals;

pub struct Hub {
    pub(super) state: Mutex<State>,
    pub(super) refusals: Refusals,
    pub(super) draining: AtomicBool,
    /// Tells every link to look at `draining` again.
    pub(super) changes: watch::Sender<()>,
}

pub(super) struct State {
    pub(super) tls: Arc<ServerConfig>,
    pub(super) keys: Arc<Keys>,
    pub(super) access: Arc<Access>,
    pub(super) sites: BTreeMap<Name, SiteState>,
}

#[derive(Default)]
pub(super) struct SiteState {
    pub(super) links: Vec<Arc<Link>>,
    pub(super) ports: BTreeMap<Name, (SocketAddr, Arc<Port>)>,
    pub(super) counters: Arc<LinkCounters>,
    pub(super) last_error: Option<String>,
}

pub(super) struct Link {
    pub(super) source: SocketAddr,
    /// Kept so that new keys can judge it again.
    pub(super) token: Secret,
    pub(super) token_id: String,
    pub(super) opener: Arc<Opener>,
}

#[derive(Default)]
pub(super) struct Port {
    pub(super) removed: CancellationToken,
    /// The callers that may be relays, and so may yet need this port for a discharge.
    pub(super) relays: TaskTracker,
    pub(super) connections: AtomicU64,
    pub(super) connections_total: AtomicU64,
}

impl Hub {
    /// Asks the sites to end their relays. Callers still pass, since a consumer asks for a discharge at
    /// the very address that gave it the challenge.
    pub fn drain(&self) {
        self.draining.store(true, Relaxed);
        self.changes.send_replace(());
    }

    /// After [`Hub::drain`], waits until no caller of this port can be given a challenge. Returns whether
    /// the port has ever had a caller.
    pub async fn relays_ended(&self, site: &str, target: &str) -> bool {
        let Some(port) = self.port(site, target) else { return false };
        port.relays.close();
        port.relays.wait().await;
        port.connections_total.load(Relaxed) > 0
    }

    pub(super) fn port(&self, site: &str, target: &str) -> Option<Arc<Port>> {
        Some(self.state.lock().sites.get(site)?.ports.get(target)?.1.clone())
    }

    /// Ends every link and caller, and accepts no more.
    pub fn close(&self) {
        for (_, site) in std::mem::take(&mut self.state.lock().sites) {
            site.close("the hub has stopped");
        }
    }

    pub fn status(&self) -> HubStatus {
        HubStatus { sites: self.state.lock().sites.iter().map(|(name, site)| site.status(name)).collect() }
    }
}

impl SiteState {
    pub(super) fn close(self, why: &str) {
        self.links.iter().for_each(|link| link.opener.connection.close(why));
        self.ports.values().for_each(|(_, port)| port.removed.cancel());
    }

    fn status(&self, name: &str) -> SiteStatus {
        let links = self.links.iter().map(|link| SiteLinkStatus {
            source: link.source,
            token_id: link.token_id.clone(),
            session: link.opener.connection.status(),
        });
        let ports = self.ports.iter().map(|(target, (listen, port))| PortStatus {
            target: target.to_string(),
            listen: *listen,
            unserved: !self.links.is_empty()
                && self.links.iter().all(|link| link.opener.connection.peer_lacks(target)),
            connections: port.connections.load(Relaxed),
            connections_total: port.connections_total.load(Relaxed),
        });
        SiteStatus {
            name: name.to_owned(),
            links: links.collect(),
            ports: ports.collect(),
            last_error: self.last_error.clone(),
            totals: self.counters.totals(),
        }
    }
}
