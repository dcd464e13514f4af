//! The addresses that a controller lists for itself, and their cache in `state_dir`.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::files;
use crate::juju::address::Server;
use crate::juju::{ControllerUuid, DEFAULT_PORT};
use crate::net::HostPort;
use crate::text::excerpt;

const FORMAT_VERSION: u32 = 1;
const MAX_SERVERS: usize = 128;
const MAX_FILE: u64 = 1 << 20;

/// Addresses are kept as text, so that a blank or malformed one can be shown with its verdict.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Learned {
    servers: BTreeSet<String>,
    /// `servers` again, by node.
    #[serde(default)]
    nodes: BTreeSet<BTreeSet<String>>,
    public_dns_address: Option<String>,
}

impl Learned {
    /// In a fixed order, however the controller lists them.
    pub fn addresses(&self) -> Vec<String> {
        self.servers.iter().chain(&self.public_dns_address).cloned().collect()
    }

    /// The number of the node that alone lists `address`. Every node may list 127.0.0.1, or a bridge's address.
    pub fn node_of(&self, address: &str) -> Option<usize> {
        let mut listing = self.nodes.iter().enumerate().filter(|(_, node)| node.contains(address));
        listing.next().filter(|_| listing.next().is_none()).map(|(number, _)| number)
    }

    /// A controller that is starting may list nothing, which is no reason to forget.
    pub fn set_servers(&mut self, nodes: &[Vec<Server>]) {
        let spell = |server: &Server| match HostPort::try_from(server) {
            Ok(address) => address.to_string(),
            Err(_) => excerpt(&format!("{:?}:{}", server.value, server.port), 80),
        };
        let nodes = bounded(nodes.iter().map(|node| node.iter().map(spell)));
        if !nodes.is_empty() {
            (self.servers, self.nodes) = (nodes.iter().flatten().cloned().collect(), nodes);
        }
    }

    /// `ControllerInfo` puts the `public-dns-address` first, and without one starts with one of the servers.
    pub fn set_first_address(&mut self, first: Option<&str>) {
        self.public_dns_address = first.map(tidy).filter(|first| !self.servers.contains(first));
    }
}

/// The first [`MAX_SERVERS`] addresses, by node.
fn bounded(nodes: impl Iterator<Item = impl Iterator<Item = String>>) -> BTreeSet<BTreeSet<String>> {
    let mut room = 0..MAX_SERVERS;
    let nodes = nodes.map(|node| node.zip(&mut room).map(|(address, _)| address).collect::<BTreeSet<_>>());
    nodes.filter(|node| !node.is_empty()).collect()
}

fn tidy(text: &str) -> String {
    HostPort::parse(text, Some(DEFAULT_PORT)).map_or_else(|_| excerpt(text, 80), String::from)
}

#[derive(Serialize, Deserialize)]
struct CacheFile {
    version: u32,
    #[serde(flatten)]
    learned: Learned,
}

/// Named by UUID, so that what one controller said is never taken for another's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cache(PathBuf);

#[derive(Debug, thiserror::Error)]
pub enum CacheError {
    #[error("cannot read {0}: {1}; the addresses will be learned again")]
    Read(PathBuf, io::Error),
    #[error(
        "cannot write {0}: {1}; learned addresses will not survive a restart until `state_dir` is writable"
    )]
    Write(PathBuf, io::Error),
}

impl Cache {
    pub fn new(state_dir: &Path, controller: ControllerUuid) -> Self {
        Self(state_dir.join(format!("addresses-{controller}.json")))
    }

    /// `None` if nothing has been saved yet.
    pub fn load(&self) -> Result<Option<Learned>, CacheError> {
        let read = || {
            let file: CacheFile =
                serde_json::from_reader(io::BufReader::new(fs::File::open(&self.0)?.take(MAX_FILE)))
                    .map_err(|_| io::Error::other("it is corrupt"))?;
            if file.version != FORMAT_VERSION {
                return Err(io::Error::other(format!("its format is version {}", file.version)));
            }
            Ok(Learned {
                servers: file.learned.servers.iter().take(MAX_SERVERS).map(|text| tidy(text)).collect(),
                nodes: bounded(file.learned.nodes.iter().map(|node| node.iter().map(|text| tidy(text)))),
                public_dns_address: file.learned.public_dns_address.as_deref().map(tidy),
            })
        };
        match read() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some).map_err(|error| CacheError::Read(self.0.clone(), error)),
        }
    }

    /// Writes only if that changes the file.
    pub fn save(&self, learned: &Learned) -> Result<(), CacheError> {
        if self.load().is_ok_and(|saved| saved.as_ref() == Some(learned)) {
            return Ok(());
        }
        let write = || {
            let text = serde_json::to_string_pretty(&CacheFile {
                version: FORMAT_VERSION,
                learned: learned.clone(),
            })?;
            fs::create_dir_all(files::folder_of(&self.0))?;
            files::replace(&self.0, (text + "\n").as_bytes(), files::PUBLIC)
        };
        write().map_err(|error| CacheError::Write(self.0.clone(), error))
    }
}
