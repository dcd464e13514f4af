//! `sim consumer`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;

use super::flags::{Network, Writes};
use super::timer::WriteTimer;
use crate::sim::{Consumer, Counts, Data, Relation, Release, Routes, Saas, SaasStatus, text};
use crate::text::printable;

/// A consuming controller. Exits with 1 if a relation was suspended, terminated or lost, or never formed
#[derive(clap::Args)]
pub struct Args {
    /// As `grant` writes them
    #[arg(value_name = "OFFER_FILE", required = true)]
    files: Vec<PathBuf>,
    /// How many relations to make with each offer
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    relations: usize,
    /// The Juju release whose reactions to errors it has
    #[arg(long, default_value = "3.6")]
    juju: Release,
    /// How long a failed worker waits; Juju's is 15s
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = humantime::parse_duration)]
    restart_delay: Duration,
    /// Connect to the HOST:PORT in this application setting whenever an offer's data changes
    #[arg(long, value_name = "KEY")]
    greet: Option<String>,
    /// Read this secret of the offering model once a relation has formed, and print the result
    #[arg(long, value_name = "ID")]
    read_secret: Vec<String>,
    #[command(flatten)]
    network: Network,
    #[command(flatten)]
    writes: Writes,
}

/// A consumed offer, and what has been printed about it.
struct Watched {
    name: String,
    saas: Saas,
    relations: Vec<(Relation, Data)>,
    status: String,
    /// The URIs of the secrets that are still to be read.
    unread: Vec<String>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let routes = args.network.routes();
    let consumer = Consumer::of_release(args.juju, routes.clone(), args.restart_delay);
    let mut timer = WriteTimer::new(&args.writes, 0)?;
    let mut offers = Vec::new();
    for path in &args.files {
        offers.push(
            consume(&consumer, path, &args).with_context(|| format!("cannot consume {}", path.display()))?,
        );
    }

    let mut printed = None;
    while timer.tick().await {
        let data = args.writes.data(timer.serial);
        for (relation, _) in offers.iter().flat_map(|offer| &offer.relations).filter(|_| !timer.paused) {
            relation.edit(|own| own.clone_from(&data));
        }
        for offer in &mut offers {
            offer.report(&args, &routes).await;
        }
        let counts = Some((consumer.counts(), joined(&offers)));
        if std::mem::replace(&mut printed, counts) != counts {
            print_counts(consumer.counts(), &offers);
        }
    }
    let counts = consumer.counts();
    print_counts(counts, &offers);
    Ok(ExitCode::from(u8::from(!counts.is_unharmed() || joined(&offers) < offers.len() * args.relations)))
}

fn consume(consumer: &Consumer, path: &Path, args: &Args) -> anyhow::Result<Watched> {
    let details: serde_json::Value = serde_json::from_slice(&std::fs::read(path)?)?;
    let saas = consumer.consume(&details)?;
    let relations =
        (0..args.relations).map(|_| (saas.relate(args.writes.data(0)), Data::default())).collect();
    let name = printable(details["offer"]["offer-name"].as_str().unwrap_or_default());
    let model = text(&details["offer"]["source-model-tag"]).trim_start_matches("model-");
    let unread = args.read_secret.iter().map(|id| format!("secret://{model}/{id}")).collect();
    Ok(Watched { name, saas, relations, status: String::new(), unread })
}

impl Watched {
    async fn report(&mut self, args: &Args, routes: &Routes) {
        let name = &self.name;
        let addresses =
            self.saas.controller().map(|controller| controller.addresses.join(",")).unwrap_or_default();
        let status = match self.saas.status() {
            SaasStatus::Connecting => format!("connecting addresses={addresses}"),
            SaasStatus::Active => format!("active addresses={addresses}"),
            SaasStatus::Error(fault) => format!("error addresses={addresses} {fault:?}"),
            SaasStatus::Terminated => "terminated".to_owned(),
        };
        if status != self.status {
            println!("status offer={name} {}", printable(&status));
            self.status = status;
        }

        if let Some((relation, _)) = self.relations.iter().find(|(relation, _)| relation.view().joins > 0) {
            for uri in std::mem::take(&mut self.unread) {
                let result = relation.read_secret(&uri).await.unwrap_or_else(
                    |fault| serde_json::json!({"error": {"code": fault.code, "message": fault.message}}),
                );
                println!("secret offer={name} {uri} {result}");
            }
        }

        let mut workload = None;
        for (index, (relation, printed)) in self.relations.iter_mut().enumerate() {
            let data = relation.view().data;
            if data != *printed {
                args.writes.report(format_args!("received offer={name} relation={index} {data}"));
                workload = args.greet.as_ref().and_then(|key| data.application.get(key)).cloned();
                *printed = data;
            }
        }
        if let Some(address) = workload {
            match routes.greeting(&address).await {
                Ok(line) => args.writes.report(format_args!("workload offer={name} {address} says: {line}")),
                Err(fault) => {
                    args.writes.report(format_args!("workload offer={name} {address} failed: {fault}"))
                }
            }
        }
    }
}

fn joined(offers: &[Watched]) -> usize {
    offers.iter().flat_map(|offer| &offer.relations).filter(|(relation, _)| relation.view().joins > 0).count()
}

fn print_counts(counts: Counts, offers: &[Watched]) {
    let Counts { logins, restarts, discharges, suspensions, terminations, losses, updaters_ended } = counts;
    println!(
        "counts joined={} logins={logins} restarts={restarts} discharges={discharges} \
         updaters_ended={updaters_ended} suspensions={suspensions} terminations={terminations} losses={losses}",
        joined(offers)
    );
}
