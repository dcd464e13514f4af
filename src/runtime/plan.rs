//! What a start or a reload will do, worked out without doing any of it.
//!
//! A plan holds no task or socket, so dropping one undoes nothing. Its only inputs beyond its arguments are the
//! system's root certificates and DNS settings, read when the configuration newly asks for them.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use rustls::{ClientConfig, ServerConfig};

use super::withdrawn::StoredAddresses;
use crate::config::{self, Config, Name};
use crate::dial::Resolver;
use crate::keys::tls::{self, TlsError};
use crate::keys::{Keys, KeysError};
use crate::link::{self, Roles};
use crate::net::{Capacity, Host, HostPort, Networks};

/// What a plan must know of the process.
pub struct ProcessLimits {
    pub open_files: usize,
    /// The listening sockets, by the address as configured.
    pub bound: Vec<SocketAddr>,
}

pub struct Plan {
    pub config: Arc<Config>,
    pub keys: Arc<Keys>,
    pub resolver: Resolver,
    pub capacity: Capacity,
    /// The sockets to open, and those that are no longer wanted, by the address as configured.
    pub bind: Vec<SocketAddr>,
    pub close: Vec<SocketAddr>,
    /// For dialling, by controller and by the CA in an invitation.
    pub controller_tls: BTreeMap<Name, Arc<ClientConfig>>,
    pub link_tls: BTreeMap<String, Arc<ClientConfig>>,
    pub port_plans: Vec<PortPlan>,
    pub link_port_plans: Vec<LinkPortPlan>,
    /// By the address as configured.
    pub listeners: BTreeMap<SocketAddr, Listener>,
    /// What links may ask for, by link and name.
    pub linked: BTreeMap<Name, BTreeMap<Name, AcceptTarget>>,
    stored: StoredAddresses,
}

/// The controllers that share one socket, or the one behind a name on a link.
pub struct PortPlan {
    pub label: Name,
    pub tls: Arc<ServerConfig>,
    pub controllers: Vec<Arc<config::Controller>>,
}

/// A hub's sites, the exports that share one socket, or the export behind a name on a link.
pub struct LinkPortPlan {
    pub roles: Roles,
    pub tls: Arc<ServerConfig>,
    pub names: Vec<Name>,
}

pub struct Listener {
    pub target: AcceptTarget,
    pub proxy_protocol_from: Networks,
}

/// What serves the connections of a socket, or of a name on a link.
#[derive(Clone)]
pub enum AcceptTarget {
    Admin,
    /// `index` is into [`Plan::port_plans`].
    Controllers {
        label: Name,
        index: usize,
    },
    Service(Name),
    /// A hub's own port, or an export's. `index` is into [`Plan::link_port_plans`].
    Links {
        role: &'static str,
        label: Name,
        index: usize,
    },
    Importer,
    /// The importer's, on UDP too.
    Dns,
    SitePort {
        site: Name,
        name: Name,
    },
}

impl AcceptTarget {
    /// Its kind and its name.
    pub fn role(&self) -> (&'static str, &str) {
        match self {
            Self::Admin => ("admin", "admin"),
            Self::Controllers { label, .. } => ("controller", label),
            Self::Service(name) => ("service", name),
            Self::Links { role, label, .. } => (role, label),
            Self::Importer => ("importer", "importer"),
            Self::Dns => ("dns", "importer"),
            Self::SitePort { site, .. } => ("site", site),
        }
    }
}

