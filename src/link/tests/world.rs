//! A hub and its sites on loopback. Callers are in-memory pipes, and every site echoes.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

use crate::access::Access;
use crate::config::{self, Invitation, Name};
use crate::dial::Resolver;
use crate::keys::{Keys, SiteToken, tls};
use crate::link::{Arrival, HubSite, LinkContext, LinkDialer, LinkPort, Roles, SiteStatus};
use crate::net::{Origin, Stream};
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

/// What one generation of a hub has.
pub struct Hub {
    pub port: LinkPort,
    pub sites: BTreeMap<Name, Arc<HubSite>>,
}

pub struct TestHub {
    current: Arc<Mutex<Option<Arc<Hub>>>>,
    pub keys: Arc<Keys>,
    pub address: SocketAddr,
    pub refusals: Refusals,
}

impl TestHub {
    pub const SITES: &[(&str, &[&str])] = &[("dc1", &["prod", "pg", "unserved"]), ("dc2", &["prod"])];

    pub async fn start(keys: &Arc<Keys>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, (current, refusals)) = (listener.local_addr().unwrap(), Default::default());
        let hub = Self { current, keys: keys.clone(), address, refusals };
        hub.reconfigure(Self::SITES, &[]);
        let (current, context) = (hub.current.clone(), hub.context());
        tokio::spawn(async move {
            while let Ok((socket, peer)) = listener.accept().await {
                let (hub, context) = (current.lock().clone().unwrap(), context.clone());
                tokio::spawn(async move {
                    let (origin, deadline) =
                        (Origin { peer, link: None }, tokio::time::Instant::now() + PATIENCE);
                    let outcome = hub.port.serve(Stream::Tcp(socket), &origin, deadline, || {}).await;
                    outcome.unwrap_or_else(|refusal| context.refuse("hub", &refusal, peer));
                });
            }
        });
        hub
    }

    fn context(&self) -> LinkContext {
        LinkContext { refusals: self.refusals.clone(), ..LinkContext::default() }
    }

    pub fn current(&self) -> Arc<Hub> {
        self.current.lock().clone().unwrap()
    }

    pub fn status(&self, site: &str) -> SiteStatus {
        self.current().sites[site].status(site)
    }

    pub fn reconfigure(&self, sites: &[(&str, &[&str])], revoked: &[&str]) {
        let mut current = self.current.lock();
        let mut old = current.as_ref().map(|hub| hub.sites.clone()).unwrap_or_default();
        let sites = BTreeMap::from_iter(sites.iter().map(|&(name, targets)| {
            let (name, ports) =
                (Name::from(name), targets.iter().map(|&target| (target.into(), self.address)).collect());
            let site = HubSite::reconfigure(
                old.remove(&name),
                (&name, &ports),
                &self.keys,
                &Access::revoking(revoked),
                &self.context(),
            );
            (name, site)
        }));
        old.values().for_each(|site| site.acceptor.close());
        let acceptors = sites.iter().map(|(name, site)| (name.clone(), site.acceptor.clone())).collect();
        let tls = tls::server_config(&self.keys, &[]).unwrap();
        *current = Some(Arc::new(Hub {
            port: LinkPort { roles: Roles::HUB, tls, keys: self.keys.clone(), acceptors },
            sites,
        }));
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

    /// Waits until so many links are complete.
    pub async fn await_links(&self, count: usize) {
        let is_complete = |link: &crate::link::AcceptedLinkStatus| link.session.responsive;
        let links = || {
            self.current()
                .sites
                .values()
                .flat_map(|site| site.acceptor.status().links)
                .filter(is_complete)
                .count()
        };
        eventually("the hub's links", || links() == count).await;
    }

    /// Returns the site's greeting and the stream, or `None` if the hub closes the caller.
    pub async fn call(&self, site: &'static str, target: &'static str) -> Option<(String, DuplexStream)> {
        let (ports, context, (mut near, far)) =
            (self.current().sites[site].clone(), self.context(), tokio::io::duplex(1 << 16));
        let (far, peer) = (Stream::Other(Box::new(far)), CALLER.parse().unwrap());
        tokio::spawn(async move {
            ports.serve(target, far, peer).await.map_err(|refusal| context.refuse(site, &refusal, peer))
        });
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
    pub site: LinkDialer,
    pub refusals: Refusals,
}

impl TestSite {
    /// Greets each caller with `REPLICA LINK TARGET PEER`, and declines the target `unserved`. Like
    /// a service, `prod` is also declined when its hub is draining and there is another.
    pub fn start(replica: &'static str, link: config::Link) -> Self {
        let deliver = move |Arrival { origin: Origin { peer, link }, target, mut stream, hub }| {
            if target != "unserved" && !(target == "prod" && hub.is_replaced) {
                let greeting = format!("{replica} {} {target} {peer}", link.unwrap());
                tokio::spawn(async move {
                    stream.write_all(&[&[greeting.len() as u8], greeting.as_bytes()].concat()).await?;
                    let (mut reader, mut writer) = tokio::io::split(stream);
                    tokio::io::copy(&mut reader, &mut writer).await?;
                    writer.shutdown().await
                });
            }
        };
        let (context, tls) =
            (LinkContext::default(), crate::link::client_config(&link.invitation.ca_pem).unwrap());
        let site = LinkDialer::start(Arc::new(link), tls, &resolver(), &context, Some(Arc::new(deliver)));
        Self { site, refusals: context.refusals }
    }

    pub fn is_up(&self) -> bool {
        self.site.status().hubs.iter().any(|hub| hub.session.is_some())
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
