//! A secret backend on loopback. The test takes each connection, and gives each answer, itself.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rcgen::CertifiedKey;
use rustls::pki_types::PrivateKeyDer;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

pub type Identity = CertifiedKey<rcgen::KeyPair>;

/// Self-signed, so it is its own CA.
pub fn identity(name: &str) -> Identity {
    rcgen::generate_simple_self_signed([name.to_owned()]).unwrap()
}

pub struct Backend {
    pub address: SocketAddr,
    listener: TcpListener,
    tls: TlsAcceptor,
}

impl Backend {
    /// With `client`, it takes only that certificate.
    pub async fn start(own: &Identity, client: Option<&Identity>) -> Self {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier = client.map_or_else(WebPkiClientVerifier::no_client_auth, |client| {
            let mut roots = RootCertStore::empty();
            roots.add(client.cert.der().clone()).unwrap();
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build().unwrap()
        });
        let key = PrivateKeyDer::try_from(own.signing_key.serialize_der()).unwrap();
        let config =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
        let config =
            config.with_client_cert_verifier(verifier).with_single_cert(vec![own.cert.der().clone()], key);
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        Self { address: listener.local_addr().unwrap(), listener, tls: Arc::new(config.unwrap()).into() }
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    /// The next request, or `None` if its handshake fails.
    pub async fn accept(&self) -> Option<Asked> {
        let accepted = tokio::time::timeout(Duration::from_secs(30), self.listener.accept()).await;
        let mut stream = self.tls.accept(accepted.expect("no fetch came").unwrap().0).await.ok()?;
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(stream.read_u8().await.unwrap());
        }
        Some(Asked { head: String::from_utf8(head).unwrap(), stream })
    }

    /// Returns the request's head.
    pub async fn answer(&self, status: &str, body: &str) -> String {
        self.accept().await.unwrap().answer(status, body).await
    }

    pub async fn redirect(&self, url: &str) {
        self.answer(&format!("307 Temporary Redirect\r\nLocation: {url}/elsewhere"), "").await;
    }

    /// Whether a connection waits that the test has not taken.
    pub fn was_dialled(self) -> bool {
        self.listener.into_std().unwrap().accept().is_ok()
    }
}

pub struct Asked {
    head: String,
    stream: TlsStream<TcpStream>,
}

impl Asked {
    pub async fn answer(mut self, status: &str, body: &str) -> String {
        let response = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        // The gateway hangs up on a body that is too long.
        let _ = self.stream.write_all(response.as_bytes()).await;
        let _ = self.stream.shutdown().await;
        self.head
    }
}
