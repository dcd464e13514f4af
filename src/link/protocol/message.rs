//! What the ends of an established link tell each other, apart from callers' bytes.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use http::{Method, Request};
use serde::{Deserialize, Serialize};

use super::hello::Malformed;

/// The request with which a hub or an importer opens a stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Opening {
    /// The first stream, which carries [`Notice`]s for as long as the link lasts.
    Control,
    Caller {
        target: String,
        peer: SocketAddr,
    },
    /// From an importer: whether a host exists, or a port answers.
    Probe {
        target: String,
    },
    /// From an importer: the export's names, now and after each change. It is sent as a probe of a name that
    /// cannot exist, so an exporter that does not know of it answers that and records no refusal.
    Names,
}

impl Opening {
    pub fn render(&self) -> http::Result<Request<()>> {
        let request = Request::builder().method(Method::POST);
        match self {
            Self::Control => request.uri("https://site/control").body(()),
            Self::Caller { target, peer } => request
                .uri("https://site/caller")
                .header("cmr-target", target)
                .header("cmr-caller", SocketAddr::new(peer.ip().to_canonical(), peer.port()).to_string())
                .body(()),
            Self::Names => request
                .uri("https://site/probe")
                .header("cmr-target", "names.invalid")
                .header("cmr-follow", "names")
                .body(()),
            Self::Probe { target } => request.uri("https://site/probe").header("cmr-target", target).body(()),
        }
    }

    pub fn parse<B>(request: &Request<B>) -> Result<Self, Malformed> {
        let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
        let target = || header("cmr-target").map(str::to_owned).ok_or(Malformed("a stream names no target"));
        match (request.method(), request.uri().path()) {
            (&Method::POST, "/control") => Ok(Self::Control),
            (&Method::POST, "/caller") => {
                let target = target()?;
                let peer = header("cmr-caller").and_then(|peer| peer.parse::<SocketAddr>().ok());
                let peer = peer.ok_or(Malformed("a stream has no caller's address"))?;
                let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
                Ok(Self::Caller { target, peer })
            }
            (&Method::POST, "/probe") if header("cmr-follow") == Some("names") => Ok(Self::Names),
            (&Method::POST, "/probe") => Ok(Self::Probe { target: target()? }),
            _ => Err(Malformed("a stream is of a kind that this release does not know")),
        }
    }
}

/// One end's whole state, sent at the start and after each change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Notice {
    pub draining: bool,
    /// Part of version 1, and of no effect beside `ends_relays`.
    pub other_hubs: bool,
    /// From every site: when this hub drains, the site ends the relays that it carries and serves discharges.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ends_relays: bool,
    /// From a site: the controllers, services and exports that list this link. `None` says nothing about them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub targets: Option<BTreeSet<String>>,
}

impl Notice {
    pub const MAX_LINE: u64 = 16 << 10;

    pub fn render(&self) -> Vec<u8> {
        let mut line = serde_json::to_vec(self).unwrap_or_default();
        if line.len() as u64 >= Self::MAX_LINE && self.targets.is_some() {
            return Self { targets: None, ..*self }.render();
        }
        line.push(b'\n');
        line
    }

    pub fn parse(line: &[u8]) -> Result<Self, Malformed> {
        let json = line.strip_suffix(b"\n").ok_or(Malformed("a notice is too long or cut short"))?;
        serde_json::from_slice(json).map_err(|_| Malformed("a notice is malformed"))
    }
}
