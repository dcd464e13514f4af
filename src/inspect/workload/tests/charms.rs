//! Data in the shapes that real charms give it.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::FindingKind::*;
use super::*;

const PRIMARY: &str = "pg-primary.db.svc.cluster.local";
const REPLICAS: &str = "pg-replicas.db.svc.cluster.local";
const TEMPO: &str = "tempo.cos.svc.cluster.local";

/// A service on a port of the gateway, and a rule that leads to it.
fn rule(port: u16, target: &str, from: &str, keys: &[&str]) -> String {
    format!(
        "[services.s{port}]\ntargets = ['{target}']\nlisten = '0.0.0.0:{port}'\nadvertise = 'gw.test:{port}'\n\
         allow_from = ['192.0.2.0/24']\n[[rewrites]]\noffer = '{OFFER}'\nservice = 's{port}'\nfrom = ['{from}']\n\
         keys = {keys:?}\n"
    )
}

fn export(hosts: &str, port: u16) -> String {
    format!(
        "[exports.e]\nhosts = ['{hosts}']\nports = [{port}]\nlisten = '0.0.0.0:17071'\nadvertise = ['gw.test:17071']\n"
    )
}

impl Fixture {
    fn on(interface: &str, tables: &str) -> Self {
        let mut fixture = Self::new([]);
        fixture.configure(tables);
        let item =
            json!({"relation-token": "r1", "remote-endpoint": {"interface": interface, "role": "requirer"}});
        let mut connection = fixture.findings.writer("prod".into());
        registration(&mut Json::parse(&item.to_string()).unwrap(), fixture.offer, &mut connection);
        fixture
    }

    fn configure(&mut self, tables: &str) {
        self.config = configuration(tables);
        self.rules = self.config.rewrites.clone();
    }

    fn offers(&self, settings: Value) -> Value {
        self.send(towards_consumer, application(settings))["application-settings"].take()
    }

    fn snippets(&self) -> String {
        self.status().into_iter().filter_map(|finding| finding.snippet).collect()
    }
}

fn secret_of(values: &[(&str, &str)]) -> Value {
    let data = values.iter().map(|(key, value)| (key.to_string(), json!(BASE64_STANDARD.encode(value))));
    json!({"content": {"data": Value::Object(data.collect())}, "latest-revision": 1})
}

#[test]
fn the_port_chooses_among_rules_for_one_host() {
    let receivers = |http: &str, grpc: &str| json!({"receivers": json!([{"url": format!("http://{http}")}, {"url": grpc}]).to_string()});
    let (http, grpc) = (&format!("{TEMPO}:4318"), &format!("{TEMPO}:4317"));
    let to = |port, target, from| rule(port, target, from, &["receivers"]);
    for (rules, new_grpc, found) in [
        (to(14318, http, TEMPO) + &to(14317, grpc, TEMPO), "gw.test:14317", vec![]),
        (to(14318, http, TEMPO) + &to(14317, "other:1", grpc), "gw.test:14317", vec![]),
        (to(14318, http, http), grpc.as_str(), vec![ClusterInternalAddress]),
        (to(14318, http, TEMPO), "gw.test:14318", vec![MergedAddresses]),
    ] {
        let fixture = Fixture::on("tracing", &rules);
        assert_eq!(fixture.offers(receivers(http, grpc)), receivers("gw.test:14318", new_grpc));
        assert_eq!(fixture.kinds(), found, "{rules}");
    }
}

