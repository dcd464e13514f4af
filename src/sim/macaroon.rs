//! Macaroons with real signature chains, in both JSON forms.
//!
//! Juju seals third-party caveats with NaCl; this uses AES-GCM. Both are opaque to a proxy.

use std::collections::{BTreeMap, BTreeSet};

use aws_lc_rs::{aead, hmac};
use base64::prelude::*;
use serde_json::{Value, json};

use super::{items, text};

type Key = [u8; 32];

#[derive(Clone, PartialEq, Eq)]
pub struct Macaroon {
    is_v1: bool,
    location: String,
    id: Vec<u8>,
    caveats: Vec<Caveat>,
    signature: Key,
}

#[derive(Clone, PartialEq, Eq)]
struct Caveat {
    id: Vec<u8>,
    verification_id: Vec<u8>,
    location: String,
}

impl Macaroon {
    pub fn mint(root_key: &[u8], id: &[u8], location: &str, is_v1: bool) -> Self {
        let signature = sign(&derive(root_key), id);
        Self { is_v1, location: location.to_owned(), id: id.to_vec(), caveats: Vec::new(), signature }
    }

    pub fn add_condition(&mut self, condition: &str) {
        self.add(Caveat { id: condition.into(), verification_id: Vec::new(), location: String::new() });
    }

    pub(super) fn add_third_party(&mut self, discharge_key: &[u8], id: &[u8], location: &str) {
        let verification_id = seal(&self.signature, &derive(discharge_key));
        self.add(Caveat { id: id.to_vec(), verification_id, location: location.to_owned() });
    }

    fn add(&mut self, caveat: Caveat) {
        self.signature = caveat.chain(&self.signature);
        self.caveats.push(caveat);
    }

    /// Ties a discharge to the macaroon that asked for it.
    pub fn bind_to(&mut self, primary: &Self) {
        self.signature = sign_pair(&[0; 32], &primary.signature, &self.signature);
    }

    pub fn conditions(&self) -> impl Iterator<Item = &str> {
        let local = self.caveats.iter().filter(|caveat| caveat.location.is_empty());
        local.filter_map(|caveat| str::from_utf8(&caveat.id).ok())
    }

    /// The location and id of each caveat that needs a discharge.
    pub(super) fn third_parties(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let remote = self.caveats.iter().filter(|caveat| !caveat.location.is_empty());
        remote.map(|caveat| (caveat.location.as_str(), caveat.id.as_slice()))
    }

    /// What an array declares, verified or not. A key with two values declares nothing.
    pub fn declared(array: &[Self]) -> BTreeMap<String, String> {
        let (mut values, mut conflicts) = (BTreeMap::new(), BTreeSet::new());
        let conditions = array.iter().flat_map(Self::conditions);
        for (key, value) in
            conditions.filter_map(|condition| condition.strip_prefix("declared ")?.split_once(' '))
        {
            if values.insert(key.to_owned(), value.to_owned()).is_some_and(|old| old != value) {
                conflicts.insert(key);
            }
        }
        values.retain(|key, _| !conflicts.contains(key.as_str()));
        values
    }

    /// Whether the first macaroon is signed with `root_key`, the rest discharge it, and every condition holds.
    pub fn verify(array: &[Self], root_key: &[u8], holds: &dyn Fn(&str) -> bool) -> bool {
        let Some((primary, discharges)) = array.split_first() else { return false };
        let mut unused: Vec<&Self> = discharges.iter().collect();
        let expected = primary.expected_signature(&derive(root_key), primary, &mut unused, holds);
        expected == Some(primary.signature) && unused.is_empty()
    }

    fn expected_signature(
        &self,
        key: &[u8],
        primary: &Self,
        unused: &mut Vec<&Self>,
        holds: &dyn Fn(&str) -> bool,
    ) -> Option<Key> {
        let mut signature = sign(key, &self.id);
        for caveat in &self.caveats {
            let satisfied = if caveat.verification_id.is_empty() {
                holds(str::from_utf8(&caveat.id).ok()?)
            } else {
                let key = unseal(&signature, &caveat.verification_id)?;
                let discharge = unused.swap_remove(unused.iter().position(|other| other.id == caveat.id)?);
                let unbound = discharge.expected_signature(&key, primary, unused, holds)?;
                discharge.signature == sign_pair(&[0; 32], &primary.signature, &unbound)
            };
            if !satisfied {
                return None;
            }
            signature = caveat.chain(&signature);
        }
        Some(signature)
    }

