//! From the consumer to the controller.

use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;

use super::calls::Call;
use super::login::Login;
use super::methods::{self, Args, Item, Method, ReplyKind};
use super::renewal::Repeatable;
use super::{Credential, Event, Observer, Path, SecretRead, Session, Verdict, grants, workload};
use crate::juju::ModelUuid;
use crate::juju::envelope::{self, DISCHARGE_REQUIRED, Header};
use crate::juju::json::ParsePlan::{self, Each, Members};
use crate::juju::json::{Json, JsonError, Object};
use crate::telemetry::{Reason, Refusal};
use crate::text::excerpt;

const STRANGER_CALLS_IN_FLIGHT: usize = 16;
/// Juju's own workers send one.
const MAX_ITEMS: usize = 256;
/// Juju 4 shares one connection among all the consumers of a model.
const MAX_CREDENTIALS: usize = 4096;
/// Juju's are short numbers.
const LONGEST_WATCHER_ID: usize = 64;

/// What the checks below always read. Macaroons stay text, to be compared with those that last passed.
const PARSE_PLAN: ParsePlan =
    Members(&[("params", Members(&[("args", ITEMS), ("relations", ITEMS), ("changes", ITEMS)]))]);
const ITEMS: ParsePlan = Each(&ParsePlan::TOP);

/// Fields that we do not read. Juju does, in any letter case, so other spellings are refused.
const ITEM_FIELDS: &[&str] =
    &["relation-token", "application-token", "source-model-tag", "remote-endpoint", "bakery-version"];

impl Session {
    pub fn request(&mut self, message: &Bytes, now: SystemTime, observer: &mut dyn Observer) -> Verdict {
        let (id, mut json) = match parse(message, self.is_stranger()) {
            Ok(parsed) => parsed,
            Err(malformed) => return Verdict::Close(malformed.into()),
        };
        self.check_request(id, message, &mut json, now, observer).unwrap_or_else(|refusal| {
            observer.observe(Event::Refused(&refusal));
            self.record_refused_reads(&mut json, refusal.reason.rpc_code(), observer);
            Verdict::Answer(refusal.reply_to(id))
        })
    }

    fn check_request(
        &mut self,
        id: u64,
        message: &Bytes,
        json: &mut Json<'_>,
        now: SystemTime,
        observer: &mut dyn Observer,
    ) -> Result<Verdict, Refusal> {
        let header = Header::read(json)?;
        let method = methods::find(&header.facade, &header.method)
            .filter(|method| self.login.belongs_to(method.audience, self.path))
            .ok_or_else(|| Refusal::forbidden_method(&header.facade, &header.method))?;
        self.check_room(id, method)?;
        if let Some(verdict) = self.answer_locally(id, method, (message, json))? {
            return Ok(verdict);
        }

        let mut absent = Object::default();
        let params = json.fields()?.fields("params")?.unwrap_or(&mut absent);
        let mut call = Call::new(method);
        let mut verdict = Verdict::Forward;
        match (method.args, self.path) {
            (Args::Plain, _) if method.reply == ReplyKind::NextEvent => {
                call.watched_offer = self.watched_offers.get(&*header.watcher).copied();
                if call.watched_offer.is_none() && header.watcher.len() <= LONGEST_WATCHER_ID {
                    call.watcher = Some(header.watcher.into_owned());
                }
            }
            (Args::Stop, _) if self.watched_offers.contains_key(&*header.watcher) => {
                call.watcher = Some(header.watcher.into_owned());
            }
            (Args::Plain | Args::Ping | Args::Stop, _) => {}
            (Args::Updater(asked), _) => return self.answer_updater(id, (method, asked), &header.watcher),
            (Args::Local(response), _) => return Ok(Verdict::Answer(envelope::success(id, response))),
            (Args::Unsupported, _) => {
                return Ok(Verdict::Answer(
                    Refusal::forbidden_method(method.facade, method.name).reply_to(id),
                ));
            }
            (Args::LoginParams, path) => self.login = Login::requested(params, path, &self.rules, observer)?,
            (Args::Ungranted(key, kind), Path::Model(model)) => {
                for item in items(params, key)? {
                    check_item(item.fields()?, kind, model, None)?;
                }
            }
            (Args::Granted(key, kind), Path::Model(model)) => {
                let items = items(params, key)?;
                call.credentials = match self.authorise(items, kind, model, observer) {
                    Ok(credentials) => credentials,
                    Err(refusal) if method.reply == ReplyKind::OfferStatus => {
                        observer.observe(Event::Refused(&refusal));
                        return Ok(Verdict::Answer(refusal.reply_to_call(id, method, items.len())));
                    }
                    Err(refusal) => return Err(refusal),
                };
                if method.reply == ReplyKind::SecretContent {
                    call.reads = items.iter_mut().map(SecretRead::asked).collect::<Result<_, _>>()?;
                }
                let is_changed = self.rewrite(items, kind, &call.credentials, now, observer)?;
                self.remember(&call.credentials, observer)?;
                if let ([item], [credential], true) =
                    (items, &call.credentials[..], self.rules.controller.renew)
                {
                    let keys = &mut self.cache_keys;
                    call.repeatable =
                        Repeatable::new(message, item.fields()?, kind, model, credential, keys)?
                            .map(Box::new);
                }
                let rewritten = match &mut call.repeatable {
                    _ if !is_changed => None,
                    Some(repeatable) => Some(repeatable.rewrite(json)?),
                    None => Some(Bytes::from(json.take_message().into_bytes().into_boxed_slice())),
                };
                verdict = match self.with_cached_macaroons(&mut call, now, observer)? {
                    Some(spliced) => Verdict::Splice(spliced),
                    None => rewritten.map_or(Verdict::Forward, |request| Verdict::Splice(request.into())),
                };
            }
            (_, Path::Controller) => return Err(Refusal::forbidden_method(method.facade, method.name)),
        }
        self.in_flight.insert(id, call);
        Ok(verdict)
    }

