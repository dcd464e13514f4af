//! Keeps a connection to every address of a server, as DNS has them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::backoff::{Backoff, shortened};
use super::dialer::{Dialer, Route};
use super::dns::HostWatcher;
use super::failure::Failure;
use crate::net::{Host, HostPort};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Short, because a server that returns has no way to call its clients.
const MAX_PAUSE: Duration = Duration::from_secs(3);
/// A connection that ends sooner counts as a failed attempt.
const SETTLED: Duration = Duration::from_secs(5);
const RETIREMENT_CHECK: Duration = Duration::from_secs(1);

/// What is spoken on the connections. Errors are text for the operator.
pub trait Protocol: Send + Sync + 'static {
    type Opened: Send;
    type Session: Clone + Send + Sync + 'static;

    fn peers(&self) -> &Peers<Self::Session>;

    /// One attempt, which ends by itself. Several may run at once.
    fn open(&self, route: &Route) -> impl Future<Output = Result<Self::Opened, String>> + Send;

    /// Calls [`Peers::set_up`] when the connection is ready, and returns why it ended.
    fn serve(&self, route: &Route, opened: Self::Opened) -> impl Future<Output = String> + Send;

    /// A busy connection outlives its DNS record.
    fn is_busy(session: &Self::Session) -> bool;

    /// The route is down, for another reason than before.
    fn on_down(&self, route: &Route, reason: &str);

    /// The route has left DNS, and is forgotten.
    fn on_retired(&self, route: &Route);
}

/// The state of the connections to one server.
pub struct Peers<S> {
    state: Mutex<State<S>>,
    changes: watch::Sender<()>,
}

struct State<S> {
    /// What each listed address stands for, or why it stands for nothing; no failure until DNS has answered.
    listed: BTreeMap<HostPort, Result<Vec<Route>, Option<Failure>>>,
    /// By target, so names that share an IP share its connection.
    peers: BTreeMap<HostPort, Peer<S>>,
}

#[derive(Clone)]
pub struct Peer<S> {
    pub route: Route,
    pub session: Option<S>,
    pub error: Option<String>,
}

impl<S: Clone + Send + Sync + 'static> Peers<S> {
    pub fn new() -> Self {
        let state = State { listed: BTreeMap::new(), peers: BTreeMap::new() };
        Self { state: Mutex::new(state), changes: watch::Sender::default() }
    }

    /// Follows `listed`, with a task for each route. It never returns, and dropping it ends the tasks.
    pub async fn keep<P: Protocol<Session = S>>(protocol: Arc<P>, dialer: Dialer, listed: Vec<HostPort>) {
        let hosts: Vec<_> = listed.iter().filter_map(|address| dialer.host_to_resolve(address)).collect();
        let (mut follower, mut tasks) = (HostWatcher::new(&dialer.resolver, hosts), JoinSet::new());
        loop {
            // With a proxy there are no answers, and none is needed.
            let mut answers = follower.latest().into_iter();
            for address in &listed {
                let answer = answers.next().unwrap_or_default();
                let routes = dialer.routes_from(address, &answer);
                let routes = routes.map_err(|failure| Some(failure).filter(|_| !answer.is_pending()));
                for route in protocol.peers().list(address, routes) {
                    tasks.spawn(keep_route(protocol.clone(), route));
                }
            }
            follower.changed().await;
            while tasks.try_join_next().is_some() {}
        }
    }

    pub fn all(&self) -> Vec<Peer<S>> {
        self.state.lock().peers.values().cloned().collect()
    }

    /// The connections that are up. Those whose address has left DNS count only while there is no other.
    pub fn sessions(&self) -> Vec<S> {
        let state = self.state.lock();
        let up = state.peers.iter().filter_map(|(target, peer)| Some((target, peer.session.clone()?)));
        let (listed, left): (Vec<_>, Vec<_>) = up.partition(|(target, _)| state.is_listed(target));
        if listed.is_empty() { left } else { listed }.into_iter().map(|(_, session)| session).collect()
    }

    /// The listed names that have no IP, with the reason once DNS has given one.
    pub fn unresolved(&self) -> Vec<(HostPort, Option<Failure>)> {
        let state = self.state.lock();
        state.listed.iter().filter_map(|(name, routes)| Some((name.clone(), routes.clone().err()?))).collect()
    }

    pub fn set_up(&self, route: &Route, session: S) {
        self.replace(route, Some(session), None);
    }

    /// Fires when a route or its state has changed.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    fn notify(&self) {
        self.changes.send_replace(());
    }

    fn replace(&self, route: &Route, session: Option<S>, error: Option<String>) -> Option<Peer<S>> {
        let new = Peer { route: route.clone(), session, error };
        let before = self.state.lock().peers.get_mut(&route.target).map(|peer| std::mem::replace(peer, new));
        self.notify();
        before
    }

    /// Returns the routes that are new.
    fn list(&self, address: &HostPort, routes: Result<Vec<Route>, Option<Failure>>) -> Vec<Route> {
        let mut state = self.state.lock();
        let mut new = routes.clone().unwrap_or_default();
        new.retain(|route| !state.peers.contains_key(&route.target));
        for route in &new {
            state
                .peers
                .insert(route.target.clone(), Peer { route: route.clone(), session: None, error: None });
        }
        state.listed.insert(address.clone(), routes);
        self.notify();
        new
    }

    /// Returns once `target` has left DNS, is idle, and is forgotten.
    async fn retire(&self, target: &HostPort, is_busy: fn(&S) -> bool) {
        let mut changes = self.changes();
        loop {
            if self.state.lock().is_listed(target) {
                let _ = changes.changed().await;
                continue;
            }
            sleep(RETIREMENT_CHECK).await;
            let mut state = self.state.lock();
            let session = state.peers.get(target).and_then(|peer| peer.session.as_ref());
            if !session.is_some_and(is_busy) && !state.is_listed(target) {
                state.peers.remove(target);
                return self.notify();
            }
        }
    }
}

