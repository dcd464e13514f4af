//! A record of everything that the gateway turns away: exact counts, a recent list and a paced log.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Reason;
use super::log_queue::REFUSAL;
use crate::clock::unix_seconds;
use crate::text::excerpt;

const RECENT_KEPT: usize = 100;
const LOG_WINDOW: Duration = Duration::from_secs(10);
const LINES_PER_WINDOW: u32 = 10;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecentRefusal {
    /// In seconds since 1970.
    pub last_seen: u64,
    pub count: u64,
    /// The controller, service, link or listener that refused.
    pub at: String,
    pub reason: String,
    pub source: Option<IpAddr>,
    pub detail: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RefusalCount {
    pub at: String,
    pub reason: String,
    pub count: u64,
}

#[derive(Clone, Default)]
pub struct Refusals(Arc<Mutex<RefusalLog>>);

#[derive(Default)]
struct RefusalLog {
    tallies: BTreeMap<(String, &'static str), Tally>,
    recent: VecDeque<RecentRefusal>,
}

impl Refusals {
    /// `at` is a name from the configuration. `detail` may quote a peer, but never a secret.
    pub fn record(&self, at: &str, reason: Reason, source: Option<IpAddr>, detail: &str) {
        let detail = excerpt(detail, 400);
        let mut log = self.0.lock();
        let line = log.tallies.entry((at.to_owned(), reason.label())).or_default().count(Instant::now());
        log.remember(RecentRefusal {
            last_seen: unix_seconds(SystemTime::now()),
            count: 1,
            at: at.to_owned(),
            reason: reason.label().to_owned(),
            source,
            detail: detail.clone(),
        });
        drop(log);
        if let Some(unlogged) = line {
            let (source, unlogged) =
                (source.map(tracing::field::display), (unlogged > 0).then_some(unlogged));
            tracing::warn!(name: REFUSAL, target: "audit", at, reason = reason.label(), source, detail, unlogged, "refused");
        }
    }

    /// Newest first.
    pub fn recent(&self) -> Vec<RecentRefusal> {
        self.0.lock().recent.iter().cloned().collect()
    }

    pub fn counts(&self) -> Vec<RefusalCount> {
        let log = self.0.lock();
        let counts = log.tallies.iter().map(|((at, reason), tally)| RefusalCount {
            at: at.clone(),
            reason: (*reason).to_owned(),
            count: tally.total,
        });
        counts.collect()
    }
}

impl RefusalLog {
    /// Repeats share one entry, so that one noisy caller does not push the others out.
    fn remember(&mut self, mut new: RecentRefusal) {
        let same = |old: &RecentRefusal| {
            (old.source, &old.reason, &old.at, &old.detail) == (new.source, &new.reason, &new.at, &new.detail)
        };
        if let Some(old) = self.recent.iter().position(same).and_then(|index| self.recent.remove(index)) {
            new.count += old.count;
        }
        self.recent.push_front(new);
        self.recent.truncate(RECENT_KEPT);
    }
}

#[derive(Default)]
struct Tally {
    total: u64,
    window_start: Option<Instant>,
    lines_in_window: u32,
    unlogged: u64,
}

impl Tally {
    /// Counts a refusal. If it is to be logged, returns how many have been left out since the last line.
    fn count(&mut self, now: Instant) -> Option<u64> {
        self.total += 1;
        if self.window_start.is_none_or(|start| now.duration_since(start) >= LOG_WINDOW) {
            (self.window_start, self.lines_in_window) = (Some(now), 0);
        }
        if self.lines_in_window == LINES_PER_WINDOW {
            self.unlogged += 1;
            return None;
        }
        self.lines_in_window += 1;
        Some(std::mem::take(&mut self.unlogged))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_paced_in_the_log_and_reported_afterwards() {
        let (mut tally, start) = (Tally::default(), Instant::now());
        assert_eq!((0..1000).filter_map(|_| tally.count(start)).count(), 10);
        assert_eq!(tally.count(start + LOG_WINDOW), Some(990));
        assert_eq!(tally.total, 1001);
    }

    #[test]
    fn counts_are_exact_and_the_recent_list_is_bounded() {
        let refusals = Refusals::default();
        for n in 0..300 {
            refusals.record("prod", Reason::NoGrant, None, &format!("call {}", n / 2));
        }
        let recent = refusals.recent();
        assert_eq!((recent.len(), recent[0].count, &*recent[0].detail), (RECENT_KEPT, 2, "call 149"));
        assert_eq!(refusals.counts()[0].count, 300);
    }
}
