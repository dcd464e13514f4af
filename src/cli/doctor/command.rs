//! The command line of `doctor`.

use std::io::{self, Write};
use std::process::ExitCode;

use super::checks::Checks;
use super::{output, rewrites};
use crate::cli::login::LoginFlags;
use crate::cli::status::{Gateways, exit_code};
use crate::cli::{ConfigFile, Usage};
use crate::config::{self, Config, Name};
use crate::net::HostPort;

const EXAMPLES: &str = "\
Examples:
  cmr-gateway doctor
  cmr-gateway doctor prod
  cmr-gateway doctor --target pg-primary.db.svc.cluster.local:5432
  cmr-gateway doctor --json | jq '.problems'";

/// Check every address afresh, and say what is wrong and how to fix it
///
/// Needs no running gateway. Exits with 1 if it finds a problem, such as a controller with no usable address.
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
        rewrites::assess(&config, &args.login, &mut assessment).await;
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
