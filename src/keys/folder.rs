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

use super::authority::Authority;
use super::tokens::SigningKey;
use super::{KeyChange, Keys};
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
    /// `keys.json` is lost, and the keys alone do not say which of them signs.
    ActiveUnknown(PathBuf),
    Unreadable(ReadError),
    Damaged {
        path: PathBuf,
        problem: String,
    },
    Version {
        path: PathBuf,
        version: u32,
    },
    Io {
        action: &'static str,
        path: PathBuf,
        error: io::Error,
    },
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
            Self::ActiveUnknown(path) => ValueError::new(
                format!(
                    "{} is missing, and only it says which key signs and which grants outlive a retired key",
                    path.display()
                ),
                "restore it from a backup or another replica; with neither, `cmr-gateway rotate-key --activate` signs \
                 with the newest key, and the grants of retired keys stop",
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
    pub number: u32,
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
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    changes: Vec<KeyChange>,
    #[serde(flatten)]
    unknown: serde_json::Map<String, serde_json::Value>,
}

impl Keys {
    /// Only reads.
    pub fn load(dir: &Path) -> Result<Keys, KeysError> {
        let manifest = manifest(dir)?;
        let signing = manifest.usable_keys(dir)?;
        let active = signing.get(&manifest.active).cloned();
        let active = active.ok_or_else(|| KeysError::Lost(dir.join(signing_file(manifest.active))))?;
        let public = signing.values().map(|key| key.public().clone()).collect();
        Ok(Keys::new(manifest.gateway_id, authority(dir)?, active, public, manifest.changes))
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
        } else if dir.exists() && signing_keys(dir)?.into_keys().any(|number| number > 1) {
            return Err(KeysError::ActiveUnknown(dir.join(MANIFEST)));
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
            add(MANIFEST, Manifest::new(dir)?.render(), PUBLIC)?;
        }
        Self::load(dir).map(|_| created)
    }

    /// Whether `dir` holds a key, which may have signed something.
    pub fn exist_in(dir: &Path) -> bool {
        signing_keys(dir).map_or(dir.exists(), |keys| !keys.is_empty())
    }

    /// Adds a key that verifies but does not sign yet, unless one is already waiting.
    pub fn publish_next(dir: &Path) -> Result<Rotation, KeysError> {
        let manifest = manifest(dir)?;
        let changed = Self::newest(dir)?.number <= manifest.active && {
            let used = manifest.changes.iter().map(|change| change.key).fold(manifest.active, u32::max);
            create(dir, &signing_file(used.saturating_add(1)), &SigningKey::generate_pem()?, PRIVATE)?
        };
        Ok(Rotation { changed, ..Self::newest(dir)? })
    }

    /// The newest key. `changed` says whether activating it would change anything.
    pub fn newest(dir: &Path) -> Result<Rotation, KeysError> {
        let manifest = Manifest::read_or_new(dir)?;
        let newest = manifest.usable_keys(dir)?.pop_last();
        let (number, key) = newest.ok_or_else(|| KeysError::Lost(dir.join("signing-*.key")))?;
        let changed = number != manifest.active || !dir.join(MANIFEST).exists();
        Ok(Rotation { number, kid: key.public().kid().to_owned(), changed })
    }

    /// Key `number`, if there is or was one. `changed` says whether retiring it would change anything.
    pub fn numbered(dir: &Path, number: u32) -> Result<Option<Rotation>, KeysError> {
        let manifest = manifest(dir)?;
        let usable =
            manifest.usable_keys(dir)?.remove(&number).map(|key| (key.public().kid().to_owned(), true));
        let retired = || manifest.changes.into_iter().rfind(|it| it.key == number && it.kept.is_some());
        let found = usable.or_else(|| Some((retired()?.kid, false)));
        Ok(found.map(|(kid, changed)| Rotation { number, kid, changed }))
    }

    /// Makes an activation or a retirement. A retired key's file goes last, since `keys.json` already ends it.
    pub fn change(dir: &Path, change: KeyChange) -> Result<(), KeysError> {
        let (path, mut manifest) = (dir.join(MANIFEST), Manifest::read_or_new(dir)?);
        let retired = change.kept.is_some().then_some(change.key);
        manifest.active = if retired.is_some() { manifest.active } else { change.key };
        manifest.changes.push(change);
        files::replace(&path, manifest.render().as_bytes(), PUBLIC).map_err(failed("write", &path))?;
        retired.map_or(Ok(()), |number| Self::delete_retired(dir, number))
    }

    pub fn delete_retired(dir: &Path, number: u32) -> Result<(), KeysError> {
        let path = dir.join(signing_file(number));
        if path.exists() { fs::remove_file(&path).map_err(failed("delete", &path)) } else { Ok(()) }
    }

    /// Keys that exist only in memory, for tests.
    #[cfg(any(test, fuzzing))]
    pub fn generate() -> Result<Self, KeysError> {
        let authority = Authority::generate(SystemTime::now())?;
        let active = SigningKey::from_pem(&SigningKey::generate_pem()?)?;
        let public = vec![active.public().clone()];
        Ok(Self::new(authority.id(), authority, active, public, Vec::new()))
    }
}

impl Rotation {
    pub fn file(&self) -> String {
        signing_file(self.number)
    }
}

impl Manifest {
    fn new(dir: &Path) -> Result<Self, KeysError> {
        let gateway_id = authority(dir)?.id();
        Ok(Self { version: VERSION, gateway_id, active: 1, changes: Vec::new(), unknown: Default::default() })
    }

    fn read_or_new(dir: &Path) -> Result<Self, KeysError> {
        if dir.join(MANIFEST).exists() { manifest(dir) } else { Self::new(dir) }
    }

    /// Copying `keys_dir` over a replica's leaves the file of a retired key there.
    fn usable_keys(&self, dir: &Path) -> Result<BTreeMap<u32, SigningKey>, KeysError> {
        let mut keys = signing_keys(dir)?;
        keys.retain(|_, key| {
            !self.changes.iter().any(|it| it.kept.is_some() && it.kid == key.public().kid())
        });
        Ok(keys)
    }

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
