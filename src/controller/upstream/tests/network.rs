//! Controller nodes behind links that can be slow, cut or dead, all in memory.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, SinkExt, StreamExt};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{
    AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, DuplexStream,
};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_tungstenite::tungstenite::Message;

use super::{UUID, address};
use crate::config::{Controller, Health};
use crate::controller::upstream::{CandidateStatus, Lease, Upstream};
use crate::dial::{Patience, Resolver};
use crate::juju::address::Server;
use crate::juju::client::{Client, Credentials};
use crate::keys::{Keys, tls};
use crate::net::Stream;

pub const HEDGE: Duration = Duration::from_millis(250);
const CONSUMERS_BUDGET: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Link {
    #[default]
    Up,
    /// Established connections go on.
    Refusing,
    /// Accepts, and never speaks.
    Hanging,
    /// Bytes wait until it is back, as they do in TCP.
    Dropping,
}

#[derive(Clone, Default)]
pub struct Node {
    pub link: Link,
    pub round_trip: Duration,
    /// How long every reply takes.
    pub slowness: Duration,
    /// Handshakes take this long each, in one queue with the replies.
    pub handshake_work: Duration,
    pub busy_until: Option<Instant>,
    /// Of the answer to a POST, if not 200.
    pub status: Option<u16>,
    pub requests: usize,
    /// Those that carried a POST, and that the gateway has not closed.
    pub http_connections: usize,
    pub fails_logins: bool,
    pub uuid: Option<&'static str>,
    pub servers: Vec<&'static str>,
    pub public_dns_address: Option<&'static str>,
    /// Connections up to this number are silently dead, as after a NAT device has forgotten them.
    pub forgotten: usize,
    /// Connections up to this number are closed.
    pub closed: usize,
    pub dials: usize,
    pub logins: usize,
}

type Nodes = Arc<Mutex<BTreeMap<SocketAddr, watch::Sender<Node>>>>;

/// Every address has a working node until a test says otherwise.
pub struct World {
    nodes: Nodes,
    keys: Arc<Keys>,
    pub state_dir: TempDir,
}

impl World {
    pub fn new() -> Self {
        // Every task runs on this thread, so this fixes the jitter.
        fastrand::seed(17070);

        let keys = Arc::new(Keys::generate().unwrap());
        Self { nodes: Nodes::default(), keys, state_dir: TempDir::new().unwrap() }
    }

    pub fn edit(&self, ip: &str, change: impl FnOnce(&mut Node)) {
        node_at(&self.nodes, (ip.parse::<std::net::IpAddr>().unwrap(), 17070).into()).send_modify(change);
    }

    pub fn set_link(&self, ip: &str, link: Link) {
        self.edit(ip, |node| node.link = link);
    }

    pub fn node(&self, ip: &str) -> Node {
        let mut copy = Node::default();
        self.edit(ip, |node| copy = node.clone());
        copy
    }

    pub fn controller(&self, addresses: &[&str]) -> Controller {
        Controller { ca_cert: tls::pinned(self.keys.ca_pem()).unwrap(), ..super::controller(addresses) }
    }

    pub fn start(&self, addresses: &[&str]) -> Arc<Upstream> {
        self.start_with(self.controller(addresses))
    }

    pub fn start_with(&self, controller: Controller) -> Arc<Upstream> {
        let (nodes, acceptor) =
            (self.nodes.clone(), TlsAcceptor::from(tls::server_config(&self.keys, &[]).unwrap()));
        let network = Arc::new(move |address| connect(node_at(&nodes, address), acceptor.clone()).boxed());
        let tls = tls::client_config(&controller.ca_cert).unwrap();
        Upstream::start_on(
            crate::dial::Dialer::new(&resolver(), None).on(network),
            controller.into(),
            tls,
            Health::default(),
            resolver(),
            self.state_dir.path(),
        )
    }

    pub fn reload(&self, upstream: &Upstream, controller: Controller) {
        let tls = tls::client_config(&controller.ca_cert).unwrap();
        upstream.reconfigure(controller.into(), tls, Health::default(), resolver(), self.state_dir.path());
    }
}

/// Never asked: these tests use no names.
fn resolver() -> Resolver {
    Resolver::new(&[([127, 0, 0, 1], 0).into()])
}

/// Logs in as a consumer does, within its budget.
pub async fn log_in(upstream: &Upstream) -> Result<Lease, String> {
    let upgrade = |stream| async { Client::open(stream, "gw.test", "/api").await.map_err(io::Error::other) };
    let attempt = async {
        let (mut client, lease) =
            upstream.open(HEDGE, Patience::Hurried, upgrade).await.map_err(|error| error.to_string())?;
        client.login(&Credentials::Anonymous).await.map_err(|error| error.to_string())?;
        Ok(lease)
    };
    timeout(CONSUMERS_BUDGET, attempt).await.map_err(|_| "out of time")?
}

/// Where a new connection goes.
pub async fn landing(upstream: &Upstream) -> String {
    log_in(upstream).await.unwrap().address().host.to_string()
}

pub fn is_lost(lease: &Lease) -> bool {
    lease.lost().now_or_never().is_some()
}

pub fn candidate(upstream: &Upstream, ip: &str) -> Option<CandidateStatus> {
    upstream.status().candidates.into_iter().find(|candidate| candidate.address == address(ip).to_string())
}