    fn check_room(&self, id: u64, method: &Method) -> Result<(), Refusal> {
        // Otherwise a reply could be edited, or left unedited, as if it answered another call.
        if self.in_flight.get(id).is_some() {
            return Err(Refusal::new(Reason::Malformed, "this request-id is already in flight"));
        }
        let limit = self.rules.shared.limits.max_calls_in_flight;
        if self.in_flight.len() >= limit
            || method.reply == ReplyKind::FirstEvent && self.watched_offers.len() >= limit
        {
            return Err(Refusal::limit(Reason::MaxCallsInFlight));
        }
        if self.in_flight.len() >= STRANGER_CALLS_IN_FLIGHT && self.is_stranger() {
            let detail =
                format!("at most {STRANGER_CALLS_IN_FLIGHT} calls may be in flight before one shows a grant");
            return Err(Refusal::new(Reason::StrangerCallsInFlight, detail));
        }
        Ok(())
    }

    fn authorise(
        &mut self,
        items: &mut [Json<'_>],
        kind: Item,
        model: ModelUuid,
        observer: &mut dyn Observer,
    ) -> Result<Vec<Arc<Credential>>, Refusal> {
        let credentials = items.iter_mut().map(|item| {
            let item = item.fields()?;
            check_registered(item, kind)?;
            let credential =
                grants::check(item, model, &self.rules, &self.credentials, &mut self.latest, observer)?;
            check_item(item, kind, model, Some(&credential))?;
            Ok(credential)
        });
        credentials.collect()
    }

    fn rewrite(
        &self,
        items: &mut [Json<'_>],
        kind: Item,
        credentials: &[Arc<Credential>],
        now: SystemTime,
        observer: &mut dyn Observer,
    ) -> Result<bool, JsonError> {
        let mut is_changed = false;
        for (item, credential) in items.iter_mut().zip(credentials) {
            is_changed |= match (kind, credential.offer()) {
                (Item::Settings, Some(offer)) => {
                    workload::towards_offerer(item, &self.workload(offer, now), observer.findings())?
                }
                (Item::Endpoint, Some(offer)) => {
                    workload::registration(item, offer, observer.findings());
                    false
                }
                (Item::Networks, Some(offer)) => {
                    workload::ingress_networks(item, &self.workload(offer, now), observer.findings())?
                }
                _ => false,
            };
        }
        Ok(is_changed)
    }

    pub(super) fn remember(
        &mut self,
        credentials: &[Arc<Credential>],
        observer: &mut dyn Observer,
    ) -> Result<(), Refusal> {
        for credential in credentials {
            if self.credentials.iter().any(|known| Arc::ptr_eq(known, credential))
                || self.credentials.contains(credential)
            {
                continue;
            }
            if self.credentials.len() == MAX_CREDENTIALS {
                let detail = format!("one connection may use at most {MAX_CREDENTIALS} grants");
                return Err(Refusal::new(Reason::TooManyGrants, detail));
            }
            observer.observe(Event::FirstUse(credential));
            self.credentials.push(credential.clone());
        }
        Ok(())
    }
}

/// A stranger's message is validated whole, so that it cannot make the controller drop a connection.
fn parse(message: &[u8], is_stranger: bool) -> Result<(u64, Json<'_>), JsonError> {
    let text = simdutf8::basic::from_utf8(message).map_err(|_| JsonError::Syntax)?;
    let mut json =
        if is_stranger { Json::parse_with(text, &PARSE_PLAN) } else { Json::skim(text, &PARSE_PLAN) }?;
    Ok((envelope::request_id(&mut json)?, json))
}

pub(super) fn items<'j, 'a>(
    params: &'j mut Object<'a>,
    key: &'static str,
) -> Result<&'j mut [Json<'a>], JsonError> {
    let items = params.list(key)?;
    if (1..=MAX_ITEMS).contains(&items.len()) {
        Ok(items)
    } else {
        Err(JsonError::Expected("1 to 256 items"))
    }
}

/// The firewaller can learn of a relation before it is registered, and then sends `null` for its macaroon.
fn check_registered(item: &mut Object<'_>, kind: Item) -> Result<(), Refusal> {
    if matches!(kind, Item::Networks | Item::Egress)
        && item.field("macaroons")?.and_then(|list| list.unopened()) == Some("[null]")
    {
        return Err(Refusal::new(Reason::NotRegistered, "the relation has no macaroon yet"));
    }
    Ok(())
}

fn check_item(
    item: &mut Object<'_>,
    kind: Item,
    model: ModelUuid,
    credential: Option<&Credential>,
) -> Result<(), Refusal> {
    item.check_spelling(ITEM_FIELDS)?;
    match (kind, credential.and_then(Credential::grant)) {
        (Item::Endpoint, Some(grant)) if !grant.endpoints.is_empty() => {
            let name = item.text("local-endpoint-name")?;
            if !grant.endpoints.iter().any(|allowed| *allowed == name) {
                let detail =
                    format!("grant {} is only for the endpoints {}", grant.id, grant.endpoints.join(", "));
                return Err(Refusal::new(Reason::EndpointNotGranted, detail));
            }
        }
        (Item::SecretUri, _) if model_of_secret(&item.text("uri")?) != Some(model) => {
            return Err(Refusal::new(Reason::ForeignSecret, "the secret does not belong to this model"));
        }
        _ => {}
    }
    Ok(())
}

/// Only the form that Juju writes. It reads others too, in which a second model can outrank the first.
fn model_of_secret(uri: &str) -> Option<ModelUuid> {
    let (model, id) = uri.strip_prefix("secret://")?.split_once('/')?;
    model.parse().ok().filter(|_| id.bytes().all(|byte| byte.is_ascii_alphanumeric()))
}

/// A refusal in the forms that Juju's RPC has for errors.
impl Refusal {
    pub(super) fn forbidden_method(facade: &str, method: &str) -> Self {
        let reason = match method {
            "WatchConsumedSecretsChanges" => Reason::ForbiddenSecretsWatch,
            _ => Reason::ForbiddenMethod,
        };
        let name = excerpt(&format!("{facade}.{method}"), 80);
        Self::new(reason, format!("{name} is not allowed on this connection"))
    }

