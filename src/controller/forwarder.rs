//! Moves a relay's bytes, in turns short enough that other connections do not notice.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use tokio::time::{Instant, timeout};

use super::dials::{self, Dialled};
use super::exchange::{CloseCause, Exchange};
use super::subrequests::Subrequests;
use super::throttle::Throttle;
use super::upstream::Lease;
use super::{BackendState, Caller, Phase, Shared};
use crate::inspect::Path;
use crate::net::frames::{Outbox, Progress};
use crate::net::{Held, MemoryShare, Tls};
use crate::telemetry::{Reason, Refusal};

pub const CLOSE_NORMALLY: u16 = 1000;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_UNREAD_ANSWERS: usize = 64;
/// While calls wait for a dial the consumer is still read, for its pings and its close, until they take this much.
const MAX_WAITING_FOR_DIAL: usize = 256 << 10;
/// After this long the forwarder lets other tasks run. The read that it has begun is finished first.
const TURN: Duration = Duration::from_millis(1);
/// Shorter, because the throttle acts only after a turn, and a source may have thousands of connections.
const STRANGERS_TURN: Duration = Duration::from_micros(100);

pub struct Forwarder {
    consumer: Tls,
    controller: Option<Tls>,
    is_dialling: bool,
    pub exchange: Exchange,
    subrequests: Subrequests,
    pub caller: Caller,
    share: MemoryShare,
    throttle: Throttle,
    /// How far the consumer's unfinished message has come, and when. `None` while the consumer is not read.
    unfinished: Option<(Progress, Instant)>,
    is_draining: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Idle,
    Finished,
    Interrupted,
}

impl Forwarder {
    pub fn new(consumer: Tls, exchange: Exchange, subrequests: Subrequests, caller: Caller) -> Self {
        let source = caller.peer.ip().into();
        let (share, throttle) = (exchange.recorder.backend.proxy.budget.share(source), Throttle::new(source));
        Self {
            consumer,
            controller: None,
            is_dialling: false,
            exchange,
            subrequests,
            caller,
            share,
            throttle,
            unfinished: None,
            is_draining: false,
        }
    }

    pub fn proxy(&self) -> &Arc<Shared> {
        &self.exchange.recorder.backend.proxy
    }

    /// Whether a call needs a controller that the connection lacks. A watcher's `Next` alone does not: no
    /// watcher exists yet.
    fn needs_dial(&self) -> bool {
        self.controller.is_none()
            && !self.is_dialling
            && !self.exchange.to_controller.is_empty()
            && self.exchange.session.is_busy()
    }

