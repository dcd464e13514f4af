//! A plan in force. Whatever a reload does not change is carried over from the generation before, with its
//! connections.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use super::plan::{ExportPortPlan, Plan, PortPlan, Step};
use crate::access::Access;
use crate::config::Name;
use crate::controller::upstream::Upstream;
use crate::controller::{Backend, ControllerPort, Phase, ProxyShared};
use crate::inspect::{Rules, SharedRules};
use crate::link::{Arrival, Hub, Site};
use crate::net::{Forwards, SlotTable};
use crate::service::Service;
use crate::tunnel::{Export, ExportPort, ExportSettings, Import, Importer, Policy};

/// What every generation shares.
pub struct ProcessState {
    pub proxy: Arc<ProxyShared>,
    pub on_arrival: Arc<dyn Fn(Arrival) + Send + Sync>,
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
    pub hub: Option<Arc<Hub>>,
    pub sites: BTreeMap<Name, Arc<Site>>,
    pub tunnels: Tunnels,
}

pub struct Tunnels {
    pub exports: BTreeMap<Name, Arc<Export>>,
    /// One for each of [`Plan::export_port_plans`].
    pub ports: Vec<Arc<ExportPort>>,
    pub imports: BTreeMap<Name, Arc<Import>>,
    pub importer: Option<Arc<Importer>>,
}

impl Deref for Generation {
    type Target = Plan;

    fn deref(&self) -> &Plan {
        &self.plan
    }
}

impl Generation {
    /// Takes the plan's steps, none of which can fail. `old` is the generation that it was planned from.
    pub fn commit(plan: Plan, old: Option<&Self>, process: &ProcessState, access: &Arc<Access>) -> Arc<Self> {
        let Plan { config, resolver, steps, .. } = &plan;
        let (proxy, refusals) = (&process.proxy, &process.proxy.refusals);
        let shared = SharedRules::new(config, plan.keys.clone(), access.clone());

        let backends = take_steps(
            &steps.controllers,
            old.map(|old| &old.backends),
            |name, running| {
                let (controller, tls) = (config.controllers[name].clone(), plan.controller_tls[name].clone());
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
                backend.set_rules(rules);
                backend
            },
            |backend| backend.set_phase(Phase::Stopped),
        );
        let ports = plan.port_plans.iter().map(|PortPlan { label, tls, controllers }| {
            let served = controllers.iter().map(|controller| {
                (backends[&controller.name].clone(), controller.public_addresses().cloned().collect())
            });
            ControllerPort::new(label.clone(), tls.clone(), served.collect(), config.limits, proxy.clone())
        });
        let ports = ports.collect();
        let services = take_steps(
            &steps.services,
            old.map(|old| &old.services),
            |name, running| {
                let (settings, resolver) = (config.services[name].clone(), resolver.clone());
                let Some(service) = running else {
                    return Service::start(settings, config.health, resolver, refusals.clone());
                };
                service.reconfigure(settings, config.health, resolver);
                service
            },
            Service::close,
        );
        let keys = plan.keys.clone();
        let hub = match (old.and_then(|old| old.hub.clone()), config.hub.as_ref().zip(plan.hub_tls.clone())) {
            (None, new) => new.map(|(new, tls)| Hub::start(new, tls, keys, access.clone(), refusals.clone())),
            (Some(hub), Some((new, tls))) => {
                hub.apply(new, tls, keys, access.clone());
                Some(hub)
            }
            (Some(hub), None) => {
                hub.close();
                None
            }
        };
        let sites = take_steps(
            &steps.links,
            old.map(|old| &old.sites),
            |name, _| {
                let (link, tls) = (config.links[name].clone(), plan.link_tls[name].clone());
                Arc::new(Site::start(
                    link,
                    tls,
                    resolver.clone(),
                    refusals.clone(),
                    process.on_arrival.clone(),
                ))
            },
            // A site ends when the old generation is dropped.
            |_| {},
        );

        for (name, site) in &sites {
            let targets = plan.linked.get(name).into_iter().flat_map(BTreeMap::keys);
            site.set_targets(targets.map(ToString::to_string).collect());
        }

        let tunnels = Tunnels::commit(&plan, old.map(|old| &old.tunnels), process, access);

        let known = old.map(|old| old.warnings()).unwrap_or_default();
        for warning in plan.warnings().iter().filter(|warning| !known.contains(warning)) {
            tracing::warn!("{warning}");
        }
        Arc::new(Self { plan, backends, ports, services, hub, sites, tunnels })
    }

    /// Closes what `access` forbids, and changes nothing else.
    pub fn apply_access(&self, access: &Arc<Access>) {
        let shared = SharedRules::new(&self.config, self.keys.clone(), access.clone());
        for backend in self.backends.values() {
            backend.set_rules(Rules::new(backend.rules().controller.clone(), shared.clone()));
        }
        self.hub.iter().for_each(|hub| hub.set_access(access.clone()));
        self.tunnels.exports.values().for_each(|export| export.set_access(access.clone()));
    }
}

impl Tunnels {
    fn commit(plan: &Plan, old: Option<&Self>, process: &ProcessState, access: &Arc<Access>) -> Self {
        let (Plan { config, keys, resolver, steps, .. }, refusals) = (plan, &process.proxy.refusals);
        let configure_export = |name: &Name, running: Option<Arc<Export>>| {
            let policy = Policy::new(config.exports[name].clone(), config, resolver.clone());
            let settings = ExportSettings {
                policy,
                keys: keys.clone(),
                access: access.clone(),
                capacity: plan.capacity,
            };
            let Some(export) = running else {
                return Export::start(
                    settings,
                    refusals.clone(),
                    process.connections.clone(),
                    process.forwards.clone(),
                );
            };
            export.reconfigure(settings);
            export
        };
        let exports =
            take_steps(&steps.exports, old.map(|old| &old.exports), configure_export, Export::close);
        let ports = plan.export_port_plans.iter().map(|ExportPortPlan { tls, exports: names }| {
            let exports = names.iter().map(|name| (name.clone(), exports[name].clone())).collect();
            Arc::new(ExportPort { tls: tls.clone(), keys: keys.clone(), exports })
        });
        let start_import = |name: &Name, _| {
            Import::start(
                config.imports[name].link.clone(),
                plan.import_tls[name].clone(),
                resolver,
                refusals.clone(),
            )
        };
        // An import ends when the old generation is dropped.
        let imports = take_steps(&steps.imports, old.map(|old| &old.imports), start_import, |_| {});
        let importer = match (old.and_then(|old| old.importer.clone()), config.importer.clone()) {
            (running, Some(new)) => Some(Importer::configure(running, new, config, &imports, refusals)),
            (running, None) => running.and_then(|importer| {
                importer.close();
                None
            }),
        };
        Self { ports: ports.collect(), exports, imports, importer }
    }
}

/// Returns what runs afterwards. `configure` is given the one to reconfigure, or `None` to start one.
fn take_steps<T>(
    steps: &BTreeMap<Name, Step>,
    old: Option<&BTreeMap<Name, Arc<T>>>,
    configure: impl Fn(&Name, Option<Arc<T>>) -> Arc<T>,
    stop: impl Fn(&T),
) -> BTreeMap<Name, Arc<T>> {
    let take = |(name, step): (&Name, &Step)| {
        let running = old.and_then(|old| old.get(name)).cloned();
        let next = match step {
            Step::Keep => running?,
            Step::Start => configure(name, None),
            Step::Reconfigure => configure(name, running),
            Step::Stop => {
                stop(&*running?);
                return None;
            }
        };
        Some((name.clone(), next))
    };
    steps.iter().filter_map(take).collect()
}
