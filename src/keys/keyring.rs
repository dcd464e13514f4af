//! The keys in memory.

use std::collections::BTreeSet;
use std::fmt;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::Claims;
use super::authority::Authority;
use super::tokens::{self, SignError, SigningKey, TokenError};

/// The contents of `keys_dir`.
#[derive(PartialEq)]
pub struct Keys {
    pub(super) gateway_id: String,
    caveat_key: String,
    pub(super) authority: Authority,
    pub(super) active: SigningKey,
    /// Of every signing key, the active one included.
    pub(super) public: Vec<tokens::PublicKey>,
    changes: Vec<KeyChange>,
}

/// The activation or retirement of a signing key, as `keys.json` records it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyChange {
    /// The N of `signing-N.key`.
    pub key: u32,
    pub kid: String,
    pub by: String,
    pub at: String,
    /// Present for a retirement: the digests of the grants that outlive the key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept: Option<BTreeSet<String>>,
}

impl KeyChange {
    pub fn action(&self) -> &'static str {
        if self.kept.is_some() { "retired" } else { "activated" }
    }
}

impl Keys {
    pub(super) fn new(
        id: String,
        authority: Authority,
        active: SigningKey,
        public: Vec<tokens::PublicKey>,
        changes: Vec<KeyChange>,
    ) -> Self {
        Self { caveat_key: format!("cmr-gateway-{id}"), gateway_id: id, authority, active, public, changes }
    }

    pub fn gateway_id(&self) -> &str {
        &self.gateway_id
    }

    /// The key under which a macaroon declares this gateway's grant.
    pub fn caveat_key(&self) -> &str {
        &self.caveat_key
    }

    /// Of every key that verifies tokens.
    pub fn key_ids(&self) -> impl Iterator<Item = &str> {
        self.public.iter().map(tokens::PublicKey::kid)
    }

    pub fn active_key_id(&self) -> &str {
        self.active.public().kid()
    }

    pub fn changes(&self) -> &[KeyChange] {
        &self.changes
    }

    /// The certificate that consumers pin.
    pub fn ca_pem(&self) -> &str {
        self.authority.pem()
    }

    /// The same claims and active key always give the same token.
    pub fn sign<C: Claims>(&self, claims: &C) -> Result<String, SignError> {
        tokens::sign(&self.active, claims)
    }

    /// Checks signature, purpose and expiry. Revocation is the caller's to check.
    pub fn verify<C: Claims>(&self, token: &str) -> Result<C, TokenError> {
        let is_kept = || {
            let digest = tokens::token_digest(token);
            self.changes.iter().filter_map(|change| change.kept.as_ref()).any(|kept| kept.contains(&digest))
        };
        match tokens::verify(&self.public, token, SystemTime::now()) {
            // Whoever holds a retired key can sign anything, but cannot make a second token with this digest.
            Err(TokenError::UnknownKey) if is_kept() => tokens::read_unverified(token, SystemTime::now()),
            verified => verified,
        }
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keys").field("gateway_id", &self.gateway_id).finish_non_exhaustive()
    }
}
