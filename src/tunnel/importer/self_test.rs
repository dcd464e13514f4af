//! Whether this machine's rule and DNS lead to the importer, for `run`, `doctor` and `routes --watch`.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::Name;
use socket2::SockRef;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{Instant, timeout};

use super::question::SELF_TEST;
use crate::config::Importer;
use crate::dial::Resolver;
use crate::net::HostSet;
use crate::tunnel::machine::Setup;

/// No workload dials a far address from these, so the importer knows a test by its source.
pub const TEST_SOURCES: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(127, 117, 0, 72)), IpAddr::V6(Ipv6Addr::LOCALHOST)];
/// Everything that is tested is on this very machine.
const TIMEOUT: Duration = Duration::from_secs(2);
/// So many networks, and so many zones, stand for all.
const MAX_TESTED: usize = 16;
const EVIDENCE_LASTS: Duration = Duration::from_secs(3600);

/// An operator's own rule may take the units' connections and no test. Their arrival then shows that it is there.
#[derive(Default)]
pub struct Evidence {
    pub has_answered_test: bool,
    pub last_redirected: Option<Instant>,
}

impl Evidence {
    pub fn shows_another_rule(&self, now: Instant) -> bool {
        !self.has_answered_test && self.last_redirected.is_some_and(|time| now < time + EVIDENCE_LASTS)
    }
}

/// All of the importer's settings that its rule depends on.
pub fn greeting(importer: &Importer) -> String {
    let dns = importer.dns_listen.map(|listen| listen.to_string()).unwrap_or_default();
    format!("cmr-gateway {} {dns} {}\n", importer.listen, importer.pool)
}

/// Greets the caller, if it is a test.
pub fn answer(socket: &TcpStream, caller: SocketAddr, importer: &Importer) -> bool {
    let is_test = TEST_SOURCES.contains(&caller.ip().to_canonical());
    if is_test {
        // A new connection has room for it.
        let _ = SockRef::from(socket).send(greeting(importer).as_bytes());
    }
    is_test
}

/// Why some connection that the rule should take does not reach the importer.
pub async fn test_rule(setup: &Setup) -> Result<(), String> {
    for target in setup.samples().take(MAX_TESTED) {
        test_target(target, &setup.importer).await?;
    }
    Ok(())
}

/// An importer for this machine alone needs a route too, since the rule sees only what has one.
pub async fn test_target(target: SocketAddr, importer: &Importer) -> Result<(), String> {
    let outcome = timeout(TIMEOUT, expect(target, greeting(importer)))
        .await
        .unwrap_or_else(|_| Err(ErrorKind::TimedOut.into()));
    outcome.map_err(|error| format!("a connection to {target} does not reach the importer: {error}"))?;
    let any =
        if target.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    // Connecting a datagram socket sends nothing.
    match UdpSocket::bind((any, 0)).and_then(|socket| socket.connect(target)) {
        Err(error) if importer.is_local() => {
            Err(format!("this machine has no route to {}: {error}", target.ip()))
        }
        _ => Ok(()),
    }
}

async fn expect(target: SocketAddr, greeting: String) -> io::Result<()> {
    let socket = if target.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    // A packet that the rule misses stays on this machine. With IPv6 it gets no further than the first router.
    if target.is_ipv4() {
        socket.bind_device(Some(b"lo"))?;
    } else {
        SockRef::from(&socket).set_unicast_hops_v6(1)?;
    }
    socket.bind((TEST_SOURCES[usize::from(target.is_ipv6())], 0).into())?;
    let mut heard = vec![0; greeting.len()];
    let length = socket.connect(target).await?.read(&mut heard).await?;
    let is_expected = heard[..length] == *greeting.as_bytes();
    if is_expected {
        Ok(())
    } else {
        Err(io::Error::other("another program answers, or one with other settings"))
    }
}

/// Why `resolver` does not send some imported name to the importer.
pub async fn test_dns(setup: &Setup, resolver: &Resolver) -> Result<(), String> {
    for hosts in setup.names.iter().take(MAX_TESTED) {
        let (label, zone) =
            (if matches!(hosts, HostSet::Name(_)) { "" } else { "t." }, hosts.zone().unwrap_or_default());
        let Ok(name) = Name::from_ascii(format!("{label}{zone}.")) else { continue };
        let why = match timeout(TIMEOUT, resolver.records(&Query::query(name, SELF_TEST))).await {
            Ok(Ok(Ok(_))) => continue,
            Ok(Ok(Err(_))) => "another server answers".to_owned(),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "it gets no answer".to_owned(),
        };
        return Err(format!("a question for {hosts} does not reach the importer: {why}"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn traffic_excuses_a_failed_test_for_an_hour_unless_a_test_has_ever_arrived() {
        let now = Instant::now();
        let mut evidence = Evidence::default();
        assert!(!evidence.shows_another_rule(now));
        evidence.last_redirected = Some(now);
        assert!(evidence.shows_another_rule(now) && !evidence.shows_another_rule(now + EVIDENCE_LASTS));
        evidence.has_answered_test = true;
        assert!(!evidence.shows_another_rule(now));
    }
}