impl Route {
    /// `None` if a proxy resolves the name.
    pub fn socket_addr(&self) -> Option<SocketAddr> {
        if let Host::Ip(ip) = self.target.host { Some(SocketAddr::new(ip, self.target.port)) } else { None }
    }
}

impl<S> State<S> {
    fn is_listed(&self, target: &HostPort) -> bool {
        self.listed.values().flatten().flatten().any(|route| route.target == *target)
    }
}

async fn keep_route<P: Protocol>(protocol: Arc<P>, route: Route) {
    tokio::select! {
        () = reconnect(&*protocol, &route) => {}
        () = protocol.peers().retire(&route.target, P::is_busy) => protocol.on_retired(&route),
    }
}

async fn reconnect<P: Protocol>(protocol: &P, route: &Route) {
    let mut backoff = Backoff::capped(FIRST_PAUSE, MAX_PAUSE);
    loop {
        let opened = open(protocol, route, &mut backoff).await;
        let since = Instant::now();
        set_down(protocol, route, protocol.serve(route, opened).await);
        if since.elapsed() >= SETTLED {
            backoff.reset();
        }
        sleep(backoff.next_pause()).await;
    }
}

/// Retries until it succeeds. Attempts overlap, so that one which hangs delays neither the next nor a
/// slow success.
async fn open<P: Protocol>(protocol: &P, route: &Route, backoff: &mut Backoff) -> P::Opened {
    let (mut attempts, mut next) = (FuturesUnordered::new(), Instant::now());
    loop {
        tokio::select! {
            () = sleep_until(next) => {
                attempts.push(protocol.open(route));
                next = Instant::now() + shortened(MAX_PAUSE);
            }
            Some(outcome) = attempts.next() => match outcome {
                Ok(opened) => return opened,
                Err(reason) => {
                    set_down(protocol, route, reason);
                    next = next.min(Instant::now() + backoff.next_pause());
                }
            },
        }
    }
}

fn set_down<P: Protocol>(protocol: &P, route: &Route, reason: String) {
    let before = protocol.peers().replace(route, None, Some(reason.clone()));
    if before.is_some_and(|before| before.error.as_ref() != Some(&reason)) {
        protocol.on_down(route, &reason);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_that_has_left_dns_is_used_only_while_no_other_is_up() {
        let (peers, name) = (Peers::new(), HostPort::parse("exporter.test:1", None).unwrap());
        let [old, new] = [1, 2].map(|host| Route {
            host: name.clone(),
            target: SocketAddr::from(([192, 0, 2, host], 1)).into(),
        });
        peers.list(&name, Ok(vec![old.clone()]));
        peers.set_up(&old, "old");
        peers.list(&name, Ok(vec![new.clone()]));
        assert_eq!(peers.sessions(), ["old"]);
        peers.set_up(&new, "new");
        assert_eq!(peers.sessions(), ["new"]);
    }
}
