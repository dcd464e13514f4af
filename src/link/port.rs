//! The socket, or name on a link, that sites or importers dial: TLS, the hello, and the answer to it.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustls::ServerConfig;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::{TlsAcceptor, TlsStream};

use super::Roles;
use super::acceptor::{Acceptor, Registration, read_token};
use super::hello::{self, Answer, Hello, Purpose, RELEASE, VERSIONS, Welcome};
use super::protocol::meter::LastHeard;
use super::protocol::session::{Peer, with_room_for_frames};
use crate::config::Name;
use crate::dial::Cause;
use crate::keys::Keys;
use crate::net::http::write_head;
use crate::net::{Origin, Stream};
use crate::telemetry::{Reason, Refusal};

pub struct LinkPort {
    pub roles: Roles,
    pub tls: Arc<ServerConfig>,
    pub keys: Arc<Keys>,
    /// By the site or export that a token names.
    pub acceptors: BTreeMap<Name, Arc<Acceptor>>,
}

impl LinkPort {
    /// What can be refused before spending a handshake on the caller.
    pub fn check_origin(&self, origin: &Origin) -> Result<(), Refusal> {
        let verdicts = self.acceptors.values().map(|acceptor| acceptor.check_origin(origin));
        verdicts.reduce(Result::or).unwrap_or(Ok(()))
    }

    /// Serves one connection until it is refused or its link ends. Calls `on_verified` as soon as the caller
    /// has shown a good token.
    pub async fn serve(
        &self,
        stream: Stream,
        origin: &Origin,
        deadline: Instant,
        on_verified: impl FnOnce(),
    ) -> Result<(), Refusal> {
        let timed_out =
            |_| Refusal::new(Reason::HandshakeTimeout, "no hello came within `limits.handshake_timeout`");
        let handshake = timeout_at(deadline, self.handshake(stream, origin, on_verified));
        if let Some((tls, registration)) = handshake.await.map_err(timed_out)?? {
            registration.serve(with_room_for_frames(tls)).await;
        }
        Ok(())
    }

    /// Returns `None` for a caller that wanted no link: `doctor`, or a load balancer.
    async fn handshake(
        &self,
        stream: Stream,
        origin: &Origin,
        on_verified: impl FnOnce(),
    ) -> Result<Option<(TlsStream<Stream>, Registration<'_>)>, Refusal> {
        let (Roles { listener, dialler, .. }, (wire, heard)) = (self.roles, LastHeard::watch(stream));
        let mut tls = match TlsAcceptor::from(self.tls.clone()).accept(wire).await {
            Ok(tls) => TlsStream::from(tls),
            Err(_) if heard.get().is_none() => return Ok(None),
            Err(error) if Cause::of(&error) == Cause::RejectedByPeer => {
                let detail = format!(
                    "the caller does not trust this {listener}'s certificate; the {dialler} needs an invitation from this {listener}"
                );
                return Err(Refusal::new(Reason::LinkTls, detail));
            }
            Err(error) => {
                return Err(Refusal::new(Reason::LinkTls, format!("the TLS handshake failed: {error}")));
            }
        };
        let left = |_| Refusal::new(Reason::LinkHello, "the caller left without a hello");
        let head = hello::read_head(&mut tls).await.map_err(left)?;
        let (answer, outcome) = match self.judge(&head, origin, heard) {
            Ok((welcome, registration)) => {
                on_verified();
                (Answer::Welcome(welcome), Ok(registration))
            }
            Err(refusal) => {
                let (status, code) =
                    (refusal.reason.http_status().as_u16(), refusal.reason.label().to_owned());
                (Answer::Refusal { status, code, detail: refusal.detail.clone() }, Err(refusal))
            }
        };
        // A refusal stands whether or not the caller stays to hear it, and a link notices that it has left.
        let _ = write_head(&mut tls, &answer.render()).await;
        if !matches!(outcome, Ok(Some(_))) {
            let _ = tls.shutdown().await;
        }
        Ok(outcome?.map(|registration| (tls, registration)))
    }

    fn judge(
        &self,
        head: &[u8],
        origin: &Origin,
        heard: LastHeard,
    ) -> Result<(Welcome, Option<Registration<'_>>), Refusal> {
        let Roles { listener, dialler, .. } = self.roles;
        let hello = Hello::parse(head).map_err(|error| {
            Refusal::new(Reason::LinkHello, format!("{error}; this port is for {dialler}s' links"))
        })?;
        let Some(version) = hello.best_version(VERSIONS) else {
            let offered = &hello.versions[..hello.versions.len().min(16)];
            let detail = format!(
                "the {listener} speaks link protocol {VERSIONS:?} and the {dialler} {offered:?}; upgrade the older of the two"
            );
            return Err(Refusal::new(Reason::LinkVersion, detail));
        };
        let (_, name) = read_token(self.roles, &self.keys, &hello.token)?;
        let acceptor = self.acceptors.get(name.as_str()).ok_or_else(|| match self.roles {
            Roles::HUB => Refusal::new(
                Reason::LinkUnknownSite,
                format!("the hub has no site {name}; add it to `hub.sites` in the hub's configuration"),
            ),
            _ => Refusal::new(Reason::UnknownExport, format!("there is no export {name} at this address")),
        })?;
        let peer =
            (hello.purpose == Purpose::Serve).then_some(Peer { version, release: hello.release, heard });
        let registration = acceptor.register(hello.token, origin, peer)?;
        let welcome = Welcome {
            purpose: hello.purpose,
            version,
            release: RELEASE.to_owned(),
            targets: acceptor.targets(),
        };
        Ok((welcome, registration))
    }
}
