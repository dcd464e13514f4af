//! A refusal in the forms that Juju's RPC has for errors.

use super::methods::{Method, Reply};
use crate::juju::envelope::{self, DISCHARGE_REQUIRED};
use crate::juju::json::{Json, JsonError};
use crate::telemetry::{Reason, Refusal};
use crate::text::excerpt;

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
        if method.reply != Reply::OfferStatus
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
