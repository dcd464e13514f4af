//! Messages that are large, yet within the limits.

use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::io::{AsyncWriteExt, Interest};
use tokio_tungstenite::tungstenite::Message;

use super::soon;
use crate::harness::raw::{offer_item, request, watch_offer};
use crate::harness::*;

#[tokio::test]
async fn a_message_may_take_most_of_max_buffered() {
    let scene = Scene::with_limits("max_message = '3MiB'\nmax_buffered = '3MiB'").await;
    let (_saas, relation) = scene.relate().await;
    let word = "x".repeat(2200 << 10);
    relation.edit(|data| data.set("word", &word));
    let arrived = |joined: &Joined| joined.data.get("word") == Some(&word);
    until("the data", || scene.offerer.history().relations.get(relation.token()).is_some_and(arrived)).await;
    assert_eq!(scene.gateway.refusal_counts().await, [].into());
}

#[tokio::test]
async fn calls_behind_a_large_one_keep_their_order() {
    let scene = Scene::start("").await;
    let mut raw = scene.raw(Some(&scene.grant().await)).await;
    for (id, padding) in (10..).zip([1 << 20, 0, 0, 600_000, 1 << 20, 0]) {
        let refused = " ".repeat(padding) + &request(id, "Client", 6, "FullStatus", json!({}));
        raw.0.feed(Message::text(refused)).await.unwrap();
    }
    raw.0.flush().await.unwrap();
    for id in 10..16 {
        let reply = soon(raw.0.next()).await.unwrap().unwrap().into_data();
        assert_eq!(serde_json::from_slice::<Value>(&reply).unwrap()["request-id"], id);
    }
}

#[tokio::test]
async fn ten_thousand_units_pass_both_ways_and_log_a_few_lines() {
    let scene = Scene::start("").await;
    let mut crowd = Data::default();
    for unit in 0..10_000 {
        crowd.set_unit(unit, "ingress-address", &format!("10.1.{}.{}", unit / 250, unit % 250));
        (1..25).for_each(|key| crowd.set_unit(unit, &format!("key-{key}"), "v"));
    }
    scene.offerer.edit_offer("pg", |offer| offer.data = crowd.clone());
    let saas = scene.consumer.consume(&scene.grant().await).unwrap();
    let relation = saas.relate(crowd);
    until("the first event", || relation.view().data.units.len() == 10_000).await;
    let arrived = |joined: &Joined| joined.data.units.len() == 10_000;
    until("the units", || scene.offerer.history().relations.get(relation.token()).is_some_and(arrived)).await;
    assert_eq!(scene.gateway.refusal_counts().await, [].into());
    let lines = scene.gateway.logged("new finding; see `status`").len();
    assert!((1..50).contains(&lines), "{lines}");
}

/// To Juju an orderly end with no close frame means "finished".
#[tokio::test]
async fn a_consumer_too_slow_for_its_close_frame_is_reset() {
    let scene = Scene::start("").await;
    let details = scene.grant().await;
    let mut raw = scene.raw(Some(&details)).await;
    socket2::SockRef::from(raw.0.get_ref().get_ref().0).set_recv_buffer_size(64 << 10).unwrap();
    scene.offerer.edit_offer("pg", |offer| offer.status = "x".repeat(2 << 20));
    raw.0.send(Message::text(watch_offer(3, json!([offer_item(&details)])))).await.unwrap();
    while soon(raw.0.get_ref().get_ref().0.peek(&mut [0; 8192])).await.unwrap() < 8192 {
        tokio::task::yield_now().await;
    }

    let unmasked = [0x81, 0];
    raw.0.get_mut().write_all(&unmasked).await.unwrap();
    let socket = raw.0.get_ref().get_ref().0;
    soon(socket.ready(Interest::ERROR)).await.unwrap();
    assert_eq!(socket.take_error().unwrap().unwrap().kind(), std::io::ErrorKind::ConnectionReset);
}
