//! One HTTP request, put to a controller's nodes until one of them answers it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::Full;
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::context::Settings;
use super::endpoint::{Endpoint, Node};
use super::{UnreachableGuard, Upstream};
use crate::dial::{Attempt, Backoff, HealthState, Pace, QueueTime, race};
use crate::net::http::{Client, Error};

/// For each address. It bounds the connections too.
const MAX_IN_FLIGHT: usize = 64;
/// How long one node may take before the next is asked as well.
const HEDGE_DELAY: Duration = Duration::from_secs(1);
/// After this a connection is taken to be lost, and a new one stands a better chance.
const LONGEST_ROUND: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// From the start of the request: until when a refusal waits for the other nodes.
const REFUSAL_HELD: Duration = Duration::from_secs(4);

impl Upstream {
    /// Asks `first`, then the other nodes, and all of them again for as long as none answers. So the
    /// request must be safe to repeat, and the caller sets the deadline.
    pub async fn request(
        &self,
        first: Option<&Node>,
        request: &Request<Full<Bytes>>,
        judge: impl Fn(StatusCode) -> StatusClass,
    ) -> Response<Bytes> {
        let (held_until, mut backoff) =
            (Instant::now() + REFUSAL_HELD, Backoff::new(FIRST_PAUSE, LONGEST_PAUSE));
        loop {
            let refusal = SetOnce::new();
            let held = async {
                refusal.wait().await;
                sleep_until(held_until.max(Instant::now() + HEDGE_DELAY)).await;
            };
            let answer = tokio::select! {
                answer = timeout(LONGEST_ROUND, self.round(first, request, &judge, &refusal)) => answer.ok().flatten(),
                () = held => None,
            };
            if let Some(answer) = answer.or(refusal.into_inner()) {
                self.context.counters.opened.fetch_add(1, Relaxed);
                return answer;
            }
            sleep(backoff.next_pause()).await;
        }
    }

    /// Asks each node once, until one gives a final answer. The first refusal is left in `refusal`.
    async fn round(
        &self,
        first: Option<&Node>,
        request: &Request<Full<Bytes>>,
        judge: &impl Fn(StatusCode) -> StatusClass,
        refusal: &SetOnce<Response<Bytes>>,
    ) -> Option<Response<Bytes>> {
        let unreachable = UnreachableGuard::new(&self.context.counters.unreachable);
        let mut plan = self.dial_order().await.inspect_err(|_| unreachable.mark_failed()).ok()?;
        plan.sort_by_key(|endpoint| !first.is_some_and(|first| first.is(endpoint)));
        let settings = self.context.settings();
        let suspect = |number: usize| {
            unreachable.mark_failed();
            plan[number].suspect();
        };
        let attempt = |number: usize| {
            let (endpoint, queue_time) = (plan.get(number)?, QueueTime::default());
            let (wait, settings, unreachable) = (queue_time.clone(), &settings, &unreachable);
            let work = async move {
                if refusal.initialized() && endpoint.health.lock().state() == HealthState::Unhealthy {
                    return Err(());
                }
                let response = ask(endpoint, settings, request, &wait).await;
                match response.map(|response| (judge(response.status()), response)) {
                    Some((StatusClass::Final, response)) => return Ok(response),
                    Some((StatusClass::Refusal, response)) => {
                        unreachable.mark_answered();
                        let _ = refusal.set(response);
                    }
                    Some((StatusClass::NoAnswer, _)) | None => suspect(number),
                }
                Err(())
            };
            let head_start = HEDGE_DELAY + endpoint.round_trip() * settings.fresh_trips();
            Some(Attempt::new(number, head_start, work).not_counting(queue_time))
        };
        let overdue = |number: usize| {
            plan[number].idle.flush();
            suspect(number);
        };
        let (winner, response) = race(Pace::AllBy(LONGEST_ROUND), attempt, overdue).await.ok()?;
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
) -> Option<Response<Bytes>> {
    let permit = endpoint.requests.take(MAX_IN_FLIGHT, wait).await;
    let send = |kept: Option<Client>| async move {
        let mut client = match kept {
            Some(client) => client,
            None => Client::over(endpoint.dial(&settings.dialer, wait).await?).await?,
        };
        Ok::<_, Error>((client.send(request.clone(), MAX_RESPONSE_BODY).await?, client))
    };
    let (response, client) = match endpoint.idle.take() {
        None => send(None).await.ok()?,
        // If it is silent, a middlebox may have dropped it, so a new one is raced against it.
        mut kept => {
            let head_start = 2 * (HEDGE_DELAY + endpoint.round_trip());
            let attempt = |number| (number < 2).then(|| Attempt::new((), head_start, send(kept.take())));
            race(Pace::Steady, attempt, drop).await.ok()?.1
        }
    };
    if endpoint.is_alive() {
        endpoint.idle.put(client);
    }
    permit.succeed();
    Some(response)
}

pub const MAX_RESPONSE_BODY: usize = 256 << 10;

/// What a response's status means to the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatusClass {
    Final,
    /// It stands unless another node does better, and says nothing against the node.
    Refusal,
    /// As good as a broken connection.
    NoAnswer,
}

impl StatusClass {
    pub fn of(path: &str, status: StatusCode) -> Self {
        match status.as_u16() {
            200..=299 => Self::Final,
            // A step of a login, such as "interaction required", or a password that must not be tried again.
            400..=499 if path.starts_with("/auth/") => Self::Final,
            // The bakery gives 500 for a refusal too.
            400..=500 => Self::Refusal,
            _ => Self::NoAnswer,
        }
    }
}

/// `target` is the path and query of a caveat's discharge.
pub fn discharge_request(host: HeaderValue, target: &str) -> http::Result<Request<Full<Bytes>>> {
    Request::post(target)
        .header(header::HOST, host)
        .header("bakery-protocol-version", "3")
        .body(Full::default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_logins_4xx_is_final_at_once() {
        for (status, of_offer, of_login) in [
            (200, StatusClass::Final, StatusClass::Final),
            (302, StatusClass::NoAnswer, StatusClass::NoAnswer),
            (401, StatusClass::Refusal, StatusClass::Final),
            (500, StatusClass::Refusal, StatusClass::Refusal),
            (502, StatusClass::NoAnswer, StatusClass::NoAnswer),
            (503, StatusClass::NoAnswer, StatusClass::NoAnswer),
        ] {
            let status = StatusCode::from_u16(status).unwrap();
            let replies =
                ["/offeraccess/discharge", "/auth/discharge"].map(|path| StatusClass::of(path, status));
            assert_eq!(replies, [of_offer, of_login], "{status}");
        }
    }
}
