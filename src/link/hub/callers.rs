//! One connection on a site's port: finding a link that takes it, and carrying it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::{Hub, Link, Port};
use crate::dial::{Attempt, Pace, race};
use crate::link::channel::Channel;
use crate::link::message::{Notice, Opening};
use crate::link::meter::shorten_queue;
use crate::link::session::MAX_STREAMS;
use crate::net::{self, Stream};
use crate::telemetry::Reason;

/// How long a link has, beyond two round trips, before the next is asked as well.
const PATIENCE: Duration = Duration::from_millis(200);
const MAX_PATIENCE: Duration = Duration::from_secs(1);
const GIVE_UP: Duration = Duration::from_secs(10);
/// How long a caller has to take what is left for it, once the site's end is gone.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
enum Unserved {
    #[error("no link of this site is up; see `status` on the site")]
    NoLink,
    #[error("this hub is draining, and the site has another")]
    Draining,
    #[error("every link of this site has {MAX_STREAMS} callers")]
    Full,
    #[error(
        "the site declined it: the target does not list this link in `links`, a limit is reached, or one end is draining"
    )]
    Declined,
    #[error("the site did not answer in {} s", GIVE_UP.as_secs())]
    Unanswered,
}

impl Unserved {
    fn reason(&self) -> Reason {
        match self {
            Self::NoLink | Self::Unanswered => Reason::LinkDown,
            Self::Draining => Reason::Draining,
            Self::Full => Reason::LinkFull,
            Self::Declined => Reason::LinkDeclined,
        }
    }
}

impl Hub {
    /// Serves one connection on the port that `site` has for `target`, until it ends.
    pub async fn serve_caller(&self, site: &str, target: &str, stream: Stream, peer: SocketAddr) {
        // Without one, a reload has just removed it.
        let Some(port) = self.port(site, target) else { return };
        let may_be_relay = !self.draining.load(Relaxed) || !self.ends_relays(site);
        let _relay = may_be_relay.then(|| port.relays.token());
        let serve = async {
            let opening = Opening::Caller { target: target.to_owned(), peer };
            // Boxed, so that an idle caller does not keep the memory of its opening.
            let opened = Box::pin(timeout(GIVE_UP, self.open(site, &opening))).await;
            match opened.unwrap_or(Err(Unserved::Unanswered)) {
                Ok(channel) => carry(stream, channel, &port).await,
                Err(why) => {
                    let detail = format!("a caller for {target} was closed: {why}");
                    self.refusals.record(site, why.reason(), Some(peer.ip()), &detail);
                }
            }
        };
        port.removed.run_until_cancelled(serve).await;
    }

    fn ends_relays(&self, site: &str) -> bool {
        let state = self.state.lock();
        let mut links = state.sites.get(site).into_iter().flat_map(|site| &site.links);
        links.all(|link| link.session.peer().is_some_and(|site| site.ends_relays))
    }

    /// Asks one link after another, without giving up on those that are slow. The first to accept wins.
    async fn open(&self, site: &str, opening: &Opening) -> Result<Channel, Unserved> {
        let (mut asked, mut why_no_more) = (Vec::new(), Unserved::NoLink);
        let attempt = |_| {
            let link = self.choose(site, &asked).map_err(|why| why_no_more = why).ok()?;
            asked.push(link.clone());
            let patience = MAX_PATIENCE.min(PATIENCE + 2 * link.session.meter.round_trip());
            Some(Attempt::new(link.clone(), patience, ask(link, opening)))
        };
        match race(Pace::Steady, attempt, |link: Arc<Link>| link.session.suspect()).await {
            Ok((_, channel)) => Ok(channel),
            Err(failures) if failures.iter().any(|(_, why)| matches!(why, Unserved::Declined)) => {
                Err(Unserved::Declined)
            }
            Err(_) => Err(why_no_more),
        }
    }

    /// The best link that has not been `asked`: responsive, then not draining, then least busy.
    fn choose(&self, site: &str, asked: &[Arc<Link>]) -> Result<Arc<Link>, Unserved> {
        let state = self.state.lock();
        let links = state.sites.get(site).into_iter().flat_map(|site| &site.links);
        let is_new = |link: &&Arc<Link>| !asked.iter().any(|asked| Arc::ptr_eq(asked, link));
        let best = links.filter(is_new).filter(|link| !link.session.is_closed()).min_by_key(|link| {
            let (session, streams) = (&link.session, link.session.open_streams());
            let is_draining = session.peer().is_some_and(|site| site.draining);
            // Under load a live link may miss a ping too, but it was heard from more lately.
            let overdue = (!session.is_responsive()).then(|| session.silence());
            (streams >= MAX_STREAMS.into(), overdue, is_draining, streams)
        });
        let best = best.ok_or(Unserved::NoLink)?;
        // An older site would start relays that last until this hub stops.
        let is_better_elsewhere = |site: Notice| site.other_hubs && !site.ends_relays;
        if self.draining.load(Relaxed) && best.session.peer().is_some_and(is_better_elsewhere) {
            return Err(Unserved::Draining);
        }
        if best.session.open_streams() >= MAX_STREAMS.into() {
            return Err(Unserved::Full);
        }
        Ok(best.clone())
    }
}

/// None of the caller's bytes is sent before the site accepts, so another link can still take it.
async fn ask(link: Arc<Link>, opening: &Opening) -> Result<Channel, Unserved> {
    let (channel, pump) = Channel::new(link.session.meter.clone());
    let request = opening.render().map_err(|_| Unserved::Declined)?;
    let mut requests = link.requests.clone().ready().await.map_err(|_| Unserved::NoLink)?;
    let (response, send) = requests.send_request(request, false).map_err(|error| {
        // Its stream ids are used up, say. The site dials a fresh one.
        link.session.close(&format!("the link can open no more streams: {error}"));
        Unserved::NoLink
    })?;
    let response = response.await.map_err(|_| Unserved::NoLink)?;
    if !response.status().is_success() {
        return Err(Unserved::Declined);
    }
    link.session.meter.counters.streams.fetch_add(1, Relaxed);
    tokio::spawn(pump.run(send, response.into_body()));
    Ok(channel)
}

async fn carry(caller: Stream, channel: Channel, port: &Port) {
    let _counted = Counted::on(port);
    let spent = channel.spent();
    shorten_queue(&caller);
    tokio::select! {
        outcome = net::copy::both_ways(caller, Stream::Other(Box::new(channel))) => {
            tracing::debug!(?outcome, "a caller's connection ended");
        }
        // A caller that neither reads nor writes would never notice.
        () = async { spent.cancelled().await; sleep(LINGER).await } => {}
    }
}

struct Counted<'a>(&'a Port);

impl<'a> Counted<'a> {
    fn on(port: &'a Port) -> Self {
        port.connections.fetch_add(1, Relaxed);
        port.connections_total.fetch_add(1, Relaxed);
        Self(port)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Relaxed);
    }
}
