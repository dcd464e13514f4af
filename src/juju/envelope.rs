//! The RPC envelope around every call and reply.

use std::borrow::Cow;

use super::json::{Json, JsonError, Object};

pub const DISCHARGE_REQUIRED: &str = "macaroon discharge required";
pub const REDIRECT: &str = "redirection required";

/// What a request asks for.
pub struct Header<'a> {
    pub facade: Cow<'a, str>,
    pub method: Cow<'a, str>,
    pub watcher: Cow<'a, str>,
}

impl<'a> Header<'a> {
    /// Also checks the types of the fields that we only pass on: Juju ends the connection over a wrong one.
    pub fn read(message: &mut Json<'a>) -> Result<Self, JsonError> {
        let envelope = message.fields()?;
        envelope.check_spelling(&["request-id", "params"])?;
        for name in ["version", "trace-flags"] {
            envelope.field(name)?.map(|value| value.as_integer("an integer")).transpose()?;
        }
        for name in ["trace-id", "span-id"] {
            envelope.text(name)?;
        }
        for name in ["response", "error", "error-code", "error-info"] {
            if envelope.field(name)?.is_some() {
                return Err(JsonError::Expected("a request, not a reply"));
            }
        }
        Ok(Self {
            facade: envelope.text("type")?,
            method: envelope.text("request")?,
            watcher: envelope.text("id")?,
        })
    }
}

/// The id to answer under, even if the rest of the message is unreadable.
///
/// Zero is refused: it makes older controllers read the message again under other key names.
pub fn request_id(message: &mut Json<'_>) -> Result<u64, JsonError> {
    const EXPECTED: &str = "a request-id above zero";
    let id = message.map()?.entry("request-id").ok_or(JsonError::Expected(EXPECTED))?;
    id.unopened()
        .and_then(|digits| digits.parse().ok())
        .filter(|&id| id != 0)
        .ok_or(JsonError::Expected(EXPECTED))
}

/// Go writes the id first, so most replies can be matched to their call without being parsed.
pub fn reply_id(text: &str) -> Result<u64, JsonError> {
    let leading =
        text.strip_prefix(r#"{"request-id":"#).and_then(|rest| rest.split_once(',')?.0.parse().ok());
    leading.map_or_else(|| request_id(&mut Json::parse(text)?), Ok)
}

/// A reply is a failure only if it has an error message, whatever its code.
pub fn is_failure(reply: &mut Object<'_>) -> Result<bool, JsonError> {
    Ok(!reply.text("error")?.is_empty())
}

pub fn failure(id: u64, code: &str, message: &str) -> String {
    let (message, code) = (Json::of(message), Json::of(code));
    format!("{{\"request-id\":{id},\"error\":{message},\"error-code\":{code},\"response\":{{}}}}\n")
}

/// `response` is JSON.
pub fn success(id: u64, response: impl std::fmt::Display) -> String {
    format!("{{\"request-id\":{id},\"response\":{response}}}\n")
}
