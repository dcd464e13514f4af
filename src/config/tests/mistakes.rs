use super::*;

fn mistakes(text: &str) -> Vec<String> {
    parse(text, Path::new("gw.toml")).unwrap_err().problems.iter().map(Diagnostic::to_string).collect()
}

#[track_caller]
fn assert_only(text: &str, expected: &str) {
    let found = mistakes(text);
    assert!(matches!(&found[..], [only] if only.contains(expected)), "{expected}: {found:#?}");
}

#[test]
fn all_are_reported_together_with_place_and_remedy() {
    let text = PROD.replace("addresses", "adresses").replace("\"gw.", "\n  \"gw.svc\",\n  \"gw.")
        + "auth = 'enforced'\nuser_logins = 'yes'\n[health]\ninterval = 2\n";
    let expected = [
        "gw.toml:3: controllers.prod.adresses: unknown key; did you mean `addresses`?",
        "gw.toml:6: controllers.prod.advertise[0]: gw.svc:17070 is cluster-internal, so a caller elsewhere \
         cannot dial it; give the name or address at which callers reach this gateway",
        "gw.toml:9: controllers.prod.auth: unknown value; did you mean `enforce`?",
        "gw.toml:10: controllers.prod.user_logins: expected true or false, found text; write it in lower case, \
         without quotes",
        r#"gw.toml:12: health.interval: not a duration; write a number and its unit, as in "500ms", "10s" or "2m""#,
    ];
    assert_eq!(mistakes(&text), expected);
}

#[test]
fn of_the_file_itself() {
    assert_only("version = 2\nnovelty = true", "gw.toml:1: version: the file is in a newer format");
    assert_only("\n[unfinished", "gw.toml:2: not valid TOML");
    assert_only("keys_dir = “keys”", "curly quotes");
    assert_only("keys-dir = 'keys'", "did you mean `keys_dir`?");
    assert_only("[controller.prod]", "did you mean `controllers`?");
    assert_only("[controllers]\nuuid = 'x'\nlisten = 'y'", "put it under [controllers.NAME]");
    assert_only(&format!("{PROD}revoked_ids = []"), "move it above");
    assert_only(&PROD.replace("prod", "'a/b'"), "not a usable name");

    let file = tempfile::NamedTempFile::new().unwrap();
    for (bytes, expected) in [(&b"\xff\xfea\0"[..], "UTF-16"), (b"\n# caf\xe9", "line 2 of")] {
        fs::write(&file, bytes).unwrap();
        assert!(load(file.path()).unwrap_err().to_string().contains(expected));
    }
    assert!(load(Path::new("/nonexistent/gw.toml")).unwrap_err().to_string().contains("cmr-gateway init"));
}

#[test]
fn of_a_controller() {
    for (added, expected) in [
        ("auth = 'observe'", "add `allow_from`"),
        ("auth = 'off'", "add `allow_from`"),
        ("allow_from = []", "the list is empty"),
        ("allow_from = ['10.0.0.0/33']", "not a network"),
        ("allow_offers = ['admin/db.pg']", "not a UUID"),
        ("links = ['public']", "there is no [links.public]"),
        (
            "spaces.ha.cidrs = ['10.0.0.0/8']",
            "gw.toml:7: controllers.prod.spaces.ha.use: this key is required",
        ),
        ("proxy = 'socks5://proxy:1080'", "only plain HTTP"),
    ] {
        assert_only(&format!("{PROD}{added}"), expected);
    }
    assert_only(&PROD.replace("listen", "#"), "gw.toml:1: controllers.prod: nobody can reach this");
    assert_only(&PROD.replace("gw.example.com", "0.0.0.0"), "is unspecified");
    assert_only(&PROD.replace("system", "absent.pem"), "ca_cert: there is no such file");
    assert_only(&PROD.replace("system", "-----BEGIN CERTIFICATE-----AAAA"), "damaged or cut short");
    let never = "spaces.ha = { cidrs = ['10.0.0.0/8'], use = 'never' }";
    assert_only(&(PROD.replace("gw.example.com", "10.0.0.1") + never), "is in space ha");
}

