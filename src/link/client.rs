//! The dialling end of a new link, up to the answer to its hello, and why there was none.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::join_all;
use rustls::ClientConfig;
use tokio_rustls::TlsConnector;

use super::Roles;
use super::hello::{Answer, Hello, Malformed, Purpose, VERSIONS};
use super::protocol::meter::LastHeard;
use super::protocol::session::{Peer, with_room_for_frames};
use crate::config::{self, CaCert};
use crate::dial::{Cause, Check, CheckStage, Dialer, Failure, Fault, Resolver, Route, Stage, within};
use crate::juju::SERVER_NAME;
use crate::keys::tls::{self, TlsError};
use crate::net::{Host, HostPort, Io};

/// For each stage.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub enum LinkError {
    Dial(Host, Failure),
    NotAGateway(Malformed),
    Refused { code: String, detail: String },
}

impl LinkError {
    pub fn describe(&self, Roles { listener, .. }: Roles) -> String {
        let (host, Failure { stage, cause, detail }) = match self {
            Self::Dial(host, failure) => (host, failure),
            Self::NotAGateway(error) => return error.to_string(),
            Self::Refused { detail, .. } => return format!("the {listener} refused the link: {detail}"),
        };
        match stage {
            Stage::Dns => format!("{host} does not resolve: {detail}"),
            Stage::Proxy if *cause == Cause::Timeout => {
                format!("the connection to the proxy failed: {detail}")
            }
            Stage::Proxy => detail.clone(),
            Stage::Tcp => format!("cannot connect: {detail}"),
            _ if *cause == Cause::OutOfDate => {
                format!("the {listener}'s certificate is not valid at this time")
            }
            _ if cause.is_certificate() => {
                format!("the {listener}'s certificate is not from the CA in the invitation")
            }
            Stage::Tls => format!("the TLS handshake failed: {detail}"),
            _ => format!("the {listener} did not answer the hello: {detail}"),
        }
    }

    /// Says where `check` failed, and what to do.
    fn fail(&self, check: Check, roles: Roles) -> Check {
        let Roles { listener, dialler, listen_key, .. } = roles;
        let wrong_port = format!("check that this address leads to the {listener}'s `{listen_key}`");
        let no_gateway = (CheckStage::Hello, format!("{wrong_port}, and see the {listener}'s log"));
        let (stage, remedy) = match self {
            Self::Dial(_, failure) => match (failure.stage, failure.cause) {
                (_, Cause::Unresolved) => {
                    (CheckStage::Dns, "check the name's records and `dns.servers`".to_owned())
                }
                (Stage::Proxy, _) => (CheckStage::Proxy, failure.remedy().to_owned()),
                (Stage::Tcp, _) => (
                    CheckStage::Tcp,
                    format!(
                        "check that the {listener} runs and the firewall lets this host out, or set `proxy`"
                    ),
                ),
                (_, Cause::OutOfDate) => {
                    (CheckStage::Tls, format!("set the clocks of this host and the {listener}"))
                }
                (_, Cause::Untrusted | Cause::WrongName) => (
                    CheckStage::Tls,
                    format!(
                        "get an invitation from this {listener}, and exempt it from any TLS inspection on the way"
                    ),
                ),
                (Stage::Tls, _) if roles == Roles::TUNNEL => {
                    (CheckStage::Tls, format!("{wrong_port}, and that its `allow_from` admits this host"))
                }
                (Stage::Tls, _) => (CheckStage::Tls, wrong_port),
                _ => no_gateway,
            },
            Self::NotAGateway(_) => no_gateway,
            Self::Refused { code, .. } => {
                let remedy = match code.as_str() {
                    "link_token" | "link_revoked" => {
                        format!("ask the {listener}'s operator for a new invitation")
                    }
                    "link_version" => format!("upgrade the older of the {listener} and this {dialler}"),
                    _ => format!("pass the {listener}'s reason on to its operator"),
                };
                (CheckStage::Hello, remedy)
            }
        };
        let fault = if matches!(self, Self::Refused { .. }) { Fault::Refused } else { Fault::Unreachable };
        Check { stage, ..check }.failed(fault, self.describe(roles)).with_remedy(remedy)
    }
}

