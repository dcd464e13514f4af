//! The dials for connections whose upgrade the gateway has answered by itself.
//!
//! A dial keeps its turn until the controller has answered its Login, so the controller sets the pace.

use std::future::poll_fn;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::HeaderValue;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use super::fair_queue::{FairQueue, Tenant};
use super::upstream::Lease;
use super::{Backend, Phase, upgrade};
use crate::dial::Patience;
use crate::inspect::{Credential, LoginReply, Path};
use crate::net::Tls;
use crate::net::frames::{Outbox, Reader, Received, Role};
use crate::telemetry::{Reason, Refusal};

/// At a controller nearby. A health check's Login may wait behind all of them, and must still pass.
const DIALS_NEAR: usize = 32;
/// Each such part of the round trip allows one more.
const ROUND_TRIP_PER_DIAL: Duration = Duration::from_millis(2);
const MAX_ON_THE_WIRE: usize = 224;
/// Juju's calls have no deadline. This is enough for 20,000 connections at 35 a second.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
/// Within the default `stranger_timeout`.
const STRANGERS_LONGEST_WAIT: Duration = Duration::from_secs(45);
const LOGIN_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_LOGIN_REPLY: usize = 1 << 20;

#[derive(Default)]
pub struct Dials {
    granted: FairQueue<DIALS_NEAR>,
    /// Apart, so that strangers take no grant's turn, and a Login with 2 s to live waits behind no burst of calls.
    strangers: FairQueue<DIALS_NEAR>,
    last_failure: Mutex<Option<Instant>>,
}

impl Dials {
    /// Those that wait for a turn or have one.
    pub fn pending(&self) -> usize {
        self.granted.pending() + self.strangers.pending()
    }
}

/// The right to dial once.
pub struct Turn {
    backend: Arc<Backend>,
    /// The source of a caller with no credential.
    stranger: Option<IpAddr>,
    _permits: Box<dyn Send>,
}

pub struct Dialled {
    pub controller: Tls,
    pub lease: Lease,
    /// The reply to the Login, if one was sent.
    pub login: Option<Arc<LoginReply>>,
}

impl Turn {
    /// With no credential, the source's dials are rated too.
    pub async fn wait(
        backend: Arc<Backend>,
        credential: Option<Arc<Credential>>,
        source: IpAddr,
    ) -> Result<Self, Refusal> {
        let (dials, tenant) = (&backend.dials, Tenant::of(credential.as_deref(), source));
        let busy = || Refusal::new(Reason::ControllerBusy, "too many connections wait for the controller");
        let longest = if credential.is_some() { LONGEST_WAIT } else { STRANGERS_LONGEST_WAIT };
        let queue = if credential.is_some() { &dials.granted } else { &dials.strangers };
        let on_the_wire = backend.upstream.round_trip().div_duration_f32(ROUND_TRIP_PER_DIAL) as usize;
        queue.set_on_the_wire(on_the_wire.min(MAX_ON_THE_WIRE));
        let (since, mut state) = (Instant::now(), backend.state.subscribe());
        let permits = async {
            if credential.is_some() {
                return Ok::<Box<dyn Send>, Refusal>(Box::new(queue.patient_turn(&tenant).await));
            }
            let share = queue.paced_share(&tenant, since + longest).await.map_err(|_| busy())?;
            Ok(Box::new((queue.turn(&tenant).await, share)))
        };
        let permits = tokio::select! {
            biased;
            permits = permits => permits?,
            () = sleep_until(since + longest) => return Err(busy()),
            // A drain would close the connection after its first call, so that dial would be wasted.
            () = state.wait_for(|state| state.phase != Phase::Serving).map(drop) => {
                return Err(Refusal::new(Reason::Draining, "this gateway is shutting down"));
            }
        };
        // Otherwise each in the queue would wait out a timeout of its own, while another replica could serve it.
        let has_failed = dials.last_failure.lock().is_some_and(|failure| failure > since);
        if has_failed && !backend.upstream.is_healthy() {
            return Err(upgrade::unreachable(upgrade::NO_ANSWER));
        }
        Ok(Self { backend, stranger: credential.is_none().then_some(source), _permits: permits })
    }

    /// [`Self::connect`] with a caller's own Login.
    pub async fn dial(self, host: HeaderValue, path: Path, login: Option<Bytes>) -> Result<Dialled, Refusal> {
        let (backend, stranger) = (self.backend.clone(), self.stranger);
        let dialled = self.connect(host, path, login).await?;
        dialled.login.iter().for_each(|reply| backend.compare_login(path, reply, stranger));
        Ok(dialled)
    }

    /// Opens a WebSocket, and makes this anonymous Login on it.
    pub async fn connect(
        self,
        host: HeaderValue,
        path: Path,
        login: Option<Bytes>,
    ) -> Result<Dialled, Refusal> {
        let dialled = connect(&self.backend, &host, path, login).await;
        dialled.inspect_err(|_| *self.backend.dials.last_failure.lock() = Some(Instant::now()))
    }
}

async fn connect(
    backend: &Backend,
    host: &HeaderValue,
    path: Path,
    login: Option<Bytes>,
) -> Result<Dialled, Refusal> {
    // Even for a Login, so that strangers cannot keep passing the grants in the queue for handshakes.
    let (mut controller, lease) = upgrade::open(&backend.upstream, host, path, Patience::Patient).await?;
    let Some(login) = login else { return Ok(Dialled { controller, lease, login: None }) };
    let reply = tokio::select! {
        reply = timeout(LOGIN_TIMEOUT, call(&mut controller, &login)) => reply.ok().flatten(),
        () = lease.lost() => None,
    };
    let check = |reply: Option<Vec<u8>>| {
        let lost = || Refusal::new(Reason::UpstreamLost, "the controller did not answer the Login");
        let reply = LoginReply::read(&reply.ok_or_else(lost)?)?;
        match reply.controller() {
            Some(other) if other != backend.rules().controller.uuid => Err(Refusal::wrong_controller()),
            _ => Ok(reply),
        }
    };
    let reply = check(reply).inspect_err(|_| lease.report_failure())?;
    Ok(Dialled { controller, lease, login: Some(Arc::new(reply)) })
}

/// The first call on a connection. A controller sends nothing unasked, so nothing may follow its reply.
async fn call(controller: &mut Tls, request: &[u8]) -> Option<Vec<u8>> {
    let (mut outbox, mut reader) = (Outbox::new(Role::Client), Reader::new(Role::Client));
    outbox.message(request);
    poll_fn(|cx| controller.poll_send(cx, &outbox.take())).await.ok()?;
    loop {
        let mut bytes = Vec::new();
        poll_fn(|cx| controller.poll_receive(cx, false, |read| bytes.extend_from_slice(read))).await.ok()?;
        let mut rest = &bytes[..];
        while let Some(received) = reader.next(&mut rest, MAX_LOGIN_REPLY).ok()? {
            match received {
                Received::Message(reply) => return rest.is_empty().then_some(reply),
                Received::Ping(_) => {}
                Received::Close => return None,
            }
        }
    }
}
