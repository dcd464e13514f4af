//! The format of `keys_dir`. It is flat, so that it fits a Kubernetes Secret.
//!
//! `keys.json` is written last: a folder without it was never used, and may be completed.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rcgen::KeyPair;
use serde::{Deserialize, Serialize};

use super::Keys;
use super::authority::Authority;
use super::tokens::SigningKey;
use crate::config::ValueError;
use crate::files::{self, PRIVATE, PUBLIC, ReadError};

const VERSION: u32 = 1;
const MANIFEST: &str = "keys.json";
const CA_CERT: &str = "ca.pem";
const CA_KEY: &str = "ca.key";

#[derive(Debug, thiserror::Error)]
#[error("{}", self.explain())]
pub enum KeysError {
    Missing(PathBuf),
    Lost(PathBuf),
    Unreadable(ReadError),
    Damaged { path: PathBuf, problem: String },
    Version { path: PathBuf, version: u32 },
    Io { action: &'static str, path: PathBuf, error: io::Error },
    Crypto(#[from] rcgen::Error),
}

impl KeysError {
    /// The cause and the remedy.
    pub fn explain(&self) -> ValueError {
        match self {
            Self::Missing(path) => ValueError::new(
                format!("{} is missing", path.display()),
                "restore the keys from a backup or another replica, because consumers trust no others; \
                 only for a new gateway, run `cmr-gateway init`",
            ),
            Self::Lost(path) => ValueError::new(
                format!("{} is missing, and a new key would not be trusted by consumers", path.display()),
                "restore it from a backup or another replica, or move the whole folder away to start again",
            ),
            Self::Unreadable(error) => ValueError::new(&error.message, error.remedy),
            Self::Damaged { path, problem } => ValueError::new(
                format!("{}: {problem}", path.display()),
                "restore the file from a backup or another replica",
            ),
            Self::Version { path, version } => ValueError::new(
                format!(
                    "{} has format version {version}, and this cmr-gateway reads {VERSION}",
                    path.display()
                ),
                "upgrade it",
            ),
            Self::Io { action, path, error } => ValueError::new(
                format!("cannot {action} {}: {error}", path.display()),
                "check its owner and permissions",
            ),
            Self::Crypto(error) => ValueError::new(
                format!("cannot make a key or certificate: {error}"),
                "if the keys were edited, restore them from a backup",
            ),
        }
    }
}

/// The key that a step of a rotation concerns.
#[derive(Debug, PartialEq, Eq)]
pub struct Rotation {
    pub file: String,
    pub kid: String,
    /// False if the step had already been taken.
    pub changed: bool,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    gateway_id: String,
    /// The number of the key that signs.
    active: u32,
    #[serde(flatten)]
    unknown: serde_json::Map<String, serde_json::Value>,
}

impl Keys {
    /// Only reads.
    pub fn load(dir: &Path) -> Result<Keys, KeysError> {
        let manifest = manifest(dir)?;
        let signing = signing_keys(dir)?;
        let active = signing.get(&manifest.active).cloned();
        let active = active.ok_or_else(|| KeysError::Lost(dir.join(signing_file(manifest.active))))?;
        let public = signing.values().map(|key| key.public().clone()).collect();
        Ok(Keys::new(manifest.gateway_id, authority(dir)?, active, public))
    }

    /// Creates whatever `dir` lacks, and returns the names of the files that it wrote.
    pub fn init(dir: &Path) -> Result<Vec<String>, KeysError> {
        let exists = |name: &str| dir.join(name).exists();
        // Whatever cannot be made again is refused before anything is written.
        if exists(CA_CERT) && !exists(CA_KEY) {
            return Err(KeysError::Lost(dir.join(CA_KEY)));
        }
        if exists(MANIFEST) {
            let active = signing_file(manifest(dir)?.active);
            if !exists(&active) {
                return Err(KeysError::Lost(dir.join(active)));
            }
        }
        fs::create_dir_all(files::folder_of(dir))
            .and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(dir))
            .map_err(failed("create", dir))?;

        // Each step reads what the last one left on disk, so concurrent runs agree on one set of keys.
        let mut created = Vec::new();
        let mut add = |name: &str, text: String, mode| {
            create(dir, name, &text, mode).map(|written| created.extend(written.then(|| name.to_owned())))
        };
        if !exists(CA_KEY) {
            add(CA_KEY, Authority::generate_key()?.serialize_pem(), PRIVATE)?;
        }
        if !exists(CA_CERT) {
            add(CA_CERT, Authority::self_signed(&ca_key(dir)?, SystemTime::now())?, PUBLIC)?;
        }
        if signing_keys(dir)?.is_empty() {
            add(&signing_file(1), SigningKey::generate_pem()?, PRIVATE)?;
        }
        if !exists(MANIFEST) {
            let active = signing_keys(dir)?.into_keys().next().unwrap_or(1);
            let gateway_id = authority(dir)?.id();
            let manifest = Manifest { version: VERSION, gateway_id, active, unknown: Default::default() };
            add(MANIFEST, manifest.render(), PUBLIC)?;
        }
        Self::load(dir).map(|_| created)
    }

    /// Adds a key that verifies but does not sign yet, unless one is already waiting.
    pub fn publish_next(dir: &Path) -> Result<Rotation, KeysError> {
        let (manifest, (number, _)) = (manifest(dir)?, newest(dir)?);
        let changed = number <= manifest.active && {
            let file = signing_file(manifest.active.saturating_add(1));
            create(dir, &file, &SigningKey::generate_pem()?, PRIVATE)?
        };
        let (number, kid) = newest(dir)?;
        Ok(Rotation { file: signing_file(number), kid, changed })
    }

    /// Signs with the newest key from now on.
    pub fn activate_newest(dir: &Path) -> Result<Rotation, KeysError> {
        let (manifest, (number, kid)) = (manifest(dir)?, newest(dir)?);
        let changed = number != manifest.active;
        if changed {
            let (path, text) = (dir.join(MANIFEST), Manifest { active: number, ..manifest }.render());
            files::replace(&path, text.as_bytes(), PUBLIC).map_err(failed("write", &path))?;
        }
        Ok(Rotation { file: signing_file(number), kid, changed })
    }

    /// Keys that exist only in memory, for tests.
    #[cfg(any(test, fuzzing))]
    pub fn generate() -> Result<Self, KeysError> {
        let authority = Authority::generate(SystemTime::now())?;
        let active = SigningKey::from_pem(&SigningKey::generate_pem()?)?;
        let public = vec![active.public().clone()];
        Ok(Self::new(authority.id(), authority, active, public))
    }
}

fn newest(dir: &Path) -> Result<(u32, String), KeysError> {
    let newest = signing_keys(dir)?.pop_last().map(|(number, key)| (number, key.public().kid().to_owned()));
    newest.ok_or_else(|| KeysError::Lost(dir.join("signing-*.key")))
}

impl Manifest {
    fn render(&self) -> String {
        format!("{:#}\n", serde_json::json!(self))
    }
}

fn manifest(dir: &Path) -> Result<Manifest, KeysError> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let path = dir.join(MANIFEST);
    let text = read(&path)?;
    let Versioned { version } = serde_json::from_str(&text).map_err(|error| damaged(&path, error))?;
    if version != VERSION {
        return Err(KeysError::Version { path, version });
    }
    let manifest: Manifest = serde_json::from_str(&text).map_err(|error| damaged(&path, error))?;
    let id = &manifest.gateway_id;
    if !(1..=64).contains(&id.len()) || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(damaged(&path, "gateway_id is not 1 to 64 letters and digits"));
    }
    Ok(manifest)
}

