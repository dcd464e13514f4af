//! What each kind of token says. Consumers keep grants for ever, so a claim's name and meaning never change.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::juju::{ControllerUuid, ModelUuid, OfferUuid};

pub trait Claims: Serialize + DeserializeOwned {
    /// The `aud` claim, which makes a token worthless for any other purpose.
    const PURPOSE: &'static str;
}

/// Lets its holder consume one offer as one Juju user. It never expires.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    #[serde(rename = "jti")]
    pub id: String,
    pub model: ModelUuid,
    pub offer: OfferUuid,
    #[serde(rename = "sub")]
    pub user: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// Empty allows all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub endpoints: Vec<String>,
    /// It stands for an admitted macaroon, and its id is that macaroon's fingerprint.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub admitted: bool,
    /// For people to read. It decides nothing.
    #[serde(rename = "url", default, skip_serializing_if = "Option::is_none")]
    pub offer_url: Option<String>,
    /// The id of the grant in that admitted macaroon, whose key is retired.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaces: Option<String>,
    /// The controller that it was issued for. A user who is revoked there stays out if the model migrates.
    #[serde(rename = "ctl", default, skip_serializing_if = "Option::is_none")]
    pub controller: Option<ControllerUuid>,
}

impl Claims for Grant {
    const PURPOSE: &'static str = "grant";
}

/// Lets a site link to the hub that signed it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SiteToken {
    #[serde(rename = "jti")]
    pub id: String,
    #[serde(rename = "sub")]
    pub site: String,
}

impl Claims for SiteToken {
    const PURPOSE: &'static str = "site";
}

/// Lets an importer link to one export of the gateway that signed it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExportToken {
    #[serde(rename = "jti")]
    pub id: String,
    #[serde(rename = "sub")]
    pub export: String,
}

impl Claims for ExportToken {
    const PURPOSE: &'static str = "export";
}

/// Lets its holder read the status.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdminToken {
    #[serde(rename = "jti")]
    pub id: String,
    /// In seconds since 1970.
    #[serde(rename = "exp", default, skip_serializing_if = "Option::is_none")]
    pub expires: Option<u64>,
}

impl Claims for AdminToken {
    const PURPOSE: &'static str = "admin";
}

/// An invitation's or admin token's claims, with those that are only for the list of credentials.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LabelledClaims<C> {
    #[serde(flatten)]
    pub claims: C,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// In seconds since 1970.
    #[serde(rename = "iat", default, skip_serializing_if = "Option::is_none")]
    pub issued: Option<u64>,
    /// A command made it for one call of its own. Nobody holds it, so it is no credential to list.
    #[serde(rename = "own", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_own: bool,
}

impl<C: Claims> Claims for LabelledClaims<C> {
    const PURPOSE: &'static str = C::PURPOSE;
}

/// A random id for a token: 32 lower-case hexadecimal digits.
pub fn new_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}
