//! One dialled address: what its monitor, its warm connections and its consumers share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::dial::Route;
use super::vitals::Vitals;
use super::warm::Warm;

pub struct Endpoint {
    pub route: Route,
    pub vitals: Mutex<Vitals>,
    pub warm: Warm,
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
            doubt: Notify::new(),
            leases: AtomicUsize::new(0),
            pulse,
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
    }
}

/// Ties a connection to the fate of the address that it was made to.
pub struct Lease {
    endpoint: Arc<Endpoint>,
    opened: Instant,
}

impl Lease {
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
