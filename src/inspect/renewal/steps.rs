//! The steps of a renewal, as a session takes them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use super::cache::{self, Renewed};
use super::state::{RenewalOutcome, RenewalState, Spliced};
use crate::clock::unix_seconds;
use crate::inspect::calls::Call;
use crate::inspect::{Discharge, Event, Observer, Path, Session, Subrequest, Verdict, grants};
use crate::juju::ModelUuid;
use crate::juju::envelope::{self, DISCHARGE_REQUIRED};
use crate::juju::json::{Json, JsonError};
use crate::juju::macaroon::{Challenge, Macaroon};
use crate::telemetry::{Reason, Refusal, UNAUTHORIZED};

/// So many renewals in a row may fail to help before the consumer gets the challenge and tries for itself.
const MAX_FAILURES: u32 = 3;
/// Juju's challenges take under 5 KiB.
const MAX_CHALLENGE_REPLY: usize = 64 << 10;
/// Renewed macaroons are dropped this long before they expire, so that they are good when they arrive.
const EXPIRY_MARGIN: Duration = Duration::from_secs(2);

impl Session {
    /// The request with macaroons that were renewed for an earlier call, if there are any.
    pub(in crate::inspect) fn with_cached_macaroons(
        &mut self,
        call: &mut Call,
        now: SystemTime,
        observer: &mut dyn Observer,
    ) -> Result<Option<Spliced>, Refusal> {
        let Some(repeatable) = &mut call.repeatable else { return Ok(None) };
        let mut found = None;
        observer.with_renewals(&mut |cache| found = cache.get(repeatable.key, now));
        let Some(renewed) = found else { return Ok(None) };
        // With no grant, only the discharge says whose call this is, and the rules may have changed since.
        if renewed.credential.grant().is_none() {
            renewed.credential.check_policy(&self.rules)?;
            call.credentials = vec![renewed.credential.clone()];
        }
        repeatable.state = RenewalState::SentWithCached;
        Ok(Some(repeatable.with(&renewed.macaroons)))
    }

    /// Takes the reply to a call. Returns `None` if it goes to the consumer as any other would.
    pub(in crate::inspect) fn intercept_challenge(
        &self,
        id: u64,
        call: &mut Call,
        reply: &str,
        now: SystemTime,
        observer: &mut dyn Observer,
    ) -> Option<Verdict> {
        let (method, repeatable) = (call.method.name, call.repeatable.as_mut()?);
        let (relation_key, key) = (repeatable.relation_key, repeatable.key);
        let is_error = |code| reply.len() <= MAX_CHALLENGE_REPLY && reply.contains(code);
        let challenge = is_error(DISCHARGE_REQUIRED).then(|| challenge_in(reply).ok().flatten()).flatten();
        let Some(challenge) = challenge else {
            // The same macaroons would be denied again, where the consumer's own would earn a challenge.
            let is_denied = !matches!(repeatable.state, RenewalState::SentAsItCame) && is_error(UNAUTHORIZED);
            observer.with_renewals(&mut |cache| {
                cache.clear_failures(relation_key, method);
                if is_denied {
                    cache.remove(key);
                }
            });
            return None;
        };
        if !matches!(repeatable.state, RenewalState::SentAsItCame) {
            observer.with_renewals(&mut |cache| cache.remove(key));
        }
        if matches!(repeatable.state, RenewalState::Repeated) {
            let detail = "the controller did not accept the macaroons that it had just renewed";
            return self.fail_renewal(id, call, detail, now, observer);
        }
        if !challenge.is_local() {
            return None;
        }
        let target = challenge.caveat.discharge_target();
        repeatable.state = RenewalState::Renewing(challenge, reply.to_owned());
        Some(Verdict::Hold { id, requests: vec![Subrequest::Discharge(target)] })
    }

    /// Repeats the call with the discharge, or answers it.
    pub(in crate::inspect) fn discharged(
        &mut self,
        id: u64,
        call: &mut Call,
        discharge: Discharge,
        now: SystemTime,
        observer: &mut dyn Observer,
    ) -> Verdict {
        let state =
            call.repeatable.as_mut().map(|it| std::mem::replace(&mut it.state, RenewalState::Repeated));
        let (Some(RenewalState::Renewing(challenge, reply)), Path::Model(model)) = (state, self.path) else {
            return Verdict::Discard;
        };
        let verdict = match discharge {
            Discharge::Issued(answer) => match challenge.complete(&answer) {
                Ok(macaroons) => match self.repeat(call, macaroons, model, now, observer) {
                    Ok(request) => Some(Verdict::Splice(request)),
                    Err(refusal) => {
                        observer.observe(Event::Refused(&refusal));
                        Some(Verdict::Answer(refusal.reply_to_call(id, call.method, 1)))
                    }
                },
                Err(malformed) => {
                    let detail = format!("the controller's discharge is unreadable: {malformed}");
                    self.fail_renewal(id, call, &detail, now, observer)
                }
            },
            Discharge::Refused => {
                call.credentials.iter().for_each(|credential| {
                    observer.observe(Event::Renewal(RenewalOutcome::Refused, credential))
                });
                None
            }
            // The grant's own flood is no failure of the controller, and must raise no alarm.
            Discharge::Failed(busy) if busy.reason == Reason::GrantBusy => {
                observer.observe(Event::Refused(&busy));
                Some(Verdict::Answer(busy.reply_to(id)))
            }
            Discharge::Failed(cause) => {
                call.credentials.iter().for_each(|credential| {
                    observer.observe(Event::Renewal(RenewalOutcome::Failed, credential))
                });
                observer.observe(Event::Refused(&cause));
                let refusal =
                    renewal_failed("the controller did not renew a macaroon; the gateway's status says why");
                Some(Verdict::Answer(refusal.reply_to(id)))
            }
        };
        verdict.unwrap_or_else(|| self.answer_with(id, reply, call, now, observer))
    }

