//! The reconciler against a cluster in memory, which keeps versions and gives out ClusterIPs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::catalog::{MAX_STALENESS, Snapshot};
use super::ledger::{CLOCK_MARGIN, GRACE, Ledger, sha256};
use super::objects::*;
use super::reconciler::{Change, Inputs, Plan};
use super::writer::{MAX_CHANGES, Writer};
use super::{Listing, manifests};
use crate::config::{self, Config, ExportInvitation, Invitation, Name};
use crate::keys::Keys;
use crate::net::Destinations;
use crate::secret::Secret;

const ZONE: &str = "db.svc.cluster.local";
const LEDGER: &str = "cmr-gateway-imports";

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

#[track_caller]
fn assert_problem(plan: &Plan, part: &str) {
    let problems = &plan.status.problems;
    assert!(problems.len() == 1 && problems[0].contains(part), "{problems:?}");
}

#[test]
fn services_and_pods_get_their_names_and_pods_their_short_names() {
    let mut cluster = Cluster::new("short_names_in = ['app']");
    cluster.announce(&["pg", "mongo-0.mongo"]);
    assert_eq!(cluster.settle().status.problems, [""; 0]);
    assert_eq!(cluster.records("db", "pg"), [(cluster.way_to("pg").0, None)]);
    let member = [(cluster.way_to("mongo-0.mongo").0, Some("mongo-0".to_owned()))];
    assert_eq!(cluster.records("db", "mongo"), member);
    assert_eq!(cluster.records("app", "mongo"), member);
    assert_eq!(cluster.records("app", "pg"), []);
}

#[test]
fn a_name_leaves_dns_at_once_and_has_its_address_again_if_it_returns_soon() {
    let mut cluster = Cluster::with(&["pg-0.pg"]);
    let before = cluster.bodies();
    cluster.announce(&[""; 0]);
    cluster.settle();
    assert_eq!(cluster.records("db", "pg"), []);
    cluster.now += GRACE - 1;
    cluster.announce(&["pg-0.pg"]);
    cluster.settle();
    assert_eq!(cluster.bodies(), before);
}

#[test]
fn a_port_goes_to_another_name_only_when_no_pod_has_known_the_old() {
    let mut cluster = Cluster::with(&["old"]);
    let port = cluster.way_to("old").1;
    cluster.announce(&[""; 0]);
    for _ in 0..2 {
        cluster.settle();
        cluster.now += GRACE + CLOCK_MARGIN + 1;
    }
    assert_eq!(cluster.bodies(), []);
    cluster.set_pod("gw-b", false);
    cluster.announce(&["second"]);
    cluster.settle();
    assert_ne!(cluster.way_to("second").1, port);
    cluster.set_pod("gw-a", true);
    cluster.announce(&["second", "third"]);
    cluster.settle();
    assert_eq!(cluster.way_to("third").1, port);
}

#[test]
fn the_newest_ready_pod_writes_and_two_writers_lose_nothing() {
    let mut cluster = Cluster::with(&[]);
    cluster.now += 1;
    for is_ready in [false, true] {
        cluster.set_pod("gw-b", is_ready);
        assert_eq!(["gw-a", "gw-b"].map(|pod| cluster.plan_as(pod).status.is_writer), [!is_ready, is_ready]);
    }
    let [first, second] = ["one", "two"].map(|name| {
        cluster.announce(&[name]);
        assert_eq!(cluster.plan_as("gw-a").changes, []);
        cluster.plan_as("gw-b").changes
    });
    assert!(first.iter().all(|change| change.key.kind == Kind::ConfigMap && cluster.apply(change)));
    assert!(!cluster.apply(&second[0]));
    cluster.announce(&["one", "two"]);
    cluster.settle_as("gw-b");
    assert_eq!([cluster.way_to("one").1, cluster.way_to("two").1], [20000, 20001]);
    assert_problem(&cluster.plan_as("unlabelled"), "no imported Service leads to pod unlabelled");
}

#[test]
fn a_replica_that_hears_the_exporter_stands_in_for_a_writer_that_does_not() {
    let mut cluster = Cluster::with(&["old"]);
    cluster.set_pod("gw-b", false);
    cluster.listings.clear();
    cluster.settle();
    cluster.announce(&["new"]);
    assert_eq!(cluster.plan_as("unlabelled").changes, []);
    assert!(!cluster.settle_as("gw-b").status.is_writer);
    cluster.listings.clear();
    assert_eq!(cluster.plan_as("gw-b").changes, []);
    cluster.settle();
    assert_eq!(cluster.records("db", "new"), [(cluster.way_to("new").0, None)]);
    assert_eq!(cluster.records("db", "old"), []);

    cluster.announce(&["new"]);
    assert_eq!(cluster.plan_as("gw-b").changes, []);
    cluster.settle();
    cluster.announce(&["heard-only-by-b"]);
    assert_eq!(cluster.plan_as("gw-b").changes, []);
}

