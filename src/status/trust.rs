//! What replicas must have in common.

use std::collections::BTreeSet;

use aws_lc_rs::digest::{SHA256, digest};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::config::Config;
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
    pub fn new(config: &Config, keys: &Keys) -> Self {
        let ca = CertificateDer::from_pem_slice(keys.ca_pem().as_bytes());
        Self {
            key_ids: keys.key_ids().map(str::to_owned).collect(),
            ca_fingerprint: ca.map(|ca| tls::fingerprint(&ca)).unwrap_or_default(),
            revocations_digest: revocations_digest(config),
        }
    }
}

/// Releases are compared with each other, so what goes into this must never change.
fn revocations_digest(config: &Config) -> String {
    let ids = config.revoked_ids.iter().map(|id| json!(["id", id]));
    let mut entries: BTreeSet<String> = ids.map(|entry| entry.to_string()).collect();
    for controller in config.controllers.values() {
        let uuid = controller.uuid;
        let users = controller.revoked_users.iter().map(|user| json!(["user", uuid, user]));
        let admitted = controller.admitted.iter();
        let admitted = admitted.map(|(id, a)| json!(["admitted", uuid, id, a.model, a.offer, a.user]));
        entries.extend(users.chain(admitted).map(|entry| entry.to_string()));
    }
    hex::encode(&digest(&SHA256, String::from_iter(entries).as_bytes()).as_ref()[..16])
}
