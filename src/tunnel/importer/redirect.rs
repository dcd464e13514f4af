//! A workload's connection, which the redirect rule has sent to the importer.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use socket2::SockRef;
use tokio::net::TcpStream;

use super::state::{Importer, Settings};
use crate::link;
use crate::net::{Carrier, Host, HostPort, Stream, WorkloadConnection};
use crate::telemetry::{Reason, Refusal};

/// `doctor` dials this port, `discard`, to see whether the rule is in place. That is no refusal.
pub const CHECK_PORT: u16 = 9;

impl Importer {
    /// Serves one connection on `importer.listen` to its end.
    pub async fn serve(&self, socket: TcpStream, caller: SocketAddr) {
        match original_destination(&socket) {
            Some(destination)
                if destination.port() == CHECK_PORT && !self.settings().has_port(CHECK_PORT) => {}
            Some(destination) => self.forward(Stream::Tcp(socket), caller, destination).await,
            None => {
                let detail = "a connection came straight to importer.listen; only the rule of `cmr-gateway routes` may send one";
                self.refuse("importer", &Refusal::new(Reason::NotRedirected, detail), caller.ip());
            }
        }
    }

    /// Whether the rule sent this connection here. A health check comes straight.
    pub fn is_redirected(socket: &TcpStream) -> bool {
        original_destination(socket).is_some()
    }

    pub(in crate::tunnel) async fn forward(
        &self,
        stream: Stream,
        caller: SocketAddr,
        destination: SocketAddr,
    ) {
        let refuse = |at: &str, refusal: Refusal| self.refuse(at, &refusal, caller.ip());
        let mut changes = self.settings.subscribe();
        let settings = changes.borrow_and_update().clone();
        if let Err(refusal) = settings.check_source(caller.ip()) {
            return refuse("importer", refusal);
        }
        // Held to the end, so that the address is not given to another name.
        let name: Option<Arc<str>> = match destination.ip() {
            IpAddr::V4(address) => settings.names.name_at(address).await,
            IpAddr::V6(_) => None,
        };
        let host = name.as_deref().map_or(Host::Ip(destination.ip()), |name| Host::Name(name.to_owned()));
        let target = HostPort { host, port: destination.port() };
        let Some((at, import)) = settings.import_of(&target.host) else {
            let detail =
                format!("{} is in no import, and is no address that this importer gave for one", target.host);
            return refuse("importer", Refusal::new(Reason::NotImported, detail));
        };
        let channel = match Box::pin(import.connect(&target, caller)).await {
            Ok(channel) => channel,
            Err(refusal) => return refuse(at, refusal),
        };
        let (at, id) = (at.clone(), import.token_id.clone());
        let audit =
            WorkloadConnection::begin(Carrier::Import { name: &at, id: id.as_deref() }, caller.ip(), &target);
        let counts = [&audit.traffic];
        // The settings hold the imports, whose links must end when a reload replaces them.
        drop(settings);
        let is_allowed =
            |new: &Settings| new.check_source(caller.ip()).is_ok() && new.import_of(&target.host).is_some();
        tokio::select! {
            biased;
            () = async { drop(changes.wait_for(|new| !is_allowed(new)).await) } => {
                tracing::info!(%caller, %target, "closed a connection that is no longer allowed");
            }
            () = link::carry(stream, channel, true, &counts) => {}
        }
    }
}

/// Where the caller was going, unless that is where it has come.
fn original_destination(socket: &TcpStream) -> Option<SocketAddr> {
    let canonical = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let (local, socket) = (canonical(socket.local_addr().ok()?), SockRef::from(socket));
    let original = if local.is_ipv4() { socket.original_dst_v4() } else { socket.original_dst_v6() };
    original.ok()?.as_socket().map(canonical).filter(|original| *original != local)
}
