//! An exporter and an importer as processes.
//!
//! On loopback no rule can redirect a connection, and an export never dials loopback. So these tests take a
//! question as far as the exporter's policy; `src/tunnel/tests.rs` and `tests/system/netns` carry workloads' bytes.

use serde_json::Value;

use crate::harness::*;

struct Tunnel {
    exporter: Gateway,
    importer: Gateway,
    dns: Dns,
    _ports: [Port; 2],
}

impl Tunnel {
    async fn start() -> Self {
        let (dns, ports) =
            (Dns::start().await, [0; 2].map(|_| Port::reserve(Port::ANY_ON_LOOPBACK).unwrap()));
        let [listen, dns_listen] = ports.each_ref().map(Port::address);
        let export = format!(
            "[exports.db]\nhosts = ['*.db.test']\nports = [5432]\nlisten = '{listen}'\nadvertise = ['{listen}']\n"
        );
        let exporter = Gateway::start(&(export + &dns.table())).await;
        let import = format!(
            "[importer]\nlisten = '127.0.0.2:0'\ndns_listen = '{dns_listen}'\nallow_from = ['127.0.0.1']\n\
             [imports.db]\ninvitation = 'peer.invite'\n"
        );
        let importer = exporter.start_invited(&["--export=db"], &import).await;
        importer.await_status("the link", is_linked).await;
        Self { exporter, importer, dns, _ports: ports }
    }

    /// The response code and the IP that the importer's DNS gives for `NAME.db.test`.
    async fn ask(&self, name: &str) -> (u8, Option<[u8; 4]>) {
        let header = [0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, name.len() as u8];
        let question = [&header, name.as_bytes(), b"\x02db\x04test\0\0\x01\0\x01"].concat();
        let (socket, mut answer) = (tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap(), Vec::new());
        let server = self.importer.folder.config()["importer"]["dns_listen"].as_str().unwrap().to_owned();
        socket.send_to(&question, server).await.unwrap();
        answer.reserve(512);
        tokio::time::timeout(std::time::Duration::from_secs(30), socket.recv_buf(&mut answer))
            .await
            .unwrap()
            .unwrap();
        (answer[3] & 15, answer.last_chunk().copied().filter(|_| answer[7] == 1))
    }
}

fn is_linked(importer: &Value) -> bool {
    importer["imports"][0]["exporters"][0]["session"].is_object()
}

#[tokio::test]
async fn an_importer_gives_addresses_to_the_names_that_its_exporter_would_dial() {
    const NXDOMAIN: u8 = 3;
    let tunnel = Tunnel::start().await;
    // Only ever data: nothing connects to it.
    tunnel.dns.set("pg.db.test", &["192.0.2.5"]);
    tunnel.dns.set("local.db.test", &["127.0.0.1"]);
    let (code, address) = tunnel.ask("pg").await;
    assert_eq!((code, &address.unwrap()[..2]), (0, &[198, 18][..]));
    assert_eq!(tunnel.ask("local").await, (NXDOMAIN, None));
    assert_eq!(tunnel.ask("absent").await, (NXDOMAIN, None));
}

#[tokio::test]
async fn both_ends_lack_only_the_rule_until_the_invitation_is_revoked() {
    let Tunnel { exporter, importer, .. } = &Tunnel::start().await;
    let [first, second] = [exporter, importer].map(|gateway| gateway.admin_address().to_string());
    let report = exporter.folder.run(&["status", "--json", "--admin", &first, "--admin", &second]).await;
    let gateways = serde_json::from_str::<Value>(&report.stdout).unwrap()["gateways"].take();
    let problems = [0, 1].map(|index| gateways[index]["problems"].as_array().unwrap().clone());
    assert_eq!((report.code, problems[0].len(), problems[1].len()), (Some(1), 0, 1), "{problems:?}");
    assert!(problems[1][0].as_str().unwrap().contains("redirect rule does not work"), "{problems:?}");

    let id = exporter.status().await["exports"][0]["importers"][0]["token_id"].take();
    exporter.folder.succeed(&["revoke", "--id", id.as_str().unwrap()]).await;
    exporter.refusal("link_revoked").await;
    assert!(importer.refusal("link_refused").await["detail"].as_str().unwrap().contains("is revoked"));
    assert!(!is_linked(&importer.status().await));
}

#[tokio::test]
async fn an_idle_exporter_behind_a_hub_stops_without_waiting_out_its_drain() {
    let ports = [0; 2].map(|_| Port::reserve(Port::ANY_ON_LOOPBACK).unwrap());
    let [listen, db] = ports.each_ref().map(Port::address);
    let hub =
        format!("[hub]\nlisten = '{listen}'\nadvertise = ['{listen}']\n[hub.sites.dc1.ports]\ndb = '{db}'\n");
    let hub = Gateway::start(&hub).await;
    let site = format!(
        "[links.public]\ninvitation = 'peer.invite'\n\
         [exports.db]\nhosts = ['192.0.2.5']\nports = [5432]\nlinks = ['public']\nadvertise = ['{db}']\n"
    );
    let mut exporter = hub.start_invited(&["dc1"], &site).await;
    let import = "[importer]\nlisten = '127.0.0.2:0'\nallow_from = ['127.0.0.1']\n\
                  [imports.db]\ninvitation = 'peer.invite'\n";
    let importer = exporter.start_invited(&["--export=db"], import).await;
    importer.await_status("the link", is_linked).await;

    exporter.signal(rustix::process::Signal::TERM);
    assert!(exporter.process.wait().await.unwrap().success());
    until("the last line", || !exporter.logged("stopped").is_empty()).await;
    assert!(!exporter.log().iter().any(|line| line.to_string().contains("drain_timeout")));
}
