//! The links that one site has made to a hub, or importers to one export: who may have one, and for how long.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::message::{Notice, Opening};
use super::protocol::meter::{LinkCounters, Meter};
use super::protocol::session::{LinkConnection, Peer};
use super::{AcceptedLinkStatus, AcceptorStatus, Incoming, LinkContext, Roles};
use crate::access::Access;
use crate::config::Name;
use crate::keys::{ExportToken, Keys, SiteToken};
use crate::net::{Entrance, Io, Origin};
use crate::secret::Secret;
use crate::telemetry::{Reason, Refusal};

pub struct Acceptor {
    roles: Roles,
    name: Name,
    entrance: Entrance<AcceptorSettings>,
    notice: watch::Sender<Notice>,
    state: Mutex<State>,
    counters: Arc<LinkCounters>,
    context: LinkContext,
    /// `None` at the end that opens the streams.
    on_stream: Option<OnStream>,
}

/// Must not block.
type OnStream = Box<dyn Fn(&Arc<AcceptedLink>, Opening, Incoming) -> Result<(), Refusal> + Send + Sync>;
type CheckOrigin = Arc<dyn Fn(&Origin) -> Result<(), Refusal> + Send + Sync>;

#[derive(Clone)]
pub struct AcceptorSettings {
    pub keys: Arc<Keys>,
    pub access: Arc<Access>,
    pub check_origin: CheckOrigin,
    /// What `doctor` is told that the token reaches.
    pub targets: Vec<String>,
}

#[derive(Default)]
struct State {
    links: Vec<Arc<AcceptedLink>>,
    last_error: Option<String>,
}

pub struct AcceptedLink {
    pub origin: Origin,
    pub token_id: String,
    /// Kept so that new keys can judge it again.
    token: Secret,
    pub(super) connection: Arc<LinkConnection>,
}

/// A link's place among the acceptor's, from its hello until this is dropped.
pub(super) struct Registration<'a> {
    acceptor: &'a Acceptor,
    link: Arc<AcceptedLink>,
}

impl Acceptor {
    pub fn new(
        roles: Roles,
        name: Name,
        settings: AcceptorSettings,
        context: &LinkContext,
        on_stream: Option<OnStream>,
    ) -> Arc<Self> {
        let (notice, state, counters) = Default::default();
        let (entrance, context) = (Entrance::new(settings), context.clone());
        Arc::new(Self { roles, name, entrance, notice, state, counters, context, on_stream })
    }

    /// Closes the links that the new settings forbid, and no others.
    pub fn reconfigure(&self, settings: AcceptorSettings) {
        self.entrance.reconfigure(settings);
    }

    pub fn set_access(&self, access: Arc<Access>) {
        self.reconfigure(AcceptorSettings { access, ..(*self.entrance.settings()).clone() });
    }

    /// Asks sites to end their relays, and importers to prefer other replicas. New streams still pass.
    pub fn drain(&self) {
        self.notice.send_modify(|notice| notice.draining = true);
    }

    /// Ends every link, and accepts no more.
    pub fn close(&self) {
        self.entrance.close();
    }

    pub fn status(&self) -> AcceptorStatus {
        let state = self.state.lock();
        let links = state.links.iter().map(|link| AcceptedLinkStatus {
            source: link.origin.peer,
            token_id: link.token_id.clone(),
            session: link.connection.status(),
        });
        AcceptorStatus {
            links: links.collect(),
            last_error: state.last_error.clone(),
            totals: self.counters.totals(),
        }
    }

    pub(super) fn is_draining(&self) -> bool {
        self.notice.borrow().draining
    }

    pub(super) fn connections(&self) -> Vec<Arc<LinkConnection>> {
        self.state.lock().links.iter().map(|link| link.connection.clone()).collect()
    }

    pub(super) fn targets(&self) -> Vec<String> {
        self.entrance.settings().targets.clone()
    }

    pub(super) fn check_origin(&self, origin: &Origin) -> Result<(), Refusal> {
        (self.entrance.settings().check_origin)(origin)
    }

