//! The health of an address, which changes only after several equal check results in a row.

use serde::{Deserialize, Serialize};

/// Failures in a row that end health.
const FALL: u32 = 2;
/// An address that has broken down this often within the remembered checks falls at its next failure.
const FLAPPING: u32 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HealthState {
    Healthy,
    /// Not checked yet.
    #[default]
    Unknown,
    Unhealthy,
}

impl HealthState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Unknown => "unknown",
            Self::Unhealthy => "unhealthy",
        }
    }
}

/// The first result decides at once. After that it takes a streak, and the more often an address has
/// broken down in its last 64 checks, the longer it must behave to be trusted again.
#[derive(Clone, Copy, Debug, Default)]
pub struct Streak {
    state: HealthState,
    /// One bit for each check, the newest lowest.
    passes: u64,
    failures: u64,
}

impl Streak {
    pub fn state(&self) -> HealthState {
        self.state
    }

    /// Returns the new state if this result changed it.
    pub fn record(&mut self, passed: bool) -> Option<HealthState> {
        self.passes = self.passes << 1 | u64::from(passed);
        self.failures = self.failures << 1 | u64::from(!passed);
        let changes = match (self.state, passed) {
            (HealthState::Unknown, _) => true,
            (HealthState::Healthy, false) => {
                self.failures_in_a_row() >= FALL || self.breakdowns() >= FLAPPING
            }
            (HealthState::Unhealthy, true) => self.passes.trailing_ones() >= self.passes_needed(),
            _ => false,
        };
        changes.then(|| {
            self.state = if passed { HealthState::Healthy } else { HealthState::Unhealthy };
            self.state
        })
    }

    /// Whether it works now. Unlike the state, which ranks it among others, this holds no past against it.
    pub fn is_working(&self) -> bool {
        self.passes.trailing_zeros() < FALL
    }

    pub fn failures_in_a_row(&self) -> u32 {
        self.failures.trailing_ones()
    }

    /// Failures that came right after a pass.
    fn breakdowns(&self) -> u32 {
        (self.failures & self.passes >> 1).count_ones()
    }

    fn passes_needed(&self) -> u32 {
        match self.breakdowns() {
            0 | 1 => 2,
            2 => 8,
            3 => 16,
            _ => 32,
        }
    }
}
