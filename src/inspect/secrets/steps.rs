//! The steps of a fetch, as a session takes them.

use std::time::SystemTime;

use http::StatusCode;

use super::state::{FetchOutcome, Fetching, results};
use crate::inspect::calls::Call;
use crate::inspect::methods::Reply;
use crate::inspect::{Event, Observer, Session, SideRequest, Verdict};
use crate::juju::json::{Json, JsonError, Object};
use crate::juju::secret_backend::{self, Origin, SecretRequest};
use crate::telemetry::{Reason, Refusal};

type Failure = (FetchOutcome, String);

impl Session {
    /// Takes the reply to a call. Returns `None` if it names no listed backend.
    pub(in crate::inspect) fn intercept_secrets(
        &mut self,
        id: u64,
        call: &mut Call,
        reply: &str,
        now: SystemTime,
        observer: &mut dyn Observer,
    ) -> Option<Verdict> {
        if call.method.reply != Reply::SecretContent || self.rules.controller.secret_backends.is_empty() {
            return None;
        }
        let (stripped, requests) = match self.strip_backends(reply, call.credentials.len(), observer) {
            Ok(stripped) => stripped?,
            // It may hold a listed backend's token.
            Err(malformed) => return Some(unreadable(id, malformed, observer)),
        };
        if requests.is_empty() {
            return Some(self.answer_with(id, stripped, call, now, observer));
        }
        let request_bytes = reply.len().saturating_sub(stripped.len());
        call.fetching = Some(Box::new(Fetching::new(stripped, requests.len(), request_bytes)));
        call.repeatable = None;
        Some(Verdict::Hold { id, requests })
    }

    /// The reply with nothing of the listed backends, and the requests to make of them.
    fn strip_backends(
        &self,
        reply: &str,
        items: usize,
        observer: &mut dyn Observer,
    ) -> Result<Option<(String, Vec<SideRequest>)>, JsonError> {
        let mut json = Json::parse(reply)?;
        let results = results(&mut json)?;
        if results.len() > items {
            return Err(JsonError::Expected("one result for each item"));
        }
        let (mut requests, mut is_changed) = (Vec::new(), false);
        for (index, result) in results.iter_mut().enumerate() {
            let endpoint = secret_backend::endpoint(result.fields()?)?;
            let Some((Origin { address, .. }, _)) = Origin::split(&endpoint) else { continue };
            if self.rules.controller.secret_backend(&address).is_none() {
                continue;
            }
            is_changed = true;
            match take_reference(result.fields()?) {
                Ok(request) => requests.extend(request.map(|it| SideRequest::Secret(index, Box::new(it)))),
                Err(malformed) => {
                    let detail =
                        format!("the controller's reference into {address} is unusable: {malformed}");
                    *result = failed((FetchOutcome::Failed, detail), observer);
                }
            }
        }
        Ok(is_changed.then(|| (json.take_message(), requests)))
    }

    /// Takes a backend's answer. The last one for a call releases its reply.
    pub(in crate::inspect) fn fetched(
        &mut self,
        id: u64,
        index: usize,
        answer: Result<(StatusCode, Vec<u8>), String>,
        now: SystemTime,
        observer: &mut dyn Observer,
    ) -> Verdict {
        let Some(mut call) = self.in_flight.remove(id) else { return Verdict::Discard };
        if let Some(fetching) = &mut call.fetching {
            let room = self.rules.shared.limits.max_message.saturating_sub(fetching.size());
            let data =
                data_of(answer, room).inspect(|_| observer.observe(Event::Fetch(FetchOutcome::Fetched)));
            fetching.end(index, data.map_err(|failure| failed(failure, observer).to_string()));
            if fetching.awaited == 0 {
                return match fetching.finish() {
                    Ok(reply) => self.answer_with(id, reply, &call, now, observer),
                    Err(malformed) => unreadable(id, malformed, observer),
                };
            }
        }
        self.in_flight.insert(id, call);
        Verdict::Discard
    }
}

/// Removes `value-ref` and `backend-config` from a result. Returns `None` if it has no value to fetch.
fn take_reference(result: &mut Object<'_>) -> Result<Option<SecretRequest>, JsonError> {
    let mut revision_id = None;
    if let Some(content) = result.fields("content")? {
        revision_id = content.fields("value-ref")?.map(|it| it.text("revision-id")).transpose()?;
        content.remove_field("value-ref");
    }
    let is_error = result.field("error")?.is_some();
    let request = match (revision_id, result.fields("backend-config")?) {
        (Some(revision_id), Some(backend)) if !is_error => Some(SecretRequest::new(backend, &revision_id)?),
        _ => None,
    };
    result.remove_field("backend-config");
    Ok(request)
}

/// `content.data`, in at most `room` bytes. A body is never quoted, since it may hold the value.
fn data_of(answer: Result<(StatusCode, Vec<u8>), String>, room: usize) -> Result<String, Failure> {
    let failure = |detail: &str| (FetchOutcome::Failed, detail.to_owned());
    let (status, body) = answer.map_err(|detail| failure(&detail))?;
    if status != StatusCode::OK {
        let outcome = match status.as_u16() {
            401 | 403 | 404 => FetchOutcome::Refused,
            _ => FetchOutcome::Failed,
        };
        return Err((outcome, format!("the backend answered HTTP {status}")));
    }
    let data =
        secret_backend::data(&body).ok_or_else(|| failure("the backend's answer is not a Juju secret"))?;
    let data = Json::of(&data).to_string();
    if data.len() > room {
        Err(failure("the values of one call are over limits.max_message"))
    } else {
        Ok(data)
    }
}

/// The operator learns the cause, which may name the backend. The consumer does not.
fn failed((outcome, detail): Failure, observer: &mut dyn Observer) -> Json<'static> {
    observer.observe(Event::Fetch(outcome));
    observer.observe(Event::Refused(&Refusal::new(Reason::SecretFetchFailed, detail)));
    let detail = "cannot read the secret from its backend; the gateway's status says why";
    Refusal::new(Reason::SecretFetchFailed, detail).as_result()
}

fn unreadable(id: u64, malformed: JsonError, observer: &mut dyn Observer) -> Verdict {
    let detail = format!("from the controller, an unreadable secret: {malformed}");
    let refusal = Refusal::new(Reason::UnreadableReply, detail);
    observer.observe(Event::Refused(&refusal));
    Verdict::Answer(refusal.reply_to(id))
}
