//! A cluster in memory, which keeps versions and gives out ClusterIPs, and what an exporter and the set-up make of it.

mod reconciler;

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::catalog::{MAX_STALENESS, Snapshot};
use super::ledger::Ledger;
use super::objects::*;
use super::reconciler::{Change, Inputs, Plan};
use super::{Listing, manifests};
use crate::config::{self, Config, ExportInvitation, Invitation, Name};
use crate::keys::Keys;
use crate::net::Destinations;
use crate::secret::Secret;

const ZONE: &str = "db.svc.cluster.local";

fn destinations(hosts: &[&str], ports: &str) -> Destinations {
    Destinations {
        hosts: hosts.iter().map(|it| it.parse().unwrap()).collect(),
        ports: vec![ports.parse().unwrap()],
    }
}

fn try_config(importer: &str, import: &str) -> Result<Config, config::ConfigError> {
    let folder = tempfile::tempdir().unwrap();
    let invitation = Invitation {
        name: "db".into(),
        addresses: vec!["127.0.0.1:1".parse::<std::net::SocketAddr>().unwrap().into()],
        ca_pem: Keys::generate().unwrap().ca_pem().to_owned(),
        token: Secret::new("token"),
    };
    let destinations = destinations(&["*.db.svc.cluster.local"], "5432");
    std::fs::write(folder.path().join("db.invite"), ExportInvitation { invitation, destinations }.render())
        .unwrap();
    let text = format!(
        "[kubernetes]\n[importer]\nmode = 'kubernetes'\nallow_from = '10.42.0.0/16'\n{importer}\n\
         [imports.db]\ninvitation = 'db.invite'\n{import}"
    );
    config::parse(&text, &folder.path().join("gateway.toml"))
}

struct Cluster {
    config: Config,
    view: View,
    listings: BTreeMap<Name, Listing>,
    remembered: Option<Ledger>,
    writes: u32,
    now: u64,
}

impl Cluster {
    fn new(import: &str) -> Self {
        let kinds = [Kind::ConfigMap, Kind::Pod].into_iter().chain(Kind::OF_A_NAME);
        let scopes = kinds.flat_map(|kind| ["gw", "db", "app"].map(|namespace| (kind, namespace.to_owned())));
        let view = View(
            scopes.map(|it| (it, Collection { objects: Some([].into()), ..Default::default() })).collect(),
        );
        let config = try_config("", import).unwrap();
        let mut cluster = Self { config, view, listings: [].into(), remembered: None, writes: 0, now: 1000 };
        cluster.set_pod("gw-a", true);
        cluster
    }

    fn with(names: &[&str]) -> Self {
        let mut cluster = Self::new("");
        cluster.announce(names);
        cluster.settle();
        cluster
    }

    fn collection(&mut self, kind: Kind, namespace: &str) -> &mut Collection {
        self.view.0.get_mut(&(kind, namespace.to_owned())).unwrap()
    }

    fn objects(&mut self, kind: Kind, namespace: &str) -> &mut BTreeMap<Key, Object> {
        self.collection(kind, namespace).objects.as_mut().unwrap()
    }

    fn put(&mut self, kind: Kind, mut json: Value) {
        self.writes += 1;
        json["metadata"]["resourceVersion"] = json!(self.writes.to_string());
        let (key, object) = Object::parse(kind, &json);
        self.objects(kind, &key.namespace.clone()).insert(key, object);
    }