#[test]
fn of_sockets() {
    for (controller, service) in
        [("0.0.0.0:1", "0.0.0.0:1"), ("0.0.0.0:1", "10.0.0.1:1"), ("10.0.0.1:1", "[::]:1")]
    {
        let text = PROD.replace("0.0.0.0:17070", controller) + &POSTGRES.replace("0.0.0.0:5432", service);
        assert_only(
            &text,
            &format!("{service} clashes with {controller} of controllers.prod.listen (line 6)"),
        );
    }
    assert_only(&PROD.replace("0.0.0.0:17070", "0.0.0.0:17080"), "the default admin.listen");
    assert_only(&PROD.replace("0.0.0.0:17070", "17070"), "not an IP address and port");
    let hub = "[hub]\nlisten = '[::]:443'\nadvertise = 'hub'\nsites.dc1.ports.prod = '0.0.0.0:443'";
    assert_only(hub, "hub.sites.dc1.ports.prod: 0.0.0.0:443 clashes");

    let west = PROD.replace("prod", "west");
    assert_only(&format!("{PROD}{west}"), "both answer to gw.example.com:17070");
    let west = west.replace("gw.", "west.");
    assert_only(&format!("{PROD}{west}proxy_protocol_from = ['10.0.0.1']"), "`proxy_protocol_from` differs");
}

#[test]
fn of_services_and_rewrites() {
    for (host, flaw) in
        [("169.254.0.9", "link-local"), ("[fe80::1]", "link-local"), ("0.0.0.0", "unspecified")]
    {
        assert_only(&POSTGRES.replace("pg.db.svc.cluster.local", host), flaw);
    }
    assert_only(&POSTGRES.replace("allow_from", "#"), "allow_from: this key is required");
    assert_only(&POSTGRES.replace(".local:5432", ".local"), "the port is missing");
    assert_only(&(POSTGRES.replace("postgres", "prod") + PROD), "a controller has the same name");
    for (rule, expected) in [
        ("", "changes nothing"),
        ("egress = ['sauce']", r#"or "source""#),
        ("service = 'postgress'\nkeys = ['a']\nfrom = ['a']", "did you mean `postgres`?"),
        ("service = 'postgres'\nkeys = ['a']", "rewrites[0].from: this key is required"),
        ("service = 'postgres'\nkeys = ['a']\nfrom = ['pg:0']", "as HOST:PORT"),
        ("egress = ['source']\negress_keys = []", "this list is empty"),
        ("service = 'postgres'\nkeys = ['a']\nfrom = ['a']\negress_keys = ['a']", "add `egress`"),
    ] {
        assert_only(&format!("{POSTGRES}[[rewrites]]\noffer = '{UUID}'\n{rule}"), expected);
    }
}

#[test]
fn of_limits() {
    for (keys, expected) in [
        ("max_buffered = '1MiB'", "max_message (33554432) is more than max_buffered"),
        ("max_message = '1MiB'\nstranger_max_message = '2MiB'", "lower stranger_max_message"),
        ("max_connections = 1\nmax_connections_per_source = 2", "raise max_connections"),
        ("max_connections = 0", "use 1 or more"),
        ("max_message = '1.5MiB'", "not a size"),
        ("max_buffered = '99999999999GiB'", "out of range"),
        ("handshake_timeout = '0s'", "out of range"),
        ("drain_timeout = '1000years'", "out of range"),
    ] {
        assert_only(&format!("[limits]\n{keys}"), expected);
    }
}

#[test]
fn none_prints_a_secret() {
    for line in [
        "proxy = 'http://me:hunter2@bad host:1'",
        "proxy = 'https://me:hunter2@proxy:1'",
        "proxy = 'http://me:hunter2'",
        "proxy = \"http://me:hunter2@proxy:1",
        "proxy = http://me:hunter2@proxy:1",
        "prxy = 'http://me:hunter2@proxy:1'",
        "tls = { key = '-----BEGIN PRIVATE KEY----- hunter2' }",
        "[links.a]\ninvitation = 'eyJhunter2.a.b'",
        "[links.a]\ninvitation = '{\"token\": \"hunter2\"}'",
    ] {
        let report = mistakes(&format!("{PROD}{line}")).concat();
        assert!(!report.contains("hunter2"), "{report}");
    }
    assert_only("revoked_ids = ['eyJhunter2.a.b']", "a whole token, not its id");
}
