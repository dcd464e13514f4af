//! Whether the addresses that others are told to dial lead here, as far as this machine can tell.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::time::timeout;

use super::AT_ONCE;
use super::checks::Checked;
use crate::config::Config;
use crate::dial::{self, Cause, Check, CheckStage, Dialer, Failure, Fault, Resolver};
use crate::juju::ControllerUuid;
use crate::juju::client::{Client, ClientError, Credentials};
use crate::keys::{self, ExportToken, Keys, SiteToken, tls};
use crate::link::hello::{Answer, Hello, Purpose};
use crate::net::{HostPort, Networks, Stream, Tls, forbidden};
use crate::secret::Secret;
use crate::telemetry::Reason;

/// For the JSON, and for people.
pub fn outcome(check: &Check) -> (&'static str, &'static str) {
    match check.fault {
        None if check.stage == CheckStage::Dns => ("resolved", "resolves"),
        // Or a replica with the same keys.
        None => ("reached", "reaches this gateway"),
        Some(Fault::Unresolved) => ("unresolved", "does not resolve"),
        Some(Fault::Refused) => ("not_allowed", "turns this machine away"),
        Some(Fault::Elsewhere) => ("elsewhere", "leads somewhere else"),
        Some(_) => ("no_answer", "does not answer"),
    }
}

/// How to call a port as its callers do.
struct Visit<'a> {
    ca_pem: &'a str,
    allow_from: Option<&'a Networks>,
    expected: Expected,
}

enum Expected {
    Controller(ControllerUuid),
    /// A hub or an export that takes this token, which is used for this alone.
    Link(Secret),
}

pub async fn check_all(config: &Config, keys: Option<&Keys>, resolver: &Resolver) -> Vec<Checked> {
    let link_visit = |token: Option<String>, allow_from| {
        Some(Visit { ca_pem: keys?.ca_pem(), allow_from, expected: Expected::Link(Secret::new(token?)) })
    };
    let controllers = config.controllers.iter().map(|(name, controller)| {
        let ca_pem = controller.tls.as_ref().map(|tls| &*tls.ca).or(keys.map(Keys::ca_pem));
        let (allow_from, expected) = (controller.allow_from.as_ref(), Expected::Controller(controller.uuid));
        (
            "controller",
            &**name,
            &controller.advertise[..],
            ca_pem.map(|ca_pem| Visit { ca_pem, allow_from, expected }),
        )
    });
    // A service is not dialled: any answer would be the workload's, and prove nothing about the gateway.
    let services = config
        .services
        .iter()
        .map(|(name, service)| ("service", &**name, std::slice::from_ref(&service.advertise), None));
    let hub = config.hub.iter().map(|hub| {
        let claims =
            hub.sites.keys().next().map(|site| SiteToken { id: keys::new_id(), site: site.to_string() });
        ("hub", "", &hub.advertise[..], link_visit(claims.and_then(|claims| keys?.sign(&claims).ok()), None))
    });
    let exports = config.exports.iter().map(|(name, export)| {
        let token = keys
            .and_then(|keys| keys.sign(&ExportToken { id: keys::new_id(), export: name.to_string() }).ok());
        ("export", &**name, &export.advertise[..], link_visit(token, export.allow_from.as_ref()))
    });
    let all = stream::iter(controllers.chain(services).chain(hub).chain(exports));
    let checks = all.map(async |(kind, name, addresses, visit)| {
        let check = async |address: &HostPort| {
            let check_ip = async |ip| {
                let check = Check {
                    address: Some(SocketAddr::new(ip, address.port)),
                    ..Check::new(CheckStage::Dns, address)
                };
                let Some(visit) = &visit else { return check };
                let (fault, detail) = visit.call(address, ip, resolver, 2 * config.health.timeout).await;
                Check { stage: CheckStage::Hello, fault, detail, ..check }
            };
            match resolver.lookup_host(&address.host).await {
                Ok(ips) => join_all(ips.into_iter().map(check_ip)).await,
                Err(error) => vec![Check::new(CheckStage::Dns, address).failed(Fault::Unresolved, error)],
            }
        };
        Checked::new(kind, name, join_all(addresses.iter().map(check)).await.concat())
    });
    checks.buffered(AT_ONCE).collect().await
}

