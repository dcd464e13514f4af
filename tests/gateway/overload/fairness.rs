//! What one caller costs the others: a stranger's share of a core, and the delay beside a large message.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::join_all;
use serde_json::json;
use tokio::io::{AsyncWriteExt, copy, sink, split};
use tokio::time::{sleep, timeout};

use super::crowd;
use crate::harness::raw::{Raw, fragment, request};
use crate::harness::*;

/// Measured from the first byte, so the unthrottled start of each connection counts.
const FLOOD: Duration = Duration::from_secs(7);

/// A whole text frame whose mask is zero.
fn frame(text: &str) -> Vec<u8> {
    let mut frame = fragment(true, text.len());
    frame[0] |= 0x80;
    frame[14..].copy_from_slice(text.as_bytes());
    frame
}

/// Of all the threads of the process, in user and kernel mode.
fn cpu_time(gateway: &Gateway) -> Duration {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", gateway.process.id().unwrap())).unwrap();
    let ticks = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(2);
    Duration::from_millis(10 * ticks.map(|field| field.parse::<u64>().unwrap()).sum::<u64>())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/system/overload/run"]
async fn a_strangers_share_of_a_core() {
    let keys: String = (0..127).map(|n| format!(r#","{}{n:03}":0"#, "A".repeat(2000))).collect();
    for (kind, bytes) in [
        ("large refused calls", frame(&format!(r#"{{"request-id":9{keys}}}"#))),
        ("tiny refused calls", frame(r#"{"request-id":9}"#).repeat(2000)),
        ("pings", [0x89, 0x80, 0, 0, 0, 0].repeat(10_000)),
    ] {
        for connections in [4, 200] {
            let scene = Scene::start("").await;
            let (details, remote) = (scene.grant().await, scene.gateway.remote("prod"));
            let strangers = crowd(connections, async |_| Raw::login(&remote, "/api").await).await;
            assert_eq!(strangers.len(), connections as usize);
            let floods = join_all(strangers.into_iter().map(async |mut raw| {
                let (mut answers, mut calls) = split(raw.0.get_mut());
                let send = async { while calls.write_all(&bytes).await.is_ok() {} };
                let mut nowhere = sink();
                tokio::join!(send, copy(&mut answers, &mut nowhere))
            }));
            // From the floods' own address.
            let consumer = async {
                sleep(FLOOD * 2 / 3).await;
                scene.watch_offer(&details["macaroon"]).await.unwrap();
                true
            };
            let (before, start) = (cpu_time(&scene.gateway), Instant::now());
            let (flooded, served) = tokio::join!(timeout(FLOOD, floods), timeout(FLOOD, consumer));
            let share = (cpu_time(&scene.gateway) - before).div_duration_f64(start.elapsed());
            println!("figures: {kind} on {connections} connections: {:.0}% of a core", share * 100.0);
            assert!(flooded.is_err() && served.is_ok() && share <= 0.25);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/system/overload/run"]
async fn the_delay_beside_large_messages() {
    // The simulator answers no health check while it parses such a message.
    let scene = Scene::start("[health]\ninterval = '10m'\ntimeout = '5m'").await;
    let details = scene.grant().await;
    let path = format!("/model/{}/api", scene.offer().model_uuid);
    // Units are the costliest thing to inspect. More senders than cores would hold every runtime thread.
    let item = json!({"macaroons": [details["macaroon"]], "changed-units": "UNITS"});
    let unit = r#"{"unit-id":1,"settings":{"key":"value"}}"#;
    let call = request(9, "CrossModelRelations", 3, "PublishRelationChanges", json!({"changes": [item]}))
        .replace(r#""UNITS""#, &format!("[{}]", vec![unit; (30 << 20) / (unit.len() + 1)].join(",")));
    let bytes = Arc::new(frame(&call));
    let mut senders = Vec::new();
    for _ in 0..2 {
        let mut raw = Raw::login(&scene.gateway.remote("prod"), &path).await.unwrap();
        raw.show_grant(&details).await.unwrap();
        senders.push(raw);
    }

    let (is_over, remote) = (Arc::new(AtomicBool::new(false)), scene.gateway.remote("prod"));
    let (has_begun, begun) = tokio::sync::oneshot::channel();
    let must_stop = is_over.clone();
    // The gateway answers pings itself. With a runtime of their own, the simulator's work is left out.
    let pinging = async move {
        let mut bystander = Raw::login(&remote, &path).await.unwrap();
        bystander.show_grant(&details).await.unwrap();
        has_begun.send(()).unwrap();
        let mut slowest = Duration::ZERO;
        while !must_stop.load(Relaxed) {
            let start = Instant::now();
            bystander.0.get_mut().write_all(&[0x89, 0x80, 0, 0, 0, 0]).await.unwrap();
            let answer = bystander.0.next().await.unwrap().unwrap();
            assert!(answer.is_pong(), "{answer:?}");
            slowest = slowest.max(start.elapsed());
            sleep(Duration::from_millis(1)).await;
        }
        slowest
    };
    let pinger = std::thread::spawn(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(pinging)
    });
    begun.await.unwrap();
    let sent = senders.into_iter().map(|mut raw| {
        let bytes = bytes.clone();
        tokio::spawn(async move {
            raw.0.get_mut().write_all(&bytes).await.unwrap();
            raw.0.get_mut().flush().await.unwrap();
            assert!(raw.0.next().await.unwrap().unwrap().is_text());
        })
    });
    join_all(sent).await.into_iter().for_each(Result::unwrap);
    is_over.store(true, Relaxed);
    let slowest = pinger.join().unwrap();
    println!("figures: the slowest answer beside two messages of 30 MiB: {slowest:.0?}");
    assert_eq!(scene.gateway.refusal_counts().await, [].into());
    assert!(slowest <= Duration::from_millis(100));
}
