use super::*;
use crate::config::load;
use crate::config::tests::{PROD, UUID};

const FINGERPRINT: &str = "0123456789abcdef0123456789abcdef";

impl Edit {
    fn apply(&self, path: &Path) -> Result<bool, EditError> {
        apply(std::slice::from_ref(self), path).map(|outcome| outcome.is_new[0])
    }
}

fn saved(text: &str) -> (tempfile::TempDir, PathBuf) {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("gw.toml");
    fs::write(&path, text).unwrap();
    (dir, path)
}

/// The file after the edit, having checked that a second one changes nothing.
fn after(text: &str, edit: &Edit) -> String {
    let (_dir, path) = saved(text);
    assert!(edit.apply(&path).unwrap());
    let edited = fs::read_to_string(&path).unwrap();
    assert!(!edit.apply(&path).unwrap());
    assert_eq!(fs::read_to_string(&path).unwrap(), edited);
    edited
}

fn revoke(id: &str) -> Edit {
    Edit::RevokeId(id.into())
}

fn admit(fingerprint: &str, user: &str) -> Edit {
    let claims = Admitted {
        model: UUID.parse().unwrap(),
        offer: UUID.parse().unwrap(),
        user: user.into(),
        label: None,
    };
    Edit::Admit { controller: "prod".into(), fingerprint: fingerprint.into(), claims }
}

#[test]
fn an_entry_follows_the_style_of_its_list() {
    for (before, expected) in [
        ("revoked_ids = [] # none\n", "revoked_ids = [\"b\"] # none\n"),
        ("revoked_ids = [\"a\"]\n", "revoked_ids = [\"a\", \"b\"]\n"),
        ("revoked_ids = \"a\" # one\n", "revoked_ids = [\"a\", \"b\"] # one\n"),
        ("revoked_ids = [\n    \"a\", # lost\n]\n", "revoked_ids = [\n    \"a\", # lost\n    \"b\",\n]\n"),
        ("revoked_ids = [\n  \"a\" # lost\n]\n", "revoked_ids = [\n  \"a\", # lost\n  \"b\",\n]\n"),
        ("# Ours.\n\n# Slow.\n[health]\n", "# Ours.\n\nrevoked_ids = [\"b\"]\n\n# Slow.\n[health]\n"),
        ("\u{feff}# Ours.\r\nversion = 1\r\n", "\u{feff}# Ours.\r\nversion = 1\r\nrevoked_ids = [\"b\"]\r\n"),
    ] {
        assert_eq!(after(before, &revoke("b")), expected);
    }
}

#[test]
fn every_spelling_of_a_controller_can_be_edited() {
    let keys: Vec<&str> = PROD.lines().skip(1).collect();
    let other =
        format!("fingerprint = '{}'\nmodel = '{UUID}'\noffer = '{UUID}'\nuser = 'eve'\n", "f".repeat(32));
    for text in [
        format!("{PROD}\n[controllers.prod.spaces.ha]\ncidrs = ['10.0.0.0/8']\nuse = 'never'\n"),
        format!("{PROD}\n[[controllers.prod.admitted]]\n{other}\n[health]\n"),
        format!("{PROD}\n[controllers.prod.admitted]\n{other}"),
        format!("[controllers]\nprod = {{ {} }}\n", keys.join(", ")),
        keys.iter().map(|key| format!("controllers.prod.{key}\n")).collect(),
    ] {
        let text = after(&text, &admit(FINGERPRINT, "bob"));
        let text = after(&text, &Edit::RevokeUser { controller: "prod".into(), user: "mallory".into() });
        let config = crate::config::parse(&after(&text, &revoke("b")), Path::new("gw.toml")).unwrap();
        let prod = &config.controllers["prod"];
        assert_eq!(prod.admitted[FINGERPRINT].user, "bob");
        assert_eq!(prod.admitted.len(), if text.contains("'eve'") { 2 } else { 1 });
        assert!(prod.revoked_users.contains("mallory") && config.revoked_ids.contains("b"));
    }
}

#[test]
fn concurrent_edits_all_land_and_the_mode_stays() {
    let (_dir, path) = saved(PROD);
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    std::thread::scope(|scope| {
        for n in 0..16 {
            let path = &path;
            scope.spawn(move || revoke(&n.to_string()).apply(path).unwrap());
        }
    });
    assert_eq!(load(&path).unwrap().revoked_ids.len(), 16);
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn a_read_only_file_points_to_print() {
    let (_dir, path) = saved(PROD);
    fs::set_permissions(&path, fs::Permissions::from_mode(0o444)).unwrap();
    let edit = Edit::RevokeUser { controller: "prod".into(), user: "bob".into() };
    assert!(edit.apply(&path).unwrap_err().to_string().contains("--print"));
    assert_eq!(preview(&[edit], &path).unwrap().snippet, "[controllers.prod]\nrevoked_users = [\"bob\"]\n");
    assert_eq!(fs::read_to_string(&path).unwrap(), PROD);
}

#[test]
fn an_edit_that_makes_no_sense_changes_nothing() {
    let admitted = after(PROD, &admit(FINGERPRINT, "bob"));
    for (text, edit, expected) in [
        (
            PROD.to_owned(),
            Edit::RevokeUser { controller: "prd".into(), user: "bob".into() },
            "did you mean `prod`",
        ),
        (PROD.to_owned(), revoke("not an id"), "not an id"),
        (format!("{PROD}colour = 1\n"), revoke("a"), "unknown key"),
        (after(PROD, &revoke(FINGERPRINT)), admit(FINGERPRINT, "bob"), "is revoked"),
        (admitted, admit(FINGERPRINT, "eve"), "other claims"),
    ] {
        let (_dir, path) = saved(&text);
        let error = edit.apply(&path).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
    }
}
