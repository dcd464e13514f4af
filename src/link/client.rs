//! The dialling end of a new link, up to the answer to its hello.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use rustls::ClientConfig;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::hello::{Answer, Hello, Malformed, Purpose, VERSIONS};
use super::meter::{LastHeard, Wire};
use super::session::{Roles, Upgraded};
use super::status::{HubAddressStatus, SessionStatus};
use super::verify;
use crate::config;
use crate::dial::{Cause, Dialer, Failure, Peers, Resolver, Route, Stage, within};
use crate::net::Host;
use crate::telemetry::{Reason, Refusals};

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
}

pub struct LinkClient {
    pub link: Arc<config::Link>,
    pub dialer: Dialer,
    pub(super) roles: Roles,
    tls: TlsConnector,
}

impl LinkClient {
    /// `tls` is [`verify::client_config`] of the invitation's CA.
    pub fn new(link: Arc<config::Link>, tls: Arc<ClientConfig>, resolver: &Resolver, roles: Roles) -> Self {
        Self { dialer: Dialer::new(resolver, link.proxy.as_ref()), tls: tls.into(), link, roles }
    }

    /// A failure that is more than the network's is also recorded in `refusals`.
    pub async fn link_to(&self, route: &Route, refusals: &Refusals) -> Result<Upgraded, String> {
        self.dial(route, Purpose::Serve).await.map(|(upgraded, _)| upgraded).map_err(|error| {
            let text = error.describe(self.roles);
            let reason = match error {
                LinkError::Dial(_, failure) if failure.cause.is_certificate() => Reason::LinkHubCertificate,
                LinkError::Dial(..) => return text,
                LinkError::NotAGateway(_) => Reason::LinkHello,
                LinkError::Refused { .. } => Reason::LinkRefused,
            };
            refusals.record(&self.link.name, reason, None, &format!("{}: {text}", route.target));
            text
        })
    }

    /// One for each address of the invitation, as DNS has them.
    pub fn statuses<T: Clone + Send + Sync + 'static>(
        &self,
        peers: &Peers<T>,
        status: impl Fn(T) -> SessionStatus,
    ) -> Vec<HubAddressStatus> {
        let addresses = peers.all().into_iter().map(|peer| HubAddressStatus {
            hub: peer.route.host,
            address: peer.route.target,
            session: peer.session.map(&status),
            error: peer.error,
        });
        let unresolved = peers.unresolved().into_iter().map(|(hub, failure)| {
            let error =
                failure.map(|failure| LinkError::Dial(hub.host.clone(), failure).describe(self.roles));
            HubAddressStatus { hub: hub.clone(), address: hub, session: None, error }
        });
        addresses.chain(unresolved).collect()
    }

    /// Also returns what the other end says that the token reaches.
    pub(super) async fn dial(
        &self,
        route: &Route,
        purpose: Purpose,
    ) -> Result<(Upgraded, Vec<String>), LinkError> {
        let failed = |failure| LinkError::Dial(route.host.host.clone(), failure);
        let (tls, heard, head) = self.say_hello(route, purpose).await.map_err(failed)?;
        match Answer::parse(&head).map_err(LinkError::NotAGateway)? {
            Answer::Refusal { code, detail, .. } => Err(LinkError::Refused { code, detail }),
            Answer::Welcome(welcome) if welcome.purpose == purpose && VERSIONS.contains(&welcome.version) => {
                let upgraded = Upgraded {
                    tls: tls.into(),
                    heard,
                    version: welcome.version,
                    peer_release: welcome.release,
                };
                Ok((upgraded, welcome.targets))
            }
            Answer::Welcome(_) => {
                Err(LinkError::NotAGateway(Malformed("the other end agreed to something that was not asked")))
            }
        }
    }

    /// Also returns the head of the answer. The token is sent only to a verified peer.
    async fn say_hello(
        &self,
        route: &Route,
        purpose: Purpose,
    ) -> Result<(TlsStream<Wire>, LastHeard, Vec<u8>), Failure> {
        let (wire, heard) = Wire::new(self.dialer.connect(&route.target, TIMEOUT).await?);
        let handshake = self.tls.connect(verify::server_name(&route.host.host), wire);
        let handshake = handshake.map_err(|error| Failure::of_io(Stage::Tls, &error));
        let mut tls = within(TIMEOUT, Stage::Tls, handshake).await?;
        let hello = Hello::new(&route.host, purpose, self.link.invitation.token.clone());
        let exchange = hello.send(&mut tls).map_err(|error| Failure::of_io(Stage::Upgrade, &error));
        let head = within(TIMEOUT, Stage::Upgrade, exchange).await?;
        Ok((tls, heard, head))
    }
}
