//! Streams and heartbeats over an in-memory link, on a paused clock.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf, duplex, split};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::pattern;
use crate::link::message::{Notice, Opening};
use crate::link::protocol::meter::{LastHeard, Meter};
use crate::link::protocol::opener;
use crate::link::protocol::session::{LinkConnection, Peer};
use crate::link::protocol::window::INITIAL;
use crate::link::record::Record;
use crate::link::{Channel, Incoming, LinkContext};
use crate::net::copy::carry;
use crate::net::{LinkIo, Stream};

const SECOND: Duration = Duration::from_secs(1);

struct Pair {
    arrivals: mpsc::UnboundedReceiver<Channel>,
    /// The end that opens the streams, and the one that answers.
    sessions: [Arc<LinkConnection>; 2],
    ends: [JoinHandle<String>; 2],
    /// Stops the path without closing it.
    silence: CancellationToken,
}

impl Pair {
    async fn new() -> Self {
        Self::on_line(None, 128 << 10).await
    }

    /// Each direction takes 50 ms, carries `rate` bytes a second, and has `buffer` bytes of queue before that.
    async fn on_line(rate: Option<u32>, buffer: usize) -> Self {
        let ((hub, near), (site, far)) = (duplex(buffer), duplex(buffer));
        let (near, far, silence) = (split(near), split(far), CancellationToken::new());
        tokio::spawn(path(near.0, far.1, rate, silence.clone()));
        tokio::spawn(path(far.0, near.1, rate, silence.clone()));
        let (deliver, arrivals) = mpsc::unbounded_channel();
        let on_stream = move |_, incoming: Incoming| _ = deliver.send(incoming.accept());
        let [(hub, hub_end), (site, site_end)] =
            [(hub, None), (site, Some(on_stream))].map(|(end, on_stream)| {
                let ((wire, heard), meter) = (
                    LastHeard::watch(Stream::Other(Box::new(end))),
                    Meter::new(&LinkContext::default(), &Arc::default(), None),
                );
                let session = LinkConnection::new(Peer { version: 1, release: String::new(), heard }, meter);
                let (running, own) = (session.clone(), watch::Sender::new(Notice::default()));
                (
                    session,
                    tokio::spawn(async move {
                        running.run(Box::new(wire), own.subscribe(), || {}, on_stream).await
                    }),
                )
            });
        sleep(2 * SECOND).await;
        Self { arrivals, sessions: [hub, site], ends: [hub_end, site_end], silence }
    }

    async fn open(&mut self) -> (Channel, Channel) {
        let near = opener::open(&caller(), || vec![self.sessions[0].clone()]).await.unwrap();
        (near, self.arrivals.recv().await.unwrap())
    }

    /// Starts transfers from the end that answers, which go on for ever.
    async fn download(&mut self, count: usize) -> Arc<[AtomicUsize]> {
        let mut streams = Vec::new();
        for _ in 0..count {
            streams.push(self.open().await);
        }
        let received: Arc<[AtomicUsize]> = (0..count).map(|_| AtomicUsize::new(0)).collect();
        for (index, (mut near, far)) in streams.into_iter().enumerate() {
            let (received, mut buffer) = (received.clone(), vec![0; 1 << 16]);
            flood(far);
            tokio::spawn(async move {
                while let Ok(count @ 1..) = near.read(&mut buffer).await {
                    received[index].fetch_add(count, Relaxed);
                }
            });
        }
        received
    }
}

fn caller() -> Opening {
    Opening::Caller { target: "prod".into(), peer: super::world::CALLER.parse().unwrap() }
}

