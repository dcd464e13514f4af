//! One connection on the hub's port: from TLS and the hello to the end of the link.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::{Hub, Link, SiteState, State};
use crate::dial::Cause;
use crate::keys::{SiteToken, TokenError};
use crate::link::channel::Channel;
use crate::link::hello::{self, Answer, Hello, Malformed, Purpose, RELEASE, VERSIONS, Welcome};
use crate::link::message::{Notice, Opening};
use crate::link::meter::{LastHeard, LinkCounters, Wire};
use crate::link::session::{LinkConnection, configured, ended};
use crate::net::Stream;
use crate::net::http::write_head;
use crate::secret::Secret;
use crate::telemetry::Reason;

/// Links of one site to one hub.
pub const MAX_LINKS: usize = 64;

#[derive(Debug, thiserror::Error)]
pub(super) enum Denied {
    #[error("the TLS handshake failed: {0}")]
    Tls(io::Error),
    #[error("the caller does not trust this hub's certificate; a site needs an invitation from this hub")]
    Distrusted,
    #[error("the caller left without a hello")]
    Left,
    #[error("no hello came within `limits.handshake_timeout`")]
    Timeout,
    #[error("{0}; this port is for sites' links")]
    Garbage(#[from] Malformed),
    #[error("the hub speaks link protocol {VERSIONS:?} and the site {0:?}; upgrade the older of the two")]
    Version(Vec<u32>),
    #[error("{0}; run `cmr-gateway invite` on the hub for a new invitation")]
    Token(#[from] TokenError),
    #[error("invitation {} of site {} is revoked; run `cmr-gateway invite` on the hub for a new one", .0.id, .0.site)]
    Revoked(SiteToken),
    #[error("the hub has no site {0}; add it to `hub.sites` in the hub's configuration")]
    UnknownSite(String),
    #[error("site {0} already has {MAX_LINKS} links to this hub; run fewer replicas of it")]
    Full(String),
}

impl Denied {
    /// Its label and HTTP status are part of the protocol.
    fn reason(&self) -> Reason {
        match self {
            Self::Tls(_) | Self::Distrusted => Reason::LinkTls,
            Self::Timeout => Reason::HandshakeTimeout,
            Self::Left | Self::Garbage(_) => Reason::LinkHello,
            Self::Version(_) => Reason::LinkVersion,
            Self::Token(_) => Reason::LinkToken,
            Self::Revoked(_) => Reason::LinkRevoked,
            Self::UnknownSite(_) => Reason::LinkUnknownSite,
            Self::Full(_) => Reason::LinkFull,
        }
    }

    fn from_tls(error: io::Error) -> Self {
        if Cause::of(&error) == Cause::RejectedByPeer { Self::Distrusted } else { Self::Tls(error) }
    }
}

struct Accepted {
    hello: Hello,
    claims: SiteToken,
    welcome: Welcome,
    counters: Arc<LinkCounters>,
}

impl Hub {
    /// Serves one connection on the hub's own port, until it is refused or its link ends. Calls
    /// `on_verified` as soon as the caller has shown a site's token.
    pub async fn serve_link(
        &self,
        stream: Stream,
        peer: SocketAddr,
        handshake_timeout: Duration,
        on_verified: impl FnOnce(),
    ) {
        let deadline = Instant::now() + handshake_timeout;
        let (wire, heard) = Wire::new(stream);
        match timeout_at(deadline, self.handshake(wire, on_verified)).await.unwrap_or(Err(Denied::Timeout)) {
            Ok((tls, accepted)) if accepted.hello.purpose == Purpose::Serve => {
                self.keep_link(tls, accepted, heard, peer, deadline).await;
            }
            Ok((mut tls, _)) => drop(timeout_at(deadline, tls.shutdown()).await),
            // A load balancer's health check connects and leaves.
            Err(Denied::Tls(_)) if heard.get().is_none() => {}
            Err(denied) => self.record(&denied, peer),
        }
    }

    async fn handshake(
        &self,
        wire: Wire,
        on_verified: impl FnOnce(),
    ) -> Result<(TlsStream<Wire>, Accepted), Denied> {
        let acceptor = TlsAcceptor::from(self.state.lock().tls.clone());
        let mut tls = acceptor.accept(wire).await.map_err(Denied::from_tls)?;
        let head = hello::read_head(&mut tls).await.map_err(|_| Denied::Left)?;
        let verdict =
            Hello::parse(&head).map_err(Denied::from).and_then(|hello| self.state.lock().accept(hello));
        match verdict {
            Ok(accepted) => {
                on_verified();
                let answer = Answer::Welcome(accepted.welcome.clone()).render();
                write_head(&mut tls, &answer).await.map_err(|_| Denied::Left)?;
                Ok((tls, accepted))
            }
            Err(denied) => {
                let (code, status) = (denied.reason().label(), denied.reason().http_status().as_u16());
                let answer = Answer::Refusal { status, code: code.to_owned(), detail: denied.to_string() };
                // The refusal stands whether or not the caller stays to hear it.
                let _ = write_head(&mut tls, &answer.render()).await;
                let _ = tls.shutdown().await;
                Err(denied)
            }
        }
    }

    fn record(&self, denied: &Denied, peer: SocketAddr) {
        self.refusals.record("hub", denied.reason(), Some(peer.ip()), &denied.to_string());
        if let Denied::Revoked(SiteToken { site, .. }) | Denied::Full(site) = denied
            && let Some(site) = self.state.lock().sites.get_mut(site.as_str())
        {
            site.last_error = Some(denied.to_string());
        }
    }

    async fn keep_link(
        &self,
        tls: TlsStream<Wire>,
        Accepted { hello, claims, welcome, counters }: Accepted,
        heard: LastHeard,
        source: SocketAddr,
        deadline: Instant,
    ) {
        let handshake = configured!(h2::client::Builder::new()).enable_push(false).handshake(tls);
        let Ok(Ok((requests, mut connection))) = timeout_at(deadline, handshake).await else {
            return self.record(&Denied::Left, source);
        };
        let session = LinkConnection::new(welcome.version, hello.release, heard, counters);
        let link = Arc::new(Link { source, token: hello.token, token_id: claims.id, requests, session });
        let registration = Registration { hub: self, site: &claims.site, link: &link };
        let pings = connection.ping_pong();
        let work = async {
            tokio::select! {
                outcome = connection => ended(outcome),
                why = registration.control(deadline) => why,
            }
        };
        let reason = link.session.supervise(pings, work).await;
        tracing::warn!(site = claims.site, %source, reason, "link down");
        if let Some(site) = self.state.lock().sites.get_mut(claims.site.as_str()) {
            site.last_error = Some(reason);
        }
    }
}

/// A link's place among its site's links, from the site's first notice until this is dropped.
struct Registration<'a> {
    hub: &'a Hub,
    site: &'a str,
    link: &'a Arc<Link>,
}

impl Registration<'_> {
    async fn control(&self, deadline: Instant) -> String {
        let Ok(Some(control)) = timeout_at(deadline, open_control(self.link.requests.clone())).await else {
            return "the site did not accept the control stream".to_owned();
        };
        let own = || Notice { draining: self.hub.draining.load(Relaxed), ..Notice::default() };
        let mut is_listed = false;
        let on_notice = || {
            if !std::mem::replace(&mut is_listed, true) {
                self.enter();
            }
        };
        self.link.session.exchange_notices(control, self.hub.changes.subscribe(), own, on_notice).await
    }

