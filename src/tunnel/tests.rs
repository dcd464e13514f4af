//! An exporter and an importer in one process. Workloads and DNS are on loopback, which the export is told to dial.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hickory_resolver::proto::op::{Message, Query, ResponseCode};
use hickory_resolver::proto::rr::{Name, RData, RecordType};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::Instant;

use super::*;
use crate::access::Access;
use crate::config::{self, Config, ExportInvitation, Invitation};
use crate::dial::Resolver;
use crate::dial::name_server::name_server;
use crate::keys::{ExportToken, Keys, SiteToken, tls};
use crate::link::{LinkContext, LinkPort, Roles};
use crate::net::{Capacity, Networks, Origin, Stream};
use crate::secret::Secret;
use crate::sim::eventually;
use crate::telemetry::Refusals;

const UNIT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 4242);
const ALL_HOSTS: &str = r#"["*.db.test", "*.endpoints", "127.0.0.0/24"]"#;

struct Clouds {
    folder: TempDir,
    keys: Arc<Keys>,
    dns: SocketAddr,
    /// Of a workload that echoes.
    port: u16,
    export: Arc<Export>,
    import: Arc<Import>,
    importer: Arc<Importer>,
    refusals: Refusals,
}

fn reconfigure(
    (running, context): (Option<Arc<Export>>, &LinkContext),
    folder: &TempDir,
    keys: &Arc<Keys>,
    dns: SocketAddr,
    hosts: &str,
    port: u16,
    revoked: &str,
) -> Arc<Export> {
    let text = format!(
        "revoked_ids = [{revoked}]\n[exports.db]\nhosts = {hosts}\nports = [{port}]\nsearch = [\"db.test\"]\n\
         advertise = [\"gw.example.com:17071\"]\nlisten = \"127.0.0.1:0\"\n"
    );
    let config = parse(folder, &text);
    let mut policy = Policy::new(config.exports["db"].clone(), &config, Resolver::new(&[dns]));
    policy.never = Networks(vec!["127.0.0.9/32".parse().unwrap()]);
    let capacity = Capacity { total: 100, per_source: 100, strangers: 100 };
    let settings =
        ExportSettings { policy, capacity, slots: Default::default(), forwards: Default::default() };
    Export::reconfigure(running, settings, keys, &Access::listed(&config), context)
}

fn parse(folder: &TempDir, text: &str) -> Config {
    config::parse(text, &folder.path().join("gateway.toml")).unwrap()
}

async fn echo() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            tokio::spawn(async move {
                let (mut reader, mut writer) = socket.split();
                let _ = tokio::io::copy(&mut reader, &mut writer).await;
                let _ = writer.write_all(b" and goodbye").await;
            });
        }
    });
    port
}

impl Clouds {
    async fn start() -> Self {
        let clouds = Self::with_token(|keys| {
            keys.sign(&ExportToken { id: "1d".into(), export: "db".into() }).unwrap()
        })
        .await;
        clouds.await_link(true).await;
        clouds
    }

