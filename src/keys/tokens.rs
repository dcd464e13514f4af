//! Signing and verifying EdDSA JWTs.

use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use rcgen::KeyPair;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Claims;
use crate::clock::unix_seconds;

/// Unknown claims are ignored, so a new claim that restricts a token needs a new version.
const VERSION: u32 = 1;
const MAX_TOKEN_BYTES: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("the token is malformed, or from a newer version of cmr-gateway")]
    Malformed,
    #[error("the token is signed by a key that this gateway does not hold")]
    UnknownKey,
    #[error("the token's signature is wrong")]
    BadSignature,
    #[error("the token was issued for another purpose")]
    WrongPurpose,
    #[error("the token has expired")]
    Expired,
}

#[derive(Debug, thiserror::Error)]
pub enum SignError {
    #[error("the token would be longer than {MAX_TOKEN_BYTES} bytes")]
    TooLong,
    #[error("cannot sign a token: {0}")]
    Failed(#[from] jsonwebtoken::errors::Error),
}

#[derive(Clone, PartialEq)]
pub struct PublicKey {
    kid: String,
    bytes: Vec<u8>,
}

impl PublicKey {
    fn new(bytes: &[u8]) -> Self {
        Self { kid: key_id(bytes), bytes: bytes.to_vec() }
    }

    pub fn kid(&self) -> &str {
        &self.kid
    }
}

#[derive(Clone)]
pub struct SigningKey {
    public: PublicKey,
    private: EncodingKey,
}

impl SigningKey {
    pub fn generate_pem() -> Result<String, rcgen::Error> {
        Ok(KeyPair::generate_for(&rcgen::PKCS_ED25519)?.serialize_pem())
    }

    pub fn from_pem(pem: &str) -> Result<Self, rcgen::Error> {
        let pair = KeyPair::from_pkcs8_pem_and_sign_algo(pem, &rcgen::PKCS_ED25519)?;
        let private = EncodingKey::from_ed_der(pair.serialized_der());
        Ok(Self { public: PublicKey::new(pair.public_key_raw()), private })
    }

    pub fn public(&self) -> &PublicKey {
        &self.public
    }
}

impl PartialEq for SigningKey {
    fn eq(&self, other: &Self) -> bool {
        self.public == other.public
    }
}

#[derive(Serialize, Deserialize)]
struct Payload<C> {
    v: u32,
    aud: String,
    #[serde(flatten)]
    claims: C,
}

pub fn sign<C: Claims>(key: &SigningKey, claims: &C) -> Result<String, SignError> {
    // `typ` is left out because a grant travels in every call.
    let mut header = Header::new(Algorithm::EdDSA);
    header.typ = None;
    header.kid = Some(key.public.kid.clone());
    let payload = Payload { v: VERSION, aud: C::PURPOSE.to_owned(), claims };
    let token = jsonwebtoken::encode(&header, &payload, &key.private)?;
    if token.len() > MAX_TOKEN_BYTES {
        return Err(SignError::TooLong);
    }
    Ok(token)
}

pub fn verify<C: Claims>(keys: &[PublicKey], token: &str, now: SystemTime) -> Result<C, TokenError> {
    check_claims(signed_payload(keys, token)?, now)
}

/// [`verify`] for a token that something other than its signature vouches for.
pub fn read_unverified<C: Claims>(token: &str, now: SystemTime) -> Result<C, TokenError> {
    check_claims(unverified_payload(token).ok_or(TokenError::Malformed)?, now)
}

fn check_claims<C: Claims>(
    Payload { v, aud, claims }: Payload<serde_json::Value>,
    now: SystemTime,
) -> Result<C, TokenError> {
    if v != VERSION {
        return Err(TokenError::Malformed);
    }
    if aud != C::PURPOSE {
        return Err(TokenError::WrongPurpose);
    }
    if let Some(expires) = claims.get("exp")
        && unix_seconds(now) >= expires.as_u64().ok_or(TokenError::Malformed)?
    {
        return Err(TokenError::Expired);
    }
    serde_json::from_value(claims).map_err(|_| TokenError::Malformed)
}

fn signed_payload(keys: &[PublicKey], token: &str) -> Result<Payload<serde_json::Value>, TokenError> {
    if token.len() > MAX_TOKEN_BYTES {
        return Err(TokenError::Malformed);
    }
    let kid = signing_key_id(token).ok_or(TokenError::Malformed)?;
    let key = keys.iter().find(|key| key.kid == kid).ok_or(TokenError::UnknownKey)?;

    // The library checks algorithm and signature. The claims are checked against the caller's clock.
    let mut validation = Validation::new(Algorithm::EdDSA);
    validation.required_spec_claims.clear();
    validation.validate_exp = false;
    validation.validate_aud = false;
    match jsonwebtoken::decode(token, &DecodingKey::from_ed_der(&key.bytes), &validation) {
        Ok(data) => Ok(data.claims),
        Err(error) => Err(match error.kind() {
            ErrorKind::InvalidSignature | ErrorKind::InvalidAlgorithm => TokenError::BadSignature,
            _ => TokenError::Malformed,
        }),
    }
}

/// The id that a token claims. Nothing vouches for it, so it may only ever count against its holder.
pub fn unverified_id(token: &str) -> Option<String> {
    let claims: serde_json::Value = unverified_payload(token)?;
    crate::config::parse_id(claims["jti"].as_str()?).ok()
}

fn unverified_payload<T: DeserializeOwned>(token: &str) -> Option<T> {
    let payload = token.split('.').nth(1).filter(|_| token.len() <= MAX_TOKEN_BYTES)?;
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(payload).ok()?).ok()
}

/// The key that a token names.
pub fn signing_key_id(token: &str) -> Option<String> {
    jsonwebtoken::decode_header(token).ok()?.kid
}

/// Identifies a token and does not reveal it.
pub fn token_digest(token: &str) -> String {
    hex::encode(&aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, token.as_bytes()).as_ref()[..16])
}

/// A short public name for a key.
pub(super) fn key_id(public_key: &[u8]) -> String {
    hex::encode(&aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, public_key).as_ref()[..6])
}

#[cfg(test)]
mod tests;
