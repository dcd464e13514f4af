//! The gateway's certificate authority.

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, PublicKeyData,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::tokens::key_id;

const DAY: u64 = 24 * 60 * 60;
/// Consumers pin the CA once, and nothing ever updates it.
const CA_LIFETIME: Duration = Duration::from_secs(100 * 365 * DAY);
pub const LEAF_LIFETIME: Duration = Duration::from_secs(30 * DAY);
/// For peers whose clocks are behind.
pub const BACKDATING: Duration = Duration::from_secs(DAY);

#[derive(Debug, thiserror::Error)]
pub enum BadAuthority {
    #[error("not a certificate in PEM form")]
    Certificate,
    #[error("the certificate is for another key")]
    Mismatch,
}

pub struct Authority {
    pem: String,
    certificate: CertificateDer<'static>,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    #[cfg(any(test, fuzzing))]
    pub fn generate(now: SystemTime) -> Result<Self, rcgen::Error> {
        let key = Self::generate_key()?;
        Self::new(Self::self_signed(&key, now)?, key).map_err(|_| rcgen::Error::CouldNotParseCertificate)
    }

    pub fn generate_key() -> Result<KeyPair, rcgen::Error> {
        KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
    }

    /// The subject follows from the key, so a lost certificate can be made again for those who pinned it.
    pub fn self_signed(key: &KeyPair, now: SystemTime) -> Result<String, rcgen::Error> {
        let mut params = CertificateParams::default();
        params.distinguished_name = named(&format!("cmr-gateway CA {}", key_id(key.public_key_raw())));
        params.not_before = (now - BACKDATING).into();
        params.not_after = (now + CA_LIFETIME).into();
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        Ok(params.self_signed(key)?.pem())
    }

    pub fn new(pem: String, key: KeyPair) -> Result<Self, BadAuthority> {
        let certificate =
            CertificateDer::from_pem_slice(pem.as_bytes()).map_err(|_| BadAuthority::Certificate)?;
        let (_, parsed) =
            x509_parser::parse_x509_certificate(&certificate).map_err(|_| BadAuthority::Certificate)?;
        if parsed.public_key().raw != key.subject_public_key_info() {
            return Err(BadAuthority::Mismatch);
        }
        let issuer = Issuer::from_ca_cert_der(&certificate, key).map_err(|_| BadAuthority::Certificate)?;
        Ok(Self { pem, certificate, issuer })
    }

    pub fn id(&self) -> String {
        key_id(self.issuer.key().public_key_raw())
    }

    pub fn pem(&self) -> &str {
        &self.pem
    }

    /// A new key and its chain, which ends with the CA because `juju login` takes the CA from there.
    pub fn issue(
        &self,
        names: &[String],
        now: SystemTime,
    ) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), rcgen::Error> {
        let key = Self::generate_key()?;
        let mut params = CertificateParams::new(names)?;
        params.distinguished_name = named("cmr-gateway");
        params.not_before = (now - BACKDATING).into();
        params.not_after = (now + LEAF_LIFETIME).into();
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let leaf = params.signed_by(&key, &self.issuer)?;
        Ok((vec![leaf.into(), self.certificate.clone()], key.into()))
    }
}

impl PartialEq for Authority {
    /// The certificate names the key.
    fn eq(&self, other: &Self) -> bool {
        self.pem == other.pem
    }
}

fn named(common_name: &str) -> DistinguishedName {
    let mut name = DistinguishedName::new();
    name.push(DnType::CommonName, common_name);
    name
}
