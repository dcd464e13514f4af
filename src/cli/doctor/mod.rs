//! `doctor`: a fresh, staged diagnosis of everything that the configuration names, with remedies.

mod advertise;
mod report;
mod text;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::SystemTime;

use futures_util::{StreamExt, TryStreamExt, stream};

use self::report::{ControllerReport, GatewayReport, LinkReport, Report, ServiceReport};
use super::status::Gateways;
use super::{ConfigFile, Usage};
use crate::clock::unix_seconds;
use crate::config::{Config, Name};
use crate::controller::upstream::{self, Resolver};
use crate::keys::Keys;
use crate::status;
use crate::{link, service};

const EXAMPLES: &str = "\
Examples:
  cmr-gateway doctor
  cmr-gateway doctor prod
  cmr-gateway doctor --json | jq '.problems'";

/// Enough to get through hundreds of controllers, without a burst that would time out its own checks.
const AT_ONCE: usize = 16;

/// Check every address afresh, and say what is wrong and how to fix it
///
/// Needs no running gateway. Exits with 1 if it finds a problem, such as a controller with no usable address.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// Only these controllers, services or links [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    #[command(flatten)]
    gateways: Gateways,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = narrow(args.config.load()?, &args.names)?;
    let keys = Keys::load(&config.keys_dir);
    let resolver = Resolver::new(&config.dns_servers);

    let mut report = examine(&config, &resolver).await?;
    progress("Checking the advertised addresses...");
    report.advertised = advertise::check_all(&config, keys.as_ref().ok(), &resolver).await;
    report.certificates = status::certificates(&config, keys.as_ref().ok());
    report.gateways = match args.gateways.ask(&args.config).await {
        Ok(answers) => answers.into_iter().map(|answer| GatewayReport::new(answer, &config)).collect(),
        Err(error) => {
            report.notes.push(format!("no running gateway was asked: {error}"));
            Vec::new()
        }
    };
    report.warnings.extend(config.warnings.iter().cloned().chain(keys.err().map(|error| error.to_string())));
    report.conclude(unix_seconds(SystemTime::now()));

    let written = if args.json {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&report)?)
    } else {
        text::write(&report, io::stdout())
    };
    match written {
        // A reader such as `head` may have seen enough.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::from(u8::from(!report.healthy))),
    }
}

fn narrow(mut config: Config, names: &[String]) -> Result<Config, Usage> {
    let known: Vec<&str> = config
        .controllers
        .keys()
        .chain(config.services.keys())
        .chain(config.links.keys())
        .map(|name| &**name)
        .collect();
    if let Some(unknown) = names.iter().find(|name| !known.contains(&name.as_str())) {
        let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
        return Err(Usage(format!(
            "no controller, service or link is named {unknown}; the configuration has: {known}"
        )));
    }
    if !names.is_empty() {
        let is_named = |name: &Name| names.iter().any(|wanted| **wanted == **name);
        config.controllers.retain(|name, _| is_named(name));
        config.services.retain(|name, _| is_named(name));
        config.links.retain(|name, _| is_named(name));
        config.hub = None;
    }
    Ok(config)
}

/// Everything that the gateway dials.
async fn examine(config: &Config, resolver: &Resolver) -> anyhow::Result<Report> {
    let (total, done) =
        (config.controllers.len() + config.links.len() + config.services.len(), AtomicUsize::new(0));
    let tick = |kind: &str, name: &str| {
        progress(&format!("[{}/{total}] {kind} {name}", done.fetch_add(1, Relaxed) + 1))
    };
    progress("Checking what the gateway dials...");

    let controllers = stream::iter(config.controllers.values()).map(async |controller| {
        let found = upstream::diagnose(controller, config.health, resolver, &config.state_dir).await?;
        tick("controller", &controller.name);
        anyhow::Ok(ControllerReport::new(controller, found))
    });
    let links = stream::iter(config.links.values()).map(async |link| {
        let hubs = link::diagnose(link.clone(), resolver.clone()).await?;
        tick("link", &link.name);
        anyhow::Ok(LinkReport::new(&link.name, hubs, config))
    });
    let services = stream::iter(config.services.values()).map(async |service| {
        let targets = service::diagnose(service, config.health, resolver).await;
        tick("service", &service.name);
        anyhow::Ok(ServiceReport::new(&service.name, targets))
    });
    let (controllers, links, services) = tokio::try_join!(
        controllers.buffered(AT_ONCE).try_collect(),
        links.buffered(AT_ONCE).try_collect(),
        services.buffered(AT_ONCE).try_collect(),
    )?;
    Ok(Report { controllers, links, services, ..Report::default() })
}

fn progress(line: &str) {
    // Progress that nobody reads is no reason to stop.
    let _ = writeln!(io::stderr(), "{line}");
}