    /// The dial to make now, if one is needed. Its outcome is for [`Self::tie`].
    pub fn start_dial(&mut self) -> Option<BoxFuture<'static, Result<Dialled, Refusal>>> {
        if !self.needs_dial() {
            return None;
        }
        self.is_dialling = true;
        // The dial will tell whether the controller is there.
        self.exchange.session.note_health(true);
        let Exchange { session, recorder, .. } = &self.exchange;
        let (backend, credential, source) =
            (recorder.backend.clone(), session.first_credential(), self.caller.peer.ip());
        let (host, path, login) = (self.subrequests.host.clone(), session.path(), session.owed_login());
        Some(Box::pin(async move {
            let turn = dials::Turn::wait(backend, credential, source).await?;
            // Boxed, so that the thousands that wait for a turn hold no room for it.
            Box::pin(turn.dial(host, path, login)).await
        }))
    }

    /// From now on the connection lives and dies with this one.
    pub fn tie(&mut self, Dialled { controller, lease, login }: Dialled) -> Result<Lease, Refusal> {
        // The node may be upgrading, which a check would find.
        self.exchange.session.tie(login.as_deref()).inspect_err(|_| lease.report_failure())?;
        (self.controller, self.subrequests.node) = (Some(controller), Some(lease.node()));
        Ok(lease)
    }

    /// Takes one turn. Ready means that there is more to do, or that the relay must be woken before `alarm`.
    pub fn poll(&mut self, cx: &mut Context<'_>, alarm: Option<Instant>) -> Poll<Result<(), CloseCause>> {
        let started = Instant::now();
        let turn = self.take_turn(cx, started)?;
        // Otherwise idle connections would keep their source throttled, by waking at the end of each pause.
        if turn != Turn::Idle {
            self.charge(started);
        }
        // Judged from the turn's start: a pause that kept it from reading may have ended since.
        let needs_alarm = self.alarm(started).is_some_and(|at| alarm.is_none_or(|alarm| at < alarm));
        if turn == Turn::Interrupted || needs_alarm || self.needs_dial() {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }

    pub fn inspect_deferred(&mut self) -> Result<(), CloseCause> {
        let started = Instant::now();
        self.exchange.inspect_deferred(SystemTime::now())?;
        self.charge(started);
        Ok(())
    }

    fn charge(&mut self, started: Instant) {
        if self.exchange.session.is_stranger() {
            self.throttle.charge(
                &self.exchange.recorder.backend.proxy.strangers_time,
                started,
                Instant::now(),
            );
        } else {
            self.throttle.lift();
        }
    }

    /// Each leg is read only while the other keeps up.
    fn take_turn(&mut self, cx: &mut Context<'_>, started: Instant) -> Result<Turn, CloseCause> {
        let now = SystemTime::now();
        let mut turn = Turn::Idle;
        let is_paused = self.throttle.paused_until(started).is_some();
        loop {
            let exchange = &mut self.exchange;
            let is_stranger = exchange.session.is_stranger();
            let to_controller = match &mut self.controller {
                Some(controller) => {
                    send(controller, cx, &mut exchange.to_controller, CloseCause::ControllerLost)?
                }
                None if exchange.to_controller.held() < MAX_WAITING_FOR_DIAL => Sent::All,
                None => Sent::Blocked,
            };
            let to_consumer =
                send(&mut self.consumer, cx, &mut exchange.to_consumer, CloseCause::ConsumerLeft)?;
            if to_consumer == Sent::All {
                exchange.own_answers = 0;
                if self.is_draining && !exchange.session.is_busy() && exchange.deferred_size().is_none() {
                    return Err(CloseCause::Stopping);
                }
            }

            let mut has_moved = to_controller == Sent::Piece || to_consumer == Sent::Piece;
            let reads_consumer = to_controller == Sent::All
                && exchange.own_answers < MAX_UNREAD_ANSWERS
                && exchange.deferred_size().is_none()
                && !(is_paused || self.is_draining);
            if reads_consumer {
                has_moved |=
                    receive(&mut self.consumer, cx, !is_stranger, CloseCause::ConsumerLeft, |bytes| {
                        self.throttle.count_received(bytes.len());
                        if self.controller.is_none() && !self.is_dialling {
                            exchange.session.note_health(exchange.recorder.backend.upstream.is_healthy());
                        }
                        exchange.consumer_sent(bytes, now)
                    })?;
            }
            if let Some(controller) = &mut self.controller
                && to_consumer == Sent::All
                && exchange.deferred_size().is_none()
            {
                has_moved |= receive(controller, cx, true, CloseCause::ControllerLost, |bytes| {
                    exchange.controller_sent(bytes, now)
                })?;
            }
            for (id, request) in std::mem::take(&mut exchange.subrequests) {
                self.subrequests.start(id, exchange.session.credential_of(id), request);
            }
            if exchange.deferred_size().is_none()
                && let Some((id, response)) = self.subrequests.poll_next(cx)
            {
                exchange.resume(id, response, now)?;
                has_moved = true;
            }

            let progress = exchange.request_progress().filter(|_| reads_consumer);
            if progress != self.unfinished.map(|(progress, _)| progress) {
                self.unfinished = progress.map(|progress| (progress, started));
            }
            self.account(cx.waker(), now, started)?;
            if !has_moved {
                return Ok(turn);
            }
            turn = Turn::Finished;
            let longest = if is_stranger { STRANGERS_TURN } else { TURN };
            if self.exchange.deferred_size().is_some() || started.elapsed() > longest {
                return Ok(Turn::Interrupted);
            }
        }
    }

    fn account(&mut self, waker: &Waker, now: SystemTime, started: Instant) -> Result<(), CloseCause> {
        let Exchange { session, to_consumer, to_controller, .. } = &self.exchange;
        let (is_stranger, limit) = (session.is_stranger(), session.rules().shared.limits.max_buffered);
        if self.caller.slot.is_stranger() && !is_stranger {
            self.caller.slot.trust();
        }
        let backlog = self.controller.as_ref().map_or(0, Tls::backlog);
        let (kept, unsent) = (session.held(), to_controller.held().max(backlog));
        // A request is counted both as kept for renewal and as unsent. Cap the double count at half the budget.
        let calls = (kept + unsent).min(limit / 2).max(kept).max(unsent);
        let bytes = self.exchange.held()
            + self.subrequests.held()
            + calls
            + to_consumer.held().max(self.consumer.backlog());
        if !self.share.hold(Held { bytes, is_stranger }, limit, waker, started) {
            return Err(CloseCause::Refused(Refusal::limit(Reason::MaxBuffered)));
        }
        self.exchange.recorder.note_activity(now);
        Ok(())
    }

    /// When the forwarder must be polled even if nothing happens.
    pub fn alarm(&self, now: Instant) -> Option<Instant> {
        self.deadline().map(|(at, _)| at).into_iter().chain(self.throttle.paused_until(now)).min()
    }

    pub fn check_deadline(&self, now: Instant) -> Result<(), CloseCause> {
        match self.deadline() {
            Some((at, reason)) if at <= now => Err(CloseCause::Refused(Refusal::limit(reason))),
            _ => Ok(()),
        }
    }

    /// When the connection must have got further, and the key that says so.
    fn deadline(&self) -> Option<(Instant, Reason)> {
        let session = &self.exchange.session;
        let limits = &session.rules().shared.limits;
        let login =
            (!session.has_tried_login()).then_some((limits.handshake_timeout, Reason::HandshakeTimeout));
        // On /api the address updater stays a stranger for ever.
        let must_show_grant = session.is_stranger() && session.path() != Path::Controller;
        let grant = must_show_grant.then_some((limits.stranger_timeout, Reason::StrangerTimeout));
        let stall =
            self.unfinished.map(|(_, since)| (since + limits.handshake_timeout, Reason::HandshakeTimeout));
        login
            .into_iter()
            .chain(grant)
            .map(|(limit, reason)| (self.caller.trace.accepted + limit, reason))
            .chain(stall)
            .min()
    }

    pub fn adopt(&mut self, state: BackendState) -> Result<(), CloseCause> {
        match state.phase {
            Phase::Serving => {}
            Phase::Draining => self.is_draining = true,
            Phase::Stopped => return Err(CloseCause::Stopping),
        }
        self.caller.check(&state.rules.controller).map_err(CloseCause::Refused)?;
        for answer in self.exchange.session.adopt(state.rules).map_err(CloseCause::Refused)? {
            self.exchange.to_consumer.message(answer.as_bytes());
        }
        Ok(())
    }

    pub async fn close(self, end: CloseCause) {
        let Self { mut consumer, controller, mut exchange, subrequests, caller, share, mut throttle, .. } =
            self;
        drop(subrequests);
        let refusal = match &end {
            CloseCause::Refused(refusal) => Some(refusal.clone()),
            CloseCause::Evicted(reason) => Some(Refusal::limit(*reason)),
            CloseCause::ControllerLost => {
                Some(Refusal::new(Reason::UpstreamLost, "the connection to the controller was lost"))
            }
            CloseCause::ConsumerLeft | CloseCause::Stopping => None,
        };
        let is_backlog_over_budget = (consumer.backlog() > 0 || !exchange.to_consumer.is_empty())
            && refusal.as_ref().is_some_and(|refusal| refusal.reason == Reason::MaxBuffered);
        refusal.iter().for_each(|refusal| exchange.recorder.refuse(refusal));
        if matches!(end, CloseCause::ConsumerLeft) {
            exchange.session.abandon("", &mut exchange.recorder);
            exchange.to_consumer.close(CLOSE_NORMALLY, "");
        } else {
            let Refusal { reason, detail: why } = &refusal
                .unwrap_or_else(|| Refusal::new(Reason::Draining, "no longer served here; reconnect"));
            for answer in exchange.session.abandon(why, &mut exchange.recorder) {
                exchange.to_consumer.message(answer.as_bytes());
            }
            exchange.to_consumer.close(reason.close_code(), why);
        }
        exchange.to_controller.close(CLOSE_NORMALLY, "");
        let (proxy, is_stranger) = (exchange.recorder.backend.proxy.clone(), exchange.session.is_stranger());

        // The controller needs no more than one attempt, and nor does a consumer that has left. Waiting for
        // one that is not reading would keep its backlog in memory, outside the budget.
        if let Some(mut controller) = controller {
            try_once(&mut controller, &mut exchange.to_controller).await;
        }
        drop(share);
        if matches!(end, CloseCause::ConsumerLeft | CloseCause::Evicted(_)) || is_backlog_over_budget {
            let has_close_frame = try_once(&mut consumer, &mut exchange.to_consumer).await;
            consumer.reset_on_close(!has_close_frame);
            return;
        }
        let unsent = exchange.to_consumer.take();
        drop(exchange);
        let closing = pin!(consumer.finish(&unsent));
        let _ = if is_stranger {
            // A stranger may go on sending, and all of that is read.
            timeout(CLOSE_TIMEOUT, throttle.pace(&proxy.strangers_time, closing)).await
        } else {
            timeout(CLOSE_TIMEOUT, closing).await
        };
        drop(caller);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sent {
    All,
    /// The peer keeps up, and there is more.
    Piece,
    Blocked,
}

fn send(
    leg: &mut Tls,
    cx: &mut Context<'_>,
    outbox: &mut Outbox,
    if_broken: CloseCause,
) -> Result<Sent, CloseCause> {
    match poll_piece(leg, cx, outbox).map_err(|_| if_broken)? {
        Poll::Ready(()) if outbox.is_empty() => Ok(Sent::All),
        Poll::Ready(()) => Ok(Sent::Piece),
        Poll::Pending => Ok(Sent::Blocked),
    }
}

fn poll_piece(leg: &mut Tls, cx: &mut Context<'_>, outbox: &mut Outbox) -> Poll<std::io::Result<()>> {
    ready!(leg.poll_send(cx, &[]))?;
    outbox.give(|piece| leg.poll_send(cx, piece))
}

/// Sends what can go without waiting, and returns whether that was all.
async fn try_once(leg: &mut Tls, outbox: &mut Outbox) -> bool {
    let sent = poll_fn(|cx| Poll::Ready(poll_piece(leg, cx, outbox))).await;
    matches!(sent, Poll::Ready(Ok(()))) && outbox.is_empty()
}

/// Returns whether anything was read. What came before a failure is still taken.
fn receive(
    leg: &mut Tls,
    cx: &mut Context<'_>,
    may_read_much: bool,
    if_broken: CloseCause,
    mut take: impl FnMut(&[u8]) -> Result<(), CloseCause>,
) -> Result<bool, CloseCause> {
    let mut taken = Ok(());
    let polled = leg.poll_receive(cx, may_read_much, |bytes| {
        if taken.is_ok() {
            taken = take(bytes);
        }
    });
    taken?;
    Ok(polled.map_err(|_| if_broken)?.is_ready())
}
