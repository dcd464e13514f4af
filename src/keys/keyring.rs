//! The keys in memory.

use std::fmt;
use std::time::SystemTime;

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
}

impl Keys {
    pub(super) fn new(
        id: String,
        authority: Authority,
        active: SigningKey,
        public: Vec<tokens::PublicKey>,
    ) -> Self {
        Self { caveat_key: format!("cmr-gateway-{id}"), gateway_id: id, authority, active, public }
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
        tokens::verify(&self.public, token, SystemTime::now())
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keys").field("gateway_id", &self.gateway_id).finish_non_exhaustive()
    }
}
