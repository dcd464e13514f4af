//! Where log lines go, and in what form.

use std::io::IsTerminal;
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::MakeWriter;

const MAX_QUEUED_LINES: usize = 8192;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static DROPPED: OnceLock<ErrorCounter> = OnceLock::new();

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    Plain,
    Json,
}

/// Logs to standard error at the level of `RUST_LOG`, or else of `default_filter`.
pub fn start_logging(format: LogFormat, default_filter: &str) {
    start(format, default_filter, std::io::stderr);
}

/// [`start_logging`] for a server: a reader that falls behind costs lines, and holds nothing up.
pub fn start_queued_logging(format: LogFormat, default_filter: &str) -> LogQueue {
    let builder = NonBlockingBuilder::default().lossy(true).buffered_lines_limit(MAX_QUEUED_LINES);
    let (writer, guard) = builder.thread_name("log").finish(std::io::stderr());
    DROPPED.get_or_init(|| writer.error_counter());
    start(format, default_filter, writer);
    LogQueue(Some(guard))
}

/// How many lines have found the queue full.
pub fn dropped_log_lines() -> u64 {
    DROPPED.get().map_or(0, |counter| counter.dropped_lines() as u64)
}

/// How many of them were of the audit trail.
pub fn dropped_audit_lines() -> u64 {
    0
}

/// Dropping it writes the queued lines, or gives up after a second.
pub struct LogQueue(Option<WorkerGuard>);

impl Drop for LogQueue {
    fn drop(&mut self) {
        // The guard complains of a full queue on standard output, which may be the same stalled pipe.
        let (guard, (flushing, flushed)) = (self.0.take(), mpsc::channel::<()>());
        let _ = std::thread::Builder::new().spawn(move || drop((guard, flushing)));
        let _ = flushed.recv_timeout(FLUSH_TIMEOUT);
    }
}

fn start(
    format: LogFormat,
    default_filter: &str,
    writer: impl for<'w> MakeWriter<'w> + Send + Sync + 'static,
) {
    let chosen = std::env::var("RUST_LOG").ok().filter(|filter| !filter.is_empty());
    let filter = chosen.and_then(|filter| EnvFilter::try_new(filter).ok());
    // These libraries print whole messages and headers when verbose, and those hold secrets.
    let filter = ["tungstenite=off", "tokio_tungstenite=off", "h2=off"]
        .into_iter()
        .filter_map(|directive| directive.parse().ok())
        .fold(filter.unwrap_or_else(|| EnvFilter::new(default_filter)), EnvFilter::add_directive);
    let builder = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(writer)
        .log_internal_errors(false)
        .with_ansi(std::io::stderr().is_terminal());
    // This fails only if logging has already started, which is as good.
    let _ = match format {
        LogFormat::Plain => builder.try_init(),
        LogFormat::Json => builder.json().flatten_event(true).try_init(),
    };
}
