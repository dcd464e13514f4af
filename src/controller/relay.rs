//! One consumer connection from the upgrade to the close, and the one controller connection that it may come to need.

use std::future::poll_fn;
use std::sync::Arc;

use futures_util::future::{BoxFuture, OptionFuture};
use http::HeaderValue;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::task::{spawn_blocking, yield_now};
use tokio::time::{Instant, sleep_until};

use super::dials::Dialled;
use super::exchange::{CloseCause, Exchange};
use super::forwarder::Forwarder;
use super::recorder::ConnectionRecorder;
use super::subrequests::Subrequests;
use super::{Backend, BackendState, Caller};
use crate::controller::upstream::Lease;
use crate::inspect::{Path, Session};
use crate::net::{HostPort, Tls};
use crate::telemetry::Refusal;

/// The controller's side of a relay that is about to begin.
pub struct Prepared {
    pub backend: Arc<Backend>,
    pub path: Path,
    /// The `Host` as it was sent, and parsed.
    pub host: HeaderValue,
    pub address: HostPort,
    /// Present if it was dialled before the upgrade was answered.
    pub controller: Option<(Tls, Lease)>,
}

pub struct Relay {
    forwarder: Forwarder,
    state: watch::Receiver<BackendState>,
    dial: Option<BoxFuture<'static, Result<Dialled, Refusal>>>,
    lease: Option<Lease>,
}

impl Relay {
    pub fn new(consumer: Tls, caller: Caller, prepared: Prepared) -> Box<Self> {
        let Prepared { backend, path, host, address, controller } = prepared;
        // Juju takes a FIN with no close frame for a normal close, so a killed process must send RST.
        consumer.reset_on_close(true);
        consumer.limit_kernel_backlog();
        let mut state = backend.state.subscribe();
        // A reload may have come since the upgrade was allowed.
        state.mark_changed();
        let session = Session::new(backend.rules(), path, caller.peer.ip(), address).without_controller();
        let subrequests = Subrequests::new(backend.clone(), host, caller.peer.ip());
        let exchange = Exchange::new(session, ConnectionRecorder::open(backend, caller.peer.ip()));
        let mut forwarder = Forwarder::new(consumer, exchange, subrequests, caller);
        // No Login has been answered yet, so none can be outranked.
        let lease = controller
            .and_then(|(controller, lease)| forwarder.tie(Dialled { controller, lease, login: None }).ok());
        Box::new(Self { forwarder, state, dial: None, lease })
    }

    pub async fn run(mut self: Box<Self>) {
        let end = loop {
            let permit = match self.relay().await {
                Ok(permit) => permit,
                Err(end) => break end,
            };
            let inspection = spawn_blocking(move || {
                let outcome = self.forwarder.inspect_deferred();
                drop(permit);
                (self, outcome)
            });
            // If the runtime is shutting down, the relay has been dropped and the consumer is reset.
            let Ok((relay, outcome)) = inspection.await else { return };
            self = relay;
            if let Err(end) = outcome {
                break end;
            }
        };
        tracing::debug!(cause = ?end, "closing the relay");
        let exchange = &self.forwarder.exchange;
        if matches!(end, CloseCause::ControllerLost)
            || exchange.session.awaits_login_reply()
            || exchange.recorder.met_wrong_controller
        {
            self.lease.iter().for_each(Lease::report_failure);
        }
        // Also ends a dial's turn, which must not wait for the close.
        let was_dialling = self.dial.take().is_some();
        if !was_dialling && !matches!(end, CloseCause::Stopping) && exchange.session.owed_login().is_some() {
            exchange.recorder.backend.recheck_login(exchange.session.path(), self.forwarder.caller.peer.ip());
        }
        // Boxed, so that its state costs nothing during the connection's long life.
        Box::pin(self.forwarder.close(end)).await;
    }

    /// Relays until the end, or until a large message has a permit to be inspected.
    async fn relay(&mut self) -> Result<Option<OwnedSemaphorePermit>, CloseCause> {
        let proxy = self.forwarder.proxy().clone();
        // Outside the loop, so that it keeps its position in the queue.
        let mut queued = None;
        loop {
            if queued.is_none() {
                queued =
                    self.forwarder.exchange.deferred_size().map(|size| Box::pin(proxy.large.enter(size)));
            }
            if let Some(dial) = self.forwarder.start_dial() {
                self.dial = Some(dial);
            }
            let alarm = self.forwarder.alarm(Instant::now());
            tokio::select! {
                biased;
                _ = self.state.changed() => self.forwarder.adopt(self.state.borrow_and_update().clone())?,
                Some(()) = OptionFuture::from(self.lease.as_ref().map(Lease::lost)) => return Err(CloseCause::ControllerLost),
                limit = self.forwarder.caller.slot.evicted() => return Err(CloseCause::Evicted(limit)),
                () = until(alarm) => self.forwarder.check_deadline(Instant::now())?,
                Some(dialled) = OptionFuture::from(self.dial.as_mut()) => {
                    let tied = dialled.and_then(|dialled| self.forwarder.tie(dialled));
                    self.lease = Some(tied.map_err(CloseCause::Refused)?);
                    self.dial = None;
                }
                Some(permit) = OptionFuture::from(queued.as_mut()) => return Ok(permit),
                turn = poll_fn(|cx| self.forwarder.poll(cx, alarm)) => turn?,
            }
            // Unlike waking itself, this lets the runtime look for other connections' input first.
            yield_now().await;
        }
    }
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

#[cfg(test)]
mod tests;
