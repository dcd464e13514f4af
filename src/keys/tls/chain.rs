//! Why a chain of certificates does not lead to a trusted CA.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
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
    #[error(
        "the server's own certificate is marked as a CA's; trust that very certificate, or issue it without the mark"
    )]
    MarkedAsCa,
}

impl BrokenChain {
    /// The flaw that failed a client's handshake, if any did.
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
            CertificateError::Other(_) => {
                x509_parser::parse_x509_certificate(leaf).ok()?.1.is_ca().then_some(Self::MarkedAsCa)
            }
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

/// Accepts what its verifier does and, as Go does, a leaf that is itself pinned. Errors gain a [`BrokenChain`].
#[derive(Debug)]
pub(super) struct ExplainingVerifier {
    pub verifier: Arc<WebPkiServerVerifier>,
    pub pinned: Vec<CertificateDer<'static>>,
    /// To verify in place of the name that was dialled.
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
        let name = self.name.as_ref().unwrap_or(name);
        if self.pinned.iter().any(|pinned| pinned == leaf) {
            return verify_pinned(leaf, name, now);
        }
        self.verifier.verify_server_cert(leaf, others, name, ocsp, now).map_err(|error| {
            let Error::InvalidCertificate(problem) = &error else { return error };
            let Some(why) = BrokenChain::of(problem, leaf, others) else { return error };
            CertificateError::Other(OtherError(Arc::new(why))).into()
        })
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

fn verify_pinned(
    leaf: &CertificateDer<'_>,
    name: &ServerName<'_>,
    now: UnixTime,
) -> Result<ServerCertVerified, Error> {
    let (_, parsed) = x509_parser::parse_x509_certificate(leaf).map_err(|_| CertificateError::BadEncoding)?;
    let usage = parsed.extended_key_usage().map_err(|_| CertificateError::BadEncoding)?;
    let now = i64::try_from(now.as_secs()).unwrap_or(i64::MAX);
    if now < parsed.validity().not_before.timestamp() {
        return Err(CertificateError::NotValidYet.into());
    } else if now > parsed.validity().not_after.timestamp() {
        return Err(CertificateError::Expired.into());
    } else if usage.is_some_and(|usage| !usage.value.server_auth && !usage.value.any) {
        return Err(CertificateError::InvalidPurpose.into());
    }
    verify_server_name(&ParsedCertificate::try_from(leaf)?, name).map(|()| ServerCertVerified::assertion())
}
