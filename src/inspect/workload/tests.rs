mod charms;
mod findings;

use std::net::IpAddr;
use std::time::SystemTime;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::config::{Config, Egress, HostRewrite, Import, Invitation, Link, Rewrite, RewriteSource};
use crate::controller::findings::{Store, Writer};
use crate::juju::OfferUuid;
use crate::juju::json::{Json, JsonError};
use crate::net::HostPort;
use crate::secret::Secret;

const OFFER: &str = "0ffe0ffe-0000-4000-8000-000000000001";

type Direction = fn(&mut Json<'_>, &EventContext<'_>, &mut dyn FindingObserver) -> Result<bool, JsonError>;

/// One offer, whose events each arrive on a new connection.
struct Fixture {
    offer: OfferUuid,
    source: IpAddr,
    rules: Vec<Rewrite>,
    config: Config,
    findings: Store,
    now: SystemTime,
}

impl Fixture {
    fn new(rules: impl Into<Vec<Rewrite>>) -> Self {
        Self {
            offer: OFFER.parse().unwrap(),
            source: "::ffff:198.51.100.7".parse().unwrap(),
            rules: rules.into(),
            config: configuration(""),
            findings: Store::default(),
            now: SystemTime::UNIX_EPOCH,
        }
    }

    fn send_text(&self, direction: Direction, text: &str) -> Result<String, JsonError> {
        let Self { offer, source, ref rules, ref findings, ref config, now } = *self;
        let mut json = Json::parse(text).unwrap();
        let context = EventContext { offer, source, rules, coverage: &Coverage::of(config), now };
        let changed = direction(&mut json, &context, &mut findings.writer("prod".into()))?;
        assert_eq!(changed, json.to_string() != text, "{json}");
        Ok(json.to_string())
    }

    fn send(&self, direction: Direction, event: Value) -> Value {
        serde_json::from_str(&self.send_text(direction, &event.to_string()).unwrap()).unwrap()
    }

    /// A connection that stays open, on which a unit has published no `egress-subnets`.
    fn connection_with_a_finding(&self) -> Writer {
        let mut writer = self.findings.writer("prod".into());
        let context = EventContext {
            offer: self.offer,
            source: self.source,
            rules: &[],
            coverage: &Coverage::default(),
            now: self.now,
        };
        let event = unit(0, json!({})).to_string();
        towards_offerer(&mut Json::parse(&event).unwrap(), &context, &mut writer).unwrap();
        writer
    }

    fn status(&self) -> Vec<Finding> {
        self.findings.status(&self.config, self.now)
    }

    fn kinds(&self) -> Vec<FindingKind> {
        self.status().iter().map(|finding| finding.kind).collect()
    }
}

fn configuration(tables: &str) -> Config {
    let text = format!(
        "[controllers.prod]\nuuid = '{OFFER}'\naddresses = ['juju.test']\nca_cert = 'system'\n\
         listen = '0.0.0.0:17070'\nadvertise = ['gw.test:17070']\n{tables}"
    );
    crate::config::parse(&text, "cmr-gateway.toml".as_ref()).unwrap_or_else(|error| panic!("{error}"))
}

fn hosts(from: &str, to: &str) -> Rewrite {
    let hosts = HostRewrite {
        service: "postgres".into(),
        to: HostPort::parse(to, None).unwrap(),
        to_text: to.to_owned(),
        keys: ["endpoints".to_owned(), "ingress-address".to_owned()].into(),
        target_ports: [5432].into(),
        from: vec![RewriteSource::Network(from.parse().unwrap())],
    };
    Rewrite { hosts: Some(hosts), ..egress(&[]) }
}

fn egress(networks: &[&str]) -> Rewrite {
    let egress = networks.iter().map(|text| text.parse().map_or(Egress::Source, Egress::Network)).collect();
    Rewrite {
        offer: OFFER.parse().unwrap(),
        hosts: None,
        egress,
        egress_keys: vec!["egress-subnets".into()],
        dry_run: false,
    }
}

fn dry(rule: Rewrite) -> Rewrite {
    Rewrite { dry_run: true, ..rule }
}

fn unit(id: i64, settings: Value) -> Value {
    json!({"relation-token": "r1", "changed-units": [{"unit-id": id, "settings": settings}]})
}

fn application(settings: Value) -> Value {
    json!({"relation-token": "r1", "application-settings": settings})
}

#[test]
fn only_hosts_in_the_named_keys_change() {
    let event = r#"{"new":1.50,"application-settings":{"endpoints":"\u003cHOST:PORT\u003e\/\ud800","other":"10.1.0.5\u0026"},"changed-units":[{"unit-id":0,"settings":{"ingress-address":"HOST","endpoints":7}},{"unit-id":1}]}"#;
    let with = |host, port| event.replace("HOST", host).replace("PORT", port);
    let fixture = Fixture::new([hosts("10.1.0.0/16", "gw:7")]);
    assert_eq!(fixture.send_text(towards_consumer, &with("10.1.0.5", "5432")).unwrap(), with("gw", "7"));
}

