//! A plan in force. Whatever a reload does not change is carried over from the generation before, with its
//! connections.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tokio_util::task::AbortOnDropHandle;

use super::plan::{LinkPortPlan, Plan, PortPlan};
use crate::access::Access;
use crate::config::Name;
use crate::controller::upstream::Upstream;
use crate::controller::{Backend, ControllerPort, Phase, Shared};
use crate::inspect::{Rules, SharedRules};
use crate::link::{Acceptor, Deliver, HubSite, LinkContext, LinkDialer, LinkPort, Roles};
use crate::net::{Forwards, SlotTable};
use crate::service::Service;
use crate::tunnel::cluster::{Catalog, OnConnection, ServiceImporter};
use crate::tunnel::{Export, ExportSettings, Import, Importer, Policy};

/// What every generation shares.
pub struct ProcessState {
    pub proxy: Arc<Shared>,
    pub on_arrival: Deliver,
    pub on_import: OnConnection,
    /// What a reload adds takes no pod out of its Services.
    pub has_been_ready: AtomicBool,
    pub connections: SlotTable,
    /// Workloads' connections, and those to a hub's ports.
    pub forwards: Forwards,
}

pub struct Generation {
    plan: Plan,
    pub backends: BTreeMap<Name, Arc<Backend>>,
    /// One for each of [`Plan::port_plans`].
    pub ports: Vec<Arc<ControllerPort>>,
    pub services: BTreeMap<Name, Arc<Service>>,
    /// One for each of [`Plan::link_port_plans`].
    pub link_ports: Vec<Arc<LinkPort>>,
    /// The sites of this gateway's hub, and its own links to other hubs.
    pub sites: BTreeMap<Name, Arc<HubSite>>,
    pub links: BTreeMap<Name, Arc<LinkDialer>>,
    pub exports: BTreeMap<Name, Arc<Export>>,
    pub imports: BTreeMap<Name, Arc<Import>>,
    pub importer: Option<Arc<Importer>>,
    pub service_importer: Option<Arc<ServiceImporter>>,
    /// Of the importer's rule and DNS.
    _self_test: Option<AbortOnDropHandle<()>>,
}

impl Deref for Generation {
    type Target = Plan;

    fn deref(&self) -> &Plan {
        &self.plan
    }
}

impl Generation {
    /// Puts the plan in force, which cannot fail. `old` is the generation that it was planned from.
    pub fn commit(plan: Plan, old: Option<&Self>, process: &ProcessState, access: &Arc<Access>) -> Arc<Self> {
        let (Plan { config, keys, resolver, .. }, proxy) = (&plan, &process.proxy);
        let shared = SharedRules::new(config, keys.clone(), access.clone());
        let context = LinkContext {
            refusals: proxy.refusals.clone(),
            budget: proxy.budget.clone(),
            streams: process.forwards.streams.clone(),
        };
        context.budget.set_limit(config.limits.max_buffered);

        let backends =
            carry_over(&config.controllers, old.map(|old| &old.backends), |name, controller, running| {
                let (controller, tls) = (controller.clone(), plan.controller_tls[name].clone());
                let rules = Rules::new(controller.clone(), shared.clone());
                let Some(backend) = running else {
                    let upstream =
                        Upstream::start(controller, tls, config.health, resolver.clone(), &config.state_dir);
                    return Backend::new(rules, upstream, proxy.clone());
                };
                backend.upstream.reconfigure(
                    controller,
                    tls,
                    config.health,
                    resolver.clone(),
                    &config.state_dir,
                );
                backend.reconfigure(rules);
                backend
            });
        let ports = plan.port_plans.iter().map(|PortPlan { label, tls, controllers }| {
            let served = controllers.iter().map(|controller| {
                (backends[&controller.name].clone(), controller.public_addresses().cloned().collect())
            });
            ControllerPort::new(label.clone(), tls.clone(), served.collect(), config.limits, proxy.clone())
        });
        let services = carry_over(&config.services, old.map(|old| &old.services), |_, service, running| {
            Service::reconfigure(running, service.clone(), config.health, resolver)
        });

        let sites = carry_over(
            config.hub.iter().flat_map(|hub| &hub.sites),
            old.map(|old| &old.sites),
            |name, ports, running| HubSite::reconfigure(running, (name, ports), keys, access, &context),
        );
        let exports = carry_over(&config.exports, old.map(|old| &old.exports), |_, export, running| {
            let mut policy = Policy::new(export.clone(), config, resolver.clone());
            policy.catalog = config.kubernetes.as_ref().map(|kubernetes| {
                let running = running.as_ref().and_then(|running| running.catalog());
                Catalog::reconfigure(running, &export.destinations, &kubernetes.cluster_domain)
            });
            let settings = ExportSettings {
                policy,
                capacity: plan.capacity,
                slots: process.connections.clone(),
                forwards: process.forwards.clone(),
            };
            Export::reconfigure(running, settings, keys, access, &context)
        });
        let link_ports = plan.link_port_plans.iter().map(|LinkPortPlan { roles, tls, names }| {
            let acceptor =
                |name| if *roles == Roles::HUB { &sites[name].acceptor } else { &exports[name].acceptor };
            let acceptors = names.iter().map(|name: &Name| (name.clone(), acceptor(name).clone())).collect();
            Arc::new(LinkPort { roles: *roles, tls: tls.clone(), keys: keys.clone(), acceptors })
        });

        // A dialler that is replaced or removed ends when the old generation is dropped.
        let links = carry_over(&config.links, old.map(|old| &old.links), |name, link, running| {
            let dialer = running.filter(|dialer| dialer.dials(link, resolver)).unwrap_or_else(|| {
                let (tls, deliver) =
                    (plan.link_tls[&link.invitation.ca_pem].clone(), Some(process.on_arrival.clone()));
                Arc::new(LinkDialer::start(link.clone(), tls, resolver, &context, deliver))
            });
            let targets = plan.linked.get(name).into_iter().flat_map(BTreeMap::keys);
            dialer.set_targets(targets.map(ToString::to_string).collect());
            dialer
        });
        let imports = carry_over(&config.imports, old.map(|old| &old.imports), |_, import, running| {
            let kept = running.filter(|running| running.links.dials(&import.link, resolver));
            kept.unwrap_or_else(|| {
                Import::start(
                    import.link.clone(),
                    plan.link_tls[&import.link.invitation.ca_pem].clone(),
                    resolver,
                    &context,
                )
            })
        });
        let importer = config.importer.clone().map(|importer| {
            Importer::reconfigure(
                old.and_then(|old| old.importer.clone()),
                importer,
                config,
                &imports,
                &proxy.refusals,
            )
        });
        let service_importer = config.service_importer.clone().map(|importer| {
            let running = old.and_then(|old| old.service_importer.clone());
            ServiceImporter::reconfigure(
                running,
                importer,
                config,
                &imports,
                &proxy.refusals,
                &process.on_import,
            )
        });

        let known = BTreeSet::from_iter(old.iter().flat_map(|old| old.warnings()));
        for warning in plan.warnings().iter().filter(|warning| !known.contains(*warning)) {
            tracing::warn!("{warning}");
        }
        let (ports, link_ports) = (ports.collect(), link_ports.collect());
        let self_test =
            importer.as_ref().map(|it| Importer::keep_testing(Arc::downgrade(it), config.clone()));
        let new = Self {
            _self_test: self_test.map(|test| AbortOnDropHandle::new(tokio::spawn(test))),
            plan,
            backends,
            ports,
            services,
            link_ports,
            sites,
            links,
            exports,
            imports,
            importer,
            service_importer,
        };
        old.inspect(|old| old.stop_all_but(&new));
        Arc::new(new)
    }

