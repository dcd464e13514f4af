//! Reading macaroons in their V1 and V2 JSON forms, and appending to them. Neither needs a key.

mod challenge;

use std::borrow::Cow;
use std::time::SystemTime;

use aws_lc_rs::{digest, hmac};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

pub use self::challenge::{Challenge, ThirdPartyCaveat};
use super::json::{Json, JsonError, Object, ParsePlan};

const MAX_CAVEATS: usize = 64;

/// What [`Macaroon::read`] opens.
pub const PARSE_PLAN: ParsePlan = ParsePlan::Members(&[
    ("c", ParsePlan::Each(&ParsePlan::TOP)),
    ("caveats", ParsePlan::Each(&ParsePlan::TOP)),
]);

/// The keys of one JSON form.
struct Form {
    keys: &'static [&'static str],
    caveats: &'static str,
    caveat_keys: &'static [&'static str],
}

const V1: Form = Form {
    keys: &["caveats", "location", "identifier", "signature"],
    caveats: "caveats",
    caveat_keys: &["cid", "vid", "cl"],
};
const V2: Form = Form {
    keys: &["c", "l", "i", "i64", "s", "s64"],
    caveats: "c",
    caveat_keys: &["i", "i64", "v", "v64", "l"],
};

type Bytes<'a> = Cow<'a, [u8]>;

pub struct Macaroon<'a> {
    is_v1: bool,
    signature: [u8; 32],
    /// Of the first-party caveats.
    conditions: Vec<Bytes<'a>>,
}

impl<'a> Macaroon<'a> {
    /// Refuses what Juju's clients never send and Go would still read: the binary form and `null`.
    pub fn read(json: &mut Json<'a>) -> Result<Self, JsonError> {
        let object = json.fields()?;
        let is_v1 = has_any(object, V1.keys)?;
        let (form, other) = if is_v1 { (&V1, &V2) } else { (&V2, &V1) };
        if is_v1 && has_any(object, V2.keys)? {
            return Err(JsonError::Expected("a macaroon in one form, V1 or V2"));
        }
        let signature = if is_v1 {
            hex::decode(&*object.text("signature")?).ok().and_then(|bytes| bytes.try_into().ok())
        } else {
            text_or_base64(object, "s", "s64")?.as_ref().try_into().ok()
        };
        let signature = signature.ok_or(JsonError::Expected("a macaroon signature of 32 bytes"))?;

        let caveats = object.list(form.caveats)?;
        if caveats.len() > MAX_CAVEATS {
            return Err(JsonError::Expected("at most 64 caveats in a macaroon"));
        }
        let mut conditions = Vec::with_capacity(caveats.len());
        for caveat in caveats {
            let caveat = caveat.fields()?;
            if has_any(caveat, other.caveat_keys)? {
                return Err(JsonError::Expected("a macaroon in one form, V1 or V2"));
            }
            conditions.extend(first_party_condition(caveat, is_v1)?);
        }
        Ok(Self { is_v1, signature, conditions })
    }

    /// The key and value of every `declared` caveat.
    pub fn declarations(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.conditions.iter().filter_map(|condition| {
            let rest = condition.strip_prefix(b"declared ")?;
            let space = rest.iter().position(|&byte| byte == b' ')?;
            Some((&rest[..space], &rest[space + 1..]))
        })
    }

    pub fn declared(&self, key: &str) -> Option<&[u8]> {
        self.declarations().find(|(other, _)| *other == key.as_bytes()).map(|(_, value)| value)
    }

    /// The earliest `time-before`.
    pub fn expiry(&self) -> Option<SystemTime> {
        let time = |condition: &Bytes| {
            humantime::parse_rfc3339(str::from_utf8(condition.strip_prefix(b"time-before ")?).ok()?).ok()
        };
        self.conditions.iter().filter_map(time).min()
    }

