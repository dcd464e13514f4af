//! Logs, counters and recent events.

mod logging;
mod refusals;

pub use logging::{LogFormat, dropped_log_lines, start_logging, start_queued_logging};
pub use refusals::{Reason, RecentRefusal, RefusalCount, Refusals};
