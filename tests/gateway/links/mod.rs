//! Hubs and sites as processes.

mod operating;
mod replicas;
mod traffic;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream};

use crate::harness::*;

/// Where a hub listens for the targets of `dc1`.
const PROD: &str = "127.0.0.2:0";
const PG: &str = "127.0.0.3:0";
const LINKED: &str = "links = [\"public\"]";
/// Consumers ask for their own discharges, so that those cross the link too.
const PASSING_ON: &str = "links = [\"public\"]\nrenew = false";
const PATIENCE: Duration = Duration::from_secs(30);

/// A hub, and a site `dc1` that has the controller `prod` and the service `pg` only behind its link.
struct Federation {
    hub: Gateway,
    site: Gateway,
    offerer: Offerer,
    _workload: Server,
    /// All that a consumer can reach: the hub.
    routes: Routes,
    _hub_port: Port,
}

impl Federation {
    async fn start() -> Self {
        let (port, offerer, workload) = (reserve(), offerer(1), workload());
        let hub = Gateway::start(&hub_table(&port, &[port.address().to_string()])).await;
        let site = Gateway::start_in(site_of(&hub, "dc1", &targets(&offerer, &workload)).await, "info").await;
        await_links(&hub, 1).await;
        let routes = Routes::default();
        routes.add("prod.test:17070", hub.bound(PROD).unwrap());
        Self { hub, site, offerer, _workload: workload, routes, _hub_port: port }
    }

    async fn relate(&self, consumer: &Consumer) -> (Saas, Relation) {
        relate(&self.offerer, consumer, &self.site.folder.grant("prod", OFFER_URL, &[]).await).await
    }

    /// A connection to the service, or `None` if it is closed before the greeting.
    async fn call_from(&self, source: &str) -> Option<TcpStream> {
        call(source, self.hub.bound(PG).unwrap()).await
    }
}

fn reserve() -> Port {
    Port::reserve(Port::ANY_ON_LOOPBACK).unwrap()
}

fn workload() -> Server {
    Server::workload(Port::ANY_ON_LOOPBACK, "hello").unwrap()
}

fn hub_table(listen: &Port, advertise: &[String]) -> String {
    format!(
        "[hub]\nlisten = \"{}\"\nadvertise = {advertise:?}\n\
         [hub.sites.dc1.ports]\nprod = \"{PROD}\"\npg = \"{PG}\"\n",
        listen.address()
    )
}

fn targets(offerer: &Offerer, workload: &Server) -> String {
    let service = format!(
        "[services.pg]\ntargets = [\"{}\"]\nadvertise = \"pg.test:5432\"\n\
         allow_from = [\"127.0.0.0/8\"]\n{LINKED}\n",
        workload.address()
    );
    controller("prod", offerer, PASSING_ON) + &service
}

/// A site's folder, ready to run. `config` may start with more keys of `[links.public]`.
async fn site_of(hub: &Gateway, name: &str, config: &str) -> Folder {
    let folder = Folder::empty();
    let invitation = folder.path("public.invite");
    hub.folder.succeed(&["invite", name, "--output", invitation.to_str().unwrap()]).await;
    folder.configure(&format!("[links.public]\ninvitation = \"public.invite\"\n{config}"));
    folder.succeed(&["init"]).await;
    folder
}

async fn await_status(gateway: &Gateway, what: &str, condition: impl Fn(&Value) -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition(&gateway.status().await) {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

async fn await_links(hub: &Gateway, count: usize) {
    let links = |site: &Value| {
        site["links"].as_array().unwrap().iter().filter(|link| link["responsive"] == true).count()
    };
    let total = |status: &Value| status["hub"]["sites"].as_array().unwrap().iter().map(links).sum::<usize>();
    await_status(hub, "the hub's links", |status| total(status) == count).await;
}

async fn call(source: &str, address: SocketAddr) -> Option<TcpStream> {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(SocketAddr::new(source.parse().unwrap(), 0)).unwrap();
    let (mut stream, mut greeting) = (socket.connect(address).await.ok()?, String::new());
    BufReader::new(&mut stream).read_line(&mut greeting).await.ok()?;
    (greeting.trim() == "hello").then_some(stream)
}

async fn assert_echoes(stream: &mut TcpStream) {
    stream.write_u8(7).await.unwrap();
    assert_eq!(stream.read_u8().await.unwrap(), 7);
}

async fn assert_reset(mut stream: TcpStream) {
    let outcome = tokio::time::timeout(PATIENCE, stream.read_u8()).await.unwrap();
    assert_eq!(outcome.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
}
