//! From an address to a connection, directly or through a proxy, and from that to TLS.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::BoxFuture;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::sync::watch;

use super::dns::{Resolution, Resolver};
use super::failure::{Cause, Failure, Stage, within};
use super::lookup::LookupError;
use super::proxy::tunnel;
use super::race::{Attempt, Pace, race};
use crate::net::{Host, HostPort, HttpProxy, Stream, Tls, forbidden};

/// Between attempts on the IPs of one name.
const STAGGER: Duration = Duration::from_millis(150);
/// Of one name, no more are dialled.
const MAX_IPS: usize = 32;

/// Opens sockets. Tests that pause the clock put a network in memory here.
type Network = Arc<dyn Fn(SocketAddr) -> BoxFuture<'static, io::Result<Stream>> + Send + Sync>;

/// One way to a server.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    /// An IP, or a name for the proxy to resolve.
    pub target: HostPort,
    /// Whom to ask for there, in SNI and `Host`.
    pub host: HostPort,
}

/// Opens the gateway's own connections, which have TCP keepalives.
#[derive(Clone)]
pub struct Dialer {
    network: Network,
    pub(super) resolver: Resolver,
    /// Its name is followed in the background, so that no dial waits for DNS.
    proxy: Option<(HttpProxy, watch::Receiver<Resolution>)>,
}

impl Dialer {
    pub fn new(resolver: &Resolver, proxy: Option<&HttpProxy>) -> Self {
        Self {
            network: Arc::new(|address| Box::pin(tcp_with_keepalive(address))),
            resolver: resolver.clone(),
            proxy: proxy.map(|proxy| (proxy.clone(), resolver.watch_host(&proxy.address.host))),
        }
    }

    #[cfg(test)]
    pub fn on(self, network: Network) -> Self {
        Self { network, ..self }
    }

    /// The same network, by another way.
    pub fn rerouted(&self, resolver: &Resolver, proxy: Option<&HttpProxy>) -> Self {
        Self { network: self.network.clone(), ..Self::new(resolver, proxy) }
    }

    /// A proxy resolves a name itself. Without one, its IPs are raced. `limit` is for each stage.
    pub async fn connect(&self, target: &HostPort, limit: Duration) -> Result<Stream, Failure> {
        match (&self.proxy, &target.host) {
            (Some((proxy, ips)), _) => {
                let mut stream = within(limit, Stage::Proxy, self.reach_proxy(proxy, ips.clone())).await?;
                within(limit, Stage::Proxy, tunnel(&mut stream, proxy, target)).await?;
                Ok(stream)
            }
            (None, &Host::Ip(ip)) => within(limit, Stage::Tcp, self.open((ip, target.port).into())).await,
            (None, Host::Name(name)) => {
                let answer = within(limit, Stage::Dns, self.resolver.lookup(name).err_into()).await?;
                let addresses = dialable(target, &Resolution { addresses: answer, error: None })?;
                within(limit, Stage::Tcp, first_of(&addresses, |address| self.open(address))).await
            }
        }
    }

    /// One for each IP that `address` has now, or one through the proxy. Never empty.
    pub async fn routes(&self, address: &HostPort) -> Result<Vec<Route>, Failure> {
        let addresses = match self.host_to_resolve(address) {
            Some(host) => self.resolver.lookup_host(&host).await?,
            None => Vec::new(),
        };
        self.routes_from(address, &Resolution { addresses, error: None })
    }

    pub(super) fn host_to_resolve(&self, address: &HostPort) -> Option<Host> {
        self.proxy.is_none().then(|| address.host.clone())
    }

    pub(super) fn routes_from(&self, address: &HostPort, answer: &Resolution) -> Result<Vec<Route>, Failure> {
        let targets = match self.proxy {
            Some(_) => vec![address.clone()],
            None => dialable(address, answer)?.into_iter().map(HostPort::from).collect(),
        };
        Ok(targets.into_iter().map(|target| Route { target, host: address.clone() }).collect())
    }

    async fn open(&self, address: SocketAddr) -> Result<Stream, Failure> {
        (self.network)(address).await.map_err(|error| Failure::of_io(Stage::Tcp, &error))
    }

