//! `sim logins`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::future::join_all;
use serde_json::json;
use tokio::task::JoinSet;

use super::flags::Network;
use crate::sim::{Connection, Fault, Remote};
use crate::text::printable;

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
    /// After each login make a call that needs no grant, and count the login only if the controller answers it
    #[arg(long, requires = "model")]
    call: bool,
    #[arg(long, default_value_t = 20)]
    count: u16,
    /// Between the starts of two logins, however long each takes
    #[arg(long, default_value = "100ms", value_parser = humantime::parse_duration)]
    interval: Duration,
    /// Keep the connections for at most this long after the last login, and then say how they ended
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    hold: Option<Duration>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let ca =
        std::fs::read_to_string(&args.ca).with_context(|| format!("cannot read {}", args.ca.display()))?;
    let addresses: BTreeSet<_> = args.network.route.iter().map(|(name, _)| name.clone()).collect();
    let remote = Remote::new(&args.network.routes(), addresses.into_iter().collect(), &ca)?;

    let mut attempts = JoinSet::new();
    for number in 0..args.count {
        let (remote, model, delay) = (remote.clone(), args.model.clone(), args.interval * number.into());
        let (holds, calls) = (args.hold.is_some(), args.call);
        attempts.spawn(async move {
            tokio::time::sleep(delay).await;
            let start = Instant::now();
            let attempt = async {
                let open = remote.anonymous(model.as_deref()).await?;
                if let Some(model) = model.filter(|_| calls) {
                    reach_controller(&open, &model).await?;
                }
                Ok::<_, Fault>((start.elapsed(), holds.then_some(open)))
            };
            let outcome = attempt.await;
            outcome.inspect_err(|fault| println!("failed login={number} {}", printable(&fault.message))).ok()
        });
    }
    let (mut times, held): (Vec<_>, Vec<_>) = attempts.join_all().await.into_iter().flatten().unzip();
    times.sort();
    let millis = |time: Option<&Duration>| time.map_or(0, Duration::as_millis);
    let (median, slowest) = (millis(times.get(times.len() / 2)), millis(times.last()));
    println!("logins made={} of={} median_ms={median} slowest_ms={slowest}", times.len(), args.count);
    if let Some(duration) = args.hold {
        hold(held.into_iter().flatten(), duration).await;
    }
    Ok(ExitCode::from(u8::from(times.len() < args.count.into())))
}

/// A gateway answers a login by itself, but not this. The controller's error for the item is an answer too.
async fn reach_controller(connection: &Connection, model: &str) -> Result<(), Fault> {
    let params = json!({"relations": [{"uri": format!("secret://{model}/none")}]});
    connection.call("CrossModelSecrets", "GetSecretAccessScope", params).await.map(drop)
}

async fn hold(connections: impl Iterator<Item = Connection>, duration: Duration) {
    let endings =
        connections.map(async |connection| tokio::time::timeout(duration, connection.closed()).await);
    let (mut open, mut closed) = (0, BTreeMap::<u16, usize>::new());
    for ending in join_all(endings).await {
        match ending {
            Ok(code) => *closed.entry(code).or_default() += 1,
            Err(_) => open += 1,
        }
    }
    let closed: Vec<_> = closed.iter().map(|(code, count)| format!(" closed_{code}={count}")).collect();
    println!("held open={open}{}", closed.concat());
}
