//! `check`, and `run` on a bad file.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::harness::*;

#[tokio::test]
async fn check_and_run_report_the_same_mistakes() {
    let folder = Folder::empty();
    folder.configure(&controller("prod", &offerer(1), "user_login = true\nauth = \"observe\""));
    let (checked, run) = (folder.run(&["check"]).await, folder.run(&["run"]).await);
    assert_eq!((checked.code, run.code), (Some(2), Some(2)));
    assert_eq!(checked.stderr, run.stderr);
    assert!(
        checked.stderr.starts_with("error: the configuration has 2 mistakes\ncmr-gateway.toml:7: "),
        "{checked:?}"
    );

    let output = folder.run(&["check", "--json"]).await;
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!((output.code, &report["valid"]), (Some(2), &json!(false)));
    let expected = json!({
        "file": "cmr-gateway.toml",
        "line": 7,
        "key": "controllers.prod.user_login",
        "message": "unknown key",
        "remedy": "did you mean `user_logins`?",
    });
    assert_eq!(report["errors"][0], expected);
}

#[tokio::test]
async fn absent_keys_are_a_warning_and_damaged_ones_a_mistake() {
    let (offerer, folder) = (offerer(1), Folder::empty());
    folder.configure(&controller("prod", &offerer, ""));
    let output = folder.run(&["check"]).await;
    assert_eq!((output.code, &*output.stdout), (Some(0), "cmr-gateway.toml is valid: 1 controller.\n"));
    assert!(output.stderr.contains("run `cmr-gateway init`"), "{output:?}");

    folder.succeed(&["init"]).await;
    assert_eq!(folder.run(&["check"]).await.stderr, "");
    folder.write("keys/ca.key", "half a key");
    let output = folder.run(&["check"]).await;
    assert!(output.code == Some(2) && output.stderr.contains("keys_dir: keys/ca.key"), "{output:?}");
    assert!(offerer.history().calls.is_empty(), "check dialled the controller");
}

#[tokio::test]
async fn an_operators_certificate_must_be_one_that_juju_accepts() {
    let (good, other, folder) =
        (Identity::generate().unwrap(), Identity::generate().unwrap(), Folder::empty());
    let misnamed = rcgen::generate_simple_self_signed(["gw.test".to_owned()]).unwrap();
    let (misnamed_key, misnamed) = (misnamed.signing_key.serialize_pem(), misnamed.cert.pem());
    folder.configure(&controller("prod", &offerer(1), r#"tls = { cert = "cert", key = "key", ca = "ca" }"#));
    for (cert, key, ca, expected) in [
        (&good.leaf_pem, &good.leaf_key_pem, &good.ca_pem, None),
        (&good.leaf_pem, &other.leaf_key_pem, &good.ca_pem, Some("tls.key is not the key")),
        (&good.leaf_pem, &good.leaf_key_pem, &other.ca_pem, Some("tls.cert does not chain")),
        (&misnamed, &misnamed_key, &misnamed, Some("tls.cert lacks the DNS name juju-apiserver")),
    ] {
        [("cert", cert), ("key", key), ("ca", ca)].iter().for_each(|(name, pem)| folder.write(name, pem));
        let output = folder.run(&["check"]).await;
        assert_eq!(output.code, Some(if expected.is_some() { 2 } else { 0 }), "{output:?}");
        let is_named =
            |text| output.stderr.contains(&format!("cmr-gateway.toml:7: controllers.prod.tls: {text}"));
        assert!(expected.is_none_or(is_named), "{output:?}");
    }
}

#[tokio::test]
async fn an_expired_certificate_is_a_warning() {
    let mut params = rcgen::CertificateParams::default();
    params.not_after = rcgen::date_time_ymd(2001, 1, 1);
    let expired = params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap().pem();
    let folder = Folder::new(&controller("prod", &offerer(1), "")).await;
    folder.edit(|config| config["controllers"]["prod"]["ca_cert"] = expired.into());
    let report: Value = serde_json::from_str(&folder.succeed(&["check", "--json"]).await).unwrap();
    assert_eq!(report["warnings"], json!(["controllers.prod.ca_cert has expired; replace it"]));
}

async fn warnings(folder: &Folder) -> Vec<String> {
    let report: Value = serde_json::from_str(&folder.succeed(&["check", "--json"]).await).unwrap();
    serde_json::from_value(report["warnings"].clone()).unwrap()
}

#[tokio::test]
async fn what_loads_but_is_not_meant_is_a_warning_with_its_line() {
    let folder = Folder::new("[hub]\nlisten = '127.0.0.1:0'\nadvertise = 'localhost'").await;
    let found = warnings(&folder).await;
    assert!(
        found[0].starts_with("cmr-gateway.toml:3: hub.advertise: localhost:443 is loopback"),
        "{found:?}"
    );
    for empty in ["", "\u{feff}\r\n# nothing\r\n"] {
        folder.write("cmr-gateway.toml", empty);
        let found = warnings(&folder).await;
        assert!(matches!(&found[..], [only] if only.contains("the file is empty")), "{found:?}");
    }
}

#[tokio::test]
async fn a_key_that_every_user_can_read_is_a_warning() {
    let (identity, folder) = (Identity::generate().unwrap(), Folder::new("").await);
    folder.configure(&controller("prod", &offerer(1), r#"tls = { cert = "cert", key = "key", ca = "ca" }"#));
    folder.write("cert", &identity.leaf_pem);
    folder.write("key", &identity.leaf_key_pem);
    folder.write("ca", &identity.ca_pem);
    // As Kubernetes mounts a Secret: behind a link, and readable by the pod's group.
    std::fs::rename(folder.path("keys/ca.key"), folder.path("mounted")).unwrap();
    std::os::unix::fs::symlink("../mounted", folder.path("keys/ca.key")).unwrap();
    let keys = ["key", "keys/ca.key", "keys/signing-1.key"];
    let chmod =
        |name, mode| std::fs::set_permissions(folder.path(name), PermissionsExt::from_mode(mode)).unwrap();
    keys.into_iter().for_each(|name| chmod(name, 0o440));
    assert_eq!(warnings(&folder).await, [""; 0]);
    for name in keys {
        chmod(name, 0o644);
        let found = warnings(&folder).await;
        assert!(matches!(&found[..], [only] if only.ends_with(&format!("`chmod o-r {name}`"))), "{found:?}");
        chmod(name, 0o600);
    }
}
