//! `sim logins`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::task::JoinSet;

use super::Network;
use crate::sim::Remote;
use crate::telemetry::printable;

/// Log in anonymously at the routed addresses, and count the logins that make Juju's 2 s budget
///
/// Exits with 1 unless all do.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    network: Network,
    /// The CA to trust
    #[arg(long, value_name = "FILE")]
    ca: PathBuf,
    /// Log in to this model instead of the controller
    #[arg(long, value_name = "UUID")]
    model: Option<String>,
    #[arg(long, default_value_t = 20)]
    count: u16,
    /// Between the starts of two logins, however long each takes
    #[arg(long, default_value = "100ms", value_parser = humantime::parse_duration)]
    interval: Duration,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let ca =
        std::fs::read_to_string(&args.ca).with_context(|| format!("cannot read {}", args.ca.display()))?;
    let addresses: std::collections::BTreeSet<_> =
        args.network.route.iter().map(|(name, _)| name.clone()).collect();
    let remote = Remote::new(&args.network.routes(), addresses.into_iter().collect(), &ca)?;

    let mut attempts = JoinSet::new();
    for number in 0..args.count {
        let (remote, model, delay) = (remote.clone(), args.model.clone(), args.interval * number.into());
        attempts.spawn(async move {
            tokio::time::sleep(delay).await;
            let start = Instant::now();
            let outcome = remote.anonymous(model.as_deref()).await.map(|_| start.elapsed());
            outcome.inspect_err(|fault| println!("failed login={number} {}", printable(&fault.message))).ok()
        });
    }
    let mut times: Vec<_> = attempts.join_all().await.into_iter().flatten().collect();
    times.sort();
    let millis = |time: Option<&Duration>| time.map_or(0, Duration::as_millis);
    let (median, slowest) = (millis(times.get(times.len() / 2)), millis(times.last()));
    println!("logins made={} of={} median_ms={median} slowest_ms={slowest}", times.len(), args.count);
    Ok(ExitCode::from(u8::from(times.len() < args.count.into())))
}
