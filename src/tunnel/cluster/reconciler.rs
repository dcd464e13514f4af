//! From what is imported and what the cluster has, to the changes that make the one match the other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::ledger::{Entry, GRACE, Ledger, MAX_NAMES, MAX_POD_PORTS, sha256};
use super::listing::Listing;
use super::objects::{
    Addresses, Body, ClusterName, HEADLESS, Key, Kind, OWNER_LABEL, Object, POD_LABEL, Pod, Service, View,
    labels_in_cluster, namespace_of,
};
use crate::config::{self, Import, Name};
use crate::net::{Host, HostSet};
use crate::text::{counted, excerpt};
use crate::tunnel::status::{ImportedName, ServiceImporterStatus};

/// Each takes a port of the pods for every name.
const MAX_PORTS_OF_A_NAME: usize = 32;

pub struct Inputs<'a> {
    pub importer: &'a config::ServiceImporter,
    pub imports: &'a BTreeMap<Name, Arc<Import>>,
    /// By import. One whose exporter is away has none.
    pub listings: &'a BTreeMap<Name, Listing>,
    /// Of this pod.
    pub namespace: &'a str,
    pub pod: &'a str,
    pub view: &'a View,
    /// The `ledger` of the plan before.
    pub remembered: Option<&'a Ledger>,
    pub now: u64,
}

#[derive(Default)]
pub struct Plan {
    /// What this replica must serve. `None` until the cluster has been read.
    pub ledger: Option<Ledger>,
    /// What this replica must write.
    pub changes: Vec<Change>,
    /// Whether the Services lead to this pod.
    pub is_selected: bool,
    pub status: ServiceImporterStatus,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub key: Key,
    /// Of the object that it replaces or deletes.
    pub version: Option<String>,
    /// `None` deletes.
    pub body: Option<Body>,
}

pub fn ledger_name(importer: &config::ServiceImporter) -> String {
    format!("{}-imports", importer.name)
}

/// Where these imports need objects, apart from the importer's own namespace.
pub fn namespaces(imports: &BTreeMap<Name, Arc<Import>>, domain: &str) -> BTreeSet<String> {
    let of_hosts = imports.values().flat_map(|import| &import.destinations.hosts);
    let of_hosts = of_hosts.filter_map(|hosts| namespace_of(hosts, domain).map(str::to_owned));
    of_hosts.chain(imports.values().flat_map(|import| import.short_names_in.clone())).collect()
}

