//! What the checks of one address add up to. No I/O, and no clock of its own.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::clock::unix_seconds;
use crate::dial::{Failure, HealthState, Stage, Streak};

const HISTORY_KEPT: usize = 30;
/// A ping that takes this much longer than twice the usual has met an outage too short to fail it.
const LATE: Duration = Duration::from_millis(500);
const STALLS_TOLERATED: u32 = 2;

#[derive(Clone, Debug, Default)]
pub struct AddressHealth {
    streak: Streak,
    /// It answered as another controller, and has not passed a check since.
    is_other_controller: bool,
    recovered_at: Option<Instant>,
    /// One bit for each of the last 32 checks, set if it was late or the first to fail.
    stalls: u32,
    /// It has stalled too often, and has not since gone 32 checks without.
    pub is_unsteady: bool,
    /// Of the latest check.
    pub failure: Option<Failure>,
    /// Smoothed.
    pub round_trip: Option<Duration>,
    pub history: VecDeque<ProbeResult>,
    pub server_version: Option<String>,
    pub certificate_expiry: Option<SystemTime>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProbeResult {
    /// In seconds since 1970.
    pub time: u64,
    pub round_trip_ms: Option<f64>,
    pub failed_stage: Option<Stage>,
}

/// What decides an address's place in a race.
#[derive(Clone, Copy, Debug)]
pub struct HealthSummary {
    pub state: HealthState,
    pub is_unsteady: bool,
    pub rank: u8,
    pub recovered_at: Option<Instant>,
    /// Where the latest check failed.
    pub failed_at: Option<Stage>,
    pub is_other_controller: bool,
}

impl AddressHealth {
    /// Takes a check's round trip or failure, and returns the new state if that changed it.
    pub fn record(
        &mut self,
        outcome: Result<Duration, Failure>,
        now: Instant,
        wall: SystemTime,
    ) -> Option<HealthState> {
        let before = self.state();
        self.streak.record(outcome.is_ok());
        if self.history.len() == HISTORY_KEPT {
            self.history.pop_front();
        }
        self.history.push_back(ProbeResult {
            time: unix_seconds(wall),
            round_trip_ms: outcome.as_ref().ok().copied().map(milliseconds),
            failed_stage: outcome.as_ref().err().map(|failure| failure.stage),
        });
        let on_time = self.round_trip.map_or(Duration::MAX, |usual| usual * 2 + LATE);
        let has_stalled = self.failure.is_none() && !outcome.as_ref().is_ok_and(|&sample| sample <= on_time);
        self.stalls = self.stalls << 1 | u32::from(has_stalled);
        self.is_unsteady = self.stalls.count_ones() > if self.is_unsteady { 0 } else { STALLS_TOLERATED };
        match &outcome {
            &Ok(sample) => {
                let sample = sample.min(on_time);
                self.round_trip =
                    Some(self.round_trip.map_or(sample, |smoothed| (smoothed * 3 + sample) / 4));
                self.is_other_controller = false;
            }
            Err(failure) => self.is_other_controller |= failure.stage == Stage::Identity,
        }
        self.failure = outcome.err();
        if (before, self.state()) == (HealthState::Unhealthy, HealthState::Healthy) {
            self.recovered_at = Some(now);
        }
        Some(self.state()).filter(|&after| after != before)
    }

    pub fn state(&self) -> HealthState {
        if self.is_other_controller { HealthState::Unhealthy } else { self.streak.state() }
    }

    pub fn is_working(&self) -> bool {
        !self.is_other_controller && self.streak.is_working()
    }

    pub fn summary(&self, rank: u8) -> HealthSummary {
        HealthSummary {
            state: self.state(),
            is_unsteady: self.is_unsteady,
            rank,
            recovered_at: self.recovered_at,
            failed_at: self.failure.as_ref().map(|failure| failure.stage),
            is_other_controller: self.is_other_controller,
        }
    }

    /// The shortest recent round trip: the link's share, without the time spent in a busy node's queue.
    pub fn shortest_round_trip(&self) -> Duration {
        let shortest = self.history.iter().filter_map(|result| result.round_trip_ms).reduce(f64::min);
        Duration::from_secs_f64(shortest.unwrap_or_default() / 1000.0)
    }

    /// How many intervals lie between full checks. Pings fill the gaps while all is well.
    pub fn intervals_between_checks(&self) -> u32 {
        match self.streak.failures_in_a_row() {
            0 => 30,
            1..=4 => 1,
            5..=8 => 2,
            _ => 4,
        }
    }
}

/// The order in which to try addresses, as indexes into `summaries`. Among equals the one that has
/// been healthy longest leads, so that a recovery moves nothing.
pub fn order(summaries: &[HealthSummary]) -> Vec<usize> {
    // A race ends with the upgrade, so it cannot save a consumer from an address that fails later.
    let fails_after_upgrade = |summary: &HealthSummary| summary.failed_at >= Some(Stage::Login);
    let has_choice = summaries
        .iter()
        .any(|summary| summary.state == HealthState::Healthy && !fails_after_upgrade(summary));
    let mut usable: Vec<(usize, &HealthSummary)> = summaries.iter().enumerate().collect();
    usable
        .retain(|(_, summary)| !(summary.is_other_controller || has_choice && fails_after_upgrade(summary)));
    usable.sort_by_key(|(_, summary)| {
        let is_down = summary.state == HealthState::Unhealthy && summary.failed_at.is_some();
        (
            fails_after_upgrade(summary),
            summary.state,
            is_down,
            summary.is_unsteady,
            summary.rank,
            summary.recovered_at,
        )
    });
    usable.into_iter().map(|(index, _)| index).collect()
}

/// To a hundredth.
pub fn milliseconds(duration: Duration) -> f64 {
    (duration.as_secs_f64() * 100_000.0).round() / 100.0
}
