//! From an address to a verified TLS connection, directly or through the proxy.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, select_ok};
use rustls::ClientConfig;
use tokio::sync::watch;

use super::failure::{Cause, Failure, Stage};
use super::policy::Candidate;
use super::{Resolution, Resolver};
use crate::config::{CaCert, Controller};
use crate::keys::tls;
use crate::net::{Host, HostPort, Proxy, Stream, Tls, connect};

/// Between attempts on the IPs of one proxy.
const PROXY_STAGGER: Duration = Duration::from_millis(150);

/// Opens sockets. Tests that pause the clock put a network in memory here.
pub type Network = Arc<dyn Fn(SocketAddr) -> BoxFuture<'static, io::Result<Stream>> + Send + Sync>;

pub fn real_network() -> Network {
    Arc::new(|address| Box::pin(async move { connect::tcp(address).await.map(Stream::Tcp) }))
}

/// One way to a controller. Candidates with the same route share their health.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    /// An IP, or a name for the proxy to resolve.
    pub target: HostPort,
    /// Whom to ask for there. It differs from the target only where certificates are checked by host name.
    pub host: HostPort,
}

impl Route {
    pub fn of(candidate: &Candidate, ca: &CaCert) -> Option<Self> {
        let target = candidate.target()?;
        let host = if *ca == CaCert::System { candidate.listed.clone()? } else { target.clone() };
        Some(Self { target, host })
    }
}

#[derive(Clone)]
pub struct Dialer {
    network: Network,
    config: Arc<ClientConfig>,
    ca: CaCert,
    proxy: Option<(Proxy, watch::Receiver<Resolution>)>,
}

impl Dialer {
    pub fn new(
        controller: &Controller,
        config: Arc<ClientConfig>,
        resolver: &Resolver,
        network: Network,
    ) -> Self {
        let proxy = controller.proxy.clone().map(|proxy| {
            let addresses = match &proxy.address.host {
                Host::Name(name) => resolver.watch(name),
                &Host::Ip(ip) => watch::channel(Resolution { addresses: vec![ip], error: None }).1,
            };
            (proxy, addresses)
        });
        Self { network, config, ca: controller.ca_cert.clone(), proxy }
    }

    /// `limit` is for each stage.
    pub async fn dial(&self, route: &Route, limit: Duration) -> Result<Tls, Failure> {
        self.shake_hands(self.connect(route, limit).await?, route, limit).await
    }

    pub async fn connect(&self, route: &Route, limit: Duration) -> Result<Stream, Failure> {
        Ok(match (&self.proxy, &route.target.host) {
            (Some((proxy, addresses)), _) => {
                let mut stream =
                    within(limit, Stage::Proxy, self.reach_proxy(proxy, addresses.clone())).await?;
                let tunnel = async { Ok(connect::tunnel(&mut stream, proxy, &route.target).await?) };
                within(limit, Stage::Proxy, tunnel).await?;
                stream
            }
            (None, &Host::Ip(ip)) => {
                let socket = (self.network)((ip, route.target.port).into());
                within(limit, Stage::Tcp, async { socket.await.map_err(|e| Failure::of_io(Stage::Tcp, &e)) })
                    .await?
            }
            (None, Host::Name(_)) => {
                return Err(Failure::new(Stage::Dns, Cause::Other, "the name has no address"));
            }
        })
    }

    pub async fn shake_hands(&self, stream: Stream, route: &Route, limit: Duration) -> Result<Tls, Failure> {
        let handshake =
            Tls::connect(self.config.clone(), tls::server_name(&self.ca, &route.host.host), stream);
        within(limit, Stage::Tls, async { handshake.await.map_err(|e| Failure::of_io(Stage::Tls, &e)) }).await
    }

    async fn reach_proxy(
        &self,
        proxy: &Proxy,
        mut addresses: watch::Receiver<Resolution>,
    ) -> Result<Stream, Failure> {
        let failure = |why: &dyn std::fmt::Display| {
            Failure::new(
                Stage::Proxy,
                Cause::Other,
                format_args!("cannot reach the proxy {}: {why}", proxy.address),
            )
        };
        let known = addresses.wait_for(|known| !known.is_pending()).await.map_err(|e| failure(&e))?.clone();
        if let (true, Some(error)) = (known.addresses.is_empty(), &known.error) {
            return Err(failure(error));
        }
        let attempts = (0..).zip(known.addresses).map(|(permit, ip): (u32, IpAddr)| {
            Box::pin(async move {
                if permit > 0 {
                    tokio::time::sleep(PROXY_STAGGER * permit).await;
                }
                (self.network)((ip, proxy.address.port).into()).await
            })
        });
        select_ok(attempts).await.map(|(stream, _)| stream).map_err(|error| failure(&error))
    }
}

pub async fn within<T>(
    limit: Duration,
    stage: Stage,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| Err(Failure::timeout(stage, limit)))
}