/// The fault and the detail of a [`Check`].
type Verdict = (Option<Fault>, Option<String>);

fn says(fault: impl Into<Option<Fault>>, detail: impl ToString) -> Verdict {
    (fault.into(), Some(detail.to_string()))
}

impl Visit<'_> {
    async fn call(&self, address: &HostPort, ip: IpAddr, resolver: &Resolver, limit: Duration) -> Verdict {
        if forbidden(ip).is_some() {
            return says(Fault::Elsewhere, "the IP is unspecified, link-local or multicast");
        }
        let (config, ca) = match tls::pinned(self.ca_pem).and_then(|ca| Ok((tls::client_config(&ca)?, ca))) {
            Ok(found) => found,
            Err(error) => return says(Fault::Unreachable, error),
        };
        let mut source = None;
        let handshake = async {
            let stream =
                Dialer::new(resolver, None).connect(&SocketAddr::new(ip, address.port).into(), limit).await?;
            if let Stream::Tcp(socket) = &stream {
                source = socket.local_addr().ok().map(|local| local.ip().to_canonical());
            }
            dial::tls(stream, config, tls::server_name(&ca, &address.host), limit).await
        };
        match handshake.await {
            // The certificate has settled that it is this gateway.
            Ok(stream) => timeout(limit, self.expected.ask(stream, address))
                .await
                .unwrap_or_else(|_| says(None, "a request through it timed out")),
            Err(failure) => self.explain(failure, source),
        }
    }

    /// `source` is this machine's end of the connection, if one was made.
    fn explain(&self, Failure { cause, detail, .. }: Failure, source: Option<IpAddr>) -> Verdict {
        match source.zip(self.allow_from) {
            _ if cause.is_tls() => {
                says(Fault::Elsewhere, format!("it has no certificate from this gateway's CA: {detail}"))
            }
            _ if cause == Cause::Timeout => says(Fault::Unreachable, "timed out"),
            // The gateway closes on a source that it does not allow, before TLS.
            Some((source, allowed)) if !allowed.contains(source) => {
                says(Fault::Refused, format!("{source} is not in its `allow_from`"))
            }
            Some((source, _)) => says(
                Fault::Unreachable,
                format!(
                    "it closed the connection ({detail}), as `allow_from` would if NAT changes {source} on the way"
                ),
            ),
            None => says(Fault::Unreachable, detail),
        }
    }
}

impl Expected {
    /// Whether the port, which is this gateway's, is the right one.
    async fn ask(&self, mut stream: Tls, address: &HostPort) -> Verdict {
        const WRONG_PORT: &str = "that port does not serve this address";
        match self {
            Self::Controller(uuid) => {
                let login = async {
                    Client::open(stream, &address.to_string(), "/api")
                        .await?
                        .login(&Credentials::Anonymous)
                        .await
                };
                match login.await {
                    Ok(login) if login.controller == *uuid => (None, None),
                    Ok(login) => {
                        says(Fault::Elsewhere, format!("that port serves controller {}", login.controller))
                    }
                    Err(ClientError::UpgradeRefused { status: 421, .. }) => {
                        says(Fault::Elsewhere, WRONG_PORT)
                    }
                    Err(error) => says(None, error),
                }
            }
            Self::Link(token) => {
                let head = Hello::new(address, Purpose::Check, token.clone()).send(&mut stream).await;
                match head.map(|head| Answer::parse(&head)) {
                    Ok(Ok(Answer::Welcome(_))) => (None, None),
                    Ok(Ok(Answer::Refusal { code, detail, .. })) if code == Reason::UnknownExport.label() => {
                        says(Fault::Elsewhere, detail)
                    }
                    Ok(Ok(Answer::Refusal { detail, .. })) => says(None, detail),
                    Ok(Err(_)) => says(Fault::Elsewhere, WRONG_PORT),
                    Err(error) => says(None, error),
                }
            }
        }
    }
}
