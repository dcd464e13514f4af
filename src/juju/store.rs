//! The Juju client's store of controllers and logins, which is only ever read.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use base64::Engine;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use super::client::Credentials;
use super::{ControllerUuid, ModelUuid, canonical_user};
use crate::files::{self, ReadError};
use crate::net::Host;
use crate::secret::Secret;

const CONTROLLERS: &str = "controllers.yaml";

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("there is no Juju client store at {0}; run `juju login` as this user, or set JUJU_DATA")]
    Absent(PathBuf),
    #[error(transparent)]
    File(#[from] ReadError),
    #[error("cannot read {path}: {problem}")]
    Unreadable { path: PathBuf, problem: String },
    #[error("the Juju client knows no controller {name:?}; it knows: {}", known.join(", "))]
    UnknownController { name: String, known: Vec<String> },
    #[error("the Juju client is not logged in to {0}; run `juju login -c {0}`")]
    LoggedOut(String),
    #[error("the Juju client logs in to {0} through a browser, which only `juju` itself can do")]
    BrowserLogin(String),
}

pub struct Store {
    dir: PathBuf,
    controllers: BTreeMap<String, ControllerEntry>,
    current: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct StoredController {
    pub name: String,
    pub uuid: ControllerUuid,
    pub endpoints: Vec<String>,
    /// The IPs that names among the endpoints had when `juju` last dialled them.
    pub dns_cache: BTreeMap<String, Vec<String>>,
    /// `None` means that the system's roots apply.
    pub ca_pem: Option<String>,
    pub public_hostname: Option<Host>,
    /// `juju` tunnels through the Kubernetes API, so the endpoints may be unreachable from here.
    pub is_port_forwarded: bool,
}

impl Store {
    /// Opens the store where `juju` would look for it.
    pub fn find() -> Result<Self, StoreError> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let data_home = variable("XDG_DATA_HOME")
            .unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".local/share"));
        Self::open(variable("JUJU_DATA").unwrap_or_else(|| data_home.join("juju")))
    }

    pub fn open(dir: PathBuf) -> Result<Self, StoreError> {
        let Some(file) = yaml::<ControllerEntry>(dir.join(CONTROLLERS))? else {
            return Err(StoreError::Absent(dir));
        };
        Ok(Self { dir, controllers: file.controllers.unwrap_or_default(), current: file.current_controller })
    }

    pub fn current_controller(&self) -> Option<&str> {
        self.current.as_deref().filter(|name| !name.is_empty())
    }

    /// The names under which the store knows one controller.
    pub fn names_of(&self, uuid: ControllerUuid) -> Vec<&str> {
        let matching = self.controllers.iter().filter(|(_, entry)| any_case(&entry.uuid) == Some(uuid));
        matching.map(|(name, _)| name.as_str()).collect()
    }

    pub fn controller(&self, name: &str) -> Result<StoredController, StoreError> {
        let entry = self.controllers.get(name).ok_or_else(|| StoreError::UnknownController {
            name: name.into(),
            known: self.controllers.keys().cloned().collect(),
        })?;
        let uuid = any_case(&entry.uuid).ok_or_else(|| StoreError::Unreadable {
            path: self.dir.join(CONTROLLERS),
            problem: format!("the `uuid` of {name} is missing or not a UUID"),
        })?;
        Ok(StoredController {
            name: name.into(),
            uuid,
            endpoints: entry.api_endpoints.clone().unwrap_or_default(),
            dns_cache: entry.dns_cache.clone().unwrap_or_default(),
            ca_pem: entry.ca_cert.clone().filter(|pem| !pem.trim().is_empty()),
            public_hostname: entry.public_hostname.as_deref().and_then(|name| Host::parse(name).ok()),
            is_port_forwarded: entry.proxy_config.is_some(),
        })
    }

    /// The stored password if there is one, and otherwise the cookies of the last `juju login`.
    pub fn credentials(&self, controller: &StoredController) -> Result<Credentials, StoreError> {
        let name = &controller.name;
        let logged_out = || StoreError::LoggedOut(name.clone());
        let account: Option<Account> = self.entry("accounts.yaml", name)?;
        // Juju marks the account before 3.6.4, and the controller from then on.
        let kind = account.as_ref().and_then(|account| account.kind.as_deref());
        if kind.is_some_and(|kind| kind.starts_with("oauth2"))
            || self.controllers.get(name).is_some_and(|entry| entry.oidc_login == Some(true))
        {
            return Err(StoreError::BrowserLogin(name.clone()));
        }
        let account = account.ok_or_else(logged_out)?;
        let user = account.user.filter(|user| !user.is_empty()).ok_or_else(logged_out)?;
        if let Some(password) = account.password.filter(|password| !password.is_empty()) {
            return Ok(Credentials::Password { user, password: Secret::new(password) });
        }
        let macaroons = self.cookie_macaroons(controller)?;
        if macaroons.is_empty() {
            return Err(logged_out());
        }
        Ok(Credentials::Macaroons { user, macaroons })
    }

    /// The models that the store remembers, as `owner/model`. It is only a cache, so anything amiss is a miss.
    pub fn cached_models(&self, controller: &str) -> impl Iterator<Item = (String, ModelUuid)> + use<> {
        let entry: Option<Models> = self.entry("models.yaml", controller).ok().flatten();
        entry.and_then(|entry| entry.models).into_iter().flatten().filter_map(|(key, model)| {
            let (owner, name) = key.split_once('/')?;
            Some((format!("{}/{name}", canonical_user(owner)), any_case(&model.uuid)?))
        })
    }

    fn entry<T: DeserializeOwned>(&self, file: &str, controller: &str) -> Result<Option<T>, StoreError> {
        Ok(yaml::<T>(self.dir.join(file))?.and_then(|file| file.controllers?.remove(controller)))
    }

    /// The jar also holds cookies of identity providers, which are none of the controller's business.
    fn cookie_macaroons(&self, controller: &StoredController) -> Result<Vec<Value>, StoreError> {
        let path = self.dir.join("cookies").join(format!("{}.json", controller.name));
        let Some(text) = read(&path)?.filter(|text| !text.trim().is_empty()) else { return Ok(Vec::new()) };
        let jar: Option<Vec<Cookie>> =
            serde_json::from_str(&text).map_err(|error| StoreError::Unreadable {
                path,
                problem: format!("line {} is not as `juju` writes it; run `juju login` again", error.line()),
            })?;
        let is_controllers = |domain: &str| {
            any_case(domain) == Some(controller.uuid)
                || controller.public_hostname.is_some()
                    && Host::parse(domain).ok() == controller.public_hostname
        };
        let cookies = jar.into_iter().flatten();
        Ok(cookies
            .filter(|cookie| cookie.name.starts_with("macaroon-") && is_controllers(&cookie.domain))
            .filter_map(|cookie| base64::engine::general_purpose::STANDARD.decode(cookie.value).ok())
            .filter_map(|json| serde_json::from_slice(&json).ok().filter(Value::is_array))
            .collect())
    }
}

