//! What links share with each other and with their streams.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::io::InspectReader;
use tokio_util::task::TaskTracker;

use super::queue::SendQueue;
use super::window::WindowBudget;
use crate::link::Totals;
use crate::net::{MemoryBudget, Stream, limit_unsent};
use crate::telemetry::{Refusal, Refusals};

/// What all the links of a gateway share.
#[derive(Clone, Default)]
pub struct LinkContext {
    pub refusals: Refusals,
    pub budget: MemoryBudget,
    /// Callers' streams, until the other end has all that was written to them.
    pub streams: TaskTracker,
}

impl LinkContext {
    pub fn refuse(&self, at: &str, refusal: &Refusal, peer: SocketAddr) {
        self.refusals.record(at, refusal.reason, Some(peer.ip().to_canonical()), &refusal.detail);
    }
}

/// What the links of one dialler or acceptor have in common.
#[derive(Debug, Default)]
pub struct LinkCounters {
    pub links: AtomicU64,
    pub streams: AtomicU64,
    pub sent: AtomicU64,
    pub received: AtomicU64,
    pub budget: Arc<WindowBudget>,
}

impl LinkCounters {
    pub fn totals(&self) -> Totals {
        Totals {
            links_total: self.links.load(Relaxed),
            streams_total: self.streams.load(Relaxed),
            sent_bytes_total: self.sent.load(Relaxed),
            received_bytes_total: self.received.load(Relaxed),
        }
    }
}

/// What one link shares with its streams.
pub struct Meter {
    pub context: LinkContext,
    pub counters: Arc<LinkCounters>,
    /// The other end's address, unless a proxy hides it.
    pub peer: Option<IpAddr>,
    pub queue: Arc<SendQueue>,
    pub round_trips: Mutex<Option<RoundTrips>>,
    pub open_streams: AtomicU64,
}

#[derive(Clone, Copy, Default)]
pub struct RoundTrips {
    pub latest: Duration,
    /// The path's own, without the time spent in queues that the link has filled.
    pub least: Duration,
}

impl Meter {
    pub fn new(context: &LinkContext, counters: &Arc<LinkCounters>, peer: Option<IpAddr>) -> Arc<Self> {
        let (queue, round_trips, open_streams) = Default::default();
        Arc::new(Self {
            context: context.clone(),
            counters: counters.clone(),
            peer,
            queue,
            round_trips,
            open_streams,
        })
    }

    pub fn round_trips(&self) -> RoundTrips {
        self.round_trips.lock().unwrap_or_default()
    }

    /// A quiet link has no queue, so its round trip replaces the least: the path may have grown longer.
    pub fn record_round_trip(&self, latest: Duration, was_quiet: bool) {
        let mut known = self.round_trips.lock();
        let least = known.filter(|_| !was_quiet).map_or(latest, |known| known.least.min(latest));
        *known = Some(RoundTrips { latest, least });
    }
}

/// When a socket last delivered anything.
#[derive(Clone, Debug, Default)]
pub struct LastHeard(Arc<Mutex<Option<Instant>>>);

impl LastHeard {
    /// Prepares a link's socket. Any byte counts as a heartbeat, so a heartbeat that queues behind a bulk transfer
    /// does not end the link.
    pub fn watch(stream: Stream) -> (Stream, Self) {
        if let Stream::Tcp(socket) = &stream {
            let _ = socket.set_nodelay(true);
            // In the kernel, streams cannot take turns.
            limit_unsent(socket, 32 << 10);
        }
        let heard = Self::default();
        let noted = heard.clone();
        let note = move |bytes: &[u8]| {
            if !bytes.is_empty() {
                *noted.0.lock() = Some(Instant::now());
            }
        };
        (Stream::Other(Box::new(InspectReader::new(stream, note))), heard)
    }

    pub fn get(&self) -> Option<Instant> {
        *self.0.lock()
    }
}
