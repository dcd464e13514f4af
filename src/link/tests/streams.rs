//! Streams and heartbeats over an in-memory link, on a paused clock.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf, duplex, split};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::pattern;
use crate::link::channel::Channel;
use crate::link::message::Opening;
use crate::link::meter::Wire;
use crate::link::protocol::window::INITIAL;
use crate::link::record::Record;
use crate::link::session::{LinkConnection, configured, ended};
use crate::net::Stream;

const SECOND: Duration = Duration::from_secs(1);

struct Pair {
    requests: SendRequest<Bytes>,
    arrivals: mpsc::UnboundedReceiver<Channel>,
    sessions: [Arc<LinkConnection>; 2],
    ends: [JoinHandle<String>; 2],
    /// Stops the path without closing it.
    silence: CancellationToken,
}

impl Pair {
    /// Each direction takes 50 ms, and each KiB `per_kib` more.
    async fn new(per_kib: Duration) -> Self {
        let ((hub, near), (site, far)) = (duplex(1 << 17), duplex(1 << 17));
        let (near, far, silence) = (split(near), split(far), CancellationToken::new());
        tokio::spawn(path(near.0, far.1, per_kib, silence.clone()));
        tokio::spawn(path(far.0, near.1, per_kib, silence.clone()));
        let [(hub, hub_heard), (site, site_heard)] =
            [hub, site].map(|end| Wire::new(Stream::Other(Box::new(end))));
        let (requests, mut client) = configured!(h2::client::Builder::new()).handshake(hub).await.unwrap();
        let mut server = configured!(h2::server::Builder::new()).handshake(site).await.unwrap();
        while hub_heard.get().is_none() {
            let _ = timeout(SECOND, &mut client).await;
        }
        let sessions =
            [hub_heard, site_heard].map(|heard| LinkConnection::new(1, String::new(), heard, Arc::default()));
        let ([hub, site], (deliver, arrivals)) = (sessions.clone(), mpsc::unbounded_channel());
        let hub = async move { hub.supervise(client.ping_pong(), async { ended(client.await) }).await };
        let site = async move {
            let pings = server.ping_pong();
            let accept = async {
                while let Some(Ok((request, mut respond))) = server.accept().await {
                    let (channel, pump) = Channel::new(site.meter.clone());
                    let send = respond.send_response(http::Response::new(()), false).unwrap();
                    tokio::spawn(pump.run(send, request.into_body()));
                    deliver.send(channel).unwrap();
                }
                ended(Ok(()))
            };
            site.supervise(pings, accept).await
        };
        Self { requests, arrivals, sessions, ends: [tokio::spawn(hub), tokio::spawn(site)], silence }
    }

    async fn open_raw(&mut self) -> (h2::SendStream<Bytes>, h2::RecvStream, Channel) {
        let request = Opening::Control.render().unwrap();
        let (response, send) =
            self.requests.clone().ready().await.unwrap().send_request(request, false).unwrap();
        (send, response.await.unwrap().into_body(), self.arrivals.recv().await.unwrap())
    }

    async fn open(&mut self) -> (Channel, Channel) {
        let (send, receive, far) = self.open_raw().await;
        let (near, pump) = Channel::new(self.sessions[0].meter.clone());
        tokio::spawn(pump.run(send, receive));
        (near, far)
    }
}

async fn path(
    mut from: ReadHalf<DuplexStream>,
    mut to: WriteHalf<DuplexStream>,
    per_kib: Duration,
    silence: CancellationToken,
) {
    let (enter, mut leave) = mpsc::unbounded_channel();
    let take = async {
        let mut buffer = vec![0; if per_kib.is_zero() { 1 << 17 } else { 1 << 10 }];
        while let Ok(count @ 1..) = from.read(&mut buffer).await {
            let _ = enter.send((Instant::now() + SECOND / 20, buffer[..count].to_vec()));
            if !per_kib.is_zero() {
                sleep(per_kib).await;
            }
        }
    };
    let give = async {
        while let Some((due, bytes)) = leave.recv().await {
            sleep_until(due).await;
            let _ = to.write_all(&bytes).await;
        }
    };
    silence.run_until_cancelled(async { tokio::join!(take, give) }).await;
    std::future::pending().await
}

/// Sends until the stream breaks.
fn flood(mut channel: Channel) {
    tokio::spawn(async move { while channel.write_all(&[0; 1 << 16]).await.is_ok() {} });
}

