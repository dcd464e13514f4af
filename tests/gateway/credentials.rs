//! `credentials`, and revoking what it lists.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

async fn listed(folder: &Folder) -> Vec<Value> {
    let list: Value = serde_json::from_str(&folder.succeed(&["credentials", "--json"]).await).unwrap();
    list["credentials"].as_array().unwrap().clone()
}

async fn labelled(folder: &Folder, label: &str) -> Value {
    listed(folder).await.into_iter().find(|credential| credential["label"] == label).unwrap()
}

#[tokio::test]
async fn a_grant_is_listed_unused_then_used_and_a_drain_saves_that() {
    let mut scene = Scene::start("").await;
    let folder = scene.gateway.folder.clone();
    let details = folder.grant("prod", OFFER_URL, &["--label=<shop>"]).await;
    let shop = labelled(&folder, "<shop>").await;
    assert_eq!(
        json!([shop["kind"], shop["user"], shop["offer_url"], shop["last_used"], shop["revoked"]]),
        json!(["grant", "alice", OFFER_URL, null, false])
    );
    let id = shop["id"].as_str().unwrap();
    let page =
        poll("the page", async || Some(scene.gateway.admin("/").await.1).filter(|page| page.contains(id)));
    let page = page.await;
    assert!(page.contains("never used") && page.contains("&lt;shop&gt;"), "{page}");
    for route in ["/metrics", "/v1/status"] {
        assert!(!scene.gateway.admin(route).await.1.contains(id), "{route}");
    }

    std::fs::remove_dir_all(folder.path("issued")).unwrap();
    scene.watch_offer(&details["macaroon"]).await.unwrap();
    until("the audit line", || !scene.gateway.logged("grant used").is_empty()).await;
    assert_eq!(scene.gateway.logged("grant used")[0]["offer_url"], OFFER_URL);
    scene.gateway.signal(Signal::TERM);
    scene.gateway.process.wait().await.unwrap();
    let shop = labelled(&folder, "<shop>").await;
    assert!(shop["last_used"].is_u64() && shop["offer_url"] == OFFER_URL, "{shop}");
}

#[tokio::test]
async fn damaged_records_are_named_and_stop_nothing() {
    let folder = Folder::new("").await;
    folder.succeed(&["token", "--label=sound"]).await;
    folder.write("issued/cut.json", "{\"version\": 1, \"id");
    folder.write("state/credentials.json", "\0\0");
    let output = folder.run(&["credentials"]).await;
    assert!(output.code == Some(0) && output.stdout.contains("sound"), "{output:?}");
    let gateway = Gateway::start_in(folder, "info").await;
    for name in ["cut.json", "credentials.json"] {
        assert!(output.stderr.contains(name), "{output:?}");
        until(name, || gateway.log().iter().any(|line| line.to_string().contains(name))).await;
    }
    assert_eq!(gateway.folder.read("state/credentials.json.unread"), "\0\0");
    gateway.await_route("/readyz", 200).await;
}

#[tokio::test]
async fn every_kind_of_file_names_its_credential_and_a_mistake_revokes_nothing() {
    let tables = "[hub]\nlisten = '127.0.0.4:0'\nadvertise = ['hub.test:1']\n\
                  [hub.sites.dc1.ports]\nprod = '127.0.0.2:0'\n\
                  [exports.db]\nhosts = ['db.test']\nports = [1]\nadvertise = ['hub.test:2']\nlisten = '127.0.0.3:0'";
    let prod = offerer(1);
    let folder = Folder::new(&controller("prod", &prod, tables)).await;
    folder.write("grant", &folder.grant("prod", OFFER_URL, &["--label=grant"]).await.to_string());
    folder.write("site", &folder.succeed(&["invite", "dc1", "-o-", "--label=site", "--json"]).await);
    folder.write("export", &folder.succeed(&["invite", "--export=db", "-o-", "--label=export"]).await);
    folder.write("admin", &folder.succeed(&["token", "--label=admin"]).await);

    let (before, offer) = (folder.read("cmr-gateway.toml"), prod.world().offers[0].uuid.clone());
    for wrong in [
        &["revoke", "--id", "grant"][..],
        &["revoke", "--id", &offer],
        &["revoke", "--label", "nobody"],
        &["revoke", "--user", "user-alice", "--controller", "prod"],
    ] {
        assert_eq!(folder.run(wrong).await.code, Some(1), "{wrong:?}");
    }
    assert_eq!(folder.run(&["revoke", "--file", "cmr-gateway.toml"]).await.code, Some(2));
    assert_eq!(folder.read("cmr-gateway.toml"), before);

    for kind in ["grant", "site", "export", "admin"] {
        let credential = labelled(&folder, kind).await;
        assert_eq!((&credential["kind"], &credential["revoked"]), (&json!(kind), &json!(false)));
        let id = credential["id"].as_str().unwrap();
        assert!(folder.succeed(&["revoke", "--file", kind]).await.contains(&format!("{id} is now revoked")));
        for again in [["revoke", "--label", kind], ["revoke", "--id", &id[..8]]] {
            assert!(folder.succeed(&again).await.contains(&format!("{id} is already revoked")));
        }
    }
    assert!(listed(&folder).await.iter().all(|credential| credential["revoked"] == true));
}

