//! One connection on a site's port: finding a link that takes it, and carrying it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Hub, Port};
use crate::link::message::{Notice, Opening};
use crate::link::opener::{self, GIVE_UP, Opener, Unserved};
use crate::link::session::MAX_STREAMS;
use crate::net::Stream;
use crate::telemetry::Reason;

fn explain(why: Unserved) -> (Reason, String) {
    match why {
        Unserved::NoLink => (Reason::LinkDown, "no link of this site is up; see `status` on the site".into()),
        Unserved::Draining => (Reason::Draining, "this hub is draining, and the site has another".into()),
        Unserved::Full => (Reason::LinkFull, format!("every link of this site has {MAX_STREAMS} callers")),
        Unserved::Declined => (
            Reason::LinkDeclined,
            "the site declined it: the target does not list this link in `links`, a limit is reached, or one end is draining".into(),
        ),
        Unserved::Unanswered => (Reason::LinkDown, format!("the site did not answer in {} s", GIVE_UP.as_secs())),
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
            match opener::open(&opening, |asked| self.choose(site, asked)).await.map_err(explain) {
                Ok(channel) => {
                    let _counted = Counted::on(&port);
                    opener::carry(stream, channel, true, &[]).await;
                }
                Err((reason, why)) => {
                    let detail = format!("a caller for {target} was closed: {why}");
                    self.refusals.record(site, reason, Some(peer.ip()), &detail);
                }
            }
        };
        port.removed.run_until_cancelled(serve).await;
    }

    fn ends_relays(&self, site: &str) -> bool {
        let state = self.state.lock();
        let mut links = state.sites.get(site).into_iter().flat_map(|site| &site.links);
        links.all(|link| link.opener.connection.peer().is_some_and(|site| site.ends_relays))
    }

    fn choose(&self, site: &str, asked: &[Arc<Opener>]) -> Result<Arc<Opener>, Unserved> {
        let state = self.state.lock();
        let links = state.sites.get(site).into_iter().flat_map(|site| &site.links);
        let best = opener::best(links.map(|link| link.opener.clone()), asked)?;
        // An older site would start relays that last until this hub stops.
        let is_better_elsewhere = |site: Notice| site.other_hubs && !site.ends_relays;
        if self.draining.load(Relaxed) && best.connection.peer().is_some_and(is_better_elsewhere) {
            return Err(Unserved::Draining);
        }
        Ok(best)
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
