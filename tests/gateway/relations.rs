//! Relations through the gateway, from the grant to the renewal of macaroons.

use serde_json::json;

use crate::harness::*;

const SECRET_VALUE: &str = "c2VjcmV0LXZhbHVl";

fn add_secret(scene: &Scene) -> String {
    let uri = format!("secret://{}/9m4e2mr0ui3e8a215n4g", scene.offer().model_uuid);
    let secret = Secret { revision: 3, data: [("password".into(), SECRET_VALUE.into())].into(), vault: None };
    scene.offerer.edit_offer("pg", |offer| _ = offer.secrets.insert(uri.clone(), secret.clone()));
    uri
}

#[tokio::test]
async fn data_passes_unchanged_in_every_release() {
    for release in [Release::V2_9, Release::V3_6, Release::V4_0] {
        let scene = Scene::start("").await;
        scene.offerer.edit(|world| world.release = release);
        let (_, relation) = scene.relate().await;
        exchange(&scene.offerer, &relation, &"<é & \"long\">\n".repeat(20_000)).await;
        assert_eq!(relation.view().data, scene.offer().data, "{release:?}");
        assert_eq!(scene.offerer.history().relations[relation.token()].user, "alice");
        assert_eq!(scene.consumer.counts(), Counts { logins: 1, ..Counts::default() }, "{release:?}");
        assert_eq!(scene.gateway.logged("refused"), [] as [serde_json::Value; 0]);
    }
}

#[tokio::test]
async fn the_consumer_never_learns_the_controllers_addresses_or_ca() {
    let scene = Scene::start("").await;
    let (saas, relation) = scene.relate().await;
    let asked = || scene.offerer.history().calls_named("CrossController.ControllerInfo").len();
    until("the updater", || asked() > 0).await;
    let before = asked();
    scene.offerer.edit(|world| world.addresses = vec![vec!["10.10.0.9:17070".into()]]);
    until("the updater to ask again", || asked() > before).await;

    let connection = scene.gateway.remote("prod").anonymous(None).await.unwrap();
    let info = connection.call_one("CrossController", "ControllerInfo", json!({})).await.unwrap();
    let ca = scene.gateway.folder.read("keys/ca.pem");
    assert_eq!(info, json!({"addresses": ["prod.test:17070"], "cacert": ca}));
    let servers = &connection.login_result()["servers"];
    assert_eq!((servers.as_array().unwrap().len(), &servers[0][0]["value"]), (1, &json!("prod.test")));
    exchange(&scene.offerer, &relation, "later").await;
    let stored = saas.controller().unwrap();
    assert_eq!((stored.ca_pem(), &*stored.addresses.concat()), (&*ca, "prod.test:17070"));
}

#[tokio::test]
async fn a_grant_outlives_every_macaroon_that_carries_it() {
    outlive_macaroons(true).await;
    outlive_macaroons(false).await;
}

async fn outlive_macaroons(renew: bool) {
    let scene = Scene::start(&format!("renew = {renew}")).await;
    let details = scene.grant().await;
    scene.offerer.expire_macaroons();
    let (_, relation) = relate(&scene.offerer, &scene.consumer, &details).await;
    for round in 0..3 {
        let before = scene.offerer.history().discharges;
        scene.offerer.expire_macaroons();
        exchange(&scene.offerer, &relation, &format!("round {round}")).await;
        assert!(scene.offerer.history().discharges > before);
        assert_eq!(
            scene.consumer.counts().discharges,
            if renew { 0 } else { scene.offerer.history().discharges }
        );
    }
    assert!(grant_in(&details["macaroon"]).is_some());
    assert_eq!(grant_in(&relation.macaroon()), grant_in(&details["macaroon"]));
    assert_eq!((scene.consumer.counts().restarts, relation.view().joins), (0, 1));
    assert_unharmed(&scene.consumer);
}