#[test]
fn addresses_that_inherit_the_importers_label_are_left_to_kubernetes() {
    let mut cluster = Cluster::new("short_names_in = ['gw']");
    cluster.announce(&["pg-0.pg"]);
    let name = cluster.settle().status.names[0].service.split('.').next().unwrap().to_owned();
    let labels = json!({OWNER_LABEL: "gw.cmr-gateway", "kubernetes.io/service-name": name});
    for (kind, name) in [(Kind::Endpoints, name.clone()), (Kind::EndpointSlice, format!("{name}-x7k2p"))] {
        cluster.put(kind, json!({"metadata": {"namespace": "gw", "name": name, "labels": labels}}));
    }
    assert_eq!(cluster.plan_as("gw-a").changes, []);
    // The watch of Services may be behind those of addresses.
    cluster.objects(Kind::Service, "gw").remove(&Key::new(Kind::Service, "gw", &name));
    assert_eq!(Vec::from_iter(cluster.plan_as("gw-a").changes.iter().map(Change::verb)), ["create"]);
    cluster.announce(&[""; 0]);
    cluster.settle();
    assert_eq!(cluster.records("gw", "pg"), []);
}

#[test]
fn a_ledger_of_version_1_is_read_and_a_newer_one_is_never_overwritten() {
    let text = r#"{"revision":5,"entries":{"pg.db.svc.cluster.local":{"ports":{"5432":20007},"cluster_ip":null,
        "gone":null}},"retired":{"20000":900},"namespaces":["db"],"unheard":[]}"#;
    let stored = |version: &str| {
        let metadata = json!({"namespace": "gw", "name": LEDGER, "labels": {OWNER_LABEL: "gw.cmr-gateway"}});
        json!({"metadata": metadata, "data": {"version": version, "ledger": text, "sha256": sha256(text)}})
    };
    let mut cluster = Cluster::new("");
    cluster.put(Kind::ConfigMap, stored("1"));
    cluster.settle();
    assert_eq!(cluster.way_to("pg").1, 20007);

    cluster.put(Kind::ConfigMap, stored("2"));
    cluster.announce(&["other"]);
    for remembered in [cluster.remembered.clone(), None] {
        cluster.remembered.clone_from(&remembered);
        let plan = cluster.plan_as("gw-a");
        assert_problem(&plan, "is in a newer format");
        assert_eq!((plan.changes, plan.ledger), (vec![], remembered));
    }
}

#[test]
fn what_an_importer_left_under_its_old_name_is_a_problem_with_the_guides_command() {
    let guide = include_str!("../../../docs/guide/kubernetes.md");
    let command = guide.lines().find(|line| line.starts_with("kubectl delete")).unwrap();
    let command = command.replace("cmr-importer.cmr-gateway", "gw.cmr-gateway");
    for import in ["", "hosts = ['10.64.140.10']\nexternal_ips = true"] {
        let mut cluster = Cluster::new(import);
        cluster.announce(&["pg"]);
        cluster.settle();
        let left = cluster.bodies();
        (cluster.config, cluster.remembered) = (try_config("name = 'renamed'", import).unwrap(), None);
        assert_problem(&cluster.settle(), &format!("`{command}`"));
        assert!(left.iter().all(|it| cluster.bodies().contains(it)));
        for objects in cluster.view.0.values_mut().flat_map(|it| &mut it.objects) {
            objects.retain(|_, it| it.owner.as_deref() != Some("gw.cmr-gateway"));
        }
        assert_eq!(cluster.settle().status.problems, [""; 0]);
        assert_eq!(cluster.bodies().len(), left.len());
    }
}

#[test]
fn whatever_is_deleted_or_edited_by_hand_is_put_back() {
    let mut cluster = Cluster::with(&["pg", "pg-0.pods"]);
    let (before, ledger) = (cluster.bodies(), Key::new(Kind::ConfigMap, "gw", LEDGER));
    for key in before.iter().map(|(key, _)| key).chain([&ledger]) {
        for (is_deleted, has_restarted) in [(true, false), (false, false), (true, true), (false, true)] {
            let objects = cluster.objects(key.kind, &key.namespace);
            match &mut objects.get_mut(key).unwrap().body {
                _ if is_deleted => _ = objects.remove(key),
                Body::Service(service) => {
                    (service.selector, service.ports) = ([("a".into(), "b".into())].into(), [(1, 2)].into())
                }
                Body::Addresses(addresses) => addresses.ready.clear(),
                Body::Data(data) => data.values_mut().for_each(|text| *text = text.replace("20000", "20009")),
                Body::Pod(_) => unreachable!(),
            }
            cluster.remembered.take_if(|_| has_restarted);
            cluster.settle();
            assert_eq!(cluster.bodies(), before, "{key}");
        }
    }
}

#[test]
fn an_old_copy_of_the_ledger_is_overwritten() {
    let mut cluster = Cluster::with(&["b"]);
    let copy = cluster.objects(Kind::ConfigMap, "gw").clone();
    cluster.announce(&["b", "c"]);
    cluster.settle();
    let way = cluster.way_to("c");
    *cluster.objects(Kind::ConfigMap, "gw") = copy;
    cluster.announce(&["a", "b", "c"]);
    cluster.settle();
    assert_eq!(cluster.way_to("c"), way);
}