fn authority(dir: &Path) -> Result<Authority, KeysError> {
    let path = dir.join(CA_CERT);
    Authority::new(read(&path)?, ca_key(dir)?).map_err(|error| damaged(&path, error))
}

fn ca_key(dir: &Path) -> Result<KeyPair, KeysError> {
    let path = dir.join(CA_KEY);
    KeyPair::from_pem(&read(&path)?).map_err(|_| damaged(&path, "not a private key in PEM form"))
}

/// Every other name is ignored, such as Kubernetes's `..data` and an editor's backups.
fn signing_keys(dir: &Path) -> Result<BTreeMap<u32, SigningKey>, KeysError> {
    let mut keys = BTreeMap::new();
    for entry in fs::read_dir(dir).map_err(failed("read", dir))? {
        let name = entry.map_err(failed("read", dir))?.file_name();
        let Some(number) = name.to_str().and_then(signing_number) else { continue };
        let path = dir.join(name);
        let pem = match read(&path) {
            // Kubernetes removes a retired key's link a moment after its target.
            Err(KeysError::Missing(_)) => continue,
            other => other?,
        };
        let key = SigningKey::from_pem(&pem).map_err(|_| damaged(&path, "not an Ed25519 key in PEM form"))?;
        keys.insert(number, key);
    }
    Ok(keys)
}

fn signing_file(number: u32) -> String {
    format!("signing-{number}.key")
}

fn signing_number(file: &str) -> Option<u32> {
    let number = file.strip_prefix("signing-")?.strip_suffix(".key")?.parse().ok()?;
    (signing_file(number) == file).then_some(number)
}

/// Returns false if the file was there first.
fn create(dir: &Path, name: &str, text: &str, mode: u32) -> Result<bool, KeysError> {
    let path = dir.join(name);
    match files::create_for_folders_owner(&path, text.as_bytes(), mode) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
        other => other.map(|()| true).map_err(failed("write", &path)),
    }
}

fn read(path: &Path) -> Result<String, KeysError> {
    match files::read_text(path) {
        Err(error) if error.kind == ErrorKind::NotFound => Err(KeysError::Missing(path.to_owned())),
        other => Ok(other.map_err(KeysError::Unreadable)?.replace("\r\n", "\n")),
    }
}

fn damaged(path: &Path, problem: impl ToString) -> KeysError {
    KeysError::Damaged { path: path.to_owned(), problem: problem.to_string() }
}

fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> KeysError {
    move |error| KeysError::Io { action, path: path.to_owned(), error }
}

#[cfg(test)]
mod tests;