    /// Reads either form, bare or in the bakery's wrapper.
    pub fn from_json(json: &Value) -> Option<Self> {
        let json = json.get("m").unwrap_or(json);
        if json.get("signature").is_some() {
            let caveats = items(&json["caveats"]).iter().map(|caveat| {
                let verification_id = decode_base64(text(&caveat["vid"]))?;
                Some(Caveat {
                    id: text(&caveat["cid"]).into(),
                    verification_id,
                    location: text(&caveat["cl"]).into(),
                })
            });
            return Some(Self {
                is_v1: true,
                location: text(&json["location"]).into(),
                id: text(&json["identifier"]).into(),
                caveats: caveats.collect::<Option<_>>()?,
                signature: hex::decode(text(&json["signature"])).ok()?.try_into().ok()?,
            });
        }
        let caveats = items(&json["c"]).iter().map(|caveat| {
            let (id, verification_id) = (read_bytes(caveat, "i")?, read_bytes(caveat, "v")?);
            Some(Caveat { id, verification_id, location: text(&caveat["l"]).into() })
        });
        Some(Self {
            is_v1: false,
            location: text(&json["l"]).into(),
            id: read_bytes(json, "i")?,
            caveats: caveats.collect::<Option<_>>()?,
            signature: read_bytes(json, "s")?.try_into().ok()?,
        })
    }

    pub fn to_json(&self) -> Value {
        if self.is_v1 {
            let caveats = self.caveats.iter().map(|caveat| {
                let mut json = json!({"cid": String::from_utf8_lossy(&caveat.id)});
                if !caveat.location.is_empty() {
                    json["vid"] = BASE64_URL_SAFE_NO_PAD.encode(&caveat.verification_id).into();
                    json["cl"] = caveat.location.as_str().into();
                }
                json
            });
            return json!({
                "caveats": caveats.collect::<Vec<_>>(),
                "location": self.location,
                "identifier": String::from_utf8_lossy(&self.id),
                "signature": hex::encode(self.signature),
            });
        }
        let caveats = self.caveats.iter().map(|caveat| {
            v2_object([("i", &caveat.id), ("v", &caveat.verification_id), ("l", caveat.location.as_bytes())])
        });
        let mut json = v2_object([("i", &self.id), ("s", &self.signature), ("l", self.location.as_bytes())]);
        json["c"] = caveats.collect();
        json
    }
}

impl Caveat {
    fn chain(&self, signature: &Key) -> Key {
        if self.verification_id.is_empty() {
            sign(signature, &self.id)
        } else {
            sign_pair(signature, &self.verification_id, &self.id)
        }
    }
}

fn read_bytes(object: &Value, key: &str) -> Option<Vec<u8>> {
    match (text(&object[key]), text(&object[format!("{key}64")])) {
        (plain, "") => Some(plain.into()),
        ("", encoded) => decode_base64(encoded),
        _ => None,
    }
}

fn v2_object(fields: [(&str, &[u8]); 3]) -> Value {
    let fields = fields.into_iter().filter(|(_, bytes)| !bytes.is_empty());
    let fields = fields.map(|(key, bytes)| match str::from_utf8(bytes) {
        Ok(plain) if !plain.contains(char::is_control) => (key.to_owned(), plain.to_owned()),
        _ => (format!("{key}64"), BASE64_URL_SAFE_NO_PAD.encode(bytes)),
    });
    fields.collect()
}

/// Either alphabet, padded or not.
pub(super) fn decode_base64(encoded: &str) -> Option<Vec<u8>> {
    let bare = encoded.trim_end_matches('=');
    BASE64_URL_SAFE_NO_PAD.decode(bare).or_else(|_| BASE64_STANDARD_NO_PAD.decode(bare)).ok()
}

pub(super) fn sign(key: &[u8], message: &[u8]) -> Key {
    let mut signature = [0; 32];
    signature.copy_from_slice(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), message).as_ref());
    signature
}

fn sign_pair(key: &[u8], first: &[u8], second: &[u8]) -> Key {
    sign(key, &[sign(key, first), sign(key, second)].concat())
}

fn derive(root_key: &[u8]) -> Key {
    sign(b"macaroons-key-generator", root_key)
}

/// The nonce, then the ciphertext. The cipher fails only on sizes that cannot occur, and then nothing opens.
pub(super) fn seal(key: &Key, plain: &[u8]) -> Vec<u8> {
    let sealed = || {
        let key = aead::RandomizedNonceKey::new(&aead::AES_256_GCM, key).ok()?;
        let mut body = plain.to_vec();
        let nonce = key.seal_in_place_append_tag(aead::Aad::empty(), &mut body).ok()?;
        Some([nonce.as_ref().as_slice(), &body].concat())
    };
    sealed().unwrap_or_default()
}

pub(super) fn unseal(key: &Key, sealed: &[u8]) -> Option<Vec<u8>> {
    let (nonce, body) = sealed.split_at_checked(aead::NONCE_LEN)?;
    let key = aead::RandomizedNonceKey::new(&aead::AES_256_GCM, key).ok()?;
    let nonce = aead::Nonce::try_assume_unique_for_key(nonce).ok()?;
    key.open_in_place(nonce, aead::Aad::empty(), &mut body.to_vec()).ok().map(|plain| plain.to_vec())
}
