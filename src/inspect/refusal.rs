//! The only errors that the gateway makes up.
//!
//! Juju ends or suspends a relation over `not found`, `forbidden` and several other codes. After the
//! ones here it reconnects and loses nothing.

use super::methods::{Method, Reply};
use crate::juju::envelope::{self, DISCHARGE_REQUIRED, NOT_IMPLEMENTED, TRY_AGAIN, UNAUTHORIZED};
use crate::juju::json::{Json, Malformed};
use crate::telemetry::Reason;
use crate::text::excerpt;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{detail}")]
pub struct Refusal {
    pub reason: Reason,
    code: &'static str,
    /// The caller reads this too, in `juju status`, so it names no address of the controller.
    pub detail: String,
}

impl Refusal {
    /// For what will not work until someone changes it.
    pub fn denied(reason: &'static str, detail: impl Into<String>) -> Self {
        Self { reason: Reason(reason), code: UNAUTHORIZED, detail: detail.into() }
    }

    /// For what may pass by itself.
    pub fn trouble(reason: &'static str, detail: impl Into<String>) -> Self {
        Self { reason: Reason(reason), code: TRY_AGAIN, detail: detail.into() }
    }

    /// For one of the `[limits]`, named by its key.
    pub fn limit(key: &'static str) -> Self {
        Self::trouble(key, format!("over the limit limits.{key}; the gateway's operator can raise it"))
    }

    pub fn source_not_allowed() -> Self {
        Self::denied("source_not_allowed", "the caller's address is not in this gateway's allow_from")
    }

    pub fn forbidden_method(facade: &str, method: &str) -> Self {
        let name = excerpt(&format!("{facade}.{method}"), 80);
        let refusal = Self::denied("forbidden_method", format!("{name} is not allowed on this connection"));
        // Juju tolerates the absence of this one watcher, but any other code restarts the whole relation.
        if method == "WatchConsumedSecretsChanges" {
            Self { code: NOT_IMPLEMENTED, ..refusal }
        } else {
            refusal
        }
    }

    pub fn is_trouble(&self) -> bool {
        self.code == TRY_AGAIN
    }

    pub(super) fn is_malformed(&self) -> bool {
        self.reason == Reason("malformed")
    }

    /// What the caller is told.
    pub fn message(&self) -> String {
        format!("cmr-gateway: {}", self.detail)
    }

    pub(super) fn reply_to(&self, id: u64) -> String {
        envelope::failure(id, self.code, &self.message())
    }

    /// For a call that was read whole. A refused SAAS stays `active` in `juju status`, unless its
    /// `WatchOfferStatus` fails with a challenge that holds no macaroon. On any other call that would suspend.
    pub(super) fn reply_to_call(&self, id: u64, method: &Method, items: usize) -> String {
        if method.reply != Reply::OfferStatus || self.is_trouble() || self.is_malformed() {
            return self.reply_to(id);
        }
        let result = Self { code: DISCHARGE_REQUIRED, ..self.clone() }.as_result();
        envelope::success(id, format_args!(r#"{{"results":{}}}"#, Json::Array(vec![result; items])))
    }

    /// In place of one result of a bulk call.
    pub(super) fn as_result(&self) -> Json<'static> {
        Json::of(&serde_json::json!({"error": {"message": self.message(), "code": self.code}}))
    }
}

impl From<Malformed> for Refusal {
    fn from(malformed: Malformed) -> Self {
        Self::denied("malformed", format!("unreadable message: {malformed}"))
    }
}
