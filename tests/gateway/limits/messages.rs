//! How large messages may be, and how many calls may wait.

use futures_util::future::select_all;
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio_tungstenite::tungstenite::Message;

use super::{TRY_AGAIN, assert_names, ping, soon};
use crate::harness::raw::{Raw, fragment, offer_item, request, watch_offer};
use crate::harness::*;

/// Clear of the ids that a connection chooses itself.
const ID: u64 = 1000;

fn ping_of_length(length: usize) -> String {
    let ping = request(ID, "Pinger", 1, "Ping", json!({}));
    " ".repeat(length - ping.len()) + &ping
}

impl Scene {
    pub(super) async fn raw(&self, details: Option<&Value>) -> Raw {
        let mut raw = Raw::login(&self.seen_from(2), &self.model_path()).await.unwrap();
        if let Some(details) = details {
            raw.show_grant(details).await.unwrap();
        }
        raw
    }
}

impl Raw {
    /// Begins a message of this length, and returns once the gateway has read it or closed.
    async fn hold(&mut self, length: usize) -> Result<(), String> {
        self.0.get_mut().write_all(&fragment(true, length)).await.unwrap();
        // Twice, because a pong can be queued before the books are done.
        for _ in 0..2 {
            self.0.send(Message::Ping(Default::default())).await.unwrap();
            if let Message::Close(frame) = soon(self.0.next()).await.unwrap().unwrap() {
                return Err(frame.unwrap().reason.to_string());
            }
        }
        Ok(())
    }

    async fn assert_largest_message(mut self, length: usize, key: &str) {
        self.0.send(Message::text(ping_of_length(length))).await.unwrap();
        let reply: Value =
            serde_json::from_slice(&self.0.next().await.unwrap().unwrap().into_data()).unwrap();
        assert_eq!(reply, json!({"request-id": ID, "response": {}}));

        // The header of the fragment with one byte too many is enough.
        self.hold(length).await.unwrap();
        self.0.get_mut().write_all(fragment(false, 1).split_last().unwrap().1).await.unwrap();
        let (code, reason) = soon(self.closed()).await;
        assert_eq!(code, 1011);
        assert_names(reason, key);
    }
}

#[tokio::test]
async fn max_message() {
    let scene = Scene::with_limits("max_message = 300000").await;
    scene.raw(Some(&scene.grant().await)).await.assert_largest_message(300_000, "max_message").await;
    scene.assert_refused("max_message", 1).await;
}

#[tokio::test]
async fn max_message_bounds_replies_too_and_harms_no_relation() {
    let scene = Scene::with_limits("max_message = 100000").await;
    let (saas, relation) = scene.relate().await;
    exchange(&scene.offerer, &relation, &"x".repeat(90_000)).await;
    scene.offerer.edit_offer("pg", |offer| offer.data.set("word", &"x".repeat(100_000)));
    let is_told = |fault: Fault| fault.code == TRY_AGAIN && fault.message.contains("limits.max_message;");
    until(
        "the consumer to be told",
        || matches!(saas.status(), SaasStatus::Error(fault) if is_told(fault.clone())),
    )
    .await;
    exchange(&scene.offerer, &relation, "short").await;
    assert_unharmed(&scene.consumer);
}

#[tokio::test]
async fn stranger_max_message() {
    let scene = Scene::with_limits("stranger_max_message = 70000").await;
    scene.raw(None).await.assert_largest_message(70_000, "stranger_max_message").await;
    let grantee = scene.grantee_from(2, &scene.grant().await).await;
    grantee.exchange(ID, ping_of_length(70_001)).await.unwrap();
    scene.assert_refused("stranger_max_message", 1).await;
}

#[tokio::test]
async fn max_buffered_gives_strangers_a_quarter_and_never_stops_a_small_call() {
    let scene = Scene::with_limits("max_message = 300000\nmax_buffered = 400000").await;
    let details = scene.grant().await;
    let mut grantee = scene.raw(Some(&details)).await;
    grantee.hold(300_000).await.unwrap();
    assert_names(scene.raw(None).await.hold(100_001).await.unwrap_err(), "max_buffered");
    let mut stranger = scene.raw(None).await;
    stranger.hold(99_000).await.unwrap();

    scene.raw(None).await.hold(16_000).await.unwrap();
    scene.assert_refused("max_buffered", 1).await;
}

#[tokio::test]
async fn max_buffered_closes_the_hoarder_and_counts_no_bare_header() {
    let scene = Scene::with_limits("max_message = 300000\nmax_buffered = 400000").await;
    let details = scene.grant().await;
    let mut hoarder = scene.raw(Some(&details)).await;
    hoarder.hold(300_000).await.unwrap();
    let mut claimants = Vec::new();
    for _ in 0..4 {
        let mut claimant = scene.raw(Some(&details)).await;
        claimant.0.get_mut().write_all(&fragment(true, 300_000)[..14]).await.unwrap();
        claimants.push(claimant);
    }
    scene.grantee_from(3, &details).await.exchange(ID, ping_of_length(200_000)).await.unwrap();
    let (code, reason) = soon(hoarder.closed()).await;
    assert_eq!(code, 1011);
    assert_names(reason, "max_buffered");
    scene.assert_refused("max_buffered", 1).await;
}