fn any_case<T: std::str::FromStr>(uuid: &str) -> Option<T> {
    uuid.trim().to_ascii_lowercase().parse().ok()
}

fn yaml<T: DeserializeOwned>(path: PathBuf) -> Result<Option<File<T>>, StoreError> {
    let Some(text) = read(&path)? else { return Ok(None) };
    yaml_serde::from_str(&text).map_err(|error| {
        // The parser's own message quotes the file, which may hold a password.
        let place = error.location().map_or("it".into(), |at| format!("line {}", at.line()));
        StoreError::Unreadable { path, problem: format!("{place} is not YAML as `juju` writes it") }
    })
}

fn read(path: &Path) -> Result<Option<String>, StoreError> {
    match files::read_text(path) {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        other => Ok(Some(other?)),
    }
}

/// Each of the three YAML files has an entry for each controller.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct File<T> {
    controllers: Option<BTreeMap<String, T>>,
    current_controller: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct ControllerEntry {
    uuid: String,
    api_endpoints: Option<Vec<String>>,
    dns_cache: Option<BTreeMap<String, Vec<String>>>,
    ca_cert: Option<String>,
    public_hostname: Option<String>,
    proxy_config: Option<IgnoredAny>,
    oidc_login: Option<bool>,
}

#[derive(Deserialize)]
struct Account {
    user: Option<String>,
    password: Option<String>,
    #[serde(rename = "type")]
    kind: Option<String>,
}

#[derive(Deserialize)]
struct Models {
    models: Option<BTreeMap<String, Model>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Model {
    uuid: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Cookie {
    name: String,
    value: String,
    domain: String,
}

#[cfg(test)]
mod tests;
