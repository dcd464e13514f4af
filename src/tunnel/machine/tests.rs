//! Every address here is only data. tests/system/systemd gives these texts to the real programs.

use std::net::SocketAddr;

use super::*;
use crate::config::tests::PROD;
use crate::config::tests::tunnel::export_invitation;
use crate::config::{self, Config};

const FOR_CLOUD: &str =
    "listen = '0.0.0.0:17072'\ndns_listen = '10.200.0.2:53'\nallow_from = ['10.201.0.0/16']";
const FOR_ITSELF: &str = "listen = '127.0.0.1:17072'\ndns_listen = '127.0.0.1:17053'";

fn config(importer: &str, hosts: &[&str], more: &str) -> Config {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("db.invite"), export_invitation(hosts).render()).unwrap();
    let text = format!("[importer]\n{importer}\n[imports.db]\ninvitation = 'db.invite'\n{more}");
    config::parse(&text, &folder.path().join("gateway.toml")).unwrap()
}

fn machine() -> Machine {
    Machine {
        addresses: vec!["10.200.0.2/24".parse().unwrap()],
        search_domains: vec!["lan.test".into()],
        name_servers: vec![[10, 64, 0, 53].into()],
        juju_controllers: ["10.64.0.9:17070", "juju.mgmt.test:17070", "juju:17070"]
            .map(|it| it.to_owned().try_into().unwrap())
            .into(),
        ..Machine::default()
    }
}

fn setup(importer: &str, hosts: &[&str]) -> Setup {
    Setup::of(&config(importer, hosts, ""), &machine(), &[]).unwrap()
}

#[test]
fn what_would_cut_the_machine_off_is_a_mistake_and_the_rest_is_applied() {
    for (hosts, words) in [
        ("10.200.0.0/24", "this machine's own network"),
        ("10.200.0.2", "this machine's own network"),
        ("10.201.0.0/16", "the units' network"),
        ("*.cluster.local", "whole domain"),
        ("*.svc.cluster.local", "whole domain"),
        ("*.svc.other.domain", "whole domain"),
        ("*.local", "whole domain"),
        ("127.0.0.1", "leads to this machine"),
        ("169.254.169.254", "leads to this machine"),
        ("*.lan.test", "juju:17070"),
        ("*.mgmt.test", "juju.mgmt.test:17070"),
    ] {
        let setup = setup(FOR_CLOUD, &[hosts, "10.7.0.0/24"]);
        assert!(setup.mistakes[0].to_string().contains(words), "{hosts}: {:?}", setup.mistakes);
        assert_eq!(
            (setup.networks(), setup.names.len()),
            (vec!["10.7.0.0/24".parse().unwrap()], 0),
            "{hosts}"
        );
    }
    let pool_in_use = setup(&format!("{FOR_CLOUD}\npool = '10.200.0.128/25'"), &["*.db"]);
    assert!(
        pool_in_use.redirects.is_empty() && pool_in_use.mistakes[0].to_string().contains("importer.pool")
    );
    let on_ipv6 = setup(&FOR_CLOUD.replace("0.0.0.0", "[fd00:2::2]"), &["*.db", "fd00:9::/64"]);
    assert!(on_ipv6.mistakes[0].to_string().contains("needs IPv4"));
    assert!(
        formats::nft(&on_ipv6, None)
            .contains("ip6 daddr fd00:9::/64 tcp dport { 5432 } dnat ip6 to [fd00:2::2]:17072")
    );
}

#[test]
fn a_part_of_the_machines_network_is_a_warning() {
    let setup = setup(FOR_CLOUD, &["10.200.0.9", "*.db.svc.cluster.local"]);
    assert_eq!((setup.mistakes.len(), setup.warnings.len(), setup.redirects.len()), (0, 1, 2));
}

#[test]
fn the_rule_spares_controllers_dns_servers_and_exporters() {
    let more = format!("ports = ['1-65535']\n{}", PROD);
    let mut config = config(FOR_CLOUD, &["10.64.0.0/24"], &more);
    config.dns_servers = vec!["10.64.0.54:5353".parse().unwrap(), "10.65.0.54:53".parse().unwrap()];
    let by_name: SocketAddr = "10.64.0.7:17071".parse().unwrap();
    let setup = Setup::of(&config, &machine(), &[by_name]).unwrap();
    let spared = Vec::from_iter(setup.left_out.iter().map(ToString::to_string));
    assert_eq!(spared, ["10.64.0.7:17071", "10.64.0.9:17070", "10.64.0.53:53", "10.64.0.54:5353"]);
    let (rule, needed) = (formats::nft(&setup, None), needed_addresses(&config, &machine()));
    assert!(rule.find("10.64.0.9 tcp dport 17070 accept").unwrap() < rule.find("redirect").unwrap());
    assert!(needed.contains(&config.imports["db"].link.invitation.addresses[0]));
    assert!(needed.contains(&config.controllers["prod"].addresses[0]));
}

#[test]
fn an_importer_for_its_own_machine_takes_nothing_that_passes_through() {
    let rule = formats::nft(&setup(FOR_ITSELF, &["10.64.0.0/24", "fd00:9::/64"]), Some(&machine()));
    assert!(!rule.contains("prerouting") && !rule.contains("dport 53"), "{rule}");
    assert!(rule.contains("ip daddr 10.64.0.0/24 tcp dport { 5432 } dnat ip to 127.0.0.1:17072"), "{rule}");
    assert!(rule.contains("dnat ip6 to [::1]:17072"), "{rule}");
}

#[test]
fn questions_are_picked_out_by_their_name_only_without_resolved() {
    let setup = setup(FOR_ITSELF, &["Pg.db"]);
    let rule = formats::nft(&setup, Some(&machine()));
    assert!(rule.contains("@th,160,56 & 0xffdfdfffdfdfff == 0x02504702444200 goto imported"), "{rule}");
    let with_resolved = Machine { name_servers: Vec::new(), has_resolved: true, ..machine() };
    assert!(!formats::nft(&setup, Some(&with_resolved)).contains("@th"));
}

#[test]
fn replicas_share_one_entry_and_dnsmasq_is_sent_no_other_name() {
    let setup = setup(FOR_CLOUD, &["*.s3.test", "pg.test"]);
    let servers = ["10.200.0.2:53", "10.200.0.3:53"].map(|server| server.parse().unwrap());
    assert_eq!(
        formats::coredns(&setup, &servers).matches("forward . 10.200.0.2:53 10.200.0.3:53").count(),
        2
    );
    assert_eq!(
        formats::dnsmasq(&setup, &servers[..1]),
        "server=/*.s3.test/10.200.0.2#53\nserver=/pg.test/10.200.0.2#53\nserver=/*.pg.test/#\n"
    );
}