#[tokio::test]
async fn handshake_timeout_closes_a_stalled_message_but_not_an_idle_connection() {
    let scene = Scene::with_limits("handshake_timeout = '2s'").await;
    let details = scene.grant().await;
    let idle = scene.grantee_from(2, &details).await;
    idle.exchange(ID, ping_of_length(200_000)).await.unwrap();
    let mut stalled = scene.raw(Some(&details)).await;
    stalled.0.get_mut().write_all(&fragment(true, 100)).await.unwrap();
    let (code, reason) = soon(stalled.closed()).await;
    assert_eq!(code, 1011);
    assert_names(reason, "handshake_timeout");
    ping(&idle).await.unwrap();
    scene.assert_refused("handshake_timeout", 1).await;
}

/// Waits on every watcher, and returns the one refusal. The others still get their events.
async fn one_call_too_many(
    connection: &Connection,
    facade: &str,
    watchers: &[Value],
    wake: impl Fn(),
) -> Fault {
    let waiting = watchers.iter().map(|watcher| Box::pin(connection.next(facade, watcher)));
    let (refused, _, others) = soon(select_all(waiting)).await;
    wake();
    for outcome in soon(futures_util::future::join_all(others)).await {
        outcome.unwrap();
    }
    ping(connection).await.unwrap();
    let fault = refused.unwrap_err();
    assert_eq!(fault.code, TRY_AGAIN);
    fault
}

#[tokio::test]
async fn max_calls_in_flight() {
    let scene = Scene::with_limits("max_calls_in_flight = 20").await;
    let (details, connection) = (scene.grant().await, scene.connect().await);
    let mut watchers = Vec::new();
    for _ in 0..21 {
        let mut watcher = connection.call_renewing("WatchOfferStatus", offer_item(&details)).await.unwrap();
        watchers.push(watcher["watcher-id"].take());
    }
    let wake = || scene.offerer.edit_offer("pg", |offer| offer.status = "blocked".into());
    let fault = one_call_too_many(&connection, "OfferStatusWatcher", &watchers, wake).await;
    assert_names(fault, "max_calls_in_flight");
    scene.assert_refused("max_calls_in_flight", 1).await;
}

#[tokio::test]
async fn a_stranger_has_sixteen_calls_in_flight() {
    let scene = Scene::start("").await;
    let connection = scene.seen_from(2).anonymous(None).await.unwrap();
    let mut watchers = Vec::new();
    for _ in 0..17 {
        let mut watcher =
            connection.call_one("CrossController", "WatchControllerInfo", json!({})).await.unwrap();
        watchers.push(watcher["NotifyWatcherId"].take());
    }
    let wake = || {
        let advertise = toml_edit::Array::from_iter(["prod.test:17070", "more.test:17070"]);
        scene
            .gateway
            .folder
            .edit(|config| config["controllers"]["prod"]["advertise"] = toml_edit::value(advertise));
        scene.gateway.signal(rustix::process::Signal::HUP);
    };
    let fault = one_call_too_many(&connection, "NotifyWatcher", &watchers, wake).await;
    assert!(fault.message.contains("at most 16 calls"), "{fault}");
    scene.assert_refused("stranger_calls_in_flight", 1).await;
}

#[tokio::test]
async fn json_is_at_most_64_deep() {
    let scene = Scene::start("").await;
    // The envelope and its parameters are two levels.
    let nested = |depth| {
        let value = (2..depth).fold(json!(0), |inner, _| json!([inner]));
        request(ID, "Pinger", 1, "Ping", json!({"nested": value}))
    };
    scene.connect().await.exchange(ID, nested(64)).await.unwrap();
    let mut raw = scene.raw(None).await;
    raw.0.send(Message::text(nested(65))).await.unwrap();
    let (code, reason) = soon(raw.closed()).await;
    assert!(code == 1011 && reason.contains("more than 64 deep"), "{code} {reason}");
    scene.assert_refused("malformed", 1).await;
}

#[tokio::test]
async fn items_macaroons_and_caveats_are_bounded() {
    let scene = Scene::start("").await;
    let details = scene.grant().await;
    let connection = scene.grantee_from(2, &details).await;
    let with = |macaroons: Vec<Value>| {
        let mut item = offer_item(&details);
        item["macaroons"] = macaroons.into();
        json!([item])
    };
    let items = |count| json!(vec![offer_item(&details); count]);
    let macaroons = |count| with(vec![details["macaroon"].clone(); count]);
    let caveats = |count| {
        let mut macaroon = Macaroon::from_json(&details["macaroon"]).unwrap();
        for _ in details["macaroon"]["c"].as_array().unwrap().len()..count {
            macaroon.add_condition("declared username alice");
        }
        with(vec![macaroon.to_json()])
    };
    for (last, next, bound) in [
        (items(256), items(257), "256 items"),
        (macaroons(16), macaroons(17), "16 macaroons"),
        (caveats(64), caveats(65), "64 caveats"),
    ] {
        connection.exchange(ID, watch_offer(ID, last)).await.unwrap();
        let fault = connection.exchange(ID, watch_offer(ID, next)).await.unwrap_err();
        assert!(fault.code == Fault::UNAUTHORIZED && fault.message.contains(bound), "{fault:?}");
    }
    scene.assert_refused("malformed", 3).await;
}
