//! A site's links to the addresses of its hub, and the streams that the hub opens on them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::arrival::{Arrival, HubDrain};
use crate::dial::{Peers, Protocol, Route};
use crate::link::channel::Channel;
use crate::link::client::LinkClient;
use crate::link::hello::Malformed;
use crate::link::message::{Notice, Opening};
use crate::link::meter::LinkCounters;
use crate::link::responder::{Incoming, respond};
use crate::link::session::{LinkConnection, Upgraded};
use crate::net::Stream;
use crate::telemetry::{Reason, Refusals};

pub struct HubLinks {
    pub client: LinkClient,
    /// Its changes also tell every link that its notice may be out of date.
    pub peers: Peers<Arc<LinkConnection>>,
    pub refusals: Refusals,
    pub deliver: Arc<dyn Fn(Arrival) + Send + Sync>,
    pub counters: Arc<LinkCounters>,
    pub draining: AtomicBool,
    pub is_closed: AtomicBool,
    pub targets: Mutex<Option<BTreeSet<String>>>,
}

impl Protocol for HubLinks {
    type Opened = Upgraded;
    type Session = Arc<LinkConnection>;

    fn peers(&self) -> &Peers<Self::Session> {
        &self.peers
    }

    async fn open(&self, route: &Route) -> Result<Upgraded, String> {
        self.client.link_to(route, &self.refusals).await
    }

    async fn serve(&self, route: &Route, upgraded: Upgraded) -> String {
        let own = || Notice {
            draining: self.draining.load(Relaxed),
            other_hubs: self.has_other_hubs(route),
            ends_relays: true,
            targets: self.targets.lock().clone(),
        };
        let on_notice = |session: &Arc<LinkConnection>| {
            if self.peers.set_up(route, session.clone()) {
                self.counters.links.fetch_add(1, Relaxed);
                tracing::info!(link = &*self.client.link.name, address = %route.target, "link up");
            }
        };
        let on_stream =
            |session: &Arc<LinkConnection>, opening, incoming| self.answer(route, session, opening, incoming);
        respond(upgraded, self.counters.clone(), self.peers.changes(), own, on_notice, on_stream).await
    }

    fn is_busy(session: &Self::Session) -> bool {
        session.open_streams() > 0
    }

    fn on_down(&self, route: &Route, reason: &str) {
        tracing::warn!(link = &*self.client.link.name, address = %route.target, reason, "link down");
    }

    fn on_retired(&self, route: &Route) {
        tracing::info!(link = &*self.client.link.name, address = %route.target, "a hub's address has left DNS");
    }
}

impl HubLinks {
    fn answer(
        &self,
        route: &Route,
        session: &LinkConnection,
        opening: Result<Opening, Malformed>,
        incoming: Incoming,
    ) {
        let link = &self.client.link.name;
        let (target, peer) = match opening {
            Ok(Opening::Caller { .. }) if self.is_closed.load(Relaxed) => return,
            Ok(Opening::Caller { target, peer }) => (target, peer),
            other => {
                let error = other.err().unwrap_or(Malformed("a stream is of a kind that no hub may open"));
                return self.refusals.record(link, Reason::LinkStream, None, &error.to_string());
            }
        };
        let ((channel, pump), (is_relay, relayed)) =
            (Channel::new(session.meter.clone()), oneshot::channel());
        let hub = HubDrain {
            is_replaced: session.peer_draining.is_cancelled() && self.has_other_hubs(route),
            is_relay,
        };
        (self.deliver)(Arrival {
            link: link.clone(),
            target,
            peer,
            stream: Stream::Other(Box::new(channel)),
            hub,
        });
        if !pump.is_wanted() {
            return;
        }
        self.counters.streams.fetch_add(1, Relaxed);
        let (reset, hub_draining, carry) =
            (pump.resetter(), session.peer_draining.clone(), incoming.accept(pump));
        tokio::spawn(async move {
            let reset_on_drain = async {
                if relayed.await.is_ok() {
                    hub_draining.cancelled().await;
                    reset();
                }
                std::future::pending().await
            };
            tokio::select! {
                biased;
                () = reset_on_drain => {}
                () = carry => {}
            }
        });
    }

    fn has_other_hubs(&self, route: &Route) -> bool {
        self.peers
            .any(|address, other| *address != route.target && other.peer().is_some_and(|hub| !hub.draining))
    }
}
