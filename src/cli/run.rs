//! `run`: serves until told to stop.

use std::process::ExitCode;

use tokio::signal::unix::{SignalKind, signal};

use super::ConfigFile;
use crate::runtime::{ApplyError, Gateway};
use crate::telemetry::{LogFormat, start_queued_logging};

/// Serve. SIGHUP or a changed file reloads; SIGTERM drains
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// The form of the log on standard error. RUST_LOG sets its level
    #[arg(long, value_name = "FORMAT", env = "CMR_GATEWAY_LOG_FORMAT", default_value = "plain")]
    log_format: LogFormat,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let _log = start_queued_logging(args.log_format, "info");
    // First, because until then any of these would kill the process.
    let mut hangup = signal(SignalKind::hangup())?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);

    let gateway = Gateway::start(&args.config.path).await.map_err(|error| match error {
        ApplyError::Config(invalid) => anyhow::Error::from(invalid),
        ApplyError::Keys(keys) => super::Usage(keys.to_string()).into(),
        other => other.into(),
    })?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "ready");
    let reload_on_hangup = async {
        while hangup.recv().await.is_some() {
            // The log and the status say how it went.
            let _ = gateway.reload().await;
        }
    };
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        _ = async { tokio::join!(reload_on_hangup, gateway.follow_files()) } => {}
    }
    tokio::select! {
        () = gateway.drain() => Ok(ExitCode::SUCCESS),
        _ = interrupt.recv() => Ok(ExitCode::FAILURE),
    }
}
