//! TLS settings for both sides of the gateway.

mod chain;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use parking_lot::Mutex;
use rustls::client::danger::ServerCertVerifier;
use rustls::client::{Resumption, WebPkiServerVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, RootCertStore, ServerConfig};

pub use self::chain::BrokenChain;
use self::chain::ExplainingVerifier;
use super::Keys;
use super::authority::{BACKDATING, LEAF_LIFETIME};
use crate::config::{CaCert, OperatorTls};
use crate::juju::SERVER_NAME;
use crate::net::Host;

/// A certificate cannot pass 64 KiB, and an IPv6 address takes 18 bytes of it.
const MAX_IP_ADDRESSES: usize = 3000;

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("{0} holds no certificate in PEM form")]
    NoCertificate(&'static str),
    #[error("tls.key holds no unencrypted private key in PEM form")]
    NoKey,
    #[error("client-key holds no unencrypted private key in PEM form")]
    NoClientKey,
    #[error("tls.key is not the key of the first certificate in tls.cert")]
    WrongKey,
    #[error("tls.cert lacks the DNS name {SERVER_NAME}, which Juju verifies whatever address it dials")]
    WrongName,
    #[error("tls.cert does not chain to the first certificate in tls.ca, the only one that Juju trusts: {0}")]
    WrongIssuer(BrokenChain),
    #[error(
        "tls.cert lacks an intermediate that is in tls.ca, of which Juju trusts only the first certificate"
    )]
    IntermediateInCa,
    #[error("this system has no root certificates; install ca-certificates or set SSL_CERT_FILE")]
    NoSystemRoots,
    #[error("cannot issue a certificate: {0}")]
    Issue(#[from] rcgen::Error),
    #[error("cannot set up TLS: {0}")]
    Rustls(#[from] rustls::Error),
}

impl TlsError {
    /// For an error of [`operator_server_config`].
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::IntermediateInCa => "move the intermediate to the end of tls.cert",
            Self::WrongIssuer(BrokenChain::MissingIssuer(_)) => {
                "append the intermediate to tls.cert, or correct tls.ca"
            }
            Self::WrongIssuer(_) => "use a certificate from that CA, or correct tls.ca",
            _ => "issue the certificate again, or remove `tls` to use the gateway's own CA",
        }
    }
}

/// Serves `juju-apiserver` and `names` with certificates from the gateway's CA, which renew themselves.
pub fn server_config(keys: &Arc<Keys>, names: &[Host]) -> Result<Arc<ServerConfig>, TlsError> {
    serving(Arc::new(Leaves::new(keys, names, SystemTime::now())?))
}

/// Serves the operator's certificate, unless no consumer could ever accept it.
pub fn operator_server_config(tls: &OperatorTls) -> Result<Arc<ServerConfig>, TlsError> {
    let mut chain = certificates(&tls.cert, "tls.cert")?;
    let mut ignored = certificates(&tls.ca, "tls.ca")?;
    let ca = ignored.remove(0);
    check_as_juju_would(&chain, &ca).map_err(|error| {
        let would_chain = check_as_juju_would(&[&chain[..], &ignored].concat(), &ca).is_ok();
        if would_chain { TlsError::IntermediateInCa } else { error }
    })?;
    if !chain.contains(&ca) {
        chain.push(ca);
    }
    let key = PrivateKeyDer::from_pem_slice(tls.key.expose().as_bytes()).map_err(|_| TlsError::NoKey)?;
    match CertifiedKey::from_der(chain, key, &provider()) {
        Err(rustls::Error::InconsistentKeys(_)) => Err(TlsError::WrongKey),
        other => serving(Arc::new(SingleCertAndKey::from(other?))),
    }
}

/// One connection's view of a server's certificates, which notes whether the caller asked for Juju's name.
/// rustls's unbuffered connection does not tell.
#[derive(Debug)]
pub struct SniWitness {
    certificates: Arc<dyn ResolvesServerCert>,
    asked_for_juju: AtomicBool,
}

impl SniWitness {
    pub fn attach(config: &ServerConfig) -> (Arc<ServerConfig>, Arc<Self>) {
        let witness =
            Arc::new(Self { certificates: config.cert_resolver.clone(), asked_for_juju: false.into() });
        let mut config = config.clone();
        config.cert_resolver = witness.clone();
        (Arc::new(config), witness)
    }

    pub fn asked_for_juju(&self) -> bool {
        self.asked_for_juju.load(Relaxed)
    }
}

