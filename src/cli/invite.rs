//! `invite`: the file with which a site links to this hub.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, bail};

use super::{ConfigFile, Usage};
use crate::config::Invitation;
use crate::files;
use crate::keys::{self, Keys, SiteToken};
use crate::secret::Secret;
use crate::telemetry::{LogFormat, start_logging};

const EXAMPLES: &str = "\
Example:
  cmr-gateway invite dc1 --output dc1.invite

Copy the file to the site, and name it in the site's configuration:
  [links.public]
  invitation = \"dc1.invite\"";

/// Write the file with which a site links to this hub
///
/// The file holds the hub's addresses, its CA and a token, so keep it secret. It is valid until its
/// id is revoked or the site is removed from `hub.sites`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// The site's name under `hub.sites`
    site: String,
    /// The file to write
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Replace the file if it exists. The invitation that it held stays valid
    #[arg(long)]
    force: bool,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = crate::config::load_for_setup(&args.config.path)?;
    let (file, output) = (args.config.path.display(), args.output.display());
    let Some(hub) = &config.hub else {
        bail!(Usage(format!("{file} has no [hub] table; run `invite` on the hub, or add one")));
    };
    let Some((site, _)) = hub.sites.get_key_value(args.site.as_str()) else {
        let known = hub.sites.keys().map(|name| &**name).collect::<Vec<_>>().join(", ");
        let known = if known.is_empty() { known } else { format!(", or name one of: {known}") };
        bail!(Usage(format!("{file} has no site {0}; add [hub.sites.{0}] with its ports{known}", args.site)));
    };
    let keys = Keys::load(&config.keys_dir)?;
    let claims = SiteToken { id: keys::new_id(), site: site.to_string() };
    let invitation = Invitation {
        site: site.clone(),
        hubs: hub.advertise.clone(),
        ca_pem: keys.ca_pem().to_owned(),
        token: Secret::new(keys.sign(&claims)?),
    };
    let write = if args.force { files::replace } else { files::create };
    match write(&args.output, invitation.render().as_bytes(), files::PRIVATE) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            bail!(Usage(format!("{output} exists; choose another --output, or replace it with --force")));
        }
        outcome => outcome.with_context(|| format!("cannot write {output}"))?,
    }

    let id = &claims.id;
    start_logging(if args.json { LogFormat::Json } else { LogFormat::Plain }, "audit=info");
    tracing::info!(target: "audit", id, site = claims.site, "invitation issued");
    if args.json {
        let report =
            serde_json::json!({ "id": id, "site": site, "hubs": hub.advertise, "file": output.to_string() });
        println!("{report:#}");
    } else {
        println!("Wrote invitation {id} for site {site} to {output}. It is a secret.");
        println!("On the site, name it as `invitation` under [links.NAME].");
        println!("To withdraw it: cmr-gateway revoke --id {id}");
    }
    Ok(ExitCode::SUCCESS)
}
