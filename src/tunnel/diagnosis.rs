//! A fresh look at an import or an export, stage by stage, for `doctor`.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use serde::Serialize;
use socket2::SockRef;
use tokio::net::TcpSocket;
use tokio::time::timeout;

use super::Policy;
use super::importer::{CHECK_PORT, Import};
use super::probe::{Outcome, Probe, Reply};
use crate::config;
use crate::dial::Resolver;
use crate::keys::tls::TlsError;
use crate::link::{self, Roles};
use crate::net::{Host, HostPort};
use crate::telemetry::Refusals;

const TIMEOUT: Duration = Duration::from_secs(10);
/// The rule leads to this very machine.
const REDIRECT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Serialize)]
pub struct Check {
    /// `link`, `token`, `export`, `dns`, `redirect` or `target`.
    pub stage: &'static str,
    /// What was dialled or asked for.
    pub subject: String,
    /// Absent if the stage passed.
    pub error: Option<String>,
    pub remedy: Option<String>,
}

impl Check {
    fn passed(stage: &'static str, subject: impl ToString) -> Self {
        Self { stage, subject: subject.to_string(), error: None, remedy: None }
    }

    fn failed(stage: &'static str, subject: impl ToString, error: impl ToString, remedy: &str) -> Self {
        Self {
            error: Some(error.to_string()),
            remedy: Some(remedy.to_owned()),
            ..Self::passed(stage, subject)
        }
    }
}

/// With no `target`, the stages that need one are left out.
pub async fn diagnose_import(
    importer: &config::Importer,
    import: &config::Import,
    target: Option<&HostPort>,
    resolver: &Resolver,
) -> Result<Vec<Check>, TlsError> {
    let (mut checks, mut is_linked) = (Vec::new(), false);
    for hello in link::diagnose(import.link.clone(), resolver.clone(), Roles::TUNNEL).await? {
        let address = &hello.address;
        is_linked |= hello.outcome.is_ok();
        checks.extend(match hello.outcome {
            Ok(_) => vec![Check::passed("link", address), Check::passed("token", address)],
            Err(why) if why.is_refusal => {
                vec![Check::passed("link", address), Check::failed("token", address, why.error, &why.remedy)]
            }
            Err(why) => vec![Check::failed("link", address, why.error, &why.remedy)],
        });
    }
    let mut reply = None;
    if let Some(target) = target.filter(|_| is_linked) {
        let tls = link::client_config(&import.link.invitation.ca_pem)?;
        let links = Import::start(import.link.clone(), tls, resolver, Refusals::default());
        let answered = timeout(2 * TIMEOUT, links.probe(&Probe::Connect(target.clone()), TIMEOUT)).await;
        reply = Some((
            target,
            answered.unwrap_or_else(|_| Reply::new(Outcome::Unknown, "the exporter did not answer")),
        ));
    }
    let mut remote = reply.map(|(target, reply)| exporters_checks(target, reply)).unwrap_or_default();
    let at_target = remote.pop_if(|check| check.stage == "target");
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
    exporters_checks(target, policy.answer(&Probe::Connect(target.clone())).await)
}

/// The stages on the exporter, up to the one that failed.
fn exporters_checks(target: &HostPort, reply: Reply) -> Vec<Check> {
    let (failed, remedy) = match reply.outcome {
        Outcome::Found => ("", ""),
        Outcome::NotExported => ("export", "Add the host and port to the export, on the exporter."),
        Outcome::NoSuchName => {
            ("dns", "Check the name, and on the exporter its `search` and `servers` under [dns].")
        }
        Outcome::Unknown => ("dns", "Check the exporter's DNS servers, and see its log."),
        Outcome::Unreachable => {
            ("target", "Check that the workload listens there, and that its firewall admits the exporter.")
        }
    };
    let mut checks = Vec::new();
    for (stage, subject) in [
        ("export", target.to_string()),
        ("dns", format!("{} at the exporter", target.host)),
        ("target", target.to_string()),
    ] {
        if stage == failed {
            checks.push(Check::failed(stage, subject, &reply.detail, remedy));
            break;
        }
        checks.push(Check::passed(stage, subject));
    }
    checks
}

/// Asks the running importer, as a unit's DNS server would.
async fn ask_importer(name: &str, mut server: SocketAddr) -> (Check, Option<IpAddr>) {
    if server.ip().is_unspecified() {
        server.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let subject = format!("{name} at {server}");
    match Resolver::new(&[server]).lookup(&format!("{name}.")).await {
        Ok(ips) => (Check::passed("dns", subject), ips.first().copied()),
        Err(error) => {
            let remedy = format!(
                "Check that the gateway runs, and see `cmr-gateway status`. It answers this check only if {} is in importer.allow_from.",
                server.ip()
            );
            (Check::failed("dns", subject, error, &remedy), None)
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
    let remedy = match outcome.as_ref().map_err(std::io::Error::kind) {
        // The importer resets this port at once.
        Ok(_) | Err(ErrorKind::ConnectionReset) => return Check::passed("redirect", address),
        Err(ErrorKind::ConnectionRefused) => {
            "Start the gateway. If it runs, apply the rule: `cmr-gateway routes --format nft | sudo nft -f -`."
        }
        Err(ErrorKind::NetworkUnreachable) => {
            "Give this machine a route for the imported addresses; a default route will do. Then apply the rule: \
             `cmr-gateway routes --format nft | sudo nft -f -`."
        }
        Err(_) => "Apply the rule on this machine: `cmr-gateway routes --format nft | sudo nft -f -`.",
    };
    let error = outcome.err().map(|error| format!("a connection to it does not reach the importer: {error}"));
    Check::failed("redirect", address, error.unwrap_or_default(), remedy)
}
