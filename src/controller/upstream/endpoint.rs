//! One dialled address: what its monitor, its warm connections and its consumers share.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::context::TlsDialer;
use super::health::AddressHealth;
use super::warm::Warm;
use crate::dial::{Cause, Failure, LifoSemaphore, QueueTime, Route, Stage};
use crate::net::Tls;
use crate::net::http::Client;

/// Callers set the real deadline. This one only keeps a dial from lasting for ever.
const DIAL_LIMIT: Duration = Duration::from_secs(30);
/// Handshakes in flight at a node nearby. With more, each login waits behind all of them.
const HANDSHAKES_NEAR: usize = 8;
/// Each such part of the round trip allows one more, because those on the wire cost the node nothing.
const ROUND_TRIP_PER_HANDSHAKE: Duration = Duration::from_millis(5);
/// A handshake that takes this much longer than its round trips is taken to hang, and gives up its permit.
const LONGEST_PERMIT: Duration = Duration::from_secs(1);
/// With `IDLE_SWEEP`, below the 30 s after which a controller closes an idle connection.
const IDLE_LIFETIME: Duration = Duration::from_secs(20);
const IDLE_SWEEP: Duration = Duration::from_secs(5);

pub struct Endpoint {
    pub route: Route,
    pub health: Mutex<AddressHealth>,
    pub warm: Warm,
    pub idle: Idle,
    pub requests: LifoSemaphore,
    handshakes: LifoSemaphore,
    pub check_requested: Notify,
    leases: AtomicUsize,
    liveness: watch::Sender<Liveness>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    Alive,
    /// A connection opened since gets this long for the monitor to find that the address is back.
    Dead {
        grace: Duration,
    },
    /// Final.
    Forbidden,
}

impl Endpoint {
    pub fn new(route: Route) -> Self {
        let liveness = watch::Sender::new(Liveness::Alive);
        Self {
            route,
            health: Mutex::default(),
            warm: Warm::default(),
            idle: Idle::default(),
            requests: LifoSemaphore::default(),
            handshakes: LifoSemaphore::default(),
            check_requested: Notify::new(),
            leases: AtomicUsize::new(0),
            liveness,
        }
    }

    /// Dials for a caller, whose TLS handshake waits for a permit. Checks and the warm pool need none: they
    /// are few, and a check must measure the node and not this queue.
    pub async fn dial(&self, dialer: &TlsDialer, wait: &QueueTime) -> Result<Tls, Failure> {
        if *self.liveness.borrow() == Liveness::Forbidden {
            return Err(Failure::new(Stage::Tcp, Cause::Other, "the address may no longer be dialled"));
        }
        let stream = dialer.tcp.connect(&self.route.target, DIAL_LIMIT).await?;
        let round_trip = self.health.lock().shortest_round_trip();
        let limit = HANDSHAKES_NEAR + round_trip.div_duration_f32(ROUND_TRIP_PER_HANDSHAKE) as usize;
        let permit = self.handshakes.take(limit, wait).await;
        let mut handshake = pin!(dialer.shake_hands(stream, &self.route, DIAL_LIMIT));
        match tokio::time::timeout(LONGEST_PERMIT + 2 * round_trip, &mut handshake).await {
            Ok(outcome) => outcome.inspect(|_| permit.succeed()),
            Err(_) => {
                drop(permit);
                handshake.await
            }
        }
    }

    pub fn round_trip(&self) -> Duration {
        self.health.lock().round_trip.unwrap_or_default()
    }

    /// Asks the monitor for a full check.
    pub fn request_check(&self) {
        self.check_requested.notify_one();
    }

    /// Asks for a check, unless the latest has failed already.
    pub fn suspect(&self) {
        if self.health.lock().failure.is_none() {
            self.request_check();
        }
    }

    pub fn lease(self: &Arc<Self>) -> Lease {
        self.leases.fetch_add(1, Relaxed);
        Lease { endpoint: self.clone(), opened: Instant::now() }
    }

    pub fn leases(&self) -> usize {
        self.leases.load(Relaxed)
    }

    pub fn is_alive(&self) -> bool {
        *self.liveness.borrow() == Liveness::Alive
    }

    pub fn set_liveness(&self, new: Liveness) {
        self.liveness.send_if_modified(|liveness| {
            *liveness != Liveness::Forbidden && std::mem::replace(liveness, new) != new
        });
        if new != Liveness::Alive {
            self.idle.flush();
        }
    }
}

/// Names one dialled address of a controller, and keeps nothing open.
#[derive(Clone, Debug)]
pub struct Node(Weak<Endpoint>);

impl Node {
    pub(super) fn is(&self, endpoint: &Arc<Endpoint>) -> bool {
        self.0.as_ptr() == Arc::as_ptr(endpoint)
    }
}

/// Counts a connection at its address, and tells it when to close.
pub struct Lease {
    endpoint: Arc<Endpoint>,
    opened: Instant,
}

impl Lease {
    pub fn node(&self) -> Node {
        Node(Arc::downgrade(&self.endpoint))
    }

    #[cfg(test)]
    pub fn address(&self) -> &crate::net::HostPort {
        &self.endpoint.route.target
    }

    /// Completes when the address has died or has been forbidden.
    pub async fn lost(&self) {
        let mut changes = self.endpoint.liveness.subscribe();
        loop {
            let liveness = *changes.borrow_and_update();
            match liveness {
                Liveness::Forbidden => return,
                Liveness::Alive => drop(changes.changed().await),
                // Boxed, so that the thousands of idle connections that wait here hold no timer.
                Liveness::Dead { grace } => {
                    if Box::pin(tokio::time::timeout_at(self.opened + grace, changes.changed()))
                        .await
                        .is_err()
                    {
                        return;
                    }
                }
            }
        }
    }

    /// The connection broke or its Login went unanswered: check the address now.
    pub fn report_failure(&self) {
        self.endpoint.request_check();
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.endpoint.leases.fetch_sub(1, Relaxed);
    }
}

/// HTTP connections that are kept alive between requests.
/// Bounded by the requests that may be in flight, since a request dials only when this is empty.
#[derive(Default)]
pub struct Idle(Mutex<Vec<(Client, Instant)>>);

impl Idle {
    /// The one used last, so that those which a burst left behind expire.
    pub fn take(&self) -> Option<Client> {
        self.expire(Instant::now());
        self.0.lock().pop().map(|(connection, _)| connection)
    }

    pub fn put(&self, connection: Client) {
        self.0.lock().push((connection, Instant::now()));
    }

    pub fn flush(&self) {
        self.0.lock().clear();
    }

    fn expire(&self, now: Instant) {
        self.0.lock().retain(|(connection, since)| now < *since + IDLE_LIFETIME && !connection.is_closed());
    }

    pub async fn keep_expiring(&self) {
        loop {
            tokio::time::sleep(IDLE_SWEEP).await;
            self.expire(Instant::now());
        }
    }
}
