//! Which lines are logged, where they go and in what form.

use std::io::{self, IsTerminal, Write};
use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::Instant;
use tracing::level_filters::LevelFilter;
use tracing::{Instrument, Level, Metadata, Span};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use super::log_queue::{AUDIT, LogQueue};

const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static QUEUE: LogQueue = LogQueue::new();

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
pub fn start_queued_logging(format: LogFormat, default_filter: &str) -> FlushOnDrop {
    match std::thread::Builder::new().name("log".into()).spawn(|| QUEUE.write_to(std::io::stderr())) {
        Ok(_) => start(format, default_filter, &QUEUE),
        Err(_) => start_logging(format, default_filter),
    }
    FlushOnDrop
}

/// How many lines never reached the log's reader.
pub fn dropped_log_lines() -> u64 {
    QUEUE.dropped().all
}

/// How many of the dropped lines were of the audit trail.
pub fn dropped_audit_lines() -> u64 {
    QUEUE.dropped().audit
}

pub struct FlushOnDrop;

impl Drop for FlushOnDrop {
    fn drop(&mut self) {
        QUEUE.flush(FLUSH_TIMEOUT);
    }
}

/// A connection's span, at debug level. Dropping it logs the closing line, so a cancelled task has one too.
pub struct ConnectionSpan {
    pub span: Span,
    pub accepted: Instant,
}

impl ConnectionSpan {
    /// `link` is the one that carries the connection, if any.
    pub fn open((role, name): (&str, &str), peer: SocketAddr, link: Option<&str>) -> Self {
        let span = tracing::debug_span!(parent: None, "connection", role, name, %peer, link);
        Self { span, accepted: Instant::now() }
    }

    /// Runs `work` in the span. `slot` is held until `work` ends.
    pub fn run<F: Future, S>(self, slot: S, work: F) -> impl Future<Output = ()> {
        // Combinators, because an async block would hold `work` twice.
        work.instrument(self.span.clone()).map(move |_| drop((slot, self)))
    }
}

impl Drop for ConnectionSpan {
    fn drop(&mut self) {
        tracing::debug!(parent: &self.span, lasted = ?self.accepted.elapsed(), "connection closed");
    }
}

fn start(
    format: LogFormat,
    default_filter: &str,
    writer: impl for<'w> MakeWriter<'w> + Send + Sync + 'static,
) {
    let chosen = std::env::var("RUST_LOG").ok().filter(|text| !text.trim().is_empty());
    let parsed = filter(chosen.as_deref().unwrap_or(default_filter));
    let is_valid = parsed.is_some();
    let registry = tracing_subscriber::registry().with(parsed.or_else(|| filter(default_filter)));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(Prioritised(writer))
        .log_internal_errors(false)
        .with_ansi(std::io::stderr().is_terminal());
    // This fails only if logging has already started, which is as good.
    let _ = match format {
        LogFormat::Plain => registry.with(lines).try_init(),
        LogFormat::Json => registry.with(lines.json().flatten_event(true)).try_init(),
    };
    if !is_valid {
        tracing::warn!(
            "RUST_LOG is ignored; give a list of LEVEL and TARGET=LEVEL, such as `warn,audit=info`"
        );
    }
}

/// What starts a line of this level if standard error is the journal, which would otherwise take it for `info`.
pub fn journal_priority(level: Level) -> &'static str {
    static IS_JOURNAL: LazyLock<bool> = LazyLock::new(|| {
        let own = rustix::fs::fstat(io::stderr()).map(|file| format!("{}:{}", file.st_dev, file.st_ino));
        own.is_ok_and(|own| std::env::var("JOURNAL_STREAM") == Ok(own))
    });
    match level {
        _ if !*IS_JOURNAL => "",
        Level::ERROR => "<3>",
        Level::WARN => "<4>",
        Level::INFO => "<6>",
        _ => "<7>",
    }
}

struct Prioritised<M>(M);

impl<'w, M: MakeWriter<'w>> MakeWriter<'w> for Prioritised<M> {
    type Writer = Prefixed<M::Writer>;

    fn make_writer(&'w self) -> Self::Writer {
        Prefixed("", self.0.make_writer())
    }

    fn make_writer_for(&'w self, event: &Metadata<'_>) -> Self::Writer {
        Prefixed(journal_priority(*event.level()), self.0.make_writer_for(event))
    }
}

/// The formatter writes each line in one call.
struct Prefixed<W>(&'static str, W);

impl<W: Write> Write for Prefixed<W> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.1.write_all(&[self.0.as_bytes(), line].concat()).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.flush()
    }
}

/// Reads a list of `LEVEL` and `TARGET=LEVEL`. The audit trail stays on unless the list names `audit`.
fn filter(text: &str) -> Option<Targets> {
    let directives: Vec<_> =
        text.split(',').map(str::trim).filter(|directive| !directive.is_empty()).collect();
    let chosen: Targets = directives.join(",").parse().ok().filter(|_| !text.contains('['))?;
    let mut filter = Targets::new().with_default(chosen.default_level().unwrap_or(LevelFilter::OFF));
    filter =
        filter.with_target(AUDIT, chosen.default_level().unwrap_or(LevelFilter::OFF).max(LevelFilter::INFO));
    // A verbose h2 prints whole headers, which hold secrets. Libraries that use the `log` crate are never heard.
    // kube repeats, for each watch and attempt, a failure that the gateway logs once.
    let silent = ["h2", "kube_client", "kube_runtime"];
    let allowed = chosen.into_iter().filter(|(target, _)| !silent.iter().any(|it| target.starts_with(it)));
    Some(filter.with_targets(allowed).with_targets(silent.map(|target| (target, LevelFilter::OFF))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_filter_that_names_the_audit_trail_turns_it_off() {
        for (text, expected) in [
            ("info", [true, true, true]),
            ("warn", [true, true, false]),
            ("off", [true, true, false]),
            ("hyper=debug", [true, true, false]),
            (" info, audit::workload=off,", [true, false, true]),
            ("warn,audit=warn", [false, false, false]),
            ("audit=off,audit::workload=info", [false, true, false]),
        ] {
            let logs = |target| filter(text).unwrap().would_enable(target, &Level::INFO);
            assert_eq!(["audit", "audit::workload", "cmr_gateway::runtime"].map(logs), expected, "{text}");
        }
        assert!(filter("audit=loud").is_none() && filter("[connection]=debug").is_none());
    }

    #[test]
    fn no_filter_lets_a_library_print_messages() {
        for text in ["trace", "h2", "h2::codec=trace"] {
            assert!(!filter(text).unwrap().would_enable("h2::codec", &Level::ERROR), "{text}");
        }
    }
}
