//! Offer files: one result of `GetConsumeDetails`, plus `version` and `direct`.
//!
//! A file comes from someone else. Only what is read into these types is shown or passed on.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Usage;
use crate::config::{self, CaCert};
use crate::files;
use crate::juju::json::Json;
use crate::juju::macaroon::Macaroon;
use crate::juju::offer_url::{OfferUrl, is_entity_name};
use crate::juju::{ControllerUuid, DEFAULT_PORT, ModelUuid, OfferUuid};
use crate::net::HostPort;

const VERSION: u64 = 1;
const MAX_ADDRESSES: usize = 64;

#[derive(Debug, PartialEq)]
pub struct OfferFile {
    /// It names the controller itself, and no gateway.
    pub direct: bool,
    pub controller: ControllerUuid,
    pub addresses: Vec<HostPort>,
    pub ca: CaCert,
    /// With the name that the offerer's operator gave the controller.
    pub url: OfferUrl,
    pub name: String,
    pub uuid: OfferUuid,
    pub model: ModelUuid,
    description: String,
    endpoints: Vec<Endpoint>,
    macaroon: Value,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub name: String,
    pub role: String,
    pub interface: String,
    #[serde(default)]
    limit: i64,
}

/// The text of the file for one result, whose controller consumers will see as `alias`.
pub fn render(result: &str, alias: &str, direct: bool) -> anyhow::Result<String> {
    let mut file: serde_json::Map<String, Value> = serde_json::from_str(result)?;
    if let Some(Value::Object(controller)) = file.get_mut("external-controller") {
        controller.insert("controller-alias".into(), alias.into());
    }
    // Asked by an administrator, the controller lists everyone who has access.
    if let Some(Value::Object(offer)) = file.get_mut("offer") {
        offer.remove("users");
    }
    file.extend([("version".into(), VERSION.into()), ("direct".into(), direct.into())]);
    Ok(format!("{:#}\n", Value::Object(file)))
}

pub fn read_input(path: &Path) -> Result<String, Usage> {
    files::read_input(path).map_err(|error| Usage(error.to_string()))
}

impl OfferFile {
    pub fn read(path: &Path) -> Result<Self, Usage> {
        Self::parse(&read_input(path)?).map_err(|problem| Usage(format!("{}: {problem}", path.display())))
    }

    /// Errors never quote the file, which is a secret.
    pub fn parse(text: &str) -> Result<Self, String> {
        const AGAIN: &str = "get the file again, as `cmr-gateway grant` wrote it";
        let file: Value = serde_json::from_str(text)
            .map_err(|error| format!("line {} is not valid JSON; {AGAIN}", error.line()))?;
        if file["version"].as_u64().is_some_and(|version| version > VERSION) {
            return Err("this offer file is in a newer format; upgrade cmr-gateway".into());
        }
        Self::from_json(&file).map_err(|field| format!("`{field}` is missing or not valid; {AGAIN}"))
    }

    /// Fails with the name of the first bad field.
    fn from_json(file: &Value) -> Result<Self, &'static str> {
        let (offer, controller) = (&file["offer"], &file["external-controller"]);
        let any_case = |text: &str| text.to_ascii_lowercase();
        if file["version"] != VERSION {
            return Err("version");
        }
        let mut url: OfferUrl = field(offer, "offer-url", |text| text.parse().ok())?;
        url.controller = field(controller, "controller-alias", |text| match text {
            "" => Some(None),
            name => config::parse_name(name).ok().map(|name| Some(name.to_string())),
        })?;
        Ok(Self {
            direct: file["direct"] == true,
            controller: field(controller, "controller-tag", |tag| ControllerUuid::from_tag(&any_case(tag)))?,
            addresses: addresses(&controller["addrs"]).ok_or("addrs")?,
            ca: field(controller, "ca-cert", |pem| match pem {
                "" => Some(CaCert::System),
                pem => CaCert::from_pem(pem).ok(),
            })?,
            url,
            name: field(offer, "offer-name", |name| is_entity_name(name).then(|| name.to_owned()))?,
            uuid: field(offer, "offer-uuid", |uuid| any_case(uuid).parse().ok())?,
            model: field(offer, "source-model-tag", |tag| ModelUuid::from_tag(&any_case(tag)))?,
            description: offer["application-description"].as_str().unwrap_or_default().to_owned(),
            endpoints: Vec::deserialize(&offer["endpoints"]).map_err(|_| "endpoints")?,
            macaroon: Some(file["macaroon"].clone()).filter(is_macaroon).ok_or("macaroon")?,
        })
    }

    pub fn has_endpoint(&self, name: &str) -> bool {
        self.endpoints.iter().any(|endpoint| endpoint.name == name)
    }

    /// The value that its macaroon declares for `key`.
    pub fn declared(&self, key: &str) -> Option<String> {
        with_macaroon(&self.macaroon, |macaroon| String::from_utf8(macaroon.declared(key)?.to_vec()).ok())?
    }

    pub fn fingerprint(&self) -> Option<String> {
        with_macaroon(&self.macaroon, |macaroon| macaroon.fingerprint())
    }

    /// One item of `Application.Consume`, in the shape that all its versions take.
    pub fn consume_item(&self, alias: &str) -> Value {
        let ca_pem = if let CaCert::Pinned { pem, .. } = &self.ca { pem } else { "" };
        json!({
            "source-model-tag": format!("model-{}", self.model),
            "offer-uuid": self.uuid,
            "offer-url": self.url.to_string(),
            "offer-name": self.name,
            "application-description": self.description,
            "endpoints": self.endpoints,
            "macaroon": self.macaroon,
            "application-alias": alias,
            "external-controller": {
                "controller-tag": format!("controller-{}", self.controller),
                "controller-alias": self.url.controller.as_deref().unwrap_or_default(),
                "addrs": self.addresses,
                "ca-cert": ca_pem,
            },
        })
    }
}

fn field<T>(object: &Value, name: &'static str, read: impl Fn(&str) -> Option<T>) -> Result<T, &'static str> {
    object[name].as_str().and_then(|text| read(text.trim())).ok_or(name)
}

fn addresses(list: &Value) -> Option<Vec<HostPort>> {
    let list = list.as_array().filter(|list| (1..=MAX_ADDRESSES).contains(&list.len()))?;
    list.iter().map(|text| config::parse_address(text.as_str()?.trim(), Some(DEFAULT_PORT)).ok()).collect()
}

fn is_macaroon(value: &Value) -> bool {
    with_macaroon(value, |_| ()).is_some()
}

fn with_macaroon<T>(value: &Value, read: impl FnOnce(&Macaroon<'_>) -> T) -> Option<T> {
    let text = value.to_string();
    Json::parse(&text).and_then(|mut json| Macaroon::read(&mut json).map(|macaroon| read(&macaroon))).ok()
}

#[cfg(test)]
mod tests;
