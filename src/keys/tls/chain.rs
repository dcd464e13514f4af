//! Why a chain of certificates does not lead to a trusted CA.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, Error, OtherError, SignatureScheme};

use crate::text::excerpt;

/// The names are a peer's text, already made printable.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BrokenChain {
    #[error("it is the wrong certificate, from the CA \"{0}\"")]
    OtherRoot(String),
    #[error("it is the wrong certificate, from another CA of the same name")]
    OtherKey,
    /// Without the issuer's certificate, nothing says whether it is an intermediate or a root.
    #[error(
        "the certificate of its issuer \"{0}\" is missing: an intermediate was left out, or that is another CA"
    )]
    MissingIssuer(String),
}

impl BrokenChain {
    /// The one that failed a client's handshake, if any did.
    pub fn behind(error: &std::io::Error) -> Option<&Self> {
        match error.get_ref()?.downcast_ref()? {
            Error::InvalidCertificate(CertificateError::Other(OtherError(why))) => why.downcast_ref(),
            _ => None,
        }
    }

    /// `None` if `problem` is not about the chain.
    pub(super) fn of(
        problem: &CertificateError,
        leaf: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
    ) -> Option<Self> {
        match problem {
            CertificateError::UnknownIssuer => Self::at_end(leaf, others),
            CertificateError::BadSignature => Some(Self::OtherKey),
            _ => None,
        }
    }

    /// Follows issuers by name, in whatever order they came.
    fn at_end(leaf: &CertificateDer<'_>, others: &[CertificateDer<'_>]) -> Option<Self> {
        let parse = |der| x509_parser::parse_x509_certificate(der).ok().map(|(_, parsed)| parsed);
        let mut others: Vec<_> = others.iter().filter_map(|der| parse(der.as_ref())).collect();
        let mut last = parse(leaf.as_ref())?;
        while let Some(index) = others.iter().position(|other| other.subject() == last.issuer()) {
            last = others.swap_remove(index);
        }
        let issuer = excerpt(&last.issuer().to_string(), 120);
        Some(if last.subject() == last.issuer() {
            Self::OtherRoot(issuer)
        } else {
            Self::MissingIssuer(issuer)
        })
    }
}

/// Accepts exactly what its verifier does. It puts a [`BrokenChain`] into the error, which has no chain.
#[derive(Debug)]
pub(super) struct ExplainingVerifier {
    pub verifier: Arc<WebPkiServerVerifier>,
    /// To verify in place of the one that was dialled.
    pub name: Option<ServerName<'static>>,
}

impl ServerCertVerifier for ExplainingVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verifier.verify_server_cert(leaf, others, self.name.as_ref().unwrap_or(name), ocsp, now).map_err(
            |error| {
                let Error::InvalidCertificate(problem) = &error else { return error };
                let Some(why) = BrokenChain::of(problem, leaf, others) else { return error };
                CertificateError::Other(OtherError(Arc::new(why))).into()
            },
        )
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.verifier.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.verifier.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.verifier.supported_verify_schemes()
    }
}
