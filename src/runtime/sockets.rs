//! The listening sockets. One stays open for as long as its address is in the configuration, whatever
//! stands behind it, so a reload refuses no connection.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::ApplyError;
use super::plan::{AcceptTarget, Plan};
use crate::net;
use crate::tunnel::MAX_QUESTION;

const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(10);

/// Takes a socket's address as configured, and the outcome of one `accept` on it.
pub type OnAccept = Arc<dyn Fn(SocketAddr, io::Result<Accepted>) + Send + Sync>;

/// Each with its sender.
pub enum Accepted {
    Connection(TcpStream, SocketAddr),
    Datagram(Arc<UdpSocket>, Vec<u8>, SocketAddr),
}

/// By the address as configured.
#[derive(Default)]
pub struct Sockets(Mutex<BTreeMap<SocketAddr, Socket>>);

struct Socket {
    bound: SocketAddr,
    closing: CancellationToken,
    accepting: AbortOnDropHandle<()>,
}

/// Bound, but not yet accepting.
pub struct Opened(Vec<(SocketAddr, Bound)>);

struct Bound {
    tcp: TcpListener,
    udp: Option<UdpSocket>,
}

impl Bound {
    fn to(address: SocketAddr, plan: &Plan) -> io::Result<Self> {
        let tcp = net::bind(address)?;
        let is_dns = matches!(plan.listeners[&address].target, AcceptTarget::Dns);
        let udp = is_dns.then(|| net::bind_udp(tcp.local_addr()?)).transpose()?;
        Ok(Self { tcp, udp })
    }
}

impl Sockets {
    pub fn bound(&self, configured: SocketAddr) -> Option<SocketAddr> {
        self.0.lock().get(&configured).map(|stream| stream.bound)
    }

    pub fn configured(&self) -> Vec<SocketAddr> {
        self.0.lock().keys().copied().collect()
    }

    /// Binds the plan's new sockets. After an error, [`Sockets::resume`] undoes it.
    pub async fn open(&self, plan: &Plan) -> Result<Opened, ApplyError> {
        let mut opened = Vec::new();
        for &address in &plan.bind {
            let mut socket = Bound::to(address, plan);
            // Between a wildcard and a single address of one port, our own old socket is in the way.
            if socket.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse) {
                self.close_where(|old| old.port() == address.port() && plan.close.contains(&old)).await;
                socket = Bound::to(address, plan);
            }
            let (kind, name) = plan.listeners[&address].target.role();
            let role = if kind == name { format!("the {kind}") } else { format!("{kind} {name}") };
            opened.push((address, socket.map_err(|cause| ApplyError::Listen { address, role, cause })?));
        }
        Ok(Opened(opened))
    }

    /// Starts accepting on the new sockets, and closes those that the plan in force has no use for.
    pub fn serve(&self, opened: Opened, plan: &Plan, on_accept: &OnAccept) {
        let mut sockets = self.0.lock();
        sockets.retain(|address, _| plan.listeners.contains_key(address));
        for (configured, socket) in opened.0 {
            let bound = socket.tcp.local_addr().unwrap_or(configured);
            let (role, name) = plan.listeners[&configured].target.role();
            tracing::info!(role, name, %configured, address = %bound, "listening");
            let closing = CancellationToken::new();
            let accepting = tokio::spawn(accept(socket, configured, on_accept.clone(), closing.clone()));
            sockets
                .insert(configured, Socket { bound, closing, accepting: AbortOnDropHandle::new(accepting) });
        }
    }

    /// Opens again what a failed [`Sockets::open`] closed. `plan` is the one still in force.
    pub fn resume(&self, plan: &Plan, on_accept: &OnAccept) {
        let missing = plan.listeners.keys().filter(|address| self.bound(**address).is_none());
        let reopened = missing.filter_map(|&address| {
            let socket = Bound::to(address, plan)
                .inspect_err(|error| tracing::error!(%address, %error, "cannot listen again"));
            Some((address, socket.ok()?))
        });
        self.serve(Opened(reopened.collect()), plan, on_accept);
    }

    pub async fn close_where(&self, is_chosen: impl Fn(SocketAddr) -> bool) {
        let closed: Vec<_> = self.0.lock().extract_if(.., |address, _| is_chosen(*address)).collect();
        for (_, stream) in closed {
            stream.closing.cancel();
            let _ = stream.accepting.await;
        }
    }
}

async fn accept(
    Bound { tcp, udp }: Bound,
    configured: SocketAddr,
    on_accept: OnAccept,
    closing: CancellationToken,
) {
    let udp = udp.map(Arc::new);
    let next = async || {
        tokio::select! {
            accepted = tcp.accept() => accepted.map(|(socket, peer)| Accepted::Connection(socket, peer)),
            Some(received) = receive(udp.as_ref()) => received,
        }
    };
    while let Some(accepted) = closing.run_until_cancelled(next()).await {
        match accepted {
            Ok(_) => on_accept(configured, accepted),
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(_) => {
                on_accept(configured, accepted);
                tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
            }
        }
    }
    for (socket, peer) in net::close(tcp) {
        on_accept(configured, Ok(Accepted::Connection(socket, peer)));
    }
}

async fn receive(socket: Option<&Arc<UdpSocket>>) -> Option<io::Result<Accepted>> {
    let (socket, mut packet) = (socket?, Vec::with_capacity(MAX_QUESTION));
    let received = socket.recv_buf_from(&mut packet).await;
    Some(received.map(|(_, peer)| Accepted::Datagram(socket.clone(), packet, peer)))
}
