//! Whether the addresses that others are told to dial lead here, as far as this machine can tell.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use tokio::time::timeout;

use super::AT_ONCE;
use crate::config::Config;
use crate::dial::{self, Cause, Dialer, Failure, Resolver};
use crate::juju::ControllerUuid;
use crate::juju::client::{Client, ClientError, Credentials};
use crate::keys::{self, ExportToken, Keys, SiteToken, tls};
use crate::link::hello::{Answer, Hello, Purpose};
use crate::net::{HostPort, Networks, Stream, Tls, forbidden};
use crate::secret::Secret;
use crate::telemetry::Reason;

#[derive(Clone, Debug, Serialize)]
pub struct AdvertiseCheck {
    /// `controller`, `service`, `export` or `hub`.
    pub kind: &'static str,
    /// Empty for the hub.
    pub name: String,
    pub address: HostPort,
    pub ip: Option<IpAddr>,
    pub outcome: Outcome,
    pub detail: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// This gateway answers there, or a replica with the same keys.
    Reached,
    /// It has an IP, and nothing more could be checked.
    Resolved,
    Unresolved,
    NoAnswer,
    /// The connection was accepted and closed, and `allow_from` leaves this machine out.
    NotAllowed,
    /// Something answers that consumers would refuse, or that is another controller.
    Elsewhere,
}

impl Outcome {
    pub fn words(self) -> &'static str {
        match self {
            Self::Reached => "reaches this gateway",
            Self::Resolved => "resolves",
            Self::Unresolved => "does not resolve",
            Self::NoAnswer => "does not answer",
            Self::NotAllowed => "turns this machine away",
            Self::Elsewhere => "leads somewhere else",
        }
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

pub async fn check_all(config: &Config, keys: Option<&Keys>, resolver: &Resolver) -> Vec<AdvertiseCheck> {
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
            let row = |ip, (outcome, detail)| AdvertiseCheck {
                kind,
                name: name.into(),
                address: address.clone(),
                ip,
                outcome,
                detail,
            };
            let check_ip = async |ip| match &visit {
                Some(visit) => {
                    row(Some(ip), visit.call(address, ip, resolver, 2 * config.health.timeout).await)
                }
                None => row(Some(ip), (Outcome::Resolved, None)),
            };
            match resolver.lookup_host(&address.host).await {
                Ok(ips) => join_all(ips.into_iter().map(check_ip)).await,
                Err(error) => vec![row(None, says(Outcome::Unresolved, error))],
            }
        };
        join_all(addresses.iter().map(check)).await.concat()
    });
    checks.buffered(AT_ONCE).concat().await
}

type Verdict = (Outcome, Option<String>);

fn says(outcome: Outcome, detail: impl ToString) -> Verdict {
    (outcome, Some(detail.to_string()))
}

impl Visit<'_> {
    async fn call(&self, address: &HostPort, ip: IpAddr, resolver: &Resolver, limit: Duration) -> Verdict {
        if forbidden(ip).is_some() {
            return says(Outcome::Elsewhere, "the IP is unspecified, link-local or multicast");
        }
        let (config, ca) = match tls::pinned(self.ca_pem).and_then(|ca| Ok((tls::client_config(&ca)?, ca))) {
            Ok(found) => found,
            Err(error) => return says(Outcome::NoAnswer, error),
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
                .unwrap_or_else(|_| says(Outcome::Reached, "a request through it timed out")),
            Err(failure) => self.explain(failure, source),
        }
    }

    /// `source` is this machine's end of the connection, if one was made.
    fn explain(&self, Failure { cause, detail, .. }: Failure, source: Option<IpAddr>) -> Verdict {
        match source.zip(self.allow_from) {
            _ if cause.is_tls() => {
                says(Outcome::Elsewhere, format!("it has no certificate from this gateway's CA: {detail}"))
            }
            _ if cause == Cause::Timeout => says(Outcome::NoAnswer, "timed out"),
            // The gateway closes on a source that it does not allow, before TLS.
            Some((source, allowed)) if !allowed.contains(source) => {
                says(Outcome::NotAllowed, format!("{source} is not in its `allow_from`"))
            }
            Some((source, _)) => says(
                Outcome::NoAnswer,
                format!(
                    "it closed the connection ({detail}), as `allow_from` would if NAT changes {source} on the way"
                ),
            ),
            None => says(Outcome::NoAnswer, detail),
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
                    Ok(login) if login.controller == *uuid => (Outcome::Reached, None),
                    Ok(login) => {
                        says(Outcome::Elsewhere, format!("that port serves controller {}", login.controller))
                    }
                    Err(ClientError::UpgradeRefused { status: 421, .. }) => {
                        says(Outcome::Elsewhere, WRONG_PORT)
                    }
                    Err(error) => says(Outcome::Reached, error),
                }
            }
            Self::Link(token) => {
                let head = Hello::new(address, Purpose::Check, token.clone()).send(&mut stream).await;
                match head.map(|head| Answer::parse(&head)) {
                    Ok(Ok(Answer::Welcome(_))) => (Outcome::Reached, None),
                    Ok(Ok(Answer::Refusal { code, detail, .. })) if code == Reason::UnknownExport.label() => {
                        says(Outcome::Elsewhere, detail)
                    }
                    Ok(Ok(Answer::Refusal { detail, .. })) => says(Outcome::Reached, detail),
                    Ok(Err(_)) => says(Outcome::Elsewhere, WRONG_PORT),
                    Err(error) => says(Outcome::Reached, error),
                }
            }
        }
    }
}
