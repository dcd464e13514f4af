//! Logs, counters and recent events.

mod log_queue;
mod logging;
mod reason;
mod refusals;
mod span;

pub use logging::{LogFormat, dropped_audit_lines, dropped_log_lines, start_logging, start_queued_logging};
pub use reason::{Reason, Refusal, UNAUTHORIZED};
pub use refusals::{RecentRefusal, RefusalCount, Refusals};
pub use span::ConnectionSpan;
