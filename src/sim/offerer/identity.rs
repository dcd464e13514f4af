//! What makes a controller the same one after a restart.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};
use tokio_rustls::TlsAcceptor;

use crate::sim::{SERVER_NAME, crypto, new_uuid};

#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub uuid: String,
    pub ca_pem: String,
    pub leaf_pem: String,
    pub leaf_key_pem: String,
    pub(super) root_key: String,
}

impl Identity {
    pub fn generate() -> anyhow::Result<Self> {
        let mut ca = CertificateParams::default();
        ca.distinguished_name.push(DnType::CommonName, "juju-ca");
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        ca.key_usages = vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::KeyCertSign];
        let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;

        // Like Juju's leaf, it has these names and no usages.
        let names = ["localhost", SERVER_NAME, "juju-mongodb", "anything"].map(String::from);
        let key = KeyPair::generate()?;
        let leaf = CertificateParams::new(names)?.signed_by(&key, &ca)?;
        Ok(Self {
            uuid: new_uuid(),
            ca_pem: ca.pem(),
            leaf_pem: leaf.pem(),
            leaf_key_pem: key.serialize_pem(),
            root_key: new_uuid(),
        })
    }

    pub fn acceptor(&self) -> anyhow::Result<TlsAcceptor> {
        let chain = [&self.leaf_pem, &self.ca_pem].map(|pem| CertificateDer::from_pem_slice(pem.as_bytes()));
        let config = rustls::ServerConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                chain.into_iter().collect::<Result<_, _>>()?,
                PrivateKeyDer::from_pem_slice(self.leaf_key_pem.as_bytes())?,
            )?;
        Ok(Arc::new(config).into())
    }
}
