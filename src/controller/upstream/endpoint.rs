//! One dialled address: what its monitor, its warm connections and its consumers share.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::dial::{Dialer, Route};
use super::failure::{Cause, Failure, Stage};
use super::idle::Idle;
use super::turns::{Turns, Wait};
use super::vitals::Vitals;
use super::warm::Warm;
use crate::net::Tls;

/// Callers set the real deadline. This one only keeps a dial from lasting for ever.
const DIAL_LIMIT: Duration = Duration::from_secs(30);
/// Handshakes in flight at a node nearby. With more, each login waits behind all of them.
const HANDSHAKES_NEAR: usize = 8;
/// Each such part of the round trip allows one more, because those on the wire cost the node nothing.
const ROUND_TRIP_PER_HANDSHAKE: Duration = Duration::from_millis(5);
/// A handshake that takes this much longer than its round trips is taken to hang, and gives up its turn.
const LONGEST_TURN: Duration = Duration::from_secs(1);

pub struct Endpoint {
    pub route: Route,
    pub vitals: Mutex<Vitals>,
    pub warm: Warm,
    pub idle: Idle,
    pub requests: Turns,
    handshakes: Turns,
    /// Asks the monitor for a full check.
    pub doubt: Notify,
    leases: AtomicUsize,
    pulse: watch::Sender<Pulse>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pulse {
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
        let pulse = watch::Sender::new(Pulse::Alive);
        Self {
            route,
            vitals: Mutex::default(),
            warm: Warm::default(),
            idle: Idle::default(),
            requests: Turns::default(),
            handshakes: Turns::default(),
            doubt: Notify::new(),
            leases: AtomicUsize::new(0),
            pulse,
        }
    }

    /// Dials for a caller, whose TLS handshake waits for a turn. Checks and the warm pool need none: they
    /// are few, and a check must measure the node and not this queue.
    pub async fn dial(&self, dialer: &Dialer, wait: &Wait) -> Result<Tls, Failure> {
        if *self.pulse.borrow() == Pulse::Forbidden {
            return Err(Failure::new(Stage::Tcp, Cause::Other, "the address may no longer be dialled"));
        }
        let stream = dialer.connect(&self.route, DIAL_LIMIT).await?;
        let round_trip = self.vitals.lock().shortest_round_trip();
        let limit = HANDSHAKES_NEAR + round_trip.div_duration_f32(ROUND_TRIP_PER_HANDSHAKE) as usize;
        let turn = self.handshakes.take(limit, wait).await;
        let mut handshake = pin!(dialer.shake_hands(stream, &self.route, DIAL_LIMIT));
        match tokio::time::timeout(LONGEST_TURN + 2 * round_trip, &mut handshake).await {
            Ok(outcome) => outcome.inspect(|_| turn.succeed()),
            Err(_) => {
                drop(turn);
                handshake.await
            }
        }
    }

    pub fn round_trip(&self) -> Duration {
        self.vitals.lock().round_trip.unwrap_or_default()
    }

    /// Asks for a check, unless the latest has failed already.
    pub fn suspect(&self) {
        if self.vitals.lock().failure.is_none() {
            self.doubt.notify_one();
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
        *self.pulse.borrow() == Pulse::Alive
    }

    pub fn set_pulse(&self, new: Pulse) {
        self.pulse
            .send_if_modified(|pulse| *pulse != Pulse::Forbidden && std::mem::replace(pulse, new) != new);
        if new != Pulse::Alive {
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

/// Ties a connection to the fate of the address that it was made to.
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
        let mut pulses = self.endpoint.pulse.subscribe();
        loop {
            let pulse = *pulses.borrow_and_update();
            match pulse {
                Pulse::Forbidden => return,
                Pulse::Alive => drop(pulses.changed().await),
                // Boxed, so that the thousands of idle connections that wait here hold no timer.
                Pulse::Dead { grace } => {
                    if Box::pin(tokio::time::timeout_at(self.opened + grace, pulses.changed())).await.is_err()
                    {
                        return;
                    }
                }
            }
        }
    }

    /// The connection broke or its Login went unanswered: check the address now.
    pub fn report_failure(&self) {
        self.endpoint.doubt.notify_one();
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.endpoint.leases.fetch_sub(1, Relaxed);
    }
}
