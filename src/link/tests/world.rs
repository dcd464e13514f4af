//! A hub and its sites on loopback. Callers are in-memory pipes, and every site echoes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

use crate::config::{self, Invitation};
use crate::dial::Resolver;
use crate::keys::{Keys, SiteToken};
use crate::link::{Arrival, Hub, Site};
use crate::net::Stream;
use crate::secret::Secret;
use crate::telemetry::Refusals;

pub const PATIENCE: Duration = Duration::from_secs(60);
/// Only ever data.
pub const CALLER: &str = "198.51.100.7:4242";

pub async fn eventually(what: &str, condition: impl Fn() -> bool) {
    let deadline = tokio::time::Instant::now() + PATIENCE;
    while !condition() {
        assert!(tokio::time::Instant::now() < deadline, "still waiting for {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// Waits for a refusal, and returns its detail.
pub async fn refusal(refusals: &Refusals, reason: &str) -> String {
    let find = || refusals.recent().into_iter().find(|refusal| refusal.reason == reason);
    eventually(reason, || find().is_some()).await;
    find().unwrap().detail
}

pub fn new_keys() -> Arc<Keys> {
    Arc::new(Keys::generate().unwrap())
}

pub fn hub_config(sites: &[(&str, &[&str])]) -> Arc<config::Hub> {
    let unbound = SocketAddr::from(([127, 0, 0, 1], 0));
    let ports = |targets: &[&str]| targets.iter().map(|&target| (target.into(), unbound)).collect();
    Arc::new(config::Hub {
        listen: unbound,
        advertise: Vec::new(),
        proxy_protocol_from: Default::default(),
        sites: sites.iter().map(|&(site, targets)| (site.into(), ports(targets))).collect(),
    })
}

pub struct TestHub {
    pub hub: Arc<Hub>,
    pub keys: Arc<Keys>,
    pub address: SocketAddr,
    pub refusals: Refusals,
}

impl TestHub {
    pub const SITES: &[(&str, &[&str])] = &[("dc1", &["prod", "pg", "unserved"]), ("dc2", &["prod"])];

    pub async fn start(keys: &Arc<Keys>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, refusals) = (listener.local_addr().unwrap(), Refusals::default());
        let config = hub_config(Self::SITES);
        let tls = Hub::server_config(&config, keys).unwrap();
        let hub = Hub::start(&config, tls, keys.clone(), Arc::default(), refusals.clone());
        let serving = hub.clone();
        tokio::spawn(async move {
            while let Ok((socket, peer)) = listener.accept().await {
                let hub = serving.clone();
                tokio::spawn(async move { hub.serve_link(Stream::Tcp(socket), peer, PATIENCE, || {}).await });
            }
        });
        Self { hub, keys: keys.clone(), address, refusals }
    }

    pub fn reconfigure(&self, sites: &[(&str, &[&str])], revoked: &[&str]) {
        let config = hub_config(sites);
        self.hub.apply(
            &config,
            Hub::server_config(&config, &self.keys).unwrap(),
            self.keys.clone(),
            crate::access::Access::revoking(revoked),
        );
    }

    /// The token's id is `id-SITE`.
    pub fn invite(&self, site: &str) -> config::Link {
        let token = self.keys.sign(&SiteToken { id: format!("id-{site}"), site: site.into() }).unwrap();
        let invitation = Invitation {
            name: site.into(),
            addresses: vec![self.address.into()],
            ca_pem: self.keys.ca_pem().into(),
            token: Secret::new(token),
        };
        config::Link { name: "public".into(), invitation, proxy: None }
    }

    pub async fn await_links(&self, count: usize) {
        let links = || self.hub.status().sites.iter().map(|site| site.links.len()).sum::<usize>();
        eventually("the hub's links", || links() == count).await;
    }

    /// Returns the site's greeting and the stream, or `None` if the hub closes the caller.
    pub async fn call(&self, site: &'static str, target: &'static str) -> Option<(String, DuplexStream)> {
        let (hub, (mut near, far)) = (self.hub.clone(), tokio::io::duplex(1 << 16));
        let (far, peer) = (Stream::Other(Box::new(far)), CALLER.parse().unwrap());
        tokio::spawn(async move { hub.serve_caller(site, target, far, peer).await });
        let mut greeting = vec![0; near.read_u8().await.ok()?.into()];
        near.read_exact(&mut greeting).await.unwrap();
        Some((String::from_utf8(greeting).unwrap(), near))
    }

    /// The name of the replica of `dc1` that takes a new caller.
    pub async fn answerer(&self) -> Option<String> {
        Some(self.call("dc1", "prod").await?.0.split(' ').next()?.to_owned())
    }
}

pub struct TestSite {
    pub site: Site,
    pub refusals: Refusals,
}

impl TestSite {
    /// Greets each caller with `REPLICA LINK TARGET PEER`, and declines the target `unserved`. Like
    /// a service, `prod` is also declined when its hub is draining and there is another.
    pub fn start(replica: &'static str, link: config::Link) -> Self {
        let deliver = move |Arrival { link, target, peer, mut stream, hub }| {
            if target != "unserved" && !(target == "prod" && hub.is_replaced()) {
                let greeting = format!("{replica} {link} {target} {peer}");
                tokio::spawn(async move {
                    stream.write_all(&[&[greeting.len() as u8], greeting.as_bytes()].concat()).await?;
                    let (mut reader, mut writer) = tokio::io::split(stream);
                    tokio::io::copy(&mut reader, &mut writer).await?;
                    writer.shutdown().await
                });
            }
        };
        let refusals = Refusals::default();
        let tls = crate::link::client_config(&link.invitation.ca_pem).unwrap();
        let site = Site::start(Arc::new(link), tls, resolver(), refusals.clone(), Arc::new(deliver));
        Self { site, refusals }
    }
}

/// Never asked: these tests name hubs by IP, or leave names to a proxy.
pub fn resolver() -> Resolver {
    Resolver::new(&[([127, 0, 0, 1], 1).into()])
}

pub async fn echoes(stream: &mut DuplexStream) -> bool {
    stream.write_u8(7).await.is_ok() && stream.read_u8().await.is_ok_and(|byte| byte == 7)
}

pub async fn assert_closed(mut stream: DuplexStream) {
    assert!(tokio::time::timeout(PATIENCE, stream.read_u8()).await.unwrap().is_err());
}

/// A way to `to`, which holds its connections open but passes nothing once `silence` is cancelled.
pub async fn cable(to: SocketAddr, silence: CancellationToken) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let (mut far, silence) = (TcpStream::connect(to).await.unwrap(), silence.clone());
            tokio::spawn(async move {
                if silence
                    .run_until_cancelled(tokio::io::copy_bidirectional(&mut near, &mut far))
                    .await
                    .is_none()
                {
                    std::future::pending().await
                }
            });
        }
    });
    address
}
