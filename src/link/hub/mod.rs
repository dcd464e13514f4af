//! The public end of links: which sites are linked, and which of them may stay.

mod callers;
mod handshake;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use h2::client::SendRequest;
use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::handshake::Denied;
use super::meter::LinkCounters;
use super::session::LinkConnection;
use super::{HubStatus, PortStatus, SiteLinkStatus, SiteStatus};
use crate::config::{self, Name};
use crate::keys::Keys;
use crate::keys::tls::{self, TlsError};
use crate::net::Host;
use crate::secret::Secret;
use crate::telemetry::Refusals;

pub struct Hub {
    state: Mutex<State>,
    refusals: Refusals,
    draining: AtomicBool,
    /// Tells every link to look at `draining` again.
    changes: watch::Sender<()>,
}

struct State {
    tls: Arc<ServerConfig>,
    keys: Arc<Keys>,
    revoked: Arc<BTreeSet<String>>,
    sites: BTreeMap<Name, SiteState>,
}

#[derive(Default)]
struct SiteState {
    links: Vec<Arc<Link>>,
    ports: BTreeMap<Name, (SocketAddr, Arc<Port>)>,
    counters: Arc<LinkCounters>,
    last_error: Option<String>,
}

struct Link {
    source: SocketAddr,
    /// Kept so that new keys can judge it again.
    token: Secret,
    token_id: String,
    requests: SendRequest<Bytes>,
    session: Arc<LinkConnection>,
}

#[derive(Default)]
struct Port {
    removed: CancellationToken,
    /// The callers that may be relays, and so may yet need this port for a discharge.
    relays: TaskTracker,
    connections: AtomicU64,
    connections_total: AtomicU64,
}

impl Hub {
    pub fn new(
        config: Arc<config::Hub>,
        keys: Arc<Keys>,
        revoked: Arc<BTreeSet<String>>,
        refusals: Refusals,
    ) -> Result<Arc<Self>, TlsError> {
        let mut state = State { tls: server_config(&config, &keys)?, keys, revoked, sites: BTreeMap::new() };
        state.set_sites(&config.sites);
        let (draining, changes) = Default::default();
        Ok(Arc::new(Self { state: Mutex::new(state), refusals, draining, changes }))
    }

    /// Closes the links and callers that the new settings forbid, and no others. After an error
    /// nothing has changed.
    pub fn reconfigure(
        &self,
        config: Arc<config::Hub>,
        keys: Arc<Keys>,
        revoked: Arc<BTreeSet<String>>,
    ) -> Result<(), TlsError> {
        let tls = server_config(&config, &keys)?;
        let state = &mut *self.state.lock();
        (state.tls, state.keys, state.revoked) = (tls, keys, revoked);
        state.set_sites(&config.sites);
        for link in state.sites.values().flat_map(|site| &site.links) {
            if let Err(denied) = state.verify(&link.token) {
                link.session.close(&denied.to_string());
            }
        }
        Ok(())
    }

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

    fn port(&self, site: &str, target: &str) -> Option<Arc<Port>> {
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

fn server_config(config: &config::Hub, keys: &Arc<Keys>) -> Result<Arc<ServerConfig>, TlsError> {
    let names: Vec<Host> = config.advertise.iter().map(|address| address.host.clone()).collect();
    tls::server_config(keys, &names)
}

impl State {
    fn set_sites(&mut self, sites: &BTreeMap<Name, BTreeMap<Name, SocketAddr>>) {
        for (name, site) in self.sites.extract_if(.., |name, _| !sites.contains_key(name)) {
            site.close(&Denied::UnknownSite(name.to_string()).to_string());
        }
        for (name, ports) in sites {
            let site = self.sites.entry(name.clone()).or_default();
            for (_, (_, port)) in site.ports.extract_if(.., |target, _| !ports.contains_key(target)) {
                port.removed.cancel();
            }
            for (target, &listen) in ports {
                site.ports.entry(target.clone()).or_insert_with(|| (listen, Arc::default())).0 = listen;
            }
        }
    }
}

impl SiteState {
    fn close(self, why: &str) {
        self.links.iter().for_each(|link| link.session.close(why));
        self.ports.values().for_each(|(_, port)| port.removed.cancel());
    }

    fn status(&self, name: &str) -> SiteStatus {
        let links = self.links.iter().map(|link| SiteLinkStatus {
            source: link.source,
            token_id: link.token_id.clone(),
            session: link.session.status(),
        });
        let ports = self.ports.iter().map(|(target, (listen, port))| PortStatus {
            target: target.to_string(),
            listen: *listen,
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
