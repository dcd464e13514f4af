//! Logs, and the reasons and counts of refusals.

mod log_queue;
mod logging;
mod reason;
mod refusals;

pub use logging::{
    ConnectionSpan, LogFormat, dropped_audit_lines, dropped_log_lines, journal_priority, start_logging,
    start_queued_logging,
};
pub use reason::{Reason, Refusal, UNAUTHORIZED};
pub use refusals::{RecentRefusal, RefusalCount, Refusals};
