//! The discharges and secret fetches that a relay makes in its consumer's place. They end with the relay.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use http::{HeaderValue, StatusCode};
use http_body_util::BodyExt;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{Backend, bakery};
use crate::controller::upstream::{Node, Upstream, discharge_request};
use crate::inspect::{Discharge, Subrequest, Subresponse};
use crate::juju::secret_backend::SecretRequest;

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
                    (
                        id,
                        Subresponse::Discharge(
                            discharge(&backend.upstream, Some(&node), host, &target).await,
                        ),
                    )
                })
            }
            Subrequest::Secret(index, request) => {
                let permits = running.fetches.clone();
                Box::pin(async move {
                    (id, Subresponse::Secret(index, fetch(&backend, &permits, &request).await))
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

/// The time spent waiting for a permit counts.
async fn fetch(
    backend: &Backend,
    permits: &Semaphore,
    request: &SecretRequest,
) -> Result<(StatusCode, Vec<u8>), String> {
    let answer = async {
        let _permit = permits.acquire().await;
        let controller = backend.rules().controller.clone();
        // Boxed, so that a fetch that waits takes little memory.
        Box::pin(backend.secrets.fetch(&controller, &backend.upstream, request)).await
    };
    let silence = |_| Err(format!("{}: no answer within {}s", request.origin.address, TIMEOUT.as_secs()));
    timeout(TIMEOUT, answer).await.unwrap_or_else(silence)
}

/// Posts to `target` on the controller itself, wherever the caveat's location points.
pub async fn discharge(
    upstream: &Upstream,
    first: Option<&Node>,
    host: HeaderValue,
    target: &str,
) -> Discharge {
    let Ok(request) = discharge_request(host, target) else { return Discharge::Unanswered };
    match timeout(TIMEOUT, bakery::ask(upstream, first, &request)).await {
        Ok(answer) if answer.status().is_success() => {
            let Ok(body) = answer.into_body().collect().await;
            Discharge::Issued(body.to_bytes().into())
        }
        Ok(_) => Discharge::Refused,
        Err(_) => Discharge::Unanswered,
    }
}
