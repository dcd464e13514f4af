//! Bounded floods against a gateway with default limits, in a container with 1 GiB of memory.
//! `tests/system/overload/run` makes the image and the private network, and runs these one at a time.

mod fairness;
mod fixture;
mod links;

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use futures_util::{SinkExt, StreamExt, stream};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};
use tokio_tungstenite::tungstenite::Message;

use self::fixture::{FloodFixture, OPEN_FILES};
use crate::harness::raw::{Raw, fragment, offer_item, request, watch_offer};
use crate::harness::*;

/// Runs `count` callers, 32 at a time, and keeps what those that got through hold open.
async fn crowd<T, F>(count: u32, caller: impl Fn(u32) -> F) -> Vec<T>
where
    F: Future<Output = anyhow::Result<T>>,
{
    let callers = stream::iter(0..count).map(|number| timeout(Duration::from_secs(20), caller(number)));
    callers.buffer_unordered(32).filter_map(async |outcome| outcome.ok()?.ok()).collect().await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/system/overload/run"]
async fn slow_handshakes() {
    let fixture = &FloodFixture::start(OPEN_FILES).await;
    // The largest ClientHello that TLS libraries take, but for its end.
    let hello = [&[1, 0, 0xff, 0xf0][..], &[0; 65_000]].concat();
    let record = |part: &[u8]| [&[22, 3, 1][..], &(part.len() as u16).to_be_bytes(), part].concat();
    let hello = &hello.chunks(16_384).flat_map(record).collect::<Vec<_>>();
    let load = crowd(12_000, async |number| {
        let mut tcp = fixture.seen_from(number).tcp().await?;
        tcp.write_all(hello).await?;
        Ok(tcp)
    });
    fixture.endure(load, &["max_strangers", "handshake_timeout"]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/system/overload/run"]
async fn endless_fragments() {
    let fixture = &FloodFixture::start(OPEN_FILES).await;
    let send = async |number, details: Option<&Value>, length, count| {
        let mut raw = Raw::login(&fixture.seen_from(number), &fixture.model_path).await?;
        if let Some(details) = details {
            raw.show_grant(details).await?;
        }
        raw.0.get_mut().write_all(&fragment(true, length)).await?;
        let more = fragment(false, length);
        for _ in 1..count {
            raw.0.get_mut().write_all(&more).await?;
        }
        raw.0.get_mut().flush().await?;
        Ok(raw)
    };
    let load = async {
        let unending = crowd(4, |number| send(number, Some(&fixture.details), 1 << 20, 64)).await;
        let strangers = crowd(800, |number| send(number, None, 64 << 10, 4)).await;
        let grantees = crowd(40, |number| send(number, Some(&fixture.details), 1 << 20, 32)).await;
        (unending, strangers, grantees)
    };
    fixture.endure(load, &["max_buffered"]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/system/overload/run"]
async fn readers_that_never_read() {
    const ANY_ID: u64 = 987_654_321_987;
    let fixture = &FloodFixture::start(OPEN_FILES).await;
    // All log in first, or the floods would keep this process from finishing its own handshakes.
    let log_in = async |number| Raw::login(&fixture.seen_from(number), &fixture.model_path).await;
    let (strangers, mut grantees) = (crowd(96, log_in).await, crowd(3, log_in).await);
    assert_eq!((strangers.len(), grantees.len()), (96, 3));
    // A grant of their own, because renewals are shared between grants and not within one.
    let details = &fixture.gateway.folder.grant("prod", OFFER_URL, &[]).await;
    for raw in &mut grantees {
        raw.show_grant(details).await.unwrap();
    }
    // Sends until the gateway stops reading, which it must do long before this much has been answered.
    let deafen = async |mut raw: Raw, call: &str| {
        socket2::SockRef::from(raw.0.get_ref().get_ref().0).set_send_buffer_size(128 << 10).unwrap();
        let (before, after) = call.split_once(&ANY_ID.to_string()).unwrap();
        for id in 10..1_000_000 {
            match timeout(Duration::from_secs(2), raw.0.feed(Message::text(format!("{before}{id}{after}"))))
                .await
            {
                Ok(sent) => sent.unwrap(),
                Err(_) => return raw,
            }
        }
        panic!("the gateway reads on from a caller that does not")
    };
    // The gateway answers the first itself. The controller answers the second.
    let refused = &request(ANY_ID, "Client", 6, "FullStatus", json!({}));
    let forwarded = &watch_offer(ANY_ID, json!([offer_item(details)]));
    let strangers = join_all(strangers.into_iter().map(|raw| deafen(raw, refused)));
    let grantees = join_all(grantees.into_iter().map(|raw| deafen(raw, forwarded)));
    let load = async { tokio::join!(strangers, grantees) };
    fixture.endure(load, &["forbidden_method"]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/system/overload/run"]
async fn a_flood_of_strangers() {
    let fixture = &FloodFixture::start(OPEN_FILES).await;
    let load = crowd(8_500, async |number| Raw::login(&fixture.seen_from(number), "/api").await);
    fixture.endure(load, &["max_strangers"]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/system/overload/run"]
async fn exhausted_descriptors() {
    let fixture = &FloodFixture::start(512).await;
    let load = async {
        let from_one = crowd(500, async |_| Raw::login(&fixture.seen_from(0), "/api").await).await;
        let from_many =
            crowd(1000, async |number| Raw::login(&fixture.seen_from(number), "/api").await).await;
        (from_one, from_many, crowd(1000, async |number| Ok(fixture.seen_from(number).tcp().await?)).await)
    };
    fixture.endure(load, &["max_connections"]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/system/overload/run"]
async fn two_thousand_saas_reconnect_at_once() {
    const SAAS: usize = 2000;
    let fixture = &FloodFixture::start(OPEN_FILES).await;
    let remote = &fixture.gateway.remote("prod");

    // The worst moment: beside the address updater, all have logged in and none has shown its grant.
    let strangers = crowd(SAAS as u32, async |_| Raw::login(remote, &fixture.model_path).await).await;
    assert_eq!(strangers.len(), SAAS);
    drop(strangers);
    while fixture.gateway.status().await["controllers"][0]["traffic"]["connections"].as_u64().unwrap() > 2 {
        sleep(Duration::from_millis(50)).await;
    }

    // Real SAAS have a grant each, so none gains by another's renewal.
    let alice = remote.user("alice", "alice-password").await.unwrap();
    let grant = async |_| Ok(alice.consume_details(OFFER_URL).await?);
    let files = crowd(SAAS as u32, grant).await;
    assert_eq!(files.len(), SAAS);
    fixture.offerer.expire_macaroons();

    let (consumer, start) =
        (Consumer::new(fixture.gateway.routes.clone(), Duration::from_secs(3)), Instant::now());
    let relate = |details| consumer.consume(details).unwrap().relate(Data::of_unit_at("192.168.0.7"));
    let relations: Vec<_> = files.iter().map(relate).collect();
    let joined = relations
        .iter()
        .map(async |relation| drop(relation.subscribe().wait_for(|view| view.joins > 0).await));
    let outcome = timeout(Duration::from_secs(180), join_all(joined)).await;

    let (counts, refusals) = (consumer.counts(), fixture.gateway.refusal_counts().await);
    let (discharges, restarts) = (fixture.offerer.history().discharges, counts.restarts);
    fixture.report(&format!("{:.0?}, {discharges} discharges, {restarts} retries", start.elapsed())).await;
    assert!(outcome.is_ok(), "not all have joined: {counts:?}");
    assert!(refusals.is_empty(), "{refusals:?}");
    assert!(discharges >= SAAS as u64, "not every stored macaroon was renewed");
    assert_unharmed(&consumer);
}
