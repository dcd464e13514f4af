//! Juju's errors, in the two places where they travel.

use serde_json::{Value, json};

use super::text;

/// A failed call or item. A failure to connect has no code.
#[derive(Clone, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub code: String,
    pub message: String,
    pub info: Value,
}

impl Fault {
    pub const DISCHARGE_REQUIRED: &str = "macaroon discharge required";
    pub const NOT_FOUND: &str = "not found";
    pub const NOT_IMPLEMENTED: &str = "not implemented";
    pub const REDIRECT: &str = "redirection required";
    pub const UNAUTHORIZED: &str = "unauthorized access";

    pub fn new(code: &str, message: impl ToString) -> Self {
        Self { code: code.to_owned(), message: message.to_string(), info: Value::Null }
    }

    pub(super) fn uncoded(message: impl ToString) -> Self {
        Self::new("", message)
    }

    pub(super) fn not_found(what: &str) -> Self {
        Self::new(Self::NOT_FOUND, format!("{what} not found"))
    }

    pub(super) fn denied() -> Self {
        Self::new(Self::UNAUTHORIZED, "permission denied")
    }

    /// The response of a reply, or its failure.
    pub(super) fn check_reply(mut reply: Value) -> Result<Value, Self> {
        if text(&reply["error"]).is_empty() {
            return Ok(reply.get_mut("response").map(Value::take).unwrap_or_default());
        }
        let fault = Self::new(text(&reply["error-code"]), text(&reply["error"]));
        Err(Self { info: reply["error-info"].clone(), ..fault })
    }

    /// One result of a bulk call, or its failure.
    pub(super) fn check_item(item: Value) -> Result<Value, Self> {
        match &item["error"] {
            Value::Null => Ok(item),
            error => Err(Self {
                info: error["info"].clone(),
                ..Self::new(text(&error["code"]), text(&error["message"]))
            }),
        }
    }

    pub(super) fn into_reply(self, request_id: u64) -> Value {
        let mut reply =
            json!({"request-id": request_id, "error": self.message, "error-code": self.code, "response": {}});
        if !self.info.is_null() {
            reply["error-info"] = self.info;
        }
        reply
    }

    pub(super) fn into_item(self) -> Value {
        let mut error = json!({"message": self.message, "code": self.code});
        if !self.info.is_null() {
            error["info"] = self.info;
        }
        json!({"error": error})
    }
}

/// Leaves out `info`, which can hold a macaroon.
impl std::fmt::Debug for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", self.message, self.code)
    }
}
