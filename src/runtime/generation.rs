//! One configuration in force: what stands behind each socket and link. Whatever a reload does not
//! change is carried over from the generation before, with its connections.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::withdrawn::StoredAddresses;
use super::{ApplyError, ProcessState};
use crate::config::{self, Config, Name};
use crate::controller::upstream::{Resolver, Upstream};
use crate::controller::{Backend, ControllerPort, Phase};
use crate::inspect::{Rules, SharedRules};
use crate::keys::{Keys, tls};
use crate::link::{Hub, Site};
use crate::net::{Capacity, Host, Networks};
use crate::service::Service;

pub struct Generation {
    pub config: Arc<Config>,
    pub keys: Arc<Keys>,
    pub capacity: Capacity,
    pub backends: BTreeMap<Name, Arc<Backend>>,
    pub services: BTreeMap<Name, Arc<Service>>,
    pub hub: Option<Arc<Hub>>,
    pub sites: BTreeMap<Name, Arc<Site>>,
    /// By the address as configured.
    pub listeners: BTreeMap<SocketAddr, Listener>,
    /// What links may ask for, by link and name.
    pub linked: BTreeMap<Name, BTreeMap<Name, AcceptTarget>>,
    stored: StoredAddresses,
    resolver: Resolver,
    rules: Arc<SharedRules>,
}

pub struct Listener {
    pub target: AcceptTarget,
    pub proxy_protocol_from: Networks,
}

#[derive(Clone)]
pub enum AcceptTarget {
    Admin,
    Controllers(Arc<ControllerPort>),
    Service(Arc<config::Service>, Arc<Service>),
    Hub(Arc<Hub>),
    SitePort { hub: Arc<Hub>, site: Name, name: Name },
}

impl AcceptTarget {
    /// Its kind and its name.
    pub fn role(&self) -> (&'static str, &str) {
        match self {
            Self::Admin => ("admin", "admin"),
            Self::Controllers(port) => ("controller", port.label()),
            Self::Service(config, _) => ("service", &config.name),
            Self::Hub(_) => ("hub", "hub"),
            Self::SitePort { site, .. } => ("site", site),
        }
    }
}

impl Generation {
    /// Does all that can fail, and changes nothing that `old` is using. It may read files.
    pub fn prepare(
        config: Config,
        keys: Keys,
        old: Option<&Self>,
        process: &ProcessState,
    ) -> Result<Self, ApplyError> {
        let keys = old.filter(|old| *old.keys == keys).map_or_else(|| Arc::new(keys), |old| old.keys.clone());
        let same_dns = old.filter(|old| old.config.dns_servers == config.dns_servers);
        let mut new = Self {
            resolver: same_dns.map_or_else(|| Resolver::new(&config.dns_servers), |old| old.resolver.clone()),
            rules: SharedRules::new(&config, keys.clone(), process.findings.clone()),
            capacity: Capacity {
                total: connections_that_fit(&config, raise_open_file_limit()),
                per_source: config.limits.max_connections_per_source,
                strangers: config.limits.max_strangers,
            },
            stored: StoredAddresses::after(old.map(|old| &old.stored), &config),
            config: Arc::new(config),
            keys,
            backends: BTreeMap::new(),
            services: BTreeMap::new(),
            hub: None,
            sites: BTreeMap::new(),
            listeners: BTreeMap::new(),
            linked: BTreeMap::new(),
        };
        new.add_listener(new.config.admin_listen, AcceptTarget::Admin, &Networks::default());
        new.add_controllers(old, process)?;
        new.add_services(old, process);
        new.add_hub(old, process)?;
        new.add_sites(old, process)?;
        Ok(new)
    }

    fn add_controllers(&mut self, old: Option<&Self>, process: &ProcessState) -> Result<(), ApplyError> {
        let config = self.config.clone();
        let mut by_socket = BTreeMap::<SocketAddr, Vec<&config::Controller>>::new();
        for (name, controller) in &config.controllers {
            let backend = match old.and_then(|old| old.backends.get(name)) {
                Some(kept) => {
                    // So that `take_over_from` cannot fail on it.
                    if kept.rules().controller.ca_cert != controller.ca_cert {
                        tls::client_config(&controller.ca_cert)?;
                    }
                    kept.clone()
                }
                None => {
                    let upstream = Upstream::start(
                        controller.clone(),
                        tls::client_config(&controller.ca_cert)?,
                        config.health,
                        self.resolver.clone(),
                        &config.state_dir,
                    );
                    Backend::new(
                        Rules::new(controller.clone(), self.rules.clone()),
                        upstream,
                        process.proxy.clone(),
                    )
                }
            };
            self.backends.insert(name.clone(), backend);
            if let Some(listen) = controller.entrances.listen {
                by_socket.entry(listen).or_default().push(controller);
            }
            if !controller.entrances.links.is_empty() {
                let target = self.port(name.clone(), &[controller], process)?;
                self.add_linked(name, &controller.entrances, &target);
            }
        }
        for (listen, controllers) in by_socket {
            let label =
                if let [only] = controllers[..] { only.name.clone() } else { listen.to_string().into() };
            let target = self.port(label, &controllers, process)?;
            self.add_listener(listen, target, &controllers[0].entrances.proxy_protocol_from);
        }
        Ok(())
    }

