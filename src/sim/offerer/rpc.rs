//! The state of one RPC connection, and what every facade needs: requests, watchers and bulk calls.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;

use super::{Origin, State, World};
use crate::sim::{Fault, items};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Request {
    #[serde(rename = "request-id")]
    pub number: u64,
    #[serde(rename = "type")]
    pub facade: String,
    pub version: u64,
    pub id: String,
    #[serde(rename = "request")]
    pub method: String,
    pub params: Value,
}

pub(super) struct RpcConnection<'a> {
    pub state: &'a State,
    pub origin: Origin,
    /// `None` before login.
    pub user_tag: Option<String>,
    pub watchers: HashMap<String, Arc<Watcher>>,
    pub watchers_made: u64,
}

/// Returns an event if there is anything that it has not reported yet.
pub(super) type WatchedState = Box<dyn FnMut(&World) -> Option<Value> + Send>;

pub(super) struct Watcher {
    pub facade: &'static str,
    pub source: Mutex<WatchedState>,
    pub stop: CancellationToken,
}

impl RpcConnection<'_> {
    /// Starts a watcher, and returns its first event with its id.
    pub fn watch(&mut self, facade: &'static str, world: &World, mut source: WatchedState) -> Value {
        self.watchers_made += 1;
        let id = self.watchers_made.to_string();
        let mut first = source(world).unwrap_or_default();
        first["watcher-id"] = id.as_str().into();
        let watcher = Watcher { facade, source: Mutex::new(source), stop: CancellationToken::new() };
        self.watchers.insert(id, Arc::new(watcher));
        first
    }
}

impl Request {
    pub fn unknown(&self) -> Fault {
        let Self { facade, version, method, .. } = self;
        Fault::new(Fault::NOT_IMPLEMENTED, format!("no such request: {facade}({version}).{method}"))
    }
}

impl Watcher {
    pub(super) async fn next(
        self: Arc<Self>,
        number: u64,
        mut world: watch::Receiver<World>,
    ) -> (u64, Result<Value, Fault>) {
        let event = self.stop.run_until_cancelled(async {
            let mut source = self.source.lock().await;
            loop {
                if let Some(event) = source(&world.borrow_and_update()) {
                    return Some(event);
                }
                world.changed().await.ok()?;
            }
        });
        (number, event.await.flatten().ok_or_else(|| Fault::new("stopped", "watcher has been stopped")))
    }
}

/// Reports a view of the world as `changes`: at first, and then whenever it differs.
pub(super) fn changes(view: impl Fn(&World) -> Value + Send + 'static) -> WatchedState {
    let mut reported = None;
    Box::new(move |world| {
        let current = Some(view(world));
        (current != reported).then(|| {
            reported = current;
            json!({"changes": reported})
        })
    })
}

/// Answers a bulk call item by item.
pub(super) fn each(
    array: &Value,
    answer: impl FnMut(&Value) -> Result<Value, Fault>,
) -> Result<Value, Fault> {
    let results = items(array).iter().map(answer).map(|result| result.unwrap_or_else(Fault::into_item));
    Ok(json!({"results": results.collect::<Value>()}))
}
