//! The state of one consumer connection: who has logged in, what is in flight, what it passed on.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use super::calls::{Call, Calls};
use super::local::Local;
use super::login::{Login, Path};
use super::renewal::{CacheKeys, Spliced};
use super::updater::AddressWatchers;
use super::{Credential, Observer, Rules, Subrequest, grants, workload};
use crate::config::Auth;
use crate::juju::OfferUuid;
use crate::keys::Grant;
use crate::net::HostPort;
use crate::telemetry::{Reason, Refusal};

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Pass the original bytes on.
    Forward,
    /// Pass this text on instead.
    Rewrite(String),
    /// Forward the request with renewed macaroons spliced in.
    Splice(Spliced),
    /// Pass nothing on, and send this to the consumer.
    Answer(String),
    /// The same, for a call that ends others.
    Answers(Vec<String>),
    /// Pass nothing on. Make these requests, and call [`Session::resume`] as each ends.
    Hold {
        id: u64,
        requests: Vec<Subrequest>,
    },
    Discard,
    /// There is no call to answer, so the connection must end.
    Close(Refusal),
}

#[cfg(any(test, fuzzing))]
impl Verdict {
    /// A splice as the rewrite that the controller sees.
    pub fn joined(self) -> Self {
        match self {
            Self::Splice(spliced) => Self::Rewrite(String::from_utf8_lossy(&spliced.parts().concat()).into()),
            other => other,
        }
    }
}

pub struct Session {
    pub(super) rules: Arc<Rules>,
    pub(super) path: Path,
    pub(super) source: IpAddr,
    /// The `Host` that the caller dialled.
    pub(super) host: HostPort,
    pub(super) cache_keys: CacheKeys,
    pub(super) login: Login,
    pub(super) in_flight: Calls,
    /// Every credential here is valid under `rules`: [`Session::adopt`] ends the session otherwise.
    pub(super) credentials: Vec<Arc<Credential>>,
    pub(super) latest: Option<grants::LastVerified>,
    /// A relation watcher's events do not name their offer.
    pub(super) watched_offers: BTreeMap<String, OfferUuid>,
    pub(super) address_watchers: AddressWatchers,
    /// `None` once the connection has a controller.
    pub(super) local: Option<Box<Local>>,
}

impl Session {
    pub fn new(rules: Arc<Rules>, path: Path, source: IpAddr, host: HostPort) -> Self {
        Self {
            rules,
            path,
            source,
            host,
            cache_keys: CacheKeys::new(),
            login: Login::NotTried,
            in_flight: Calls::default(),
            credentials: Vec::new(),
            latest: None,
            watched_offers: BTreeMap::new(),
            address_watchers: AddressWatchers::default(),
            local: None,
        }
    }

    pub fn rules(&self) -> &Arc<Rules> {
        &self.rules
    }

    pub fn path(&self) -> Path {
        self.path
    }

    pub fn has_tried_login(&self) -> bool {
        self.login != Login::NotTried
    }

    pub fn awaits_login_reply(&self) -> bool {
        matches!(self.login, Login::Sent { .. })
    }

    pub fn awaits_anonymous_login_reply(&self) -> bool {
        matches!(self.login, Login::Sent { as_user: false })
    }

    /// Whether the caller has shown no credential and no user's login, so that the `stranger_` limits apply.
    pub fn is_stranger(&self) -> bool {
        self.credentials.is_empty() && !matches!(self.login, Login::User(_))
    }

    /// The size of the largest request allowed now, and the key that sets it.
    pub fn request_limit(&self) -> (usize, Reason) {
        let limits = &self.rules.shared.limits;
        if self.is_stranger() {
            (limits.stranger_max_message, Reason::StrangerMaxMessage)
        } else {
            (limits.max_message, Reason::MaxMessage)
        }
    }

    /// Whether some call will finish by itself, unlike a watcher's.
    pub fn is_busy(&self) -> bool {
        self.in_flight.iter().any(|call| !call.method.reply.waits())
    }

    /// The memory that the calls in flight and the relation watchers take.
    pub fn held(&self) -> usize {
        let login = self.local.as_deref().map_or(0, Local::held);
        login + self.in_flight.held() + self.watched_offers.len() * 2 * size_of::<(String, OfferUuid)>()
    }

    pub fn held_by(&self, id: u64) -> usize {
        self.in_flight.get(id).map_or(0, Call::size)
    }

    /// Whose share the subrequests of a call take.
    pub fn credential_of(&self, id: u64) -> Option<Arc<Credential>> {
        self.in_flight.get(id)?.credentials.first().cloned()
    }

    /// Answers for every call in flight, for a connection that is about to close.
    pub fn abandon(&mut self, why: &str, observer: &mut dyn Observer) -> Vec<String> {
        let refusal = Refusal::new(Reason::Draining, why);
        let answer = |(id, mut call): (u64, Call)| {
            let answer = refusal.reply_to(id);
            call.record_reads(&Verdict::Forward, &answer, false, observer);
            answer
        };
        std::mem::take(&mut self.in_flight).into_unanswered().map(answer).collect()
    }

    /// Moves to reloaded rules. Returns what to tell the consumer, or why the connection must close.
    pub fn adopt(&mut self, rules: Arc<Rules>) -> Result<Vec<String>, Refusal> {
        let old = std::mem::replace(&mut self.rules, rules);
        self.latest = None;
        let new = &*self.rules;
        if old.controller.uuid != new.controller.uuid {
            return Err(changed("the controller's uuid"));
        }
        if !new.controller.allows_source(self.source) {
            return Err(Refusal::source_not_allowed());
        }
        self.login.check_policy(new)?;
        self.credentials.iter().try_for_each(|credential| check_still_valid(credential, &old, new))?;
        Ok(if old.advertised.addresses == new.advertised.addresses {
            Vec::new()
        } else {
            self.announce_addresses()
        })
    }

    pub(super) fn workload(&self, offer: OfferUuid, now: SystemTime) -> workload::EventContext<'_> {
        workload::EventContext {
            offer,
            source: self.source,
            rules: self.rules.shared.rewrites_of(offer),
            coverage: &self.rules.shared.coverage,
            now,
        }
    }
}

fn check_still_valid(credential: &Credential, old: &Rules, new: &Rules) -> Result<(), Refusal> {
    credential.check_policy(new)?;
    let (was_off, is_off) = (old.controller.auth == Auth::Off, new.controller.auth == Auth::Off);
    if was_off && !is_off {
        return Err(changed("auth"));
    }
    match credential {
        Credential::Granted { token, .. } if !is_off && old.shared.keys != new.shared.keys => {
            new.shared.keys.verify::<Grant>(token.expose()).map_err(grants::invalid_grant)?;
        }
        // Only a new registration puts the grant into the relation macaroons that the consumer stores.
        Credential::Ungranted { fingerprint: Some(id), model, .. }
            if !is_off && new.shared.access.admission(id, new.controller.uuid, *model).is_some() =>
        {
            return Err(changed("the list of admitted macaroons"));
        }
        _ => {}
    }
    // Juju sends the settings again only to a new connection.
    match credential.offer() {
        Some(offer) if old.shared.rewrites_of(offer) != new.shared.rewrites_of(offer) => {
            Err(changed("a rewrite of this offer"))
        }
        _ => Ok(()),
    }
}

fn changed(what: &str) -> Refusal {
    Refusal::new(Reason::Reconfigured, format!("{what} changed at the gateway; reconnect"))
}
