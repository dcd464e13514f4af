//! Whether the addresses that others are told to dial lead here, as far as this machine can tell.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use tokio::time::timeout;

use crate::config::{CaCert, Config, Controller, Invitation, Link, Name};
use crate::dial::{self, Cause, Dialer, Failure, Resolver};
use crate::juju::client::{Client, ClientError, Credentials};
use crate::keys::{self, ExportToken, Keys, SiteToken, tls};
use crate::link::{self, Roles};
use crate::net::{Host, HostPort, Stream, forbidden};
use crate::secret::Secret;

/// Addresses that are checked at the same time.
const AT_ONCE: usize = 16;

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

pub async fn check_all(config: &Config, keys: Option<&Keys>, resolver: &Resolver) -> Vec<AdvertiseCheck> {
    let controllers = config.controllers.values().flat_map(|controller| {
        controller
            .advertise
            .iter()
            .map(move |address| ("controller", &controller.name, address, Some(controller)))
    });
    // A service is not dialled: any answer would be the workload's, and prove nothing about the gateway.
    let services =
        config.services.values().map(|service| ("service", &service.name, &service.advertise, None));
    let checks = stream::iter(controllers.chain(services)).map(async |(kind, name, address, controller)| {
        let mut rows = resolve(kind, name, address, resolver).await;
        let visits = rows.iter_mut().map(async |row| {
            let ca_pem =
                controller.and_then(|c| c.tls.as_ref().map(|tls| &*tls.ca).or(keys.map(Keys::ca_pem)));
            if let (Some(controller), Some(ip), Some(Ok(ca))) = (controller, row.ip, ca_pem.map(tls::pinned))
            {
                (row.outcome, row.detail) =
                    visit(controller, address, ip, &ca, resolver, config.health.timeout).await;
            }
        });
        join_all(visits).await;
        rows
    });
    let mut rows: Vec<AdvertiseCheck> = checks.buffered(AT_ONCE).concat().await;
    if let Some(hub) = &config.hub {
        let site = hub.sites.keys().next();
        let token = keys.zip(site).and_then(|(keys, site)| {
            keys.sign(&SiteToken { id: keys::new_id(), site: site.to_string() }).ok()
        });
        rows.extend(
            check_link_port(("hub", ""), &hub.advertise, keys.zip(token), Roles::HUB, resolver).await,
        );
    }
    for (name, export) in &config.exports {
        let token = keys
            .and_then(|keys| keys.sign(&ExportToken { id: keys::new_id(), export: name.to_string() }).ok());
        let mut found =
            check_link_port(("export", name), &export.advertise, keys.zip(token), Roles::TUNNEL, resolver)
                .await;
        // The gateway closes on a source that it does not allow, before TLS.
        let closed =
            found.iter_mut().filter(|row| row.outcome == Outcome::Elsewhere && export.allow_from.is_some());
        closed.for_each(|row| row.outcome = Outcome::NotAllowed);
        rows.extend(found);
    }
    rows
}

async fn resolve(
    kind: &'static str,
    name: &str,
    address: &HostPort,
    resolver: &Resolver,
) -> Vec<AdvertiseCheck> {
    let row = |ip, outcome, detail| AdvertiseCheck {
        kind,
        name: name.into(),
        address: address.clone(),
        ip,
        outcome,
        detail,
    };
    match resolver.lookup_host(&address.host).await {
        Ok(ips) => ips.into_iter().map(|ip| row(Some(ip), Outcome::Resolved, None)).collect(),
        Err(error) => vec![row(None, Outcome::Unresolved, Some(error.to_string()))],
    }
}