    fn port(
        &self,
        label: Name,
        controllers: &[&config::Controller],
        process: &ProcessState,
    ) -> Result<AcceptTarget, ApplyError> {
        let addresses = controllers.iter().flat_map(|controller| controller.public_addresses());
        let names: Vec<Host> = addresses.map(|address| address.host.clone()).collect();
        let tls = match controllers.iter().find_map(|controller| controller.tls.as_ref()) {
            Some(supplied) => tls::operator_server_config(supplied)?,
            None => tls::server_config(&self.keys, &names)?,
        };
        let backends = controllers.iter().map(|controller| {
            (self.backends[&controller.name].clone(), controller.public_addresses().cloned().collect())
        });
        let port =
            ControllerPort::new(label, tls, backends.collect(), self.config.limits, process.proxy.clone());
        Ok(AcceptTarget::Controllers(port))
    }

    fn add_services(&mut self, old: Option<&Self>, process: &ProcessState) {
        for (name, config) in &self.config.clone().services {
            let service = old.and_then(|old| old.services.get(name)).cloned().unwrap_or_else(|| {
                let refusals = process.proxy.refusals.clone();
                Service::start(config.clone(), self.config.health, self.resolver.clone(), refusals)
            });
            let target = AcceptTarget::Service(config.clone(), service.clone());
            self.add_linked(name, &config.entrances, &target);
            if let Some(listen) = config.entrances.listen {
                self.add_listener(listen, target, &config.entrances.proxy_protocol_from);
            }
            self.services.insert(name.clone(), service);
        }
    }

    fn add_hub(&mut self, old: Option<&Self>, process: &ProcessState) -> Result<(), ApplyError> {
        let Some(config) = self.config.hub.clone() else { return Ok(()) };
        // Made even if the old one is kept, so that `take_over_from` cannot fail on it.
        let (revoked, refusals) = (self.config.revoked_ids.clone(), process.proxy.refusals.clone());
        let fresh = Hub::new(config.clone(), self.keys.clone(), revoked, refusals)?;
        let hub = old.and_then(|old| old.hub.clone()).unwrap_or(fresh);
        self.add_listener(config.listen, AcceptTarget::Hub(hub.clone()), &config.proxy_protocol_from);
        for (site, ports) in &config.sites {
            for (name, &listen) in ports {
                let target =
                    AcceptTarget::SitePort { hub: hub.clone(), site: site.clone(), name: name.clone() };
                self.add_listener(listen, target, &config.proxy_protocol_from);
            }
        }
        self.hub = Some(hub);
        Ok(())
    }

    fn add_sites(&mut self, old: Option<&Self>, process: &ProcessState) -> Result<(), ApplyError> {
        for (name, link) in &self.config.links {
            let unchanged =
                old.filter(|old| old.config.links.get(name) == Some(link) && old.resolver == self.resolver);
            let site = match unchanged.and_then(|old| old.sites.get(name)) {
                Some(kept) => kept.clone(),
                None => {
                    let (refusals, deliver) = (process.proxy.refusals.clone(), process.accept.deliverer());
                    let tls = crate::link::client_config(&link.invitation.ca_pem)?;
                    Arc::new(Site::start(link.clone(), tls, self.resolver.clone(), refusals, deliver))
                }
            };
            self.sites.insert(name.clone(), site);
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

    /// Gives the new settings to what was carried over, and ends the rest. It may read files.
    pub fn take_over_from(&self, old: &Self) {
        let config = &self.config;
        let report = |outcome: Result<(), tls::TlsError>| {
            outcome.unwrap_or_else(
                |error| tracing::error!(%error, "part of a reload failed after it was checked"),
            );
        };
        for (name, backend) in &old.backends {
            let Some(controller) = config.controllers.get(name) else {
                backend.set_phase(Phase::Stopped);
                continue;
            };
            report(tls::client_config(&controller.ca_cert).map(|tls| {
                backend.upstream.reconfigure(
                    controller.clone(),
                    tls,
                    config.health,
                    self.resolver.clone(),
                    &config.state_dir,
                )
            }));
            backend.set_rules(Rules::new(controller.clone(), self.rules.clone()));
        }
        for (name, service) in &old.services {
            match config.services.get(name) {
                Some(new) => service.reconfigure(new.clone(), config.health, self.resolver.clone()),
                None => service.close(),
            }
        }
        match (&old.hub, &config.hub) {
            (Some(hub), Some(new)) => {
                report(hub.reconfigure(new.clone(), self.keys.clone(), config.revoked_ids.clone()))
            }
            (Some(hub), None) => hub.close(),
            (None, _) => {}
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

    pub fn log_warnings(&self, old: Option<&Self>) {
        let known = old.map(Self::warnings).unwrap_or_default();
        for warning in self.warnings().iter().filter(|warning| !known.contains(warning)) {
            tracing::warn!("{warning}");
        }
    }
}

/// Returns the limit that is then in force.
fn raise_open_file_limit() -> usize {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // Where this is not allowed, the old limit stays and the warning says what follows from it.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

/// Each connection takes two descriptors. Probes, warm connections, listeners and reloads need the rest.
fn connections_that_fit(config: &Config, open_files: usize) -> usize {
    let reserved = (256 + 8 * (config.controllers.len() + config.services.len())).min(open_files / 2);
    config.limits.max_connections.min((open_files - reserved) / 2)
}
