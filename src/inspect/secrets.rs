//! Reading a secret for the consumer: a reference into a listed backend is replaced by the value, so that
//! the backend's address and token stay in their cloud.

use std::collections::BTreeMap;
use std::time::SystemTime;

use http::StatusCode;

use super::calls::Call;
use super::methods::ReplyKind;
use super::{Event, Observer, SecretRead, Session, Subrequest, Verdict};
use crate::juju::json::{Json, JsonError, Object};
use crate::juju::secret_backend::{self, SecretRequest, Url};
use crate::telemetry::{Reason, Refusal};

type Failure = (FetchOutcome, Refusal);

impl Session {
    /// Takes the reply to a call. Returns `None` if it names no listed backend.
    pub(super) fn intercept_secrets(
        &mut self,
        id: u64,
        call: &mut Call,
        reply: &str,
        now: SystemTime,
        observer: &mut dyn Observer,
    ) -> Option<Verdict> {
        if call.method.reply != ReplyKind::SecretContent || self.rules.controller.secret_backends.is_empty() {
            return None;
        }
        let (stripped, requests) = match self.strip_backends(reply, &mut call.reads, observer) {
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
        reads: &mut [SecretRead],
        observer: &mut dyn Observer,
    ) -> Result<Option<(String, Vec<Subrequest>)>, JsonError> {
        let mut json = Json::parse(reply)?;
        let results = results(&mut json)?;
        if results.len() > reads.len() {
            return Err(JsonError::Expected("one result for each item"));
        }
        let (mut requests, mut is_changed) = (Vec::new(), false);
        for (index, result) in results.iter_mut().enumerate() {
            let endpoint = secret_backend::endpoint(result.fields()?)?;
            let Some(Url { address, .. }) = Url::parse(&endpoint) else { continue };
            if self.rules.controller.secret_backend(&address).is_none() {
                continue;
            }
            is_changed = true;
            reads[index].answered(result.fields()?);
            match take_reference(result.fields()?) {
                Ok(request) => requests.extend(request.map(|it| Subrequest::Secret(index, Box::new(it)))),
                Err(malformed) => {
                    let detail =
                        format!("the controller's reference into {address} is unusable: {malformed}");
                    *result = failed(failure(detail), observer);
                }
            }
        }
        Ok(is_changed.then(|| (json.take_message(), requests)))
    }

    /// Takes a backend's answer. The last one for a call releases its reply.
    pub(super) fn fetched(
        &mut self,
        id: u64,
        call: &mut Call,
        index: usize,
        answer: Result<(StatusCode, Vec<u8>), Refusal>,
        now: SystemTime,
        observer: &mut dyn Observer,
    ) -> Verdict {
        let Some(fetching) = &mut call.fetching else { return Verdict::Discard };
        let room = self.rules.shared.limits.max_message.saturating_sub(fetching.size());
        let data = data_of(answer, room).inspect(|_| observer.observe(Event::Fetch(FetchOutcome::Fetched)));
        fetching.end(index, data.map_err(|failure| failed(failure, observer).to_string()));
        if fetching.awaited > 0 {
            return Verdict::Discard;
        }
        match fetching.finish() {
            Ok(reply) => self.answer_with(id, reply, call, now, observer),
            Err(malformed) => unreadable(id, malformed, observer),
        }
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
fn data_of(answer: Result<(StatusCode, Vec<u8>), Refusal>, room: usize) -> Result<String, Failure> {
    let (status, body) = answer.map_err(|refusal| (FetchOutcome::Failed, refusal))?;
    if !status.is_success() {
        let outcome = match status.as_u16() {
            401 | 403 | 404 => FetchOutcome::Refused,
            _ => FetchOutcome::Failed,
        };
        return Err((outcome, failure(format!("the backend answered HTTP {status}")).1));
    }
    let data = secret_backend::data(&body)
        .ok_or_else(|| failure("the backend's answer is not a Juju secret, whose values are base64"))?;
    let data = Json::of(&data).to_string();
    if data.len() > room {
        Err(failure("the values of one call are over limits.max_message"))
    } else {
        Ok(data)
    }
}

fn failure(detail: impl Into<String>) -> Failure {
    (FetchOutcome::Failed, Refusal::new(Reason::SecretFetchFailed, detail))
}

/// The operator learns the cause, which may name the backend. The consumer does not.
fn failed((outcome, refusal): Failure, observer: &mut dyn Observer) -> Json<'static> {
    observer.observe(Event::Refused(&refusal));
    if refusal.reason == Reason::GrantBusy {
        return refusal.as_result();
    }
    observer.observe(Event::Fetch(outcome));
    let detail = "cannot read the secret from its backend; the gateway's status says why";
    Refusal::new(Reason::SecretFetchFailed, detail).as_result()
}

fn unreadable(id: u64, malformed: JsonError, observer: &mut dyn Observer) -> Verdict {
    let detail = format!("from the controller, an unreadable secret: {malformed}");
    let refusal = Refusal::new(Reason::UnreadableReply, detail);
    observer.observe(Event::Refused(&refusal));
    Verdict::Answer(refusal.reply_to(id))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FetchOutcome {
    Fetched,
    /// The backend denied the token, or has no such secret.
    Refused,
    Failed,
}

/// A reply that waits for its secrets' values.
pub struct Fetching {
    /// The controller's reply, without the references into listed backends.
    reply: String,
    /// How many values are still being fetched.
    awaited: usize,
    /// By the result's index: its `content.data`, or else what takes the result's place.
    ended: BTreeMap<usize, Result<String, String>>,
    /// Of `ended`, and of the requests that are under way.
    bytes: usize,
}

impl Fetching {
    fn new(reply: String, awaited: usize, request_bytes: usize) -> Self {
        Self { reply, awaited, ended: BTreeMap::new(), bytes: request_bytes }
    }

    pub fn size(&self) -> usize {
        self.reply.len() + self.bytes
    }

    fn end(&mut self, index: usize, json: Result<String, String>) {
        let (Ok(text) | Err(text)) = &json;
        self.bytes += text.len();
        self.awaited = self.awaited.saturating_sub(1);
        self.ended.insert(index, json);
    }

    /// The reply as the controller would have written it if it held the values itself.
    fn finish(&self) -> Result<String, JsonError> {
        let mut reply = Json::parse(&self.reply)?;
        for (index, result) in results(&mut reply)?.iter_mut().enumerate() {
            match self.ended.get(&index) {
                Some(Ok(data)) => content(result.fields()?)?.set_field("data", Json::Unopened(data))?,
                Some(Err(error)) => *result = Json::Unopened(error),
                None => {}
            }
        }
        Ok(format!("{reply}\n"))
    }
}

pub(super) fn results<'j, 'a>(reply: &'j mut Json<'a>) -> Result<&'j mut [Json<'a>], JsonError> {
    reply.fields()?.fields("response")?.map_or(Ok(&mut []), |response| response.list("results"))
}

fn content<'j, 'a>(result: &'j mut Object<'a>) -> Result<&'j mut Object<'a>, JsonError> {
    result.fields("content")?.ok_or(JsonError::Expected("content"))
}
