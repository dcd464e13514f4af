//! `offers`: what a controller offers, with the UUIDs that the configuration needs.

use std::io::Write;
use std::process::ExitCode;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::ConfigFile;
use super::login::{self, APPLICATION_OFFERS, Account, LoginFlags, Results};
use super::offer_file::Endpoint;
use crate::config::{Config, Controller};
use crate::juju::OfferUuid;
use crate::status::table::{Table, joined, text};

const EXAMPLES: &str = "\
Examples:
  cmr-gateway offers prod
  cmr-gateway offers prod --login admin --password-file admin.txt --json";

/// List a controller's offers with their UUIDs
///
/// Logs in as the Juju client does. ALLOWED says whether `allow_offers` lets the offer through.
/// Warns of each rewrite whose offer is not listed.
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
pub struct Listed {
    url: String,
    uuid: OfferUuid,
    allowed: bool,
    endpoints: Vec<Endpoint>,
}

/// A rewrite whose offer was not listed.
#[derive(Serialize)]
pub struct StaleRule {
    /// Its key in the configuration.
    rule: String,
    offer: OfferUuid,
}

impl StaleRule {
    pub fn warning(&self, place: &str) -> String {
        format!(
            "{} names offer {}, which this login does not see on {place}; an offer that is made again gets a new \
             UUID, so give the rule the one that `cmr-gateway offers` shows, or remove it",
            self.rule, self.offer
        )
    }
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = args.config.load()?;
    let controller = login::controller_named(&config, &args.controller)?;
    let account = Account::configured(&config, controller, &args.login)?;
    let offers = list(&account, controller).await?;
    let stale = stale_rules(&config, &offers);

    if args.json {
        writeln!(std::io::stdout(), "{:#}", json!({"offers": offers, "rewrites_without_offer": stale}))?;
    } else if offers.is_empty() {
        println!("{} sees no offers on {}. Make one with `juju offer`.", account.user(), controller.name);
    } else {
        table(&offers).write(std::io::stdout())?;
    }
    let caveat =
        if config.controllers.len() > 1 { " (`cmr-gateway doctor` asks the others too)" } else { "" };
    for rule in stale {
        eprintln!("warning: {}", rule.warning(&format!("{}{caveat}", controller.name)));
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn list(account: &Account, controller: &Controller) -> anyhow::Result<Vec<Listed>> {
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
    Ok(offers)
}

pub fn stale_rules(config: &Config, offers: &[Listed]) -> Vec<StaleRule> {
    let rules = config.rewrites.iter().enumerate();
    let stale = rules.filter(|(_, rule)| offers.iter().all(|offer| offer.uuid != rule.offer));
    stale.map(|(index, rule)| StaleRule { rule: format!("rewrites[{index}]"), offer: rule.offer }).collect()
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