    async fn with_token(token: impl Fn(&Keys) -> String) -> Self {
        let (folder, keys) = (tempfile::tempdir().unwrap(), Arc::new(Keys::generate().unwrap()));
        let dns = name_server(Duration::ZERO, |name| {
            Some(match name {
                // As a cluster's DNS does with a short name, when it has no upstream.
                "k-0.endpoints." => return None,
                "pg.db.test." | "mongo.db.test." | "k-0.endpoints.db.test." | "unlisted.test." => {
                    Ok([127, 0, 0, 1])
                }
                "db.test." => Ok([192, 0, 2, 7]),
                "never.db.test." => Ok([127, 0, 0, 9]),
                "broken.db.test." => Err(ResponseCode::ServFail),
                _ => Err(ResponseCode::NXDomain),
            })
        });
        let (dns, port, refusals) = (dns.await, echo().await, Refusals::default());
        let context = LinkContext { refusals: refusals.clone(), ..LinkContext::default() };
        let export = reconfigure((None, &context), &folder, &keys, dns, ALL_HOSTS, port, "");
        let destinations = export.status().destinations;

        let listener = TcpListener::bind("127.0.1.1:0").await.unwrap();
        let addresses = vec![listener.local_addr().unwrap().into()];
        let acceptors = BTreeMap::from([("db".into(), export.acceptor.clone())]);
        let entrance = Arc::new(LinkPort {
            roles: Roles::TUNNEL,
            tls: tls::server_config(&keys, &[]).unwrap(),
            keys: keys.clone(),
            acceptors,
        });
        tokio::spawn(async move {
            while let Ok((socket, peer)) = listener.accept().await {
                let (entrance, deadline) = (entrance.clone(), Instant::now() + Duration::from_secs(60));
                tokio::spawn(async move {
                    entrance.serve(Stream::Tcp(socket), &Origin { peer, link: None }, deadline, || {}).await
                });
            }
        });

        let invitation = Invitation {
            name: "db".into(),
            addresses,
            ca_pem: keys.ca_pem().into(),
            token: Secret::new(token(&keys)),
        };
        std::fs::write(
            folder.path().join("db.invite"),
            ExportInvitation { invitation, destinations }.render(),
        )
        .unwrap();
        let config = parse(
            &folder,
            &format!(
                "[importer]\nlisten = '127.0.0.2:0'\ndns_listen = '127.0.0.3:0'\nallow_from = ['127.0.0.1']\n\
             [imports.db]\ninvitation = 'db.invite'\n[dns]\nservers = ['{dns}']\n"
            ),
        );
        let tls = crate::link::client_config(keys.ca_pem()).unwrap();
        let import = Import::start(config.imports["db"].link.clone(), tls, &Resolver::new(&[dns]), &context);
        let imports = BTreeMap::from([("db".into(), import.clone())]);
        let importer =
            Importer::reconfigure(None, config.importer.clone().unwrap(), &config, &imports, &refusals);
        Self { folder, keys, dns, port, export, import, importer, refusals }
    }

    async fn await_link(&self, is_up: bool) {
        let has_settled = || {
            self.import.status(&Default::default()).exporters.iter().any(|link| link.session.is_some())
                == is_up
                && self.export.status().importers.is_empty() != is_up
        };
        eventually("the link", || has_settled().then_some(())).await.unwrap();
    }

    fn reload(&self, hosts: &str, revoked: &str) {
        reconfigure(
            (Some(self.export.clone()), &LinkContext::default()),
            &self.folder,
            &self.keys,
            self.dns,
            hosts,
            self.port,
            revoked,
        );
    }

    async fn ask_from(&self, source: IpAddr, name: &str) -> Result<IpAddr, ResponseCode> {
        let question = Query::query(Name::from_ascii(name).unwrap(), RecordType::A);
        let reply = self
            .importer
            .reply_to(&Message::query().add_query(question).to_vec().unwrap(), source, true)
            .await;
        let reply = Message::from_vec(&reply.unwrap()).unwrap();
        match reply.answers.first().map(|record| &record.data) {
            Some(RData::A(address)) => Ok(address.0.into()),
            _ => Err(reply.metadata.response_code),
        }
    }

    async fn ask(&self, name: &str) -> Result<IpAddr, ResponseCode> {
        self.ask_from(UNIT.ip(), name).await
    }

    /// As if the redirect rule had sent it. `destination` itself is never dialled.
    async fn connect(&self, destination: IpAddr, port: u16) -> std::io::Result<TcpStream> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let mut unit = TcpStream::connect(listener.local_addr()?).await?;
        let (socket, importer) = (listener.accept().await?.0, self.importer.clone());
        tokio::spawn(
            async move { importer.forward(Stream::Tcp(socket), UNIT, (destination, port).into()).await },
        );
        echoes(&mut unit).await.map(|()| unit)
    }

    async fn open(&self, name: &str) -> TcpStream {
        self.connect(self.ask(name).await.unwrap(), self.port).await.unwrap()
    }

    fn has_refused(&self, reason: &str) -> bool {
        self.refusals.recent().iter().any(|refusal| refusal.reason == reason)
    }
}

async fn echoes(unit: &mut TcpStream) -> std::io::Result<()> {
    unit.write_u8(7).await?;
    unit.read_u8().await.map(|byte| assert_eq!(byte, 7))
}

async fn ending(unit: &mut TcpStream) -> ErrorKind {
    unit.read_u8().await.unwrap_err().kind()
}

