//! The gateway renews macaroons, and says when the controller will not.

use crate::harness::*;

async fn metric(gateway: &Gateway, series: &str) -> u64 {
    let (_, text) = gateway.admin("/metrics").await;
    text.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok()).unwrap()
}

#[tokio::test]
async fn a_consumer_of_any_release_never_has_to_ask_for_a_discharge() {
    for release in [Release::V2_9, Release::V3_6, Release::V4_0] {
        let scene = Scene::start("").await;
        scene.offerer.edit(|world| world.release = release);
        let details = scene.grant().await;
        scene.offerer.expire_macaroons();
        let (_, relation) = relate(&scene.offerer, &scene.consumer, &details).await;
        let renewed = r#"cmr_gateway_renewals_total{controller="prod",result="renewed"}"#;
        let before = metric(&scene.gateway, renewed).await;

        scene.offerer.expire_macaroons();
        exchange(&scene.offerer, &relation, "after expiry").await;
        relation.publish_ingress(&["192.168.0.7/32"]).await.unwrap();
        assert_eq!(relation.read_egress().await.unwrap(), scene.offer().egress);
        assert!(before > 0 && metric(&scene.gateway, renewed).await > before);
        assert_eq!((scene.consumer.counts().discharges, scene.consumer.counts().restarts), (0, 0));
        assert_eq!(grant_in(&relation.macaroon()), grant_in(&details["macaroon"]));
    }
}

#[tokio::test]
async fn a_user_who_has_lost_access_is_named_until_it_is_back_and_is_no_outage() {
    for renew in ["renew = true", "renew = false"] {
        let scene = Scene::start(renew).await;
        let (macaroon, offer) = (scene.grant().await["macaroon"].take(), scene.offer());
        scene.offerer.expire_macaroons();
        scene.offerer.edit_offer("pg", |offer| offer.consumers.clear());
        assert!(scene.watch_offer(&macaroon).await.is_err());

        let detail = scene.gateway.refusal("discharge_refused").await["detail"].to_string();
        assert!(detail.contains("alice") && detail.contains("admin/db.pg"), "{detail}");
        let controller = scene.gateway.status().await["controllers"][0].take();
        let lost = &controller["traffic"]["lost_access"][0];
        assert_eq!((lost["user"].as_str(), lost["offer"].as_str()), (Some("alice"), Some(&*offer.uuid)));
        assert_eq!(controller["upstream"]["unreachable_total"], 0);
        assert_eq!(controller["traffic"]["discharge_failures_total"], 0);

        scene.offerer.edit_offer("pg", |edited| edited.consumers = offer.consumers.clone());
        scene.watch_offer(&macaroon).await.unwrap();
        let status = scene.gateway.status().await;
        assert_eq!(status["controllers"][0]["traffic"]["lost_access"], serde_json::json!([]));
    }
}

#[tokio::test]
async fn status_warns_of_a_controllers_clock_for_as_long_as_it_is_off() {
    let scene = Scene::start("").await;
    for (skew, warning) in [(600, Some("10 minutes ahead of")), (0, None)] {
        let mut macaroon = scene.grant().await["macaroon"].take();
        // A wrong signature earns a challenge, whatever the time.
        macaroon["s64"] = "A".repeat(43).into();
        scene.offerer.edit(|world| world.clock_ahead = std::time::Duration::from_secs(skew));
        scene.watch_offer(&macaroon).await.unwrap();
        let output = scene.gateway.folder.run(&["status"]).await;
        let warnings = output.stdout + &output.stderr;
        assert!(warning.map_or(!warnings.contains("clock"), |text| warnings.contains(text)), "{warnings}");
    }
}

#[tokio::test]
async fn a_discharger_in_trouble_takes_nobodys_access_and_fails_no_consumers_request() {
    for (renew, error, is_served) in [
        (true, "database is locked", false),
        (true, "permission denied", true),
        (false, "database is locked", true),
        (false, "permission denied", true),
    ] {
        let scene = Scene::start(&format!("renew = {renew}")).await;
        let macaroon = scene.grant().await["macaroon"].take();
        scene.offerer.expire_macaroons();
        // Once from each node.
        scene.offerer.edit(|world| world.discharge_errors = vec![error.to_owned(); 2]);
        let code = scene.watch_offer(&macaroon).await.err().map(|fault| fault.code);
        assert_eq!(code.as_deref(), (!is_served).then_some("try again"), "{renew}, {error}");

        let traffic = scene.gateway.status().await["controllers"][0]["traffic"].take();
        let counts = ["discharges_total", "discharge_failures_total", "renewals_refused_total"];
        assert_eq!(counts.map(|count| traffic[count].as_u64().unwrap()), [u64::from(!renew), 0, 0]);
        assert_eq!(traffic["lost_access"], serde_json::json!([]));
    }
}

#[tokio::test]
async fn a_user_without_access_costs_the_controller_few_discharges() {
    let scene = Scene::start("").await;
    let item = raw::offer_item(&scene.grant().await);
    scene.offerer.expire_macaroons();
    scene.offerer.edit_offer("pg", |offer| offer.consumers.clear());
    let connection = scene.connect().await;
    let call = || {
        connection.call_one("CrossModelRelations", "WatchOfferStatus", serde_json::json!({"args": [item]}))
    };
    for outcome in futures_util::future::join_all((0..300).map(|_| call())).await {
        assert_eq!(outcome.unwrap_err().code, Fault::DISCHARGE_REQUIRED);
    }
    // A grant's 16 shares, twice, at each of two nodes; and once more if the refusal is forgotten meanwhile.
    let asked = scene.offerer.history().refused_discharges;
    assert!(asked <= 2 * 64, "{asked}");
}
