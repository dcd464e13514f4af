use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::inspect::workload::rewrite::Edits;
use crate::net::HostPort;

/// Replaces 10.1.0.1, 10.9.0.0/16, fd00::5, pg.db.svc and `postgres`.
fn rewritten(text: &str, service: &str) -> String {
    let hosts = ["10.1.0.1", "fd00::5", "pg.db.svc", "postgres"];
    let mut from: Vec<_> = hosts.map(|host| RewriteSource::Host(Host::parse(host).unwrap())).into();
    from.push(RewriteSource::Network("10.9.0.0/16".parse().unwrap()));
    let (service, mut edits) = (HostPort::parse(service, None).unwrap(), Edits::new(text, ""));
    scan(text, |mention| {
        if from.iter().any(|source| mention.matches(source)) {
            edits.replace(&mention, &service.to_string(), service.port);
        }
    });
    edits.finish().unwrap_or_else(|| text.to_owned())
}

#[test]
fn hosts_are_found_wherever_charms_put_them() {
    for (text, expected) in [
        ("10.1.0.1", "gw"),
        ("10.1.0.1:5432,10.9.3.3:5433, 10.1.0.12:5432", "gw:7,gw:7, 10.1.0.12:5432"),
        ("PG.db.SVC.:5432 pg.db.svc.", "gw:7 gw"),
        ("Connect to 10.1.0.1. Or 10.1.0.1:80.", "Connect to gw. Or gw:7."),
        ("host=10.1.0.1 port=5432 password=10.1.0.1 x=1", "host=gw port=7 password=10.1.0.1 x=1"),
        ("password='a 10.1.0.1' host='10.1.0.1'", "password='a 10.1.0.1' host='gw'"),
        ("postgres://postgres:10.1.0.1@postgres/postgres", "postgres://postgres:10.1.0.1@gw/postgres"),
        ("redis://10.1.0.1/0?replica=10.9.0.2:1", "redis://gw/0?replica=gw:7"),
        ("mongodb://u:a,10.1.0.1,b@10.1.0.1:1,10.9.0.2:1/db", "mongodb://u:a,10.1.0.1,b@gw:7,gw:7/db"),
        ("rabbit://u:p@10.1.0.1:1,u:p@10.9.0.2:1/v", "rabbit://u:p@gw:7,u:p@gw:7/v"),
        ("x://u:10.1.0.1#a/b@10.1.0.1", "x://u:10.1.0.1#a/b@gw"),
        ("http://10.1.0.1:80/a@b,http://10.1.0.1/", "http://gw:7/a@b,http://gw:7/"),
        ("u:10.1.0.1@tcp(10.1.0.1:3306)/db", "u:10.1.0.1@tcp(gw:7)/db"),
        ("1@10.1.0.1:9093,2@10.9.0.2:9093", "1@gw:7,2@gw:7"),
        ("rs0/10.1.0.1:27017", "rs0/gw:7"),
        ("db:10.1.0.1:5432:app", "db:gw:7:app"),
        ("['10.1.0.1', 'pg.db.svc'] [10.1.0.1] [10.1.0.1]:22", "['gw', 'gw'] [gw] gw:7"),
        (r#"{\"url\":\"http:\\/\\/10.1.0.1:80\\/x\"}"#, r#"{\"url\":\"http:\\/\\/gw:7\\/x\"}"#),
        (r"a\n10.1.0.1\\npg.db.svc\t\u003c10.1.0.1\u003e", r"a\ngw\\ngw\t\u003cgw\u003e"),
        (
            r#"{\"token\": \"\\\" 10.1.0.1\", \"h\":\"10.1.0.1\"}"#,
            r#"{\"token\": \"\\\" 10.1.0.1\", \"h\":\"gw\"}"#,
        ),
        (r#"{"password":"","h":"10.1.0.1"}"#, r#"{"password":"","h":"gw"}"#),
        ("fd00::5,FD00:0::0005 [fd00::5] [fd00::5]:5432", "gw,gw gw gw:7"),
        ("inet6:fd00::5, http://[fd00::5]/ fd00::5.", "inet6:gw, http://gw:7/ gw."),
        ("::ffff:10.1.0.1 [::ffff:a01:1]:1 ::ffff:10.1.0.1:1", "gw gw:7 gw:7"),
    ] {
        assert_eq!(rewritten(text, "gw:7"), expected);
    }
}

#[test]
fn a_url_with_no_port_has_its_schemes() {
    let urls = "http://10.1.0.1/a HTTPS://u@10.1.0.1 http://10.1.0.1:{port} redis://10.1.0.1";
    assert_eq!(rewritten(urls, "gw:80"), "http://gw/a HTTPS://u@gw:80 http://gw:{port} redis://gw");
    assert_eq!(rewritten(urls, "gw:443"), "http://gw:443/a HTTPS://u@gw http://gw:{port} redis://gw");
}

#[test]
fn a_libpq_port_follows_its_own_host() {
    for (text, expected) in [
        ("port=1 dbname=a host=10.1.0.1", "port=7 dbname=a host=gw"),
        ("host='10.1.0.1' password='a port=2' port='1'", "host='gw' password='a port=2' port='7'"),
        (r"host=a port=1\nhost=10.1.0.1 port=2\nport=3", r"host=a port=1\nhost=gw port=7\nport=3"),
        ("host=10.1.0.1 port=1, host=a port=2", "host=gw port=7, host=a port=2"),
        (r#"[\"host=10.1.0.1\", \"host=10.1.0.1 port=1\"]"#, r#"[\"host=gw\", \"host=gw port=7\"]"#),
        ("postgresql:///db?host=10.1.0.1&port=1", "postgresql:///db?host=gw&port=7"),
        ("host=10.1.0.1,a port=1", "host=gw,a port=1"),
        ("host=10.1.0.1 export=1 ssl_port=1", "host=gw export=1 ssl_port=1"),
    ] {
        assert_eq!(rewritten(text, "gw:7"), expected);
    }
}

#[test]
fn what_only_resembles_a_host_stays() {
    for text in [
        "10.1.0.12 110.1.0.1 10.1.0.1.5 10.1.0.1x v10.1.0.1 010.1.0.1 10.1.0.1.nip.io é10.1.0.1 10.1.0.1_a",
        "x-pg.db.svc a.pg.db.svc .pg.db.svc pg.db.svc.cluster.local pg.db.svc2",
        r"10.1.0.1/32,10.9.0.0/255.255.0.0 fd00::5/128 10.1.0.1\/32 10.1.0.1-10.1.0.9",
        "fd00::50 fd00::5:1 1fd00::5 fd00::5x 1:fd00::5 fd00::5%eth0 64:ff9b::10.1.0.1 1:fd00:0:0:0:0:0:0:5",
        r"10.1.0.1%3A5432 \u00e910.1.0.1 10.1.0.1\u0032 http://example.com/10.1.0.1/",
    ] {
        assert_eq!(rewritten(text, "gw:7"), text);
    }
}

#[test]
fn an_ipv6_service_gets_brackets_where_they_are_needed() {
    assert_eq!(
        rewritten("10.1.0.1 10.1.0.1:1 x://a,10.1.0.1/ [fd00::5] fd00::5 10.1.0.1:{port}", "[2001:db8::1]:7"),
        "2001:db8::1 [2001:db8::1]:7 x://a,[2001:db8::1]/ [2001:db8::1] 2001:db8::1 [2001:db8::1]:{port}"
    );
}

/// With a scan that went back or ahead for each piece, these would not end.
#[test]
fn long_repetitive_text_takes_one_pass() {
    for piece in [
        "host=a ",
        "host=\n",
        "a:",
        ":",
        "\\",
        "@",
        "a://b:c/",
        "pw ",
        "pw=\\",
        "1.1.1.1/",
        "/",
        " ",
        "[",
        "pw=\\\\\"\\",
    ] {
        let text = piece.repeat(200_000);
        assert!(rewritten(&text, "gw:7") == text, "{piece}");
    }
}

/// An address as written, and what it becomes.
fn address() -> impl Strategy<Value = (String, String)> {
    let host = prop_oneof![
        any::<(u8, u8)>().prop_map(|(c, d)| (format!("10.9.{c}.{d}"), true)),
        any::<u8>().prop_map(|d| (format!("10.1.0.{d}"), d == 1)),
        (0..16_u16).prop_map(|n| (format!("[fd00::{n:x}]"), n == 5)),
        "[pP][gG]\\.db\\.svc\\.?".prop_map(|name| (name, true)),
        "[a-z0-9][a-z0-9.-]{0,3}pg\\.db\\.svc|pg\\.db\\.svc\\.?[a-z]{1,4}".prop_map(|name| (name, false)),
    ];
    (host, any::<Option<u16>>()).prop_map(|((host, matches), port)| {
        let old = port.map_or(host.clone(), |port| format!("{host}:{port}"));
        let new = if port.is_some() { "gw:7" } else { "gw" };
        (old.clone(), if matches { new.to_owned() } else { old })
    })
}

const SETTINGS: [(&str, &str); 7] = [
    ("", ""),
    ("host=", " user=a"),
    ("ldaps://", "/a/b?c=d&e"),
    ("amqp://user:10.1.0.1@", "/vhost"),
    ("<", ">"),
    ("{\"at\": [\"", "\"], \"password\": \"10.1.0.1\"}"),
    ("- ", "\t# ünit"),
];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::with_cases(1000) })]

    #[test]
    fn exactly_the_listed_hosts_change_at_any_depth_of_json(
        parts in prop::collection::vec((address(), prop::sample::select(&SETTINGS[..]), "[ \n;]|, "), 1..6),
        depth in 0..4,
    ) {
        let (mut old, mut new) = (String::new(), String::new());
        for ((from, to), (before, after), separator) in parts {
            old += &format!("{before}{from}{after}{separator}");
            new += &format!("{before}{to}{after}{separator}");
        }
        for _ in 0..depth {
            let nest = |text: &str| serde_json::to_string(text).unwrap().replace('<', "\\u003c").replace('&', "\\u0026");
            (old, new) = (nest(&old), nest(&new));
        }
        prop_assert_eq!(rewritten(&old, "gw:7"), new.clone());
        prop_assert_eq!(rewritten(&new, "gw:7"), new);
    }

    #[test]
    fn spans_are_ordered_and_hold_one_address(text in r#"(10\.9\.0\.1|fd00::5|[\]\[:/@\\"nu0-9a.é=% ]|://|pw){0,20}"#) {
        let mut mentions = Vec::new();
        scan(&text, |mention| mentions.push(mention));
        prop_assert!(mentions.is_sorted_by(|a, b| a.span.end <= b.span.start));
        for mention in mentions.iter().filter(|mention| mention.host().is_some()) {
            prop_assert!(!text[mention.span.clone()].contains(['\\', '"', '/', '@', ' ']));
        }
    }
}
