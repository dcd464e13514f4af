//! What a start or a reload will do, worked out without doing any of it.
//!
//! A plan holds no task or socket, so dropping one undoes nothing. Its only inputs beyond its arguments are the
//! system's root certificates and DNS settings, read when the configuration newly asks for them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use rustls::{ClientConfig, ServerConfig};

use super::ApplyError;
use super::withdrawn::StoredAddresses;
use crate::config::{self, Config, Name};
use crate::dial::Resolver;
use crate::keys::Keys;
use crate::keys::tls::{self, TlsError};
use crate::link::{self, Hub};
use crate::net::{Capacity, Host, Networks};

/// What a plan must know of the process.
pub struct Machine {
    pub open_files: usize,
    /// The listening sockets, by the address as configured.
    pub bound: Vec<SocketAddr>,
}

pub struct Plan {
    pub config: Arc<Config>,
    pub keys: Arc<Keys>,
    pub resolver: Resolver,
    pub capacity: Capacity,
    pub steps: Steps,
    /// For dialling, by controller and by link.
    pub controller_tls: BTreeMap<Name, Arc<ClientConfig>>,
    pub link_tls: BTreeMap<Name, Arc<ClientConfig>>,
    pub import_tls: BTreeMap<Name, Arc<ClientConfig>>,
    pub hub_tls: Option<Arc<ServerConfig>>,
    pub port_plans: Vec<PortPlan>,
    pub export_port_plans: Vec<ExportPortPlan>,
    /// By the address as configured.
    pub listeners: BTreeMap<SocketAddr, Listener>,
    /// What links may ask for, by link and name.
    pub linked: BTreeMap<Name, BTreeMap<Name, AcceptTarget>>,
    stored: StoredAddresses,
}

/// The way from the old plan to this one.
#[derive(Debug, Default, PartialEq)]
pub struct Steps {
    pub controllers: BTreeMap<Name, Step>,
    pub services: BTreeMap<Name, Step>,
    pub links: BTreeMap<Name, Step>,
    pub exports: BTreeMap<Name, Step>,
    /// For their links. Their hosts are the importer's to follow.
    pub imports: BTreeMap<Name, Step>,
    pub bind: Vec<SocketAddr>,
    pub close: Vec<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Keep,
    /// One of the same name that is running ends with its generation.
    Start,
    /// It keeps the connections that the new settings allow.
    Reconfigure,
    Stop,
}

/// The controllers that share one socket, or the one behind a name on a link.
pub struct PortPlan {
    pub label: Name,
    pub tls: Arc<ServerConfig>,
    pub controllers: Vec<Arc<config::Controller>>,
}

