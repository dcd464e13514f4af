//! An established link, at either end: its heartbeats and notices, and why it ended.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use h2::client::SendRequest;
use h2::{Ping, PingPong};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{SetOnce, oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_rustls::TlsStream;
use tokio_util::sync::CancellationToken;

use super::channel::Channel;
use super::message::{Notice, Opening};
use super::meter::{LastHeard, Meter};
use super::queue::MAX_PIECE;
use super::responder::Incoming;
use crate::clock::unix_seconds;
use crate::link::SessionStatus;
use crate::net::{Io, Stream};
use crate::telemetry::Refusal;
use crate::text::excerpt;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// After this much silence a link is the last choice for new callers.
const OVERDUE: Duration = Duration::from_millis(2500);
/// After this much it is closed.
const DEAD: Duration = Duration::from_secs(6);

/// From the hello to the other end's first notice.
const SETUP_TIMEOUT: Duration = Duration::from_secs(10);

/// Fewer bytes than this between two heartbeats fill no queue.
const QUIET: u64 = 16 << 10;

/// Callers on one link.
pub const MAX_STREAMS: u32 = 65_536;

/// Applies the same settings to `h2`'s client and server builders, which share no trait.
macro_rules! configured {
    ($builder:expr) => {
        $builder
            // Wide open: each stream's own credit is what limits it.
            .initial_window_size(64 << 20)
            .initial_connection_window_size(1 << 30)
            .max_frame_size($crate::link::protocol::session::MAX_FRAME as u32)
            .max_send_buffer_size(2 * $crate::link::protocol::session::MAX_FRAME)
            .max_header_list_size(8 << 10)
            // These guard a public server. Here they would end a busy link for its callers' resets.
            .max_pending_accept_reset_streams($crate::link::protocol::session::MAX_STREAMS as usize)
            .max_local_error_reset_streams(None)
    };
}
pub(super) use configured;

/// Fits the largest data record and the few that travel with it.
pub const MAX_FRAME: usize = MAX_PIECE + 64;

/// By itself rustls reads 4 KiB at a time, and sends the end of a full frame in a write of its own.
/// Only a peer whose token was accepted gets this memory.
pub fn with_room_for_frames(mut tls: TlsStream<Stream>) -> Box<dyn Io> {
    const ONE_FRAME: Option<usize> = Some(MAX_FRAME + 1024);
    let socket = std::mem::replace(tls.get_mut().0, Stream::Other(Box::new(tokio::io::empty())));
    *tls.get_mut().0 = Stream::Other(Box::new(BufReader::with_capacity(2 * MAX_FRAME, socket)));
    match &mut tls {
        TlsStream::Client(tls) => tls.get_mut().1.set_buffer_limit(ONE_FRAME),
        TlsStream::Server(tls) => tls.get_mut().1.set_buffer_limit(ONE_FRAME),
    }
    Box::new(tls)
}

/// What the hello has shown of the other end.
pub struct Peer {
    pub version: u32,
    pub release: String,
    pub heard: LastHeard,
}

pub struct LinkConnection {
    pub meter: Arc<Meter>,
    since: SystemTime,
    peer: Peer,
    /// The other end's latest.
    notice: Mutex<Notice>,
    /// Set by the other end's first notice, which completes the link.
    pub(super) ready: SetOnce<()>,
    /// At the end that opens the streams.
    pub(in crate::link) requests: OnceLock<SendRequest<Bytes>>,
    suspected: Mutex<Option<Instant>>,
    /// Cancelled by the first notice that says so.
    pub peer_draining: CancellationToken,
    pub(super) closed: CancellationToken,
    why_closed: OnceLock<String>,
}

/// What the HTTP/2 connection hands over once it has started: its pings, and the control stream.
pub(super) type Started = oneshot::Sender<(Option<PingPong>, Channel)>;

impl LinkConnection {
    pub fn new(peer: Peer, meter: Arc<Meter>) -> Arc<Self> {
        let (notice, ready, requests, suspected, peer_draining, closed, why_closed) = Default::default();
        Arc::new(Self {
            meter,
            since: SystemTime::now(),
            peer,
            notice,
            ready,
            requests,
            suspected,
            peer_draining,
            closed,
            why_closed,
        })
    }

    /// Keeps the link until it ends, and returns why it did. With `on_stream`, which must not block, this end
    /// answers streams. Without it, this end opens them.
    pub async fn run(
        self: &Arc<Self>,
        io: Box<dyn Io>,
        own: watch::Receiver<Notice>,
        on_ready: impl FnOnce(),
        on_stream: Option<impl Fn(Result<Opening, Refusal>, Incoming)>,
    ) -> String {
        let (started, has_started) = oneshot::channel();
        let drive = async {
            ended(match on_stream {
                Some(on_stream) => self.answer_streams(io, started, on_stream).await,
                None => self.open_streams_over(io, started).await,
            })
        };
        let control = async {
            let Ok((pings, control)) = has_started.await else { return std::future::pending().await };
            tokio::select! {
                why = self.exchange_notices(control, own) => why,
                never = self.beat(pings) => match never {},
            }
        };
        let silence = async {
            if timeout(SETUP_TIMEOUT, self.ready.wait()).await.is_err() {
                return format!("the other end sent no first notice in {} s", SETUP_TIMEOUT.as_secs());
            }
            on_ready();
            while let Some(left) = DEAD.checked_sub(self.silence()).filter(|left| !left.is_zero()) {
                sleep(left).await;
            }
            format!("nothing was heard for {} s", DEAD.as_secs())
        };
        let why = tokio::select! {
            // The silence comes last: after this process was paused, a heartbeat may be waiting unread.
            biased;
            () = self.closed.cancelled() => String::new(),
            why = drive => why,
            why = control => why,
            why = silence => why,
        };
        self.close(&why);
        self.why_closed.get().cloned().unwrap_or(why)
    }

    pub fn close(&self, why: &str) {
        self.why_closed.get_or_init(|| why.to_owned());
        self.closed.cancel();
    }

    /// Never returns: a connection that has failed says why itself.
    async fn beat(&self, pings: Option<PingPong>) -> Infallible {
        let traffic = || self.meter.counters.sent.load(Relaxed) + self.meter.counters.received.load(Relaxed);
        if let Some(mut pings) = pings {
            let mut before = traffic();
            loop {
                let sent = Instant::now();
                if pings.ping(Ping::opaque()).await.is_err() {
                    break;
                }
                let earlier = std::mem::replace(&mut before, traffic());
                self.meter.record_round_trip(sent.elapsed(), before - earlier < QUIET);
                sleep_until(sent + HEARTBEAT).await;
            }
        }
        std::future::pending().await
    }

    pub fn silence(&self) -> Duration {
        self.peer.heard.get().map_or(Duration::MAX, |heard| heard.elapsed())
    }

    /// Sends `own` notice whenever it changes, and reads the other end's. Returns why the control stream ended.
    async fn exchange_notices(&self, control: Channel, mut own: watch::Receiver<Notice>) -> String {
        let show_life = control.heartbeat();
        let (reader, mut writer) = tokio::io::split(control);
        let tell = async {
            loop {
                let line = own.borrow_and_update().render();
                writer.write_all(&line).await.ok()?;
                // On a slow line the answer to a ping can wait behind seconds of data, and no other ping may be
                // sent meanwhile. Credit for nothing then shows the other end that this one lives.
                while timeout(OVERDUE - HEARTBEAT, own.changed()).await.ok().transpose().ok()?.is_none() {
                    show_life();
                }
            }
        };
        let listen = async {
            let mut reader = BufReader::with_capacity(256, reader);
            loop {
                let mut line = Vec::new();
                let read = (&mut reader).take(Notice::MAX_LINE).read_until(b'\n', &mut line).await;
                read.ok().filter(|&count| count > 0)?;
                match Notice::parse(&line) {
                    Ok(notice) => *self.notice.lock() = notice,
                    Err(error) => return Some(error.to_string()),
                }
                if self.is_draining() {
                    self.peer_draining.cancel();
                }
                let _ = self.ready.set(());
            }
        };
        let why = tokio::select! { why = tell => why, why = listen => why };
        why.unwrap_or_else(|| ended(Ok(())))
    }

    /// Whether the other end says that it is about to stop.
    pub fn is_draining(&self) -> bool {
        self.notice.lock().draining
    }

    /// Whether the other end has listed what it serves, and this is not among it.
    pub fn peer_lacks(&self, target: &str) -> bool {
        self.notice.lock().targets.as_ref().is_some_and(|targets| !targets.contains(target))
    }

    /// Counts the link as unresponsive until it is next heard from.
    pub fn suspect(&self) {
        *self.suspected.lock() = Some(Instant::now());
    }

    pub fn is_responsive(&self) -> bool {
        self.ready.initialized() && self.silence() < OVERDUE && self.peer.heard.get() > *self.suspected.lock()
    }

    pub fn open_streams(&self) -> u64 {
        self.meter.open_streams.load(Relaxed)
    }

    pub fn status(&self) -> SessionStatus {
        SessionStatus {
            since: unix_seconds(self.since),
            protocol_version: self.peer.version,
            peer_version: self.peer.release.clone(),
            peer_draining: self.is_draining(),
            responsive: self.is_responsive(),
            round_trip_ms: self
                .meter
                .round_trips
                .lock()
                .map(|times| times.latest.as_micros() as f64 / 1000.0),
            streams: self.open_streams(),
        }
    }
}

/// Says how a connection ended, in an operator's words.
fn ended(outcome: Result<(), h2::Error>) -> String {
    use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    let kind = |error: &h2::Error| error.get_io().map(std::io::Error::kind);
    match outcome {
        Err(error) if !matches!(kind(&error), Some(UnexpectedEof | ConnectionReset | BrokenPipe)) => {
            format!("the connection failed: {}", excerpt(&error.to_string(), 200))
        }
        _ => "the other end closed the connection".to_owned(),
    }
}