    /// Names a macaroon without revealing it: only its holder knows a signature with this digest.
    pub fn fingerprint(&self) -> String {
        hex::encode(&digest::digest(&digest::SHA256, &self.signature).as_ref()[..16])
    }
}

/// Appends `declared <key> <value>` to a bare or bakery-wrapped macaroon, and says whether it did.
///
/// A key that is there already is left alone, because a second value would fail every verification.
pub fn declare(json: &mut Json<'_>, key: &str, value: &str) -> Result<bool, JsonError> {
    if let Some(wrapped) = json.fields()?.field("m")? {
        return declare(wrapped, key, value);
    }
    if Macaroon::read(json)?.declared(key).is_some() {
        return Ok(false);
    }
    append_caveat(json, &format!("declared {key} {value}"))?;
    Ok(true)
}

/// Appends a first-party caveat to a bare macaroon.
pub fn append_caveat(json: &mut Json<'_>, condition: &str) -> Result<(), JsonError> {
    let macaroon = Macaroon::read(json)?;
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &macaroon.signature), condition.as_bytes());
    let object = json.fields()?;
    let mut caveat = Object::default();
    let (form, id) = if macaroon.is_v1 { (V1, "cid") } else { (V2, "i") };
    caveat.set_field(id, Json::of(condition))?;
    set_signature(object, macaroon.is_v1, signature.as_ref())?;
    let mut caveats = object.list(form.caveats)?.to_vec();
    caveats.push(Json::Object(caveat));
    object.set_field(form.caveats, Json::Array(caveats))
}

fn set_signature(macaroon: &mut Object<'_>, is_v1: bool, signature: &[u8]) -> Result<(), JsonError> {
    if is_v1 {
        return macaroon.set_field("signature", Json::of(&hex::encode(signature)));
    }
    macaroon.remove_field("s");
    macaroon.set_field("s64", Json::of(&URL_SAFE_NO_PAD.encode(signature)))
}

fn first_party_condition<'a>(caveat: &mut Object<'a>, is_v1: bool) -> Result<Option<Bytes<'a>>, JsonError> {
    let (id, has_verification_id, location) = if is_v1 {
        (into_bytes(caveat.text("cid")?), !base64(&caveat.text("vid")?)?.is_empty(), caveat.text("cl")?)
    } else {
        let verification_id = text_or_base64(caveat, "v", "v64")?;
        (text_or_base64(caveat, "i", "i64")?, !verification_id.is_empty(), caveat.text("l")?)
    };
    // Juju's signature check goes by the one and its reading of `declared` by the other, which is unsigned.
    if has_verification_id == location.is_empty() {
        return Err(JsonError::Expected("a caveat with both a location and a verification id, or neither"));
    }
    Ok(location.is_empty().then_some(id))
}

fn has_any(object: &mut Object<'_>, names: &[&'static str]) -> Result<bool, JsonError> {
    object.check_spelling(names)?;
    Ok(object.entries().any(|(key, _)| names.contains(&key)))
}

fn text_or_base64<'a>(
    object: &mut Object<'a>,
    plain: &'static str,
    encoded: &'static str,
) -> Result<Bytes<'a>, JsonError> {
    match (object.text(plain)?, object.text(encoded)?) {
        (text, encoded) if encoded.is_empty() => Ok(into_bytes(text)),
        (text, encoded) if text.is_empty() => base64(&encoded).map(Cow::Owned),
        _ => Err(JsonError::Expected("a macaroon field as text or as base64, not both")),
    }
}

/// Either alphabet, padded or not.
fn base64(text: &str) -> Result<Vec<u8>, JsonError> {
    let unpadded = text.trim_end_matches('=');
    URL_SAFE_NO_PAD
        .decode(unpadded)
        .or_else(|_| base64::engine::general_purpose::STANDARD_NO_PAD.decode(unpadded))
        .map_err(|_| JsonError::Expected("base64 in a macaroon"))
}