#[test]
fn the_first_rule_wins_and_its_result_is_final() {
    let fixture = Fixture::new([
        dry(hosts("10.1.0.0/16", "unused:1")),
        hosts("10.1.0.1/32", "10.1.0.2:7001"),
        hosts("10.1.0.0/16", "gw:7002"),
    ]);
    assert_eq!(
        fixture.send(towards_consumer, application(json!({"endpoints": "10.1.0.1:1,10.1.0.2:1"}))),
        application(json!({"endpoints": "10.1.0.2:7001,gw:7002"}))
    );
}

#[test]
fn egress_is_added_once_and_fills_in_what_is_missing() {
    let fixture = Fixture::new([egress(&["10.1.0.0/24", "source"]), egress(&["198.51.100.7/32"])]);
    let both = "10.1.0.0/24,198.51.100.7/32";
    for (old, new) in [
        (json!("192.0.2.0/24"), "192.0.2.0/24,10.1.0.0/24,198.51.100.7/32"),
        (json!("10.1.0.9/24, 10.0.0.0/8,"), "10.1.0.9/24, 10.0.0.0/8,198.51.100.7/32"),
        (json!("198.51.100.7, 10.1.0.0/24"), "198.51.100.7, 10.1.0.0/24"),
        (json!(" "), both),
        (json!(null), both),
    ] {
        let passed = fixture.send(towards_offerer, unit(0, json!({"egress-subnets": old})));
        assert_eq!(passed, unit(0, json!({"egress-subnets": new})));
    }
    for old in [
        unit(0, json!({})),
        unit(0, json!(null)),
        json!({"relation-token": "r1", "changed-units": [{"unit-id": 0}]}),
    ] {
        assert_eq!(fixture.send(towards_offerer, old), unit(0, json!({"egress-subnets": both})));
    }
    assert_eq!(fixture.status(), []);
}

#[test]
fn departing_units_and_applications_get_no_egress() {
    let event =
        json!({"application-settings": {}, "changed-units": [{"unit-id": 3}], "departed-units": [4, 3]});
    assert_eq!(Fixture::new([egress(&["source"])]).send(towards_offerer, event.clone()), event);
}

#[test]
fn the_firewall_gets_egress_only_while_ingress_is_required() {
    let fixture = Fixture { source: "2001:db8::7".parse().unwrap(), ..Fixture::new([egress(&["source"])]) };
    let item = |required, networks| json!({"ingress-required": required, "networks": networks});
    for (required, old, new) in [
        (true, json!(["192.0.2.0/24"]), json!(["192.0.2.0/24", "2001:db8::7/128"])),
        (true, json!(null), json!(["2001:db8::7/128"])),
        (true, json!(["2001:DB8:0::7/128"]), json!(["2001:DB8:0::7/128"])),
        (false, json!(null), json!(null)),
    ] {
        assert_eq!(fixture.send(ingress_networks, item(required, old)), item(required, new));
    }
}

#[test]
fn a_dry_run_reports_and_changes_nothing() {
    let fixture = Fixture::new([dry(hosts("203.0.113.0/24", "gw:7")), dry(egress(&["source"]))]);
    for (direction, event) in [
        (towards_consumer as Direction, application(json!({"endpoints": "pg://u:hunter2@203.0.113.5:1/db"}))),
        (towards_offerer, unit(0, json!({"egress-subnets": "192.0.2.0/24"}))),
        (ingress_networks, json!({"ingress-required": true})),
    ] {
        assert_eq!(fixture.send(direction, event.clone()), event);
    }
    assert_eq!(
        fixture.status().iter().map(|finding| &finding.summary).collect::<Vec<_>>(),
        ["dry run: in egress-subnets, 198.51.100.7/32 would be added; in endpoints, 203.0.113.5:1 would \
          become gw:7; in networks, 198.51.100.7/32 would be added"]
    );
}

#[test]
fn unreadable_data_fails_only_under_a_rule_in_force() {
    let event = r#"{"changed-units":[{"unit-id":0,"Settings":{"endpoints":"10.1.0.5"}}]}"#;
    for (direction, rule) in [
        (towards_consumer as Direction, hosts("10.1.0.0/16", "gw:7")),
        (towards_offerer, egress(&["source"])),
    ] {
        assert_eq!(Fixture::new([]).send_text(direction, event).unwrap(), event);
        assert_eq!(Fixture::new([dry(rule.clone())]).send_text(direction, event).unwrap(), event);
        assert_eq!(Fixture::new([rule]).send_text(direction, event), Err(JsonError::Misspelt("settings")));
    }
}

