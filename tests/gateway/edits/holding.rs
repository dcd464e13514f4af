//! A revocation holds: beside mistakes, through lost and stale files, on replicas, and when its key is retired.

use std::process::Stdio;

use serde_json::Value;

use super::watching;
use crate::harness::*;

async fn scene_with_access_file() -> Scene {
    let offerer = offerer(1);
    let gateway =
        Gateway::start(&format!("access_file = 'access.toml'\n{}", controller("prod", &offerer, ""))).await;
    Scene { consumer: gateway.consumer(), offerer, gateway }
}

async fn logged(gateway: &Gateway, message: &str) -> Value {
    eventually(message, || gateway.logged(message).pop()).await.unwrap()
}

#[tokio::test]
async fn revoke_is_in_force_when_it_exits_whatever_else_is_wrong() {
    let scene = scene_with_access_file().await;
    let (folder, taken) = (&scene.gateway.folder, std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let west = controller("west", &offerer(1), &format!("listen = \"{}\"", taken.local_addr().unwrap()));
    let sound = folder.read("cmr-gateway.toml");
    for mistake in [&west, "[health]\nintervall = '5s'", "[unfinished"] {
        folder.write("cmr-gateway.toml", &sound);
        let details = folder.grant("prod", OFFER_URL, &["--label=shop"]).await;
        let doomed = watching(&scene, &details).await;
        folder.write("cmr-gateway.toml", &format!("{sound}{mistake}"));
        assert!(folder.succeed(&["revoke", "--label=shop"]).await.contains("in force at 1 gateway"));
        scene.assert_watch_refused(&details["macaroon"]).await;
        until("the connection to close", || !doomed.is_open()).await;
    }
}

#[tokio::test]
async fn only_an_undo_lifts_a_revocation_and_the_audit_trail_says_who() {
    let scene = scene_with_access_file().await;
    let (gateway, folder) = (&scene.gateway, &scene.gateway.folder);
    let (details, stale) =
        (folder.grant("prod", OFFER_URL, &["--label=shop"]).await, folder.read("access.toml"));
    let mut revoke = folder.command(&["revoke", "--label=shop"]);
    let full_disk = || Stdio::from(std::fs::File::create("/dev/full").unwrap());
    revoke.env("CMR_GATEWAY_OPERATOR", "ann").stdout(full_disk()).stderr(full_disk());
    assert!(revoke.status().await.unwrap().success());
    assert_eq!(logged(gateway, "revoked").await["by"], "ann");

    folder.write("access.toml", &stale);
    gateway.await_status("the problem", |status| status["access"]["missing"] == 1).await;
    scene.assert_watch_refused(&details["macaroon"]).await;
    assert_eq!(folder.run(&["status"]).await.code, Some(1));

    std::fs::remove_file(folder.path("access.toml")).unwrap();
    assert!(gateway.reload().await.unwrap_err().contains("access.toml"));
    assert!(folder.succeed(&["init"]).await.contains("Carried 1 revocation over"));
    gateway.reload().await.unwrap();
    scene.assert_watch_refused(&details["macaroon"]).await;

    folder.succeed(&["revoke", "--undo", "--label=shop"]).await;
    scene.watch_offer(&details["macaroon"]).await.unwrap();
    assert_eq!(logged(gateway, "revocation lifted").await["id"], gateway.logged("revoked")[0]["id"]);
    folder.succeed(&["status"]).await;
}

#[tokio::test]
async fn beside_existing_keys_init_forgets_revocations_only_when_told_to() {
    for lost in [&["access.toml"][..], &["access.toml", "cmr-gateway.toml"]] {
        let folder = Folder::new("access_file = 'access.toml'").await;
        assert!(
            folder.succeed(&["revoke", "--id", &"3f".repeat(16)]).await.contains("No gateway is running")
        );
        lost.iter().for_each(|name| std::fs::remove_file(folder.path(name)).unwrap());
        let refused = folder.run(&["init"]).await;
        assert!(refused.code == Some(1) && refused.stderr.contains("--forget-revocations"), "{refused:?}");
        assert!(lost.iter().all(|name| !folder.path(name).exists()));
        folder.succeed(&["init", "--forget-revocations"]).await;
        assert!(folder.path("access.toml").exists());
    }
}

#[tokio::test]
async fn commands_fail_while_a_listed_replica_lacks_their_change() {
    let scene = scene_with_access_file().await;
    let (folder, twin) = (&scene.gateway.folder, Folder::empty());
    let copy = |names: &[&str]| names.iter().for_each(|name| twin.write(name, &folder.read(name)));
    twin.configure(&format!("access_file = 'access.toml'\n{}", controller("prod", &scene.offerer, "")));
    copy(&["access.toml", "keys/ca.key", "keys/ca.pem", "keys/signing-1.key", "keys/keys.json"]);
    let running = Gateway::start_in(twin.clone(), "info").await;
    let replicas =
        [scene.gateway.admin_address(), running.admin_address()].map(|address| address.to_string());
    folder.edit(|config| {
        config["admin"]["replicas"] = toml_edit::value(toml_edit::Array::from_iter(&replicas))
    });
    folder.succeed(&["token", "--label=ci"]).await;
    folder.succeed(&["rotate-key"]).await;

    let (revoke, activate) = (["revoke", "--label=ci"], ["rotate-key", "--activate"]);
    for Output { code, stderr, .. } in
        <[_; 2]>::from(tokio::join!(folder.run(&revoke), folder.run(&activate)))
    {
        assert!(
            code == Some(1) && stderr.contains(&replicas[1]) && !stderr.contains(&replicas[0]),
            "{stderr}"
        );
    }
    copy(&["access.toml", "keys/signing-2.key"]);
    assert!(folder.succeed(&revoke).await.contains("in force at 2 gateways"));
    assert!(folder.succeed(&activate).await.contains("now signs"));

    folder.succeed(&["token", "--label=unseen"]).await;
    drop(running);
    let list = poll("a partial list", async || {
        Some(folder.run(&["credentials"]).await).filter(|it| it.code == Some(1))
    });
    let list = list.await;
    assert!(list.stdout.contains("use unknown") && !list.stdout.contains("never used"), "{list:?}");
    folder.succeed(&["status", "--ready"]).await;
}

#[tokio::test]
async fn a_retired_keys_recorded_grants_keep_working_and_nothing_else() {
    let scene = scene_with_access_file().await;
    let (gateway, folder) = (&scene.gateway, &scene.gateway.folder);
    let unrecorded = scene.grant().await;
    std::fs::remove_dir_all(folder.path("issued")).unwrap();
    let (_saas, relation) = scene.relate().await;
    folder.succeed(&["token", "--label=grafana"]).await;
    assert_eq!(folder.run(&["rotate-key", "--retire=1", "--yes"]).await.code, Some(1));
    folder.succeed(&["rotate-key"]).await;
    folder.succeed(&["rotate-key", "--activate"]).await;
    poll("the gateway to read issued_dir", async || {
        gateway.admin("/v1/credentials").await.1.contains("grafana").then_some(())
    })
    .await;

    let listed = folder.run(&["rotate-key", "--retire=1"]).await;
    assert!(listed.code == Some(2) && listed.stdout.contains("Stops: admin token"), "{listed:?}");
    folder.succeed(&["rotate-key", "--retire=1", "--yes"]).await;
    assert!(!folder.path("keys/signing-1.key").exists());
    scene.assert_watch_refused(&unrecorded["macaroon"]).await;
    scene.offerer.expire_macaroons();
    exchange(&scene.offerer, &relation, "retired").await;
    assert_eq!(scene.consumer.counts(), Counts { logins: 1, ..Counts::default() });
    assert_eq!(
        (&logged(gateway, "key activated").await["key"], &logged(gateway, "key retired").await["key"]),
        (&2.into(), &1.into())
    );
}

#[tokio::test]
async fn replacing_an_offer_file_revokes_the_grant_that_it_held() {
    let scene = scene_with_access_file().await;
    let (folder, old) = (&scene.gateway.folder, scene.grant().await);
    folder.write("shop.offer", &old.to_string());
    let offer = format!("prod:{OFFER_URL}");
    let replace = ["grant", &offer, "-oshop.offer", "--replace", "--login=admin", "--password-file=password"];
    folder.succeed(&replace).await;
    scene.assert_watch_refused(&old["macaroon"]).await;
    let new: Value = serde_json::from_str(&folder.read("shop.offer")).unwrap();
    scene.watch_offer(&new["macaroon"]).await.unwrap();

    folder.write("shop.offer", "notes");
    assert_ne!(folder.run(&replace).await.code, Some(0));
    assert_eq!(folder.read("shop.offer"), "notes");
}

#[tokio::test]
async fn an_undo_by_label_never_lets_a_replaced_credential_back_in() {
    let scene = scene_with_access_file().await;
    let folder = &scene.gateway.folder;
    let leaked = folder.grant("prod", OFFER_URL, &["--label=shop"]).await;
    folder.succeed(&["revoke", "--label=shop"]).await;
    folder.grant("prod", OFFER_URL, &["--label=shop"]).await;
    let undo = folder.run(&["revoke", "--undo", "--label=shop"]).await;
    assert!(undo.code == Some(1) && undo.stderr.contains("2 credentials match"), "{undo:?}");
    scene.assert_watch_refused(&leaked["macaroon"]).await;
}

#[tokio::test]
async fn a_user_is_revoked_on_a_controller_that_is_named_by_its_uuid() {
    let scene = scene_with_access_file().await;
    let folder = &scene.gateway.folder;
    let (details, config) = (folder.grant("prod", OFFER_URL, &[]).await, folder.config());
    let uuid = config["controllers"]["prod"]["uuid"].as_str().unwrap();
    folder.succeed(&["revoke", "--user=alice", "--controller", uuid]).await;
    scene.assert_watch_refused(&details["macaroon"]).await;
}
