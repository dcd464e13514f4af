//! What both ends do to keep an established link: heartbeats and notices.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use h2::{Ping, PingPong};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_rustls::TlsStream;
use tokio_util::sync::CancellationToken;

use super::channel::{Channel, MAX_OUTBOUND};
use super::message::Notice;
use super::meter::{LastHeard, LinkCounters, Meter, Wire};
use crate::clock::unix_seconds;
use crate::link::SessionStatus;
use crate::text::excerpt;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// After this much silence a link is the last choice for new callers.
const OVERDUE: Duration = Duration::from_millis(2500);
/// After this much it is closed.
const DEAD: Duration = Duration::from_secs(6);

/// For each step between the hello and the first notice.
pub const SETUP_TIMEOUT: Duration = Duration::from_secs(10);

/// Callers on one link.
pub const MAX_STREAMS: u32 = 65_536;

/// Applies the same settings to `h2`'s client and server builders, which share no trait.
macro_rules! configured {
    ($builder:expr) => {
        $builder
            // Wide open: each stream's own credit is what limits it.
            .initial_window_size(64 << 20)
            .initial_connection_window_size(1 << 30)
            .max_frame_size($crate::link::session::MAX_FRAME as u32)
            .max_send_buffer_size(2 * $crate::link::session::MAX_FRAME)
            .max_header_list_size(8 << 10)
            // These guard a public server. Here they would end a busy link for its callers' resets.
            .max_pending_accept_reset_streams($crate::link::session::MAX_STREAMS as usize)
            .max_local_error_reset_streams(None)
    };
}
pub(crate) use configured;

/// Fits the largest data record and the few that travel with it.
pub const MAX_FRAME: usize = MAX_OUTBOUND + 64;

/// By itself rustls reads 4 KiB at a time, and sends the end of a full frame in a write of its own.
/// Only a peer whose token was accepted gets this memory.
pub fn with_room_for_frames(mut tls: TlsStream<Wire>) -> TlsStream<Wire> {
    tls.get_mut().0.read_ahead(2 * MAX_FRAME);
    match &mut tls {
        TlsStream::Client(tls) => tls.get_mut().1.set_buffer_limit(Some(2 * MAX_FRAME)),
        TlsStream::Server(tls) => tls.get_mut().1.set_buffer_limit(Some(2 * MAX_FRAME)),
    }
    tls
}

/// What messages call the two ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Roles {
    pub listener: &'static str,
    pub dialler: &'static str,
    /// The key that holds the listener's socket.
    pub listen_key: &'static str,
}

impl Roles {
    pub const HUB: Self = Self { listener: "hub", dialler: "site", listen_key: "hub.listen" };
    pub const TUNNEL: Self =
        Self { listener: "exporter", dialler: "importer", listen_key: "exports.NAME.listen" };
}

/// A connection whose hello was accepted, at either end.
pub struct Upgraded {
    pub tls: TlsStream<Wire>,
    pub heard: LastHeard,
    pub version: u32,
    pub peer_release: String,
}

pub struct LinkConnection {
    pub meter: Arc<Meter>,
    since: SystemTime,
    version: u32,
    peer_release: String,
    /// Without its `targets`, so that it is cheap to copy.
    peer: Mutex<Option<Notice>>,
    peer_targets: Mutex<Option<BTreeSet<String>>>,
    heard: LastHeard,
    suspected: Mutex<Option<Instant>>,
    /// Cancelled by the first notice that says so.
    pub peer_draining: CancellationToken,
    closed: CancellationToken,
    why_closed: OnceLock<String>,
}

impl LinkConnection {
    pub fn new(
        version: u32,
        peer_release: String,
        heard: LastHeard,
        counters: Arc<LinkCounters>,
    ) -> Arc<Self> {
        Arc::new(Self {
            meter: Arc::new(Meter { counters, ..Meter::default() }),
            since: SystemTime::now(),
            version,
            peer_release,
            peer: Mutex::new(None),
            peer_targets: Mutex::new(None),
            heard,
            suspected: Mutex::new(None),
            peer_draining: CancellationToken::new(),
            closed: CancellationToken::new(),
            why_closed: OnceLock::new(),
        })
    }

    /// Runs `work`, which drives the connection, until the link ends. Returns why it did.
    pub async fn supervise(&self, pings: Option<PingPong>, work: impl Future<Output = String>) -> String {
        let why = tokio::select! {
            // `work` is polled before the silence timer: after this process was paused, a heartbeat may be waiting unread.
            biased;
            () = self.closed.cancelled() => String::new(),
            why = work => why,
            () = self.beat(pings) => String::new(),
            () = self.fall_silent() => format!("nothing was heard for {} s", DEAD.as_secs()),
        };
        self.close(&why);
        self.why_closed.get().cloned().unwrap_or(why)
    }

