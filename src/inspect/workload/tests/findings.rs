use std::time::Duration;

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

fn backend(endpoint: &str) -> Value {
    let params = json!({"endpoint": endpoint, "token": "hunter2"});
    json!({"backend-config": {"config": {"type": "vault", "params": params}}})
}

fn with_every_fault() -> Fixture {
    let fixture = Fixture::new([]);
    let settings = json!({
        "endpoints": "pg://u:hunter2@pg-0.pg-endpoints.db.svc.cluster.local:5432/db",
        "odd \"key\"\u{1b}": "[fd00::5]:1",
        "url": "http://pg.db.svc:65535",
        "db_port": "65535",
    });
    fixture.send(towards_consumer, application(settings));
    fixture.send(towards_consumer, unit(0, json!({"ingress-address": "10.152.183.12"})));
    fixture.send(towards_offerer, unit(4, json!({"egress-subnets": ""})));
    fixture.send(secret, backend("https://10.0.0.9:8200"));
    fixture
}

#[test]
fn each_fault_is_named_with_its_keys_and_addresses() {
    let status = with_every_fault().status();
    assert_eq!(
        status.iter().map(|finding| &finding.summary).collect::<Vec<_>>(),
        [
            "relation data (endpoints) names pg-0.pg-endpoints.db.svc.cluster.local:5432, known only inside \
             the offering cluster",
            "relation data (ingress-address, odd \"key\"\\u{1b}) names 10.152.183.12, [fd00::5]:1, private \
             to the offering cloud",
            "relation data (db_port, url) names Juju's placeholder port 65535, in pg.db.svc:65535",
            "a consumer publishes no egress-subnets for unit 4",
            "secrets are kept at 10.0.0.9:8200, which consuming units probably cannot reach",
        ]
    );
    assert!(!serde_json::to_string(&status).unwrap().contains("hunter2"));
    assert!(status.iter().all(|finding| json!(finding.kind) == finding.kind.name()));
}