    /// Returns the request to send again.
    fn repeat(
        &mut self,
        call: &mut Call,
        macaroons: String,
        model: ModelUuid,
        now: SystemTime,
        observer: &mut dyn Observer,
    ) -> Result<Spliced, Refusal> {
        let (Some(repeatable), [credential]) = (&call.repeatable, &call.credentials[..]) else {
            return Err(JsonError::Expected("one item").into());
        };
        let mut json = Json::parse(&macaroons)?;
        let pair = json.array()?.iter_mut().map(Macaroon::read).collect::<Result<Vec<_>, _>>()?;
        let credential =
            grants::check_renewed(&pair, &repeatable.offer_argument, model, credential, &self.rules)?;
        let until = keep_until(pair.iter().filter_map(Macaroon::expiry).min(), now);
        let expiry = pair.last().and_then(Macaroon::expiry);
        observer.observe(Event::ClockSkew(expiry.and_then(|expiry| clock_skew(expiry, now))));

        call.credentials = vec![credential.clone()];
        self.remember(&call.credentials, observer)?;
        observer.observe(Event::Renewal(RenewalOutcome::Renewed, &credential));
        let renewed =
            Arc::new(Renewed { macaroons: Bytes::copy_from_slice(macaroons.as_bytes()), credential });
        observer.with_renewals(&mut |cache| cache.insert(repeatable.key, renewed.clone(), until, now));
        Ok(repeatable.with(&renewed.macaroons))
    }

    /// `try again`, or `None` once that has been said too often and the consumer is to have the challenge.
    fn fail_renewal(
        &self,
        id: u64,
        call: &Call,
        detail: &str,
        now: SystemTime,
        observer: &mut dyn Observer,
    ) -> Option<Verdict> {
        let (relation_key, mut failures) = (call.repeatable.as_ref()?.relation_key, 0);
        observer
            .with_renewals(&mut |cache| failures = cache.count_failure(relation_key, call.method.name, now));
        call.credentials
            .iter()
            .for_each(|credential| observer.observe(Event::Renewal(RenewalOutcome::Failed, credential)));
        (failures <= MAX_FAILURES).then(|| {
            let refusal = renewal_failed(detail);
            observer.observe(Event::Refused(&refusal));
            Verdict::Answer(refusal.reply_to(id))
        })
    }
}

fn renewal_failed(detail: &str) -> Refusal {
    Refusal::new(Reason::RenewalFailed, detail)
}

/// The challenge in a reply's one result. Only that shows that the call had no effect.
fn challenge_in(reply: &str) -> Result<Option<Challenge>, JsonError> {
    let mut json = Json::parse(reply)?;
    let reply = json.fields()?;
    if envelope::is_failure(reply)? {
        return Ok(None);
    }
    let Some(response) = reply.fields("response")? else { return Ok(None) };
    let [result] = response.list("results")? else { return Ok(None) };
    let Some(error) = result.fields()?.fields("error")? else { return Ok(None) };
    if error.text("code")? != DISCHARGE_REQUIRED {
        return Ok(None);
    }
    error.fields("info")?.map(Challenge::read).transpose()
}

/// How many seconds the controller's clock is ahead, if a discharge that it has just made shows a skew of more
/// than a macaroon's whole life. A smaller skew looks like another lifetime.
fn clock_skew(expiry: SystemTime, now: SystemTime) -> Option<i64> {
    let skew = unix_seconds(expiry).cast_signed() - unix_seconds(now + cache::LIFETIME).cast_signed();
    (skew.unsigned_abs() >= cache::LIFETIME.as_secs()).then_some(skew)
}

/// A new discharge that has expired by our clock is good for Juju's whole lifetime by the controller's. None is
/// kept for longer.
fn keep_until(expiry: Option<SystemTime>, now: SystemTime) -> SystemTime {
    let life = expiry.and_then(|expiry| expiry.duration_since(now).ok()).unwrap_or(cache::LIFETIME);
    let life = life.min(cache::LIFETIME);
    now + life - EXPIRY_MARGIN.min(life / 4)
}
