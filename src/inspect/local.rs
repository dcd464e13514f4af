//! What a session answers before it has a controller: an anonymous Login, from a real answer, and pings.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use serde::Deserialize;

use super::calls::Call;
use super::login::Login;
use super::methods::{Args, Method};
use super::{Credential, Event, Observer, Session, Subrequest, Verdict};
use crate::juju::client::Reply;
use crate::juju::json::Json;
use crate::juju::{ControllerUuid, envelope};
use crate::telemetry::{Reason, Refusal};

/// The version of `Admin` whose answers are remembered. Every Juju since 2.0 logs in with it.
const ADMIN_VERSION: i64 = 3;

/// A controller's reply to an anonymous Login, which may be an error.
pub struct LoginReply {
    /// The text after the `request-id`.
    members: String,
    /// `None` unless the Login succeeded.
    terms: Option<Terms>,
}

/// All that a consumer's later calls depend on.
#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Terms {
    controller_tag: String,
    model_tag: Option<String>,
    server_version: Option<String>,
    facades: Option<BTreeSet<Facade>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
struct Facade {
    name: String,
    versions: Option<BTreeSet<u32>>,
}

impl LoginReply {
    pub fn read(message: &[u8]) -> Result<Self, Refusal> {
        let without_id = || {
            let mut json = Json::parse(str::from_utf8(message).ok()?).ok()?;
            json.fields().ok()?.remove_field("request-id");
            Some(json.take_message().strip_prefix('{')?.to_owned())
        };
        let members = without_id().ok_or_else(|| {
            Refusal::new(Reason::UnreadableReply, "the controller's reply to a Login is unreadable")
        })?;
        let terms = serde_json::from_slice::<Reply>(message).ok().and_then(|reply| reply.into_result().ok());
        Ok(Self { members, terms })
    }

    /// Who accepted the Login, if it was accepted.
    pub fn controller(&self) -> Option<ControllerUuid> {
        ControllerUuid::from_tag(&self.terms.as_ref()?.controller_tag)
    }

    pub fn server_version(&self) -> Option<&str> {
        self.terms.as_ref()?.server_version.as_deref()
    }

    /// Whether both succeeded, and a consumer that was given one can go on under the other.
    pub fn agrees_with(&self, other: &Self) -> bool {
        self.terms.is_some() && self.terms == other.terms
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }
}

/// The state of a session that has no controller yet.
#[derive(Default)]
pub(super) struct Local {
    /// The consumer's own Login, which the controller gets before any call.
    request: Bytes,
    /// What that Login was answered with, if it succeeded.
    given: Option<Arc<LoginReply>>,
    is_controller_down: bool,
}

impl Local {
    pub fn held(&self) -> usize {
        self.request.len()
    }
}

impl Session {
    /// For a connection whose upgrade was answered with no dial. What it forwards must wait for [`Self::tie`].
    pub fn without_controller(self) -> Self {
        Self { local: Some(Box::default()), ..self }
    }

    /// Says whether pings may still be answered in the controller's place.
    pub fn note_health(&mut self, is_healthy: bool) {
        self.local.iter_mut().for_each(|local| local.is_controller_down = !is_healthy);
    }

    /// The Login that the gateway has answered, and the controller has yet to see.
    pub fn owed_login(&self) -> Option<Bytes> {
        self.local.as_ref().filter(|local| local.given.is_some()).map(|local| local.request.clone())
    }

    /// Whose turn a dial takes.
    pub fn first_credential(&self) -> Option<Arc<Credential>> {
        self.credentials.first().cloned()
    }

    /// Takes the controller's reply to [`Self::owed_login`]. After an error nothing may be sent to it.
    pub fn tie(&mut self, real: Option<&LoginReply>) -> Result<(), Refusal> {
        match self.local.take().and_then(|local| local.given) {
            Some(given) if !real.is_some_and(|real| real.agrees_with(&given)) => Err(Refusal::new(
                Reason::LoginChanged,
                "the controller no longer answers this Login as it did; reconnect",
            )),
            _ => Ok(()),
        }
    }

    /// `None` for a call that takes the usual way.
    pub(super) fn answer_locally(
        &mut self,
        id: u64,
        method: &'static Method,
        (message, json): (&Bytes, &mut Json<'_>),
    ) -> Result<Option<Verdict>, Refusal> {
        let is_stranger = self.is_stranger();
        let Some(local) = &mut self.local else { return Ok(None) };
        Ok(match method.args {
            Args::LoginParams if is_anonymous_login(json)? => {
                local.request = message.clone();
                self.login = Login::Sent { as_user: false };
                self.in_flight.insert(id, Call::new(method));
                Some(Verdict::Hold { id, requests: vec![Subrequest::Login(self.path)] })
            }
            // A gateway in front of this one, for one, takes a pong for the controller's.
            Args::Ping if local.is_controller_down => Some(Verdict::Close(Refusal::new(
                Reason::UpstreamUnreachable,
                "the gateway cannot reach the controller: none of its addresses is healthy",
            ))),
            Args::Ping => Some(Verdict::Answer(envelope::success(id, "{}"))),
            // Only a call with a grant makes a watcher.
            Args::Stop if is_stranger => return Err(Refusal::forbidden_method(method.facade, method.name)),
            _ => None,
        })
    }

    /// Answers a held Login as if `reply` had come on this connection, so under today's rules.
    pub(super) fn login_found(
        &mut self,
        id: u64,
        call: &Call,
        reply: Result<Arc<LoginReply>, Refusal>,
        now: SystemTime,
        observer: &mut dyn Observer,
    ) -> Verdict {
        let (verdict, given) = match reply {
            Ok(reply) => {
                let text = format!("{{\"request-id\":{id},{}", reply.members);
                (self.answer_with(id, text, call, now, observer), Some(reply))
            }
            Err(refusal) => {
                observer.observe(Event::Refused(&refusal));
                (Verdict::Answer(refusal.reply_to(id)), None)
            }
        };
        match &mut self.local {
            Some(local) if self.login == Login::Anonymous => local.given = given,
            _ => self.login = Login::Unfinished,
        }
        verdict
    }
}

/// One of another version is refused, since it would hold a connection to the controller for a caller with no grant.
fn is_anonymous_login(request: &mut Json<'_>) -> Result<bool, Refusal> {
    let envelope = request.fields()?;
    let version = envelope.field("version")?.map(|version| version.as_integer("an integer")).transpose()?;
    let is_anonymous = envelope.fields("params")?.map(Login::is_anonymous).transpose()? == Some(true);
    if is_anonymous && version != Some(ADMIN_VERSION) {
        return Err(Refusal::new(
            Reason::ForbiddenLogin,
            format!("an anonymous Login must be of version {ADMIN_VERSION}"),
        ));
    }
    Ok(is_anonymous)
}
