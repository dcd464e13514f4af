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
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use backend::Controller;
use comparisons::{Comparison, MOST_CONTROLLERS};
use contenders::{GATEWAY, Stage};
use messages::{Calls, LARGE};

const LONGEST_RUN: Duration = Duration::from_secs(180);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let names: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let mut chosen = comparisons::all();
    let known: Vec<_> = chosen.iter().map(|comparison| comparison.name).collect();
    ensure!(names.iter().all(|name| known.contains(&name.as_str())), "choose from: {}", known.join(" "));
    chosen.retain(|comparison| names.is_empty() || names.iter().any(|name| name == comparison.name));
    let rounds: usize = std::env::var("ROUNDS").map_or(Ok(9), |rounds| rounds.parse())?;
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
        "One call is {} bytes. Figures are the median (least–most) of {rounds} rounds.",
        calls.publish.len()
    );
    for comparison in chosen {
        compare(&comparison, rounds, &stage, &calls).await?;
    }
    Ok(())
}

async fn compare(comparison: &Comparison, rounds: usize, stage: &Stage, calls: &Arc<Calls>) -> Result<()> {
    let Comparison { name, title, columns } = comparison;
    let own_id = std::process::id().to_string();
    let mut samples = vec![Vec::new(); columns.len()];
    for round in 0..rounds {
        // Each round starts with another contender, so that none always follows the same one.
        for column in (0..columns.len()).cycle().skip(round).take(columns.len()) {
            let (contender, trial) = columns[column];
            contenders::run(Command::new("taskset").args([
                "-a",
                "-p",
                "-c",
                trial.cores_of_load(),
                &own_id,
            ]))?;
            let figures = tokio::time::timeout(LONGEST_RUN, trial.run(stage, calls)).await?;
            samples[column].push(figures.with_context(|| format!("{name}, {contender}"))?);
        }
    }
    report::print(title, &Vec::from_iter(columns.iter().map(|column| column.0)), &samples);
    Ok(())
}

/// The gateway issues it as it would to a user. The peers get the same bytes.
async fn granted_macaroon(stage: &Stage) -> Result<Value> {
    let gateway = stage.start(GATEWAY).await?;
    let mut connection = gateway.front.open(0, "/api").await?;
    connection.call(&messages::login("alice")).await?;
    let mut reply: Value = serde_json::from_slice(&connection.call(&messages::get_consume_details()).await?)?;
    Ok(reply.pointer_mut("/response/results/0/macaroon").context("no grant was issued")?.take())
}