impl ResolvesServerCert for SniWitness {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.asked_for_juju.store(hello.server_name() == Some(SERVER_NAME), Relaxed);
        self.certificates.resolve(hello)
    }
}

/// Always verifies. Keep the result: connections that share it resume each other's sessions.
pub fn client_config(ca: &CaCert) -> Result<Arc<ClientConfig>, TlsError> {
    client_config_for(ca, None).map(Arc::new)
}

/// As [`client_config`]. A `name` is verified in place of the name that is sent.
pub fn client_config_for(ca: &CaCert, name: Option<ServerName<'static>>) -> Result<ClientConfig, TlsError> {
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(ExplainingVerifier {
            verifier: verifier(roots(ca)?)?,
            pinned: if let CaCert::Pinned { roots, .. } = ca { roots.clone() } else { Vec::new() },
            name,
        }))
        .with_no_client_auth();
    config.resumption = Resumption::in_memory_sessions(64);
    Ok(config)
}

/// For a secret backend, whose settings are PEM. As in Go, no `ca` means the system's roots, a damaged
/// certificate beside a good one is skipped, and the client's certificate may be of X.509 version 1.
pub fn backend_config(ca: &str, client: Option<(&str, &str)>) -> Result<Arc<ClientConfig>, TlsError> {
    let mut roots: Vec<_> = CertificateDer::pem_slice_iter(ca.as_bytes()).flatten().collect();
    roots.retain(|root| RootCertStore::empty().add(root.clone()).is_ok());
    let ca = match (ca.trim(), roots.is_empty()) {
        ("", _) => CaCert::System,
        (_, true) => return Err(TlsError::NoCertificate("the CA")),
        (pem, false) => CaCert::Pinned { pem: pem.to_owned(), roots },
    };
    let mut config = client_config_for(&ca, None)?;
    if let Some((certificate, key)) = client {
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| TlsError::NoClientKey)?;
        let key = provider().key_provider.load_private_key(key)?;
        let identity = CertifiedKey::new(certificates(certificate, "client-cert")?, key);
        config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    }
    Ok(Arc::new(config))
}

/// The name to send as SNI and to verify when dialling a controller at `host`.
pub fn server_name(ca: &CaCert, host: &Host) -> ServerName<'static> {
    match ca {
        CaCert::System => name_of(host),
        CaCert::Pinned { .. } => name_of(&Host::Name(SERVER_NAME.to_owned())),
    }
}

pub fn name_of(host: &Host) -> ServerName<'static> {
    let name = match host {
        Host::Ip(ip) => return ServerName::from(*ip),
        Host::Name(name) => name.clone(),
    };
    // Every `Host` is a valid name. If one were not, verification must fail, and no certificate has this address.
    ServerName::try_from(name).unwrap_or_else(|_| std::net::Ipv4Addr::UNSPECIFIED.into())
}

/// Trusts the certificates in `pem`, and nothing else.
pub fn pinned(pem: &str) -> Result<CaCert, TlsError> {
    CaCert::from_pem(pem).map_err(|_| TlsError::NoCertificate("the CA"))
}

/// `None` if the bytes are no certificate.
pub fn expiry(certificate: &CertificateDer<'_>) -> Option<SystemTime> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
    Some(parsed.validity().not_after.to_datetime().into())
}

