//! One consumer connection tied to one controller connection, from the upgrade to the close.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use http::HeaderValue;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};

use super::books::Books;
use super::budget::Share;
use super::exchange::{End, Exchange};
use super::renewals::Renewals;
use super::{Backend, Caller, Phase, Standing};
use crate::inspect::{Path, Refusal, Session};
use crate::net::Tls;
use crate::reach::Lease;

/// Juju takes a normal close for "finished" and never restarts its address updater.
const CLOSE_AS_TROUBLE: u16 = 1011;
const CLOSE_NORMALLY: u16 = 1000;
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_UNREAD_ANSWERS: usize = 64;

/// The controller's side of a relay that is about to begin.
pub struct Prepared {
    pub backend: Arc<Backend>,
    pub path: Path,
    pub host: HeaderValue,
    pub controller: Tls,
    pub lease: Lease,
}

pub struct Relay {
    pump: Pump,
    standing: watch::Receiver<Standing>,
    lease: Lease,
}

/// What moves the bytes.
struct Pump {
    consumer: Tls,
    controller: Tls,
    exchange: Exchange,
    renewals: Renewals,
    caller: Caller,
    share: Share,
    is_draining: bool,
}

impl Relay {
    pub fn new(consumer: Tls, caller: Caller, prepared: Prepared) -> Box<Self> {
        let Prepared { backend, path, host, controller, lease } = prepared;
        // To Juju a bare close is a normal one too, and that is all that a killed process would leave.
        consumer.reset_on_close(true);
        consumer.limit_kernel_backlog();
        let mut standing = backend.standing.subscribe();
        // A reload may have come since the upgrade was allowed.
        standing.mark_changed();
        let session = Session::new(backend.rules(), path, caller.peer.ip());
        let share = backend.commons.budget.share();
        let renewals = Renewals::new(backend.upstream.clone(), lease.node(), host);
        let exchange = Exchange::new(session, Books::open(backend, caller.peer.ip()));
        let pump = Pump { consumer, controller, exchange, renewals, caller, share, is_draining: false };
        Box::new(Self { pump, standing, lease })
    }

    pub async fn run(mut self: Box<Self>) {
        let end = self.relay().await;
        let exchange = &self.pump.exchange;
        if matches!(end, End::ControllerLost)
            || exchange.session.awaits_login_reply()
            || exchange.books.met_wrong_controller
        {
            self.lease.report_failure();
        }
        // Boxed, so that its state costs nothing during the connection's long life.
        Box::pin(self.pump.close(end)).await;
    }

    async fn relay(&mut self) -> End {
        loop {
            let deadline = self.pump.deadline();
            let outcome = tokio::select! {
                biased;
                _ = self.standing.changed() => self.pump.adopt(self.standing.borrow_and_update().clone()),
                () = self.lease.lost() => Err(End::ControllerLost),
                full = self.pump.caller.ticket.evicted() => Err(End::Evicted(full.0)),
                () = until(deadline.map(|(at, _)| at)) => match deadline {
                    Some((_, key)) if self.pump.deadline() == deadline => Err(End::Refused(Refusal::limit(key))),
                    _ => Ok(()),
                },
                Err(end) = poll_fn(|cx| self.pump.poll(cx)) => Err(end),
            };
            if let Err(end) = outcome {
                return end;
            }
        }
    }
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

impl Pump {
    /// Moves all that can be moved. Each leg is read only while the other keeps up.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), End>> {
        let now = SystemTime::now();
        loop {
            let exchange = &mut self.exchange;
            let sent = self.controller.poll_send(cx, &exchange.to_controller.take());
            let controller_keeps_up = sent.map_err(|_| End::ControllerLost)?.is_ready();
            let sent = self.consumer.poll_send(cx, &exchange.to_consumer.take());
            let consumer_keeps_up = sent.map_err(|_| End::ConsumerLeft)?.is_ready();
            if consumer_keeps_up {
                exchange.own_answers = 0;
                if self.is_draining && !exchange.session.is_busy() {
                    return Poll::Ready(Err(End::Stopping));
                }
            }

            let mut has_read = false;
            if controller_keeps_up && exchange.own_answers < MAX_UNREAD_ANSWERS && !self.is_draining {
                has_read |=
                    receive(&mut self.consumer, cx, End::ConsumerLeft, |b| exchange.consumer_sent(b, now))?;
            }
            if consumer_keeps_up {
                has_read |= receive(&mut self.controller, cx, End::ControllerLost, |b| {
                    exchange.controller_sent(b, now)
                })?;
            }
            for (id, target) in std::mem::take(&mut exchange.to_discharger) {
                self.renewals.start(id, target);
            }
            if let Some((id, discharge)) = self.renewals.poll_next(cx) {
                exchange.discharged(id, discharge, now)?;
                has_read = true;
            }
            self.keep_books(now)?;
            if !has_read {
                return Poll::Pending;
            }
        }
    }

