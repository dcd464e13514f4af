//! The gateway's keys, and the certificates and tokens that it makes with them.

mod authority;
mod claims;
mod folder;
mod keyring;
pub mod tls;
mod tokens;

pub use claims::{AdminToken, Claims, ExportToken, Grant, LabelledClaims, SiteToken, new_id};
pub use folder::{KeysError, Rotation};
pub use keyring::{KeyChange, Keys};
pub use tokens::{TokenError, signing_key_id, token_digest, unverified_id};
