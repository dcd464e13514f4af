use std::os::unix::fs::{PermissionsExt, symlink};

use tempfile::TempDir;

use super::*;
use crate::keys::{SiteToken, TokenError};

const FILES: [&str; 4] = ["ca.key", "ca.pem", "signing-1.key", "keys.json"];

fn initialised() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(Keys::init(dir.path()).unwrap(), FILES);
    dir
}

fn token(dir: &Path) -> String {
    Keys::load(dir).unwrap().sign(&SiteToken { id: "1".into(), site: "dc1".into() }).unwrap()
}

fn verdict(dir: &Path, token: &str) -> Result<(), TokenError> {
    Keys::load(dir).unwrap().verify::<SiteToken>(token).map(drop)
}

#[test]
fn init_makes_private_files_once() {
    let parent = tempfile::tempdir().unwrap();
    let dir = parent.path().join("etc/keys");
    assert!(Keys::load(&dir).unwrap_err().to_string().contains("run `cmr-gateway init`"));
    Keys::init(&dir).unwrap();
    let mode = |name| fs::metadata(dir.join(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!([".", "ca.key", "signing-1.key"].map(mode), [0o700, 0o600, 0o600]);

    let before = Keys::load(&dir).unwrap();
    assert!(Keys::init(&dir).unwrap().is_empty());
    assert_eq!(Keys::load(&dir).unwrap(), before);
}

#[test]
fn init_completes_a_folder_wherever_it_was_interrupted() {
    for written in 1..FILES.len() {
        let dir = initialised();
        let id = Keys::load(dir.path()).unwrap().gateway_id;
        FILES[written..].iter().for_each(|name| fs::remove_file(dir.path().join(name)).unwrap());
        assert_eq!(Keys::init(dir.path()).unwrap(), FILES[written..]);
        assert_eq!(Keys::load(dir.path()).unwrap().gateway_id, id);
    }
}

#[test]
fn init_does_not_replace_a_lost_key() {
    for name in ["ca.key", "signing-1.key"] {
        let dir = initialised();
        let path = dir.path().join(name);
        fs::remove_file(&path).unwrap();
        assert!(matches!(Keys::init(dir.path()), Err(KeysError::Lost(lost)) if lost == path));
        assert!(!path.exists());
    }
}

#[test]
fn grants_outlive_a_replaced_ca() {
    let dir = initialised();
    let (before, token) = (Keys::load(dir.path()).unwrap(), token(dir.path()));
    FILES[..2].iter().for_each(|name| fs::remove_file(dir.path().join(name)).unwrap());
    Keys::init(dir.path()).unwrap();
    let after = Keys::load(dir.path()).unwrap();
    assert_ne!(after.ca_pem(), before.ca_pem());
    assert_eq!(after.caveat_key(), before.caveat_key());
    assert_eq!(verdict(dir.path(), &token), Ok(()));
}

#[test]
fn concurrent_inits_agree() {
    let dir = tempfile::tempdir().unwrap();
    let created: usize = std::thread::scope(|scope| {
        let runs = [(); 4].map(|()| scope.spawn(|| Keys::init(dir.path()).unwrap().len()));
        runs.into_iter().map(|run| run.join().unwrap()).sum()
    });
    assert_eq!(created, FILES.len());
}

#[test]
fn damaged_files_are_named() {
    let foreign_ca = Keys::load(initialised().path()).unwrap().ca_pem().to_owned();
    for (name, text, expected) in [
        ("ca.pem", foreign_ca.as_str(), "for another key"),
        ("ca.key", "", "not a private key"),
        ("signing-2.key", "junk", "not an Ed25519 key"),
        ("keys.json", r#"{"version": 2}"#, "upgrade"),
        ("keys.json", r#"{"version": 1, "gateway_id": "a b", "active": 1}"#, "gateway_id"),
    ] {
        let dir = initialised();
        fs::write(dir.path().join(name), text).unwrap();
        let error = Keys::load(dir.path()).unwrap_err().to_string();
        assert!(error.contains(name) && error.contains(expected), "{error}");
    }
}

#[test]
fn a_kubernetes_secret_loads() {
    let (source, mount) = (initialised(), tempfile::tempdir().unwrap());
    symlink(source.path(), mount.path().join("..data")).unwrap();
    for name in FILES.into_iter().chain(["signing-7.key"]) {
        symlink(Path::new("..data").join(name), mount.path().join(name)).unwrap();
    }
    assert_eq!(Keys::load(mount.path()).unwrap(), Keys::load(source.path()).unwrap());
}

fn change(dir: &Path, Rotation { number, kid, .. }: Rotation, kept: Option<&[&str]>) {
    let kept = kept.map(|tokens| tokens.iter().map(|token| crate::keys::token_digest(token)).collect());
    Keys::change(dir, KeyChange { key: number, kid, by: "ann".into(), at: "now".into(), kept }).unwrap();
}

#[test]
fn a_key_is_published_then_activated_and_its_predecessor_retired() {
    let folder = initialised();
    let dir = folder.path();
    let (first, old) = (Keys::load(dir).unwrap(), token(dir));
    assert!(!Keys::newest(dir).unwrap().changed);

    let published = Keys::publish_next(dir).unwrap();
    assert!(published.changed && !Keys::publish_next(dir).unwrap().changed);
    let lagging_replica = Keys::load(dir).unwrap();
    assert_ne!(lagging_replica, first);
    assert_eq!(token(dir), old);

    assert_eq!(Keys::newest(dir).unwrap(), published);
    change(dir, published, None);
    assert_ne!(token(dir), old);
    assert!(lagging_replica.verify::<SiteToken>(&token(dir)).is_ok());
    assert_eq!(verdict(dir, &old), Ok(()));

    let (path, forged) =
        (dir.join("signing-1.key"), first.sign(&SiteToken { id: "1".into(), site: "dc2".into() }));
    let leaked = fs::read(&path).unwrap();
    change(dir, Keys::numbered(dir, 1).unwrap().unwrap(), Some(&[&old]));
    assert!(!path.exists() && !Keys::numbered(dir, 1).unwrap().unwrap().changed);
    // As on a replica whose folder was copied over.
    fs::write(&path, leaked).unwrap();
    assert_eq!((verdict(dir, &old), verdict(dir, &forged.unwrap())), (Ok(()), Err(TokenError::UnknownKey)));
    assert!(Keys::init(dir).unwrap().is_empty());
    let last = Keys::load(dir).unwrap();
    assert_eq!((last.gateway_id(), last.ca_pem()), (first.gateway_id(), first.ca_pem()));
}

#[test]
fn a_lost_manifest_never_makes_an_older_key_sign_again() {
    let folder = initialised();
    let dir = folder.path();
    change(dir, Keys::publish_next(dir).unwrap(), None);
    let newest = token(dir);
    fs::remove_file(dir.join("keys.json")).unwrap();
    assert!(matches!(Keys::init(dir), Err(KeysError::ActiveUnknown(_))));
    change(dir, Keys::newest(dir).unwrap(), None);
    assert_eq!(token(dir), newest);
}