impl Inputs<'_> {
    pub fn plan(&self) -> Plan {
        let mut plan = Plan::default();
        plan.status.problems = self.view.problems();
        self.choose_writer(&mut plan);
        let key = Key::new(Kind::ConfigMap, self.namespace, &ledger_name(self.importer));
        let object = self.view.get(&key);
        if object.is_some_and(|object| !self.owns(object)) {
            let remedy = "delete it, or set another `importer.name`";
            plan.status.problems.push(format!("{key} is taken, so nothing is imported; {remedy}"));
            return Plan { ledger: self.remembered.cloned(), ..plan };
        }
        let data = object.and_then(|it| if let Body::Data(data) = &it.body { Some(data) } else { None });
        if data.is_some_and(Ledger::is_newer) {
            let remedy = "upgrade cmr-gateway, or delete it once no pod of the later release runs";
            plan.status.problems.push(format!("{key} is in a newer format, so no name changes; {remedy}"));
            return Plan { ledger: self.remembered.cloned(), ..plan };
        }
        let stored = data.and_then(Ledger::parse);
        let newest = self.remembered.into_iter().chain(&stored).max_by_key(|ledger| ledger.revision);
        let Some(ledger) = newest.cloned().or_else(|| self.ledger_of_services()) else { return plan };

        let (is_writer, is_stored) = (plan.status.is_writer, stored.as_ref() == Some(&ledger));
        // Every replica reports the problems that the writer would meet.
        let advanced = self.advance(&ledger, &mut plan.status);
        let mut next = if is_writer { advanced } else { self.stand_in(&ledger) };
        if (is_writer || is_stored && plan.is_selected) && stored.as_ref() != Some(&next) {
            next.revision = self.now.max(ledger.revision.saturating_add(1));
            let version = object.map(|object| object.version.clone());
            plan.changes.push(Change { key, version, body: Some(Body::Data(next.render())) });
        }
        // Objects follow the stored ledger, so no Service points to a port that the replicas have not agreed on.
        let wanted = self.wanted_objects(&ledger, &mut plan.status);
        if is_writer && is_stored {
            plan.changes.extend(self.differences(wanted, &ledger));
        }
        let own = [Kind::ConfigMap, Kind::Service, Kind::Pod];
        if !own.into_iter().all(|kind| self.view.is_current(kind, self.namespace)) {
            plan.changes.clear();
        }
        Plan { ledger: Some(ledger), ..plan }
    }

    pub fn owner(&self) -> String {
        let owner = format!("{}.{}", self.namespace, self.importer.name);
        // The longest value of a label.
        if owner.len() <= 63 {
            owner
        } else {
            format!("{}.{}", &sha256(self.namespace)[..16], self.importer.name)
        }
    }

    fn owns(&self, object: &Object) -> bool {
        object.owner.as_ref().is_some_and(|owner| *owner == self.owner())
    }

    fn pods(&self) -> impl Iterator<Item = (&str, Pod)> {
        self.view.all(Kind::Pod).filter_map(|(key, object)| match object.body {
            Body::Pod(pod) if !pod.has_ended => Some((key.name.as_str(), pod)),
            _ => None,
        })
    }

    /// The newest ready pod writes, so that replicas whose configurations differ for a while do not undo each
    /// other's work. Two writers at once lose nothing, since every write names the version that it replaces.
    fn choose_writer(&self, plan: &mut Plan) {
        let writer =
            self.pods().max_by_key(|&(name, pod)| (!pod.is_terminating, pod.is_ready, pod.created, name));
        plan.status.is_writer = writer.is_some_and(|(name, _)| name == self.pod);
        plan.is_selected = self.pods().any(|(name, _)| name == self.pod);
        if !plan.is_selected && self.view.is_current(Kind::Pod, self.namespace) {
            plan.status.problems.push(format!(
                "no imported Service leads to pod {}; give the importer's pods the label {POD_LABEL}: {}",
                self.pod, self.importer.name
            ));
        }
    }

    /// For a first start, or when the ConfigMap was lost together with every pod.
    fn ledger_of_services(&self) -> Option<Ledger> {
        self.view.listed(Kind::ConfigMap, self.namespace)?;
        let services = self.view.listed(Kind::Service, self.namespace)?.values();
        let mut used = BTreeSet::new();
        let entries = services.filter(|object| self.owns(object)).filter_map(|object| {
            let service = object.service()?;
            let (host, mut ports) = (service.host.clone()?, service.ports.clone());
            ports
                .retain(|_, pod_port| self.importer.pod_ports.0.contains(pod_port) && used.insert(*pod_port));
            (!ports.is_empty()).then(|| (host, Entry { ports, cluster_ip: service.ip(), gone: None }))
        });
        Some(Ledger { entries: entries.collect(), ..Ledger::default() })
    }

    fn import_of(&self, host: &str) -> Option<&Import> {
        let host = Host::parse(host).ok()?;
        self.imports.values().find(|import| import.destinations.has_host(&host)).map(|import| &**import)
    }

    fn advance(&self, ledger: &Ledger, status: &mut ServiceImporterStatus) -> Ledger {
        let mut next = ledger.clone();
        next.free_ports(self.pods().map(|(_, pod)| pod.created).min().unwrap_or(0));
        for import in self.imports.values() {
            let mut problems = Vec::new();
            self.advance_import(import, &mut next, &mut problems);
            status.problems.extend(problems.iter().map(|it| format!("import {}: {it}", import.link.name)));
        }
        next.remove_where(self.now, |host, entry| {
            self.import_of(host).is_none()
                || entry.gone.is_some_and(|gone| self.now.saturating_sub(gone) >= GRACE)
        });
        for (host, entry) in &mut next.entries {
            entry.cluster_ip = self.own_service(host).and_then(Service::ip).or(entry.cluster_ip);
        }
        next.namespaces.retain(|namespace| self.may_have_objects_in(namespace));
        next.namespaces.extend(namespaces(self.imports, &self.importer.cluster_domain));
        let is_alone = self.pods().nth(1).is_none();
        let unheard = self.imports.keys().filter(|name| !is_alone && !self.listings.contains_key(*name));
        next.unheard = unheard.map(ToString::to_string).collect();
        next
    }

    /// Only where the writer asks for it, so that the two never undo each other's work.
    fn stand_in(&self, ledger: &Ledger) -> Ledger {
        let mut next = ledger.clone();
        for (name, import) in self.imports {
            if ledger.unheard.contains(&name.to_string()) && self.listings.contains_key(name) {
                self.advance_import(import, &mut next, &mut Vec::new());
            }
        }
        next
    }

    /// A namespace that has been deleted is forbidden, because its Role went with it.
    fn may_have_objects_in(&self, namespace: &str) -> bool {
        Kind::OF_A_NAME.into_iter().any(|kind| {
            let Some(collection) = self.view.collection(kind, namespace) else { return true };
            collection.error.as_ref().is_none_or(|error| error.code != Some(403))
                && collection.objects.as_ref().is_none_or(|all| all.values().any(|object| self.owns(object)))
        })
    }

    fn advance_import(&self, import: &Import, next: &mut Ledger, problems: &mut Vec<String>) {
        let listing = self.listings.get(&import.link.name);
        let mut hosts = self.hosts_of(import, listing, problems);
        let exported = listing.map(|it| &it.ports).filter(|ports| !ports.is_empty() && !import.has_own_ports);
        let ports = exported.unwrap_or(&import.destinations.ports).iter().flat_map(|range| range.0.clone());
        let mut distinct = BTreeSet::new();
        if ports.take(1 << 16).any(|port| distinct.insert(port) && distinct.len() > MAX_PORTS_OF_A_NAME) {
            let remedy = "list those that are used in the import's `ports`";
            return problems.push(format!(
                "it has over {MAX_PORTS_OF_A_NAME} ports, so its Services are left as they are; {remedy}"
            ));
        }
        if hosts.len() > MAX_NAMES {
            let (count, remedy) = (hosts.len(), "narrow the import's `hosts`");
            return problems.push(format!(
                "its {count} names are over {MAX_NAMES}, so its Services are left as they are; {remedy}"
            ));
        }
        for (name, entry) in &mut next.entries {
            let Some(host) = Host::parse(name).ok().filter(|it| import.destinations.has_host(it)) else {
                continue;
            };
            if hosts.contains(name) {
                entry.gone = None;
            } else if listing.is_some_and(|it| !it.unlisted.iter().any(|hosts| hosts.matches(&host))) {
                entry.gone.get_or_insert(self.now);
            }
        }
        // The invitation's ports may be older than those that the exporter last gave.
        hosts.retain(|host| listing.is_some() || !next.entries.contains_key(host));
        let wanted = hosts.iter().map(|host| (host.as_str(), &distinct));
        if let left_out @ [first, ..] = &next.assign(wanted, self.importer.pod_ports.0.clone(), self.now)[..]
        {
            problems.push(format!(
                "there is no room for {}, such as {first}: an importer holds {MAX_NAMES} names and {MAX_POD_PORTS} \
                 ports within `importer.pod_ports`; narrow `hosts` or `ports`, or replace the pods, which frees \
                 the ports of names that went long ago",
                counted(left_out.len() as u64, "name")
            ));
        }
    }

    /// The hosts that are to have a Service.
    fn hosts_of(
        &self,
        import: &Import,
        listing: Option<&Listing>,
        problems: &mut Vec<String>,
    ) -> BTreeSet<String> {
        let domain = &self.importer.cluster_domain;
        let mut hosts = BTreeSet::new();
        for pattern in &import.destinations.hosts {
            let why = match pattern {
                HostSet::Name(name) => {
                    hosts.insert(name.clone());
                    continue;
                }
                HostSet::Network(network) if network.prefix_len() == network.max_prefix_len() => {
                    hosts.insert(network.addr().to_string());
                    continue;
                }
                HostSet::Network(_) => "it is a network".to_owned(),
                _ if namespace_of(pattern, domain).is_none() => format!("it is no namespace of {domain}"),
                _ => match listing.filter(|it| it.unlisted.iter().any(|hosts| hosts.overlaps(pattern))) {
                    Some(listing) => format!("the exporter does not list them: {}", listing.why),
                    None => continue,
                },
            };
            problems.push(format!(
                "the hosts of {pattern} are not known, because {why}. Those that the import's `hosts` names one by one get a Service"
            ));
        }
        let is_imported = |name: &&String| {
            let host = Host::Name((*name).clone());
            let mut patterns = import.destinations.hosts.iter();
            patterns.any(|pattern| pattern.matches(&host) && namespace_of(pattern, domain).is_some())
        };
        hosts.extend(listing.iter().flat_map(|listing| &listing.names).filter(is_imported).cloned());
        let unfit = Vec::from_iter(hosts.extract_if(.., |name| {
            !Host::parse(name).is_ok_and(|host| host.to_string() == *name)
                || labels_in_cluster(name, domain).is_some() && ClusterName::parse(name, domain).is_none()
        }));
        if let Some(first) = unfit.first() {
            problems.push(format!(
                "Kubernetes cannot hold {}, such as \"{}\": a name there is [POD.]SERVICE.NAMESPACE.svc.{domain}, in \
                 letters, digits and dashes; leave them out of `hosts`",
                counted(unfit.len() as u64, "name"),
                excerpt(first, 253)
            ));
        }
        hosts
    }

    /// Of the Service that selects the importer's pods for `host`.
    fn service_key(&self, host: &str) -> Key {
        let suffix = if host.parse::<std::net::Ipv4Addr>().is_ok() {
            host.replace('.', "-")
        } else {
            let start = host.chars().take_while(|c| c.is_ascii_alphanumeric() || *c == '-').take(18);
            format!("{}-{}", String::from_iter(start), &sha256(host)[..12])
        };
        Key::new(Kind::Service, self.namespace, &format!("{}-{suffix}", self.importer.name))
    }

    fn own_service(&self, host: &str) -> Option<&Service> {
        self.view.get(&self.service_key(host)).filter(|object| self.owns(object))?.service()
    }

    fn wanted_objects(&self, ledger: &Ledger, status: &mut ServiceImporterStatus) -> BTreeMap<Key, Body> {
        let mut wanted = BTreeMap::new();
        // By namespace and Service: the namespace that it comes from, and its addresses.
        let mut names = BTreeMap::<(&str, &str), (&str, Addresses)>::new();
        let mut taken = BTreeSet::new();
        for (host, entry) in &ledger.entries {
            let (Some(import), key) = (self.import_of(host), self.service_key(host)) else { continue };
            if self.view.get(&key).is_some_and(|object| !self.owns(object)) {
                taken.insert(key);
                continue;
            }
            let existing = self.own_service(host).and_then(Service::ip);
            let (cluster_ip, external_ip) =
                (existing.or(entry.cluster_ip), host.parse().ok().filter(|_| import.external_ips));
            if let Some(ip) = external_ip {
                let has_ip = |it: &Object| it.service().is_some_and(|it| it.external_ips.contains(&ip));
                let rivals = self.view.all(Kind::Service).filter(|(_, it)| has_ip(it) && !self.owns(it));
                taken.extend(rivals.filter(|(_, it)| it.owner.is_some()).map(|(key, _)| key.clone()));
            }
            let service = Service {
                host: Some(host.clone()),
                special_type: None,
                cluster_ip: cluster_ip.map(|ip| ip.to_string()),
                external_ips: Vec::from_iter(external_ip),
                selector: BTreeMap::from([(POD_LABEL.to_owned(), self.importer.name.clone())]),
                ports: entry.ports.clone(),
            };
            wanted.insert(key.clone(), Body::Service(service));
            if entry.gone.is_some() {
                continue;
            }
            let service = format!("{}.{}.svc.{}", key.name, key.namespace, self.importer.cluster_domain);
            let name = ClusterName::parse(host, &self.importer.cluster_domain);
            if name.is_none() && external_ip.is_none() {
                let or =
                    if host.parse::<std::net::IpAddr>().is_ok() { ", or set `external_ips`" } else { "" };
                status.warnings.push(format!(
                    "import {}: pods reach {host} only as {service}; give them that name, as a rewrite can{or}",
                    import.link.name
                ));
            }
            let (import_name, ports) = (import.link.name.to_string(), entry.ports.clone());
            status.names.push(ImportedName {
                host: host.clone(),
                import: import_name,
                service,
                cluster_ip: existing,
                ports,
            });
            let Some((name, ip)) = name.zip(cluster_ip) else { continue };
            let short = import.short_names_in.iter().map(String::as_str).filter(|_| name.pod.is_some());
            for namespace in short.chain([name.namespace]) {
                let (origin, addresses) =
                    names.entry((namespace, name.service)).or_insert((name.namespace, Addresses::default()));
                if *origin == name.namespace {
                    addresses.ready.insert((ip, name.pod.map(str::to_owned)));
                    addresses.ports.extend(entry.ports.keys());
                } else {
                    taken.insert(Key::new(Kind::Service, namespace, name.service));
                }
            }
        }
        for ((namespace, name), (_, addresses)) in names {
            let [service, endpoints, slice] = Kind::OF_A_NAME.map(|kind| Key::new(kind, namespace, name));
            let is_foreign = |key: &&Key| self.view.get(key).is_some_and(|object| !self.owns(object));
            if let Some(key) = [&service, &endpoints, &slice].into_iter().find(is_foreign) {
                taken.insert(key.clone());
                continue;
            }
            let ports = addresses.ports.iter().map(|&port| (port, port)).collect();
            wanted.insert(
                service,
                Body::Service(Service { cluster_ip: Some(HEADLESS.into()), ports, ..Service::default() }),
            );
            let addresses = Body::Addresses(Addresses { service: name.to_owned(), ..addresses });
            wanted.extend([(endpoints, addresses.clone()), (slice, addresses)]);
        }
        status.problems.extend(taken.iter().map(|key| self.explain_taken(key)));
        wanted
    }

    /// Nothing here shows whether another importer still runs, so its objects are for a person to delete.
    fn explain_taken(&self, key: &Key) -> String {
        let remedy = match self.view.get(key).filter(|it| !self.owns(it)).and_then(|it| it.owner.as_ref()) {
            Some(owner) => format!(
                "if the importer {owner} was renamed or removed, run `kubectl delete \
                 services,endpoints,endpointslices,configmaps -A -l {OWNER_LABEL}={owner}`"
            ),
            None => "delete it, or leave its name out of the import's `hosts` or `short_names_in`".to_owned(),
        };
        format!("{key} is taken, so it does not lead to its import; {remedy}")
    }

    /// Kubernetes keeps the addresses of a Service that selects pods, and copies the Service's labels to them.
    fn is_kept_by_kubernetes(&self, key: &Key, object: &Object, wanted: &BTreeMap<Key, Body>) -> bool {
        let Body::Addresses(addresses) = &object.body else { return false };
        let key = Key::new(Kind::Service, &key.namespace, &addresses.service);
        let mut services = wanted.get(&key).into_iter().chain(self.view.get(&key).map(|it| &it.body));
        services.any(|body| matches!(body, Body::Service(service) if !service.selector.is_empty()))
    }

    fn differences(&self, wanted: BTreeMap<Key, Body>, ledger: &Ledger) -> Vec<Change> {
        let delete = |key: &Key, old: &Object| Change {
            key: key.clone(),
            version: Some(old.version.clone()),
            body: None,
        };
        let own =
            Kind::OF_A_NAME.into_iter().flat_map(|kind| self.view.all(kind)).filter(|(_, it)| self.owns(it));
        let unwanted = own
            .filter(|(key, old)| !wanted.contains_key(key) && !self.is_kept_by_kubernetes(key, old, &wanted));
        let mut changes = Vec::from_iter(unwanted.map(|(key, old)| delete(key, old)));
        for (key, body) in wanted {
            let old = self.view.get(&key);
            // Addresses wait for their Service, lest they join one that somebody else is making.
            let has_service = self.view.get(&Key { kind: Kind::Service, ..key.clone() }).is_some();
            let is_known = key.namespace == self.namespace || ledger.namespaces.contains(&key.namespace);
            match (old.map(|old| (old, &old.body)), &body) {
                (Some((_, old)), new) if old == new => {}
                (_, Body::Addresses(_)) if !has_service => {}
                // A ClusterIP cannot be changed.
                (Some((object, Body::Service(old))), Body::Service(new))
                    if old.cluster_ip.is_some() && old.is_headless() != new.is_headless() =>
                {
                    changes.push(delete(&key, object))
                }
                _ if is_known => {
                    changes.push(Change { version: old.map(|it| it.version.clone()), key, body: Some(body) })
                }
                _ => {}
            }
        }
        changes.retain(|change| self.view.is_current(change.key.kind, &change.key.namespace));
        changes
    }
}