#[test]
fn a_name_that_the_cluster_has_is_a_problem_and_is_left_alone() {
    for (kind, labels) in
        Kind::OF_A_NAME.into_iter().zip([json!({}), json!({OWNER_LABEL: "other"}), json!({})])
    {
        let mut cluster = Cluster::new("");
        cluster.put(kind, json!({"metadata": {"namespace": "db", "name": "pg", "labels": labels}}));
        let theirs = cluster.bodies();
        cluster.announce(&["pg", "free"]);
        assert_problem(&cluster.settle(), "db/pg is taken");
        assert_eq!(Vec::from_iter(cluster.bodies().into_iter().filter(|(key, _)| key.name == "pg")), theirs);
        assert_eq!(cluster.records("db", "free").len(), 1);
    }
}

#[test]
fn an_exporter_or_api_server_that_is_away_removes_nothing() {
    let mut cluster = Cluster::with(&["pg"]);
    cluster.now += 10 * GRACE;
    cluster.listings.clear();
    assert_eq!(cluster.plan_as("gw-a").changes, []);
    let unlisted = Listing::exact(&destinations(&["*.db.svc.cluster.local"], "5432"), "no API");
    cluster.listings.insert("db".into(), unlisted);
    assert_eq!(cluster.plan_as("gw-a").changes, []);
    assert_problem(&cluster.plan_as("gw-a"), "the exporter does not list them: no API");

    cluster.announce(&[""; 0]);
    cluster.view.0.values_mut().for_each(|it| it.error = Some(ApiError { code: None, text: "away".into() }));
    let plan = cluster.plan_as("gw-a");
    assert_problem(&plan, "away");
    assert_eq!((plan.changes, plan.ledger.unwrap().targets().len()), (vec![], 1));
}

#[test]
fn the_objects_of_an_import_go_with_it() {
    let mut cluster = Cluster::with(&["pg", "pg-0.pods"]);
    cluster.config.imports.clear();
    assert_eq!(cluster.settle().ledger.unwrap().namespaces, BTreeSet::new());
    assert_eq!(cluster.bodies(), []);
}

#[test]
fn too_many_names_or_ports_and_unfit_names_are_problems_that_change_nothing() {
    let mut cluster = Cluster::with(&["pg"]);
    let writes = cluster.writes;
    cluster.announce(&Vec::from_iter((0..10_000).map(|n| format!("n{n}"))));
    assert_problem(&cluster.settle(), "10000 names are over 1000");
    cluster.announce(&["pg", "a_b", "0day", "a.b.c", "UPPER", "new\nline", &"x".repeat(64)]);
    assert_problem(&cluster.settle(), "cannot hold 6 names");
    cluster.announce(&["pg"]);
    cluster.listings.get_mut("db").unwrap().ports = vec!["9000-9400".parse().unwrap()];
    assert_problem(&cluster.settle(), "over 32 ports");
    cluster.config = try_config("", "ports = [5432]").unwrap();
    assert_eq!(cluster.settle().status.problems, [""; 0]);
    cluster.config = try_config("pod_ports = 20000", "").unwrap();
    cluster.announce(&["pg", "more"]);
    assert_problem(&cluster.settle(), "no room for 1 name");
    assert_eq!(cluster.writes, writes);
}

#[test]
fn a_literal_ip_gets_a_service_and_on_request_an_external_ip() {
    for is_external in [false, true] {
        let mut cluster =
            Cluster::new(&format!("hosts = ['10.64.140.10', '10.9.0.0/24']\nexternal_ips = {is_external}"));
        let plan = cluster.settle();
        assert_problem(&plan, "10.9.0.0/24 are not known, because it is a network");
        let is_named = |it: &String| it.contains("as cmr-gateway-10-64-140-10.gw.svc.cluster.local");
        assert_eq!(plan.status.warnings.iter().any(is_named), !is_external);
        let [(_, Body::Service(service))] = &cluster.bodies()[..] else { panic!() };
        assert_eq!(service.external_ips.len(), usize::from(is_external));
    }
}

#[test]
fn writes_are_paced_and_a_refusal_holds_up_only_its_namespace() {
    let create = |namespace, n| Change {
        key: Key::new(Kind::Service, namespace, &format!("s{n}")),
        version: None,
        body: Some(Body::Service(Service::default())),
    };
    let mut changes = Vec::from_iter((0..1000).map(|n| create("db", n)));
    let (mut writer, now) = (Writer::default(), Instant::now());
    let first = writer.choose(changes.clone(), now);
    assert_eq!(first.len(), MAX_CHANGES);
    first.iter().for_each(|it| writer.record(it, Err(ApiError { code: Some(403), text: "no".into() }), now));
    changes.push(create("app", 0));
    assert_eq!(writer.choose(changes.clone(), now), [create("app", 0)]);
    changes.pop();
    assert_eq!(writer.choose(changes, now + Duration::from_secs(60)).len(), 1);
    assert_eq!(Vec::from_iter(writer.problems()), ["no"]);
    writer.choose(Vec::new(), now);
    assert_eq!(writer.problems().count(), 0);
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