    fn keep_books(&mut self, now: SystemTime) -> Result<(), End> {
        let session = &self.exchange.session;
        if self.caller.ticket.is_stranger() && !session.is_stranger() {
            self.caller.ticket.trust();
        }
        // Strangers can fill only a quarter, so the rest is always there for those who hold a grant.
        let ceiling = session.rules().shared.limits.max_buffered / if session.is_stranger() { 4 } else { 1 };
        if !self
            .share
            .hold(self.exchange.held() + self.consumer.backlog() + self.controller.backlog(), ceiling)
        {
            return Err(End::Refused(Refusal::limit("max_buffered")));
        }
        self.exchange.books.note_activity(now);
        Ok(())
    }

    /// When the connection must have got further, and the key that says so.
    fn deadline(&self) -> Option<(Instant, &'static str)> {
        let session = &self.exchange.session;
        let limits = &session.rules().shared.limits;
        let login = (!session.has_tried_login()).then_some((limits.handshake_timeout, "handshake_timeout"));
        // On /api the address updater stays a stranger for ever.
        let must_show_grant = session.is_stranger() && session.path() != Path::Controller;
        let grant = must_show_grant.then_some((limits.stranger_timeout, "stranger_timeout"));
        login.into_iter().chain(grant).min().map(|(limit, key)| (self.caller.accepted + limit, key))
    }

    fn adopt(&mut self, standing: Standing) -> Result<(), End> {
        match standing.phase {
            Phase::Serving => {}
            Phase::Draining => self.is_draining = true,
            Phase::Stopped => return Err(End::Stopping),
        }
        self.caller.check(&standing.rules.controller).map_err(End::Refused)?;
        for answer in self.exchange.session.adopt(standing.rules).map_err(End::Refused)? {
            self.exchange.to_consumer.message(answer.as_bytes());
        }
        Ok(())
    }

    async fn close(self, end: End) {
        let Self { mut consumer, mut controller, mut exchange, renewals, caller, share, .. } = self;
        drop(renewals);
        let refusal = match &end {
            End::Refused(refusal) => Some(refusal.clone()),
            End::Evicted(key) => Some(Refusal::limit(key)),
            End::ControllerLost => {
                Some(Refusal::trouble("upstream_lost", "the connection to the controller was lost"))
            }
            End::ConsumerLeft | End::Stopping => None,
        };
        let is_backlog_over_budget = consumer.backlog() > 0
            && refusal.as_ref().is_some_and(|refusal| refusal.reason.0 == "max_buffered");
        refusal.iter().for_each(|refusal| exchange.books.refuse(refusal));
        if matches!(end, End::ConsumerLeft) {
            exchange.to_consumer.close(CLOSE_NORMALLY, "");
        } else {
            let why = refusal.as_ref().map_or("no longer served here; reconnect", |refusal| &refusal.detail);
            for answer in exchange.session.abandon(why) {
                exchange.to_consumer.message(answer.as_bytes());
            }
            exchange.to_consumer.close(CLOSE_AS_TROUBLE, why);
        }
        exchange.to_controller.close(CLOSE_NORMALLY, "");
        let (to_consumer, to_controller) = (exchange.to_consumer.take(), exchange.to_controller.take());
        drop((exchange, share));

        // The controller needs no more than one attempt, and nor does a consumer that has left. Waiting for
        // one that is not reading would keep its backlog in memory, outside the budget.
        let _ = poll_fn(|cx| Poll::Ready(controller.poll_send(cx, &to_controller))).await;
        drop(controller);
        consumer.reset_on_close(false);
        if matches!(end, End::ConsumerLeft | End::Evicted(_)) || is_backlog_over_budget {
            let _ = poll_fn(|cx| Poll::Ready(consumer.poll_send(cx, &to_consumer))).await;
        } else {
            let _ = timeout(GOODBYE_TIMEOUT, consumer.finish(&to_consumer)).await;
        }
        drop(caller);
    }
}

/// Returns whether anything was read. What came before a failure is still taken.
fn receive(
    leg: &mut Tls,
    cx: &mut Context<'_>,
    if_broken: End,
    mut take: impl FnMut(&[u8]) -> Result<(), End>,
) -> Result<bool, End> {
    let mut taken = Ok(());
    let polled = leg.poll_receive(cx, |bytes| {
        if taken.is_ok() {
            taken = take(bytes);
        }
    });
    taken?;
    Ok(polled.map_err(|_| if_broken)?.is_ready())
}
