//! The gateway's keys, and the certificates and tokens that it makes with them.

mod authority;
mod claims;
mod folder;
pub mod tls;
mod tokens;

use std::fmt;
use std::path::Path;
use std::time::SystemTime;

use authority::Authority;
pub use claims::{AdminToken, Claims, Grant, SiteToken, new_id};
pub use folder::{KeysError, Rotation};
use tokens::SigningKey;
pub use tokens::{SignError, TokenError};

/// The contents of `keys_dir`.
#[derive(PartialEq)]
pub struct Keys {
    gateway_id: String,
    caveat_key: String,
    authority: Authority,
    active: SigningKey,
    /// Of every signing key, the active one included.
    public: Vec<tokens::PublicKey>,
}

impl Keys {
    /// Creates whatever `dir` lacks, and returns the names of the files that it wrote.
    pub fn init(dir: &Path) -> Result<Vec<String>, KeysError> {
        folder::init(dir)
    }

    /// Only reads.
    pub fn load(dir: &Path) -> Result<Self, KeysError> {
        folder::load(dir)
    }

    /// Adds a key that verifies but does not sign yet, unless one is already waiting.
    pub fn publish_next(dir: &Path) -> Result<Rotation, KeysError> {
        folder::publish_next(dir)
    }

    /// Signs with the newest key from now on.
    pub fn activate_newest(dir: &Path) -> Result<Rotation, KeysError> {
        folder::activate_newest(dir)
    }

    /// Keys that exist only in memory, for tests.
    #[cfg(any(test, fuzzing))]
    pub fn generate() -> Result<Self, KeysError> {
        let authority = Authority::generate(SystemTime::now())?;
        let active = SigningKey::from_pem(&SigningKey::generate_pem()?)?;
        let public = vec![active.public().clone()];
        Ok(Self::new(authority.id(), authority, active, public))
    }

    fn new(id: String, authority: Authority, active: SigningKey, public: Vec<tokens::PublicKey>) -> Self {
        Self { caveat_key: format!("cmr-gateway-{id}"), gateway_id: id, authority, active, public }
    }

    pub fn gateway_id(&self) -> &str {
        &self.gateway_id
    }

    /// The key under which a macaroon declares this gateway's grant.
    pub fn caveat_key(&self) -> &str {
        &self.caveat_key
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

/// A short public name for a key.
fn key_id(public_key: &[u8]) -> String {
    hex::encode(&aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, public_key).as_ref()[..6])
}