#[tokio::test]
async fn a_name_a_searched_name_and_an_ip_reach_the_workload_and_half_close() {
    let clouds = Clouds::start().await;
    let by_ip = clouds.connect(Ipv4Addr::LOCALHOST.into(), clouds.port).await.unwrap();
    for mut unit in [clouds.open("PG.db.test.").await, clouds.open("k-0.endpoints.").await, by_ip] {
        unit.write_all(b"hello").await.unwrap();
        unit.shutdown().await.unwrap();
        let mut heard = String::new();
        unit.read_to_string(&mut heard).await.unwrap();
        assert_eq!(heard, "hello and goodbye");
    }
    assert_eq!(clouds.export.status().totals.streams_total, 3);
}

#[tokio::test]
async fn dns_answers_only_for_what_the_exporter_would_dial() {
    let clouds = Clouds::start().await;
    for (name, code) in [
        ("absent.db.test.", ResponseCode::NXDomain),
        ("never.db.test.", ResponseCode::NXDomain),
        ("broken.db.test.", ResponseCode::ServFail),
        ("unlisted.test.", ResponseCode::Refused),
        ("test.", ResponseCode::Refused),
    ] {
        assert_eq!(clouds.ask(name).await, Err(code), "{name}");
    }
    assert_eq!(clouds.ask_from([127, 0, 0, 5].into(), "pg.db.test.").await, Err(ResponseCode::Refused));
    assert_eq!(clouds.importer.status().names, 0);
    assert_ne!(clouds.ask("pg.db.test.").await.unwrap(), clouds.ask("mongo.db.test.").await.unwrap());
}

#[tokio::test]
async fn a_name_that_only_shares_an_imported_zone_resolves_as_it_did_before() {
    let clouds = Clouds::start().await;
    assert_eq!(clouds.ask("DB.test.").await, Ok([192, 0, 2, 7].into()));
    assert_eq!(clouds.ask("endpoints.").await, Err(ResponseCode::NXDomain));
    assert_eq!(clouds.ask_from([127, 0, 0, 5].into(), "db.test.").await, Err(ResponseCode::Refused));
}

#[tokio::test]
async fn the_exporter_alone_decides_what_is_dialled() {
    let clouds = Clouds::start().await;
    let (address, unlisted_port) = (clouds.ask("pg.db.test.").await.unwrap(), echo().await);
    assert!(clouds.connect(address, unlisted_port).await.is_err() && clouds.has_refused("not_exported"));
    assert!(
        clouds.connect([127, 0, 0, 9].into(), clouds.port).await.is_err() && clouds.has_refused("no_target")
    );
    // An importer that ignores its own list gets no further.
    let unlisted = crate::net::HostPort::parse("unlisted.test", Some(clouds.port)).unwrap();
    assert!(clouds.import.connect(&unlisted, UNIT).await.is_err());
    // The pool's first address is given to no name.
    assert!(
        clouds.connect([198, 18, 0, 0].into(), clouds.port).await.is_err()
            && clouds.has_refused("not_imported")
    );
}