    /// Closes what `access` forbids, and changes nothing else.
    pub fn apply_access(&self, access: &Arc<Access>) {
        let shared = SharedRules::new(&self.config, self.keys.clone(), access.clone());
        for backend in self.backends.values() {
            backend.reconfigure(Rules::new(backend.rules().controller.clone(), shared.clone()));
        }
        self.acceptors().for_each(|acceptor| acceptor.set_access(access.clone()));
    }

    pub fn acceptors(&self) -> impl Iterator<Item = &Arc<Acceptor>> {
        let of_sites = self.sites.values().map(|site| &site.acceptor);
        of_sites.chain(self.exports.values().map(|export| &export.acceptor))
    }

    /// Whether a pod may be given connections: one that came sooner would be lost.
    pub fn is_settled(&self) -> bool {
        let mut dialers =
            self.links.values().map(|link| &**link).chain(self.imports.values().map(|it| &it.links));
        let mut catalogs = self.exports.values().filter_map(|export| export.catalog());
        self.config.kubernetes.is_none()
            || dialers.all(LinkDialer::is_settled)
                && catalogs.all(|catalog| catalog.snapshot().is_settled)
                && self.service_importer.iter().all(|importer| importer.is_listening())
    }

    fn stop_all_but(&self, new: &Self) {
        removed(&self.backends, &new.backends).for_each(|backend| backend.set_phase(Phase::Stopped));
        removed(&self.services, &new.services).for_each(Service::close);
        for site in removed(&self.sites, &new.sites) {
            site.close();
            site.acceptor.close();
        }
        for export in removed(&self.exports, &new.exports) {
            export.close();
            export.acceptor.close();
        }
        self.service_importer.iter().filter(|_| new.service_importer.is_none()).for_each(|it| it.close());
        self.importer.iter().filter(|_| new.importer.is_none()).for_each(|importer| importer.close());
    }
}

/// Returns what runs for each of `wanted`. `reconfigure` is given what ran under that name, if anything did.
fn carry_over<'a, C: 'a, T>(
    wanted: impl IntoIterator<Item = (&'a Name, &'a C)>,
    old: Option<&BTreeMap<Name, Arc<T>>>,
    reconfigure: impl Fn(&Name, &C, Option<Arc<T>>) -> Arc<T>,
) -> BTreeMap<Name, Arc<T>> {
    let running = |name| old.and_then(|old| old.get(name)).cloned();
    wanted
        .into_iter()
        .map(|(name, settings)| (name.clone(), reconfigure(name, settings, running(name))))
        .collect()
}

fn removed<'a, T>(
    old: &'a BTreeMap<Name, Arc<T>>,
    new: &BTreeMap<Name, Arc<T>>,
) -> impl Iterator<Item = &'a T> {
    old.iter().filter(|(name, _)| !new.contains_key(*name)).map(|(_, running)| &**running)
}
