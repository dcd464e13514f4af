//! Certificates and TLS settings, the same for every contender.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, RsaKeySize};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub const SERVER_NAME: &str = "juju-apiserver";

/// Writes `controller.pem` with RSA-3072, as Juju has, and for the peers `front.pem` with P-256, as the
/// gateway has. Each holds leaf, CA and key, and has its CA beside it in `*-ca.pem`.
pub fn write_certificates(dir: &Path) -> Result<()> {
    write_chain(dir, "controller", || KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, RsaKeySize::_3072))?;
    write_chain(dir, "front", KeyPair::generate)
}

fn write_chain(dir: &Path, name: &str, new_key: impl Fn() -> Result<KeyPair, rcgen::Error>) -> Result<()> {
    let (ca_key, leaf_key, mut params) = (new_key()?, new_key()?, CertificateParams::default());
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, format!("{name} CA"));
    let ca = params.self_signed(&ca_key)?.pem();
    let leaf = CertificateParams::new([SERVER_NAME.to_owned()])?
        .signed_by(&leaf_key, &Issuer::new(params, ca_key))?;
    std::fs::write(dir.join(format!("{name}.pem")), leaf.pem() + &ca + &leaf_key.serialize_pem())?;
    Ok(std::fs::write(dir.join(format!("{name}-ca.pem")), ca)?)
}

/// What Go settles on, so that no contender gains by a choice of its own.
fn provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        cipher_suites: vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![aws_lc_rs::kx_group::X25519],
        ..aws_lc_rs::default_provider()
    })
}

/// Like a controller, it lets its clients resume sessions.
pub fn acceptor(dir: &Path) -> Result<TlsAcceptor> {
    let path = dir.join("controller.pem");
    let chain = CertificateDer::pem_file_iter(&path)?.collect::<Result<_, _>>()?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(&path)?)?;
    config.ticketer = aws_lc_rs::Ticketer::new()?;
    config.send_tls13_tickets = 1;
    Ok(Arc::new(config).into())
}

/// Like a consumer, it never resumes.
pub fn connector(ca: &Path) -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(ca)?)?;
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.resumption = rustls::client::Resumption::disabled();
    Ok(Arc::new(config).into())
}
