//! The end of a link that opens streams, as HTTP/2's client: a hub's, or an importer's.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::channel::Channel;
use super::message::Opening;
use super::session::{LinkConnection, MAX_STREAMS, Started, configured};
use crate::dial::{Attempt, Pace, race};
use crate::net::Io;
use crate::telemetry::{Reason, Refusal};

/// How long a link has, beyond two round trips, before the next is asked as well.
const HEDGE_DELAY: Duration = Duration::from_millis(200);
const MAX_HEDGE_DELAY: Duration = Duration::from_secs(1);
/// A link that has died is closed much sooner. This long is for one that is slow and full.
const OPEN_TIMEOUT: Duration = Duration::from_secs(30);

/// Why no link took a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unserved {
    NoLink,
    Full,
    Declined,
    Unanswered,
}

impl Unserved {
    /// `peer` is the role of the other end, and `what` the thing that the stream was for.
    pub fn refusal(self, peer: &str, what: &str) -> Refusal {
        let (reason, why) = match self {
            Self::NoLink => {
                (Reason::LinkDown, format!("no link to the {peer} is up; see `status` on both ends"))
            }
            Self::Full => (Reason::LinkFull, format!("every link to the {peer} has {MAX_STREAMS} callers")),
            Self::Declined => (
                Reason::LinkDeclined,
                format!(
                    "the {peer} does not serve that over this link, is at a limit, or one end is draining"
                ),
            ),
            Self::Unanswered => {
                (Reason::LinkDown, format!("the {peer} did not answer in {} s", OPEN_TIMEOUT.as_secs()))
            }
        };
        Refusal::new(reason, format!("{what} was not served: {why}"))
    }
}

impl LinkConnection {
    /// Drives the connection until it ends.
    pub(super) async fn open_streams_over(&self, io: Box<dyn Io>, started: Started) -> Result<(), h2::Error> {
        let (requests, mut driver) =
            configured!(h2::client::Builder::new()).enable_push(false).handshake(io).await?;
        let (pings, _) = (driver.ping_pong(), self.requests.set(requests));
        let control = async {
            // Without a control stream no notice comes, which ends the link.
            if let Ok(control) = self.request(&Opening::Control).await {
                let _ = started.send((pings, control));
            }
            std::future::pending().await
        };
        tokio::select! { outcome = driver => outcome, outcome = control => outcome }
    }

    async fn ask(self: Arc<Self>, opening: &Opening) -> Result<Channel, Unserved> {
        self.closed.run_until_cancelled(self.ready.wait()).await.ok_or(Unserved::NoLink)?;
        self.request(opening).await
    }

    /// None of the caller's bytes is sent before the other end accepts, so another link can still take it.
    async fn request(&self, opening: &Opening) -> Result<Channel, Unserved> {
        let (channel, pump) = Channel::new(self.meter.clone(), matches!(opening, Opening::Caller { .. }));
        let request = opening.render().map_err(|_| Unserved::Declined)?;
        let requests = self.requests.get().cloned().ok_or(Unserved::NoLink)?;
        let mut requests = requests.ready().await.map_err(|_| Unserved::NoLink)?;
        let (response, send) = requests.send_request(request, false).map_err(|error| {
            // Its stream ids are used up, say. A fresh link is dialled.
            self.close(&format!("the link can open no more streams: {error}"));
            Unserved::NoLink
        })?;
        let response = response.await.map_err(|_| Unserved::NoLink)?;
        if !response.status().is_success() {
            return Err(Unserved::Declined);
        }
        tokio::spawn(pump.run(Some((send, response.into_body())), std::future::pending()));
        Ok(channel)
    }
}

/// Asks one of `links` after another, without giving up on those that are slow. The first to accept wins.
pub async fn open(
    opening: &Opening,
    links: impl Fn() -> Vec<Arc<LinkConnection>>,
) -> Result<Channel, Unserved> {
    let (mut asked, mut why_no_more) = (Vec::new(), Unserved::NoLink);
    let attempt = |_| {
        let link = best(links(), &asked).map_err(|why| why_no_more = why).ok()?;
        asked.push(link.clone());
        let delay = MAX_HEDGE_DELAY.min(HEDGE_DELAY + 2 * link.meter.round_trips().latest);
        Some(Attempt::new(link.clone(), delay, link.ask(opening)))
    };
    // Boxed, so that an idle caller does not keep the memory of its opening.
    let outcome = Box::pin(timeout(
        OPEN_TIMEOUT,
        race(Pace::Steady, attempt, |link: Arc<LinkConnection>| link.suspect()),
    ))
    .await;
    match outcome.map_err(|_| Unserved::Unanswered)? {
        Ok((_, channel)) => Ok(channel),
        Err(failures) if failures.iter().any(|(_, why)| *why == Unserved::Declined) => {
            Err(Unserved::Declined)
        }
        Err(_) => Err(why_no_more),
    }
}

/// The best link that has not been `asked`: responsive, then not draining, then least busy.
fn best(
    mut links: Vec<Arc<LinkConnection>>,
    asked: &[Arc<LinkConnection>],
) -> Result<Arc<LinkConnection>, Unserved> {
    links.retain(|link| !link.closed.is_cancelled() && !asked.iter().any(|asked| Arc::ptr_eq(asked, link)));
    let is_full = |link: &LinkConnection| link.open_streams() >= MAX_STREAMS.into();
    let best = links.into_iter().min_by_key(|link| {
        // Under load a live link may miss a ping too, but it was heard from more lately.
        let overdue = (!link.is_responsive()).then(|| link.silence());
        (is_full(link), !link.ready.initialized(), overdue, link.is_draining(), link.open_streams())
    });
    Some(best.ok_or(Unserved::NoLink)?).filter(|best| !is_full(best)).ok_or(Unserved::Full)
}
