//! A workload's connection, which the redirect rule has sent to the importer.

use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;

use socket2::SockRef;
use tokio::net::TcpStream;

use super::state::{Importer, Settings};
use crate::net::{Host, HostPort, Stream};
use crate::telemetry::{Reason, Refusal};

impl Importer {
    /// Serves one connection on `importer.listen` to its end.
    pub async fn serve(&self, socket: TcpStream, caller: SocketAddr) {
        match original_destination(&socket) {
            Some(destination) => {
                self.evidence.lock().last_redirected = Some(tokio::time::Instant::now());
                self.forward(Stream::Tcp(socket), caller, destination).await
            }
            None => {
                let detail = "a connection came straight to importer.listen; only the rule of `cmr-gateway routes` may send one";
                self.refuse("importer", &Refusal::new(Reason::NotRedirected, detail), caller.ip());
            }
        }
    }

    /// Answers a test of the rule, and says whether this was one.
    pub fn answers_test(&self, socket: &TcpStream, caller: SocketAddr) -> bool {
        let is_test =
            Self::is_redirected(socket) && super::self_test::answer(socket, caller, &self.settings().config);
        self.evidence.lock().has_answered_test |= is_test;
        is_test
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
        let settings = self.settings();
        // Held to the end, so that the address is not given to another name.
        let name: Option<Arc<str>> = match destination.ip() {
            IpAddr::V4(address) => settings.names.name_at(address).await,
            IpAddr::V6(_) => None,
        };
        let host = name.as_deref().map_or(Host::Ip(destination.ip()), |name| Host::Name(name.to_owned()));
        let target = HostPort { host, port: destination.port() };
        let not_imported = || {
            let detail =
                format!("{} is in no import, and is no address that this importer gave for one", target.host);
            Refusal::new(Reason::NotImported, detail)
        };
        let Some((at, import)) =
            settings.import_of(&target.host).map(|(at, import)| (at.clone(), import.clone()))
        else {
            return self.refuse("importer", &not_imported(), caller.ip());
        };
        // Neither the settings nor the import may be held for long: its links must end when a reload replaces it.
        drop(settings);
        let carry = pin!(import.carry(&at, stream, caller, &target));
        let check = |settings: &Settings| {
            settings.check_source(caller.ip())?;
            settings.import_of(&target.host).map(drop).ok_or_else(not_imported)
        };
        if let Err(refusal) = self.entrance.guard(check, carry).await {
            self.refuse(&at, &refusal, caller.ip());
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
