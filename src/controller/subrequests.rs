//! The discharges, secret fetches and Logins that a relay makes in its consumer's place. They end with the relay.

use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use http::HeaderValue;
use tokio::time::{Instant, timeout_at};

use super::bakery::{self, Outcome};
use super::fair_queue::Tenant;
use super::{Backend, secrets};
use crate::controller::upstream::{Node, discharge_request};
use crate::inspect::{Credential, Discharge, Subrequest, Subresponse};
use crate::telemetry::{Reason, Refusal};
use crate::text::excerpt;

/// The time spent waiting for a turn counts.
const TIMEOUT: Duration = Duration::from_secs(10);
/// What a waiting subrequest has allocated beside its future and its text: headers, and places in queues.
const OVERHEAD: usize = 2 << 10;

/// A subrequest, which ends with its call's id, its own size and the response.
type Running = BoxFuture<'static, (u64, usize, Subresponse)>;

pub struct Subrequests {
    backend: Arc<Backend>,
    /// The node that makes this relay's challenges, once it has one.
    pub node: Option<Node>,
    pub host: HeaderValue,
    source: IpAddr,
    /// `None` while there are none, so that an idle relay holds no queue.
    running: Option<Box<FuturesUnordered<Running>>>,
    held: usize,
}

impl Subrequests {
    pub fn new(backend: Arc<Backend>, host: HeaderValue, source: IpAddr) -> Self {
        Self { backend, node: None, host, source, running: None, held: 0 }
    }

    /// The memory that the subrequests take while they wait. Only the few that have their turn take more.
    pub fn held(&self) -> usize {
        self.held
    }

    pub fn start(&mut self, id: u64, credential: Option<Arc<Credential>>, request: Subrequest) {
        let (backend, deadline) = (self.backend.clone(), Instant::now() + TIMEOUT);
        let tenant = Tenant::of(credential.as_deref(), self.source);
        // The session counts the text of a secret's request, which came out of a reply.
        let (text, work) = match request {
            Subrequest::Discharge(target) => {
                let (node, host, text) = (self.node.clone(), self.host.clone(), 2 * target.capacity());
                let work = async move {
                    let asker = (&tenant, credential.as_deref());
                    Subresponse::Discharge(
                        discharge(&backend, asker, node.as_ref(), host, &target, deadline).await,
                    )
                };
                (text, work.boxed())
            }
            Subrequest::Secret(index, request) => {
                let work = async move {
                    Subresponse::Secret(index, secrets::fetch(&backend, &tenant, &request, deadline).await)
                };
                (0, work.boxed())
            }
            Subrequest::Login(path) => {
                (0, backend.find_login(path, self.source).map(Subresponse::Login).boxed())
            }
        };
        let size = size_of_val(&*work) + text + OVERHEAD;
        self.held += size;
        self.running.get_or_insert_default().push(work.map(move |response| (id, size, response)).boxed());
    }

    /// A subrequest that has ended, with the id of its call.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Option<(u64, Subresponse)> {
        let Poll::Ready(Some((id, size, response))) = self.running.as_mut()?.poll_next_unpin(cx) else {
            return None;
        };
        self.running.take_if(|running| running.is_empty());
        self.held -= size;
        Some((id, response))
    }
}

/// Posts to `target` on the controller itself, wherever the caveat's location points.
pub async fn discharge(
    backend: &Backend,
    (tenant, credential): (&Tenant, Option<&Credential>),
    first: Option<&Node>,
    host: HeaderValue,
    target: &str,
    deadline: Instant,
) -> Discharge {
    let failed = |detail: &str| Discharge::Failed(Refusal::new(Reason::RenewalFailed, detail));
    let Ok(request) = discharge_request(host, target) else {
        return failed("the challenge's caveat is too long");
    };
    // A user without access would otherwise cost the controller two requests for each call.
    let was_refused = || {
        credential
            .is_some_and(|credential| backend.renewals.lock().was_just_refused(credential, SystemTime::now()))
    };
    if was_refused() {
        return Discharge::Refused;
    }
    let _share = match backend.discharger.paced_share(tenant, deadline).await {
        Ok(_) if was_refused() => return Discharge::Refused,
        Ok(share) => share,
        Err(busy) => return Discharge::Failed(busy),
    };
    match timeout_at(deadline, bakery::discharge(backend, tenant, first, &request, Instant::now())).await {
        Ok((Outcome::Issued, answer)) => Discharge::Issued(answer.body().to_vec()),
        Ok((Outcome::Denied, _)) => {
            credential
                .iter()
                .for_each(|credential| backend.renewals.lock().note_refusal(credential, SystemTime::now()));
            Discharge::Refused
        }
        Ok((_, answer)) => {
            let (status, body) = (answer.status(), String::from_utf8_lossy(answer.body()));
            failed(&format!("the controller's discharger answered HTTP {status}: {}", excerpt(&body, 200)))
        }
        Err(_) => failed("no node of the controller answered the request to renew a macaroon"),
    }
}
