//! The gateway beside HAProxy and nginx, on loopback. `benches/run` installs them and starts this.

mod backend;
mod client;
mod contenders;
mod messages;
mod tls;
mod workloads;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use contenders::{GATEWAY, Kind, Stage};
use messages::Calls;
use workloads::{Exchange, Figures, Workload};

const MOST_CONTROLLERS: usize = 200;
const LONGEST_RUN: Duration = Duration::from_secs(180);

/// The first column is compared with the best of the others.
struct Comparison {
    name: &'static str,
    title: &'static str,
    columns: Vec<(&'static str, Kind, Workload)>,
}

fn comparisons() -> Vec<Comparison> {
    let calls = |connections, tasks, exchange| Workload::Calls { connections, tasks, exchange };
    let single = |connections| calls(connections, 64, Exchange::Pipelined(1));
    let pipelined = calls(8, 8, Exchange::Pipelined(32));
    let all = |load| {
        vec![("gateway", GATEWAY, load), ("HAProxy", Kind::HaProxy, load), ("nginx", Kind::Nginx, load)]
    };
    let serving = |controllers| Kind::Gateway { controllers, cores: "0" };
    let linked = |load| vec![("hub and site", Kind::Linked, load), ("gateway", GATEWAY, load)];
    let two_cores = Kind::Gateway { controllers: 1, cores: "0,1" };
    let cores = |load| vec![("two cores", two_cores, load), ("one core", GATEWAY, load)];
    [
        ("calls", "64 connections, one 1.5 KB call in flight on each", all(single(64))),
        ("pipelined", "8 connections, 32 calls in flight on each", all(pipelined)),
        ("large", "8 connections, 256 KiB each way", all(calls(8, 8, Exchange::Large))),
        ("connect", "New connection, upgrade and Login", all(Workload::Connect)),
        ("memory", "5,000 logged-in connections", all(Workload::Idle { connections: 5000 })),
        ("service", "A service, bulk TCP", all(Workload::Bulk)[..2].to_vec()),
        (
            "connections",
            "64 calls in flight over many connections",
            vec![("9,000", GATEWAY, single(9000)), ("900", GATEWAY, single(900))],
        ),
        (
            "controllers",
            "900 connections over many controllers",
            vec![("200", serving(MOST_CONTROLLERS), single(900)), ("20", serving(20), single(900))],
        ),
        ("cores", "Pipelined calls, the second core shared with the load", cores(pipelined)),
        ("cores-crowded", "The same with calls of 200 units", cores(calls(64, 64, Exchange::Crowded))),
        ("link", "Single calls over a link", linked(single(64))),
        ("link-service", "Bulk TCP over a link", linked(Workload::Bulk)),
    ]
    .map(|(name, title, columns)| Comparison { name, title, columns })
    .into()
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let names: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let mut chosen = comparisons();
    let known: Vec<_> = chosen.iter().map(|comparison| comparison.name).collect();
    ensure!(names.iter().all(|name| known.contains(&name.as_str())), "choose from: {}", known.join(" "));
    chosen.retain(|comparison| names.is_empty() || names.iter().any(|name| name == comparison.name));
    let rounds: usize = std::env::var("ROUNDS").map_or(Ok(5), |rounds| rounds.parse())?;
    ensure!((1..=99).contains(&rounds), "ROUNDS must be from 1 to 99");

    let dir = tempfile::tempdir()?;
    tls::write_certificates(dir.path())?;
    let (acceptor, mut controllers) = (tls::acceptor(dir.path())?, Vec::new());
    for number in 0..MOST_CONTROLLERS {
        controllers.push(backend::start_controller(number, acceptor.clone()).await?);
    }
    let binary =
        std::env::var_os("GATEWAY").context("GATEWAY names no binary; start this with benches/run")?;
    let binary = std::fs::canonicalize(binary)?;
    let stage = Stage { dir: dir.path().into(), binary, controllers, sink: backend::start_sink().await? };
    let calls = Arc::new(Calls::new(&granted_macaroon(&stage).await?));
    println!(
        "One call is {} bytes. Figures are the median (least–most) of {rounds} rounds.",
        calls.publish.len()
    );

    for comparison in chosen {
        let mut samples = vec![Vec::new(); comparison.columns.len()];
        for round in 0..rounds {
            // Each round starts with another contender, so that none always follows the same one.
            for column in (0..samples.len()).cycle().skip(round).take(samples.len()) {
                let (name, kind, workload) = comparison.columns[column];
                let contender = stage.start(kind).await?;
                let figures = tokio::time::timeout(LONGEST_RUN, workload.run(&contender, &calls)).await?;
                samples[column].push(figures.with_context(|| format!("{}, {name}", comparison.name))?);
            }
        }
        report(&comparison, &samples);
    }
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

fn report(comparison: &Comparison, samples: &[Vec<Figures>]) {
    let names: Vec<_> = comparison.columns.iter().map(|column| column.0).collect();
    println!(
        "\n| {} | {} | Ratio |\n|{}",
        comparison.title,
        names.join(" | "),
        "---|".repeat(names.len() + 2)
    );
    for (row, (figure, _)) in samples[0][0].iter().enumerate() {
        let spreads: Vec<_> =
            samples.iter().map(|rounds| spread(rounds.iter().map(|figures| figures[row].1))).collect();
        let better = if figure.ends_with("per second") { f64::max } else { f64::min };
        let best_other = spreads[1..].iter().map(|[_, median, _]| *median).reduce(better).unwrap_or(f64::NAN);
        let cells = spreads.iter().map(|&[least, median, most]| {
            let digits = usize::from(median < 100.0) + usize::from(median < 10.0);
            format!("{median:.digits$} ({least:.digits$}–{most:.digits$})")
        });
        println!(
            "| {figure} | {} | {:.2} |",
            cells.collect::<Vec<_>>().join(" | "),
            spreads[0][1] / best_other
        );
    }
}

/// The least, the median and the most.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    [0, values.len() / 2, values.len() - 1].map(|index| values[index])
}
