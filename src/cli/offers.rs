//! `offers`: what a controller offers, with the UUIDs that the configuration needs.

use std::io::Write;
use std::process::ExitCode;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::ConfigFile;
use super::login::{self, APPLICATION_OFFERS, Account, LoginFlags, Results};
use super::offer_file::Endpoint;
use crate::juju::OfferUuid;
use crate::status::table::{Table, joined, text};

const EXAMPLES: &str = "\
Examples:
  cmr-gateway offers prod
  cmr-gateway offers prod --login admin --password-file admin.txt --json";

/// List a controller's offers with their UUIDs
///
/// Logs in as the Juju client does. ALLOWED says whether `allow_offers` lets the offer through.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The controller's name in the configuration
    controller: String,
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    login: LoginFlags,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Found {
    offer_url: String,
    offer_uuid: OfferUuid,
    endpoints: Option<Vec<Endpoint>>,
}

#[derive(Serialize)]
struct Listed {
    url: String,
    uuid: OfferUuid,
    allowed: bool,
    endpoints: Vec<Endpoint>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = args.config.load()?;
    let controller = login::controller_named(&config, &args.controller)?;
    let account = Account::configured(&config, controller, &args.login)?;
    // One filter that names no model matches all of them, in every version.
    let everything = json!({"Filters": [{}]});
    let found: Results<Found> =
        account.log_in().await?.call(APPLICATION_OFFERS, "FindApplicationOffers", everything).await?;
    let describe = |found: Found| Listed {
        url: format!("{}:{}", controller.name, found.offer_url),
        uuid: found.offer_uuid,
        allowed: controller.allows_offer(found.offer_uuid),
        endpoints: found.endpoints.unwrap_or_default(),
    };
    let mut offers: Vec<Listed> = found.all().into_iter().map(describe).collect();
    offers.sort_by(|a, b| a.url.cmp(&b.url));

    if args.json {
        writeln!(std::io::stdout(), "{:#}", json!({"offers": offers}))?;
    } else if offers.is_empty() {
        println!("{} sees no offers on {}. Make one with `juju offer`.", account.user(), controller.name);
    } else {
        table(&offers).write(std::io::stdout())?;
    }
    Ok(ExitCode::SUCCESS)
}

fn table(offers: &[Listed]) -> Table {
    Table::new("", offers, |offer| {
        let endpoints = offer.endpoints.iter().map(|e| format!("{} ({})", e.name, e.interface));
        [
            ("Offer", text(&offer.url)),
            ("UUID", text(offer.uuid)),
            ("Allowed", text(if offer.allowed { "yes" } else { "no" })),
            ("Endpoints", text(joined(endpoints))),
        ]
    })
}