#[test]
fn standbys_keep_their_own_service_or_are_a_finding() {
    let pgsql = |master: (&str, u16), standby: (&str, u16)| {
        let [master, standby] = [master, standby]
            .map(|(host, port)| format!("dbname=wiki host={host} password=x port={port} user=u"));
        json!({"master": master, "standbys": format!("{standby}\n{standby}")})
    };
    let (old, keys) = (pgsql((PRIMARY, 5432), (REPLICAS, 5432)), &["master", "standbys"]);
    let primary = rule(5432, "primary:5432", PRIMARY, keys);
    let apart = Fixture::on("pgsql", &(primary.clone() + &rule(5433, "replicas:5432", REPLICAS, keys)));
    assert_eq!(apart.offers(old.clone()), pgsql(("gw.test", 5432), ("gw.test", 5433)));
    assert_eq!(apart.status(), []);

    let merged = Fixture::on("pgsql", &primary.replace("\nfrom = [", &format!("\nfrom = ['{REPLICAS}', ")));
    merged.offers(old);
    assert_eq!(
        merged.status()[0].summary,
        format!(
            "a rewrite (master, standbys) turns {PRIMARY}:5432, {REPLICAS}:5432 into gw.test:5432, so different \
             ports or units lead to one place"
        )
    );
}

#[test]
fn units_merge_across_events_until_one_leaves() {
    let fixture =
        Fixture::on("prometheus_remote_write", &rule(9090, "p:9090", "10.1.7.0/24", &["remote_write"]));
    for (id, found) in [(0, vec![]), (1, vec![MergedAddresses])] {
        let url = json!({"url": format!("http://10.1.7.1{id}:9090/api/v1/write")}).to_string();
        fixture.send(towards_consumer, unit(id, json!({"remote_write": url})));
        assert_eq!(fixture.kinds(), found);
    }
    fixture.send(towards_consumer, json!({"relation-token": "r1", "departed-units": [0]}));
    assert_eq!(fixture.status(), []);
}