    pub(super) fn reply_to(&self, id: u64) -> String {
        envelope::failure(id, self.reason.rpc_code(), &self.message())
    }

    /// For a call that was read whole. A refused SAAS stays `active` in `juju status`, unless its
    /// `WatchOfferStatus` fails with a challenge that holds no macaroon. On any other call that would suspend.
    pub(super) fn reply_to_call(&self, id: u64, method: &Method, items: usize) -> String {
        if method.reply != ReplyKind::OfferStatus
            || self.reason.is_temporary()
            || self.reason == Reason::Malformed
        {
            return self.reply_to(id);
        }
        let results = Json::Array(vec![self.as_result_with(DISCHARGE_REQUIRED); items]);
        envelope::success(id, format_args!(r#"{{"results":{results}}}"#))
    }

    /// In place of one result of a bulk call.
    pub(super) fn as_result(&self) -> Json<'static> {
        self.as_result_with(self.reason.rpc_code())
    }

    fn as_result_with(&self, code: &str) -> Json<'static> {
        Json::of(&serde_json::json!({"error": {"message": self.message(), "code": code}}))
    }
}

impl From<JsonError> for Refusal {
    fn from(malformed: JsonError) -> Self {
        Self::new(Reason::Malformed, format!("unreadable message: {malformed}"))
    }
}
