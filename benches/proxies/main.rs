//! The gateway beside HAProxy, nginx and no gateway at all. `benches/run` installs them and starts this.

mod backend;
mod bulk;
mod client;
mod comparisons;
mod contenders;
mod distance;
mod messages;
mod processes;
mod relations;
mod report;
mod rewrites;
mod tls;
mod workloads;

use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use backend::Controller;
use comparisons::{Comparison, MOST_CONTROLLERS};
use contenders::{GATEWAY, Stage};
use messages::{Calls, LARGE};
use report::{Figures, Report};

/// Only to end a trial that hangs. A slow machine takes minutes for thousands of RSA handshakes.
const LONGEST_RUN: Duration = Duration::from_secs(900);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let names: Vec<String> = std::env::args().skip(1).collect();
    let mut chosen = comparisons::all();
    let known: Vec<_> = chosen.iter().map(|comparison| comparison.name).collect();
    ensure!(names.iter().all(|name| known.contains(&name.as_str())), "choose from: {}", known.join(" "));
    chosen.retain(|Comparison { name, rows, .. }| {
        names.is_empty() && !rows.is_empty() || names.iter().any(|named| named == name)
    });
    let rounds: usize = std::env::var("ROUNDS").map_or(Ok(5), |rounds| rounds.parse())?;
    ensure!((1..=99).contains(&rounds), "ROUNDS must be from 1 to 99");
    let binary =
        std::env::var_os("GATEWAY").context("GATEWAY names no binary; start this with benches/run")?;

    let dir = tempfile::tempdir()?;
    tls::write_certificates(dir.path())?;
    let (acceptor, event) = (tls::acceptor(dir.path())?, messages::change(LARGE).to_string());
    let controllers =
        (0..MOST_CONTROLLERS).map(|number| Controller::new(number, &event).start(acceptor.clone()));
    let controllers = controllers.collect::<Result<Vec<_>, _>>()?;
    let peers_controller = Controller::new(0, &event).never_challenging().start(acceptor)?;
    let sink = backend::start_sink((bulk::SINK_IP, 0).into()).context("start this with benches/run")?;
    let stage = Stage {
        dir: dir.path().into(),
        binary: std::fs::canonicalize(binary)?,
        controllers: controllers.iter().map(|controller| controller.address()).collect(),
        peers_controller: peers_controller.address(),
        sink: sink.address(),
    };
    let calls = Arc::new(Calls::new(&granted_macaroon(&stage).await?));
    println!(
        "One call is {} bytes. Figures are the median (least–most) of up to {rounds} rounds.",
        calls.publish.len()
    );
    let mut report = Report::default();
    for comparison in chosen {
        let started = Instant::now();
        let samples = compare(&comparison, rounds.min(comparison.most_rounds), &stage, &calls).await;
        // What has been measured is worth having even if this comparison has failed.
        let samples = samples.inspect_err(|_| report.print())?;
        let names = Vec::from_iter(samples.iter().map(|(name, _)| &**name)).join(", ");
        eprintln!("\n{} ({names}), in {} s", comparison.name, started.elapsed().as_secs());
        eprint!("{}", report::details(&samples));
        comparison.rows.iter().for_each(|row| report.add(row, &samples));
    }
    report.print();
    Ok(())
}

async fn compare(
    Comparison { name, columns, .. }: &Comparison,
    rounds: usize,
    stage: &Stage,
    calls: &Arc<Calls>,
) -> Result<Vec<(String, Vec<Figures>)>> {
    let own_id = std::process::id().to_string();
    let mut samples = Vec::from_iter(columns.iter().map(|(contender, _)| (contender.clone(), Vec::new())));
    for round in 0..rounds {
        // Each round starts with another contender, so that none always follows the same one.
        for column in (0..columns.len()).cycle().skip(round).take(columns.len()) {
            let (contender, trial) = &columns[column];
            contenders::run(Command::new("taskset").args(["-apc", trial.cores_of_load(), &own_id]))?;
            let figures = async { tokio::time::timeout(LONGEST_RUN, trial.run(stage, calls)).await? };
            samples[column].1.push(figures.await.with_context(|| format!("{name}, {contender}"))?);
        }
    }
    Ok(samples)
}

/// The gateway issues it as it would to a user. The peers get the same bytes.
async fn granted_macaroon(stage: &Stage) -> Result<Value> {
    let gateway = stage.start(GATEWAY).await?;
    let mut connection = gateway.front.open(0, "/api").await?;
    connection.call(&messages::login("alice")).await?;
    let mut reply: Value = serde_json::from_slice(&connection.call(&messages::get_consume_details()).await?)?;
    Ok(reply.pointer_mut("/response/results/0/macaroon").context("no grant was issued")?.take())
}
