//! How gateways that should be replicas differ.

use std::collections::BTreeSet;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};

use super::model::Status;
use crate::access::Access;
use crate::keys::{Keys, tls};

/// Sets each one's `differences`, and whether its exports are linked elsewhere. Each comes with the address of its admin listener.
pub fn compare<'a>(gateways: impl IntoIterator<Item = (String, &'a mut Status)>) {
    let (mut gateways, mut earlier) = (Vec::from_iter(gateways), Vec::new());
    for index in 0..gateways.len() {
        let (before, [(_, status), after @ ..]) = gateways.split_at_mut(index) else { continue };
        for export in &mut status.exports {
            let others = before.iter().chain(&*after).flat_map(|(_, other)| &other.exports);
            let mut same =
                others.filter(|other| other.name == export.name && other.advertise == export.advertise);
            export.is_linked_elsewhere = Some(same.any(|other| !other.importers.is_empty()));
        }
    }
    for (admin, status) in gateways {
        status.differences = differences(&earlier, &admin, status);
        earlier.push((admin, &*status));
    }
}

/// From the first that it is a replica of. A release that reports no `trust` is not compared.
fn differences(earlier: &[(String, &Status)], admin: &str, status: &Status) -> Vec<String> {
    let mut replicas = earlier.iter().filter(|(_, other)| are_replicas(status, other));
    let first = replicas.find_map(|(admin, other)| Some((admin, other, other.trust.as_ref()?)));
    let (Some(ours), Some((other_admin, other, theirs))) = (&status.trust, first) else { return Vec::new() };
    let keys = [
        ("gateway ids", status.gateway_id != other.gateway_id),
        ("signing keys", ours.key_ids != theirs.key_ids),
        ("CAs", ours.ca_fingerprint != theirs.ca_fingerprint),
    ];
    let access = [("revocations or admissions", ours.revocations_digest != theirs.revocations_digest)];
    let describe = |(aspects, files): (&[(&str, bool)], &str)| {
        let what: Vec<_> = aspects.iter().filter(|(_, differs)| *differs).map(|(what, _)| *what).collect();
        let what = Some(what.join(", ")).filter(|what| !what.is_empty())?;
        Some(format!("replicas {other_admin} and {admin} have different {what}; give both the same {files}"))
    };
    [(&keys[..], "keys_dir"), (&access[..], "configuration files")].into_iter().filter_map(describe).collect()
}

/// A hub and its site, or an exporter and its importer, can be asked together and are meant to differ.
fn are_replicas(one: &Status, other: &Status) -> bool {
    one.gateway_id == other.gateway_id || !served(one).is_disjoint(&served(other))
}

/// What others reach by this gateway's keys. Imports are not among it: two clouds may import the same export.
fn served(status: &Status) -> BTreeSet<(&str, String)> {
    let controllers = status.controllers.iter().map(|controller| ("controller", controller.uuid.to_string()));
    let services = status.services.iter().map(|service| &service.advertise);
    let addresses = services.chain(status.exports.iter().flat_map(|export| &export.advertise));
    let sites = status.sites().map(|site| ("site", site.name.clone()));
    controllers.chain(addresses.map(|address| ("address", address.to_string()))).chain(sites).collect()
}

/// What decides whom a gateway lets in, and who trusts it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReplicaFingerprint {
    /// Of every key that verifies tokens. Which of them signs may differ without harm.
    pub key_ids: BTreeSet<String>,
    pub active_key_id: String,
    pub ca_fingerprint: String,
    /// Of the revoked ids, revoked users and admissions in force.
    pub revocations_digest: String,
}

impl ReplicaFingerprint {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_gateways_that_serve_the_same_are_told_to_share_keys() {
        let totals =
            r#""links_total": 0, "streams_total": 0, "sent_bytes_total": 0, "received_bytes_total": 0"#;
        let exporter = |id: &str, address: &str| {
            let export = format!(
                r#"{{"name": "db", "hosts": [], "ports": [], "advertise": ["{address}"], "importers": [], "failures_total": 0, {totals}}}"#
            );
            serde_json::from_str::<Status>(&format!(r#"{{"gateway_id": "{id}", "exports": [{export}]}}"#))
                .unwrap()
        };
        let importer = |id: &str| Status { gateway_id: id.into(), ..Status::default() };
        assert!(are_replicas(&exporter("a", "one.test:1"), &exporter("b", "one.test:1")));
        assert!(!are_replicas(&exporter("a", "one.test:1"), &exporter("b", "two.test:1")));
        assert!(!are_replicas(&exporter("a", "one.test:1"), &importer("b")));
        assert!(!are_replicas(&importer("a"), &importer("b")));
    }

    #[test]
    fn an_exporter_needs_no_importer_while_another_replica_has_one() {
        let link = serde_json::json!({"source": "192.0.2.1:1", "token_id": "a", "since": 0, "protocol_version": 1,
            "peer_version": "", "peer_draining": false, "responsive": true, "streams": 0});
        let exporter = |links: usize| {
            let export = serde_json::json!({"name": "db", "hosts": [], "ports": [], "importers": vec![&link; links], "cluster": {},
                "failures_total": 0, "links_total": 0, "streams_total": 0, "sent_bytes_total": 0, "received_bytes_total": 0});
            Status { exports: vec![serde_json::from_value(export).unwrap()], ..Status::default() }
        };
        for (links, problems) in [(&[0, 1][..], 0), (&[1, 0], 0), (&[0, 0], 2), (&[0], 1), (&[1], 0)] {
            let mut all = Vec::from_iter(links.iter().copied().map(exporter));
            compare(all.iter_mut().map(|status| (String::new(), status)));
            assert_eq!(
                all.iter().flat_map(|it| crate::status::Assessment::of(it).problems).count(),
                problems
            );
        }
        // A pod's page knows of no other replica.
        let page = crate::status::Assessment::of(&exporter(0));
        assert_eq!((page.problems.len(), page.warnings.len()), (0, 1));
    }

    #[test]
    fn an_older_release_is_no_alarm_and_hides_no_difference() {
        let status = |json: &str| serde_json::from_str::<Status>(json).unwrap();
        let old = status(r#"{"gateway_id": "a"}"#);
        let one = status(r#"{"gateway_id": "a", "trust": {"key_ids": ["1"]}}"#);
        let two = status(r#"{"gateway_id": "a", "trust": {"key_ids": ["1", "2"]}}"#);
        let mut all = [("A", old.clone()), ("B", one), ("C", old), ("D", two)];
        compare(all.iter_mut().map(|(admin, status)| (admin.to_string(), status)));
        let found: Vec<_> = all.into_iter().flat_map(|(_, status)| status.differences).collect();
        assert_eq!(found, ["replicas B and D have different signing keys; give both the same keys_dir"]);
    }
}
