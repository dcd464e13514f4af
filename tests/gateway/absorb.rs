//! Logins that the gateway answers by itself, and what becomes of them when the controller changes.

use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

const TRY_AGAIN: &str = "try again";

/// A healthy controller whose model the gateway has seen, and an offer file.
async fn remembering(extra: &str) -> (Scene, Value) {
    let scene = Scene::start(extra).await;
    scene.gateway.await_route("/readyz/prod", 200).await;
    let details = scene.grant().await;
    scene.connect().await;
    (scene, details)
}

fn calls_on_models(scene: &Scene) -> Vec<String> {
    let history = scene.offerer.history();
    let calls = history.calls.iter().filter(|call| call.path.starts_with("/model/"));
    calls.map(|call| call.name.clone()).collect()
}

async fn dials(scene: &Scene) -> Value {
    scene.gateway.status().await["controllers"][0]["upstream"]["opened_total"].take()
}

async fn ping(connection: &Connection) -> Result<Value, Fault> {
    connection.call("Pinger", "Ping", json!({})).await
}

async fn watch_offer(connection: &Connection, details: &Value) -> Result<Value, Fault> {
    connection.call_renewing("WatchOfferStatus", raw::offer_item(details)).await
}

async fn assert_sent_away(connection: &Connection, details: &Value) {
    assert_eq!(watch_offer(connection, details).await.unwrap_err().code, TRY_AGAIN);
    assert_eq!(connection.closed().await, 1011);
}

#[tokio::test]
async fn callers_with_no_grant_cost_one_login_between_them() {
    let scene = Scene::start("").await;
    scene.gateway.await_route("/readyz/prod", 200).await;
    let bare = scene.offerer.consume_details(OFFER_URL, "alice").unwrap();
    // With no deadline, because ten handshakes at once can take a busy machine more than a consumer's 2 s.
    let log_in = async |_| {
        let path = format!("/model/{}/api", scene.offer().model_uuid);
        let connection = scene.gateway.remote("prod").open(&path).await.unwrap();
        connection.login("user-jujuanonymous", "", Value::Null).await.unwrap();
        connection
    };
    let connections = join_all((0..10).map(log_in)).await;
    for connection in &connections {
        ping(connection).await.unwrap();
        watch_offer(connection, &bare).await.unwrap_err();
        connection.call("StringsWatcher", "Stop", json!({})).await.unwrap_err();
    }
    assert_eq!((calls_on_models(&scene), dials(&scene).await), (vec!["Admin.Login".into()], json!(1)));

    // The controller gets the consumer's own Login, and from then on its pings.
    watch_offer(&connections[0], &scene.grant().await).await.unwrap();
    ping(&connections[0]).await.unwrap();
    assert_eq!(
        calls_on_models(&scene)[1..],
        ["Admin.Login", "CrossModelRelations.WatchOfferStatus", "Pinger.Ping"]
    );
    assert!(scene.offerer.history().calls_named("Admin.Login").iter().any(|it| it.text.contains("3.6.0")));
}

#[tokio::test]
async fn only_the_controller_says_that_a_model_is_gone() {
    let (scene, details) = remembering("").await;
    scene.offerer.edit(|world| world.models.truncate(1));
    assert_sent_away(&scene.connect().await, &details).await;
    scene.gateway.refusal("login_changed").await;
    let again = scene.gateway.remote("prod").anonymous(Some(&scene.offer().model_uuid)).await;
    assert_eq!(again.err().unwrap().code, "model not found");
    assert_eq!(calls_on_models(&scene), ["Admin.Login"; 3]);
}

#[tokio::test]
async fn a_login_from_before_an_upgrade_costs_one_reconnect() {
    let (scene, details) = remembering("").await;
    let early = scene.connect().await;
    scene.offerer.edit(|world| world.release = Release::V4_0);
    assert_sent_away(&early, &details).await;
    let late = scene.connect().await;
    assert_eq!(late.login_result()["server-version"], "4.0.15");
    watch_offer(&late, &details).await.unwrap();
}

#[tokio::test]
async fn an_upgrade_that_health_checks_have_seen_costs_none() {
    let (scene, details) = remembering("[health]\ninterval = '50ms'").await;
    scene.offerer.edit(|world| world.release = Release::V4_0);
    let is_seen = |status: &Value| !status["controllers"][0]["upstream"].to_string().contains("3.6.28");
    scene.gateway.await_status("the new version", is_seen).await;
    watch_offer(&scene.connect().await, &details).await.unwrap();
}

#[tokio::test]
async fn a_controller_that_goes_down_ends_local_connections_at_their_next_call() {
    let (scene, details) = remembering("[health]\ninterval = '50ms'").await;
    let (calling, pinging) = (scene.connect().await, scene.connect().await);
    tokio::join!(scene.offerer.stop_node(0), scene.offerer.stop_node(1));
    scene.gateway.await_route("/readyz/prod", 503).await;
    assert_sent_away(&calling, &details).await;
    ping(&pinging).await.unwrap_err();
    assert_eq!(pinging.closed().await, 1011);
    let refused = scene.gateway.remote("prod").open("/api").await.err().unwrap();
    assert!(refused.message.starts_with("HTTP 503"), "{refused}");
}

#[tokio::test]
async fn a_local_connection_outlives_the_node_that_its_login_came_from() {
    let (scene, details) = remembering("").await;
    let connection = scene.connect().await;
    let node = scene.offerer.history().calls.iter().find(|call| call.path != "/api").unwrap().node;
    scene.offerer.stop_node(node).await;
    watch_offer(&connection, &details).await.unwrap();
}

#[tokio::test]
async fn a_reload_and_a_drain_reach_local_connections() {
    let (scene, _) = remembering("").await;
    let from = async |host| {
        scene.gateway.remote("prod").calling_from([127, 0, 0, host].into()).anonymous(None).await.unwrap()
    };
    let (barred, kept) = (from(2).await, from(3).await);
    scene.gateway.folder.configure(&controller("prod", &scene.offerer, "allow_from = ['127.0.0.3']"));
    scene.gateway.reload().await.unwrap();
    assert_eq!(barred.closed().await, 1011);
    ping(&kept).await.unwrap();
    scene.gateway.signal(Signal::TERM);
    assert_eq!(kept.closed().await, 1011);
}
