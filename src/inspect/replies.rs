//! From the controller to the consumer.

use std::sync::Arc;
use std::time::SystemTime;

use super::calls::Call;
use super::login::Login;
use super::methods::{Args, ReplyKind};
use super::offers::{self, Terms};
use super::{Credential, Discharge, Event, Observer, Session, Subresponse, Verdict, workload};
use crate::juju::json::ParsePlan::{self, Each, Members};
use crate::juju::json::{Json, JsonError, Object};
use crate::juju::macaroon::Challenge;
use crate::juju::{OfferUuid, envelope, macaroon};
use crate::telemetry::{Reason, Refusal};

/// Relation events are the only replies that are both frequent and large.
const PARSE_PLAN: ParsePlan =
    Members(&[("response", Members(&[("changes", ParsePlan::TOP), ("results", Each(&RESULT))]))]);
const RESULT: ParsePlan = Members(&[("changes", ParsePlan::TOP)]);

impl Session {
    pub fn reply(&mut self, message: &[u8], now: SystemTime, observer: &mut dyn Observer) -> Verdict {
        let text = simdutf8::basic::from_utf8(message).map_err(|_| JsonError::Syntax);
        let (id, text) = match text.and_then(|text| Ok((envelope::reply_id(text)?, text))) {
            Ok(identified) => identified,
            Err(malformed) => return Verdict::Close(unreadable(malformed.into())),
        };
        if self.in_flight.get(id).is_some_and(Call::is_held) {
            return Verdict::Discard;
        }
        let Some(mut call) = self.in_flight.remove(id) else { return Verdict::Discard };
        if call.method.reply == ReplyKind::NextEvent
            && call.watched_offer.is_none()
            && text.contains("changes")
        {
            match self.offer_of_early_event(call.watcher.as_deref()) {
                Ok(offer) => call.watched_offer = offer,
                Err(refusal) => {
                    observer.observe(Event::Refused(&refusal));
                    return Verdict::Rewrite(refusal.reply_to(id));
                }
            }
        }
        let intercepted = self.intercept_challenge(id, &mut call, text, now, observer);
        let verdict = intercepted
            .or_else(|| self.intercept_secrets(id, &mut call, text, now, observer))
            .unwrap_or_else(|| self.pass_on(id, text, &call, now, observer));
        if call.is_held() {
            self.in_flight.insert(id, call);
        } else {
            call.record_reads(&verdict, text, false, observer);
        }
        verdict
    }

    /// The offer of an event whose `Next` was sent before its watch had been answered. If even the event is
    /// ahead of that answer, the watches in flight must agree, or else no offer may need a rewrite.
    fn offer_of_early_event(&self, watcher: Option<&str>) -> Result<Option<OfferUuid>, Refusal> {
        if let Some(&offer) = watcher.and_then(|watcher| self.watched_offers.get(watcher)) {
            return Ok(Some(offer));
        }
        let mut offers = self.credentials.iter().filter_map(|credential| credential.offer());
        if offers.all(|offer| self.rules.shared.rewrites_of(offer).is_empty()) {
            return Ok(None);
        }
        let watches = self.in_flight.iter().filter(|call| call.method.reply == ReplyKind::FirstEvent);
        let mut offers = watches.flat_map(|call| &call.credentials).map(|credential| credential.offer());
        let offer = offers.next().filter(|first| offers.all(|other| other == *first));
        offer.ok_or_else(|| {
            Refusal::new(Reason::UnreadableReply, "an event came for a watcher whose offer is not known")
        })
    }

    /// Goes on with what [`Verdict::Hold`] began. The verdict is as on a request.
    pub fn resume(
        &mut self,
        id: u64,
        response: Subresponse,
        now: SystemTime,
        observer: &mut dyn Observer,
    ) -> Verdict {
        let Some(mut call) = self.in_flight.remove(id) else { return Verdict::Discard };
        let is_refused = matches!(response, Subresponse::Discharge(Discharge::Refused));
        let verdict = match response {
            Subresponse::Discharge(discharge) => self.discharged(id, &mut call, discharge, now, observer),
            Subresponse::Secret(index, answer) => self.fetched(id, &mut call, index, answer, now, observer),
            Subresponse::Login(reply) => self.login_found(id, &call, reply, now, observer),
        };
        match verdict {
            Verdict::Splice(_) | Verdict::Discard => self.in_flight.insert(id, call),
            _ => call.record_reads(&verdict, "", is_refused, observer),
        }
        verdict
    }

