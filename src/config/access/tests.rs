use std::fs;

use super::*;
use crate::config::edit::{self, Edit};
use crate::config::tests::{PROD, UUID};
use crate::config::{Admitted, load};

fn folder() -> (tempfile::TempDir, PathBuf, PathBuf) {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("gw.toml");
    fs::write(&path, format!("access_file = 'access.toml'\nrevoked_ids = ['aa']\n{PROD}")).unwrap();
    let access = create_if_missing(&path).unwrap().unwrap();
    (dir, path, access)
}

#[test]
fn edits_go_to_the_access_file_and_both_files_count() {
    let (_dir, path, access) = folder();
    let main = fs::read_to_string(&path).unwrap();
    let (model, offer) = (UUID.parse().unwrap(), UUID.parse().unwrap());
    let claims = Admitted { model, offer, user: "bob".into(), label: Some("a \"shop\"".into()) };
    let edits = [
        Edit::RevokeUser { controller: "prod".into(), user: "eve".into() },
        Edit::Admit { controller: "prod".into(), fingerprint: "f".repeat(32), claims: claims.clone() },
        Edit::RevokeId("bb".into()),
        // The main file may lose it.
        Edit::RevokeId("aa".into()),
    ];
    assert_eq!(edit::apply(&edits, &path).unwrap().is_new, [true; 4]);
    assert_eq!(edit::apply(&edits, &path).unwrap().is_new, [false; 4]);
    assert_eq!(create_if_missing(&path).unwrap(), None);
    assert_eq!(fs::read_to_string(&path).unwrap(), main);
    assert!(fs::read_to_string(&access).unwrap().starts_with(NEW_FILE));

    let config = load(&path).unwrap();
    assert_eq!(Vec::from_iter(&*config.revoked_ids), ["aa", "bb"]);
    assert!(config.controllers["prod"].revoked_users.contains("eve"));
    assert_eq!(config.controllers["prod"].admitted[&"f".repeat(32)], claims);
    assert_eq!(config.files, [path.clone(), access.clone()]);

    fs::write(&access, "\u{feff}revoked_ids = ' CC '\r\n").unwrap();
    let after = load(&path).unwrap();
    assert_eq!(Vec::from_iter(&*after.revoked_ids), ["aa", "cc"]);
    assert_eq!(
        lifted_revocations(&config, &after),
        [Lifted { controller: None, subject: "bb" }, Lifted { controller: Some("prod"), subject: "eve" }]
    );
}

#[test]
fn a_file_that_may_have_lost_a_revocation_fails_the_configuration() {
    let (_dir, path, access) = folder();
    for (text, expected) in [
        ("", "has no keys"),
        ("# `cmr-gateway rev", "has no keys"),
        ("revoked_ids = [\"a", "not valid TOML"),
        ("version = 2\nbanned = 1", "newer format"),
        ("revoked_id = ['a']", "did you mean `revoked_ids`"),
        ("[controllers.prod]\nrevoked_ids = ['a']", "above the file's first"),
        ("[controllers.prd]\nrevoked_users = ['eve']", "did you mean `prod`"),
    ] {
        fs::write(&access, text).unwrap();
        let error = load(&path).unwrap_err().to_string();
        assert!(error.contains("access.toml") && error.contains(expected), "{error}");
    }
    fs::remove_file(&access).unwrap();
    assert!(load(&path).unwrap_err().to_string().contains("restore it"));
}
