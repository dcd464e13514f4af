//! How many connections there may be, and for how long.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{assert_names, ping, soon};
use crate::harness::raw::Raw;
use crate::harness::*;

#[tokio::test]
async fn max_connections_evicts_a_stranger_and_otherwise_refuses() {
    let scene = Scene::with_limits("max_connections = 2").await;
    let details = scene.grant().await;
    let first = scene.grantee_from(2, &details).await;
    let mut stranger = Raw::login(&scene.seen_from(3), "/api").await.unwrap();
    assert!(scene.gateway.refusal_counts().await.is_empty());

    let second = scene.grantee_from(4, &details).await;
    let (code, reason) = soon(stranger.closed()).await;
    assert_eq!(code, 1011);
    assert_names(reason, "max_connections");

    assert!(soon(scene.seen_from(5).tls()).await.is_err());
    scene.assert_refused("max_connections", 2).await;
    ping(&first).await.and(ping(&second).await).unwrap();
}

#[tokio::test]
async fn max_connections_per_source() {
    let scene = Scene::with_limits("max_connections_per_source = 2").await;
    let _held = (scene.stranger_from(2).await.unwrap(), scene.stranger_from(2).await.unwrap());
    assert!(soon(scene.seen_from(2).tls()).await.is_err());
    scene.stranger_from(3).await.unwrap();
    scene.assert_refused("max_connections_per_source", 1).await;
    assert_eq!(scene.gateway.refusal("max_connections_per_source").await["source"], "127.0.0.2");
}

#[tokio::test]
async fn an_ipv6_source_is_a_whole_64() {
    let limit = "proxy_protocol_from = [\"127.0.0.1/32\"]\n[limits]\nmax_connections_per_source = 1";
    let scene = Scene::start(limit).await;
    let mut held = Vec::new();
    for caller in ["2001:db8:0:1::1", "2001:db8:0:2::1", "2001:db8:0:1:ffff::2"] {
        let mut tcp = scene.seen_from(1).tcp().await.unwrap();
        tcp.write_all(format!("PROXY TCP6 {caller} 2001:db8::1 1000 17070\r\n").as_bytes()).await.unwrap();
        held.push(tcp);
    }
    scene.assert_refused("max_connections_per_source", 1).await;
    let line = scene.gateway.refusal("max_connections_per_source").await;
    assert!(line["source"].as_str().unwrap().starts_with("2001:db8:0:1:"), "{line}");
}

#[tokio::test]
async fn max_strangers_evicts_the_oldest_and_does_not_count_grantees() {
    let scene = Scene::with_limits("max_strangers = 2").await;
    let grantee = scene.grantee_from(2, &scene.grant().await).await;
    let mut oldest = Raw::login(&scene.seen_from(3), "/api").await.unwrap();
    let _in_its_handshake = scene.seen_from(4).tls().await.unwrap();
    assert!(scene.gateway.refusal_counts().await.is_empty());

    scene.stranger_from(5).await.unwrap();
    assert_names(soon(oldest.closed()).await.1, "max_strangers");
    scene.assert_refused("max_strangers", 1).await;
    ping(&grantee).await.unwrap();
}

#[tokio::test]
async fn max_strangers_per_source_until_one_shows_a_grant() {
    let scene = Scene::with_limits("max_strangers_per_source = 2").await;
    let details = scene.grant().await;
    let held = [scene.stranger_from(2).await.unwrap(), scene.stranger_from(2).await.unwrap()];
    let fault = soon(scene.stranger_from(2)).await.err().unwrap();
    assert!(fault.message.starts_with("HTTP 503"), "{fault}");
    scene.stranger_from(3).await.unwrap();

    // A discharge must not be turned away with the strangers.
    scene.offerer.expire_macaroons();
    held[0].call_renewing("WatchOfferStatus", raw::offer_item(&details)).await.unwrap();
    scene.stranger_from(2).await.unwrap();
    scene.assert_refused("max_strangers_per_source", 1).await;
    assert_names(
        &scene.gateway.refusal("max_strangers_per_source").await["detail"],
        "max_strangers_per_source",
    );
}

#[tokio::test]
async fn handshake_timeout_covers_every_step_up_to_the_login() {
    let scene = Scene::with_limits("handshake_timeout = \"3s\"").await;
    let (remote, start) = (scene.seen_from(2), Instant::now());
    let logged_in = scene.stranger_from(2).await.unwrap();
    let mut silent = remote.tcp().await.unwrap();
    let (mut half_a_head, mut half_a_body) = (remote.tls().await.unwrap(), remote.tls().await.unwrap());
    half_a_head.write_all(b"GET /api HTTP/1.1\r\n").await.unwrap();
    let request = b"POST /offeraccess/discharge HTTP/1.1\r\nHost: prod.test\r\nContent-Length: 9\r\n\r\nid";
    half_a_body.write_all(request).await.unwrap();
    let upgraded = remote.open("/api").await.unwrap();

    assert_eq!(soon(silent.read(&mut [0])).await.unwrap(), 0);
    assert!(start.elapsed() >= Duration::from_secs(3));
    assert_eq!(soon(half_a_head.read(&mut [0])).await.unwrap_or(0), 0);
    let mut answer = String::new();
    soon(half_a_body.read_to_string(&mut answer)).await.unwrap();
    assert_names(answer, "handshake_timeout");
    assert_eq!(soon(upgraded.closed()).await, 1011);
    scene.assert_refused("handshake_timeout", 4).await;
    ping(&logged_in).await.unwrap();
}

#[tokio::test]
async fn stranger_timeout_spares_grantees_and_the_address_updater() {
    let scene = Scene::with_limits("stranger_timeout = \"2s\"").await;
    let grantee = scene.grantee_from(2, &scene.grant().await).await;
    let updater = scene.seen_from(2).anonymous(None).await.unwrap();
    let start = Instant::now();
    let mut stranger = Raw::login(&scene.seen_from(2), &scene.model_path()).await.unwrap();
    assert_names(soon(stranger.closed()).await.1, "stranger_timeout");
    assert!(start.elapsed() >= Duration::from_secs(2));
    scene.assert_refused("stranger_timeout", 1).await;
    ping(&grantee).await.and(ping(&updater).await).unwrap();
}

#[tokio::test]
async fn drain_timeout_ends_a_wait_for_a_discharge_that_cannot_finish() {
    let mut scene = Scene::with_limits("drain_timeout = \"2s\"\nhandshake_timeout = \"1m\"").await;
    let mut unfinished = scene.seen_from(2).tls().await.unwrap();
    let head = "POST /offeraccess/discharge HTTP/1.1\r\nHost: prod.test\r\nContent-Length: 9\r\nExpect: 100-continue";
    unfinished.write_all(format!("{head}\r\n\r\n").as_bytes()).await.unwrap();
    assert_eq!(soon(unfinished.read_u8()).await.unwrap(), b'H');

    let start = Instant::now();
    scene.gateway.signal(Signal::TERM);
    assert!(soon(scene.gateway.process.wait()).await.unwrap().success());
    assert!(start.elapsed() >= Duration::from_secs(2));
    let names_it = |line: &serde_json::Value| line["message"].to_string().contains("limits.drain_timeout");
    until("the warning", || scene.gateway.log().iter().any(names_it)).await;
}