    /// [`Self::pass_on`] for a reply that was held back.
    pub(super) fn answer_with(
        &mut self,
        id: u64,
        reply: String,
        call: &Call,
        now: SystemTime,
        observer: &mut dyn Observer,
    ) -> Verdict {
        match self.pass_on(id, &reply, call, now, observer) {
            Verdict::Rewrite(edited) => Verdict::Answer(edited),
            Verdict::Forward => Verdict::Answer(reply),
            other => other,
        }
    }

    /// Edits a reply for the consumer.
    fn pass_on(
        &mut self,
        id: u64,
        text: &str,
        call: &Call,
        now: SystemTime,
        observer: &mut dyn Observer,
    ) -> Verdict {
        // A watcher that the controller refuses to stop lives on, and its events still need rewriting.
        if let (Args::Stop, Some(watcher)) = (call.method.args, &call.watcher)
            && Json::parse(text).and_then(|mut reply| envelope::is_failure(reply.fields()?)) == Ok(false)
        {
            self.watched_offers.remove(watcher);
        }
        let may_hold_challenge = !call.credentials.is_empty() && text.contains("macaroon");
        let is_unread = match call.method.reply {
            ReplyKind::Unread
            | ReplyKind::OfferStatus
            | ReplyKind::NextUnread
            | ReplyKind::NextAddressChange => true,
            ReplyKind::NextEvent => call.watched_offer.is_none(),
            _ => false,
        };
        if is_unread && !may_hold_challenge {
            return Verdict::Forward;
        }
        match self.edit(text, call, now, observer) {
            Ok(verdict) => verdict,
            // Such an event was read only for findings, which are not worth holding up a relation for.
            Err(_)
                if call
                    .watched_offer
                    .is_some_and(|offer| self.rules.shared.rewrites_of(offer).is_empty()) =>
            {
                Verdict::Forward
            }
            Err(refusal) => {
                let refusal = unreadable(refusal);
                observer.observe(Event::Refused(&refusal));
                Verdict::Rewrite(refusal.reply_to(id))
            }
        }
    }

    fn edit(
        &mut self,
        text: &str,
        call: &Call,
        now: SystemTime,
        observer: &mut dyn Observer,
    ) -> Result<Verdict, Refusal> {
        let is_event = call.method.reply == ReplyKind::NextEvent;
        let mut json =
            if is_event { Json::skim(text, &PARSE_PLAN) } else { Json::parse_with(text, &PARSE_PLAN) }?;
        let reply = json.fields()?;
        let is_failure = envelope::is_failure(reply)?;
        let is_changed = match call.method.reply {
            ReplyKind::Login => {
                self.login.answered(reply, self.path, &self.host, &self.rules, observer).map(|()| true)?
            }
            // Clients ignore a failed call's response, but an address in it would still have reached them.
            _ if is_failure => reply.set_field("response", Json::Object(Object::default())).map(|()| true)?,
            _ => {
                let response = reply.fields("response")?.ok_or(JsonError::Expected("a response"))?;
                self.edit_response(response, call, now, observer)?
            }
        };
        Ok(if is_changed { Verdict::Rewrite(json.take_message()) } else { Verdict::Forward })
    }