#[tokio::test]
async fn an_admin_token_is_seen_in_use_and_a_commands_own_is_not_listed() {
    let gateway = Gateway::start("[admin]\nlisten = '0.0.0.0:0'").await;
    let (folder, admin) = (&gateway.folder, format!("--admin={}", gateway.admin_address()));
    let made: Value =
        serde_json::from_str(&folder.succeed(&["token", "--json", "--label=ci"]).await).unwrap();
    assert_eq!(gateway.admin("/v1/credentials").await.0, 401);
    folder.succeed(&["status", &admin]).await;
    folder.succeed(&["credentials", &admin]).await;

    let elsewhere = Folder::empty();
    assert_eq!(elsewhere.run(&["credentials", &admin]).await.code, Some(1));
    elsewhere.write("token", made["token"].as_str().unwrap());
    let list = elsewhere.succeed(&["credentials", &admin, "--token-file=token", "--json"]).await;
    let list: Value = serde_json::from_str(&list).unwrap();
    let [only] = &list["credentials"].as_array().unwrap()[..] else { panic!("{list}") };
    assert!(only["id"] == made["id"] && only["label"] == "ci" && only["last_used"].is_u64(), "{only}");
}

#[tokio::test]
async fn a_revoked_grant_stays_out_once_its_key_is_retired() {
    let scene = Scene::start("auth = 'observe'\nallow_from = ['127.0.0.1']").await;
    let (gateway, folder) = (&scene.gateway, &scene.gateway.folder);
    let mut macaroons = Vec::new();
    for label in ["--label=revoked", "--label=later", "--label=kept"] {
        macaroons.push(folder.grant("prod", OFFER_URL, &[label]).await["macaroon"].take());
    }
    for args in [&["revoke", "--label=revoked"][..], &["rotate-key"], &["rotate-key", "--activate"]] {
        folder.succeed(args).await;
    }
    std::fs::remove_file(folder.path("keys/signing-1.key")).unwrap();
    gateway.reload().await.unwrap();
    for macaroon in &macaroons {
        scene.assert_watch_refused(macaroon).await;
    }
    let traffic = gateway.status().await["controllers"][0]["traffic"].take();
    let [revoked, one, other] = [("revoked_macaroons", 0), ("unadmitted", 0), ("unadmitted", 1)]
        .map(|(list, index)| traffic[list][index]["fingerprint"].as_str().unwrap());

    let before = folder.read("cmr-gateway.toml");
    let refused = folder.run(&["admit", one, revoked]).await;
    assert!(refused.code == Some(1) && refused.stderr.contains("which is revoked"), "{refused:?}");
    assert_eq!(folder.read("cmr-gateway.toml"), before);
    folder.succeed(&["admit", one, other, "--label=moved"]).await;
    assert_eq!(listed(folder).await.iter().filter(|credential| credential["label"] == "moved").count(), 2);

    // This form asks no gateway, so it is the gateway that refuses.
    let Offer { model_uuid, uuid, .. } = scene.offer();
    let by_hand =
        ["admit", revoked, "--controller=prod", "--model", &model_uuid, "--offer", &uuid, "--user=alice"];
    folder.succeed(&by_hand).await;
    folder.succeed(&["revoke", "--label=later"]).await;
    gateway.reload().await.unwrap();
    scene.assert_watch_refused(&macaroons[0]).await;
    scene.assert_watch_refused(&macaroons[1]).await;
    scene.watch_offer(&macaroons[2]).await.unwrap();
}

#[tokio::test]
async fn a_revocation_that_may_shut_nobody_out_is_no_success() {
    let scene = Scene::start("").await;
    let folder = &scene.gateway.folder;
    folder.succeed(&["token", "--label=old"]).await;
    folder.succeed(&["revoke", "--label=old"]).await;
    folder.write("issued/cut.json", "{\"version\": 1, \"id");
    let output = folder.run(&["revoke", "--label=old"]).await;
    assert!(output.code == Some(1) && output.stderr.contains("unreadable record"), "{output:?}");
    let output = folder.run(&["revoke", "--undo", "--id", &"3f".repeat(16)]).await;
    assert!(output.code == Some(1) && output.stderr.contains("is not revoked"), "{output:?}");
}
