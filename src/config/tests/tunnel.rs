//! Exports and imports.

use super::*;

pub fn export_invitation(hosts: &[&str]) -> ExportInvitation {
    let hosts = hosts.iter().map(|hosts| hosts.parse().unwrap()).collect();
    let destinations = crate::net::Destinations { hosts, ports: vec!["5432".parse().unwrap()] };
    ExportInvitation { invitation: invitation(), destinations }
}

fn tunnel_problems(text: &str, hosts: &[&str]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let file = export_invitation(hosts);
    assert_eq!(
        ExportInvitation::parse(&file.render()).map(|read| read.destinations),
        Ok(file.destinations.clone())
    );
    std::fs::write(folder.path().join("db.invite"), file.render()).unwrap();
    std::fs::write(folder.path().join("site.invite"), invitation().render()).unwrap();
    parse(text, &folder.path().join("gateway.toml")).err().map(|error| error.to_string()).unwrap_or_default()
}

#[test]
fn an_import_that_could_not_work_says_why() {
    let importer = "[importer]\nlisten = \"0.0.0.0:17072\"\nallow_from = [\"10.200.0.0/16\"]\n";
    let import = "[imports.db]\ninvitation = \"db.invite\"\n";
    let plain = format!("{importer}{import}");
    assert_eq!(tunnel_problems(&plain, &["10.64.0.0/24"]), "");
    for (text, hosts, words) in [
        (import, "10.64.0.0/24", "needs an [importer]"),
        (&plain, "*.db", "dns_listen"),
        (&plain, "198.18.4.0/24", "overlaps importer.pool"),
        (&plain, "*.example.com", "sent back to this importer"),
        (&plain, "2001:db8::/64", "is IPv6"),
        (
            &format!("{plain}{}hosts = [\"10.64.0.7\"]", import.replace("s.db", "s.b")),
            "10.64.0.0/24",
            "of import db",
        ),
        (&format!("{importer}pool = \"127.1.0.0/16\"\n{import}"), "10.64.0.0/24", "not a routable"),
        (&format!("{importer}pool = \"10.192.0.0/12\"\n{import}"), "10.64.0.0/24", "of `allow_from`"),
        (&plain.replace("db.invite", "site.invite"), "10.64.0.0/24", "name it under [links.NAME]"),
        ("[links.hub]\ninvitation = \"db.invite\"", "10.64.0.0/24", "name it under [imports.NAME]"),
    ] {
        let problems = tunnel_problems(text, &[hosts]);
        assert!(problems.contains(words), "{text}: {problems}");
    }
}

#[test]
fn exports_share_a_socket_and_take_hosts_and_ports_as_typed() {
    let export = |name: &str, hosts: &str, ports: &str| {
        format!(
            "[exports.{name}]\nhosts = {hosts}\nports = {ports}\nadvertise = \"gw.example.com:17071\"\nlisten = \"0.0.0.0:17071\"\n"
        )
    };
    let text = export("a", r#"" *.DB.svc. ""#, r#"[5432, "80", "9092 - 9094"]"#)
        + &export("b", r#"["10.0.0.7"]"#, "443");
    let config = parse(&text, std::path::Path::new("gateway.toml")).unwrap();
    let listed = serde_json::json!({ "hosts": ["*.db.svc"], "ports": ["5432", "80", "9092-9094"] });
    assert_eq!(serde_json::json!(config.exports["a"].destinations), listed);
    assert!(tunnel_problems(&export("a", r#"["db:5432"]"#, "1"), &["a"]).contains("with no port"));
    assert!(tunnel_problems(&export("a", r#"["db"]"#, "70000"), &["a"]).contains("from 1 to 65535"));
}
