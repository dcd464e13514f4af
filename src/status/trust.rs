//! What replicas must have in common.

use std::collections::BTreeSet;

use aws_lc_rs::digest::{SHA256, digest};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::access::Access;
use crate::keys::{Keys, tls};

/// What decides whom a gateway lets in, and who trusts it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Trust {
    /// Of every key that verifies tokens. Which of them signs may differ without harm.
    pub key_ids: BTreeSet<String>,
    pub ca_fingerprint: String,
    /// Of the revoked ids, revoked users and admissions in force.
    pub revocations_digest: String,
}

impl Trust {
    pub fn new(keys: &Keys, access: &Access) -> Self {
        let ca = CertificateDer::from_pem_slice(keys.ca_pem().as_bytes());
        Self {
            key_ids: keys.key_ids().map(str::to_owned).collect(),
            ca_fingerprint: ca.map(|ca| tls::fingerprint(&ca)).unwrap_or_default(),
            revocations_digest: revocations_digest(access),
        }
    }
}

/// Releases are compared with each other, so what goes into this must never change.
fn revocations_digest(access: &Access) -> String {
    let ids = access.ids.iter().map(|id| json!(["id", id]));
    let users =
        access.users.iter().flat_map(|(user, on)| on.iter().map(move |uuid| json!(["user", uuid, user])));
    let admitted = access.admitted.iter().flat_map(|(id, entries)| {
        entries.iter().map(move |(uuid, a)| json!(["admitted", uuid, id, a.model, a.offer, a.user]))
    });
    let entries: BTreeSet<String> = ids.chain(users).chain(admitted).map(|entry| entry.to_string()).collect();
    hex::encode(&digest(&SHA256, String::from_iter(entries).as_bytes()).as_ref()[..16])
}
