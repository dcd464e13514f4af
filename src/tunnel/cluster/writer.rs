//! How fast changes are sent to the API server, and what has come of them.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::objects::{ApiError, Key};
use super::reconciler::Change;

/// For each pass.
pub const MAX_CHANGES: usize = 25;
/// For the watch to show a write, before it is sent again.
const ECHO: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Writer {
    /// The version that each object was last written over, and when.
    sent: BTreeMap<Key, (Option<String>, Instant)>,
    /// By verb and [`group`], with the object that failed and when to try again.
    failures: BTreeMap<(&'static str, Key), (Key, ApiError, Instant)>,
}

impl Change {
    pub fn verb(&self) -> &'static str {
        match (&self.version, &self.body) {
            (_, None) => "delete",
            (None, _) => "create",
            _ => "update",
        }
    }
}

/// A permission, a quota or an outage stops all objects of a kind in a namespace alike.
fn group(change: &Change) -> (&'static str, Key) {
    (change.verb(), Key { name: String::new(), ..change.key.clone() })
}

impl Writer {
    /// Those of `changes` that are to be sent now. A group that has failed gets one try, of an object at random.
    pub fn choose(&mut self, mut changes: Vec<Change>, now: Instant) -> Vec<Change> {
        self.sent.retain(|_, (_, at)| now < *at + ECHO);
        self.failures
            .retain(|(verb, _), (key, ..)| changes.iter().any(|it| it.verb() == *verb && it.key == *key));
        fastrand::shuffle(&mut changes);
        changes.sort_by_key(|change| change.key.kind);
        let is_due = |change: &Change| {
            if self.sent.get(&change.key).is_some_and(|(version, _)| *version == change.version) {
                return false;
            }
            let Some((failed, error, retry)) = self.failures.get_mut(&group(change)) else { return true };
            // An invalid object holds up no other.
            if error.code == Some(422) && *failed != change.key {
                return true;
            }
            let is_due = now >= *retry;
            if is_due {
                *retry = now + RETRY;
            }
            is_due
        };
        changes.into_iter().filter(is_due).take(MAX_CHANGES).collect()
    }

    pub fn record(&mut self, change: &Change, outcome: Result<(), ApiError>, now: Instant) {
        self.sent.insert(change.key.clone(), (change.version.clone(), now));
        // Somebody else was first, which the watch will show.
        let is_stale = |code| code == Some(409) || code == Some(404) && change.version.is_some();
        match outcome {
            Err(error) if !is_stale(error.code) => {
                self.failures.insert(group(change), (change.key.clone(), error, now + RETRY));
            }
            _ => _ = self.failures.remove(&group(change)),
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.failures.values().map(|(_, error, _)| error.text.clone())
    }
}