/// Trusts the invitation's CA alone, and verifies the one name that all of a gateway's certificates carry.
/// The CA is the other end's identity, so an invitation outlives a change to its `advertise`.
pub fn client_config(ca_pem: &str) -> Result<Arc<ClientConfig>, TlsError> {
    let name = tls::name_of(&Host::Name(SERVER_NAME.to_owned()));
    let mut config = tls::client_config_for(&tls::pinned(ca_pem)?, Some(name))?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}

/// For `doctor`. Asks each address whether it would accept a link, and makes none, so no caller is disturbed.
pub async fn diagnose(
    link: Arc<config::Link>,
    resolver: &Resolver,
    roles: Roles,
) -> Result<Vec<Check>, TlsError> {
    let client = LinkClient::new(link.clone(), client_config(&link.invitation.ca_pem)?, resolver, roles);
    let check_route = async |route: Route| {
        let check = Check { address: route.socket_addr(), ..Check::new(CheckStage::Hello, &route.host) };
        match client.dial(&route, Purpose::Check).await {
            Ok((_, peer, targets)) => Check { answer: Some((peer.release, targets)), ..check },
            Err(error) => error.fail(check, roles),
        }
    };
    let check_listed = async |listed: &HostPort| match client.dialer.routes(listed).await {
        Ok(routes) => join_all(routes.into_iter().map(&check_route)).await,
        Err(failure) => vec![
            LinkError::Dial(listed.host.clone(), failure).fail(Check::new(CheckStage::Dns, listed), roles),
        ],
    };
    Ok(join_all(link.invitation.addresses.iter().map(check_listed)).await.concat())
}

pub struct LinkClient {
    pub link: Arc<config::Link>,
    pub dialer: Dialer,
    pub roles: Roles,
    tls: TlsConnector,
}

impl LinkClient {
    /// `tls` is [`client_config`] of the invitation's CA.
    pub fn new(link: Arc<config::Link>, tls: Arc<ClientConfig>, resolver: &Resolver, roles: Roles) -> Self {
        Self { dialer: Dialer::new(resolver, link.proxy.as_ref()), tls: tls.into(), link, roles }
    }

    /// Also returns what the other end says that the token reaches.
    pub async fn dial(
        &self,
        route: &Route,
        purpose: Purpose,
    ) -> Result<(Box<dyn Io>, Peer, Vec<String>), LinkError> {
        let failed = |failure| LinkError::Dial(route.host.host.clone(), failure);
        let (wire, heard) =
            LastHeard::watch(self.dialer.connect(&route.target, TIMEOUT).await.map_err(failed)?);
        // The listed name is sent, as any HTTPS client would. Proxies compare it with what was asked for.
        let handshake = self.tls.connect(tls::server_name(&CaCert::System, &route.host.host), wire);
        let handshake = handshake.map_err(|error| Failure::of_io(Stage::Tls, &error));
        let mut tls = within(TIMEOUT, Stage::Tls, handshake).await.map_err(failed)?;
        let hello = Hello::new(&route.host, purpose, self.link.invitation.token.clone());
        let exchange = hello.send(&mut tls).map_err(|error| Failure::of_io(Stage::Upgrade, &error));
        let head = within(TIMEOUT, Stage::Upgrade, exchange).await.map_err(failed)?;
        match Answer::parse(&head).map_err(LinkError::NotAGateway)? {
            Answer::Refusal { code, detail, .. } => Err(LinkError::Refused { code, detail }),
            Answer::Welcome(welcome) if welcome.purpose == purpose && VERSIONS.contains(&welcome.version) => {
                Ok((
                    with_room_for_frames(tls.into()),
                    Peer { version: welcome.version, release: welcome.release, heard },
                    welcome.targets,
                ))
            }
            Answer::Welcome(_) => {
                Err(LinkError::NotAGateway(Malformed("the other end agreed to something that was not asked")))
            }
        }
    }
}
