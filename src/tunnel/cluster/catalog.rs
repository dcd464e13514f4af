//! An exporter in a pod: the names that an export covers, and the pods behind its Services.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::api::Watches;
use super::listing::Listing;
use super::objects::{Body, EVERY_NAMESPACE, Kind, View, namespace_of};
use crate::net::{Destinations, Host, HostSet};
use crate::tunnel::status::CatalogStatus;

pub(super) const KINDS: [Kind; 2] = [Kind::Service, Kind::EndpointSlice];
/// Changes that come within this time are announced together.
const PAUSE: Duration = Duration::from_millis(200);
/// How many Services with no ready pod are named.
const MAX_UNREADY: usize = 20;
/// How long pods are dialled unseen. It outlasts an API server's restart, but in time their IPs go to other pods.
pub(super) const MAX_STALENESS: Duration = Duration::from_secs(300);

/// Dropping it ends the watches.
pub struct Catalog {
    export: Destinations,
    domain: String,
    pub snapshots: watch::Receiver<Arc<Snapshot>>,
    _task: AbortOnDropHandle<()>,
}

pub struct Snapshot {
    /// The [`Listing`], as it is sent.
    pub line: Bytes,
    pub status: CatalogStatus,
    /// Whether each namespace has been read, or has failed to be.
    pub is_settled: bool,
    /// The ports and the ready pods of each Service that has a ClusterIP, by its full name.
    services: BTreeMap<String, (BTreeSet<u16>, Vec<IpAddr>)>,
}

impl Catalog {
    /// Keeps `running` if that watches the same.
    pub fn reconfigure(running: Option<Arc<Self>>, export: &Destinations, domain: &str) -> Arc<Self> {
        if let Some(running) = running.filter(|it| it.export == *export && it.domain == domain) {
            return running;
        }
        let (sender, snapshots) =
            watch::channel(Arc::new(Snapshot::of(&View::default(), export, domain, Instant::now())));
        let (export, domain) = (export.clone(), domain.to_owned());
        let task = tokio::spawn(follow(export.clone(), domain.clone(), sender));
        Arc::new(Self { export, domain, snapshots, _task: AbortOnDropHandle::new(task) })
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshots.borrow().clone()
    }
}

async fn follow(export: Destinations, domain: String, snapshots: watch::Sender<Arc<Snapshot>>) {
    let mut watches = Watches::default();
    let namespaces = namespaces(&export, &domain).into_iter();
    watches.follow(namespaces.flat_map(|it| KINDS.map(|kind| ((kind, it.to_owned()), None))).collect());
    loop {
        snapshots.send_replace(Arc::new(Snapshot::of(&watches.view(), &export, &domain, Instant::now())));
        watches.changed().await;
        sleep(PAUSE).await;
    }
}

/// Where `hosts` must be looked for.
fn scope_of<'a>(hosts: &'a HostSet, domain: &str) -> Option<&'a str> {
    let is_whole_cluster = hosts.covers(&HostSet::Subdomains(format!("svc.{domain}")));
    if is_whole_cluster { Some(EVERY_NAMESPACE) } else { namespace_of(hosts, domain) }
}

pub(super) fn namespaces<'a>(export: &'a Destinations, domain: &str) -> BTreeSet<&'a str> {
    export.hosts.iter().filter_map(|hosts| scope_of(hosts, domain)).collect()
}

impl Snapshot {
    pub(super) fn of(view: &View, export: &Destinations, domain: &str, now: Instant) -> Self {
        let mut problems = view.problems();
        let is_listed = |namespace: &str| KINDS.iter().all(|&kind| view.listed(kind, namespace).is_some());
        let unread = Vec::from_iter(namespaces(export, domain).into_iter().filter(|it| !is_listed(it)));
        let why = match problems.first() {
            Some(_) => "it cannot read its cluster; see `status` there",
            None if unread.is_empty() => "they are outside its cluster",
            None => "it is still reading its cluster",
        };
        let mut listing = Listing::exact(export, why);
        // What was read before the API server went away may be older than what another replica announced.
        let is_current = |namespace: &str| KINDS.iter().all(|&kind| view.is_current(kind, namespace));
        listing.unlisted.retain(|hosts| !scope_of(hosts, domain).is_some_and(is_current));

        let is_outdated = |namespace: &str| {
            let since = view.collection(Kind::EndpointSlice, namespace).and_then(|it| it.stale_since);
            since.is_some_and(|since| now >= since + MAX_STALENESS)
        };
        if namespaces(export, domain).into_iter().any(is_outdated) {
            let minutes = MAX_STALENESS.as_secs() / 60;
            problems.push(format!(
                "it has not seen its pods for {minutes} minutes, so it reaches only the ports that Services list"
            ));
        }
        let mut pods = BTreeMap::<(&str, &str), BTreeSet<_>>::new();
        for (key, object) in view.all(Kind::EndpointSlice) {
            if let Body::Addresses(addresses) = &object.body {
                pods.entry((&key.namespace, &addresses.service)).or_default().extend(&addresses.ready);
            }
        }
        let is_exported = |name: &String| export.has_host(&Host::Name(name.clone()));
        let (mut services, mut unready) = (BTreeMap::new(), BTreeSet::new());
        // An importer's own Services would go round in a loop between two clusters that import from each other.
        for (key, object) in view.all(Kind::Service).filter(|(_, object)| object.owner.is_none()) {
            let Some(service) = object.service() else { continue };
            let name = format!("{}.{}.svc.{domain}", key.name, key.namespace);
            let pods = Vec::from_iter(pods.get(&(&key.namespace, &key.name)).into_iter().flatten());
            let hostnames = pods.iter().filter_map(|(_, pod)| pod.as_ref()).filter(|_| service.is_headless());
            let of_pods = Vec::from_iter(hostnames.map(|pod| format!("{pod}.{name}")).filter(is_exported));
            let scopes = [key.namespace.as_str(), EVERY_NAMESPACE];
            let is_known = scopes.iter().any(|it| view.listed(Kind::EndpointSlice, it).is_some())
                && !scopes.into_iter().any(is_outdated);
            if is_exported(&name) {
                if is_known && pods.is_empty() && service.cluster_ip.is_some() && unready.len() < MAX_UNREADY
                {
                    unready.insert(format!("{}/{}", key.namespace, key.name));
                }
                // As in any cluster, a headless Service's name stands for its pods, if they have names.
                listing.names.extend(of_pods.is_empty().then(|| name.clone()));
            }
            listing.names.extend(of_pods);
            if is_known && service.ip().is_some() {
                let ips = pods.iter().map(|(ip, _)| *ip).collect();
                services.insert(name, (service.ports.keys().copied().collect(), ips));
            }
        }
        let warnings = unready
            .iter()
            .map(|it| format!("Service {it} leads nowhere, because it has no ready pod"))
            .collect();
        Self {
            line: listing.render(export),
            is_settled: unread.is_empty() || !problems.is_empty(),
            status: CatalogStatus {
                names: listing.names.len(),
                problems,
                warnings,
                unready: Vec::from_iter(unready),
            },
            services,
        }
    }

    /// The ready pods of the Service `name`, if it does not list `port`. Juju's often list only 65535.
    pub fn pods_instead(&self, name: &str, port: u16) -> Option<&[IpAddr]> {
        let (ports, pods) = self.services.get(name.trim_end_matches('.'))?;
        (!ports.contains(&port)).then_some(pods)
    }
}
