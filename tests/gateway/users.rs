//! What `juju consume` and `juju find-offers` do through a gateway with `user_logins`.

use serde_json::json;

use crate::harness::*;

#[tokio::test]
async fn consume_details_name_the_gateway_and_carry_a_grant() {
    let scene = Scene::start("user_logins = true").await;
    let remote = scene.gateway.remote("prod");
    assert_eq!(remote.user("alice", "wrong").await.err().unwrap().code, Fault::UNAUTHORIZED);
    let outsider = remote.user("bob", "bob-password").await.unwrap();
    assert_eq!(outsider.consume_details(OFFER_URL).await.unwrap_err().code, Fault::NOT_FOUND);

    let details =
        remote.user("alice", "alice-password").await.unwrap().consume_details(OFFER_URL).await.unwrap();
    assert_eq!(details["external-controller"]["addrs"], json!(["prod.test:17070"]));
    assert_eq!(details["external-controller"]["ca-cert"], remote.ca_pem());
    relate(&scene.offerer, &scene.consumer, &details).await;
}

#[tokio::test]
async fn a_user_with_no_stored_password_logs_in_by_the_form() {
    let scene = Scene::start("user_logins = true").await;
    let remote = scene.gateway.remote("prod");
    let connection = remote.open("/api").await.unwrap();
    let challenge =
        connection.login("user-alice", "", json!(null)).await.unwrap()["bakery-discharge-required"].take();
    assert_eq!(connection.consume_details(OFFER_URL).await.unwrap_err().code, Fault::UNAUTHORIZED);

    let interaction = connection.discharge(&challenge, None).await.unwrap_err();
    let url = interaction.info["InteractionMethods"]["juju_userpass"]["url"].as_str().unwrap();
    let form = |password| json!({"form": {"user": "alice", "password": password}}).to_string();
    assert_eq!(remote.http("POST", url, &form("wrong")).await.unwrap().0, 401);
    let (_, body) = remote.http("POST", url, &form("alice-password")).await.unwrap();
    let body: serde_json::Value = serde_json::from_str(&body).unwrap();
    let cookie = connection.discharge(&challenge, body["token"]["value"].as_str()).await.unwrap();

    connection.login("user-alice", "", json!([cookie])).await.unwrap();
    assert!(grant_in(&connection.consume_details(OFFER_URL).await.unwrap()["macaroon"]).is_some());
    assert_eq!(scene.gateway.status().await["controllers"][0]["traffic"]["discharges_total"], 0);
}

#[tokio::test]
async fn offers_are_listed_without_subnets_and_nothing_can_be_written() {
    let scene = Scene::start("user_logins = true").await;
    scene.offerer.edit(|world| {
        world.release = Release::V2_9;
        world.spaces = vec![Space { name: "ha".into(), cidrs: vec!["10.10.0.0/24".into()] }];
    });
    scene.relate().await.1.publish_ingress(&["10.10.0.7/32"]).await.unwrap();
    let direct = Remote::at(scene.offerer.address(0), scene.offerer.ca_pem()).unwrap();
    let direct = direct.user("admin", "admin-password").await.unwrap();
    let admin = scene.gateway.remote("prod").user("admin", "admin-password").await.unwrap();
    for (method, params) in [
        ("FindApplicationOffers", json!({"Filters": []})),
        ("ListApplicationOffers", json!({"Filters": [{"model-name": "db"}]})),
        ("ApplicationOffers", json!({"offer-urls": [OFFER_URL]})),
        ("GetConsumeDetails", json!({"offer-urls": {"offer-urls": [OFFER_URL], "bakery-version": 3}})),
    ] {
        let original = direct.call("ApplicationOffers", method, params.clone()).await.unwrap().to_string();
        let passed = admin.call("ApplicationOffers", method, params).await.unwrap().to_string();
        assert!(original.contains("10.10.0.0/24"), "{method}");
        assert!(passed.contains(&scene.offer().uuid) && !passed.contains("10.10.0."), "{method}: {passed}");
    }
    for (facade, method) in [("ApplicationOffers", "DestroyOffers"), ("Controller", "ControllerConfig")] {
        assert_eq!(admin.call(facade, method, json!({})).await.unwrap_err().code, Fault::UNAUTHORIZED);
        assert!(scene.offerer.history().calls_named(&format!("{facade}.{method}")).is_empty());
    }
}
