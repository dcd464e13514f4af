//! Minting, judging and discharging macaroons by Juju's rules.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use base64::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Identity, Offer, World};
use crate::sim::macaroon::{decode_base64, seal, sign, unseal};
use crate::sim::{Fault, Macaroon, items, new_uuid};

const LOGIN_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);

type Declared = BTreeMap<String, String>;

pub(super) struct Bakery<'a> {
    root_key: &'a [u8],
    world: &'a World,
    now: SystemTime,
}

/// The sealed part of a third-party caveat.
#[derive(Serialize, Deserialize)]
pub(super) struct Condition {
    discharge_key: String,
    bakery_version: u64,
    /// What the discharge will declare.
    pub declared: Declared,
}

impl<'a> Bakery<'a> {
    pub fn new(identity: &'a Identity, world: &'a World) -> Self {
        Self { root_key: identity.root_key.as_bytes(), world, now: SystemTime::now() + world.clock_ahead }
    }

    /// An offer macaroon, or with a key a relation macaroon.
    pub fn issue(&self, offer: &Offer, user: &str, relation_key: Option<&str>, bakery_version: u64) -> Value {
        let mut macaroon = self.mint(bakery_version);
        self.restrict(&mut macaroon, &claims(offer, user, relation_key));
        if relation_key.is_some() && self.world.expires_relation_macaroons {
            macaroon.add_condition(&format!("time-before {}", humantime::format_rfc3339_nanos(self.now)));
        }
        macaroon.to_json()
    }

    /// Returns the user that an item's macaroons act for, if they allow this offer or relation.
    ///
    /// As in Juju, a macaroon that does not verify is not refused: it earns a challenge for whichever user it names.
    pub fn judge(
        &self,
        item: &Value,
        offer: &Offer,
        relation_key: Option<&str>,
        host: &str,
    ) -> Result<String, Fault> {
        let array = parse(&item["macaroons"])?;
        let declared = Macaroon::declared(&array);
        let user = declared.get("username").ok_or_else(Fault::denied)?;
        let required = claims(offer, user, relation_key);
        if self.verify(&array, &declared) {
            if required.iter().any(|(key, value)| declared.get(key).is_some_and(|other| other != value)) {
                return Err(Fault::denied());
            }
            if required.keys().all(|key| declared.contains_key(key)) {
                return Ok(user.clone());
            }
        }
        let version = item["bakery-version"].as_u64().unwrap_or(0);
        let (bare, wrapped) = self.challenge(required, &format!("https://{host}/offeraccess"), version);
        Err(Fault {
            info: json!({"macaroon": bare, "bakery-macaroon": wrapped, "macaroon-path": "/"}),
            ..Fault::new(Fault::DISCHARGE_REQUIRED, "invalid cmr macaroon")
        })
    }

    /// Whether one of Login's macaroon arrays is a login cookie of this user's.
    pub fn logs_in(&self, arrays: &Value, user: &str) -> bool {
        items(arrays).iter().filter_map(|array| parse(array).ok()).any(|array| {
            let declared = Macaroon::declared(&array);
            declared == login_claims(user) && self.verify(&array, &declared)
        })
    }

    pub fn login_challenge(&self, user: &str, host: &str, bakery_version: u64) -> Value {
        let (bare, wrapped) =
            self.challenge(login_claims(user), &format!("https://{host}/auth"), bakery_version);
        json!({
            "discharge-required": bare,
            "bakery-discharge-required": wrapped,
            "discharge-required-error": "macaroon discharge required",
        })
    }

    pub fn login_cookie(&self, user: &str) -> Value {
        let mut macaroon = self.mint(3);
        self.restrict(&mut macaroon, &login_claims(user));
        json!([macaroon.to_json()])
    }

    /// What the login form hands out, and the discharger wants to see.
    pub fn form_token(&self, user: &str) -> String {
        hex::encode(sign(self.root_key, format!("form {user}").as_bytes()))
    }

