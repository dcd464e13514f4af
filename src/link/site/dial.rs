//! One attempt to reach a hub, up to its answer to the hello.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use rustls::ClientConfig;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::verify;
use crate::config;
use crate::dial::{Cause, Dialer, Failure, Resolver, Route, Stage, within};
use crate::link::hello::{self, Answer, Hello, Malformed, Purpose, RELEASE, VERSIONS, Welcome};
use crate::link::meter::{LastHeard, Wire};
use crate::net::Host;
use crate::net::http::write_head;

/// For each stage.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("{}", describe(.0, .1))]
    Dial(Host, Failure),
    #[error(transparent)]
    NotAHub(#[from] Malformed),
    #[error("the hub refused the link: {detail}")]
    Refused { code: String, detail: String },
}

fn describe(hub: &Host, Failure { stage, cause, detail }: &Failure) -> String {
    match stage {
        Stage::Dns => format!("{hub} does not resolve: {detail}"),
        Stage::Proxy if *cause == Cause::Timeout => format!("the connection to the proxy failed: {detail}"),
        Stage::Proxy => detail.clone(),
        Stage::Tcp => format!("cannot connect: {detail}"),
        _ if *cause == Cause::OutOfDate => "the hub's certificate is not valid at this time".into(),
        _ if cause.is_certificate() => "the hub's certificate is not from the CA in the invitation".into(),
        Stage::Tls => format!("the TLS handshake failed: {detail}"),
        _ => format!("the hub did not answer the hello: {detail}"),
    }
}

pub struct HubClient {
    pub link: Arc<config::Link>,
    pub dialer: Dialer,
    tls: TlsConnector,
}

pub struct Upgraded {
    pub tls: TlsStream<Wire>,
    pub heard: LastHeard,
    pub welcome: Welcome,
}

impl HubClient {
    pub fn new(link: Arc<config::Link>, tls: Arc<ClientConfig>, resolver: &Resolver) -> Self {
        Self { dialer: Dialer::new(resolver, link.proxy.as_ref()), tls: tls.into(), link }
    }

    pub async fn dial(&self, route: &Route, purpose: Purpose) -> Result<Upgraded, LinkError> {
        let failed = |failure| LinkError::Dial(route.host.host.clone(), failure);
        let (tls, heard, head) = self.say_hello(route, purpose).await.map_err(failed)?;
        match Answer::parse(&head)? {
            Answer::Refusal { code, detail, .. } => Err(LinkError::Refused { code, detail }),
            Answer::Welcome(welcome) if welcome.purpose == purpose && VERSIONS.contains(&welcome.version) => {
                Ok(Upgraded { tls, heard, welcome })
            }
            Answer::Welcome(_) => Err(Malformed("the hub agreed to something that was not asked").into()),
        }
    }

    /// Also returns the head of the answer. The token is sent only to a verified hub.
    async fn say_hello(
        &self,
        route: &Route,
        purpose: Purpose,
    ) -> Result<(TlsStream<Wire>, LastHeard, Vec<u8>), Failure> {
        let (wire, heard) = Wire::new(self.dialer.connect(&route.target, TIMEOUT).await?);
        let handshake = self.tls.connect(verify::server_name(&route.host.host), wire);
        let handshake = handshake.map_err(|error| Failure::of_io(Stage::Tls, &error));
        let mut tls = within(TIMEOUT, Stage::Tls, handshake).await?;
        let hello = Hello {
            host: route.host.to_string(),
            versions: VERSIONS.to_vec(),
            purpose,
            release: RELEASE.to_owned(),
            token: self.link.invitation.token.clone(),
        };
        let exchange = async {
            write_head(&mut tls, &hello.render()).await?;
            hello::read_head(&mut tls).await
        };
        let exchange = exchange.map_err(|error| Failure::of_io(Stage::Upgrade, &error));
        let head = within(TIMEOUT, Stage::Upgrade, exchange).await?;
        Ok((tls, heard, head))
    }
}
