//! The task that watches one address: pings on a connection that stays, and a full check now and then.
//!
//! Two questions are kept apart. *Health* is whether a new connection would work. *Liveness* is whether the
//! controller still answers at all, and only its end closes established connections.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep_until};

use super::context::{Context, Settings};
use super::endpoint::{Endpoint, Liveness};
use super::policy::AddressOrigin;
use super::probe::{self, Passed, Probe, ProbeEvent};
use super::remedies::remedy;
use crate::dial::{Cause, Failure, HealthState, Stage, jittered};
use crate::juju::client::{ClientError, Reply};

pub struct Monitor {
    endpoint: Arc<Endpoint>,
    origin: AddressOrigin,
    context: Arc<Context>,
    settings: Arc<Settings>,
    probe: Option<Probe>,
    next_ping: Instant,
    ping_deadline: Option<Instant>,
    check: Option<BoxFuture<'static, Result<Passed, Failure>>>,
    check_started: Instant,
    next_check: Instant,
    /// After a failure only a full check counts, though pings still prove liveness.
    is_failing: bool,
    last_heard: Instant,
}

impl Monitor {
    pub fn new(endpoint: Arc<Endpoint>, origin: AddressOrigin, context: Arc<Context>) -> Self {
        let now = Instant::now();
        Self {
            endpoint,
            origin,
            settings: context.settings(),
            context,
            probe: None,
            next_ping: now,
            ping_deadline: None,
            check: None,
            check_started: now,
            next_check: now,
            is_failing: false,
            last_heard: now,
        }
    }

    pub async fn run(mut self) {
        loop {
            self.settings = self.context.settings();
            let (is_idle, has_probe) = (self.check.is_none(), self.probe.is_some());
            let death =
                (self.is_failing && self.endpoint.is_alive()).then(|| self.last_heard + self.silence());
            // Answers come before deadlines, so that a stall of this process is not blamed on the controller.
            tokio::select! {
                biased;
                outcome = when(self.check.as_mut()) => self.finish_check(outcome).await,
                reply = when(self.probe.as_mut().map(Probe::next_reply)) => self.on_reply(reply).await,
                () = when(self.ping_deadline.map(sleep_until)) => {
                    self.fail_ping(Failure::timeout(Stage::Ping, self.settings.health.timeout));
                }
                () = when(death.map(sleep_until)) => self.mark_dead(self.silence()),
                () = sleep_until(self.next_check), if is_idle => self.start_check(),
                () = sleep_until(self.next_ping), if has_probe => self.ping().await,
                () = self.endpoint.check_requested.notified(), if is_idle => self.check_soon(),
            }
        }
    }

    /// Long enough for a ping and a full check to fail, and for TCP to repair a short outage.
    fn silence(&self) -> Duration {
        2 * (self.settings.health.interval + self.settings.health.timeout)
    }

    /// However many reasons there are, an address gets at most one login in each interval.
    fn check_soon(&mut self) {
        self.next_check = self.next_check.min(self.check_started + self.context.settings().health.interval);
    }

    fn start_check(&mut self) {
        let (settings, route) = (self.context.settings(), self.endpoint.route.clone());
        self.check_started = Instant::now();
        self.check = Some(Box::pin(async move {
            probe::check(&settings.dialer, &route, settings.controller.uuid, settings.health.timeout).await
        }));
    }

    async fn finish_check(&mut self, outcome: Result<Passed, Failure>) {
        (self.check, self.ping_deadline) = (None, None);
        match outcome {
            Ok(passed) => self.adopt(passed).await,
            Err(failure) => {
                let (stage, cause) = (failure.stage, failure.cause);
                self.record(Err(failure));
                if cause == Cause::Answered {
                    self.mark_alive();
                } else if stage == Stage::Identity && self.probe.is_none() {
                    self.mark_dead(Duration::ZERO);
                }
            }
        }
        // With no probe, only these checks can tell that established connections should stay.
        let is_needed = !self.is_failing || self.endpoint.is_alive() && self.endpoint.leases() > 0;
        let intervals = match self.probe {
            None if is_needed => 1,
            _ => self.endpoint.health.lock().intervals_between_checks(),
        };
        self.next_check = self.check_started + jittered(self.settings.health.interval * intervals);
    }