#[test]
fn snippets_are_valid_configuration() {
    let snippets: Vec<_> =
        with_every_fault().status().into_iter().filter_map(|found| found.snippet).collect();
    assert_eq!(snippets.len(), 4);
    assert!(snippets[2].contains(r#"targets = ["pg-endpoints.db.svc:8080"]"#), "{}", snippets[2]);
    let config = configuration(&snippets.concat());
    assert_eq!((config.services.len(), config.rewrites.len(), config.exports.len()), (1, 2, 2));
}

#[test]
fn credentials_and_harmless_values_are_no_findings() {
    let fixture = Fixture::new([]);
    let settings = json!({
        "password": "10.0.0.1",
        "tls-key": "10.0.0.1",
        "secret-user": "a.svc",
        "version": "10.2.0.1",
        "uri": "pg://10.0.0.1:10.0.0.2@db.example.com/x?password=10.0.0.3",
        "dsn": "u:10.0.0.4@tcp(db.example.com) admin:65535",
        "data": r#"{"api_key": "10.0.0.5", "netmask": "255.255.0.0", "bind": "0.0.0.0", "self": "127.0.0.1"}"#,
        "egress-subnets": "10.1.0.5/32",
        "max-connections": "65535",
        "dashboard": "10.0.0.6 ".repeat(1000),
    });
    fixture.send(towards_consumer, unit(0, settings));
    fixture.send(
        towards_offerer,
        unit(0, json!({"egress-subnets": "10.2.0.1/32", "ingress-address": "203.0.113.1"})),
    );
    fixture.send(secret, backend("https://vault.example.com:8200"));
    assert_eq!(fixture.status(), []);
}

#[test]
fn findings_clear_one_by_one_as_their_causes_go() {
    use FindingKind::*;
    let mut fixture = with_every_fault();
    fixture.send(towards_consumer, application(json!({"endpoints": "db.example.com"})));
    fixture.send(towards_offerer, json!({"relation-token": "another", "departed-units": [4]}));
    assert_eq!(fixture.kinds(), [PrivateAddress, MissingEgressSubnets, UnreachableSecretBackend]);
    fixture.send(towards_offerer, json!({"relation-token": "r1", "departed-units": [4]}));
    fixture.send(secret, backend("https://vault.example.com"));
    assert_eq!(fixture.kinds(), [PrivateAddress]);
    fixture.rules.push(hosts("10.152.183.0/24", "192.168.0.1:5432"));
    fixture.send(towards_consumer, unit(0, json!({"ingress-address": "10.152.183.12"})));
    assert_eq!(fixture.kinds(), []);
}

#[test]
fn listing_a_backend_clears_its_finding() {
    let mut fixture = Fixture::new([]);
    fixture.send(secret, backend("https://10.0.0.9"));
    for (listed, count) in [("10.0.0.9:8200", 1), ("10.0.0.9:443", 0)] {
        fixture.config = configuration(&format!("secret_backends = ['{listed}']"));
        assert_eq!(fixture.status().len(), count);
    }
}

#[test]
fn a_late_egress_address_or_the_relations_end_clears() {
    let fixture = with_every_fault();
    fixture.send(towards_offerer, unit(4, json!({"egress-subnets": "192.0.2.4/32"})));
    assert!(!fixture.kinds().contains(&FindingKind::MissingEgressSubnets));
    fixture.send(towards_offerer, json!({"relation-token": "r1", "life": "dying"}));
    assert_eq!(fixture.kinds(), [FindingKind::UnreachableSecretBackend]);
}

#[test]
fn findings_go_stale_only_after_their_connection_ends() {
    let fixture = Fixture::new([]);
    let (all, connection) = (&fixture.findings, fixture.connection_with_a_finding());
    let much_later = fixture.now + 1000 * HOUR;
    assert_eq!(all.status(&fixture.config, much_later).len(), 1);
    drop(connection);
    assert_eq!(all.status(&fixture.config, much_later + HOUR / 60).len(), 1);
    assert_eq!(all.status(&fixture.config, much_later + HOUR), []);
}

#[test]
fn unchanged_settings_keep_their_findings_on_a_new_connection_and_changed_ones_do_not() {
    let Fixture { offer, source, now, ref findings, ref config, .. } = Fixture::new([]);
    let context = EventContext { offer, source, rules: &[], coverage: &Coverage::of(config), now };
    let publish = |address: &str| {
        let (event, mut connection) =
            (unit(0, json!({"host": address})).to_string(), findings.writer("prod".into()));
        towards_consumer(&mut Json::parse(&event).unwrap(), &context, &mut connection).unwrap();
        connection
    };
    let shows =
        |address, now| findings.status(config, now).iter().any(|found| found.summary.contains(address));
    publish("10.0.0.1");
    let connection = publish("10.0.0.1");
    assert!(shows("10.0.0.1", now + HOUR));
    drop(connection);
    assert!(!shows("10.0.0.1", now + 2 * HOUR));
    for address in ["10.0.0.1", "10.0.0.2", "10.0.0.1", "example.com", "10.0.0.1"] {
        publish(address);
        assert_eq!(shows("10.0.0.1", now), address == "10.0.0.1");
    }
}

#[test]
fn a_flood_stays_bounded_and_displaces_no_connected_relation() {
    let quiet = Fixture::new([]);
    let _connection = quiet.connection_with_a_finding();
    let mut noisy = Fixture { findings: quiet.findings.clone(), ..Fixture::new([]) };
    for n in 0..2000 {
        noisy.offer =
            format!("0ffe0ffe-0000-4000-8000-{:012}", if n < 1000 { 1 } else { n }).parse().unwrap();
        let mut event =
            unit(n, json!({format!("{n}{}", "k".repeat(200)): format!("10.0.{}.{}", n / 256, n % 256)}));
        event["relation-token"] = json!((n / 20).to_string());
        noisy.send(towards_consumer, event);
    }
    let status = quiet.status();
    assert!(status.len() <= 513 && status.iter().all(|finding| finding.summary.len() < 1000));
    assert!(quiet.kinds().contains(&FindingKind::MissingEgressSubnets));
}
