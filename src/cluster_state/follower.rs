//! A pod's side: watches every object, and writes what one lacks.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::mirror::Mirror;
use super::object::{ACCESS, ALL};
use super::{Connection, Objects, connect, in_time, update};
use crate::access::Journal;
use crate::config::Location;
use crate::credentials::{Record, issued};

const WRITE_INTERVAL: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(2);
/// A watch on a server that hangs looks like one on which nothing changes.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// A little under the time after which a history offers its last uses again.
const LAST_USE_STEP_SECONDS: u64 = 240;

/// The state in the cluster, as a running gateway knows it.
pub struct Followed {
    state: String,
    connection: OnceLock<Connection>,
    mirror: Mutex<Mirror>,
    /// The last failure of each kind of call that has not worked since.
    failures: Mutex<BTreeMap<Call, String>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Call {
    Probe,
    Watch(usize),
    Write,
    Remember,
}

impl Followed {
    pub fn new(state: &str) -> Arc<Self> {
        let mirror = Mutex::new(Mirror::new(state));
        Arc::new(Self {
            state: state.to_owned(),
            connection: OnceLock::new(),
            mirror,
            failures: Mutex::default(),
        })
    }

    /// Never returns.
    pub async fn follow(self: Arc<Self>) {
        loop {
            match in_time(connect(&self.state)).await {
                Ok(connection) => self.follow_on(connection).await,
                Err(failure) => self.note(Call::Probe, Err(failure)),
            }
            sleep(RETRY).await;
        }
    }

    pub(super) async fn follow_on(&self, connection: Connection) {
        let objects = &**self.connection.get_or_init(|| connection);
        self.note(Call::Probe, Ok(()));
        let read = async {
            loop {
                // A watch may have died unnoticed with the server that a probe has missed.
                tokio::select! {
                    _ = join_all(ALL.map(|index| self.watch(objects, index))) => {}
                    () = self.probe_until_recovered(objects) => {}
                }
            }
        };
        let write = async {
            loop {
                sleep(if self.write().await { WRITE_INTERVAL } else { RETRY }).await;
            }
        };
        tokio::join!(read, write);
    }

    async fn watch(&self, objects: &dyn Objects, index: usize) {
        let name = self.mirror.lock().name(index);
        loop {
            let mut events = objects.watch(&name);
            while let Some(event) = events.next().await {
                let has_failed = event.is_err();
                self.note(Call::Watch(index), event.map(|object| self.mirror.lock().observe(index, &object)));
                if has_failed {
                    break;
                }
            }
            drop(events);
            sleep(RETRY).await;
        }
    }

    async fn probe_until_recovered(&self, objects: &dyn Objects) {
        let mut has_failed = false;
        for index in ACCESS.cycle() {
            sleep(if has_failed { RETRY } else { PROBE_INTERVAL }).await;
            let name = self.mirror.lock().name(index);
            let outcome = in_time(objects.get(&name)).await.map(|it| self.mirror.lock().observe(index, &it));
            let has_recovered = std::mem::replace(&mut has_failed, outcome.is_err()) && outcome.is_ok();
            self.note(Call::Probe, outcome);
            if has_recovered {
                return;
            }
        }
    }

    /// Writes each object that lacks something, and returns whether all of that worked.
    pub async fn write(&self) -> bool {
        let Some(objects) = self.connection.get() else { return false };
        let due = ALL.filter(|&index| self.mirror.lock().is_due(index)).map(async |index| {
            let name = self.mirror.lock().name(index);
            update(&**objects, &name, |object| Ok(self.mirror.lock().replacement(index, object))).await
        });
        let outcome: Result<(), String> = join_all(due).await.into_iter().collect();
        let has_worked = outcome.is_ok();
        self.note(Call::Write, outcome);
        has_worked
    }

    fn note(&self, call: Call, outcome: Result<(), String>) {
        let mut failures = self.failures.lock();
        let Err(failure) = outcome else { return drop(failures.remove(&call)) };
        if failures.is_empty() {
            tracing::warn!(state = self.state, error = failure, "the state in the cluster is out of reach");
        }
        failures.insert(call, failure);
    }

    /// Lets `work` read the journal and add to its memory, unless a revocation may still be unknown.
    pub fn with_journal(&self, location: &Location, work: impl FnOnce(&Journal)) {
        let mirror = self.mirror.lock();
        let Some(objects) = mirror.has_read_access().then(|| mirror.access()) else { return };
        drop(mirror);
        let journal = Journal::new(location, objects.iter().flat_map(|contents| &contents.access));
        work(&journal);
        let has_room = self.mirror.lock().remember(&journal.into_added());
        self.note(Call::Remember, if has_room { Ok(()) } else { Err("no access object has room".into()) });
    }

    pub fn has_read_access(&self) -> bool {
        self.mirror.lock().has_read_access()
    }

    /// Differs whenever the journal does.
    pub fn access_changes(&self) -> u64 {
        self.mirror.lock().access_changes
    }

    pub fn add_records(&self, records: Vec<Record>, is_last: bool) {
        self.mirror.lock().add_records(records, if is_last { 0 } else { LAST_USE_STEP_SECONDS });
    }

    /// The records, if they have changed since the call that set `seen`.
    pub fn new_records(&self, seen: &mut u64) -> Option<issued::Contents> {
        let mirror = self.mirror.lock();
        (std::mem::replace(seen, mirror.record_changes) != mirror.record_changes).then(|| mirror.records())
    }

    pub fn problems(&self) -> Vec<String> {
        let (failures, state) = (self.failures.lock().clone(), &self.state);
        let [reading, writing] = [failures.range(..Call::Write).next(), failures.range(Call::Write..).next()]
            .map(|it| it.map(|it| it.1));
        let mirror = self.mirror.lock();
        let unread = format!("this pod lets nobody in until it has read the revocations in {state}");
        let reading = match (mirror.has_read_access(), reading) {
            (true, None) => None,
            (true, Some(failure)) => Some(format!(
                "this pod enforces what it last read of {state}, and may miss a change: {failure}"
            )),
            (false, None) => Some(unread),
            (false, Some(failure)) => Some(format!("{unread}: {failure}")),
        };
        let writing = writing.map(|failure| {
            format!("what this pod has seen is not saved in {state}, and would be lost with it: {failure}")
        });
        reading.into_iter().chain(writing).chain(ALL.filter_map(|index| mirror.problem(index))).collect()
    }
}
