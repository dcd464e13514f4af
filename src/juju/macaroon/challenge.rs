//! A controller's challenge: a macaroon that is good only together with a discharge (the bakery protocol).

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::{Macaroon, V1, V2, base64, into_bytes, set_signature, text_or_base64};
use crate::juju::json::{Json, JsonError, Object};

/// Where a controller discharges its own challenges. Those of JAAS name another server.
const DISCHARGER: &str = "/offeraccess";

pub struct Challenge {
    /// The bare macaroon, as JSON.
    macaroon: String,
    signature: [u8; 32],
    location: String,
    pub caveat: ThirdPartyCaveat,
}

/// All that a discharge request holds.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct ThirdPartyCaveat {
    pub id: Vec<u8>,
    /// The encrypted condition. Before bakery version 3 it is inside the id, and this is empty.
    pub payload: Vec<u8>,
}

impl Challenge {
    /// Reads the `info` of a `macaroon discharge required` error.
    pub fn read(info: &mut Object<'_>) -> Result<Self, JsonError> {
        let name = if info.field("bakery-macaroon")?.is_some() { "bakery-macaroon" } else { "macaroon" };
        let wrapper = info.field(name)?.ok_or(JsonError::Expected("a challenge"))?;
        let bare = unwrapped(wrapper)?;
        let (macaroon, Macaroon { is_v1, signature, .. }) = (bare.to_string(), Macaroon::read(bare)?);

        let mut third_party = Vec::new();
        for caveat in bare.fields()?.list(if is_v1 { V1.caveats } else { V2.caveats })? {
            let caveat = caveat.fields()?;
            let location = caveat.text(if is_v1 { "cl" } else { "l" })?;
            if !location.is_empty() {
                let id =
                    if is_v1 { into_bytes(caveat.text("cid")?) } else { text_or_base64(caveat, "i", "i64")? };
                third_party.push((location.into_owned(), id.into_owned()));
            }
        }
        let [(location, id)] =
            third_party.try_into().map_err(|_| JsonError::Expected("one third-party caveat"))?;

        let mut payload = Vec::new();
        if let Some(payloads) = wrapper.fields()?.field("cdata")? {
            for (key, value) in payloads.map()?.entries() {
                if base64(key)? == id {
                    payload = base64(&value.as_str()?)?;
                }
            }
        }
        Ok(Self { macaroon, signature, location, caveat: ThirdPartyCaveat { id, payload } })
    }

    /// Whether the controller that made the challenge also discharges it.
    pub fn is_local(&self) -> bool {
        self.location.ends_with(DISCHARGER)
    }

    /// Binds the discharge in a discharger's `answer`, and returns the JSON array that a call then carries.
    pub fn complete(&self, answer: &[u8]) -> Result<String, JsonError> {
        let mut answer = Json::parse(str::from_utf8(answer).map_err(|_| JsonError::Syntax)?)?;
        let discharge =
            unwrapped(answer.map()?.entry("Macaroon").ok_or(JsonError::Expected("a discharge"))?)?;
        let Macaroon { is_v1, signature, .. } = Macaroon::read(discharge)?;
        let key = hmac::Key::new(hmac::HMAC_SHA256, &[0; 32]);
        let halves = [self.signature, signature].map(|signature| hmac::sign(&key, &signature));
        let bound = hmac::sign(&key, &[halves[0].as_ref(), halves[1].as_ref()].concat());
        set_signature(discharge.fields()?, is_v1, bound.as_ref())?;
        Ok(format!("[{},{discharge}]", self.macaroon))
    }
}

impl ThirdPartyCaveat {
    /// The path and query to post to, with an empty body.
    pub fn discharge_target(&self) -> String {
        let id = URL_SAFE_NO_PAD.encode(&self.id);
        match URL_SAFE_NO_PAD.encode(&self.payload) {
            payload if payload.is_empty() => format!("{DISCHARGER}/discharge?id64={id}"),
            payload => format!("{DISCHARGER}/discharge?caveat64={payload}&id64={id}"),
        }
    }

    /// The caveat that a discharge request with this query is about.
    pub fn from_query(query: &str) -> Result<Self, JsonError> {
        let mut caveat = Self::default();
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            match &*name {
                "id" => caveat.id = value.into_owned().into_bytes(),
                "id64" => caveat.id = base64(&value)?,
                "caveat64" => caveat.payload = base64(&value)?,
                _ => {}
            }
        }
        Ok(caveat)
    }
}

/// From bakery version 3 on, a macaroon comes inside a wrapper.
fn unwrapped<'j, 'a>(json: &'j mut Json<'a>) -> Result<&'j mut Json<'a>, JsonError> {
    if json.fields()?.field("m")?.is_none() {
        return Ok(json);
    }
    json.fields()?.field("m")?.ok_or(JsonError::Expected("a macaroon"))
}
