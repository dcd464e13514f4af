//! Finding things in the file without loading it: a mistake elsewhere must stop neither `status` nor `revoke`.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use toml_edit::Document;

use super::diagnostic::syntax_error;
use super::reader::{Reader, Table};
use super::sockets::{Sockets, User};
use super::{Config, ConfigError, Diagnostic, Name, ValueError, load, values};
use crate::juju::ControllerUuid;
use crate::net::HostPort;

const DEFAULT_ADMIN_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 17080);

/// Where a gateway's files and admin listeners are.
#[derive(Clone, Debug, PartialEq)]
pub struct Location {
    pub path: PathBuf,
    pub keys_dir: PathBuf,
    pub state_dir: PathBuf,
    pub issued_dir: PathBuf,
    pub access_file: Option<PathBuf>,
    pub kubernetes_state: Option<String>,
    pub controllers: BTreeMap<Name, ControllerUuid>,
    /// `admin.listen` and `admin.replicas`, unless a mistake hides them.
    pub admin: Option<(SocketAddr, Vec<AdminUrl>)>,
    pub dns_servers: Vec<SocketAddr>,
}

impl Location {
    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        Self::parse(&load::read(path)?, path)
    }

    /// Of text that is not TOML, only the lines above the error count.
    pub fn parse(text: &str, path: &Path) -> Result<Self, ConfigError> {
        let document = Document::parse(text).or_else(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)?.rfind('\n'));
            let above = before.and_then(|end| Document::parse(&text[..=end]).ok());
            above.ok_or_else(|| syntax_error(path, text, &error))
        })?;
        let has_admin = document.raw().len() == text.len() || document.contains_key("admin");
        let location = Reader::new(path, text).root(&document).table(|root| {
            root.ignore_other_keys();
            let uuids = root.named("controllers", |_, table| {
                table.ignore_other_keys();
                table.get("uuid")?.parse(values::uuid)
            });
            Some(Self {
                path: path.to_owned(),
                keys_dir: read_directory(root, "keys_dir", "keys"),
                state_dir: read_directory(root, "state_dir", "state"),
                issued_dir: read_directory(root, "issued_dir", "issued"),
                access_file: root.get("access_file").and_then(|field| field.path()),
                kubernetes_state: root.table("kubernetes", |table| {
                    table.ignore_other_keys();
                    read_kubernetes_state(table)
                }),
                controllers: uuids.into_iter().filter_map(|(name, uuid)| Some((name, uuid?))).collect(),
                admin: read_admin(root, &mut Sockets::default()).filter(|_| has_admin),
                dns_servers: read_dns(root),
            })
        });
        location.ok_or(ConfigError { problems: Vec::new() })
    }

    /// Of a configuration that has loaded from `path`. It has no `admin.replicas`.
    pub fn of(config: &Config, path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            keys_dir: config.keys_dir.clone(),
            state_dir: config.state_dir.clone(),
            issued_dir: config.issued_dir.clone(),
            access_file: config.access_file.clone(),
            kubernetes_state: config.kubernetes.as_ref().and_then(|it| it.state.clone()),
            controllers: config.controllers.iter().map(|(name, it)| (name.clone(), it.uuid)).collect(),
            admin: Some((config.admin_listen, Vec::new())),
            dns_servers: config.dns_servers.clone(),
        }
    }
}

pub(super) fn read_directory(root: &Table, key: &'static str, default: &str) -> PathBuf {
    root.get(key).and_then(|field| field.path()).unwrap_or_else(|| root.reader.resolve(default))
}

pub(super) fn read_kubernetes_state(table: &Table) -> Option<String> {
    table.get("state")?.parse(values::name).map(|name| name.to_string())
}

pub(super) fn read_dns(root: &Table) -> Vec<SocketAddr> {
    root.table("dns", |dns| dns.get("servers")?.list(values::dns_server)).unwrap_or_default()
}

pub(super) fn read_admin(root: &Table, sockets: &mut Sockets) -> Option<(SocketAddr, Vec<AdminUrl>)> {
    let (mut listen, mut replicas) = (None, Some(Vec::new()));
    root.table("admin", |admin| {
        listen = admin.get("listen").map(|field| sockets.claim(&field, User::Other));
        replicas = admin.get("replicas")?.list(str::parse);
        Some(())
    });
    listen.unwrap_or_else(|| Some(sockets.claim_default("admin.listen", DEFAULT_ADMIN_LISTEN))).zip(replicas)
}