impl Plan {
    /// Does all that can fail, apart from binding.
    pub fn new(
        old: Option<&Self>,
        config: Config,
        keys: Keys,
        process: &ProcessLimits,
    ) -> Result<Self, ApplyError> {
        if let Some(old) = old
            && !is_same_gateway(&old.keys, &keys)?
        {
            return Err(ApplyError::OtherKeys);
        }
        let same_dns = old.filter(|old| old.config.dns_servers == config.dns_servers);
        let mut plan = Self {
            keys: old.filter(|old| *old.keys == keys).map_or_else(|| Arc::new(keys), |old| old.keys.clone()),
            resolver: same_dns.map_or_else(|| Resolver::new(&config.dns_servers), |old| old.resolver.clone()),
            capacity: Capacity {
                total: connections_that_fit(&config, process.open_files),
                per_source: config.limits.max_connections_per_source,
                strangers: config.limits.max_strangers,
            },
            bind: Vec::new(),
            close: Vec::new(),
            stored: StoredAddresses::after(old.map(|old| &old.stored), &config),
            config: Arc::new(config),
            controller_tls: BTreeMap::new(),
            link_tls: BTreeMap::new(),
            link_port_plans: Vec::new(),
            port_plans: Vec::new(),
            listeners: BTreeMap::new(),
            linked: BTreeMap::new(),
        };
        let config = plan.config.clone();
        plan.add_listener(config.admin_listen, AcceptTarget::Admin, &Networks::default());
        plan.add_controllers(&config, old)?;
        for (name, service) in &config.services {
            let target = AcceptTarget::Service(name.clone());
            plan.add_entrance(name, &service.entrances, None, target.clone());
            plan.add_entrance(name, &service.entrances, service.entrances.listen, target);
        }
        for (label, listen, exports) in by_entrance(&config.exports, |export| &export.entrances) {
            let names = exports.iter().map(|export| export.name.clone()).collect();
            let advertised = exports.iter().flat_map(|export| &export.advertise);
            let index = plan.add_link_port(Roles::TUNNEL, advertised, names)?;
            let target = AcceptTarget::Links { role: "export", label: label.clone(), index };
            plan.add_entrance(&label, &exports[0].entrances, listen, target);
        }
        if let Some(importer) = &config.importer {
            // One that serves this machine alone also listens on the other family's loopback, if an import needs it.
            let hosts = config.imports.values().flat_map(|import| &import.destinations.hosts);
            let needed = hosts.filter_map(|hosts| importer.listen_for(!hosts.is_ipv6()));
            for listen in needed.chain([importer.listen]) {
                plan.add_listener(listen, AcceptTarget::Importer, &Networks::default());
            }
            if let Some(listen) = importer.dns_listen {
                plan.add_listener(listen, AcceptTarget::Dns, &Networks::default());
            }
        }
        plan.add_hub(&config)?;
        for link in config.links.values().chain(config.imports.values().map(|import| &import.link)) {
            let ca_pem = &link.invitation.ca_pem;
            plan.link_tls.insert(ca_pem.clone(), link::client_config(ca_pem)?);
        }
        let (wanted, bound) = (&plan.listeners, &process.bound);
        plan.bind = wanted.keys().copied().filter(|address| !bound.contains(address)).collect();
        plan.close = bound.iter().copied().filter(|address| !wanted.contains_key(address)).collect();
        // A socket that comes to serve DNS is opened anew, because it has no UDP.
        let dns = |config: &Config| config.importer.as_ref()?.dns_listen;
        let new_dns = dns(&config).filter(|&address| old.and_then(|old| dns(&old.config)) != Some(address));
        if let Some(address) = new_dns.filter(|address| bound.contains(address)) {
            plan.bind.push(address);
            plan.close.push(address);
        }
        Ok(plan)
    }

    fn add_controllers(&mut self, config: &Config, old: Option<&Self>) -> Result<(), TlsError> {
        for (name, controller) in &config.controllers {
            let same_ca = old.filter(|old| {
                old.config.controllers.get(name).is_some_and(|old| old.ca_cert == controller.ca_cert)
            });
            let tls = match same_ca {
                Some(old) => old.controller_tls[name].clone(),
                None => tls::client_config(&controller.ca_cert)?,
            };
            self.controller_tls.insert(name.clone(), tls);
        }
        for (label, listen, controllers) in
            by_entrance(&config.controllers, |controller| &controller.entrances)
        {
            let tls = match controllers.iter().find_map(|controller| controller.tls.as_ref()) {
                Some(supplied) => tls::operator_server_config(supplied)?,
                None => self
                    .server_config(controllers.iter().flat_map(|controller| controller.public_addresses()))?,
            };
            let target = AcceptTarget::Controllers { label: label.clone(), index: self.port_plans.len() };
            self.add_entrance(&label, &controllers[0].entrances, listen, target);
            self.port_plans.push(PortPlan { label, tls, controllers });
        }
        Ok(())
    }

