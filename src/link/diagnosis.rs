//! A fresh look at every address of a hub or an exporter, for `doctor`.

use std::sync::Arc;

use futures_util::future::join_all;
use serde::Serialize;
use tokio::time::Instant;

use super::client::{LinkClient, LinkError};
use super::session::Roles;
use super::verify::client_config;
use crate::config;
use crate::dial::{Cause, Resolver, Route, Stage};
use crate::keys::tls::TlsError;
use crate::link::hello::Purpose;
use crate::net::HostPort;

#[derive(Clone, Debug, Serialize)]
pub struct Diagnosis {
    /// As the invitation gives it.
    pub hub: HostPort,
    /// What was dialled.
    pub address: HostPort,
    pub outcome: Result<Accepted, Rejected>,
}

/// The hub would accept a link.
#[derive(Clone, Debug, Serialize)]
pub struct Accepted {
    pub protocol_version: u32,
    pub hub_version: String,
    /// The controllers and services for which the hub gives this site a port.
    pub targets: Vec<String>,
    pub elapsed_ms: u64,
}

/// Why there would be no link.
#[derive(Clone, Debug, Serialize)]
pub struct Rejected {
    /// `dns`, `tcp`, `proxy`, `tls` or `hello`.
    pub stage: &'static str,
    pub error: String,
    pub remedy: String,
    /// The other end was reached, and said no.
    #[serde(skip)]
    pub is_refusal: bool,
}

/// Asks each address whether it would accept a link, and makes none, so no caller is disturbed.
pub async fn diagnose(
    link: Arc<config::Link>,
    resolver: Resolver,
    roles: Roles,
) -> Result<Vec<Diagnosis>, TlsError> {
    let client = LinkClient::new(link.clone(), client_config(&link.invitation.ca_pem)?, &resolver, roles);
    Ok(join_all(link.invitation.addresses.iter().map(|hub| check_hub(&client, hub))).await.concat())
}

async fn check_hub(client: &LinkClient, hub: &HostPort) -> Vec<Diagnosis> {
    match client.dialer.routes(hub).await {
        Ok(routes) => join_all(routes.into_iter().map(|route| check(client, route))).await,
        Err(failure) => {
            let outcome = Err(Rejected::of(&LinkError::Dial(hub.host.clone(), failure), client.roles));
            vec![Diagnosis { hub: hub.clone(), address: hub.clone(), outcome }]
        }
    }
}

async fn check(client: &LinkClient, route: Route) -> Diagnosis {
    let start = Instant::now();
    let outcome = client.dial(&route, Purpose::Check).await.map(|(upgraded, targets)| Accepted {
        protocol_version: upgraded.version,
        hub_version: upgraded.peer_release,
        targets,
        elapsed_ms: start.elapsed().as_millis() as u64,
    });
    let outcome = outcome.map_err(|error| Rejected::of(&error, client.roles));
    Diagnosis { hub: route.host, address: route.target, outcome }
}

impl Rejected {
    fn of(error: &LinkError, roles: Roles) -> Self {
        let Roles { listener, dialler, listen_key } = roles;
        let wrong_port = format!("check that this address leads to the {listener}'s `{listen_key}`");
        let no_gateway = ("hello", format!("{wrong_port}, and see the {listener}'s log"));
        let (stage, remedy) = match error {
            LinkError::Dial(_, failure) => match (failure.stage, failure.cause) {
                (_, Cause::Unresolved) => ("dns", "check the name's records and `dns.servers`".to_owned()),
                (Stage::Proxy, _) => ("proxy", failure.remedy().to_owned()),
                (Stage::Tcp, _) => (
                    "tcp",
                    format!(
                        "check that the {listener} runs and the firewall lets this host out, or set `proxy`"
                    ),
                ),
                (_, Cause::OutOfDate) => ("tls", format!("set the clocks of this host and the {listener}")),
                (_, Cause::Untrusted | Cause::WrongName) => (
                    "tls",
                    format!(
                        "get an invitation from this {listener}, and exempt it from any TLS inspection on the way"
                    ),
                ),
                (Stage::Tls, _) if roles == Roles::TUNNEL => {
                    ("tls", format!("{wrong_port}, and that its `allow_from` admits this host"))
                }
                (Stage::Tls, _) => ("tls", wrong_port),
                _ => no_gateway,
            },
            LinkError::NotAGateway(_) => no_gateway,
            LinkError::Refused { code, .. } => match code.as_str() {
                "link_token" | "link_revoked" => {
                    ("hello", format!("ask the {listener}'s operator for a new invitation"))
                }
                "link_version" => {
                    ("hello", format!("upgrade the older of the {listener} and this {dialler}"))
                }
                _ => ("hello", format!("pass the {listener}'s reason on to its operator")),
            },
        };
        Self {
            stage,
            error: error.describe(roles),
            remedy,
            is_refusal: matches!(error, LinkError::Refused { .. }),
        }
    }
}
