//! A site's links to the addresses of its hub, and the streams that the hub opens on them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::{Request, Response, StatusCode};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::arrival::{Arrival, HubDrain};
use super::dial::{HubClient, LinkError, Upgraded};
use crate::dial::{Peers, Protocol, Route};
use crate::link::channel::{Channel, Pump};
use crate::link::hello::Purpose;
use crate::link::message::{Notice, Opening};
use crate::link::meter::LinkCounters;
use crate::link::session::{LinkConnection, MAX_STREAMS, configured, ended};
use crate::net::Stream;
use crate::telemetry::{Reason, Refusals};

const SETUP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct HubLinks {
    pub client: HubClient,
    /// Its changes also tell every link that its notice may be out of date.
    pub peers: Peers<Arc<LinkConnection>>,
    pub refusals: Refusals,
    pub deliver: Arc<dyn Fn(Arrival) + Send + Sync>,
    pub counters: Arc<LinkCounters>,
    pub draining: AtomicBool,
    pub is_closed: AtomicBool,
}

impl Protocol for HubLinks {
    type Opened = Upgraded;
    type Session = Arc<LinkConnection>;

    fn peers(&self) -> &Peers<Self::Session> {
        &self.peers
    }

    async fn open(&self, route: &Route) -> Result<Upgraded, String> {
        self.client.dial(route, Purpose::Serve).await.map_err(|error| {
            let reason = match &error {
                LinkError::Dial(_, failure) if failure.cause.is_certificate() => Reason::LinkHubCertificate,
                LinkError::Dial(..) => return error.to_string(),
                LinkError::NotAHub(_) => Reason::LinkHello,
                LinkError::Refused { .. } => Reason::LinkRefused,
            };
            self.refusals.record(&self.client.link.name, reason, None, &format!("{}: {error}", route.target));
            error.to_string()
        })
    }

    async fn serve(&self, route: &Route, upgraded: Upgraded) -> String {
        HubConnection { site: self, route }.serve(upgraded).await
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

struct HubConnection<'a> {
    site: &'a HubLinks,
    route: &'a Route,
}

impl HubConnection<'_> {
    /// Returns why the link ended.
    async fn serve(&self, Upgraded { tls, heard, welcome }: Upgraded) -> String {
        // The hub counts callers; the margin is for the control stream and those that are closing.
        let handshake =
            configured!(h2::server::Builder::new()).max_concurrent_streams(2 * MAX_STREAMS).handshake(tls);
        let mut connection = match timeout(SETUP_TIMEOUT, handshake).await {
            Ok(Ok(connection)) => connection,
            Ok(Err(error)) => return ended(Err(error)),
            Err(_) => return "the hub did not start HTTP/2".to_owned(),
        };
        let session =
            LinkConnection::new(welcome.version, welcome.release, heard, self.site.counters.clone());
        let pings = connection.ping_pong();
        let (control_opened, control) = oneshot::channel();
        let accept = async {
            let mut control_opened = Some(control_opened);
            loop {
                match connection.accept().await.transpose() {
                    Ok(Some((request, respond))) => {
                        self.answer(request, respond, &session, &mut control_opened)
                    }
                    outcome => return ended(outcome.map(drop)),
                }
            }
        };
        let work = async {
            tokio::select! {
                why = accept => why,
                why = self.control(control, &session) => why,
            }
        };
        session.supervise(pings, work).await
    }

    fn answer(
        &self,
        request: Request<RecvStream>,
        mut respond: SendResponse<Bytes>,
        session: &LinkConnection,
        control_opened: &mut Option<oneshot::Sender<Channel>>,
    ) {
        let link = &self.site.client.link.name;
        let (is_relay, relayed) = oneshot::channel();
        let pump = match Opening::parse(&request) {
            Ok(Opening::Control) => {
                let (channel, pump) = Channel::new(Arc::default());
                control_opened.take().and_then(|opened| opened.send(channel).ok()).map(|()| pump)
            }
            Ok(Opening::Caller { .. }) if self.site.is_closed.load(Relaxed) => None,
            Ok(Opening::Caller { target, peer }) => {
                let (channel, pump) = Channel::new(session.meter.clone());
                let stream = Stream::Other(Box::new(channel));
                let is_replaced = session.peer_draining.is_cancelled() && self.has_other_hubs();
                let hub = HubDrain { is_replaced, is_relay };
                (self.site.deliver)(Arrival { link: link.clone(), target, peer, stream, hub });
                let accepted = Some(pump).filter(Pump::is_wanted);
                accepted.inspect(|_| _ = self.site.counters.streams.fetch_add(1, Relaxed))
            }
            Err(error) => {
                self.site.refusals.record(link, Reason::LinkStream, None, &error.to_string());
                None
            }
        };
        let mut response = Response::new(());
        *response.status_mut() = if pump.is_some() { StatusCode::OK } else { StatusCode::FORBIDDEN };
        // If this fails, the hub has already given the caller to another link.
        if let (Ok(send), Some(pump)) = (respond.send_response(response, pump.is_none()), pump) {
            let (reset, hub_draining, receive) =
                (pump.resetter(), session.peer_draining.clone(), request.into_body());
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
                    () = pump.run(send, receive) => {}
                }
            });
        }
    }

    fn has_other_hubs(&self) -> bool {
        self.site.peers.any(|address, other| {
            *address != self.route.target && other.peer().is_some_and(|hub| !hub.draining)
        })
    }

    async fn control(&self, control: oneshot::Receiver<Channel>, session: &Arc<LinkConnection>) -> String {
        let Ok(Ok(control)) = timeout(SETUP_TIMEOUT, control).await else {
            return "the hub did not open the control stream".to_owned();
        };
        let own = || Notice {
            draining: self.site.draining.load(Relaxed),
            other_hubs: self.has_other_hubs(),
            ends_relays: true,
        };
        session.exchange_notices(control, self.site.peers.changes(), own, || self.set_up(session)).await
    }

    fn set_up(&self, session: &Arc<LinkConnection>) {
        if self.site.peers.set_up(self.route, session.clone()) {
            self.site.counters.links.fetch_add(1, Relaxed);
            tracing::info!(link = &*self.site.client.link.name, address = %self.route.target, "link up");
        }
    }
}
