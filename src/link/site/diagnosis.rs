//! A fresh look at every address of a hub, for `doctor`.

use std::sync::Arc;

use futures_util::future::join_all;
use serde::Serialize;
use tokio::time::Instant;

use super::dial::{HubClient, LinkError};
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
    pub remedy: &'static str,
}

/// Asks each address whether it would accept a link, and makes none, so no caller is disturbed.
pub async fn diagnose(link: Arc<config::Link>, resolver: Resolver) -> Result<Vec<Diagnosis>, TlsError> {
    let client = HubClient::new(link.clone(), client_config(&link.invitation.ca_pem)?, &resolver);
    Ok(join_all(link.invitation.addresses.iter().map(|hub| check_hub(&client, hub))).await.concat())
}

async fn check_hub(client: &HubClient, hub: &HostPort) -> Vec<Diagnosis> {
    match client.dialer.routes(hub).await {
        Ok(routes) => join_all(routes.into_iter().map(|route| check(client, route))).await,
        Err(failure) => {
            let outcome = Err(LinkError::Dial(hub.host.clone(), failure).into());
            vec![Diagnosis { hub: hub.clone(), address: hub.clone(), outcome }]
        }
    }
}

async fn check(client: &HubClient, route: Route) -> Diagnosis {
    let start = Instant::now();
    let outcome = client.dial(&route, Purpose::Check).await.map(|upgraded| Accepted {
        protocol_version: upgraded.welcome.version,
        hub_version: upgraded.welcome.release,
        targets: upgraded.welcome.targets,
        elapsed_ms: start.elapsed().as_millis() as u64,
    });
    Diagnosis { hub: route.host, address: route.target, outcome: outcome.map_err(Rejected::from) }
}

impl From<LinkError> for Rejected {
    fn from(error: LinkError) -> Self {
        const NO_HUB: (&str, &str) =
            ("hello", "check that this address leads to the hub's `hub.listen`, and see the hub's log");
        let (stage, remedy) = match &error {
            LinkError::Dial(_, failure) => match (failure.stage, failure.cause) {
                (_, Cause::Unresolved) => ("dns", "check the name's records and `dns.servers`"),
                (Stage::Proxy, _) => ("proxy", failure.remedy()),
                (Stage::Tcp, _) => {
                    ("tcp", "check that the hub runs and the firewall lets this host out, or set `proxy`")
                }
                (_, Cause::OutOfDate) => ("tls", "set the clocks of this host and the hub"),
                (_, Cause::Untrusted | Cause::WrongName) => (
                    "tls",
                    "get an invitation from this hub, and exempt it from any TLS inspection on the way",
                ),
                (Stage::Tls, _) => ("tls", "check that this address leads to the hub's `hub.listen`"),
                _ => NO_HUB,
            },
            LinkError::NotAHub(_) => NO_HUB,
            LinkError::Refused { code, .. } => match code.as_str() {
                "link_token" | "link_revoked" => ("hello", "ask the hub's operator for a new invitation"),
                "link_version" => ("hello", "upgrade the older of the hub and this site"),
                _ => ("hello", "pass the hub's reason on to its operator"),
            },
        };
        Self { stage, error: error.to_string(), remedy }
    }
}
