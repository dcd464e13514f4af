//! Starts and reconfigures a hub, which decides which links may stay.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::ServerConfig;

use super::handshake::Denied;
use super::{Hub, State};
use crate::access::Access;
use crate::config::{self, Name};
use crate::keys::Keys;
use crate::keys::tls::{self, TlsError};
use crate::net::Host;
use crate::telemetry::Refusals;

impl Hub {
    pub fn server_config(config: &config::Hub, keys: &Arc<Keys>) -> Result<Arc<ServerConfig>, TlsError> {
        let names: Vec<Host> = config.advertise.iter().map(|address| address.host.clone()).collect();
        tls::server_config(keys, &names)
    }

    /// `tls` is the [`Hub::server_config`] of `config` and `keys`.
    pub fn start(
        config: &config::Hub,
        tls: Arc<ServerConfig>,
        keys: Arc<Keys>,
        access: Arc<Access>,
        refusals: Refusals,
    ) -> Arc<Self> {
        let mut state = State { tls, keys, access, sites: BTreeMap::new() };
        state.set_sites(&config.sites);
        let (draining, changes) = Default::default();
        Arc::new(Self { state: Mutex::new(state), refusals, draining, changes })
    }

    /// Closes the links and callers that the new settings forbid, and no others.
    pub fn apply(&self, config: &config::Hub, tls: Arc<ServerConfig>, keys: Arc<Keys>, access: Arc<Access>) {
        let mut state = self.state.lock();
        (state.tls, state.keys) = (tls, keys);
        state.set_sites(&config.sites);
        drop(state);
        self.set_access(access);
    }

    pub fn set_access(&self, access: Arc<Access>) {
        let state = &mut *self.state.lock();
        state.access = access;
        for link in state.sites.values().flat_map(|site| &site.links) {
            if let Err(denied) = state.verify(&link.token) {
                link.opener.connection.close(&denied.to_string());
            }
        }
    }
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
