//! What replicas must have in common.

use std::collections::BTreeSet;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};

use crate::access::Access;
use crate::keys::{Keys, tls};

/// What decides whom a gateway lets in, and who trusts it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Trust {
    /// Of every key that verifies tokens. Which of them signs may differ without harm.
    pub key_ids: BTreeSet<String>,
    pub active_key_id: String,
    pub ca_fingerprint: String,
    /// Of the revoked ids, revoked users and admissions in force.
    pub revocations_digest: String,
}

impl Trust {
    pub fn new(keys: &Keys, access: &Access) -> Self {
        let ca = CertificateDer::from_pem_slice(keys.ca_pem().as_bytes());
        Self {
            key_ids: keys.key_ids().map(str::to_owned).collect(),
            active_key_id: keys.active_key_id().to_owned(),
            ca_fingerprint: ca.map(|ca| tls::fingerprint(&ca)).unwrap_or_default(),
            revocations_digest: access.digest().to_owned(),
        }
    }
}