    async fn reach_proxy(
        &self,
        proxy: &HttpProxy,
        mut ips: watch::Receiver<Resolution>,
    ) -> Result<Stream, Failure> {
        let answer = ips.wait_for(|ips| !ips.is_pending()).await.map(|ips| ips.clone()).unwrap_or_default();
        let failure = |cause, why: Failure| {
            let detail = format!("cannot reach the proxy {}: {}", proxy.address, why.detail);
            Failure::new(Stage::Proxy, cause, detail)
        };
        let addresses = dialable(&proxy.address, &answer).map_err(|why| failure(why.cause, why))?;
        first_of(&addresses, |address| self.open(address)).await.map_err(|why| failure(Cause::Other, why))
    }
}

/// A socket for a workload's bytes. It has no user timeout, so a reader may stall for as long as it likes.
pub async fn tcp(address: SocketAddr, limit: Duration) -> Result<TcpStream, Failure> {
    let socket = TcpStream::connect(address).map_err(|error| Failure::of_io(Stage::Tcp, &error));
    within(limit, Stage::Tcp, socket).await
}

/// [`tcp`] to the first of `addresses` that answers.
pub async fn tcp_any(addresses: &[SocketAddr], limit: Duration) -> Result<TcpStream, Failure> {
    first_of(addresses, |address| tcp(address, limit)).await
}

pub async fn tls(
    stream: Stream,
    config: Arc<ClientConfig>,
    name: ServerName<'static>,
    limit: Duration,
) -> Result<Tls, Failure> {
    let handshake = Tls::connect(config, name, stream).map_err(|error| Failure::of_io(Stage::Tls, &error));
    within(limit, Stage::Tls, handshake).await
}

/// Where `address` may be dialled, given its answer. A name may not lead to a forbidden IP. Never empty.
fn dialable(address: &HostPort, answer: &Resolution) -> Result<Vec<SocketAddr>, Failure> {
    let is_allowed = |ip: &&IpAddr| address.host.name().is_none() || forbidden(**ip).is_none();
    let ips = answer.addresses.iter().filter(is_allowed).take(MAX_IPS);
    let addresses: Vec<_> = ips.map(|&ip| SocketAddr::new(ip, address.port)).collect();
    if addresses.is_empty() {
        return Err(answer.error.clone().unwrap_or(LookupError::NoSuchName).into());
    }
    Ok(addresses)
}

/// If all fail, the failure that came last.
async fn first_of<T, F: Future<Output = Result<T, Failure>>>(
    addresses: &[SocketAddr],
    open: impl Fn(SocketAddr) -> F,
) -> Result<T, Failure> {
    let attempt = |number: usize| Some(Attempt::new((), STAGGER, open(*addresses.get(number)?)));
    match race(Pace::Steady, attempt, drop).await {
        Ok(((), opened)) => Ok(opened),
        Err(mut failures) => Err(failures.pop().map_or(LookupError::NoSuchName.into(), |((), last)| last)),
    }
}

/// Opens a socket that sends small writes at once, and that the kernel gives up a minute after its peer
/// vanishes. The keepalives also hold an idle connection's place in NAT tables.
async fn tcp_with_keepalive(address: SocketAddr) -> io::Result<Stream> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    let (socket, pace) = (SockRef::from(&stream), Duration::from_secs(15));
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(pace).with_interval(pace).with_retries(3))?;
    socket.set_tcp_user_timeout(Some(4 * pace))?;
    Ok(Stream::Tcp(stream))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_leads_only_to_ips_that_are_not_forbidden() {
        let dialable = |ips: &[&str]| {
            let addresses = ips.iter().map(|ip| ip.parse().unwrap()).collect();
            dialable(&HostPort::parse("hub.test:1", None).unwrap(), &Resolution { addresses, error: None })
        };
        assert_eq!(dialable(&["0.0.0.0", "10.0.0.1", "fe80::1"]), Ok(vec![([10, 0, 0, 1], 1).into()]));
        assert_eq!(dialable(&["224.0.0.1"]).unwrap_err().stage, Stage::Dns);
    }
}