#[tokio::test]
async fn the_firewaller_renews_with_v1_and_v2_macaroons() {
    let scene = Scene::start("renew = false").await;
    let (_, relation) = scene.relate().await;
    scene.offerer.expire_macaroons();
    relation.publish_ingress(&["192.168.0.7/32"]).await.unwrap();
    assert_eq!(scene.offerer.history().relations[relation.token()].ingress, ["192.168.0.7/32"]);

    assert_eq!(relation.read_egress().await.unwrap(), scene.offer().egress);
    let calls = scene.offerer.history().calls_named("CrossModelRelations.WatchEgressAddressesForRelations");
    let is_stamped_v1: Vec<_> =
        calls.iter().map(|call| call.text.contains(r#""cid":"declared cmr-gateway-"#)).collect();
    assert_eq!(is_stamped_v1, [false, true]);
}

#[tokio::test]
async fn secrets_are_watched_and_read() {
    let scene = Scene::start("").await;
    let (_, relation) = scene.relate().await;
    let uri = add_secret(&scene);
    until("the revision", || relation.view().secrets.get(&uri) == Some(&3)).await;
    for _ in ["fresh", "expired"] {
        assert_eq!(relation.read_secret(&uri).await.unwrap()["content"]["data"]["password"], SECRET_VALUE);
        scene.offerer.expire_macaroons();
    }
    let foreign =
        relation.read_secret("secret://11111111-1111-4111-8111-111111111111/9m4e2mr0ui3e8a215n4g").await;
    assert_eq!(foreign.unwrap_err().code, Fault::UNAUTHORIZED);
}

#[tokio::test]
async fn an_outage_of_the_whole_controller_harms_nothing() {
    let scene = Scene::start("").await;
    let (saas, relation) = scene.relate().await;
    scene.offerer.stop_node(0).await;
    scene.offerer.stop_node(1).await;
    let is_unavailable =
        |status| matches!(status, SaasStatus::Error(fault) if fault.message.starts_with("HTTP 503"));
    until("a refused upgrade", || is_unavailable(saas.status())).await;

    scene.offerer.expire_macaroons();
    scene.offerer.start_node(1).unwrap();
    exchange(&scene.offerer, &relation, "back").await;
    assert_unharmed(&scene.consumer);
    assert_eq!(scene.consumer.counts().updaters_ended, 0);
}

#[tokio::test]
async fn the_controllers_own_verdicts_pass() {
    let scene = Scene::start("").await;
    let (saas, relation) = scene.relate().await;
    scene.offerer.edit_offer("pg", |offer| _ = offer.suspended.insert(relation.token().into()));
    until("the suspension", || relation.view().suspended).await;
    scene.offerer.edit(|world| world.offers.clear());
    until("the termination", || saas.status() == SaasStatus::Terminated).await;
}

#[tokio::test]
async fn no_secret_reaches_the_most_verbose_log_or_the_admin_routes() {
    let offerer = offerer(1);
    let folder = Folder::new(&controller("prod", &offerer, "user_logins = true")).await;
    let gateway = Gateway::start_in(folder, "trace").await;
    let scene = Scene { consumer: gateway.consumer(), offerer, gateway };

    let remote = scene.gateway.remote("prod");
    assert!(remote.user("alice", "mistyped-password").await.is_err());
    let form = json!({"form": {"user": "alice", "password": "alice-password"}});
    assert_eq!(remote.http("POST", "/auth/form", &form.to_string()).await.unwrap().0, 200);
    let details =
        remote.user("alice", "alice-password").await.unwrap().consume_details(OFFER_URL).await.unwrap();
    let (_, relation) = relate(&scene.offerer, &scene.consumer, &details).await;
    scene.offerer.expire_macaroons();
    exchange(&scene.offerer, &relation, "private-relation-value").await;
    relation.read_secret(&add_secret(&scene)).await.unwrap();
    let bare = scene.offerer.consume_details(OFFER_URL, "alice").unwrap();
    scene.watch_offer(&bare["macaroon"]).await.unwrap_err();
    scene.gateway.refusal("no_grant").await;

    let mut seen = json!(scene.gateway.log()).to_string() + &scene.gateway.status().await.to_string();
    for path in ["/", "/metrics"] {
        seen += &scene.gateway.admin(path).await.1;
    }
    let (grant, relation_macaroon) = (grant_in(&details["macaroon"]).unwrap(), relation.macaroon());
    let macaroons = [&details["macaroon"], &bare["macaroon"], &relation_macaroon];
    let signatures = macaroons.map(|macaroon| macaroon["s64"].as_str().unwrap());
    let tokens = [grant.rsplit('.').next().unwrap(), relation.token(), relation.application_token()];
    let values = ["alice-password", "mistyped-password", "private-relation-value", SECRET_VALUE, "caveat64"];
    for secret in [&signatures[..], &tokens, &values].concat() {
        assert!(!seen.contains(secret), "{secret} leaked");
    }
    assert!(seen.contains(&scene.offer().uuid), "the log and the status say nothing of the relation");
}

#[tokio::test]
async fn at_debug_level_a_connection_has_a_span_and_one_closing_line() {
    let offerer = offerer(1);
    let gateway = Gateway::start_in(Folder::new(&controller("prod", &offerer, "")).await, "debug").await;
    drop(gateway.remote("prod").anonymous(None).await.unwrap());
    gateway.admin("/metrics").await;
    let closed = |role: &str| {
        gateway.logged("connection closed").into_iter().filter(|line| line["span"]["role"] == role).count()
    };
    until("the closing lines", || closed("controller") > 0 && closed("admin") > 0).await;
    let relay = &gateway.logged("closing the relay")[0];
    assert!(relay["cause"] == "ConsumerLeft" && relay["span"]["peer"].is_string(), "{relay}");
    assert_eq!(closed("controller"), 1);
}
