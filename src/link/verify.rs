//! How a site knows its hub.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};

use crate::config::CaCert;
use crate::juju::SERVER_NAME;
use crate::keys::tls::{self, TlsError};
use crate::net::Host;

/// Trusts the invitation's CA alone.
pub fn client_config(ca_pem: &str) -> Result<Arc<ClientConfig>, TlsError> {
    let ca = tls::pinned(ca_pem)?;
    let mut config = Arc::unwrap_or_clone(tls::client_config(&ca)?);
    let provider = config.crypto_provider().clone();
    let verifier = WebPkiServerVerifier::builder_with_provider(Arc::new(tls::roots(&ca)?), provider).build();
    let verifier = verifier.map_err(|_| TlsError::NoCertificate("the invitation"))?;
    config.dangerous().set_certificate_verifier(Arc::new(AnyName(verifier)));
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}

/// The hub's own name, as any HTTPS client would send it. Proxies compare it with what was asked for.
pub fn server_name(host: &Host) -> ServerName<'static> {
    tls::server_name(&CaCert::System, host)
}

/// Verifies in full, but for the one name that all of a gateway's certificates carry. The CA is the
/// hub's identity, so an invitation outlives a change to `hub.advertise`.
#[derive(Debug)]
struct AnyName(Arc<WebPkiServerVerifier>);

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _dialled: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let name = ServerName::try_from(SERVER_NAME).map_err(|_| Error::UnsupportedNameType)?;
        self.0.verify_server_cert(leaf, intermediates, &name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
