//! Files that load, and what they come to mean. Those that do not are in `mistakes`.

mod examples;
mod mistakes;
pub mod tunnel;

use std::fs;
use std::path::Path;
use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::secret::Secret;

pub const UUID: &str = "0ffe0ffe-0000-4000-8000-00000000000a";
pub const PROD: &str = r#"[controllers.prod]
uuid = "0ffe0ffe-0000-4000-8000-00000000000a"
addresses = ["203.0.113.10:17070"]
ca_cert = "system"
advertise = ["gw.example.com:17070"]
listen = "0.0.0.0:17070"
"#;
const POSTGRES: &str = r#"[services.postgres]
targets = ["pg.db.svc.cluster.local:5432"]
advertise = "gw.example.com:5432"
allow_from = ["198.51.100.0/24"]
listen = "0.0.0.0:5432"
"#;

fn read(text: &str) -> Config {
    parse(text, Path::new("gw.toml")).unwrap_or_else(|error| panic!("{error}"))
}

fn certificate() -> (String, String) {
    let made = rcgen::generate_simple_self_signed(["juju-apiserver".to_owned()]).unwrap();
    (made.cert.pem(), made.signing_key.serialize_pem())
}

fn invitation() -> Invitation {
    let hubs = vec![values::address("hub.example.com:443", None).unwrap()];
    Invitation {
        name: "dc1".into(),
        addresses: hubs,
        ca_pem: certificate().0,
        token: Secret::new("eyJh.eyJi.c"),
    }
}

#[test]
fn an_empty_file_is_all_defaults() {
    let config = parse("", Path::new("/etc/gw/gw.toml")).unwrap();
    assert_eq!((config.keys_dir, config.state_dir), ("/etc/gw/keys".into(), "/etc/gw/state".into()));
    assert_eq!((config.limits, config.health), (Limits::default(), Health::default()));
    assert_eq!(config.admin_listen, "127.0.0.1:17080".parse().unwrap());
    assert!(config.controllers.is_empty() && config.warnings.is_empty());
}