fn into_bytes(text: Cow<'_, str>) -> Bytes<'_> {
    match text {
        Cow::Borrowed(text) => Cow::Borrowed(text.as_bytes()),
        Cow::Owned(text) => Cow::Owned(text.into_bytes()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    const SIGNATURE: &str = r#""s64":"HCUiFwWPyAHBSu7szJWgJKwRqVfgxuXDOLZXSMNhBkY""#;

    fn read(text: &str) -> Result<Macaroon<'_>, JsonError> {
        Macaroon::read(&mut Json::parse(text)?)
    }

    #[test]
    fn appending_agrees_with_the_go_library() {
        let vectors: Vec<Value> =
            serde_json::from_str(include_str!("../../tests/wire/macaroon-vectors.json")).unwrap();
        assert_eq!(vectors.len(), 10);
        for vector in vectors {
            let text = |key: &str| vector[key].as_str().unwrap();
            let mut json = Json::parse(text("before")).unwrap();
            append_caveat(&mut json, text("caveat")).unwrap();
            let written = json.to_string();
            let (ours, theirs) = (read(&written).unwrap(), read(text("after")).unwrap());
            assert_eq!(hex::encode(ours.signature), text("signature_after_hex"), "{}", text("name"));
            assert_eq!((ours.is_v1, ours.conditions), (theirs.is_v1, theirs.conditions), "{}", text("name"));
        }
    }

    #[test]
    fn a_key_is_declared_once_and_the_wrapper_is_kept() {
        let text = format!(r#"{{"cdata":{{"AwA":"x"}},"m":{{"i":"id-1",{SIGNATURE}}},"v":3}}"#);
        let mut json = Json::parse(&text).unwrap();
        assert!(declare(&mut json, "cmr-gateway-a", "token").unwrap());
        assert!(!declare(&mut json, "cmr-gateway-a", "other").unwrap());
        let expected = serde_json::json!({"cdata": {"AwA": "x"}, "v": 3, "m": {
            "i": "id-1",
            "c": [{"i": "declared cmr-gateway-a token"}],
            "s64": "EJpRioct5rkkW-MozVhkWIZAkzap5vGhSF_zd_95B8g",
        }});
        assert_eq!(serde_json::from_str::<Value>(&json.to_string()).unwrap(), expected);
    }

    #[test]
    fn declarations_are_found_in_base64_too() {
        let text = format!(r#"{{"c":[{{"i64":"ZGVjbGFyZWQgdXNlcm5hbWUgYm9iPw=="}}],{SIGNATURE}}}"#);
        assert_eq!(read(&text).unwrap().declared("username"), Some(&b"bob?"[..]));
    }

    #[test]
    fn caveats_that_could_hide_a_declaration_are_refused() {
        for caveat in [
            r#"{"i":"declared username bob","l":"https://example.com"}"#,
            r#"{"i":"declared username bob","v64":"AAAA"}"#,
            r#"{"i":"x","i64":"eA"}"#,
            r#"{"I":"declared username bob"}"#,
            r#"{"cid":"declared username bob"}"#,
            r#"{"i64":"!"}"#,
            "null",
        ] {
            assert!(read(&format!(r#"{{"c":[{caveat}],{SIGNATURE}}}"#)).is_err(), "{caveat}");
        }
        for macaroon in [r#""AgEEaWQtMQ""#, "null", &format!(r#"{{"caveats":[],{SIGNATURE}}}"#)] {
            assert!(read(macaroon).is_err(), "{macaroon}");
        }
    }

    #[test]
    fn caveats_are_bounded() {
        let with = |count| format!(r#"{{"c":[{}],{SIGNATURE}}}"#, vec![r#"{"i":"x"}"#; count].join(","));
        assert!(read(&with(MAX_CAVEATS)).is_ok());
        assert!(read(&with(MAX_CAVEATS + 1)).is_err());
    }
}
