//! Whether an offer file will outlive its macaroon, which the controller hands out more freely than it
//! discharges the challenge that follows three minutes later.

use std::time::Duration;

use anyhow::{Context, bail};
use http::HeaderValue;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cli::login::{Account, Results};
use crate::cli::offer_file::OfferFile;
use crate::controller::DischargeOutcome;
use crate::controller::upstream::discharge_request;
use crate::juju::canonical_user;
use crate::juju::client::Facade;
use crate::juju::json::Json;
use crate::juju::macaroon::{Challenge, Macaroon, append_caveat};
use crate::juju::offer_url::OfferUrl;

const CROSS_MODEL_RELATIONS: Facade = Facade { name: "CrossModelRelations", versions: &[2, 3] };
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq)]
enum Access {
    Granted,
    /// JIMM discharges by its own records, which have no local user.
    LocalUserOnJaas,
    /// A superuser may name a user who cannot consume.
    Unknown,
}

/// Why the file for `details`, one result of `GetConsumeDetails`, may not work for `user`.
pub async fn warning(account: &Account, file: &OfferFile, details: &Value, user: &str) -> Option<String> {
    let url = OfferUrl { controller: None, ..file.url.clone() };
    let remedy = format!("`juju grant {user} consume {url}`");
    match access(details, user, account.user()) {
        Access::Granted => None,
        Access::LocalUserOnJaas => Some(format!(
            "this file will not work: JAAS decides who consumes from this controller, and knows no local user \
             {user}; name a JAAS user with --user"
        )),
        Access::Unknown => {
            let tried = tokio::time::timeout(TIMEOUT, try_discharge(account, file, details)).await;
            match tried.unwrap_or_else(|_| bail!("no answer in {} s", TIMEOUT.as_secs())) {
                Ok(true) => None,
                Ok(false) => Some(format!(
                    "this file will stop working in three minutes: the controller does not let {user} consume \
                     the offer; run {remedy}, which needs no new file"
                )),
                Err(error) => Some(format!(
                    "cannot tell whether {user} may consume the offer ({error:#}); if not, run {remedy}"
                )),
            }
        }
    }
}

/// What the details themselves say.
fn access(details: &Value, user: &str, issuer: &str) -> Access {
    let (user, macaroon) = (canonical_user(user), details["macaroon"].to_string());
    // Only under JAAS does an offer's macaroon leave the offer for the discharge to declare.
    let is_jaas = Json::parse(&macaroon)
        .and_then(|mut json| Macaroon::read(&mut json))
        .is_ok_and(|macaroon| macaroon.declared("offer-uuid").is_none());
    // Juju 4 lists no users.
    let is_listed = details["offer"]["users"].as_array().into_iter().flatten().any(|listed| {
        listed["user"].as_str().is_some_and(|name| canonical_user(name) == user)
            && matches!(listed["access"].as_str(), Some("consume" | "admin"))
    });
    match is_jaas {
        true if !user.contains('@') => Access::LocalUserOnJaas,
        false if !is_listed && user != canonical_user(issuer) => Access::Unknown,
        _ => Access::Granted,
    }
}

/// Does what a consumer does once its macaroon has expired, and says whether the controller discharged.
async fn try_discharge(account: &Account, file: &OfferFile, details: &Value) -> anyhow::Result<bool> {
    let macaroon = details["macaroon"].to_string();
    let mut expired = Json::parse(&macaroon)?;
    append_caveat(&mut expired, "time-before 1970-01-01T00:00:00Z")?;
    let expired: Value = serde_json::from_str(&expired.to_string())?;
    let params = json!({"args": [{"offer-uuid": file.uuid, "macaroons": [expired], "bakery-version": 3}]});
    let mut session = account.log_in_anonymously(file.model).await?;
    let results: Results<Challenged> =
        session.call(CROSS_MODEL_RELATIONS, "WatchOfferStatus", params).await?;
    let info = results.only()?.error["info"].to_string();
    let challenge = Json::parse(&info).and_then(|mut info| Challenge::read(info.fields()?));
    let challenge = challenge.ok().context("the controller made no challenge")?;
    if !challenge.is_local() {
        bail!("another server discharges for this controller");
    }
    let host = HeaderValue::from_static(crate::juju::SERVER_NAME);
    let request = discharge_request(host, &challenge.caveat.discharge_target())?;
    let answer = account.addresses()?.request(&request).await?;
    match DischargeOutcome::of(&answer) {
        DischargeOutcome::Issued => Ok(true),
        DischargeOutcome::Denied => Ok(false),
        _ => bail!("its discharger answered HTTP {}", answer.status()),
    }
}

#[derive(Deserialize)]
struct Challenged {
    #[serde(default)]
    error: Value,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_discharge_is_tried_only_when_the_details_leave_a_doubt() {
        let (own, jaas) = ("declared offer-uuid 1", "declared username x");
        for (caveat, listed, user, expected) in [
            (own, "", "Admin@local", Access::Granted),
            (own, "consume", "Bob", Access::Granted),
            (own, "consume", "carol", Access::Unknown),
            (own, "read", "bob", Access::Unknown),
            (own, "", "bob", Access::Unknown),
            (jaas, "", "admin", Access::LocalUserOnJaas),
            (jaas, "consume", "bob@local", Access::LocalUserOnJaas),
            (jaas, "", "ann@example.com", Access::Granted),
        ] {
            let details = json!({
                "offer": {"users": (!listed.is_empty()).then(|| json!([{"user": "bob", "access": listed}]))},
                "macaroon": {"i": "x", "c": [{"i": caveat}], "s64": "A".repeat(43)},
            });
            assert_eq!(access(&details, user, "admin"), expected, "{caveat}, {listed}, {user}");
        }
    }
}
