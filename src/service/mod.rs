//! Forwards a workload's TCP port to its healthy targets.

mod status;

pub use status::{ServiceStatus, TargetState, TargetStatus};
