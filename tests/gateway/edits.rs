//! `revoke` and `admit` against a running gateway. No signal is sent: the changed file is enough.

mod holding;

use serde_json::{Value, json};

use crate::harness::*;

/// A connection on which this offer file's macaroon has been used.
async fn watching(scene: &Scene, details: &Value) -> Connection {
    let item =
        json!({"offer-uuid": scene.offer().uuid, "macaroons": [details["macaroon"]], "bakery-version": 3});
    let connection = scene.connect().await;
    connection.call_renewing("WatchOfferStatus", item).await.unwrap();
    connection
}

/// A controller's own consume details, as stored by a consumer that was then pointed at the gateway.
fn repointed(scene: &Scene, details: &Value) -> Value {
    let mut details = details.clone();
    details["external-controller"]["addrs"] = json!(["prod.test:17070"]);
    details["external-controller"]["ca-cert"] = scene.gateway.folder.read("keys/ca.pem").into();
    details
}

#[tokio::test]
async fn revoking_a_grant_closes_its_connections_and_no_others() {
    let scene = Scene::start("# A comment to keep.").await;
    let (gateway, details) = (&scene.gateway, scene.grant().await);
    let doomed = watching(&scene, &details).await;
    let status = gateway.status().await;
    let id = status["controllers"][0]["traffic"]["consumers"][0]["grant"].as_str().unwrap();
    let (_saas, bystander) = scene.relate().await;

    let before = gateway.folder.read("cmr-gateway.toml");
    assert!(gateway.folder.succeed(&["revoke", "--id", id, "--print"]).await.contains(id));
    assert_eq!(gateway.folder.read("cmr-gateway.toml"), before);
    assert!(gateway.folder.succeed(&["revoke", "--id", &id.to_uppercase()]).await.contains("now revoked"));
    until("the connection to close", || !doomed.is_open()).await;
    scene.assert_watch_refused(&details["macaroon"]).await;
    exchange(&scene.offerer, &bystander, "later").await;
    assert_eq!(scene.consumer.counts(), Counts { logins: 1, ..Counts::default() });

    assert!(gateway.folder.succeed(&["revoke", "--id", id]).await.contains("already revoked"));
    assert!(gateway.folder.read("cmr-gateway.toml").ends_with(&before));
}

#[tokio::test]
async fn revoking_a_user_closes_that_users_connections_and_no_others() {
    let scene = Scene::start("user_logins = true").await;
    let (folder, details) = (&scene.gateway.folder, scene.grant().await);
    let admin = scene.gateway.remote("prod").user("admin", "admin-password").await.unwrap();
    let bystander = watching(&scene, &admin.consume_details(OFFER_URL).await.unwrap()).await;
    let doomed = watching(&scene, &details).await;

    for wrong in
        [&["revoke"][..], &["revoke", "--user=alice"], &["revoke", "--user=alice", "--controller=prd"]]
    {
        assert_eq!(folder.run(wrong).await.code, Some(2), "{wrong:?}");
    }
    folder.succeed(&["revoke", "--user", "Alice@local", "--controller", "prod"]).await;
    until("the connection to close", || !doomed.is_open()).await;
    scene.assert_watch_refused(&details["macaroon"]).await;
    for connection in [admin, bystander] {
        connection.call("Pinger", "Ping", json!({})).await.unwrap();
    }
}

#[tokio::test]
async fn admit_records_what_the_gateway_saw() {
    let scene = Scene::start("auth = \"observe\"\nallow_from = [\"127.0.0.1\"]").await;
    let (gateway, folder, offer) = (&scene.gateway, &scene.gateway.folder, scene.offer());
    let old = scene.offerer.consume_details(OFFER_URL, "alice").unwrap();
    scene.watch_offer(&old["macaroon"]).await.unwrap();
    let status = gateway.status().await;
    let fingerprint = status["controllers"][0]["traffic"]["unadmitted"][0]["fingerprint"].as_str().unwrap();
    let _related = relate(&scene.offerer, &scene.consumer, &repointed(&scene, &old)).await;
    let one_connection =
        |status: &Value| status["controllers"][0]["traffic"]["consumers"][0]["connections"] == 1;
    gateway.await_status("one connection, whose two macaroons make one consumer", one_connection).await;
    let tables = folder.run(&["status"]).await.stdout;
    assert!(tables.contains(fingerprint) && tables.contains("1 macaroon still to be admitted"), "{tables}");

    let unknown = folder.run(&["admit", &"0".repeat(32)]).await;
    assert!(unknown.code == Some(1) && unknown.stderr.contains("no gateway lists"), "{unknown:?}");

    // With no gateway to ask, the same claims give the same edit.
    let (offline, claims) =
        (Folder::empty(), [("model", &*offer.model_uuid), ("offer", &offer.uuid), ("user", "alice")]);
    offline.configure(&controller("prod", &scene.offerer, ""));
    let flags = claims.map(|(flag, value)| format!("--{flag}={value}"));
    let by_hand = offline
        .succeed(&["admit", fingerprint, "--print", "--controller=prod", &flags[0], &flags[1], &flags[2]])
        .await;
    let entry = |printed: &str| printed.split_once("[controllers.prod]").unwrap().1.to_owned();
    assert_eq!(entry(&folder.succeed(&["admit", fingerprint, "--print"]).await), entry(&by_hand));

    assert!(folder.succeed(&["admit", fingerprint]).await.contains("now admitted"));
    folder.edit(|config| config["controllers"]["prod"]["auth"] = "enforce".into());
    gateway.reload().await.unwrap();
    scene.watch_offer(&old["macaroon"]).await.unwrap();
    assert_eq!(gateway.status().await["controllers"][0]["traffic"]["unadmitted"], json!([]));
    assert!(folder.succeed(&["admit", fingerprint]).await.contains("already admitted"));
}

#[tokio::test]
async fn a_macaroon_that_is_only_observed_can_be_revoked_by_its_fingerprint() {
    let scene = Scene::start("auth = \"observe\"\nallow_from = [\"127.0.0.1\"]").await;
    let old = scene.offerer.consume_details(OFFER_URL, "alice").unwrap();
    scene.watch_offer(&old["macaroon"]).await.unwrap();
    let status = scene.gateway.status().await;
    let fingerprint = status["controllers"][0]["traffic"]["unadmitted"][0]["fingerprint"].as_str().unwrap();
    scene.gateway.folder.succeed(&["revoke", "--id", fingerprint]).await;
    scene.assert_watch_refused(&old["macaroon"]).await;
}