#[test]
fn what_a_rewrite_breaks_is_a_finding() {
    for (interface, port, settings, found) in [
        ("temporal", 7233, json!({"host": "10.1.9.5", "port": "7233"}), vec![]),
        ("temporal", 7234, json!({"host": "10.1.9.5", "port": "7233"}), vec![PortMismatch]),
        (
            "keystone-like",
            7233,
            json!({"auth_host": "10.1.9.5", "auth_port": "35357", "port": "7233"}),
            vec![PortMismatch],
        ),
        ("rabbitmq", 7234, json!({"private-address": "10.1.9.5"}), vec![PortMismatch]),
        ("pgsql", 7234, json!({"private-address": "10.1.9.5"}), vec![]),
        ("pgsql", 7234, json!({"url": "host=10.1.9.5,b port=7233"}), vec![PortMismatch]),
        ("ingress", 7233, json!({"ip": "\"10.1.9.5\""}), vec![NameInIpField]),
        ("ingress", 7233, json!({"url": r#"{"ip": "10.1.9.5"}"#}), vec![NameInIpField]),
        ("vault-kv", 7233, json!({"url": "https://10.1.9.5:7233"}), vec![RewrittenHttps]),
        ("kafka_client", 7233, json!({"url": "10.1.9.5:7233"}), vec![InBandAddresses]),
        ("postgresql_client", 7234, json!({"url": "10.1.9.5:7233"}), vec![]),
    ] {
        let keys = ["host", "auth_host", "private-address", "ip", "url"];
        let fixture = Fixture::on(interface, &rule(port, "10.1.9.5:7233", "10.1.9.5", &keys));
        assert!(fixture.offers(settings.clone()).to_string().contains("gw.test"));
        assert_eq!(fixture.kinds(), found, "{settings}");
    }
}

#[test]
fn names_that_resolve_only_at_home_are_found() {
    for (value, found) in [
        ("kafka-0.kafka-endpoints:9092", vec![ClusterInternalAddress]),
        ("pg-0.pg-endpoints", vec![ClusterInternalAddress]),
        ("pg.db.svc.k8s.example.com", vec![ClusterInternalAddress]),
        ("juju-3f9a1c-0", vec![MachineName]),
        ("juju-3f9a1c-0-lxd-2:5672", vec![MachineName]),
        ("node7.maas", vec![MachineName]),
        ("ip-172-31-5-6", vec![MachineName]),
        ("ip-10-0-0-1.ec2.internal", vec![MachineName]),
        ("host-10-0-0-1", vec![MachineName]),
        ("10-1-2-3.db.pod", vec![ClusterInternalAddress]),
        ("fd00-10--3.db.pod.k8s.example.com", vec![ClusterInternalAddress]),
        ("https://10.0.0.1.nip.io/shop", vec![PrivateAddress]),
        ("web-0.192.168.0.1.SSLIP.io:443", vec![PrivateAddress]),
        ("app-0a000001.nip.io", vec![PrivateAddress]),
        ("fd00--1.sslip.io", vec![PrivateAddress]),
        ("ip-172-16-0-1.corp.example.com", vec![PrivateAddress]),
        ("100-64-0-1-db.example.com", vec![PrivateAddress]),
        ("203.0.113.10.nip.io ec2-203-0-113-10.example.com 127.0.0.1.nip.io 10.203.0.113.5.nip.io", vec![]),
        ("pg-10.2.0.1.tar.gz v10.2.0.1 pg-10.2.0.1 dump-2024-10-12-10-30.sql 10.1.0.1-10.1.0.9", vec![]),
        ("juju-info read-only-endpoints api.my-endpoints.com svc.example.com internal ip-1", vec![]),
    ] {
        let fixture = Fixture::on("any", "");
        fixture.offers(json!({"hostname": value}));
        assert_eq!(fixture.kinds(), found, "{value}");
    }
}

#[test]
fn a_name_that_resolves_to_its_ip_is_carried_by_an_export_of_that_ip() {
    for (name, found) in [("10.0.0.1.nip.io", vec![]), ("10-0-0-1.example.com", vec![PrivateAddress])] {
        let fixture = Fixture::on("any", &export("10.0.0.0/24", 80));
        fixture.offers(json!({"url": format!("http://{name}")}));
        assert_eq!(fixture.kinds(), found, "{name}");
    }
}

fn consumers_unit(key: &str, value: Value) -> Value {
    unit(0, json!({"egress-subnets": "10.200.0.8/32", key: value.to_string()}))
}

#[test]
fn a_consumers_copy_of_the_offerers_address_is_no_finding() {
    let brokers: Vec<_> = (1..=12).map(|n| format!("10.8.1.{n}:9092")).collect();
    let offered = json!({"endpoints": brokers.join(","), "version": "10.2.0.1"});
    for (key, is_copy_first) in [("data", false), ("data", true), ("last-seen", false), ("last-seen", true)] {
        let fixture = Fixture::on("kafka_client", &export("10.8.1.0/24", 9092));
        let mut events = [
            (towards_consumer as Direction, application(offered.clone())),
            (towards_offerer, consumers_unit(key, offered.clone())),
        ];
        events.rotate_left(usize::from(is_copy_first));
        events.into_iter().for_each(|(direction, event)| _ = fixture.send(direction, event));
        assert_eq!(fixture.status(), [], "{key}");

        fixture.send(towards_offerer, consumers_unit(key, json!([offered, "10.200.0.8:80"])));
        assert_eq!(fixture.status()[0].addresses, ["10.200.0.8:80"]);
    }
}

#[test]
fn a_consumers_copy_of_a_private_service_is_no_finding() {
    let rules = rule(6432, "pg:5432", PRIMARY, &["endpoints"]).replace("gw.test", "192.168.0.1");
    let fixture = Fixture::on("postgresql_client", &rules);
    let seen = fixture.offers(json!({"endpoints": format!("{PRIMARY}:5432")}));
    assert_eq!(seen["endpoints"], "192.168.0.1:6432");
    fixture.send(towards_offerer, consumers_unit("data", seen));
    assert_eq!(fixture.status(), []);
}

#[test]
fn an_address_that_the_offerer_copies_stays_the_consumers() {
    let fixture = Fixture::on("any", "");
    fixture.offers(json!({"data": r#"{"url": "http://10.200.0.8"}"#}));
    fixture.send(towards_offerer, consumers_unit("url", json!("http://10.200.0.8")));
    assert_eq!(fixture.kinds(), [ConsumerAddress]);
}

#[test]
fn an_interface_on_which_nobody_dials_has_no_findings() {
    for interface in ["certificate_transfer", "tls-certificates", "grafana_dashboard"] {
        let (fixture, settings) =
            (Fixture::on(interface, ""), json!({"ingress-address": "10.8.3.11", "sans": TEMPO}));
        fixture.send(towards_consumer, unit(0, settings.clone()));
        fixture.send(towards_offerer, unit(0, settings));
        assert_eq!(fixture.status(), [], "{interface}");
    }
}

#[test]
fn egress_is_added_only_to_a_list_of_networks() {
    for (key, old, new) in [
        ("unit-address", json!("10.200.0.8"), None),
        ("unit-address", json!(null), None),
        ("peer", json!("10.200.0.8"), None),
        ("peers", json!("pg-0.pg-endpoints,10.200.0.0/24"), None),
        ("subnets", json!(r#"["10.200.0.0/24"]"#), None),
        ("allowed", json!("10.200.0.0/24"), Some("10.200.0.0/24,10.64.140.2/32")),
        ("allowed", json!(null), Some("10.64.140.2/32")),
        ("egress_subnet", json!("10.200.0.8"), Some("10.200.0.8,10.64.140.2/32")),
    ] {
        let rule =
            format!("[[rewrites]]\noffer = '{OFFER}'\negress = ['10.64.140.2']\negress_keys = ['{key}']");
        let fixture = Fixture::on("postgresql_async", &rule);
        let passed = fixture.send(towards_offerer, unit(0, json!({key: old})));
        assert_eq!(passed, unit(0, json!({key: new.map_or(old, Value::from)})));
        assert_eq!(fixture.kinds().contains(&EgressNotAdded), new.is_none(), "{passed}");
    }
}

#[test]
fn jujus_own_keys_count_only_where_they_may_be_dialled() {
    let own = json!({"ingress-address": "10.8.3.11", "private-address": "10.8.3.11", "egress-subnets": "10.8.3.11/32"});
    for (interface, found) in [
        ("postgresql_client", vec![]),
        ("rabbitmq", vec![PrivateAddress]),
        ("unknown", vec![PrivateAddress, ConsumerAddress]),
    ] {
        let fixture = Fixture::on(interface, "");
        fixture.send(towards_consumer, unit(0, own.clone()));
        fixture.send(towards_offerer, unit(0, own.clone()));
        assert_eq!(fixture.kinds(), found, "{interface}");
    }
    let text = json!({"read-only-endpoints": "db.example.com:5432", "units": own}).to_string();
    assert!(!reachability::may_hold_internal_address(&text, true));
}

#[test]
fn a_secret_is_rewritten_and_shows_only_its_addresses() {
    let of = |address: &str| {
        let uri = format!("postgresql://app:hunter2@{address}/shop");
        secret_of(&[("password", "10.0.0.1"), ("nonce", "10.0.0.2"), ("uris", &uri)])
    };
    let (old, mut fixture) = (of(&format!("{PRIMARY}:5432")), Fixture::on("postgresql_client", ""));
    assert_eq!(fixture.send(secret, old.clone()), old);
    let status = fixture.status();
    assert_eq!((status.len(), &status[0].addresses), (1, &vec![format!("{PRIMARY}:5432")]));
    assert!(status[0].summary.contains("uris in a secret") && !json!(status).to_string().contains("hunter2"));

    fixture.configure(&rule(6432, "pg:5432", PRIMARY, &["uris"]));
    assert_eq!(fixture.send(secret, old), of("gw.test:6432"));
    assert_eq!(fixture.status(), []);
    let undecodable = json!({"content": {"data": {"uris": PRIMARY, "other": "/w=="}}});
    assert_eq!(fixture.send(secret, undecodable.clone()), undecodable);
}

#[test]
fn egress_goes_to_each_rules_own_keys() {
    let rules = format!(
        "[[rewrites]]\noffer = '{OFFER}'\negress = ['10.1.0.7']\negress_keys = ['egress-subnets', 'egress_subnet']\n\
         [[rewrites]]\noffer = '{OFFER}'\negress = ['10.1.0.8']\negress_keys = ['egress_subnet']"
    );
    let with = |juju: &str, vault: &str| {
        unit(0, json!({"egress-subnets": juju, "egress_subnet": vault, "other": "10.2.0.8/32"}))
    };
    assert_eq!(
        Fixture::on("vault-kv", &rules).send(towards_offerer, with("10.2.0.8/32", "10.2.0.8/32")),
        with("10.2.0.8/32,10.1.0.7/32", "10.2.0.8/32,10.1.0.7/32,10.1.0.8/32")
    );
}

#[test]
fn an_export_clears_a_finding_while_it_covers_host_and_port() {
    let covering = export("*.db.svc.cluster.local", 5432);
    let mut fixture = Fixture::on("postgresql_client", &covering);
    fixture.offers(json!({"endpoints": format!("{PRIMARY}:5432")}));
    for (tables, count) in [(covering, 0), (export(PRIMARY, 5433), 1), (export(REPLICAS, 5432), 1)] {
        fixture.configure(&tables);
        assert_eq!(fixture.status().len(), count, "{tables}");
    }
}

#[test]
fn only_an_import_clears_a_consumers_address() {
    let mut fixture = Fixture::on("prometheus_scrape", &export("10.200.1.0/24", 9187));
    let settings = json!({"egress-subnets": "10.200.1.5/32", "prometheus_scrape_unit_address": "10.200.1.5"});
    fixture.send(towards_offerer, unit(0, settings));
    assert_eq!(fixture.kinds(), [ConsumerAddress]);

    let invitation =
        Invitation { name: "e".into(), addresses: vec![], ca_pem: String::new(), token: Secret::new("") };
    let link = Link { name: "e".into(), invitation, proxy: None }.into();
    let import = Import {
        link,
        destinations: fixture.config.exports["e"].destinations.clone(),
        has_own_ports: false,
        short_names_in: Vec::new(),
        external_ips: false,
    };
    fixture.config.imports.insert("e".into(), import.into());
    assert_eq!(fixture.status(), []);
}

#[test]
fn pasting_all_the_snippets_mends_the_findings() {
    for (interface, settings) in [
        (
            "postgresql_client",
            json!({"a": format!("{PRIMARY}:5432"), "b": format!("{REPLICAS}:5432"), "c": "10.8.0.12:5432"}),
        ),
        ("loki_push_api", json!({"endpoint": r#"{"url": "http://10.64.140.43/push"}"#})),
        ("any", json!({"a": "10.8.0.1:17070", "b": "juju-3f9a1c-0:17070"})),
        ("any", json!({"host": "10.8.0.1", "port": "17070"})),
        ("kafka_client", json!({"endpoints": "kafka-0.kafka-endpoints:9092", "other": "10.8.0.1:9092"})),
        ("opensearch_client", json!({"endpoints": "10.8.1.11:9200,10.8.1.12:9200,10.8.1.13:9200"})),
        ("vault-kv", json!({"vault_url": "https://10.152.183.90:8200"})),
    ] {
        let mut fixture = Fixture::on(interface, "");
        fixture.offers(settings.clone());
        let snippets = fixture.snippets();
        assert!(snippets.starts_with("[exports.") && !snippets.contains("198.51.100.7"), "{snippets}");
        assert!(snippets.lines().all(|line| !line.starts_with("advertise") || line.contains("\"gw.test:")));
        fixture.configure(&snippets);
        fixture.offers(settings);
        assert_eq!(fixture.status(), [], "{snippets}");
    }
}

#[test]
fn the_service_in_a_snippets_comments_mends_the_finding_too() {
    for address in [&format!("{PRIMARY}:5432"), "http://10.64.140.43/push", "juju-3f9a1c-0:17070"] {
        let (mut fixture, settings) = (Fixture::on("any", ""), json!({"a": address, "b": address}));
        fixture.offers(settings.clone());
        let snippets = fixture.snippets();
        fixture.configure(&snippets.split_once("for each address:").unwrap().1.replace("\n#", "\n"));
        assert!(fixture.offers(settings)["b"].as_str().unwrap().contains("gw.test:"));
        assert_eq!(fixture.status(), [], "{snippets}");
    }
}