    fn edit_response(
        &mut self,
        response: &mut Object<'_>,
        call: &Call,
        now: SystemTime,
        observer: &mut dyn Observer,
    ) -> Result<bool, Refusal> {
        match (call.method.reply, call.watched_offer) {
            (ReplyKind::NextEvent, Some(offer)) => match response.field("changes")? {
                Some(event) => {
                    Ok(workload::towards_consumer(event, &self.workload(offer, now), observer.findings())?)
                }
                None => Ok(false),
            },
            (ReplyKind::OfferList, _) => {
                if let Some(results) = response.field("results")? {
                    let is_shown =
                        |offer: &mut Json| offer.fields().is_ok_and(|o| offers::show(o, &self.rules).is_ok());
                    results.array()?.retain_mut(is_shown);
                }
                Ok(true)
            }
            (ReplyKind::ConsumeDetails | ReplyKind::OfferResults, _) => {
                for result in results(response)? {
                    if let Err(refusal) =
                        self.edit_offer_result(result.fields()?, call.method.reply, observer)
                    {
                        let refusal = unreadable(refusal);
                        observer.observe(Event::Refused(&refusal));
                        *result = refusal.as_result();
                    }
                }
                Ok(true)
            }
            _ => {
                let mut is_changed = false;
                for (result, credential) in response.list("results")?.iter_mut().zip(&call.credentials) {
                    is_changed |=
                        self.edit_granted_result(result, call.method.reply, credential, now, observer)?;
                }
                Ok(is_changed)
            }
        }
    }

    fn edit_offer_result(
        &self,
        result: &mut Object<'_>,
        kind: ReplyKind,
        observer: &mut dyn Observer,
    ) -> Result<(), Refusal> {
        if result.field("error")?.is_some() {
            for name in ["result", "offer", "macaroon", "external-controller"] {
                result.remove_field(name);
            }
        } else if kind == ReplyKind::OfferResults {
            offers::show(result.fields("result")?.ok_or(JsonError::Expected("an offer"))?, &self.rules)?;
        } else if let Some(credential) = offers::grant_consume_details(
            result,
            &self.rules.controller,
            &self.rules.shared.keys,
            &self.rules.shared.access,
            Terms::default(),
        )? {
            let issuer = if let Login::User(name) = &self.login { name } else { "" };
            observer.observe(Event::Issued { credential: &credential, issuer });
        }
        Ok(())
    }

    fn edit_granted_result(
        &mut self,
        json: &mut Json<'_>,
        kind: ReplyKind,
        credential: &Arc<Credential>,
        now: SystemTime,
        observer: &mut dyn Observer,
    ) -> Result<bool, JsonError> {
        let result = json.fields()?;
        if let Some(error) = result.fields("error")? {
            if let Some(Ok(Challenge { caveat, .. })) = error.fields("info")?.map(Challenge::read) {
                observer.with_renewals(&mut |cache| cache.note_passed_on(&caveat, credential.clone(), now));
            }
            // Both fields hold the same challenge, and which one a client reads depends on the call.
            return self.carry_grant(error.fields("info")?, &["macaroon", "bakery-macaroon"], credential);
        }
        match (kind, credential.offer()) {
            (ReplyKind::RelationMacaroon, _) => {
                self.carry_grant(result.fields("result")?, &["macaroon"], credential)
            }
            (ReplyKind::FirstEvent, Some(offer)) => {
                self.watched_offers.insert(result.text("watcher-id")?.into_owned(), offer);
                let Some(event) = result.field("changes")? else { return Ok(false) };
                workload::towards_consumer(event, &self.workload(offer, now), observer.findings())
            }
            (ReplyKind::SecretContent, Some(offer)) => {
                workload::secret(json, &self.workload(offer, now), observer.findings())
            }
            _ => Ok(false),
        }
    }

    fn carry_grant(
        &self,
        holder: Option<&mut Object<'_>>,
        fields: &[&'static str],
        credential: &Credential,
    ) -> Result<bool, JsonError> {
        let (Some(holder), Some(token)) = (holder, credential.token()) else { return Ok(false) };
        let mut is_changed = false;
        for name in fields {
            if let Some(json) = holder.field(name)? {
                is_changed |= macaroon::declare(json, self.rules.shared.keys.caveat_key(), token)?;
            }
        }
        Ok(is_changed)
    }
}

/// A reply of another shape may hold addresses where we do not look.
fn results<'j, 'a>(response: &'j mut Object<'a>) -> Result<&'j mut Vec<Json<'a>>, JsonError> {
    response.field("results")?.ok_or(JsonError::Expected("results"))?.array()
}

/// A malformed request is the caller's fault and is denied. A malformed reply is not.
fn unreadable(refusal: Refusal) -> Refusal {
    if refusal.reason == Reason::Malformed {
        Refusal::new(Reason::UnreadableReply, format!("from the controller, an {}", refusal.detail))
    } else {
        refusal
    }
}