    /// Opens a caveat's condition, which is in its id unless the client sent it separately.
    pub fn open(&self, id: &[u8], separate: Option<&[u8]>) -> Option<Condition> {
        let sealed = separate.map(<[u8]>::to_vec).or_else(|| decode_base64(str::from_utf8(id).ok()?))?;
        serde_json::from_slice(&unseal(&sign(self.root_key, b"conditions"), &sealed)?).ok()
    }

    pub fn discharge(&self, id: &[u8], condition: &Condition) -> Value {
        let mut macaroon =
            Macaroon::mint(condition.discharge_key.as_bytes(), id, "", condition.bakery_version < 2);
        self.restrict(&mut macaroon, &condition.declared);
        wrap(macaroon.to_json(), condition.bakery_version)
    }

    /// A macaroon that declares nothing itself: bare, and as the `bakery-` fields hold it.
    fn challenge(&self, declared: Declared, location: &str, bakery_version: u64) -> (Value, Value) {
        let (expiry, discharge_key) = (self.expiry(&declared), new_uuid());
        let condition = Condition { discharge_key: discharge_key.clone(), bakery_version, declared };
        let sealed = seal(&sign(self.root_key, b"conditions"), json!(condition).to_string().as_bytes());
        let sealed = BASE64_URL_SAFE_NO_PAD.encode(sealed);
        let id = if bakery_version >= 3 { &[3, 0] } else { sealed.as_bytes() };

        let mut macaroon = self.mint(bakery_version);
        macaroon.add_third_party(discharge_key.as_bytes(), id, location);
        macaroon.add_condition(&expiry);
        let mut wrapped = wrap(macaroon.to_json(), bakery_version);
        if bakery_version >= 3 {
            wrapped["cdata"] = json!({BASE64_URL_SAFE_NO_PAD.encode(id): sealed});
        }
        (macaroon.to_json(), wrapped)
    }

    fn mint(&self, bakery_version: u64) -> Macaroon {
        let is_v1 = bakery_version < 2;
        // Juju's V2 identifiers are binary.
        let id = format!("{}{}", if is_v1 { "" } else { "\x03" }, new_uuid());
        let location = format!("juju model {}", self.world.uuid_for("controller"));
        Macaroon::mint(self.root_key, id.as_bytes(), &location, is_v1)
    }

    fn restrict(&self, macaroon: &mut Macaroon, declared: &Declared) {
        macaroon.add_condition(&self.expiry(declared));
        for (key, value) in declared {
            macaroon.add_condition(&format!("declared {key} {value}"));
        }
    }

    fn expiry(&self, declared: &Declared) -> String {
        let lifetime =
            if declared.contains_key("offer-uuid") { self.world.macaroon_lifetime } else { LOGIN_LIFETIME };
        format!("time-before {}", humantime::format_rfc3339_nanos(self.now + lifetime))
    }

    fn verify(&self, array: &[Macaroon], declared: &Declared) -> bool {
        Macaroon::verify(array, self.root_key, &|condition| match condition.split_once(' ') {
            Some(("time-before", time)) => humantime::parse_rfc3339(time).is_ok_and(|time| self.now < time),
            Some(("declared", pair)) => {
                pair.split_once(' ').is_some_and(|(key, _)| declared.contains_key(key))
            }
            _ => false,
        })
    }
}

fn claims(offer: &Offer, user: &str, relation_key: Option<&str>) -> Declared {
    let mut claims = login_claims(user);
    claims.insert("source-model-uuid".into(), offer.model_uuid.clone());
    claims.insert("offer-uuid".into(), offer.uuid.clone());
    claims.extend(relation_key.map(|key| ("relation-key".into(), key.into())));
    claims
}

fn login_claims(user: &str) -> Declared {
    [("username".into(), user.into())].into()
}

fn parse(array: &Value) -> Result<Vec<Macaroon>, Fault> {
    let array = items(array).iter().map(Macaroon::from_json).collect::<Option<_>>();
    array.ok_or_else(|| Fault::uncoded("cannot unmarshal macaroon"))
}

fn wrap(macaroon: Value, bakery_version: u64) -> Value {
    if bakery_version >= 3 { json!({"m": macaroon, "v": 3, "ns": "std:"}) } else { macaroon }
}