#[test]
fn clean_settings_are_not_even_opened() {
    let Fixture { offer, source, now, .. } = Fixture::new([]);
    let context = EventContext { offer, source, rules: &[], coverage: &Coverage::default(), now };
    let text =
        unit(0, json!({"egress-subnets": "203.0.113.5/32", "url": "https://a.example:443"})).to_string();
    for direction in [towards_consumer as Direction, towards_offerer] {
        let mut event = Json::parse(&text).unwrap();
        assert_eq!(direction(&mut event, &context, &mut Writer::default()), Ok(false));
        assert!(event.fields().unwrap().field("changed-units").unwrap().unwrap().unopened().is_some());
    }
}

#[test]
fn the_quick_look_finds_an_address_at_any_place_and_passes_over_only_long_values() {
    let look = |before: usize, value: &str| {
        let text = format!(r#"{{"a":"{}","b":"{value}"}}"#, "x".repeat(before));
        reachability::may_hold_internal_address(&text, true)
    };
    for before in (0..40).chain(2 * hosts::SHORT - 40..2 * hosts::SHORT + 40) {
        for value in
            ["10.0.0.1", "ip-172-31-5-6", "fd00::1", "a.svc", "65535", "juju-3f9a1c-0", "a-endpoints"]
        {
            assert!(look(before, value), "{before} {value}");
        }
        assert!(!look(before, "203.0.113.5"));
        assert!(look(before, &format!("{:>1$}", "10.0.0.1", hosts::SHORT)));
    }
    assert!(!look(0, &format!("{0} 10.0.0.1 {0}", "x".repeat(2 * hosts::SHORT))));
}

#[test]
fn ten_thousand_units_are_rewritten_without_being_held_open() {
    let event = |host: &str, subnets: &str| {
        let others: String = (2..26).map(|n| format!(r#""key-{n}":"v","#)).collect();
        let settings = format!(r#"{{{others}"endpoints":"{host}","egress-subnets":"{subnets}"}}"#);
        let units: Vec<_> =
            (0..10_000).map(|id| format!(r#"{{"unit-id":{id},"settings":{settings}}}"#)).collect();
        format!(r#"{{"changed-units":[{}]}}"#, units.join(","))
    };
    let fixture = Fixture::new([hosts("10.1.0.0/16", "gw:7"), egress(&["source"])]);
    let old = event("10.1.0.5:1", "192.0.2.0/24");
    assert!(fixture.send_text(towards_consumer, &old).unwrap() == event("gw:7", "192.0.2.0/24"));
    assert!(
        fixture.send_text(towards_offerer, &old).unwrap()
            == event("10.1.0.5:1", "192.0.2.0/24,198.51.100.7/32")
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn egress_keeps_what_was_there_and_is_idempotent(
        present in prop::collection::btree_set("10\\.0\\.[0-3]\\.0/2[45]", 0..4),
        wanted in prop::collection::vec("10\\.0\\.[0-3]\\.0/2[45]", 1..4),
    ) {
        let fixture = Fixture::new([egress(&wanted.iter().map(String::as_str).collect::<Vec<_>>())]);
        let old = Vec::from_iter(present.clone()).join(",");
        let once = fixture.send(towards_offerer, unit(0, json!({"egress-subnets": old})));
        let new = once["changed-units"][0]["settings"]["egress-subnets"].as_str().unwrap();
        prop_assert!(new.starts_with(&old));
        let (mut listed, mut expected) = (new.split(',').collect::<Vec<_>>(), present);
        listed.sort_unstable();
        expected.extend(wanted);
        prop_assert_eq!(listed, Vec::from_iter(&expected));
        prop_assert_eq!(fixture.send(towards_offerer, once.clone()), once);
    }

    #[test]
    fn the_quick_look_misses_no_address_behind_other_text(text in r"([0-9a.: ]|\\n|\\u002[2e]|-|10[.-]|100[.-]|192[.-]168[.-]|0[.-]0[.-]1|\.com|\.nip\.io){1,8}") {
        let mut is_suspect = false;
        super::hosts::scan(&text, |mention| is_suspect |= reachability::fault_of(&mention).is_some());
        prop_assert!(!is_suspect || reachability::may_hold_internal_address(&text, true));
    }

    #[test]
    fn the_quick_look_misses_nothing_suspect(first in any::<[u8; 2]>(), form in 0..4) {
        let v4 = std::net::Ipv4Addr::new(first[0], first[1], 3, 4);
        let text = match form {
            0 => v4.to_string(),
            1 => format!("::ffff:{}:304", hex::encode(first)),
            2 => format!("F{:X}{:02x}::1", first[0] % 16, first[1]),
            _ => format!("a.{}", ["SVC", "b.svc.c", "b.cluster.local", "b:65535", "LXD", "b-endpoints:1"][usize::from(first[0] % 6)]),
        };
        let mut is_suspect = false;
        super::hosts::scan(&text, |mention| is_suspect |= reachability::fault_of(&mention).is_some());
        prop_assert!(!is_suspect || reachability::may_hold_internal_address(&text, true));
    }
}