    /// With no `peer` the hello is only judged.
    pub(super) fn register(
        &self,
        token: Secret,
        origin: &Origin,
        peer: Option<Peer>,
    ) -> Result<Option<Registration<'_>>, Refusal> {
        let Roles { subject, max_links, .. } = self.roles;
        // The port has read the token too, but this acceptor's keys may be newer.
        let verdict =
            self.entrance.settings_if_open().and_then(|settings| self.check(&settings, &token, origin));
        let mut state = self.state.lock();
        let full = format!("{subject} {} already has {max_links} links; run fewer replicas", self.name);
        let verdict = if state.links.len() < max_links {
            verdict
        } else {
            verdict.and(Err(Refusal::new(Reason::LinkFull, full)))
        };
        let token_id = verdict.inspect_err(|refusal| state.last_error = Some(refusal.detail.clone()))?;
        let Some(peer) = peer else { return Ok(None) };
        let (site, export) = self.roles.log_fields(&self.name);
        tracing::info!(target: "audit", site, export, source = %origin.peer, id = token_id, "link up");
        self.counters.links.fetch_add(1, Relaxed);
        let meter = Meter::new(&self.context, &self.counters, Some(origin.peer.ip()));
        let connection = LinkConnection::new(peer, meter);
        let link = Arc::new(AcceptedLink { origin: origin.clone(), token_id, token, connection });
        state.links.push(link.clone());
        Ok(Some(Registration { acceptor: self, link }))
    }

    /// Returns the token's id.
    fn check(&self, settings: &AcceptorSettings, token: &Secret, origin: &Origin) -> Result<String, Refusal> {
        let (Roles { listener, subject, invite, .. }, (id, name)) =
            (self.roles, read_token(self.roles, &settings.keys, token)?);
        if settings.access.is_revoked(&id) {
            let detail = format!(
                "invitation {id} of {subject} {name} is revoked; run `{invite}` on the {listener} for a new one"
            );
            return Err(Refusal::new(Reason::LinkRevoked, detail));
        }
        (settings.check_origin)(origin).map(|()| id)
    }
}

/// Returns the token's id, and the site or export that it is for.
pub(super) fn read_token(roles: Roles, keys: &Keys, token: &Secret) -> Result<(String, String), Refusal> {
    let claims = match roles {
        Roles::HUB => keys.verify(token.expose()).map(|SiteToken { id, site }| (id, site)),
        _ => keys.verify(token.expose()).map(|ExportToken { id, export }| (id, export)),
    };
    claims.map_err(|error| {
        let Roles { listener, invite, .. } = roles;
        Refusal::new(
            Reason::LinkToken,
            format!("{error}; run `{invite}` on the {listener} for a new invitation"),
        )
    })
}

impl Registration<'_> {
    /// Keeps the link until it ends or is forbidden.
    pub async fn serve(self, io: Box<dyn Io>) {
        let Self { acceptor, link } = &self;
        let source = link.origin.peer;
        let on_stream = acceptor.on_stream.as_ref().map(|on_stream| {
            move |opening: Result<Opening, Refusal>, incoming| {
                if let Err(refusal) = opening.and_then(|opening| on_stream(link, opening, incoming)) {
                    acceptor.context.refuse(&acceptor.name, &refusal, source);
                }
            }
        });
        let run = pin!(link.connection.run(io, acceptor.notice.subscribe(), || {}, on_stream).map(Ok));
        let check = |settings: &_| acceptor.check(settings, &link.token, &link.origin).map(drop);
        let reason = acceptor.entrance.guard(check, run).await.unwrap_or_else(|refusal| refusal.detail);
        let (site, export) = acceptor.roles.log_fields(&acceptor.name);
        tracing::warn!(site, export, %source, reason, "link down");
        acceptor.state.lock().last_error = Some(reason);
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.link.connection.close("the link has ended");
        self.acceptor.state.lock().links.retain(|link| !Arc::ptr_eq(link, &self.link));
    }
}