    fn set_pod(&mut self, name: &str, is_ready: bool) {
        let created = humantime::format_rfc3339(std::time::UNIX_EPOCH + Duration::from_secs(self.now));
        let metadata = json!({"namespace": "gw", "name": name, "creationTimestamp": created.to_string()});
        let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }});
        self.put(Kind::Pod, json!({"metadata": metadata, "status": {"conditions": [ready]}}));
    }

    fn announce(&mut self, names: &[impl AsRef<str>]) {
        let names = names.iter().map(|name| format!("{}.{ZONE}", name.as_ref())).collect();
        self.listings
            .insert("db".into(), Listing { names, ..Listing::exact(&destinations(&[], "5432"), "") });
    }

    fn plan_as(&self, pod: &str) -> Plan {
        let (importer, imports) = (self.config.service_importer.as_deref().unwrap(), &self.config.imports);
        let (listings, view, remembered) = (&self.listings, &self.view, self.remembered.as_ref());
        Inputs { importer, imports, listings, namespace: "gw", pod, view, remembered, now: self.now }.plan()
    }

    /// Returns whether the change rested on the version that is stored.
    fn apply(&mut self, Change { key, version, body }: &Change) -> bool {
        if self.view.get(key).map(|old| &old.version) != version.as_ref() {
            return false;
        }
        let Some(body) = body else { return self.objects(key.kind, &key.namespace).remove(key).is_some() };
        let owner = format!("gw.{}", self.config.service_importer.as_ref().unwrap().name);
        let mut json = body.render(key, &owner, version.as_deref());
        if key.kind == Kind::Service && json["spec"]["clusterIP"].is_null() {
            json["spec"]["clusterIP"] = json!(std::net::Ipv4Addr::from_bits(0x0a2b_0000 + self.writes));
        }
        self.put(key.kind, json);
        true
    }

    fn settle(&mut self) -> Plan {
        self.settle_as("gw-a")
    }

    fn settle_as(&mut self, pod: &str) -> Plan {
        for _ in 0..8 {
            let plan = self.plan_as(pod);
            self.remembered = plan.ledger.clone().filter(|ledger| ledger.revision > 0);
            if plan.changes.is_empty() {
                return plan;
            }
            plan.changes.iter().for_each(|change| assert!(self.apply(change), "{change:?}"));
        }
        panic!("it never settles: {:?}", self.plan_as(pod).changes)
    }

    /// The ClusterIP and pod port of `name`, and so of everything that DNS says of it.
    fn way_to(&self, name: &str) -> (std::net::IpAddr, u16) {
        let host = Some(format!("{name}.{ZONE}"));
        let mut services = self.view.all(Kind::Service).filter_map(|(_, object)| object.service());
        let service = services.find(|service| service.host == host).unwrap();
        assert_eq!(
            self.remembered.as_ref().unwrap().targets()[&service.ports[&5432]].host.name(),
            host.as_deref()
        );
        (service.ip().unwrap(), service.ports[&5432])
    }

    /// What both kinds of DNS server would answer from.
    fn records(&self, namespace: &str, service: &str) -> Vec<(std::net::IpAddr, Option<String>)> {
        let [headless, endpoints, slice] =
            Kind::OF_A_NAME.map(|kind| self.view.get(&Key::new(kind, namespace, service)).map(|it| &it.body));
        assert_eq!(endpoints, slice);
        let Some(Body::Addresses(addresses)) = slice else { return Vec::new() };
        assert!(matches!(headless, Some(Body::Service(service)) if service.is_headless()));
        addresses.ready.iter().cloned().collect()
    }

    fn bodies(&self) -> Vec<(Key, Body)> {
        let all = Kind::OF_A_NAME.into_iter().flat_map(|kind| self.view.all(kind));
        all.map(|(key, object)| (key.clone(), object.body.clone())).collect()
    }
}

