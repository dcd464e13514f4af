//! One HTTP request, put to a controller's nodes until one of them answers it.

use std::error::Error;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::select_ok;
use futures_util::{FutureExt, TryFutureExt};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::context::Settings;
use super::endpoint::{Endpoint, Node};
use super::idle::Connection;
use super::pool::UnreachableGuard;
use super::{HealthState, Upstream, jittered};
use crate::dial::race::{Entrant, race};
use crate::dial::semaphore::QueueTime;

const MAX_RESPONSE_BODY: usize = 256 << 10;
/// For each address. It bounds the connections too.
const MAX_IN_FLIGHT: usize = 64;
/// How long one node may take before the next is asked as well.
const HEDGE: Duration = Duration::from_secs(1);
/// After this a connection is taken to be lost, and a new one stands a better chance.
const LONGEST_ROUND: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// From the start of the request: until when a refusal waits for the other nodes.
const REFUSAL_HELD: Duration = Duration::from_secs(4);

type Failed = Box<dyn Error + Send + Sync>;

/// What a response's status means to the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Final,
    /// It stands unless another node does better, and says nothing against the node.
    Refusal,
    /// As good as a broken connection.
    NoAnswer,
}

impl Upstream {
    /// Asks `first`, then the other nodes, and all of them again for as long as none answers. So the
    /// request must be safe to repeat, and the caller sets the deadline.
    pub async fn request(
        &self,
        first: Option<&Node>,
        request: &Request<Full<Bytes>>,
        judge: impl Fn(StatusCode) -> Reply,
    ) -> Response<Bytes> {
        let (held_until, mut pause) = (Instant::now() + REFUSAL_HELD, FIRST_PAUSE);
        loop {
            let refusal = SetOnce::new();
            let held = async {
                refusal.wait().await;
                sleep_until(held_until.max(Instant::now() + HEDGE)).await;
            };
            let answer = tokio::select! {
                answer = timeout(LONGEST_ROUND, self.round(first, request, &judge, &refusal)) => answer.ok().flatten(),
                () = held => None,
            };
            if let Some(answer) = answer.or(refusal.into_inner()) {
                return answer;
            }
            sleep(jittered(pause)).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Asks each node once, until one gives a final answer. The first refusal is left in `refusal`.
    async fn round(
        &self,
        first: Option<&Node>,
        request: &Request<Full<Bytes>>,
        judge: &impl Fn(StatusCode) -> Reply,
        refusal: &SetOnce<Response<Bytes>>,
    ) -> Option<Response<Bytes>> {
        let unreachable = UnreachableGuard::new(&self.context.counters.unreachable);
        let mut plan = self.plan().await.inspect_err(|_| unreachable.mark_failed()).ok()?;
        plan.sort_by_key(|endpoint| !first.is_some_and(|first| first.is(endpoint)));
        let settings = self.context.settings();
        let entrant =
            |endpoint: &Arc<Endpoint>| Entrant::new(HEDGE + endpoint.round_trip() * settings.fresh_trips());
        let entrants: Vec<Entrant> = plan.iter().map(entrant).collect();
        let suspect = |number: usize| {
            unreachable.mark_failed();
            plan[number].suspect();
        };
        let attempt = |number: usize| {
            let (endpoint, wait, settings, unreachable) =
                (&plan[number], &entrants[number].wait, &settings, &unreachable);
            async move {
                if refusal.initialized() && endpoint.health.lock().state() == HealthState::Unhealthy {
                    return Err(());
                }
                let response = ask(endpoint, settings, request, wait).await;
                match response.map(|response| (judge(response.status()), response)) {
                    Ok((Reply::Final, response)) => return Ok(response),
                    Ok((Reply::Refusal, response)) => {
                        unreachable.mark_answered();
                        let _ = refusal.set(response);
                    }
                    Ok((Reply::NoAnswer, _)) | Err(_) => suspect(number),
                }
                Err(())
            }
        };
        let overdue = |number: usize| {
            plan[number].idle.flush();
            suspect(number);
        };
        let (winner, response) = race(&entrants, LONGEST_ROUND, attempt, overdue).await.ok()?;
        unreachable.mark_answered();
        self.context.counters.failovers.fetch_add((winner > 0 && !refusal.initialized()).into(), Relaxed);
        Some(response)
    }
}

/// Asks one node, on a connection that was kept alive if there is one.
async fn ask(
    endpoint: &Endpoint,
    settings: &Settings,
    request: &Request<Full<Bytes>>,
    wait: &QueueTime,
) -> Result<Response<Bytes>, Failed> {
    let permit = endpoint.requests.take(MAX_IN_FLIGHT, wait).await;
    let on_fresh = async {
        let stream = endpoint.dial(&settings.dialer, wait).await?;
        send(Connection::over(stream).await?, request).await
    };
    let (response, connection) = match endpoint.idle.take() {
        None => on_fresh.await?,
        Some(kept) => {
            let mut on_kept = pin!(send(kept, request));
            match timeout(2 * (HEDGE + endpoint.round_trip()), &mut on_kept).await {
                Ok(Ok(answered)) => answered,
                Ok(Err(_)) => on_fresh.await?,
                // Either the node is slow, or something in between has forgotten the connection.
                Err(_) => {
                    let on_fresh = pin!(on_fresh);
                    let both = [on_kept.left_future(), on_fresh.right_future()];
                    select_ok(both).map_ok(|(answered, _)| answered).await?
                }
            }
        }
    };
    if endpoint.is_alive() {
        endpoint.idle.put(connection);
    }
    permit.succeed();
    Ok(response)
}

async fn send(
    mut connection: Connection,
    request: &Request<Full<Bytes>>,
) -> Result<(Response<Bytes>, Connection), Failed> {
    connection.sender.ready().await?;
    let (head, body) = connection.sender.send_request(request.clone()).await?.into_parts();
    let body = Limited::new(body, MAX_RESPONSE_BODY).collect().await?;
    Ok((Response::from_parts(head, body.to_bytes()), connection))
}