    fn server_config<'a>(
        &self,
        addresses: impl Iterator<Item = &'a HostPort>,
    ) -> Result<Arc<ServerConfig>, TlsError> {
        let names: Vec<Host> = addresses.map(|address| address.host.clone()).collect();
        tls::server_config(&self.keys, &names)
    }

    /// Returns its index.
    fn add_link_port<'a>(
        &mut self,
        roles: Roles,
        advertised: impl Iterator<Item = &'a HostPort>,
        names: Vec<Name>,
    ) -> Result<usize, TlsError> {
        self.link_port_plans.push(LinkPortPlan { roles, tls: self.server_config(advertised)?, names });
        Ok(self.link_port_plans.len() - 1)
    }

    fn add_hub(&mut self, config: &Config) -> Result<(), TlsError> {
        let Some(hub) = &config.hub else { return Ok(()) };
        let index =
            self.add_link_port(Roles::HUB, hub.advertise.iter(), hub.sites.keys().cloned().collect())?;
        let target = AcceptTarget::Links { role: "hub", label: "hub".into(), index };
        self.add_listener(hub.listen, target, &hub.proxy_protocol_from);
        for (site, ports) in &hub.sites {
            for (name, &listen) in ports {
                let target = AcceptTarget::SitePort { site: site.clone(), name: name.clone() };
                self.add_listener(listen, target, &hub.proxy_protocol_from);
            }
        }
        Ok(())
    }

    fn add_listener(&mut self, listen: SocketAddr, target: AcceptTarget, proxy_protocol_from: &Networks) {
        self.listeners.insert(listen, Listener { target, proxy_protocol_from: proxy_protocol_from.clone() });
    }

    /// Leads the socket `listen` to `target`, or with no socket `name` on each of the links.
    fn add_entrance(
        &mut self,
        name: &Name,
        entrances: &config::Entrances,
        listen: Option<SocketAddr>,
        target: AcceptTarget,
    ) {
        if let Some(listen) = listen {
            return self.add_listener(listen, target, &entrances.proxy_protocol_from);
        }
        for link in &entrances.links {
            self.linked.entry(link.clone()).or_default().insert(name.clone(), target.clone());
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let (wanted, total) = (self.config.limits.max_connections, self.capacity.total);
        let lowered = (total < wanted).then(|| {
            format!("limits.max_connections is lowered from {wanted} to {total} to fit the open-file limit; raise that for more")
        });
        self.config
            .warnings
            .iter()
            .cloned()
            .chain(lowered)
            .chain(self.stored.warnings(&self.config))
            .collect()
    }
}

/// A label, the socket if it is one, and what is behind it.
type Group<T> = (Name, Option<SocketAddr>, Vec<Arc<T>>);

/// One group for each socket, and one for each entry that has links. A shared socket is labelled by its address.
fn by_entrance<T>(all: &BTreeMap<Name, Arc<T>>, entrances: fn(&T) -> &config::Entrances) -> Vec<Group<T>> {
    let (mut linked, mut by_socket) = (Vec::new(), BTreeMap::<SocketAddr, Group<T>>::new());
    for (name, entry) in all {
        if let Some(listen) = entrances(entry).listen {
            let group = by_socket.entry(listen).and_modify(|(label, ..)| *label = listen.to_string().into());
            group.or_insert_with(|| (name.clone(), Some(listen), Vec::new())).2.push(entry.clone());
        }
        if !entrances(entry).links.is_empty() {
            linked.push((name.clone(), None, vec![entry.clone()]));
        }
    }
    linked.into_iter().chain(by_socket.into_values()).collect()
}

/// Consumers pin the CA's subject and key, so a certificate made again from that key is the same CA. Their
/// macaroons hold grants under the gateway id, which is stored apart from the CA.
fn is_same_gateway(old: &Keys, new: &Keys) -> Result<bool, TlsError> {
    let anchors = |keys: &Keys| tls::roots(&tls::pinned(keys.ca_pem())?).map(|store| store.roots);
    Ok(old.gateway_id() == new.gateway_id() && anchors(old)? == anchors(new)?)
}

/// Each connection takes two descriptors. Probes, warm connections, listeners and reloads need the rest.
fn connections_that_fit(config: &Config, open_files: usize) -> usize {
    let pod_ports = config.service_importer.as_ref().map_or(0, |_| crate::tunnel::cluster::MAX_POD_PORTS);
    let reserved =
        (256 + pod_ports + 8 * (config.controllers.len() + config.services.len())).min(open_files / 2);
    config.limits.max_connections.min((open_files - reserved) / 2)
}

/// Why a configuration cannot be put into force.
#[derive(Debug, thiserror::Error)]
pub enum ApplyError {
    #[error(transparent)]
    Config(#[from] config::ConfigError),
    #[error(transparent)]
    Keys(#[from] KeysError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("cannot listen on {address} for {role}: {cause}; {}", remedy(cause))]
    Listen { address: SocketAddr, role: String, cause: io::Error },
    #[error("the configuration file is empty; restore it, or stop the gateway if it is to serve nothing")]
    Emptied,
    #[error(
        "keys_dir now holds another CA, which no consumer trusts; restore the keys, or restart to use the new ones"
    )]
    OtherKeys,
    #[error("kubernetes.state has changed; change it back, or restart to use the other state")]
    OtherState,
}

fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::AddrInUse => "stop what is using the port, or choose another",
        io::ErrorKind::PermissionDenied => "a port below 1024 needs CAP_NET_BIND_SERVICE",
        _ => "use an address of this machine, or 0.0.0.0",
    }
}
