//! How a consumer reaches a controller: its routes, TCP, TLS and plain HTTPS.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::select_ok;
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use parking_lot::RwLock;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use crate::sim::{Fault, SERVER_NAME, crypto};

/// For TCP, TLS, the upgrade and Login together.
pub const DIAL_BUDGET: Duration = Duration::from_secs(2);
/// Go's defaults.
const KEEPALIVE: Duration = Duration::from_secs(15);
const HTTP_CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_BODY: usize = 1 << 20;

pub(super) type Tls = tokio_rustls::client::TlsStream<TcpStream>;

/// The consumer's whole network, standing in for DNS and routing: an address that is not listed is
/// unreachable, and no packet is sent. Clones share one table.
#[derive(Clone, Debug, Default)]
pub struct Routes(Arc<RwLock<BTreeMap<String, Vec<SocketAddr>>>>);

impl Routes {
    /// Makes `address`, a `host:port`, lead to `socket` too.
    pub fn add(&self, address: &str, socket: SocketAddr) {
        self.0.write().entry(address.to_owned()).or_default().push(socket);
    }

    /// Makes a socket reachable under its own address.
    pub fn allow(&self, socket: SocketAddr) {
        self.add(&socket.to_string(), socket);
    }

    pub fn remove(&self, address: &str) {
        self.0.write().remove(address);
    }

    /// Connects as an application would, and returns the first line that it is sent.
    pub async fn greeting(&self, address: &str) -> Result<String, Fault> {
        let exchange = async {
            let mut line = String::new();
            let mut reader = BufReader::new(self.connect(address, None).await?.take(1024));
            match reader.read_line(&mut line).await.map_err(Fault::uncoded)? {
                0 => Err(Fault::uncoded(format!("{address} closed the connection"))),
                _ => Ok(line.trim_end().to_owned()),
            }
        };
        timeout(DIAL_BUDGET, exchange)
            .await
            .map_err(|_| Fault::uncoded(format!("{address} did not answer")))?
    }

    pub(super) fn sockets(&self, address: &str) -> Vec<SocketAddr> {
        self.0.read().get(address).cloned().unwrap_or_default()
    }

    async fn connect(&self, address: &str, source: Option<IpAddr>) -> Result<TcpStream, Fault> {
        let mut sockets = self.sockets(address);
        fastrand::shuffle(&mut sockets);
        let attempts = sockets.into_iter().map(move |socket| connect(socket, source));
        first_success(attempts.collect::<Vec<_>>(), || no_route(address)).await
    }
}

/// A controller as a consumer stores it.
#[derive(Clone)]
pub struct Remote {
    pub addresses: Vec<String>,
    ca_pem: Arc<str>,
    pub(super) routes: Routes,
    pub(super) source: Option<IpAddr>,
    connector: TlsConnector,
}

impl Remote {
    /// Like Juju, this trusts only the first certificate of `ca_pem`.
    pub fn new(routes: &Routes, addresses: Vec<String>, ca_pem: &str) -> Result<Self, Fault> {
        if addresses.is_empty() {
            return Err(Fault::uncoded("the controller has no addresses"));
        }
        let unusable =
            |error: &dyn std::fmt::Display| Fault::uncoded(format!("unusable CA certificate: {error}"));
        let mut roots = rustls::RootCertStore::empty();
        let ca = CertificateDer::from_pem_slice(ca_pem.as_bytes()).map_err(|error| unusable(&error))?;
        roots.add(ca).map_err(|error| unusable(&error))?;
        let mut config = rustls::ClientConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()
            .map_err(Fault::uncoded)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.resumption = rustls::client::Resumption::disabled();
        Ok(Self {
            addresses,
            ca_pem: ca_pem.into(),
            routes: routes.clone(),
            source: None,
            connector: Arc::new(config).into(),
        })
    }

    /// A controller or gateway at one socket, reached under that address.
    pub fn at(socket: SocketAddr, ca_pem: &str) -> Result<Self, Fault> {
        let routes = Routes::default();
        routes.allow(socket);
        Self::new(&routes, vec![socket.to_string()], ca_pem)
    }

    /// The same controller, dialled from this address of the machine.
    pub fn calling_from(&self, source: IpAddr) -> Self {
        Self { source: Some(source), ..self.clone() }
    }

    pub(super) fn only(&self, address: &str) -> Self {
        Self { addresses: vec![address.into()], ..self.clone() }
    }

    pub fn ca_pem(&self) -> &str {
        &self.ca_pem
    }

    /// Makes one request of the first address, on a connection of its own. Returns the status and the body.
    pub async fn http(&self, method: &str, target: &str, body: &str) -> Result<(u16, String), Fault> {
        let address = self.addresses.first().map_or("", String::as_str);
        let tls = TokioIo::new(self.tls().await?);
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(tls).await.map_err(Fault::uncoded)?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));

        let mut request = http::Request::builder().method(method).uri(target);
        request = request.header("Host", address).header("Bakery-Protocol-Version", "3");
        if !body.is_empty() {
            request = request.header("Content-Type", "application/json");
        }
        let request = request.body(Full::new(Bytes::from(body.to_owned()))).map_err(Fault::uncoded)?;
        let (head, body) = sender.send_request(request).await.map_err(Fault::uncoded)?.into_parts();
        let body = Limited::new(body, MAX_BODY).collect().await.map_err(Fault::uncoded)?.to_bytes();
        Ok((head.status.as_u16(), String::from_utf8_lossy(&body).into_owned()))
    }

    /// Connects to the first address, and says nothing.
    pub async fn tcp(&self) -> Result<TcpStream, Fault> {
        let connecting = self.routes.connect(self.addresses.first().map_or("", String::as_str), self.source);
        timeout(HTTP_CONNECT_TIMEOUT, connecting).await.map_err(Fault::uncoded)?
    }

    /// Shakes hands with the first address, and says nothing more.
    pub async fn tls(&self) -> Result<Tls, Fault> {
        self.secure(self.tcp().await?).await
    }

    pub(super) async fn secure(&self, tcp: TcpStream) -> Result<Tls, Fault> {
        let name = ServerName::try_from(SERVER_NAME).map_err(Fault::uncoded)?;
        self.connector.connect(name, tcp).await.map_err(Fault::uncoded)
    }
}

pub(super) async fn connect(socket: SocketAddr, source: Option<IpAddr>) -> Result<TcpStream, Fault> {
    let attempt = async {
        let unconnected = if socket.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        source.map(|source| unconnected.bind((source, 0).into())).transpose()?;
        let stream = unconnected.connect(socket).await?;
        stream.set_nodelay(true)?;
        let keepalive = socket2::TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE);
        socket2::SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
        Ok(stream)
    };
    attempt.await.map_err(|error: std::io::Error| Fault::uncoded(format!("{socket}: {error}")))
}

pub(super) async fn first_success<T>(
    attempts: impl IntoIterator<Item = impl Future<Output = Result<T, Fault>>>,
    if_none: impl FnOnce() -> Fault,
) -> Result<T, Fault> {
    let attempts: Vec<_> = attempts.into_iter().map(Box::pin).collect();
    if attempts.is_empty() {
        return Err(if_none());
    }
    select_ok(attempts).await.map(|(winner, _)| winner)
}

pub(super) fn no_route(address: &str) -> Fault {
    Fault::uncoded(format!("no route to {address}"))
}