/// The SHA-256 fingerprint, spelled as Juju and OpenSSL show it.
pub fn fingerprint(certificate: &CertificateDer<'_>) -> String {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, certificate);
    digest.as_ref().iter().map(|byte| format!("{byte:02X}")).collect::<Vec<_>>().join(":")
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn serving(certificate: Arc<dyn ResolvesServerCert>) -> Result<Arc<ServerConfig>, TlsError> {
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(certificate);
    // Juju's clients never resume, so tickets and a cache would be pure cost.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

pub fn roots(ca: &CaCert) -> Result<RootCertStore, TlsError> {
    let mut store = RootCertStore::empty();
    match ca {
        CaCert::Pinned { roots, .. } => roots.iter().try_for_each(|root| store.add(root.clone()))?,
        CaCert::System => {
            let (added, _) = store.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            if added == 0 {
                return Err(TlsError::NoSystemRoots);
            }
        }
    }
    Ok(store)
}

fn verifier(roots: RootCertStore) -> Result<Arc<WebPkiServerVerifier>, TlsError> {
    let verifier = WebPkiServerVerifier::builder_with_provider(Arc::new(roots), provider()).build();
    verifier.map_err(|_| TlsError::NoCertificate("the CA"))
}

/// At least one.
fn certificates(pem: &str, source: &'static str) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let all = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
    all.ok().filter(|all| !all.is_empty()).ok_or(TlsError::NoCertificate(source))
}

fn check_as_juju_would(chain: &[CertificateDer<'_>], ca: &CertificateDer<'_>) -> Result<(), TlsError> {
    let (leaf, intermediates) = chain.split_first().ok_or(TlsError::NoCertificate("tls.cert"))?;
    let mut store = RootCertStore::empty();
    store.add(ca.clone())?;
    let name = ServerName::try_from(SERVER_NAME).map_err(|_| TlsError::WrongName)?;
    let Err(rustls::Error::InvalidCertificate(problem)) =
        verifier(store)?.verify_server_cert(leaf, intermediates, &name, &[], UnixTime::now())
    else {
        return Ok(());
    };
    match problem {
        CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. } => {
            Err(TlsError::WrongName)
        }
        // Go accepts some forms that this verifier does not, and one expiry must not stop every controller.
        CertificateError::Other(_) => Ok(()),
        _ => BrokenChain::of(&problem, leaf, intermediates).map(TlsError::WrongIssuer).map_or(Ok(()), Err),
    }
}

/// A certificate for each name, chosen by SNI, so that a caller sees no DNS name but the one it sent.
#[derive(Debug)]
struct Leaves {
    keys: Arc<Keys>,
    by_name: HashMap<String, Leaf>,
    /// For `juju-apiserver`, and for names that are not served here.
    plain: Leaf,
    /// A client that dials an IP address sends no SNI.
    by_ip: Leaf,
}

impl Leaves {
    fn new(keys: &Arc<Keys>, hosts: &[Host], now: SystemTime) -> Result<Self, TlsError> {
        let (ips, names): (BTreeSet<&Host>, _) = hosts.iter().partition(|host| matches!(host, Host::Ip(_)));
        let names = names.into_iter().map(Host::to_string).filter(|name| name != SERVER_NAME);
        let leaves = Self {
            keys: keys.clone(),
            by_name: names.map(|name| (name.clone(), Leaf::new([name]))).collect(),
            plain: Leaf::new([]),
            by_ip: Leaf::new(ips.into_iter().take(MAX_IP_ADDRESSES).map(Host::to_string)),
        };
        // So that keys which cannot issue fail the start or the reload, and not each handshake.
        *leaves.plain.issued.lock() = Some((now, issue(keys, &leaves.plain.names, now)?));
        Ok(leaves)
    }

    fn at(&self, sni: Option<&str>, now: SystemTime) -> Option<Arc<CertifiedKey>> {
        let leaf = sni.map_or(&self.by_ip, |name| self.by_name.get(name).unwrap_or(&self.plain));
        let mut issued = leaf.issued.lock();
        if issued.as_ref().is_none_or(|(time, _)| is_due(*time, now)) {
            match issue(&self.keys, &leaf.names, now) {
                Ok(key) => *issued = Some((now, key)),
                Err(error) => tracing::error!(%error, "cannot renew the gateway's certificate"),
            }
        }
        issued.as_ref().map(|(_, key)| key.clone())
    }
}

impl ResolvesServerCert for Leaves {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.at(hello.server_name(), SystemTime::now())
    }
}

/// Issued when it is first asked for. Every leaf names `juju-apiserver`, which sites verify too.
#[derive(Debug)]
struct Leaf {
    names: Vec<String>,
    issued: Mutex<Option<(SystemTime, Arc<CertifiedKey>)>>,
}

impl Leaf {
    fn new(names: impl IntoIterator<Item = String>) -> Self {
        Self { names: names.into_iter().chain([SERVER_NAME.to_owned()]).collect(), issued: Mutex::default() }
    }
}

/// Due half-way through its life, and also when the clock has been set back.
fn is_due(issued: SystemTime, now: SystemTime) -> bool {
    match now.duration_since(issued) {
        Ok(age) => age >= LEAF_LIFETIME / 2,
        Err(early) => early.duration() >= BACKDATING / 2,
    }
}

fn issue(keys: &Keys, names: &[String], now: SystemTime) -> Result<Arc<CertifiedKey>, TlsError> {
    let (chain, key) = keys.authority.issue(names, now)?;
    Ok(Arc::new(CertifiedKey::from_der(chain, key, &provider())?))
}

#[cfg(test)]
mod tests;
