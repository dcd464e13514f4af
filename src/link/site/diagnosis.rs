//! A fresh look at every address of a hub, for `doctor`.

use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::join_all;
use serde::Serialize;
use tokio::time::Instant;

use super::dial::{self, DialError, Dialer};
use crate::config;
use crate::controller::upstream::Resolver;
use crate::keys::tls::TlsError;
use crate::link::hello::Purpose;
use crate::net::HostPort;

#[derive(Clone, Debug, Serialize)]
pub struct Diagnosis {
    /// As the invitation gives it.
    pub hub: HostPort,
    /// What was dialled.
    pub address: HostPort,
    pub outcome: Result<Accepted, Failure>,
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

#[derive(Clone, Debug, Serialize)]
pub struct Failure {
    /// `dns`, `tcp`, `proxy`, `tls` or `hello`.
    pub stage: &'static str,
    pub error: String,
    pub remedy: &'static str,
}

/// Asks each address whether it would accept a link, and makes none, so no caller is disturbed.
pub async fn diagnose(link: Arc<config::Link>, resolver: Resolver) -> Result<Vec<Diagnosis>, TlsError> {
    let tls = super::client_config(&link.invitation.ca_pem)?;
    let dialer = Dialer::new(link, tls, resolver);
    let hubs = join_all(dialer.link.invitation.hubs.iter().map(|hub| check_hub(&dialer, hub))).await;
    Ok(hubs.into_iter().flatten().collect())
}

async fn check_hub(dialer: &Dialer, hub: &HostPort) -> Vec<Diagnosis> {
    let Some(name) = dialer.name_to_resolve(hub) else {
        return vec![check(dialer, hub, hub.clone()).await];
    };
    match dialer.resolver.lookup(name).await.and_then(|answer| dial::dialable(&answer)) {
        Ok(ips) => {
            join_all(ips.iter().map(|&ip| check(dialer, hub, SocketAddr::new(ip, hub.port).into()))).await
        }
        Err(error) => {
            let outcome = Err(DialError::Dns(hub.host.clone(), error).into());
            vec![Diagnosis { hub: hub.clone(), address: hub.clone(), outcome }]
        }
    }
}

async fn check(dialer: &Dialer, hub: &HostPort, address: HostPort) -> Diagnosis {
    let start = Instant::now();
    let outcome = dialer.dial(hub, &address, Purpose::Check).await.map(|upgraded| Accepted {
        protocol_version: upgraded.welcome.version,
        hub_version: upgraded.welcome.release,
        targets: upgraded.welcome.targets,
        elapsed_ms: start.elapsed().as_millis() as u64,
    });
    Diagnosis { hub: hub.clone(), address, outcome: outcome.map_err(Failure::from) }
}

impl From<DialError> for Failure {
    fn from(error: DialError) -> Self {
        let (stage, remedy) = match &error {
            DialError::Dns(..) => ("dns", "check the name's records and `dns.servers`"),
            DialError::Connect(_) => {
                ("tcp", "check that the hub runs and the firewall lets this host out, or set `proxy`")
            }
            DialError::ConnectToProxy(_) => ("proxy", "check the address in this link's `proxy`"),
            DialError::Tunnel(_) => {
                ("proxy", "check the proxy's credentials, and that it allows the hub's port")
            }
            DialError::Tls(_) => ("tls", "check that this address leads to the hub's `hub.listen`"),
            DialError::WrongCertificate => {
                ("tls", "get an invitation from this hub, and exempt it from any TLS inspection on the way")
            }
            DialError::Clock => ("tls", "set the clocks of this host and the hub"),
            DialError::Unanswered(_) | DialError::NotAHub(_) => {
                ("hello", "check that this address leads to the hub's `hub.listen`, and see the hub's log")
            }
            DialError::Refused { code, .. } => match code.as_str() {
                "link_token" | "link_revoked" => ("hello", "ask the hub's operator for a new invitation"),
                "link_version" => ("hello", "upgrade the older of the hub and this site"),
                _ => ("hello", "pass the hub's reason on to its operator"),
            },
        };
        Self { stage, error: error.to_string(), remedy }
    }
}
