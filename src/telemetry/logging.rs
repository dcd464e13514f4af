//! Where log lines go, and in what form.

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    Plain,
    Json,
}

/// Logs to standard error at the level of `RUST_LOG`, or else of `default_filter`.
pub fn start_logging(format: LogFormat, default_filter: &str) {
    let chosen = std::env::var("RUST_LOG").ok().filter(|filter| !filter.is_empty());
    let filter = chosen.and_then(|filter| EnvFilter::try_new(filter).ok());
    // These libraries print whole messages and headers when verbose, and those hold secrets.
    let filter = ["tungstenite=off", "tokio_tungstenite=off", "h2=off"]
        .into_iter()
        .filter_map(|directive| directive.parse().ok())
        .fold(filter.unwrap_or_else(|| EnvFilter::new(default_filter)), EnvFilter::add_directive);
    let builder = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .with_ansi(std::io::stderr().is_terminal());
    // This fails only if logging has already started, which is as good.
    let _ = match format {
        LogFormat::Plain => builder.try_init(),
        LogFormat::Json => builder.json().flatten_event(true).try_init(),
    };
}
