//! The listening sockets. One stays open for as long as its address is in the configuration, whatever
//! stands behind it, so a reload refuses no connection.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::generation::Listener;
use super::{ApplyError, Running};
use crate::net;
use crate::telemetry::Reason;

const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(10);

/// By the address as configured.
#[derive(Default)]
pub struct Sockets(Mutex<BTreeMap<SocketAddr, Socket>>);

struct Socket {
    bound: SocketAddr,
    closing: CancellationToken,
    accepting: AbortOnDropHandle<()>,
}

/// Bound, but not yet accepting.
pub struct Opened(Vec<(SocketAddr, TcpListener)>);

impl Sockets {
    pub fn bound(&self, configured: SocketAddr) -> Option<SocketAddr> {
        self.0.lock().get(&configured).map(|stream| stream.bound)
    }

    /// Binds what is missing. After an error, [`Sockets::resume`] undoes it.
    pub async fn open(&self, listeners: &BTreeMap<SocketAddr, Listener>) -> Result<Opened, ApplyError> {
        let mut opened = Vec::new();
        for (&address, listener) in listeners.iter().filter(|(address, _)| self.bound(**address).is_none()) {
            let mut socket = net::bind(address);
            // Between a wildcard and a single address of one port, our own old socket is in the way.
            if socket.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse) {
                self.close_where(|old| old.port() == address.port() && !listeners.contains_key(&old)).await;
                socket = net::bind(address);
            }
            let (kind, name) = listener.target.role();
            let role = if kind == name { format!("the {kind}") } else { format!("{kind} {name}") };
            opened.push((address, socket.map_err(|cause| ApplyError::Listen { address, role, cause })?));
        }
        Ok(Opened(opened))
    }

    /// Starts accepting on the new sockets, and closes those that the current generation has no use for.
    pub fn serve(&self, opened: Opened, running: &Arc<Running>) {
        let (generation, mut sockets) = (running.current(), self.0.lock());
        sockets.retain(|address, _| generation.listeners.contains_key(address));
        for (configured, socket) in opened.0 {
            let bound = socket.local_addr().unwrap_or(configured);
            if let Some((role, name)) =
                generation.listeners.get(&configured).map(|listener| listener.target.role())
            {
                tracing::info!(role, name, %configured, address = %bound, "listening");
            }
            let closing = CancellationToken::new();
            let accepting =
                tokio::spawn(accept(socket, configured, Arc::downgrade(running), closing.clone()));
            sockets
                .insert(configured, Socket { bound, closing, accepting: AbortOnDropHandle::new(accepting) });
        }
    }

    /// Opens again what a failed [`Sockets::open`] closed.
    pub fn resume(&self, running: &Arc<Running>) {
        let generation = running.current();
        let missing = generation.listeners.keys().filter(|address| self.bound(**address).is_none());
        let reopened = missing.filter_map(|&address| {
            let socket = net::bind(address)
                .inspect_err(|error| tracing::error!(%address, %error, "cannot listen again"));
            Some((address, socket.ok()?))
        });
        self.serve(Opened(reopened.collect()), running);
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
    socket: TcpListener,
    configured: SocketAddr,
    running: Weak<Running>,
    closing: CancellationToken,
) {
    while let Some(accepted) = closing.run_until_cancelled(socket.accept()).await {
        let Some(running) = running.upgrade() else { return };
        match accepted {
            Ok((stream, peer)) => running.accept_from_socket(configured, stream, peer),
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                let detail = format!("cannot accept a connection: {error}");
                running.process.proxy.refusals.record(
                    &configured.to_string(),
                    Reason::AcceptFailed,
                    None,
                    &detail,
                );
                running.connections.evict_one();
                tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
            }
        }
    }
    let Some(running) = running.upgrade() else { return };
    for (stream, peer) in net::close(socket) {
        running.clone().accept_from_socket(configured, stream, peer);
    }
}

pub fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::AddrInUse => "stop what is using the port, or choose another",
        io::ErrorKind::PermissionDenied => "a port below 1024 needs CAP_NET_BIND_SERVICE",
        _ => "use an address of this machine, or 0.0.0.0",
    }
}