    fn enter(&self) {
        // A reload may have come since the hello.
        let entered = self.hub.state.lock().enter(self.link);
        match entered {
            Ok(()) => {
                let (source, id) = (self.link.source, &self.link.token_id);
                tracing::info!(target: "audit", site = self.site, %source, id, "link up");
            }
            Err(denied) => self.link.session.close(&denied.to_string()),
        }
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        if let Some(site) = self.hub.state.lock().sites.get_mut(self.site) {
            site.links.retain(|link| !Arc::ptr_eq(link, self.link));
        }
    }
}

async fn open_control(requests: SendRequest<Bytes>) -> Option<Channel> {
    let request = Opening::Control.render().ok()?;
    let (response, send) = requests.ready().await.ok()?.send_request(request, false).ok()?;
    let response = response.await.ok().filter(|response| response.status().is_success())?;
    let (channel, pump) = Channel::new(Arc::default());
    tokio::spawn(pump.run(send, response.into_body()));
    Some(channel)
}

impl State {
    fn accept(&mut self, hello: Hello) -> Result<Accepted, Denied> {
        let offered = || hello.versions.iter().copied().take(16).collect();
        let version = hello.best_version(VERSIONS).ok_or_else(|| Denied::Version(offered()))?;
        let (claims, site) = self.site_with_room(&hello.token)?;
        let targets = site.ports.keys().map(|target| target.to_string()).collect();
        let welcome = Welcome { purpose: hello.purpose, version, release: RELEASE.to_owned(), targets };
        Ok(Accepted { hello, claims, welcome, counters: site.counters.clone() })
    }

    fn enter(&mut self, link: &Arc<Link>) -> Result<(), Denied> {
        let (_, site) = self.site_with_room(&link.token)?;
        site.links.push(link.clone());
        site.counters.links.fetch_add(1, Relaxed);
        Ok(())
    }

    fn site_with_room(&mut self, token: &Secret) -> Result<(SiteToken, &mut SiteState), Denied> {
        let claims = self.verify(token)?;
        match self.sites.get_mut(claims.site.as_str()) {
            None => Err(Denied::UnknownSite(claims.site)),
            Some(site) if site.links.len() >= MAX_LINKS => Err(Denied::Full(claims.site)),
            Some(site) => Ok((claims, site)),
        }
    }

    pub(super) fn verify(&self, token: &Secret) -> Result<SiteToken, Denied> {
        let claims: SiteToken = self.keys.verify(token.expose())?;
        if self.revoked.contains(&claims.id) { Err(Denied::Revoked(claims)) } else { Ok(claims) }
    }
}