/// The URL of an admin listener, or of an HTTPS proxy in front of one.
#[derive(Clone, Debug, PartialEq)]
pub struct AdminUrl {
    pub is_https: bool,
    pub address: HostPort,
    /// Empty, or a path with no final slash.
    pub prefix: String,
}

/// How a listener is reached from its own machine.
impl From<SocketAddr> for AdminUrl {
    fn from(mut listen: SocketAddr) -> Self {
        match listen.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => listen.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => listen.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        Self { is_https: false, address: listen.into(), prefix: String::new() }
    }
}

impl FromStr for AdminUrl {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let bad = || ValueError::new("not an admin listener", "write HOST:PORT, or an http or https URL");
        let url: http::Uri = text.trim().parse().map_err(|_| bad())?;
        let (is_https, default_port) = match url.scheme_str() {
            Some("http") => (false, 80),
            Some("https") => (true, 443),
            Some(_) => return Err(bad()),
            None => (false, DEFAULT_ADMIN_LISTEN.port()),
        };
        let address = values::dialled(url.authority().ok_or_else(bad)?.as_str(), Some(default_port))?;
        let prefix = url.path().trim_end_matches('/').trim_end_matches("/v1/status").to_owned();
        Ok(Self { is_https, address, prefix })
    }
}

impl fmt::Display for AdminUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}{}", if self.is_https { "https" } else { "http" }, self.address, self.prefix)
    }
}

/// The lines of a file's keys, for errors that are found after loading it.
pub struct KeyLines<'a> {
    path: &'a Path,
    reader: Reader<'a>,
    document: Option<Document<String>>,
}

impl<'a> KeyLines<'a> {
    pub fn read(path: &'a Path) -> Self {
        let text = load::read(path).unwrap_or_default();
        Self { path, reader: Reader::new(path, &text), document: Document::parse(text).ok() }
    }

    pub fn has_no_keys(&self) -> bool {
        self.document.as_ref().is_some_and(|document| document.is_empty())
    }

    pub fn problem_at(&self, key: &[&str], error: ValueError) -> Diagnostic {
        let span = || {
            let (last, tables) = key.split_last()?;
            let table =
                tables.iter().try_fold(self.document.as_ref()?.as_item(), |item, name| item.get(name))?;
            table.as_table_like()?.get_key_value(last)?.0.span()
        };
        Diagnostic::in_file(self.path, self.reader.line(span()), &key.join("."), error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admin(text: &str) -> Option<String> {
        Some(Location::parse(text, Path::new("gw.toml")).ok()?.admin?.0.to_string())
    }

    #[test]
    fn the_admin_listener_is_found_beside_a_mistake_and_never_guessed() {
        for broken in ["colour = 1", "[unfinished", "a = \"open", "[health]\ninterval = 5"] {
            assert_eq!(
                admin(&format!("[admin]\nlisten = '127.0.0.9:1'\n{broken}\n")).unwrap(),
                "127.0.0.9:1"
            );
        }
        assert_eq!(admin("colour = 1").unwrap(), "127.0.0.1:17080");
        for hidden in ["a = 1\n[unfinished\n[admin]\nlisten = '127.0.0.9:1'", "[admin]\nlisten = 'nowhere'"] {
            assert_eq!(admin(hidden), None, "{hidden}");
        }
    }

    #[test]
    fn an_admin_url_is_read_as_people_give_it() {
        for (given, meant) in [
            ("gw-1", "http://gw-1:17080"),
            (" gw-1:9", "http://gw-1:9"),
            ("http://[::1]:9/v1/status", "http://[::1]:9"),
            ("https://ops.example.com/gateway/", "https://ops.example.com:443/gateway"),
        ] {
            assert_eq!(given.parse::<AdminUrl>().unwrap().to_string(), meant);
        }
        assert!("ftp://gw".parse::<AdminUrl>().is_err());
        assert_eq!(AdminUrl::from(SocketAddr::from(([0, 0, 0, 0], 9))).to_string(), "http://127.0.0.1:9");
    }
}