    async fn adopt(&mut self, mut passed: Passed) {
        {
            let mut health = self.endpoint.health.lock();
            health.server_version = Some(passed.login.server_version);
            health.certificate_expiry = passed.certificate_expiry;
        }
        self.mark_alive();
        self.record(Ok(passed.round_trip));
        self.context.learn(passed.login.controller, |learned| learned.set_servers(&passed.login.servers));
        self.next_ping = Instant::now() + jittered(self.settings.health.interval);
        let following = passed.probe.follow_addresses().await;
        if let Some(old) = std::mem::replace(&mut self.probe, following.ok().map(|()| passed.probe)) {
            old.close();
        }
    }

    async fn ping(&mut self) {
        let (now, Some(probe)) = (Instant::now(), &mut self.probe) else { return };
        let health = self.settings.health;
        self.next_ping = now + jittered(health.interval);
        if !self.is_failing {
            self.ping_deadline.get_or_insert(now + health.timeout);
        }
        if !matches!(tokio::time::timeout(health.timeout, probe.ping()).await, Ok(Ok(()))) {
            self.lose_probe();
        }
    }

    async fn on_reply(&mut self, reply: Result<Reply, ClientError>) {
        let (Ok(reply), Some(probe)) = (reply, &mut self.probe) else { return self.lose_probe() };
        let Ok(Ok(event)) = tokio::time::timeout(self.settings.health.timeout, probe.interpret(reply)).await
        else {
            return self.lose_probe();
        };
        self.mark_alive();
        match event {
            ProbeEvent::Pong(_) if self.is_failing => {}
            ProbeEvent::Pong(Ok(round_trip)) => {
                self.ping_deadline = None;
                self.record(Ok(round_trip));
            }
            ProbeEvent::Pong(Err(failure)) => self.fail_ping(failure),
            ProbeEvent::FirstAddress(first) => {
                let uuid = self.settings.controller.uuid;
                self.context.learn(uuid, |learned| learned.set_first_address(first.as_deref()));
            }
            ProbeEvent::AddressesChanged => self.endpoint.request_check(),
            ProbeEvent::Nothing => {}
        }
    }

    /// Not a failure in itself: something in between may just limit the age of connections.
    fn lose_probe(&mut self) {
        (self.probe, self.ping_deadline) = (None, None);
        self.check_soon();
    }

    fn fail_ping(&mut self, failure: Failure) {
        self.ping_deadline = None;
        self.record(Err(failure));
        self.check_soon();
    }

    fn mark_alive(&mut self) {
        self.last_heard = Instant::now();
        self.endpoint.set_liveness(Liveness::Alive);
    }

    fn mark_dead(&mut self, grace: Duration) {
        let (controller, connections) = (&*self.settings.controller.name, self.endpoint.leases());
        if connections > 0 {
            let address = &self.endpoint.route.target;
            tracing::warn!(controller, %address, connections, "closing the connections to a dead address");
        }
        self.probe = None;
        self.endpoint.set_liveness(Liveness::Dead { grace });
    }

    fn record(&mut self, outcome: Result<Duration, Failure>) {
        let counters = &self.context.counters;
        let (was_failing, failure) = (self.is_failing, outcome.as_ref().err().cloned());
        self.is_failing = failure.is_some();
        counters.checks.fetch_add(1, Relaxed);
        counters.failed_checks.fetch_add(self.is_failing.into(), Relaxed);
        let change = self.endpoint.health.lock().record(outcome, Instant::now(), SystemTime::now());
        if change.is_some() || was_failing != self.is_failing {
            self.context.changed.notify_one();
        }
        let Some(state) = change else { return };
        counters.health_changes.fetch_add(1, Relaxed);
        let (controller, address) = (&*self.settings.controller.name, &self.endpoint.route.target);
        match failure.filter(|_| state == HealthState::Unhealthy) {
            Some(failure) => {
                let (stage, error, remedy) =
                    (failure.stage.as_str(), &failure.detail, remedy(&failure, self.origin));
                tracing::warn!(controller, %address, stage, error, remedy, "address is unhealthy");
            }
            None => tracing::info!(controller, %address, "address is healthy"),
        }
    }
}

/// Never completes when there is nothing to wait for.
async fn when<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}
