//! What an importer plans and writes, as names, pods and objects change.

use std::collections::BTreeSet;

use super::*;
use crate::tunnel::cluster::ledger::{CLOCK_MARGIN, GRACE, sha256};
use crate::tunnel::cluster::writer::{MAX_CHANGES, Writer};

const LEDGER: &str = "cmr-gateway-imports";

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
    let guide = include_str!("../../../../docs/guide/kubernetes.md");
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
