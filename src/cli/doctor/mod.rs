//! `doctor`: a fresh, staged diagnosis of everything that the configuration names, with remedies.

mod advertise;
mod checks;
mod output;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::try_join_all;

use self::checks::Checks;
use crate::cli::gateways::Gateways;
use crate::cli::login::{Account, LoginFlags};
use crate::cli::status::exit_code;
use crate::cli::{ConfigFile, Usage, offers};
use crate::config::{self, Config, Name};
use crate::net::HostPort;
use crate::status::Assessment;

/// Enough to get through hundreds of controllers, without a burst that would time out its own checks.
const AT_ONCE: usize = 16;
const LIST_TIMEOUT: Duration = Duration::from_secs(10);

const EXAMPLES: &str = "\
Examples:
  cmr-gateway doctor
  cmr-gateway doctor prod
  cmr-gateway doctor --target pg-primary.db.svc.cluster.local:5432
  cmr-gateway doctor --json | jq '.problems'";

/// Check every address afresh, and say what is wrong and how to fix it
///
/// Needs no running gateway. Exits with 1 if it finds a problem, such as a controller with no healthy address.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// Only these controllers, services, links, exports or imports [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Also follow this workload through the import or export that lists it
    #[arg(long, value_name = "HOST:PORT", value_parser = |text: &str| config::parse_address(text, None))]
    target: Option<HostPort>,
    #[command(flatten)]
    gateways: Gateways,
    #[command(flatten)]
    login: LoginFlags,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let whole = args.config.load()?;
    let config = narrow(whole.clone(), &args.names)?;
    let mut checks = Checks::run(&config, &whole, args.target.as_ref()).await?;
    checks.add_gateways(args.gateways.ask(&args.config).await, &config);
    let mut assessment = checks.assess();
    if args.names.is_empty() {
        assess_rewrites(&config, &args.login, &mut assessment).await;
    }
    let written = if args.json {
        writeln!(io::stdout(), "{:#}", output::json(&checks, &assessment))
    } else {
        output::write_tables(&checks, &assessment, io::stdout())
    };
    exit_code(written, assessment.problems.is_empty())
}

fn narrow(mut config: Config, names: &[String]) -> Result<Config, Usage> {
    let known: Vec<&str> = config
        .controllers
        .keys()
        .chain(config.services.keys())
        .chain(config.links.keys())
        .chain(config.exports.keys())
        .chain(config.imports.keys())
        .map(|name| &**name)
        .collect();
    if let Some(unknown) = names.iter().find(|name| !known.contains(&name.as_str())) {
        let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
        return Err(Usage(format!(
            "no controller, service, link, export or import is named {unknown}; the configuration has: {known}"
        )));
    }
    if !names.is_empty() {
        let is_named = |name: &Name| names.iter().any(|wanted| **wanted == **name);
        config.controllers.retain(|name, _| is_named(name));
        config.services.retain(|name, _| is_named(name));
        config.links.retain(|name, _| is_named(name));
        config.exports.retain(|name, _| is_named(name));
        config.imports.retain(|name, _| is_named(name));
        config.hub = None;
    }
    Ok(config)
}

/// Whether the offer of each rewrite still exists, which only a user who has logged in can tell.
/// A rule names no controller, so `config` must have them all.
async fn assess_rewrites(config: &Config, login: &LoginFlags, all: &mut Assessment) {
    if config.rewrites.is_empty() || config.controllers.is_empty() {
        return;
    }
    let lists = config.controllers.values().map(async |controller| {
        let account = Account::configured(config, controller, login)?;
        let listed = tokio::time::timeout(LIST_TIMEOUT, offers::list(&account, controller)).await;
        listed.with_context(|| format!("{} did not list its offers in time", controller.name))?
    });
    match try_join_all(lists).await {
        Ok(lists) => {
            let offers = Vec::from_iter(lists.into_iter().flatten());
            let stale = offers::stale_rules(config, &offers);
            all.warnings.extend(stale.iter().map(|rule| rule.warning("any controller")));
        }
        Err(error) => {
            let why = format!("{error:#}").replace('\n', " ");
            all.notes.push(format!("the offers that rewrites name were not looked up: {why}"));
        }
    }
}
