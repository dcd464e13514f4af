//! A fresh look at an import or an export, stage by stage, for `doctor`.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use socket2::SockRef;
use tokio::net::TcpSocket;
use tokio::time::timeout;

use super::Policy;
use super::importer::{CHECK_PORT, Import};
use super::probe::{Outcome, Probe, Reply};
use crate::config;
use crate::dial::{Check, CheckStage, Fault, Resolver};
use crate::keys::tls::TlsError;
use crate::link::{self, Roles};
use crate::net::{Host, HostPort};

const TIMEOUT: Duration = Duration::from_secs(10);
/// The rule leads to this very machine.
const REDIRECT_TIMEOUT: Duration = Duration::from_secs(1);

/// With no `target`, the stages that need one are left out. An importer in a pod has no `importer` stages.
pub async fn diagnose_import(
    importer: Option<&config::Importer>,
    import: &config::Import,
    target: Option<&HostPort>,
    resolver: &Resolver,
) -> Result<Vec<Check>, TlsError> {
    let (mut checks, mut is_linked) = (Vec::new(), false);
    for hello in link::diagnose(import.link.clone(), resolver, Roles::TUNNEL).await? {
        is_linked |= hello.has_passed();
        let was_answered = hello.has_passed() || hello.fault == Some(Fault::Refused);
        checks.extend(
            was_answered
                .then(|| Check { address: hello.address, ..Check::new(CheckStage::Link, &hello.subject) }),
        );
        checks
            .push(Check { stage: if was_answered { CheckStage::Token } else { CheckStage::Link }, ..hello });
    }
    let mut remote = Vec::new();
    if let Some(target) = target.filter(|_| is_linked) {
        let tls = link::client_config(&import.link.invitation.ca_pem)?;
        let links = Import::start(import.link.clone(), tls, resolver, &Default::default());
        let reply = timeout(2 * TIMEOUT, links.probe(&Probe::Connect(target.clone()), TIMEOUT)).await;
        remote = exporters_checks(
            target,
            reply.unwrap_or_else(|_| Reply::new(Outcome::Unknown, "the exporter did not answer")),
        );
    }
    let Some(importer) = importer else { return Ok([checks, remote].concat()) };
    let at_target = remote.pop_if(|check| check.stage == CheckStage::Target);
    checks.append(&mut remote);

    let mut address = match target.map(|target| &target.host) {
        Some(Host::Ip(ip)) => Some(*ip),
        _ if import.destinations.zones().next().is_some() => Some(importer.pool.network().into()),
        _ => import.destinations.networks().next().map(|network| network.addr()),
    };
    let name = target.and_then(|target| target.host.name()).filter(|_| at_target.is_some());
    if let Some((name, server)) = name.zip(importer.dns_listen) {
        let (check, given) = ask_importer(name, server).await;
        address = given.or(address);
        checks.push(check);
    }
    if let Some(address) = address {
        checks.push(check_redirect(address).await);
    }
    checks.extend(at_target);
    Ok(checks)
}

pub async fn diagnose_export(policy: &Policy, target: &HostPort) -> Vec<Check> {
    if let Some(catalog) = &policy.catalog {
        let _ = timeout(TIMEOUT, catalog.snapshots.clone().wait_for(|snapshot| snapshot.is_settled)).await;
    }
    exporters_checks(target, policy.answer(&Probe::Connect(target.clone())).await)
}

/// The stages on the exporter, up to the one that failed.
fn exporters_checks(target: &HostPort, reply: Reply) -> Vec<Check> {
    let mut checks = vec![
        Check::new(CheckStage::Export, target),
        Check::new(CheckStage::Dns, format!("{} at the exporter", target.host)),
        Check::new(CheckStage::Target, target),
    ];
    let (failed, fault, remedy) = match reply.outcome {
        Outcome::Found => return checks,
        Outcome::NotExported => (0, Fault::Refused, "Add the host and port to the export, on the exporter."),
        Outcome::NoSuchName => (
            1,
            Fault::Unresolved,
            "Check the name, and on the exporter its `search` and `servers` under [dns].",
        ),
        Outcome::Unknown => (1, Fault::Unresolved, "Check the exporter's DNS servers, and see its log."),
        Outcome::Unreachable => (
            2,
            Fault::Unreachable,
            "Check that the workload listens there, and that its firewall admits the exporter.",
        ),
    };
    let failed = checks.drain(failed..).next();
    checks.extend(failed.map(|check| check.failed(fault, reply.detail).with_remedy(remedy)));
    checks
}

/// Asks the running importer, as a unit's DNS server would.
async fn ask_importer(name: &str, mut server: SocketAddr) -> (Check, Option<IpAddr>) {
    if server.ip().is_unspecified() {
        server.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let check = Check::new(CheckStage::Dns, format!("{name} at {server}"));
    match Resolver::new(&[server]).lookup(&format!("{name}.")).await {
        Ok(ips) => (check, ips.first().copied()),
        Err(error) => {
            let remedy = format!(
                "Check that the gateway runs, and see `cmr-gateway status`. It answers this check only if {} is in importer.allow_from.",
                server.ip()
            );
            (check.failed(Fault::Unresolved, error).with_remedy(remedy), None)
        }
    }
}

async fn check_redirect(address: IpAddr) -> Check {
    let connect = async {
        // With one hop to live, a packet that the rule misses gets no further than the first router.
        let socket = match address {
            IpAddr::V4(_) => {
                TcpSocket::new_v4().and_then(|socket| SockRef::from(&socket).set_ttl_v4(1).map(|()| socket))
            }
            IpAddr::V6(_) => TcpSocket::new_v6()
                .and_then(|socket| SockRef::from(&socket).set_unicast_hops_v6(1).map(|()| socket)),
        };
        socket?.connect((address, CHECK_PORT).into()).await
    };
    let outcome =
        timeout(REDIRECT_TIMEOUT, connect).await.unwrap_or_else(|_| Err(ErrorKind::TimedOut.into()));
    let check = Check::new(CheckStage::Redirect, address);
    let Err(error) = outcome else { return check };
    let remedy = match error.kind() {
        // The importer resets this port at once.
        ErrorKind::ConnectionReset => return check,
        ErrorKind::ConnectionRefused => {
            "Start the gateway. If it runs, apply the rule: `cmr-gateway routes --format nft | sudo nft -f -`."
        }
        ErrorKind::NetworkUnreachable => {
            "Give this machine a route for the imported addresses; a default route will do. Then apply the rule: \
             `cmr-gateway routes --format nft | sudo nft -f -`."
        }
        _ => "Apply the rule on this machine: `cmr-gateway routes --format nft | sudo nft -f -`.",
    };
    check
        .failed(Fault::Unreachable, format!("a connection to it does not reach the importer: {error}"))
        .with_remedy(remedy)
}