#[tokio::test]
async fn a_narrower_export_resets_what_it_forbids_and_a_revocation_the_rest() {
    let clouds = Clouds::start().await;
    let (mut pg, mut mongo) = (clouds.open("pg.db.test.").await, clouds.open("mongo.db.test.").await);
    let known = clouds.ask("pg.db.test.").await;

    clouds.reload(r#"["pg.db.test"]"#, r#""aa""#);
    assert_eq!(ending(&mut mongo).await, ErrorKind::ConnectionReset);
    assert_eq!(clouds.ask("mongo.db.test.").await, Err(ResponseCode::NXDomain));
    echoes(&mut pg).await.unwrap();

    clouds.reload(ALL_HOSTS, r#""1d""#);
    assert_eq!(ending(&mut pg).await, ErrorKind::ConnectionReset);
    clouds.await_link(false).await;
    assert_eq!(clouds.ask("pg.db.test.").await, known);
    assert_eq!(clouds.ask("k-0.endpoints.").await, Err(ResponseCode::ServFail));
}

#[tokio::test]
async fn a_stream_that_waited_for_a_new_link_is_served() {
    for _ in 0..20 {
        let clouds = Clouds::with_token(|keys| {
            keys.sign(&ExportToken { id: "1d".into(), export: "db".into() }).unwrap()
        })
        .await;
        let asked = probe::Probe::parse("127.0.0.1").unwrap();
        assert_eq!(clouds.import.probe(&asked, Duration::from_secs(60)).await.outcome, probe::Outcome::Found);
    }
}

#[tokio::test]
async fn a_sites_token_or_another_exports_makes_no_link() {
    let site =
        Clouds::with_token(|keys| keys.sign(&SiteToken { id: "1d".into(), site: "db".into() }).unwrap())
            .await;
    let other =
        Clouds::with_token(|keys| keys.sign(&ExportToken { id: "1d".into(), export: "cos".into() }).unwrap())
            .await;
    for (clouds, words) in [(site, "invite --export"), (other, "there is no export cos")] {
        let error =
            eventually("the refusal", || clouds.import.status(&Default::default()).exporters.pop()?.error)
                .await
                .unwrap();
        assert!(error.starts_with("the exporter refused the link") && error.contains(words), "{error}");
    }
}

#[test]
fn this_machine_and_never_spaces_are_not_dialled_whatever_is_exported() {
    let folder = tempfile::tempdir().unwrap();
    let config = parse(
        &folder,
        r#"
        [exports.all]
        hosts = ["0.0.0.0/0", "::/0"]
        ports = ["1-65535"]
        advertise = ["gw.example.com:17071"]
        listen = "127.0.0.1:0"
        [controllers.prod]
        uuid = "3c5f2d1e-8a4b-4c6d-9e0f-1a2b3c4d5e6f"
        addresses = ["192.0.2.1:17070"]
        ca_cert = "system"
        advertise = ["gw.example.com:17070"]
        listen = "127.0.0.2:0"
        spaces.storage = { cidrs = ["10.9.0.0/16"], use = "never" }
        "#,
    );
    let policy = Policy::new(config.exports["all"].clone(), &config, Resolver::new(&[UNIT]));
    for ip in [
        "127.0.0.2",
        "::1",
        "::ffff:127.0.0.1",
        "0.0.0.0",
        "0.1.2.3",
        "169.254.1.1",
        "fe80::1",
        "224.0.0.1",
        "255.255.255.255",
        "10.9.0.1",
    ] {
        assert!(!policy.may_dial(ip.parse().unwrap()), "{ip}");
    }
    assert!(policy.may_dial([10, 8, 0, 1].into()));
}

#[tokio::test]
async fn an_importer_hears_an_exports_names_and_ports_and_each_change_of_them() {
    let clouds = Clouds::start().await;
    let (listings, mut heard) = tokio::sync::watch::channel(None);
    let imported = clouds.export.status().destinations;
    let follow = cluster::Listing::follow(&clouds.import, &imported, |it| _ = listings.send_replace(it));
    let check = async {
        let first = heard.wait_for(Option::is_some).await.unwrap().clone().unwrap();
        assert_eq!((first.names.len(), first.unlisted.len(), &first.ports), (0, 2, &imported.ports));
        let running = (Some(clouds.export.clone()), &LinkContext::default());
        reconfigure(running, &clouds.folder, &clouds.keys, clouds.dns, r#"["pg.db.test"]"#, clouds.port, "");
        heard.wait_for(|it| it.as_ref().is_some_and(|it| it.names.contains("pg.db.test"))).await.unwrap();
    };
    tokio::select! {
        () = follow => unreachable!(),
        outcome = tokio::time::timeout(Duration::from_secs(30), check) => outcome.unwrap(),
    }
}

#[tokio::test]
async fn an_exporter_that_is_stopping_declines_no_stream_so_that_it_waits_for_the_next_link() {
    let clouds = Clouds::start().await;
    clouds.export.stop_answering();
    clouds.export.close();
    let target = SocketAddr::from(([127, 0, 0, 1], clouds.port)).into();
    let mut connect = Box::pin(clouds.import.connect(&target, UNIT));
    assert!(tokio::time::timeout(Duration::from_millis(300), &mut connect).await.is_err());
    clouds.export.acceptor.close();
    assert_eq!(connect.await.err().unwrap().reason, crate::telemetry::Reason::LinkDown);
}