#[test]
fn an_exporter_lists_services_and_named_pods_and_knows_the_pods_behind_a_placeholder_port() {
    let mut cluster = Cluster::with(&["imported"]);
    for (name, ip) in [("pg", "10.43.0.9"), ("pods", "None"), ("empty", "10.43.0.8")] {
        let metadata =
            json!({"namespace": "db", "name": name, "labels": {"kubernetes.io/service-name": name}});
        cluster.put(
            Kind::Service,
            json!({"metadata": metadata, "spec": {"clusterIP": ip, "ports": [{"port": 65535}]}}),
        );
        let pod = |n: u8| json!({"addresses": [format!("10.42.0.{n}")], "hostname": format!("pg-{n}"), "conditions": {"ready": n == 1 && name != "empty"}});
        cluster.put(Kind::EndpointSlice, json!({"metadata": metadata, "endpoints": [pod(1), pod(2)]}));
    }
    let export = destinations(&["*.db.svc.cluster.local", "*.unread.svc.cluster.local"], "5432");
    let now = Instant::now();
    let snapshot = Snapshot::of(&cluster.view, &export, "cluster.local", now);
    let listing: Listing = serde_json::from_slice(&snapshot.line).unwrap();
    assert_eq!(listing.names, ["empty", "pg", "pg-1.pods"].map(|name| format!("{name}.{ZONE}")).into());
    assert_eq!((&listing.unlisted[..], snapshot.is_settled), (&export.hosts[1..], false));
    assert_eq!(snapshot.status.warnings, ["Service db/empty leads nowhere, because it has no ready pod"]);
    let pods = |name, port| snapshot.pods_instead(&format!("{name}.{ZONE}"), port);
    assert_eq!(pods("pg", 5432), Some(&[[10, 42, 0, 1].into()][..]));
    assert_eq!([pods("pg", 65535), pods("pods", 5432)], [None, None]);
    assert_eq!(snapshot.status.unready, ["db/empty"]);

    cluster.collection(Kind::EndpointSlice, "db").stale_since = Some(now);
    for (age, is_dialled) in [(MAX_STALENESS / 2, true), (MAX_STALENESS, false)] {
        let stale = Snapshot::of(&cluster.view, &export, "cluster.local", now + age);
        assert_eq!(stale.pods_instead(&format!("pg.{ZONE}"), 5432).is_some(), is_dialled);
        assert_eq!(stale.status.problems.iter().any(|it| it.contains("has not seen its pods")), !is_dialled);
        assert_eq!(stale.status.names, snapshot.status.names);
    }
    *cluster.collection(Kind::EndpointSlice, "db") = Collection::default();
    assert_eq!(Snapshot::of(&cluster.view, &export, "cluster.local", now).status.unready, [""; 0]);
}

#[tokio::test]
async fn an_endless_line_or_an_older_exporters_answer_is_no_listing() {
    let old = crate::tunnel::probe::Reply::new(crate::tunnel::probe::Outcome::NotExported, "").render();
    assert!(Listing::read_all(&old[..], |_| panic!()).await);
    assert!(Listing::read_all(tokio::io::repeat(b'['), |_| panic!()).await);
}

#[test]
fn the_roles_are_for_the_namespaces_in_use() {
    let mut config = try_config("", "short_names_in = ['app']").unwrap();
    let text = manifests(&config, "gw", "account");
    let documents = text.split("---\n").skip(1).map(|it| yaml_serde::from_str::<Value>(it).unwrap());
    let documents = Vec::from_iter(documents);
    let places = |kind: &str, field: &str| {
        Value::from_iter(
            documents.iter().filter(|it| it["kind"] == kind).map(|it| it["metadata"][field].clone()),
        )
    };
    assert_eq!(places("Namespace", "name"), json!([]));
    assert_eq!(places("Role", "namespace"), json!(["app", "db", "gw"]));
    assert_eq!(places("RoleBinding", "namespace"), json!(["app", "db", "gw"]));
    (config.service_importer, config.kubernetes) = (None, None);
    assert_eq!(manifests(&config, "gw", "account"), "");
}

#[test]
fn mistakes_in_the_configuration_are_named() {
    for (importer, import, part) in [
        ("listen = '0.0.0.0:1'", "", "listen"),
        ("name = 'Not_a_name'", "", "importer.name"),
        ("pod_ports = '17000-18000'", "", "admin.listen"),
        ("", "short_names_in = ['a.b']", "short_names_in"),
    ] {
        let error = try_config(importer, import).unwrap_err().to_string();
        assert!(error.contains(part), "{error}");
    }
}
