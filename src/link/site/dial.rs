//! One attempt to reach a hub, up to its answer to the hello.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use rustls::{CertificateError, ClientConfig};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::verify;
use crate::config;
use crate::controller::upstream::{LookupError, Resolver};
use crate::link::hello::{self, Answer, Hello, Malformed, Purpose, RELEASE, VERSIONS, Welcome};
use crate::link::meter::{LastHeard, Wire};
use crate::net::connect::{self, ConnectError};
use crate::net::{Host, HostPort, Stream};

const TIMEOUT: Duration = Duration::from_secs(10);
/// Between the IPs of a proxy's name.
const STAGGER: Duration = Duration::from_millis(250);
const MAX_IPS: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("{0} does not resolve: {1}")]
    Dns(Host, LookupError),
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    #[error("cannot connect to the proxy: {0}")]
    ConnectToProxy(io::Error),
    #[error(transparent)]
    Tunnel(#[from] ConnectError),
    #[error("the TLS handshake failed: {0}")]
    Tls(io::Error),
    #[error("the hub's certificate is not from the CA in the invitation")]
    WrongCertificate,
    #[error("the hub's certificate is not valid at this time")]
    Clock,
    #[error("the hub did not answer the hello: {0}")]
    Unanswered(io::Error),
    #[error(transparent)]
    NotAHub(#[from] Malformed),
    #[error("the hub refused the link: {detail}")]
    Refused { code: String, detail: String },
}

impl DialError {
    fn from_tls(error: io::Error) -> Self {
        use CertificateError::{ExpiredContext, NotValidYetContext};
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(ExpiredContext { .. } | NotValidYetContext { .. })) => {
                Self::Clock
            }
            Some(rustls::Error::InvalidCertificate(_)) => Self::WrongCertificate,
            _ => Self::Tls(error),
        }
    }
}

pub struct Dialer {
    pub link: Arc<config::Link>,
    pub resolver: Resolver,
    tls: TlsConnector,
}

pub struct Upgraded {
    pub tls: TlsStream<Wire>,
    pub heard: LastHeard,
    pub welcome: Welcome,
}

impl Dialer {
    pub fn new(link: Arc<config::Link>, tls: Arc<ClientConfig>, resolver: Resolver) -> Self {
        Self { tls: tls.into(), link, resolver }
    }

    /// The name to look up for `hub`. A proxy does its own lookups.
    pub fn name_to_resolve<'a>(&self, hub: &'a HostPort) -> Option<&'a str> {
        match (&hub.host, &self.link.proxy) {
            (Host::Name(name), None) => Some(name),
            _ => None,
        }
    }

    /// Dials `address`, which is `hub` or one of its IPs. The token is sent only to a verified hub.
    pub async fn dial(
        &self,
        hub: &HostPort,
        address: &HostPort,
        purpose: Purpose,
    ) -> Result<Upgraded, DialError> {
        let deadline = Instant::now() + TIMEOUT;
        let (wire, heard) = Wire::new(Stream::Tcp(self.connect(address, deadline).await?));
        let handshake = self.tls.connect(verify::server_name(&hub.host), wire);
        let mut tls = by(deadline, handshake).await.map_err(DialError::from_tls)?;
        let hello = Hello {
            host: hub.to_string(),
            versions: VERSIONS.to_vec(),
            purpose,
            release: RELEASE.to_owned(),
            token: self.link.invitation.token.clone(),
        };
        let exchange = async {
            hello::write_head(&mut tls, &hello.render()).await?;
            hello::read_head(&mut tls).await
        };
        match Answer::parse(&by(deadline, exchange).await.map_err(DialError::Unanswered)?)? {
            Answer::Refusal { code, detail, .. } => Err(DialError::Refused { code, detail }),
            Answer::Welcome(welcome) if welcome.purpose == purpose && VERSIONS.contains(&welcome.version) => {
                Ok(Upgraded { tls, heard, welcome })
            }
            Answer::Welcome(_) => Err(Malformed("the hub agreed to something that was not asked").into()),
        }
    }

    async fn connect(&self, address: &HostPort, deadline: Instant) -> Result<TcpStream, DialError> {
        let Some(proxy) = &self.link.proxy else {
            return by(deadline, any_of(self.sockets(address).await?)).await.map_err(DialError::Connect);
        };
        let sockets = self.sockets(&proxy.address).await?;
        let mut stream = by(deadline, any_of(sockets)).await.map_err(DialError::ConnectToProxy)?;
        let tunnel = timeout_at(deadline, connect::tunnel(&mut stream, proxy, address)).await;
        tunnel.map_err(|_| ConnectError::Io(timed_out()))??;
        Ok(stream)
    }

    async fn sockets(&self, address: &HostPort) -> Result<Vec<SocketAddr>, DialError> {
        let ips = match &address.host {
            Host::Ip(ip) => Ok(vec![*ip]),
            Host::Name(name) => self.resolver.lookup(name).await.and_then(|ips| dialable(&ips)),
        };
        let ips = ips.map_err(|error| DialError::Dns(address.host.clone(), error))?;
        Ok(ips.into_iter().map(|ip| SocketAddr::new(ip, address.port)).collect())
    }
}

/// The IPs of a DNS answer that can be another host's. At least one.
pub fn dialable(answer: &[IpAddr]) -> Result<Vec<IpAddr>, LookupError> {
    let is_link_local = |ip: &IpAddr| match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    let ips = answer.iter().filter(|ip| !(ip.is_unspecified() || ip.is_multicast() || is_link_local(ip)));
    let ips: Vec<IpAddr> = ips.copied().take(MAX_IPS).collect();
    if ips.is_empty() { Err(LookupError::NoSuchName) } else { Ok(ips) }
}

/// `sockets` must not be empty.
async fn any_of(sockets: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let attempts = (0..).zip(sockets).map(|(index, socket)| {
        Box::pin(async move {
            sleep(STAGGER * index).await;
            connect::tcp(socket).await
        })
    });
    Ok(futures_util::future::select_ok(attempts).await?.0)
}

async fn by<T>(deadline: Instant, step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout_at(deadline, step).await.unwrap_or_else(|_| Err(timed_out()))
}

fn timed_out() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {} s", TIMEOUT.as_secs()))
}
