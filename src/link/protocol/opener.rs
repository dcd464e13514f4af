//! The end of a link that opens streams, as HTTP/2's client: a hub's, or an importer's.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::channel::Channel;
use super::message::{Notice, Opening};
use super::meter::{LinkCounters, shorten_queue};
use super::session::{
    LinkConnection, MAX_STREAMS, SETUP_TIMEOUT, Upgraded, configured, ended, with_room_for_frames,
};
use crate::dial::{Attempt, Pace, race};
use crate::net::{self, Stream};

/// How long a link has, beyond two round trips, before the next is asked as well.
const PATIENCE: Duration = Duration::from_millis(200);
const MAX_PATIENCE: Duration = Duration::from_secs(1);
pub const GIVE_UP: Duration = Duration::from_secs(10);
/// How long a socket's peer has to take what is left for it, once the other end of the link is gone.
const LINGER: Duration = Duration::from_secs(2);

pub struct Opener {
    requests: SendRequest<Bytes>,
    pub connection: Arc<LinkConnection>,
}

/// Why no link took a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unserved {
    NoLink,
    Draining,
    Full,
    Declined,
    Unanswered,
}

impl Opener {
    /// Keeps the link until it ends, and returns why it did. It is ready at the first call of `on_notice`.
    pub async fn run(
        Upgraded { tls, heard, version, peer_release }: Upgraded,
        counters: Arc<LinkCounters>,
        changes: watch::Receiver<()>,
        own: impl Fn() -> Notice,
        mut on_notice: impl FnMut(&Arc<Self>),
    ) -> String {
        let handshake =
            configured!(h2::client::Builder::new()).enable_push(false).handshake(with_room_for_frames(tls));
        let (requests, mut driver) = match timeout(SETUP_TIMEOUT, handshake).await {
            Ok(Ok(halves)) => halves,
            Ok(Err(error)) => return ended(Err(error)),
            Err(_) => return "the other end did not start HTTP/2".to_owned(),
        };
        let opener = Arc::new(Self {
            requests,
            connection: LinkConnection::new(version, peer_release, heard, counters),
        });
        let control = async {
            let Ok(Ok(control)) = timeout(SETUP_TIMEOUT, opener.clone().ask(&Opening::Control)).await else {
                return "the other end did not accept the control stream".to_owned();
            };
            opener.connection.exchange_notices(control, changes, own, || on_notice(&opener)).await
        };
        let pings = driver.ping_pong();
        let work = async {
            tokio::select! {
                outcome = driver => ended(outcome),
                why = control => why,
            }
        };
        opener.connection.supervise(pings, work).await
    }

    /// None of the caller's bytes is sent before the other end accepts, so another link can still take it.
    async fn ask(self: Arc<Self>, opening: &Opening) -> Result<Channel, Unserved> {
        // Only callers count as traffic.
        let meter = matches!(opening, Opening::Caller { .. })
            .then(|| self.connection.meter.clone())
            .unwrap_or_default();
        let (channel, pump) = Channel::new(meter.clone());
        let request = opening.render().map_err(|_| Unserved::Declined)?;
        let mut requests = self.requests.clone().ready().await.map_err(|_| Unserved::NoLink)?;
        let (response, send) = requests.send_request(request, false).map_err(|error| {
            // Its stream ids are used up, say. A fresh link is dialled.
            self.connection.close(&format!("the link can open no more streams: {error}"));
            Unserved::NoLink
        })?;
        let response = response.await.map_err(|_| Unserved::NoLink)?;
        if !response.status().is_success() {
            return Err(Unserved::Declined);
        }
        meter.counters.streams.fetch_add(1, Relaxed);
        tokio::spawn(pump.run(send, response.into_body()));
        Ok(channel)
    }
}

/// Asks one link after another, without giving up on those that are slow. The first to accept wins.
///
/// `choose` gets those that were asked, and gives the next.
pub async fn open(
    opening: &Opening,
    choose: impl Fn(&[Arc<Opener>]) -> Result<Arc<Opener>, Unserved>,
) -> Result<Channel, Unserved> {
    let (mut asked, mut why_no_more) = (Vec::new(), Unserved::NoLink);
    let attempt = |_| {
        let link = choose(&asked).map_err(|why| why_no_more = why).ok()?;
        asked.push(link.clone());
        let patience = MAX_PATIENCE.min(PATIENCE + 2 * link.connection.meter.round_trip());
        Some(Attempt::new(link.clone(), patience, link.ask(opening)))
    };
    let raced = race(Pace::Steady, attempt, |link: Arc<Opener>| link.connection.suspect());
    // Boxed, so that an idle caller does not keep the memory of its opening.
    let outcome = Box::pin(timeout(GIVE_UP, raced)).await;
    match outcome.map_err(|_| Unserved::Unanswered)? {
        Ok((_, channel)) => Ok(channel),
        Err(failures) if failures.iter().any(|(_, why)| *why == Unserved::Declined) => {
            Err(Unserved::Declined)
        }
        Err(_) => Err(why_no_more),
    }
}

/// The best link that has not been `asked`: responsive, then not draining, then least busy.
pub fn best(
    links: impl IntoIterator<Item = Arc<Opener>>,
    asked: &[Arc<Opener>],
) -> Result<Arc<Opener>, Unserved> {
    let is_usable = |link: &Arc<Opener>| {
        !link.connection.is_closed() && !asked.iter().any(|asked| Arc::ptr_eq(asked, link))
    };
    let best = links.into_iter().filter(is_usable).min_by_key(|link| {
        let (connection, streams) = (&link.connection, link.connection.open_streams());
        let is_draining = connection.peer().is_some_and(|peer| peer.draining);
        // Under load a live link may miss a ping too, but it was heard from more lately.
        let overdue = (!connection.is_responsive()).then(|| connection.silence());
        (streams >= MAX_STREAMS.into(), overdue, is_draining, streams)
    });
    let best = best.ok_or(Unserved::NoLink)?;
    if best.connection.open_streams() >= MAX_STREAMS.into() { Err(Unserved::Full) } else { Ok(best) }
}

/// Copies between a socket and a stream until both have ended.
pub async fn carry(socket: Stream, channel: Channel, is_caller: bool, counts: &[&net::copy::Traffic]) {
    let spent = channel.spent();
    shorten_queue(&socket);
    let channel = Stream::Other(Box::new(channel));
    let (caller, target) = if is_caller { (socket, channel) } else { (channel, socket) };
    tokio::select! {
        outcome = net::copy::both_ways(caller, target, counts) => {
            tracing::debug!(?outcome, "a carried connection ended");
        }
        // A peer that neither reads nor writes would never notice.
        () = async { spent.cancelled().await; sleep(LINGER).await } => {}
    }
}