/// Connects as a consumer would.
async fn visit(
    controller: &Controller,
    address: &HostPort,
    ip: IpAddr,
    ca: &CaCert,
    resolver: &Resolver,
    limit: Duration,
) -> (Outcome, Option<String>) {
    let says = |outcome, detail: &dyn std::fmt::Display| (outcome, Some(detail.to_string()));
    if forbidden(ip).is_some() {
        return says(Outcome::Elsewhere, &"the IP is unspecified, link-local or multicast");
    }
    let config = match tls::client_config(ca) {
        Ok(config) => config,
        Err(error) => return says(Outcome::NoAnswer, &error),
    };
    let mut source = None;
    let handshake = async {
        let stream =
            Dialer::new(resolver, None).connect(&SocketAddr::new(ip, address.port).into(), 2 * limit).await?;
        if let Stream::Tcp(socket) = &stream {
            source = socket.local_addr().ok().map(|local| local.ip().to_canonical());
        }
        dial::tls(stream, config, tls::server_name(ca, &address.host), 2 * limit).await
    };
    let stream = match handshake.await {
        Ok(stream) => stream,
        Err(Failure { cause, detail, .. }) => {
            return match source {
                _ if cause.is_tls() => says(
                    Outcome::Elsewhere,
                    &format_args!("it has no certificate from this gateway's CA: {detail}"),
                ),
                _ if cause == Cause::Timeout => says(Outcome::NoAnswer, &"timed out"),
                // The gateway closes on a source that it does not allow, before TLS.
                Some(source) if !controller.allows_source(source) => says(
                    Outcome::NotAllowed,
                    &format_args!("{source} is not in the controller's `allow_from`"),
                ),
                Some(source) if controller.allow_from.is_some() => says(
                    Outcome::NoAnswer,
                    &format_args!(
                        "it closed the connection ({detail}), as `allow_from` would if NAT changes {source} on the way"
                    ),
                ),
                _ => says(Outcome::NoAnswer, &detail),
            };
        }
    };
    let login = async {
        Client::open(stream, &address.to_string(), "/api").await?.login(&Credentials::Anonymous).await
    };
    match timeout(2 * limit, login).await {
        Ok(Ok(login)) if login.controller == controller.uuid => (Outcome::Reached, None),
        Ok(Ok(login)) => {
            says(Outcome::Elsewhere, &format_args!("that port serves controller {}", login.controller))
        }
        Ok(Err(ClientError::UpgradeRefused { status: 421, .. })) => {
            says(Outcome::Elsewhere, &"that port does not serve this address")
        }
        // The certificate has settled who it is. `allow_from` may well leave this machine out.
        Ok(Err(error)) => says(Outcome::Reached, &error),
        Err(_) => says(Outcome::Reached, &"a login through it timed out"),
    }
}

/// Asks as a site or an importer would, with a token that is used for this alone.
async fn check_link_port(
    (kind, name): (&'static str, &str),
    addresses: &[HostPort],
    signed: Option<(&Keys, String)>,
    roles: Roles,
    resolver: &Resolver,
) -> Vec<AdvertiseCheck> {
    let as_caller = async {
        let ((keys, token), name) = (signed?, Name::from("doctor"));
        let (addresses, ca_pem) = (addresses.to_vec(), keys.ca_pem().into());
        let invitation = Invitation { name: name.clone(), addresses, ca_pem, token: Secret::new(token) };
        link::diagnose(Arc::new(Link { name, invitation, proxy: None }), resolver.clone(), roles).await.ok()
    };
    let Some(found) = as_caller.await else {
        return join_all(addresses.iter().map(|address| resolve(kind, name, address, resolver)))
            .await
            .concat();
    };
    let row = |found: link::Diagnosis| {
        let failure = found.outcome.err();
        let outcome = match failure.as_ref().map(|failure| failure.stage) {
            None | Some("hello") => Outcome::Reached,
            Some("dns") => Outcome::Unresolved,
            Some("tcp") => Outcome::NoAnswer,
            Some(_) => Outcome::Elsewhere,
        };
        let ip = if let Host::Ip(ip) = found.address.host { Some(ip) } else { None };
        let detail = failure.map(|failure| failure.error);
        AdvertiseCheck { kind, name: name.into(), address: found.hub, ip, outcome, detail }
    };
    found.into_iter().map(row).collect()
}
