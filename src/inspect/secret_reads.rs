//! The audit record of each secret that a consumer asks for: one for each item, once its call has ended.

use super::calls::Call;
use super::secrets::results;
use super::{Event, Observer, Session, Verdict};
use crate::juju::OfferUuid;
use crate::juju::envelope::DISCHARGE_REQUIRED;
use crate::juju::json::{Json, JsonError, Object};
use crate::juju::macaroon::Macaroon;
use crate::keys::Grant;
use crate::telemetry::UNAUTHORIZED;
use crate::text::excerpt;

pub struct SecretRead {
    pub uri: String,
    pub revision: Option<i64>,
}

/// Who asked. With no grant, the offer and the user are only what the macaroons claim.
#[derive(Default)]
pub struct SecretReader<'a> {
    pub grant: Option<&'a Grant>,
    pub offer: Option<OfferUuid>,
    pub user: Option<&'a str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadResult {
    /// The consumer got the value.
    Read,
    /// The consumer got the address of an unlisted backend, and a token for it.
    Referred,
    /// The gateway or the controller denied access.
    Refused,
    Failed,
}

impl ReadResult {
    pub fn label(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Referred => "referred",
            Self::Refused => "refused",
            Self::Failed => "failed",
        }
    }

    fn of_code(code: &str) -> Self {
        if matches!(code, UNAUTHORIZED | DISCHARGE_REQUIRED) { Self::Refused } else { Self::Failed }
    }
}

impl SecretRead {
    /// Reads one item of `GetSecretContentInfo`.
    pub(super) fn asked(item: &mut Json<'_>) -> Result<Self, JsonError> {
        let item = item.fields()?;
        let mut is_set =
            |name| item.field(name).ok().flatten().is_some_and(|flag| flag.unopened() == Some("true"));
        let wants_latest = is_set("refresh") || is_set("peek");
        let revision = revision(item, "revision").filter(|_| !wants_latest);
        Ok(Self { uri: excerpt(&item.text("uri")?, 200), revision })
    }

    /// Takes the revision from the controller's result, if the consumer asked for the latest.
    pub(super) fn answered(&mut self, result: &mut Object<'_>) {
        self.revision = self.revision.or_else(|| revision(result, "latest-revision"));
    }

    pub(super) fn size(&self) -> usize {
        size_of::<Self>() + self.uri.capacity()
    }
}

impl Call {
    /// Records the reads of a call that has ended with `verdict` on `reply`. A challenge that is passed on is
    /// no read, since the consumer asks again, unless the controller has refused to discharge it.
    pub(super) fn record_reads(
        &mut self,
        verdict: &Verdict,
        reply: &str,
        is_refused: bool,
        observer: &mut dyn Observer,
    ) {
        if self.reads.is_empty() {
            return;
        }
        let reply = if let Verdict::Answer(text) | Verdict::Rewrite(text) = verdict { text } else { reply };
        let mut json = Json::parse(reply).unwrap_or(Json::Object(Object::default()));
        let code = json.fields().and_then(|reply| reply.text("error-code")).unwrap_or_default();
        let mut results = results(&mut json).unwrap_or_default().iter_mut();
        for (mut read, credential) in std::mem::take(&mut self.reads).into_iter().zip(&self.credentials) {
            let result = match results.next().and_then(|result| result.fields().ok()) {
                None => ReadResult::of_code(&code),
                Some(result) => {
                    read.answered(result);
                    // A result that cannot be classified has reached the consumer, and may hold the value.
                    match classify(result).unwrap_or(Some(ReadResult::Read)) {
                        Some(result) => result,
                        None if is_refused => ReadResult::Refused,
                        None => continue,
                    }
                }
            };
            let reader = SecretReader {
                grant: credential.grant(),
                offer: credential.offer(),
                user: credential.user(),
            };
            observer.observe(Event::SecretRead(&read, reader, result));
        }
    }
}

impl Session {
    /// Records the reads in a request, if it has any, that the gateway has itself turned away with `code`.
    pub(super) fn record_refused_reads(
        &self,
        request: &mut Json<'_>,
        code: &str,
        observer: &mut dyn Observer,
    ) {
        for item in items_of_read(request).unwrap_or_default() {
            let Ok(read) = SecretRead::asked(item) else { continue };
            let grant = self.signed_grant(item);
            let reader = grant.as_ref().map_or_else(SecretReader::default, |grant| SecretReader {
                grant: Some(grant),
                offer: Some(grant.offer),
                user: Some(&grant.user),
            });
            observer.observe(Event::SecretRead(&read, reader, ReadResult::of_code(code)));
        }
    }

    /// The grant in an item, if this gateway signed it. The grant may be revoked, or for something else.
    fn signed_grant(&self, item: &mut Json<'_>) -> Option<Grant> {
        let keys = &self.rules.shared.keys;
        let primary = Macaroon::read(item.fields().ok()?.list("macaroons").ok()?.first_mut()?).ok()?;
        keys.verify(str::from_utf8(primary.declared(keys.caveat_key())?).ok()?).ok()
    }
}

fn items_of_read<'j, 'a>(request: &'j mut Json<'a>) -> Option<&'j mut [Json<'a>]> {
    let request = request.fields().ok()?;
    if request.text("request").ok()? != "GetSecretContentInfo" {
        return None;
    }
    super::requests::items(request.fields("params").ok()??, "relations").ok()
}

/// `None` for a challenge.
fn classify(result: &mut Object<'_>) -> Result<Option<ReadResult>, JsonError> {
    if let Some(error) = result.fields("error")? {
        let code = error.text("code")?;
        return Ok((code != DISCHARGE_REQUIRED).then(|| ReadResult::of_code(&code)));
    }
    let reference =
        result.fields("content")?.map(|content| content.field("value-ref")).transpose()?.flatten();
    Ok(Some(if reference.is_some() { ReadResult::Referred } else { ReadResult::Read }))
}

fn revision(holder: &mut Object<'_>, name: &'static str) -> Option<i64> {
    holder.field(name).ok()??.as_integer("a revision").ok().filter(|&revision| revision > 0)
}
