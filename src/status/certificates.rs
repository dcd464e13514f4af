//! When the certificates that the gateway depends on expire. Its own leaves renew themselves.

use std::fmt;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};

use crate::clock::unix_seconds;
use crate::config::{CaCert, Config};
use crate::keys::{Keys, tls};

const DAY: u64 = 24 * 60 * 60;
const NOTICE: u64 = 30 * DAY;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CertificateStatus {
    /// `gateway_ca`, `controller_ca`, `tls_cert`, `tls_ca` or `hub_ca`.
    pub role: String,
    /// The controller or link, or empty for the gateway's own.
    pub name: String,
    /// In seconds since 1970.
    pub expires: u64,
}

pub fn certificates(config: &Config, keys: Option<&Keys>) -> Vec<CertificateStatus> {
    let mut all = Vec::new();
    let mut add = |role: &str, name: &str, expires: Option<u64>| {
        let (role, name) = (role.into(), name.into());
        all.extend(expires.map(|expires| CertificateStatus { role, name, expires }));
    };
    add("gateway_ca", "", keys.and_then(|keys| expiries(keys.ca_pem()).next()));
    for (name, controller) in &config.controllers {
        if let CaCert::Pinned { pem, .. } = &controller.ca_cert {
            // Any one root of a bundle will do, but a chain needs all of its links.
            add("controller_ca", name, expiries(pem).max());
        }
        if let Some(tls) = &controller.tls {
            add("tls_cert", name, expiries(&tls.cert).min());
            add("tls_ca", name, expiries(&tls.ca).next());
        }
    }
    for (name, link) in &config.links {
        add("hub_ca", name, expiries(&link.invitation.ca_pem).max());
    }
    all
}

fn expiries(pem: &str) -> impl Iterator<Item = u64> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).filter_map(|der| tls::expiry(&der.ok()?)).map(unix_seconds)
}

impl CertificateStatus {
    pub fn has_expired(&self, now: u64) -> bool {
        self.expires <= now
    }

    /// What to tell the operator, if it expires soon or has expired.
    pub fn warning(&self, now: u64) -> Option<String> {
        if self.has_expired(now) {
            return Some(format!("{self} has expired; replace it"));
        }
        days_left(self.expires, now).map(|days| format!("{self} expires within {days} days; replace it"))
    }
}

/// `None` until it is time to warn. At least 2, so that "days" always fits.
pub fn days_left(expires: u64, now: u64) -> Option<u64> {
    let left = expires.saturating_sub(now);
    (left < NOTICE).then(|| left.div_ceil(DAY).max(2))
}

impl fmt::Display for CertificateStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.name;
        match self.role.as_str() {
            "gateway_ca" => write!(f, "the gateway's CA"),
            "controller_ca" => write!(f, "controllers.{name}.ca_cert"),
            "tls_cert" => write!(f, "controllers.{name}.tls.cert"),
            "tls_ca" => write!(f, "controllers.{name}.tls.ca"),
            "hub_ca" => write!(f, "the CA in links.{name}.invitation"),
            role => write!(f, "the {role} of {name}"),
        }
    }
}