pub async fn pass(seconds: f64) {
    sleep(Duration::from_secs_f64(seconds)).await;
}

fn node_at(nodes: &Nodes, address: SocketAddr) -> watch::Sender<Node> {
    nodes.lock().entry(address).or_default().clone()
}

async fn connect(node: watch::Sender<Node>, acceptor: TlsAcceptor) -> io::Result<Stream> {
    node.send_modify(|node| node.dials += 1);
    let number = node.borrow().dials;
    let at_first = node.subscribe().wait_for(|node| node.link != Link::Dropping).await.unwrap().clone();
    sleep(at_first.round_trip).await;
    if at_first.link == Link::Refusing {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    let ((near, near_wire), (far_wire, far)) = (tokio::io::duplex(1 << 16), tokio::io::duplex(1 << 16));
    let ((near_out, near_in), (far_out, far_in)) = (tokio::io::split(near_wire), tokio::io::split(far_wire));
    tokio::spawn(carry(near_out, far_in, node.subscribe(), number));
    tokio::spawn(carry(far_out, near_in, node.subscribe(), number));
    tokio::spawn(async move {
        let mut closing = node.subscribe();
        tokio::select! {
            _ = serve(far, acceptor, node), if at_first.link == Link::Up => {}
            _ = closing.wait_for(|node| node.closed >= number) => {}
        }
    });
    Ok(Stream::Other(Box::new(near)))
}

async fn carry(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut node: watch::Receiver<Node>,
    number: usize,
) {
    let (sender, mut wire) = mpsc::unbounded_channel();
    let delay = node.borrow().round_trip / 2;
    let read = async move {
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = from.read(&mut buffer).await {
            let _ = sender.send((Instant::now() + delay, buffer[..count].to_vec()));
        }
    };
    let write = async {
        while let Some((due, bytes)) = wire.recv().await {
            sleep_until(due).await;
            let _ = node.wait_for(|node| node.link != Link::Dropping && node.forgotten < number).await;
            let _ = to.write_all(&bytes).await;
        }
        let _ = to.shutdown().await;
    };
    tokio::join!(read, write);
}

async fn serve(stream: DuplexStream, acceptor: TlsAcceptor, node: watch::Sender<Node>) -> Option<()> {
    let mut stream = BufReader::new(stream);
    stream.fill_buf().await.ok()?.first()?;
    let cost = node.borrow().handshake_work;
    work(&node, cost).await;
    let mut stream = BufReader::new(acceptor.accept(stream).await.ok()?);
    if stream.fill_buf().await.ok()?.starts_with(b"POST") {
        node.send_modify(|node| node.http_connections += 1);
        while serve_post(&mut stream, &node).await.is_some() {}
        node.send_modify(|node| node.http_connections -= 1);
        return None;
    }
    let mut socket = tokio_tungstenite::accept_async(stream).await.ok()?;
    let mut replies = futures_util::stream::FuturesUnordered::new();
    loop {
        tokio::select! {
            message = socket.next() => {
                replies.push(answer(serde_json::from_slice(&message?.ok()?.into_data()).ok()?, &node));
            }
            Some(reply) = replies.next() => socket.send(Message::text(reply.to_string())).await.ok()?,
        }
    }
}

async fn work(node: &watch::Sender<Node>, cost: Duration) {
    let done = node.borrow().busy_until.map_or(Instant::now(), |until| until.max(Instant::now())) + cost;
    if done > Instant::now() {
        node.send_modify(|node| node.busy_until = Some(done));
        sleep_until(done).await;
    }
}

async fn serve_post(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    shared: &watch::Sender<Node>,
) -> Option<()> {
    stream.read(&mut [0; 1024]).await.ok().filter(|&length| length > 0)?;
    shared.send_modify(|node| node.requests += 1);
    let node = shared.borrow().clone();
    sleep(node.slowness).await;
    let response = format!("HTTP/1.1 {} \r\ncontent-length: 0\r\n\r\n", node.status.unwrap_or(200));
    stream.write_all(response.as_bytes()).await.ok()
}

async fn answer(request: Value, shared: &watch::Sender<Node>) -> Value {
    let (id, method, node) =
        (&request["request-id"], request["request"].as_str().unwrap(), shared.borrow().clone());
    shared.send_modify(|node| node.logins += usize::from(method == "Login"));
    work(shared, Duration::ZERO).await;
    sleep(node.slowness).await;
    let listed = |node: &Node| -> Vec<String> {
        node.public_dns_address.iter().chain(&node.servers).map(|text| address(text).to_string()).collect()
    };
    let response = match method {
        "Login" if node.fails_logins => return json!({"request-id": id, "error": "upgrade in progress"}),
        "Login" => json!({
            "controller-tag": format!("controller-{}", node.uuid.unwrap_or(UUID)),
            "servers": node.servers.iter().map(|text| [Server::from(&address(text))]).collect::<Vec<_>>(),
        }),
        "WatchControllerInfo" => json!({"results": [{"NotifyWatcherId": "1"}]}),
        "ControllerInfo" => json!({"results": [{"addresses": listed(&node)}]}),
        "Next" => {
            let _ = shared.subscribe().wait_for(|now| listed(now) != listed(&node)).await;
            json!({})
        }
        _ => json!({}),
    };
    json!({"request-id": id, "response": response})
}