async fn path(
    mut from: ReadHalf<DuplexStream>,
    mut to: WriteHalf<DuplexStream>,
    rate: Option<u32>,
    silence: CancellationToken,
) {
    let (enter, mut leave) = mpsc::unbounded_channel();
    let take = async {
        let (mut buffer, mut free) =
            (vec![0; rate.map_or(1 << 17, |rate| rate as usize / 100)], Instant::now());
        while let Ok(count @ 1..) = from.read(&mut buffer).await {
            let _ = enter.send((Instant::now() + SECOND / 20, buffer[..count].to_vec()));
            if let Some(rate) = rate {
                free = free.max(Instant::now() - SECOND / 1000) + SECOND * count as u32 / rate;
                sleep_until(free).await;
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

/// How long a byte from `near` and an answer of `size` take.
async fn exchange((near, far): &mut (Channel, Channel), size: usize) -> Duration {
    let (start, mut answer) = (Instant::now(), vec![0; size]);
    near.write_u8(1).await.unwrap();
    far.read_u8().await.unwrap();
    let sent = vec![1; size];
    tokio::try_join!(far.write_all(&sent), near.read_exact(&mut answer)).unwrap();
    start.elapsed()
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
    let mut pair = Pair::new().await;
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
    let mut pair = Pair::new().await;
    let (mut near, mut far) = pair.open().await;
    far.write_all(b"last words").await.unwrap();
    drop(far);
    near.stopped().cancelled().await;
    let mut words = Vec::new();
    assert_eq!(near.read_to_end(&mut words).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(words, b"last words");
    assert_eq!(near.write(b"x").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
}

#[tokio::test(start_paused = true)]
async fn a_whole_transfer_waits_for_a_slow_reader_even_if_the_link_ends() {
    let mut pair = Pair::new().await;
    let (mut near, mut far) = pair.open().await;
    far.write_all(b"whole").await.unwrap();
    far.shutdown().await.unwrap();
    drop(far);
    sleep(SECOND).await;
    pair.sessions[0].close("");
    sleep(60 * SECOND).await;
    assert!(!near.abandoned().is_cancelled());
    assert_eq!(near.read_to_end(&mut Vec::new()).await.unwrap(), 5);
}

#[tokio::test(start_paused = true)]
async fn stalled_readers_hold_one_small_window_each_and_block_nobody() {
    let mut pair = Pair::new().await;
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
    let mut pair = Pair::new().await;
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
    let mut pair = Pair::new().await;
    let mut requests = pair.sessions[0].requests.get().unwrap().clone();
    let (_response, mut send) = requests.send_request(caller().render().unwrap(), false).unwrap();
    let mut far = pair.arrivals.recv().await.unwrap();
    let data = vec![0; INITIAL + 1];
    send.send_data([&Record::Data(&data).header()[..], &data].concat().into(), false).unwrap();
    far.stopped().cancelled().await;
    assert!(far.read_to_end(&mut Vec::new()).await.is_err());
    pair.open().await;
}

#[tokio::test(start_paused = true)]
async fn a_saturated_link_stays_up_and_a_silent_one_resets_its_streams() {
    let mut pair = Pair::on_line(Some(20_000), 128 << 10).await;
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
    let pair = Pair::new().await;
    sleep(120 * SECOND).await;
    for status in pair.sessions.map(|session| session.status()) {
        assert_eq!((status.responsive, status.round_trip_ms), (true, Some(100.0)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_link_is_shared_evenly_and_quiet_streams_go_first() {
    // 10 Mbit/s, with about as much queue as TLS and the kernel add to a short one on the way.
    let mut pair = Pair::on_line(Some(1_250_000), 256 << 10).await;
    let (mut quiet, received) = (pair.open().await, pair.download(200).await);
    for round in 0..30 {
        // An echo and a call, even while the downloads have the head start of new streams. Later a large answer too.
        for size in [1, 4 << 10] {
            assert!(exchange(&mut quiet, size).await < SECOND, "{size} bytes in round {round}");
        }
        let start = Instant::now();
        exchange(&mut pair.open().await, if round < 15 { 1 } else { 32 << 10 }).await;
        assert!(start.elapsed() < SECOND, "a new stream took {:?} in round {round}", start.elapsed());
        sleep(SECOND).await;
    }
    let received = Vec::from_iter(received.iter().map(|count| count.load(Relaxed)));
    let (least, most) = (received.iter().min().unwrap(), received.iter().max().unwrap());
    assert!(*least > 100_000 && *most < least * 5 / 4, "from {least} to {most} bytes");
}

#[tokio::test(start_paused = true)]
async fn one_download_does_not_fill_a_deep_buffer() {
    let mut pair = Pair::on_line(Some(200_000), 4 << 20).await;
    let (mut quiet, received) = (pair.open().await, pair.download(1).await);
    sleep(60 * SECOND).await;
    assert!(exchange(&mut quiet, 1).await < SECOND);
    assert!(received[0].load(Relaxed) > 60 * 180_000);
}

#[tokio::test(start_paused = true)]
async fn a_slow_line_whose_deep_buffer_is_full_is_not_taken_for_a_dead_one() {
    let mut pair = Pair::on_line(Some(200_000), 4 << 20).await;
    let mut stalled = Vec::new();
    for _ in 0..100 {
        stalled.push(pair.open().await);
    }
    // Nothing is read, so no credit comes back as a sign of life.
    let (_readers, writers): (Vec<_>, Vec<_>) = stalled.into_iter().unzip();
    writers.into_iter().for_each(flood);
    sleep(10 * SECOND).await;
    exchange(&mut pair.open().await, 1).await;
    assert!(pair.sessions.iter().all(|session| session.is_responsive()));
}

#[tokio::test(start_paused = true)]
async fn stalled_readers_are_reset_to_keep_within_the_budget() {
    let (mut pair, mut stalled) = (Pair::new().await, Vec::new());
    let context = pair.sessions[1].meter.context.clone();
    context.budget.set_limit(20 * INITIAL);
    let mut healthy = pair.open().await;
    for _ in 0..50 {
        let (near, far) = pair.open().await;
        flood(near);
        stalled.push(far);
    }
    sleep(SECOND).await;
    assert!(stalled[0].read_u8().await.is_err() && stalled[49].read_u8().await.is_ok());
    stalled.retain(|far| !far.abandoned().is_cancelled());
    // Streams have half of the limit, and small records take more than their length.
    assert!((9..=10).contains(&stalled.len()), "{} are left", stalled.len());
    assert_eq!(context.refusals.counts()[0].count as usize, 50 - stalled.len());
    exchange(&mut healthy, 1).await;
}

#[tokio::test(start_paused = true)]
async fn a_long_slow_download_outlasts_streams_that_stall_later() {
    let (mut pair, mut stalled) = (Pair::new().await, Vec::new());
    pair.sessions[1].meter.context.budget.set_limit(20 * INITIAL);
    let (near, mut slow) = pair.open().await;
    flood(near);
    for step in 0..150 {
        slow.read_exact(&mut [0; 4096]).await.unwrap();
        sleep(SECOND / 10).await;
        if step >= 100 {
            let (near, far) = pair.open().await;
            flood(near);
            stalled.push(far);
        }
    }
    assert!(stalled[0].abandoned().is_cancelled() && !slow.abandoned().is_cancelled());
}

#[tokio::test]
async fn what_the_kernel_holds_for_a_stalled_stream_counts_too() {
    // Each part is more than the stream can hold by itself in that direction.
    for (is_upload, streams_part) in [(true, 100 << 10), (false, 170 << 10)] {
        let mut pair = Pair::new().await;
        let context = pair.sessions[0].meter.context.clone();
        context.budget.set_limit(2 * streams_part);
        let listener = crate::net::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let mut workload = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let ((near, mut far), (socket, _)) = (pair.open().await, listener.accept().await.unwrap());
        let writer: &mut (dyn AsyncWrite + Unpin) = if is_upload { &mut workload } else { &mut far };
        let flood = async { tokio::io::copy(&mut tokio::io::repeat(0), writer).await.unwrap_err() };
        let both = async { tokio::join!(flood, carry(Stream::Tcp(socket), near.into(), &[])) };
        timeout(60 * SECOND, both).await.expect("the stream was not reset");
        assert_eq!(context.refusals.counts()[0].count, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_waits_for_the_streams_delivers_what_was_written_to_them() {
    let mut pair = Pair::on_line(Some(20_000), 128 << 10).await;
    let (mut near, mut far) = pair.open().await;
    far.write_all(&pattern(INITIAL)).await.unwrap();
    far.shutdown().await.unwrap();
    drop(far);
    let streams = &pair.sessions[1].meter.context.streams;
    streams.close();
    streams.wait().await;
    pair.silence.cancel();
    assert_eq!(near.read_to_end(&mut Vec::new()).await.unwrap(), INITIAL);
}
