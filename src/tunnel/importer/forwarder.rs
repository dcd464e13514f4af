//! Names that DNS sends to the importer although they are not imported, such as `db` beside `*.db`. A DNS server is
//! told only whole zones, so the importer passes these on, and they resolve as they did before.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use hickory_resolver::proto::op::{Query, ResponseCode};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::question::Answer;
use crate::dial::Resolver;
use crate::net::SlotTable;

const MAX_ASKED: usize = 256;
/// Longer than a DNS server goes on repeating a question.
const KEEP_FAILURE: Duration = Duration::from_secs(30);

type Pending = Shared<BoxFuture<'static, Answer>>;

pub struct Forwarder {
    resolver: Resolver,
    pub waiting: SlotTable,
    /// If this machine's DNS sends a question back here, it waits for itself and fails, and does not go round.
    asked: Mutex<HashMap<Query, (Instant, Pending)>>,
}

impl Forwarder {
    pub fn new(servers: &[SocketAddr]) -> Self {
        Self { resolver: Resolver::upstream(servers), waiting: SlotTable::default(), asked: Mutex::default() }
    }

    pub async fn ask(&self, query: &Query) -> Answer {
        let Some(pending) = self.join(query, Instant::now()) else { return Answer::Failure };
        let answer = pending.await;
        if answer != Answer::Failure {
            self.asked.lock().remove(query);
        }
        answer
    }

    fn join(&self, query: &Query, now: Instant) -> Option<Pending> {
        let mut asked = self.asked.lock();
        asked.retain(|_, (since, _)| now < *since + KEEP_FAILURE);
        if asked.len() >= MAX_ASKED && !asked.contains_key(query) {
            return None;
        }
        let (resolver, question) = (self.resolver.clone(), query.clone());
        let ask = async move {
            match resolver.records(&question).await {
                Ok(Ok(records)) => Answer::Forwarded(ResponseCode::NoError, records),
                Ok(Err(code)) => Answer::Forwarded(code, Vec::new()),
                Err(_) => Answer::Failure,
            }
        };
        Some(asked.entry(query.clone()).or_insert_with(|| (now, ask.boxed().shared())).1.clone())
    }
}