    pub fn close(&self, why: &str) {
        self.why_closed.get_or_init(|| why.to_owned());
        self.closed.cancel();
    }

    async fn beat(&self, pings: Option<PingPong>) {
        if let Some(mut pings) = pings {
            loop {
                let sent = Instant::now();
                if pings.ping(Ping::opaque()).await.is_err() {
                    break;
                }
                *self.meter.round_trip.lock() = Some(sent.elapsed());
                sleep_until(sent + HEARTBEAT).await;
            }
        }
        // The connection has failed, and will say why.
        std::future::pending().await
    }

    async fn fall_silent(&self) {
        while let Some(left) = DEAD.checked_sub(self.silence()).filter(|left| !left.is_zero()) {
            sleep(left).await;
        }
    }

    pub fn silence(&self) -> Duration {
        self.heard.get().map_or(Duration::MAX, |heard| heard.elapsed())
    }

    /// Sends `own` notice whenever `changes` leads to a new one, and calls `on_notice` after each of
    /// the other end's. Returns why the control stream ended.
    pub async fn exchange_notices(
        &self,
        control: Channel,
        mut changes: watch::Receiver<()>,
        own: impl Fn() -> Notice,
        mut on_notice: impl FnMut(),
    ) -> String {
        let (reader, mut writer) = tokio::io::split(control);
        let tell = async {
            let mut told = None;
            loop {
                let notice = own();
                let is_news = told.replace(notice.clone()).as_ref() != Some(&notice);
                if is_news && writer.write_all(&notice.render()).await.is_err() {
                    break;
                }
                if changes.changed().await.is_err() {
                    break;
                }
            }
            None
        };
        let listen = async {
            let mut reader = BufReader::with_capacity(256, reader);
            loop {
                let mut line = Vec::new();
                let read = (&mut reader).take(Notice::MAX_LINE).read_until(b'\n', &mut line).await;
                read.ok().filter(|&count| count > 0)?;
                match Notice::parse(&line) {
                    Ok(mut notice) => {
                        *self.peer_targets.lock() = notice.targets.take();
                        *self.peer.lock() = Some(notice);
                    }
                    Err(error) => return Some(error.to_string()),
                }
                if self.peer().is_some_and(|peer| peer.draining) {
                    self.peer_draining.cancel();
                }
                on_notice();
            }
        };
        let why = tokio::select! { why = tell => why, why = listen => why };
        why.unwrap_or_else(|| ended(Ok(())))
    }

    /// `None` until the other end has sent its first notice, which completes the link.
    pub fn peer(&self) -> Option<Notice> {
        self.peer.lock().clone()
    }

    /// Whether the other end has listed what it serves, and this is not among it.
    pub fn peer_lacks(&self, target: &str) -> bool {
        self.peer_targets.lock().as_ref().is_some_and(|targets| !targets.contains(target))
    }

    /// Counts the link as unresponsive until it is next heard from.
    pub fn suspect(&self) {
        *self.suspected.lock() = Some(Instant::now());
    }

    pub fn is_responsive(&self) -> bool {
        self.silence() < OVERDUE && self.heard.get() > *self.suspected.lock()
    }

    pub fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    pub fn open_streams(&self) -> u64 {
        self.meter.open_streams.load(Relaxed)
    }

    pub fn status(&self) -> SessionStatus {
        SessionStatus {
            since: unix_seconds(self.since),
            protocol_version: self.version,
            peer_version: self.peer_release.clone(),
            peer_draining: self.peer().is_some_and(|peer| peer.draining),
            responsive: self.is_responsive(),
            round_trip_ms: self.meter.round_trip.lock().map(|time| time.as_micros() as f64 / 1000.0),
            streams: self.open_streams(),
        }
    }
}

/// Says how a connection ended, in an operator's words.
pub fn ended(outcome: Result<(), h2::Error>) -> String {
    use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    let kind = |error: &h2::Error| error.get_io().map(std::io::Error::kind);
    match outcome {
        Err(error) if !matches!(kind(&error), Some(UnexpectedEof | ConnectionReset | BrokenPipe)) => {
            format!("the connection failed: {}", excerpt(&error.to_string(), 200))
        }
        _ => "the other end closed the connection".to_owned(),
    }
}
