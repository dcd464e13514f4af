//! One connection on the hub's port: from TLS and the hello to the end of the link.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::{Hub, Link, SiteState, State};
use crate::keys::{SiteToken, TokenError};
use crate::link::accept::accept;
use crate::link::message::Notice;
use crate::link::meter::LinkCounters;
use crate::link::opener::Opener;
use crate::link::session::{Roles, Upgraded};
use crate::net::Stream;
use crate::secret::Secret;
use crate::telemetry::{Reason, Refusal};

/// Links of one site to one hub.
pub const MAX_LINKS: usize = 64;

#[derive(Debug, thiserror::Error)]
pub(super) enum Denied {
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
            Self::Token(_) => Reason::LinkToken,
            Self::Revoked(_) => Reason::LinkRevoked,
            Self::UnknownSite(_) => Reason::LinkUnknownSite,
            Self::Full(_) => Reason::LinkFull,
        }
    }
}

struct Accepted {
    token: Secret,
    claims: SiteToken,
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
        let (tls, deadline) = (self.state.lock().tls.clone(), Instant::now() + handshake_timeout);
        let verify = |token: &Secret| {
            let accepted = self.state.lock().accept(token);
            accepted.inspect(|_| on_verified())
        };
        match accept(stream, tls, Roles::HUB, deadline, verify).await {
            Ok(Some((upgraded, accepted))) => self.keep_link(upgraded, accepted, peer).await,
            Ok(None) => {}
            Err(refusal) => self.refusals.record("hub", refusal.reason, Some(peer.ip()), &refusal.detail),
        }
    }

    async fn keep_link(
        &self,
        upgraded: Upgraded,
        Accepted { token, claims, counters }: Accepted,
        source: SocketAddr,
    ) {
        let own = || Notice { draining: self.draining.load(Relaxed), ..Notice::default() };
        let mut registration = None;
        let on_notice = |opener: &Arc<Opener>| {
            registration.get_or_insert_with(|| {
                let link = Link {
                    source,
                    token: token.clone(),
                    token_id: claims.id.clone(),
                    opener: opener.clone(),
                };
                Registration::enter(self, &claims.site, Arc::new(link))
            });
        };
        let reason = Opener::run(upgraded, counters, self.changes.subscribe(), own, on_notice).await;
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
    link: Arc<Link>,
}

impl<'a> Registration<'a> {
    fn enter(hub: &'a Hub, site: &'a str, link: Arc<Link>) -> Self {
        // A reload may have come since the hello.
        let entered = hub.state.lock().enter(&link);
        match entered {
            Ok(()) => {
                tracing::info!(target: "audit", site, source = %link.source, id = link.token_id, "link up")
            }
            Err(denied) => link.opener.connection.close(&denied.to_string()),
        }
        Self { hub, site, link }
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        if let Some(site) = self.hub.state.lock().sites.get_mut(self.site) {
            site.links.retain(|link| !Arc::ptr_eq(link, &self.link));
        }
    }
}

impl State {
    /// Also returns the names of the site's ports.
    fn accept(&mut self, token: &Secret) -> Result<(Accepted, Vec<String>), Refusal> {
        let denied = match self.site_with_room(token) {
            Ok((claims, site)) => {
                let targets = site.ports.keys().map(|target| target.to_string()).collect();
                return Ok((
                    Accepted { token: token.clone(), claims, counters: site.counters.clone() },
                    targets,
                ));
            }
            Err(denied) => denied,
        };
        if let Denied::Revoked(SiteToken { site, .. }) | Denied::Full(site) = &denied
            && let Some(site) = self.sites.get_mut(site.as_str())
        {
            site.last_error = Some(denied.to_string());
        }
        Err(Refusal::new(denied.reason(), denied.to_string()))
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
        if self.access.is_revoked(&claims.id) { Err(Denied::Revoked(claims)) } else { Ok(claims) }
    }
}