async fn read(channel: &mut Channel, count: usize) {
    let mut buffer = vec![0; 1 << 16];
    for _ in 0..count / buffer.len() {
        channel.read_exact(&mut buffer).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_half_closed_stream_still_carries_the_other_direction() {
    let mut pair = Pair::new(Duration::ZERO).await;
    let (mut near, mut far) = pair.open().await;
    near.write_all(b"request").await.unwrap();
    near.shutdown().await.unwrap();
    tokio::spawn(async move {
        let mut request = Vec::new();
        far.read_to_end(&mut request).await.unwrap();
        far.write_all(&[request, pattern(3 << 20)].concat()).await.unwrap();
        far.shutdown().await.unwrap();
    });
    let mut reply = Vec::new();
    near.read_to_end(&mut reply).await.unwrap();
    assert!(reply == [b"request".to_vec(), pattern(3 << 20)].concat());
    drop(near);
    sleep(SECOND).await;
    assert_eq!(pair.sessions.map(|session| session.open_streams()), [0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_end_delivers_its_last_words_and_then_a_reset() {
    let mut pair = Pair::new(Duration::ZERO).await;
    let (mut near, mut far) = pair.open().await;
    far.write_all(b"last words").await.unwrap();
    drop(far);
    near.spent().cancelled().await;
    let mut words = Vec::new();
    assert_eq!(near.read_to_end(&mut words).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(words, b"last words");
    assert_eq!(near.write(b"x").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
}

#[tokio::test(start_paused = true)]
async fn a_whole_transfer_waits_for_a_slow_reader_even_if_the_link_ends() {
    let mut pair = Pair::new(Duration::ZERO).await;
    let (mut near, mut far) = pair.open().await;
    far.write_all(b"whole").await.unwrap();
    far.shutdown().await.unwrap();
    drop(far);
    sleep(SECOND).await;
    pair.sessions[0].close("");
    sleep(60 * SECOND).await;
    assert!(!near.spent().is_cancelled());
    assert_eq!(near.read_to_end(&mut Vec::new()).await.unwrap(), 5);
    assert!(near.spent().is_cancelled());
}

#[tokio::test(start_paused = true)]
async fn stalled_readers_hold_one_small_window_each_and_block_nobody() {
    let mut pair = Pair::new(Duration::ZERO).await;
    let mut stalled = Vec::new();
    for _ in 0..300 {
        let (near, far) = pair.open().await;
        flood(near);
        stalled.push(far);
    }
    sleep(SECOND).await;
    assert_eq!(pair.sessions[1].meter.counters.received.load(Relaxed), 300 * INITIAL as u64);
    let (near, mut far) = pair.open().await;
    flood(near);
    read(&mut far, 1 << 20).await;
    read(&mut stalled[0], 1 << 20).await;
}

#[tokio::test(start_paused = true)]
async fn the_window_opens_to_fill_a_long_path_and_closes_when_idle() {
    let mut pair = Pair::new(Duration::ZERO).await;
    let (mut near, mut far) = pair.open().await;
    let writer = tokio::spawn(async move {
        let block = vec![0; 1 << 20];
        for _ in 0..96 {
            near.write_all(&block).await.unwrap();
        }
        near
    });
    read(&mut far, 32 << 20).await;
    // The clock is simulated, so this counts round trips: 64 MiB in ten of them is 67 MB/s.
    timeout(SECOND, read(&mut far, 64 << 20)).await.unwrap();

    let near = writer.await.unwrap();
    sleep(10 * SECOND).await;
    flood(near);
    sleep(SECOND).await;
    assert_eq!(pair.sessions[1].meter.counters.received.load(Relaxed), (96 << 20) + INITIAL as u64);
    read(&mut far, 1 << 20).await;
}

#[tokio::test(start_paused = true)]
async fn a_sender_that_ignores_its_credit_loses_only_that_stream() {
    let mut pair = Pair::new(Duration::ZERO).await;
    let (mut send, _receive, mut far) = pair.open_raw().await;
    let data = vec![0; INITIAL + 1];
    send.send_data([&Record::Data(&data).header()[..], &data].concat().into(), false).unwrap();
    far.spent().cancelled().await;
    assert!(far.read_to_end(&mut Vec::new()).await.is_err());
    pair.open().await;
}

#[tokio::test(start_paused = true)]
async fn a_saturated_link_stays_up_and_a_silent_one_resets_its_streams() {
    let mut pair = Pair::new(SECOND / 20).await;
    let (mut idle_near, mut idle_far) = pair.open().await;
    let mut streams = Vec::new();
    for _ in 0..4 {
        streams.push(pair.open().await);
    }
    for (index, (near, far)) in streams.into_iter().enumerate() {
        let (from, mut to) = if index % 2 == 0 { (near, far) } else { (far, near) };
        flood(from);
        tokio::spawn(async move { tokio::io::copy(&mut to, &mut tokio::io::sink()).await });
    }
    sleep(60 * SECOND).await;
    assert!(pair.sessions.iter().all(|session| session.is_responsive()));

    pair.silence.cancel();
    let start = Instant::now();
    for idle in [&mut idle_near, &mut idle_far] {
        assert_eq!(idle.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
    assert!(start.elapsed() <= 7 * SECOND);
    for end in pair.ends {
        assert_eq!(end.await.unwrap(), "nothing was heard for 6 s");
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_link_stays_up_and_knows_its_round_trip() {
    let pair = Pair::new(Duration::ZERO).await;
    sleep(120 * SECOND).await;
    for status in pair.sessions.map(|session| session.status()) {
        assert_eq!((status.responsive, status.round_trip_ms), (true, Some(100.0)));
    }
}
