//! Keeps one address of a hub linked, and serves the streams that the hub opens.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use h2::RecvStream;
use h2::server::SendResponse;
use http::{Request, Response, StatusCode};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::dial::{DialError, Upgraded};
use super::{Arrival, HubDrain, Shared};
use crate::link::channel::{Channel, Pump};
use crate::link::hello::Purpose;
use crate::link::message::{Notice, Opening};
use crate::link::session::{LinkConnection, MAX_STREAMS, configured, ended};
use crate::net::{HostPort, Stream};
use crate::telemetry::Reason;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Short, because a hub that returns has no way to call its sites.
const MAX_PAUSE: Duration = Duration::from_secs(3);
/// A link that ends sooner counts as a failed attempt.
const SETTLED: Duration = Duration::from_secs(5);
const SETUP_TIMEOUT: Duration = Duration::from_secs(10);
const RETIREMENT_CHECK: Duration = Duration::from_secs(1);

/// Runs until DNS no longer gives `address` and its link has no callers.
pub async fn keep(site: Arc<Shared>, hub: HostPort, address: HostPort) {
    let connection = HubConnection { site, hub, address };
    tokio::select! {
        () = connection.link_for_ever() => {}
        () = connection.retire() => {
            let link = &*connection.site.dialer.link.name;
            tracing::info!(link, address = %connection.address, "a hub's address has left DNS");
        }
    }
}

struct HubConnection {
    site: Arc<Shared>,
    hub: HostPort,
    address: HostPort,
}

impl HubConnection {
    async fn link_for_ever(&self) {
        let mut backoff = Backoff::default();
        loop {
            let upgraded = self.dial_until_upgraded(&mut backoff).await;
            let since = Instant::now();
            self.set_down(self.serve(upgraded).await);
            if since.elapsed() >= SETTLED {
                backoff = Backoff::default();
            }
            sleep(backoff.next()).await;
        }
    }

    /// Attempts overlap, so that one which hangs delays neither the next nor a slow success.
    async fn dial_until_upgraded(&self, backoff: &mut Backoff) -> Upgraded {
        let mut attempts = FuturesUnordered::new();
        let mut next = Instant::now();
        loop {
            tokio::select! {
                () = sleep_until(next) => {
                    attempts.push(self.site.dialer.dial(&self.hub, &self.address, Purpose::Serve));
                    next = Instant::now() + with_jitter(MAX_PAUSE);
                }
                Some(outcome) = attempts.next() => match outcome {
                    Ok(upgraded) => return upgraded,
                    Err(error) => {
                        self.record(&error);
                        self.set_down(error.to_string());
                        next = next.min(Instant::now() + backoff.next());
                    }
                },
            }
        }
    }

    fn record(&self, error: &DialError) {
        let reason = match error {
            DialError::WrongCertificate | DialError::Clock => Reason::LinkHubCertificate,
            DialError::NotAHub(_) => Reason::LinkHello,
            DialError::Refused { .. } => Reason::LinkRefused,
            _ => return,
        };
        let detail = format!("{}: {error}", self.address);
        self.site.refusals.record(&self.site.dialer.link.name, reason, None, &detail);
    }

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
        let link = &self.site.dialer.link.name;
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
        self.site
            .state
            .lock()
            .sessions()
            .any(|(address, other)| *address != self.address && other.peer().is_some_and(|hub| !hub.draining))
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
        session.exchange_notices(control, self.site.changes.subscribe(), own, || self.set_up(session)).await
    }

    fn set_up(&self, session: &Arc<LinkConnection>) {
        if let Some(addresses) = self.site.state.lock().addresses.get_mut(&self.address)
            && addresses.session.replace(session.clone()).is_none()
        {
            addresses.error = None;
            self.site.counters.links.fetch_add(1, Relaxed);
            tracing::info!(link = &*self.site.dialer.link.name, address = %self.address, "link up");
        }
        self.site.changes.send_replace(());
    }

    fn set_down(&self, reason: String) {
        if let Some(addresses) = self.site.state.lock().addresses.get_mut(&self.address) {
            if addresses.error.as_ref() != Some(&reason) {
                let link = &*self.site.dialer.link.name;
                tracing::warn!(link, address = %self.address, reason, "link down");
            }
            (addresses.session, addresses.error) = (None, Some(reason));
        }
        self.site.changes.send_replace(());
    }

    /// Returns once the address is forgotten. Until its callers have left, a link outlives its DNS record.
    async fn retire(&self) {
        let mut changes = self.site.changes.subscribe();
        loop {
            if self.site.state.lock().is_wanted(&self.address) {
                let _ = changes.changed().await;
                continue;
            }
            sleep(RETIREMENT_CHECK).await;
            let mut state = self.site.state.lock();
            let is_busy =
                state.sessions().any(|(at, session)| *at == self.address && session.open_streams() > 0);
            if !is_busy && !state.is_wanted(&self.address) {
                state.addresses.remove(&self.address);
                self.site.changes.send_replace(());
                return;
            }
        }
    }
}

#[derive(Default)]
struct Backoff(Duration);

impl Backoff {
    fn next(&mut self) -> Duration {
        self.0 = (self.0 * 2).clamp(FIRST_PAUSE, MAX_PAUSE);
        with_jitter(self.0)
    }
}

/// Between half and all of `pause`, so that the sites of a restarted hub do not all come at once.
fn with_jitter(pause: Duration) -> Duration {
    pause.mul_f64(0.5 + fastrand::f64() / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_to_a_limit_and_differ() {
        let mut backoff = Backoff::default();
        let pauses: Vec<Duration> = (0..1000).map(|_| backoff.next()).collect();
        assert!(pauses[0] <= FIRST_PAUSE);
        assert!(pauses[10..].iter().all(|pause| (MAX_PAUSE / 2..=MAX_PAUSE).contains(pause)));
        assert!(pauses[10..].iter().any(|pause| *pause != pauses[10]));
    }
}