/// The exports that share one socket, or the one behind a name on a link.
pub struct ExportPortPlan {
    pub tls: Arc<ServerConfig>,
    pub exports: Vec<Name>,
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
    /// `index` is into [`Plan::export_port_plans`].
    Exports {
        label: Name,
        index: usize,
    },
    Importer,
    /// The importer's, on UDP too.
    Dns,
    Hub,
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
            Self::Exports { label, .. } => ("export", label),
            Self::Importer => ("importer", "importer"),
            Self::Dns => ("dns", "importer"),
            Self::Hub => ("hub", "hub"),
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
        machine: &Machine,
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
                total: connections_that_fit(&config, machine.open_files),
                per_source: config.limits.max_connections_per_source,
                strangers: config.limits.max_strangers,
            },
            steps: Steps::between(old.map(|old| &*old.config), &config),
            stored: StoredAddresses::after(old.map(|old| &old.stored), &config),
            config: Arc::new(config),
            controller_tls: BTreeMap::new(),
            link_tls: BTreeMap::new(),
            import_tls: BTreeMap::new(),
            hub_tls: None,
            export_port_plans: Vec::new(),
            port_plans: Vec::new(),
            listeners: BTreeMap::new(),
            linked: BTreeMap::new(),
        };
        let config = plan.config.clone();
        plan.add_listener(config.admin_listen, AcceptTarget::Admin, &Networks::default());
        plan.add_controllers(&config, old)?;
        for (name, service) in &config.services {
            let (target, entrances) = (AcceptTarget::Service(name.clone()), &service.entrances);
            plan.add_linked(name, entrances, &target);
            if let Some(listen) = entrances.listen {
                plan.add_listener(listen, target, &entrances.proxy_protocol_from);
            }
        }
        plan.add_exports(&config)?;
        plan.add_importer(&config)?;
        plan.add_hub(&config)?;
        for (name, link) in &config.links {
            plan.link_tls.insert(name.clone(), link::client_config(&link.invitation.ca_pem)?);
        }
        let (wanted, bound) = (&plan.listeners, &machine.bound);
        plan.steps.bind = wanted.keys().copied().filter(|address| !bound.contains(address)).collect();
        plan.steps.close = bound.iter().copied().filter(|address| !wanted.contains_key(address)).collect();
        // A socket that comes to serve DNS is opened anew, because it has no UDP.
        let dns = |config: &Config| config.importer.as_ref()?.dns_listen;
        let new_dns = dns(&config).filter(|&address| old.and_then(|old| dns(&old.config)) != Some(address));
        if let Some(address) = new_dns.filter(|address| bound.contains(address)) {
            plan.steps.bind.push(address);
            plan.steps.close.push(address);
        }
        Ok(plan)
    }

    fn add_controllers(&mut self, config: &Config, old: Option<&Self>) -> Result<(), TlsError> {
        let mut by_socket = BTreeMap::<SocketAddr, Vec<Arc<config::Controller>>>::new();
        for (name, controller) in &config.controllers {
            let same_ca = old.filter(|old| {
                old.config.controllers.get(name).is_some_and(|old| old.ca_cert == controller.ca_cert)
            });
            let tls = match same_ca {
                Some(old) => old.controller_tls[name].clone(),
                None => tls::client_config(&controller.ca_cert)?,
            };
            self.controller_tls.insert(name.clone(), tls);
            if let Some(listen) = controller.entrances.listen {
                by_socket.entry(listen).or_default().push(controller.clone());
            }
            if !controller.entrances.links.is_empty() {
                let target = self.add_port(name.clone(), vec![controller.clone()])?;
                self.add_linked(name, &controller.entrances, &target);
            }
        }
        for (listen, controllers) in by_socket {
            let first = controllers[0].clone();
            let label = if controllers.len() == 1 { first.name.clone() } else { listen.to_string().into() };
            let target = self.add_port(label, controllers)?;
            self.add_listener(listen, target, &first.entrances.proxy_protocol_from);
        }
        Ok(())
    }

    fn add_port(
        &mut self,
        label: Name,
        controllers: Vec<Arc<config::Controller>>,
    ) -> Result<AcceptTarget, TlsError> {
        let addresses = controllers.iter().flat_map(|controller| controller.public_addresses());
        let names: Vec<Host> = addresses.map(|address| address.host.clone()).collect();
        let tls = match controllers.iter().find_map(|controller| controller.tls.as_ref()) {
            Some(supplied) => tls::operator_server_config(supplied)?,
            None => tls::server_config(&self.keys, &names)?,
        };
        self.port_plans.push(PortPlan { label: label.clone(), tls, controllers });
        Ok(AcceptTarget::Controllers { label, index: self.port_plans.len() - 1 })
    }

    fn add_exports(&mut self, config: &Config) -> Result<(), TlsError> {
        let mut by_socket = BTreeMap::<SocketAddr, Vec<&config::Export>>::new();
        for (name, export) in &config.exports {
            if let Some(listen) = export.entrances.listen {
                by_socket.entry(listen).or_default().push(export);
            }
            if !export.entrances.links.is_empty() {
                let target = self.add_export_port(name.clone(), &[export])?;
                self.add_linked(name, &export.entrances, &target);
            }
        }
        for (listen, exports) in by_socket {
            let label = if let [only] = exports[..] { only.name.clone() } else { listen.to_string().into() };
            let target = self.add_export_port(label, &exports)?;
            self.add_listener(listen, target, &exports[0].entrances.proxy_protocol_from);
        }
        Ok(())
    }

    fn add_export_port(
        &mut self,
        label: Name,
        exports: &[&config::Export],
    ) -> Result<AcceptTarget, TlsError> {
        let addresses = exports.iter().flat_map(|export| &export.advertise);
        let tls =
            tls::server_config(&self.keys, &Vec::from_iter(addresses.map(|address| address.host.clone())))?;
        let exports = exports.iter().map(|export| export.name.clone()).collect();
        self.export_port_plans.push(ExportPortPlan { tls, exports });
        Ok(AcceptTarget::Exports { label, index: self.export_port_plans.len() - 1 })
    }

    fn add_importer(&mut self, config: &Config) -> Result<(), TlsError> {
        let Some(importer) = &config.importer else { return Ok(()) };
        self.add_listener(importer.listen, AcceptTarget::Importer, &Networks::default());
        if let Some(listen) = importer.dns_listen {
            self.add_listener(listen, AcceptTarget::Dns, &Networks::default());
        }
        for (name, import) in &config.imports {
            self.import_tls.insert(name.clone(), link::client_config(&import.link.invitation.ca_pem)?);
        }
        Ok(())
    }

    fn add_hub(&mut self, config: &Config) -> Result<(), TlsError> {
        let Some(hub) = &config.hub else { return Ok(()) };
        self.hub_tls = Some(Hub::server_config(hub, &self.keys)?);
        self.add_listener(hub.listen, AcceptTarget::Hub, &hub.proxy_protocol_from);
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

    fn add_linked(&mut self, name: &Name, entrances: &config::Entrances, target: &AcceptTarget) {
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

impl Steps {
    fn between(old: Option<&Config>, new: &Config) -> Self {
        let same_dns = old.is_some_and(|old| old.dns_servers == new.dns_servers);
        let same_checks = same_dns && old.is_some_and(|old| old.health == new.health);
        let links_of_imports = |config: &Config| -> BTreeMap<_, _> {
            config.imports.iter().map(|(name, import)| (name.clone(), import.link.clone())).collect()
        };
        Self {
            // Never kept as it is: its rules also hold the keys, limits, revocations and rewrites.
            controllers: compare(old.map(|old| &old.controllers), &new.controllers, false, Step::Reconfigure),
            services: compare(old.map(|old| &old.services), &new.services, same_checks, Step::Reconfigure),
            links: compare(old.map(|old| &old.links), &new.links, same_dns, Step::Start),
            exports: compare(old.map(|old| &old.exports), &new.exports, false, Step::Reconfigure),
            imports: compare(
                old.map(links_of_imports).as_ref(),
                &links_of_imports(new),
                same_dns,
                Step::Start,
            ),
            ..Self::default()
        }
    }
}

/// The step for each name in either table. `may_keep` is false if a setting outside them affects every entry.
fn compare<T: PartialEq>(
    old: Option<&BTreeMap<Name, T>>,
    new: &BTreeMap<Name, T>,
    may_keep: bool,
    if_changed: Step,
) -> BTreeMap<Name, Step> {
    let step = |name| match (old.and_then(|old| old.get(name)), new.get(name)) {
        (None, _) => Step::Start,
        (_, None) => Step::Stop,
        (old, new) if may_keep && old == new => Step::Keep,
        _ => if_changed,
    };
    old.into_iter()
        .flat_map(BTreeMap::keys)
        .chain(new.keys())
        .map(|name| (name.clone(), step(name)))
        .collect()
}

/// Consumers pin the CA's subject and key, so a certificate made again from that key is the same CA. Their
/// macaroons hold grants under the gateway id, which is stored apart from the CA.
fn is_same_gateway(old: &Keys, new: &Keys) -> Result<bool, TlsError> {
    let anchors = |keys: &Keys| tls::roots(&tls::pinned(keys.ca_pem())?).map(|store| store.roots);
    Ok(old.gateway_id() == new.gateway_id() && anchors(old)? == anchors(new)?)
}

/// Each connection takes two descriptors. Probes, warm connections, listeners and reloads need the rest.
fn connections_that_fit(config: &Config, open_files: usize) -> usize {
    let reserved = (256 + 8 * (config.controllers.len() + config.services.len())).min(open_files / 2);
    config.limits.max_connections.min((open_files - reserved) / 2)
}