#[test]
fn named_files_are_read_and_listed() {
    let dir = tempfile::tempdir().unwrap();
    let ((cert, key), invitation) = (certificate(), invitation());
    let text = PROD.replace(r#""system""#, "'ca.pem'")
        + "tls = { cert = 'ca.pem', key = 'leaf.key', ca = 'ca.pem' }\nlinks = ['public']\n"
        + "[links.public]\ninvitation = 'public.invite'\nproxy = 'http://me:p%40ss@proxy:3128/'\n";
    let names = ["gw.toml", "public.invite", "ca.pem", "leaf.key"].map(|name| dir.path().join(name));
    for (path, contents) in names.iter().zip([&text, &invitation.render(), &cert, &key]) {
        fs::write(path, format!("\u{feff}{}", contents.replace('\n', "\r\n"))).unwrap();
    }
    let config = load(&names[0]).unwrap();
    assert_eq!(config.files, names);
    assert_eq!(
        config.controllers["prod"].tls,
        Some(OperatorTls { ca: cert.clone(), cert, key: Secret::new(key) })
    );
    let link = &config.links["public"];
    assert_eq!(link.invitation, invitation);
    assert_eq!(link.proxy.clone().unwrap().credentials.unwrap().expose(), "me:p@ss");

    fs::remove_file(&names[1]).unwrap();
    assert_eq!(load(&names[0]).unwrap_err().problems[0].key, "links.public.invitation");
    assert!(load_for_setup(&names[0]).unwrap().links.is_empty());
}

#[test]
fn untidy_values_mean_the_same_as_tidy_ones() {
    let tidy = format!(
        "{PROD}allow_from = ['198.51.100.7/32', '10.0.0.0/8']\nrevoked_users = ['bob']\nauth = 'off'"
    );
    for (from, to) in [
        ("\n", "\r\n"),
        (UUID, " 0FFE0FFE-0000-4000-8000-00000000000A "),
        ("203.0.113.10:17070", "wss://203.0.113.10:17070/api"),
        ("203.0.113.10:17070", "203.0.113.10"),
        (r#"["gw.example.com:17070"]"#, r#""GW.example.com.""#),
        (r#""gw.example.com:17070""#, r#""gw.example.com:17070", "gw.example.com""#),
        ("198.51.100.7/32", "198.51.100.7"),
        ("10.0.0.0/8", "::ffff:10.0.0.0/104"),
        ("bob", "Bob@local"),
        ("'off'", "'Off'"),
    ] {
        assert_eq!(read(&tidy.replace(from, to)), read(&tidy), "{to}");
    }
}

#[test]
fn a_pasted_certificate_survives_its_layout() {
    let (pem, key) = certificate();
    let layouts = [
        pem.replace('\n', "\n    "),
        pem.replace('\n', " "),
        pem.replace('\n', "\\n"),
        format!("ca: |\n{pem}{key}"),
    ];
    for pasted in layouts {
        let config = read(&PROD.replace(r#""system""#, &format!("'''\n  {pasted}'''")));
        let CaCert::Pinned { pem: kept, roots } = &config.controllers["prod"].ca_cert else {
            panic!("not pinned")
        };
        assert_eq!((kept, roots.len()), (&pem, 1));
    }
}

#[test]
fn every_limit_can_be_set() {
    let config = read(
        "[limits]\nmax_message = '2 MB'\nmax_buffered = '1GiB'\nmax_connections = 9\nmax_connections_per_source = 8\n\
         max_calls_in_flight = 7\nhandshake_timeout = '1m 30s'\nstranger_max_message = 4096\n\
         stranger_timeout = '500ms'\nmax_strangers = 7\nmax_strangers_per_source = 6\ndrain_timeout = '0s'\n\
         max_handshakes_per_minute = 5\nmax_discharges_per_minute = 4\nmax_failed_logins_per_minute = 3",
    );
    let expected = Limits {
        max_message: 2_000_000,
        max_buffered: 1 << 30,
        max_connections: 9,
        max_connections_per_source: 8,
        max_calls_in_flight: 7,
        handshake_timeout: Duration::from_secs(90),
        stranger_max_message: 4096,
        stranger_timeout: Duration::from_millis(500),
        max_strangers: 7,
        max_strangers_per_source: 6,
        drain_timeout: Duration::ZERO,
        max_handshakes_per_minute: 5,
        max_discharges_per_minute: 4,
        max_failed_logins_per_minute: 3,
    };
    assert_eq!(config.limits, expected);
    assert_eq!(read("limits.max_message = '64KiB'").limits.stranger_max_message, 64 << 10);
}

#[test]
fn a_rewrite_takes_its_services_address() {
    let rule = format!("[[rewrites]]\noffer = '{UUID}'\nservice = 'postgres'\nkeys = ['endpoints']\n");
    let config =
        read(&format!("{POSTGRES}{rule}from = ['10.1.0.0/16', 'PG.svc']\negress = ['source', '10.1.0.7']"));
    let (rewrite, hosts) = (&config.rewrites[0], config.rewrites[0].hosts.clone().unwrap());
    assert_eq!(hosts.to.to_string(), "gw.example.com:5432");
    let name = crate::net::Host::Name("pg.svc".into());
    assert_eq!(
        hosts.from,
        [RewriteSource::Network("10.1.0.0/16".parse().unwrap()), RewriteSource::Host(name)]
    );
    assert_eq!(rewrite.egress, [Egress::Source, Egress::Network("10.1.0.7/32".parse().unwrap())]);
}

#[test]
fn a_final_dot_stays_only_where_a_gateway_looks_the_name_up() {
    let config = read(&format!(
        r#"
        [controllers.prod]
        uuid = "{UUID}"
        ca_cert = "system"
        addresses = ["juju.example."]
        proxy = "http://proxy.example.:3128"
        advertise = ["gw.example."]
        aliases = ["old.example."]
        listen = "0.0.0.0:17070"
        [services.pg]
        targets = ["pg.example.:5432"]
        advertise = "gw.example.:5432"
        allow_from = ["198.51.100.0/24"]
        listen = "0.0.0.0:5432"
        [hub]
        listen = "0.0.0.0:443"
        advertise = ["hub.example."]
        "#
    ));
    let (prod, pg) = (&config.controllers["prod"], &config.services["pg"]);
    let invited = Invitation { addresses: config.hub.as_ref().unwrap().advertise.clone(), ..invitation() };
    let invited = Invitation::parse(&invited.render()).unwrap();
    let looked_up =
        [&prod.addresses[0], &prod.proxy.as_ref().unwrap().address, &pg.targets[0], &invited.addresses[0]];
    assert_eq!(
        looked_up.map(|address| address.host.name().unwrap()),
        ["juju.example.", "proxy.example.", "pg.example.", "hub.example."]
    );
    let handed_out = [&prod.advertise[0], &prod.aliases[0], &pg.advertise];
    assert_eq!(
        handed_out.map(|address| address.host.name().unwrap()),
        ["gw.example", "old.example", "gw.example"]
    );
}

#[test]
fn sockets_that_can_coexist_do() {
    let west = PROD.replace("prod", "west").replace("gw.", "west.");
    assert_eq!(read(&format!("{PROD}{west}")).controllers.len(), 2);
    for (controller, service) in
        [("0.0.0.0:0", "127.0.0.1:0"), ("10.0.0.1:1", "10.0.0.2:1"), ("0.0.0.0:1", "[::1]:1")]
    {
        let config =
            read(&(PROD.replace("0.0.0.0:17070", controller) + &POSTGRES.replace("0.0.0.0:5432", service)));
        assert_eq!(config.services["postgres"].entrances.listen, service.parse().ok());
    }
}

#[test]
fn doubtful_settings_are_warnings() {
    for (text, expected) in [
        (
            format!("{PROD}spaces.ha = {{ cidrs = '203.0.113.0/24', use = 'never' }}"),
            "gw.toml:3: controllers.prod.addresses[0]: 203.0.113.10:17070 is never dialled",
        ),
        (PROD.replace("203.0.113.10", "169.254.0.9"), "link-local"),
        (PROD.replace(r#""gw.example.com:17070""#, "'a', 'b', 'c', 'd'"), "advertise at most 3"),
        (format!("{PROD}allow_from = ['10.1.2.3/8']"), "means the whole of 10.0.0.0/8"),
        (format!("{PROD}allow_offers = []"), "every offer is refused"),
        (format!("{PROD}auth = 'off'\nallow_from = ['::/0']"), "from anywhere"),
        (format!("{PROD}proxy_protocol_from = ['0.0.0.0/0']"), "claim any address"),
    ] {
        let warnings = read(&text).warnings;
        assert!(matches!(&warnings[..], [only] if only.contains(expected)), "{expected}: {warnings:?}");
    }
}

#[test]
fn an_invitation_tolerates_new_fields_but_not_a_new_version() {
    let invitation = invitation();
    let text = invitation.render();
    assert!(text.contains(invitation.token.expose()));
    assert_eq!(Invitation::parse(&text.replacen('{', r#"{"later": 1,"#, 1)), Ok(invitation));
    for (from, to, expected) in [
        (r#""version": 1"#, r#""version": 2"#, "upgrade"),
        ("hub.example.com:443", "hub", "`hubs`"),
        ("BEGIN", "", "`ca_cert`"),
        ("}", "", "not valid JSON"),
    ] {
        let message = Invitation::parse(&text.replace(from, to)).unwrap_err().to_string();
        assert!(message.contains(expected) && !message.contains("eyJ"), "{message}");
    }
}

proptest! {
    #[test]
    fn a_damaged_file_loads_or_says_why(start in 0..330usize, length in 0..12usize, junk in "[\\[\\]{}\"'=.,:/\n0aé ]{0,4}") {
        let mut text = format!("{PROD}{POSTGRES}");
        text.replace_range(start..(start + length).min(text.len()), &junk);
        if let Err(error) = parse(&text, Path::new("/nonexistent/gw.toml")) {
            prop_assert!(!error.problems.is_empty());
            prop_assert!(error.problems.iter().all(|diagnostic| diagnostic.line.is_some() && !diagnostic.remedy.is_empty()));
        }
    }
}
