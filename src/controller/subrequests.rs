//! The discharges and secret fetches that a relay makes in its consumer's place. They end with the relay.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use http::HeaderValue;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::bakery::{self, Outcome};
use super::{Backend, secrets};
use crate::controller::upstream::{Node, discharge_request};
use crate::inspect::{Discharge, Subrequest, Subresponse};
use crate::telemetry::{Reason, Refusal};
use crate::text::excerpt;

const TIMEOUT: Duration = Duration::from_secs(10);
/// So that one connection cannot take all of a secret backend's permits.
const MAX_FETCHES: usize = 8;

pub struct Subrequests {
    backend: Arc<Backend>,
    /// The one that makes this relay's challenges.
    node: Node,
    host: HeaderValue,
    /// `None` while there are none, so that an idle connection holds no queue.
    running: Option<Box<Running>>,
}

struct Running {
    requests: FuturesUnordered<BoxFuture<'static, (u64, Subresponse)>>,
    fetches: Arc<Semaphore>,
}

impl Default for Running {
    fn default() -> Self {
        Self { requests: FuturesUnordered::new(), fetches: Arc::new(Semaphore::new(MAX_FETCHES)) }
    }
}

impl Subrequests {
    pub fn new(backend: Arc<Backend>, node: Node, host: HeaderValue) -> Self {
        Self { backend, node, host, running: None }
    }

    pub fn start(&mut self, id: u64, request: Subrequest) {
        let (backend, running) = (self.backend.clone(), self.running.get_or_insert_default());
        running.requests.push(match request {
            Subrequest::Discharge(target) => {
                let (node, host) = (self.node.clone(), self.host.clone());
                Box::pin(async move {
                    (id, Subresponse::Discharge(discharge(&backend, Some(&node), host, &target).await))
                })
            }
            Subrequest::Secret(index, request) => {
                let permits = running.fetches.clone();
                Box::pin(async move {
                    let deadline = Instant::now() + TIMEOUT;
                    let _permit = permits.acquire().await;
                    (id, Subresponse::Secret(index, secrets::fetch(&backend, &request, deadline).await))
                })
            }
        });
    }

    /// One that has ended, with the id of its call.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Option<(u64, Subresponse)> {
        let Poll::Ready(ended) = self.running.as_mut()?.requests.poll_next_unpin(cx) else { return None };
        self.running.take_if(|running| running.requests.is_empty());
        ended
    }
}

/// Posts to `target` on the controller itself, wherever the caveat's location points.
pub async fn discharge(
    backend: &Backend,
    first: Option<&Node>,
    host: HeaderValue,
    target: &str,
) -> Discharge {
    let failed = |detail: &str| Discharge::Failed(Refusal::new(Reason::RenewalFailed, detail));
    let Ok(request) = discharge_request(host, target) else {
        return failed("the challenge's caveat is too long");
    };
    match timeout(TIMEOUT, bakery::discharge(backend, first, &request, Instant::now())).await {
        Ok((Outcome::Issued, answer)) => Discharge::Issued(answer.into_body().into()),
        Ok((Outcome::Denied, _)) => Discharge::Refused,
        Ok((_, answer)) => {
            let (status, body) = (answer.status(), String::from_utf8_lossy(answer.body()));
            failed(&format!("the controller's discharger answered HTTP {status}: {}", excerpt(&body, 200)))
        }
        Err(_) => failed("no node of the controller answered the request to renew a macaroon"),
    }
}
