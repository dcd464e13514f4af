//! The exchange that opens a link: one HTTP/1.1 upgrade request inside TLS, and its answer.

use std::io;

use tokio::io::{AsyncRead, AsyncWrite};

use crate::net::HostPort;
use crate::net::http::{self, Headers};
use crate::secret::Secret;
use crate::text::excerpt;

/// The protocol versions that this release speaks.
pub const VERSIONS: &[u32] = &[1];
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

const PATH: &str = "/cmr-gateway/link";
const MAX_HEAD: usize = 8 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Serve,
    /// Asks whether a link would be accepted, and makes none.
    Check,
}

/// What a site says first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub host: String,
    pub versions: Vec<u32>,
    pub purpose: Purpose,
    pub release: String,
    pub token: Secret,
}

impl Hello {
    pub fn new(host: &HostPort, purpose: Purpose, token: Secret) -> Self {
        Self {
            host: host.to_string(),
            versions: VERSIONS.to_vec(),
            purpose,
            release: RELEASE.to_owned(),
            token,
        }
    }

    /// Returns the head of the answer. `stream` must lead to a verified peer, because it gets the token.
    pub async fn send(&self, stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<Vec<u8>> {
        http::write_head(stream, &self.render()).await?;
        read_head(stream).await
    }

    pub fn render(&self) -> String {
        let versions: Vec<String> = self.versions.iter().map(u32::to_string).collect();
        let purpose = match self.purpose {
            Purpose::Serve => "serve",
            Purpose::Check => "check",
        };
        format!(
            "GET {PATH} HTTP/1.1\r\nHost: {}\r\nConnection: Upgrade\r\nUpgrade: cmr-gateway-link\r\n\
             Cmr-Versions: {}\r\nCmr-Purpose: {purpose}\r\nCmr-Release: {}\r\n\
             Authorization: Bearer {}\r\n\r\n",
            self.host,
            versions.join(", "),
            self.release,
            self.token.expose(),
        )
    }

    pub fn parse(head: &[u8]) -> Result<Self, Malformed> {
        let (method, path, headers) =
            http::parse_request(head).ok_or(Malformed("what was sent is not an HTTP request"))?;
        if (method, path) != ("GET", PATH) {
            return Err(Malformed("the request is not for a link"));
        }
        let versions =
            headers.get("Cmr-Versions").ok_or(Malformed("the request names no protocol version"))?;
        let purpose = match headers.get("Cmr-Purpose") {
            Some("serve") => Purpose::Serve,
            Some("check") => Purpose::Check,
            _ => return Err(Malformed("the request has no purpose that this hub knows")),
        };
        let token = headers.get("Authorization").and_then(|value| value.strip_prefix("Bearer "));
        Ok(Self {
            host: excerpt(headers.get("Host").unwrap_or_default(), 300),
            versions: versions.split(',').filter_map(|version| version.trim().parse().ok()).collect(),
            purpose,
            release: release(&headers),
            token: Secret::new(token.unwrap_or_default()),
        })
    }

    /// The highest version that both ends speak.
    pub fn best_version(&self, own: &[u32]) -> Option<u32> {
        own.iter().copied().filter(|version| self.versions.contains(version)).max()
    }
}

/// What a hub answers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Welcome(Welcome),
    Refusal { status: u16, code: String, detail: String },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Welcome {
    pub purpose: Purpose,
    pub version: u32,
    pub release: String,
    /// The controllers and services for which the hub has ports. Only a check is told.
    pub targets: Vec<String>,
}

impl Answer {
    pub fn render(&self) -> String {
        match self {
            Self::Welcome(Welcome { purpose: Purpose::Serve, version, release, .. }) => format!(
                "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: cmr-gateway-link\r\n\
                 Cmr-Version: {version}\r\nCmr-Release: {release}\r\n\r\n"
            ),
            Self::Welcome(Welcome { purpose: Purpose::Check, version, release, targets }) => {
                let targets = Some(targets.join(", ")).filter(|list| list.len() <= MAX_HEAD - 512);
                format!(
                    "HTTP/1.1 204 No Content\r\nConnection: close\r\nCmr-Version: {version}\r\n\
                     Cmr-Release: {release}\r\nCmr-Targets: {}\r\n\r\n",
                    targets.unwrap_or_default(),
                )
            }
            Self::Refusal { status, code, detail } => format!(
                "HTTP/1.1 {status} Refused\r\nConnection: close\r\nContent-Length: 0\r\n\
                 Cmr-Refusal: {code}\r\nCmr-Detail: {}\r\n\r\n",
                excerpt(detail, 400),
            ),
        }
    }

    pub fn parse(head: &[u8]) -> Result<Self, Malformed> {
        let (status, headers) = http::parse_response(head).ok_or(Malformed("the answer is not HTTP"))?;
        let purpose = match (status, headers.get("Cmr-Refusal")) {
            (_, Some(code)) => {
                let detail = excerpt(headers.get("Cmr-Detail").unwrap_or(code), 400);
                return Ok(Self::Refusal { status, code: excerpt(code, 40), detail });
            }
            (101, None) => Purpose::Serve,
            (204, None) => Purpose::Check,
            _ => return Err(Malformed("the answer is not a hub's; is this the port of `hub.listen`?")),
        };
        let version = headers.get("Cmr-Version").and_then(|version| version.parse().ok());
        let targets = headers.get("Cmr-Targets").unwrap_or_default().split(',').map(str::trim);
        Ok(Self::Welcome(Welcome {
            purpose,
            version: version.ok_or(Malformed("the answer names no protocol version"))?,
            release: release(&headers),
            targets: targets.filter(|name| !name.is_empty()).map(|name| excerpt(name, 100)).collect(),
        }))
    }
}

fn release(headers: &Headers<'_>) -> String {
    excerpt(headers.get("Cmr-Release").unwrap_or("unknown"), 40)
}

/// Reads up to the empty line and no further, because HTTP/2 follows.
pub async fn read_head(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    http::read_head(stream, MAX_HEAD).await
}
