//! The discharge requests that a relay makes in its consumer's place. They end with the relay.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use http::HeaderValue;
use http_body_util::BodyExt;

use super::bakery;
use crate::controller::upstream::{Node, Upstream, discharge_request};
use crate::inspect::Discharge;

const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Renewals {
    upstream: Arc<Upstream>,
    /// The one that makes this relay's challenges.
    node: Node,
    host: HeaderValue,
    /// `None` while there are none, so that an idle connection holds no queue.
    running: Option<FuturesUnordered<BoxFuture<'static, (u64, Discharge)>>>,
}

impl Renewals {
    pub fn new(upstream: Arc<Upstream>, node: Node, host: HeaderValue) -> Self {
        Self { upstream, node, host, running: None }
    }

    pub fn start(&mut self, id: u64, target: String) {
        let (upstream, node, host) = (self.upstream.clone(), self.node.clone(), self.host.clone());
        let renewal = async move { (id, discharge(&upstream, Some(&node), host, &target).await) };
        self.running.get_or_insert_default().push(Box::pin(renewal));
    }

    /// One that has ended, with the id of its call.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Option<(u64, Discharge)> {
        let Poll::Ready(ended) = self.running.as_mut()?.poll_next_unpin(cx) else { return None };
        self.running.take_if(|running| running.is_empty());
        ended
    }
}

/// Posts to `target` on the controller itself, wherever the caveat's location points.
pub async fn discharge(
    upstream: &Upstream,
    first: Option<&Node>,
    host: HeaderValue,
    target: &str,
) -> Discharge {
    let Ok(request) = discharge_request(host, target) else { return Discharge::Unanswered };
    match tokio::time::timeout(TIMEOUT, bakery::ask(upstream, first, &request)).await {
        Ok(answer) if answer.status().is_success() => {
            let Ok(body) = answer.into_body().collect().await;
            Discharge::Issued(body.to_bytes().into())
        }
        Ok(_) => Discharge::Refused,
        Err(_) => Discharge::Unanswered,
    }
}
