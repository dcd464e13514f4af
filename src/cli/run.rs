//! `run`: serves until told to stop.

use std::io::ErrorKind;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use super::{ConfigFile, reload};
use crate::runtime::{ApplyError, Gateway};
use crate::telemetry::{LogFormat, start_queued_logging};

/// How long a service waits for a listen address, which DHCP or keepalived may bring after the boot.
const ADDRESS_TIMEOUT: Duration = Duration::from_secs(30);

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

    let started = tokio::select! {
        started = start(&args.config.path) => started,
        _ = terminate.recv() => return Ok(ExitCode::SUCCESS),
    };
    let gateway = started.map_err(|error| match error {
        ApplyError::Config(invalid) => anyhow::Error::from(invalid),
        ApplyError::Keys(keys) => super::Usage(keys.to_string()).into(),
        other => other.into(),
    })?;
    let reloads = reload::listen();
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "ready");
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    let reload_on_hangup = async {
        while hangup.recv().await.is_some() {
            // The log and the status say how it went.
            let _ = gateway.reload().await;
        }
    };
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        _ = async { tokio::join!(reload_on_hangup, reload::serve(reloads, &gateway), gateway.follow_files()) } => {}
    }
    tokio::select! {
        () = gateway.drain() => Ok(ExitCode::SUCCESS),
        _ = interrupt.recv() => Ok(ExitCode::FAILURE),
    }
}

async fn start(path: &Path) -> Result<Gateway, ApplyError> {
    let (deadline, is_service) =
        (Instant::now() + ADDRESS_TIMEOUT, std::env::var_os("NOTIFY_SOCKET").is_some());
    let mut awaited = None;
    loop {
        match Gateway::start(path).await {
            Err(ApplyError::Listen { address, cause, .. })
                if cause.kind() == ErrorKind::AddrNotAvailable && is_service && Instant::now() < deadline =>
            {
                if awaited.replace(address) != Some(address) {
                    tracing::warn!(%address, "waiting for this machine to have a listen address");
                }
                sleep(Duration::from_millis(500)).await;
            }
            outcome => return outcome,
        }
    }
}
