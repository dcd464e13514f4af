//! What an edit does to the files' text.

use std::os::unix::fs::PermissionsExt;

use super::*;

/// The file after the edit, having checked that it loads and that a second edit changes nothing.
fn after(text: &str, edit: Edit) -> String {
    let (replica, edits) = (Replica::new(text), [edit]);
    assert_eq!(replica.edit(&edits).unwrap(), [true]);
    let edited = replica.read("gw.toml");
    assert_eq!((replica.edit(&edits).unwrap(), replica.read("gw.toml")), (vec![false], edited.clone()));
    config::load(&replica.path("gw.toml")).unwrap();
    edited
}

fn without_records(text: &str) -> String {
    let (before, rest) = text.split_once("access_changes = [").unwrap();
    before.to_owned() + rest.split_once("\n]").unwrap().1.split_once('\n').unwrap().1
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
        ("\u{feff}# Ours.\r\nversion = 1\r\n", "# Ours.\r\nversion = 1\r\nrevoked_ids = [\"b\"]\r\n"),
    ] {
        assert_eq!(without_records(&after(before, revoke("b"))), expected);
    }
}

#[test]
fn an_undo_takes_out_every_spelling_and_leaves_the_rest() {
    for (before, expected) in [
        ("revoked_ids = [\"a\", \" B \", \"b\"] # ours\n", "revoked_ids = [\"a\"] # ours\n"),
        ("revoked_ids = \"b\"\n", "revoked_ids = []\n"),
        (
            "revoked_ids = [\n  \"b\", # lost\n  \"a\", # stolen\n]\n",
            "revoked_ids = [\n  \"a\", # stolen\n]\n",
        ),
        (
            "revoked_ids = [\n  \"a\", # stolen\n  \"b\", # lost\n]\n",
            "revoked_ids = [\n  \"a\", # stolen\n]\n",
        ),
    ] {
        assert_eq!(without_records(&after(before, lift(Subject::id("b")))), expected);
    }
}

#[test]
fn every_spelling_of_a_controller_can_be_edited() {
    let prod = table("prod", PROD);
    let keys: Vec<&str> = prod.lines().skip(1).collect();
    let other =
        format!("fingerprint = '{}'\nmodel = '{MODEL}'\noffer = '{MODEL}'\nuser = 'eve'\n", "f".repeat(32));
    for text in [
        format!("{prod}\n[controllers.prod.spaces.ha]\ncidrs = ['10.0.0.0/8']\nuse = 'never'\n"),
        format!("{prod}\n[[controllers.prod.admitted]]\n{other}\n[health]\n"),
        format!("{prod}\n[controllers.prod.admitted]\n{other}"),
        format!("[controllers]\nprod = {{ {} }}\n", keys.join(", ")),
        keys.iter().map(|key| format!("controllers.prod.{key}\n")).collect(),
    ] {
        let text = [admit("bob"), Edit::Revoke(user("mallory")), revoke("b")]
            .into_iter()
            .fold(text, |text, it| after(&text, it));
        let lists = config::parse(&text, "gw.toml".as_ref()).unwrap().access;
        assert_eq!(lists.admitted[&("prod".into(), FINGERPRINT.into())].user, "bob");
        assert_eq!(lists.admitted.len(), if text.contains("'eve'") { 2 } else { 1 });
        assert!(
            lists.revoked_users.contains(&("prod".into(), "mallory".into()))
                && lists.revoked_ids.contains("b")
        );
        assert!(!after(&text, lift(user("mallory"))).contains("[\"mallory\"]"));
    }
}

#[test]
fn edits_go_to_the_access_file_and_an_undo_to_each_file_that_has_the_entry() {
    let mut replica = Replica::with_access_file();
    let main = format!("revoked_ids = ['aa']\n{}", replica.read("gw.toml"));
    replica.write("gw.toml", &main);
    // The main file may lose `aa`.
    let edits = [Edit::Revoke(user("eve")), admit("bob"), revoke("bb"), revoke("aa")];
    assert_eq!(
        (replica.edit(&edits).unwrap(), replica.edit(&edits).unwrap()),
        (vec![true; 4], vec![false; 4])
    );
    assert_eq!(replica.read("gw.toml"), main);
    assert!(replica.read("access.toml").starts_with(config::NEW_ACCESS_FILE));
    assert_eq!(
        config::load(&replica.path("gw.toml")).unwrap().files,
        ["gw.toml", "access.toml"].map(|it| replica.path(it))
    );

    replica.edit(&[lift(Subject::id("aa"))]).unwrap();
    replica.refresh();
    assert_eq!(["aa", "bb"].map(|id| replica.follower.access.is_revoked(id)), [false, true]);
    assert!(replica.read("gw.toml").contains("lifted"));
}

#[test]
fn concurrent_edits_all_land_and_the_mode_stays() {
    let replica = Replica::new(&table("prod", PROD));
    let path = replica.path("gw.toml");
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    std::thread::scope(|scope| {
        for n in 0..16 {
            let replica = &replica;
            scope.spawn(move || replica.edit(&[revoke(&n.to_string())]).unwrap());
        }
    });
    assert_eq!(config::load(&path).unwrap().access.revoked_ids.len(), 16);
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn a_read_only_file_points_to_print() {
    let (replica, edits) = (Replica::new(&table("prod", PROD)), [Edit::Revoke(user("bob"))]);
    fs::set_permissions(replica.path("gw.toml"), fs::Permissions::from_mode(0o444)).unwrap();
    assert!(replica.edit(&edits).unwrap_err().to_string().contains("--print"));
    let snippet = Files(&replica.location()).edit(&edits, &author(), true).unwrap().snippet;
    assert!(snippet.starts_with("# Above the first table:\naccess_changes = ["), "{snippet}");
    assert!(snippet.ends_with("[controllers.prod]\nrevoked_users = [\"bob\"]\n"), "{snippet}");
    assert_eq!(replica.read("gw.toml"), table("prod", PROD));
}

#[test]
fn an_edit_that_makes_no_sense_changes_nothing() {
    let prod = table("prod", PROD);
    for (text, edit, expected) in [
        (format!("{prod}[unfinished"), revoke("a"), "not valid TOML"),
        (after(&prod, revoke(FINGERPRINT)), admit("bob"), "is revoked"),
        (after(&prod, Edit::Revoke(user("bob"))), admit("bob"), "user is revoked"),
        (after(&prod, admit("bob")), admit("eve"), "other claims"),
    ] {
        let replica = Replica::new(&text);
        let error = replica.edit(&[revoke("cc"), edit]).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
        assert_eq!(replica.read("gw.toml"), text);
    }
}

#[test]
fn a_file_that_may_have_lost_a_revocation_fails_the_configuration() {
    let replica = Replica::with_access_file();
    let error = || config::load(&replica.path("gw.toml")).unwrap_err().to_string();
    for (text, expected) in [
        ("", "has no keys"),
        ("# `cmr-gateway rev", "has no keys"),
        ("revoked_ids = [\"a", "not valid TOML"),
        ("version = 2\nbanned = 1", "newer format"),
        ("revoked_id = ['a']", "did you mean `revoked_ids`"),
        ("[controllers.prod]\nrevoked_ids = ['a']", "above the file's first"),
        ("[controllers.prd]\nrevoked_users = ['eve']", "did you mean `prod`"),
    ] {
        replica.write("access.toml", text);
        assert!(error().contains("access.toml") && error().contains(expected), "{}", error());
    }
    fs::remove_file(replica.path("access.toml")).unwrap();
    assert!(error().contains("restore it"));
}
