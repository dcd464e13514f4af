//! `invite`: the file with which a site links to this hub, or an importer to an export.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::bail;

use super::issue;
use super::{ConfigFile, Usage};
use crate::config::{Config, ExportInvitation, Invitation, Location, Name, SiteInvitation};
use crate::credentials::{Kind, Record};
use crate::keys::{self, Claims, ExportToken, Keys, SiteToken};
use crate::net::HostPort;
use crate::secret::Secret;
use crate::telemetry::{LogFormat, start_logging};

const EXAMPLES: &str = "\
Examples:
  cmr-gateway invite dc1 --output dc1.invite
  cmr-gateway invite --export db --output db.invite

Copy the file to the other gateway, and name it in its configuration:
  [links.public]                 [imports.db]
  invitation = \"dc1.invite\"      invitation = \"db.invite\"";

/// Write the file with which a site links to this hub, or an importer to an export
///
/// The file holds this gateway's addresses, its CA and a token, so keep it secret. It is valid until its
/// id is revoked, or the site or export is removed.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// The site's name under `hub.sites`
    #[arg(required_unless_present = "export", conflicts_with = "export")]
    site: Option<String>,
    /// Invite an importer to this export, in place of a site
    #[arg(long, value_name = "NAME")]
    export: Option<String>,
    /// A note that `credentials` shows with this invitation
    #[arg(long, value_name = "TEXT", value_parser = crate::config::parse_label)]
    label: Option<String>,
    /// The file to write, or - for standard output
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Replace the file if it exists. The invitation that it held stays valid
    #[arg(long)]
    force: bool,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

/// An invitation of either kind.
struct Issued {
    kind: Kind,
    invitation: Invitation,
    text: String,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = crate::config::load_for_setup(&args.config.path)?;
    let (id, output) = (keys::new_id(), args.output.display());
    let Issued { kind, invitation: Invitation { name, addresses, token, .. }, text } = match &args.export {
        Some(export) => for_export(&config, &args, export, &id)?,
        None => for_site(&config, &args, args.site.as_deref().unwrap_or_default(), &id)?,
    };
    let record = Record { label: args.label.clone(), ..Record::new(kind, &id, Some(&name)) };
    issue::record_and_write(
        &Location::of(&config, &args.config.path),
        record.signed(token.expose()),
        &args.output,
        &text,
        args.force,
    )
    .await?;

    start_logging(if args.json { LogFormat::Json } else { LogFormat::Plain }, "audit=info");
    tracing::info!(target: "audit", id, site = args.site, export = args.export, label = args.label, "invitation issued");
    let (addresses_key, next_step) = match args.export {
        Some(_) => ("addresses", "On the importer, run: cmr-gateway init --import FILE"),
        None => ("hubs", "On the site, name it as `invitation` under [links.NAME]."),
    };
    let kind = kind.name();
    let report = if args.json {
        let report = serde_json::json!({
            "id": id, kind: name, addresses_key: addresses, "label": args.label, "file": output.to_string(),
        });
        format!("{report:#}")
    } else {
        format!(
            "Wrote invitation {id} for {kind} {name} to {output}. It is a secret.\n\
             {next_step}\n\
             To withdraw it: cmr-gateway revoke --id {id}"
        )
    };
    issue::report(&args.output, &report);
    Ok(ExitCode::SUCCESS)
}

fn for_site(config: &Config, args: &Args, site: &str, id: &str) -> anyhow::Result<Issued> {
    let file = args.config.path.display();
    let Some(hub) = &config.hub else {
        let remedy = match config.exports.contains_key(site) {
            true => format!("for an importer, write --export {site}"),
            false => "run `invite` on the hub, or add one".to_owned(),
        };
        bail!(Usage(format!("{file} has no [hub] table; {remedy}")));
    };
    if !hub.sites.contains_key(site) {
        let known = or_one_of(hub.sites.keys());
        bail!(Usage(format!("{file} has no site {site}; add [hub.sites.{site}] with its ports{known}")));
    }
    let invitation =
        sign(config, args, site, &hub.advertise, SiteToken { id: id.to_owned(), site: site.to_owned() })?;
    let ports = hub.sites[site].iter().map(|(name, listen)| (name.clone(), listen.port()));
    let file = SiteInvitation { invitation, ports: ports.filter(|&(_, port)| port != 0).collect() };
    Ok(Issued { kind: Kind::Site, text: file.render(), invitation: file.invitation })
}

fn for_export(config: &Config, args: &Args, name: &str, id: &str) -> anyhow::Result<Issued> {
    let Some(export) = config.exports.get(name) else {
        let known = or_one_of(config.exports.keys());
        bail!(Usage(format!(
            "{} has no export {name}; add [exports.{name}]{known}",
            args.config.path.display()
        )));
    };
    let invitation = sign(
        config,
        args,
        name,
        &export.advertise,
        ExportToken { id: id.to_owned(), export: name.to_owned() },
    )?;
    let file = ExportInvitation { invitation, destinations: export.destinations.clone() };
    Ok(Issued { kind: Kind::Export, text: file.render(), invitation: file.invitation })
}

fn sign(
    config: &Config,
    args: &Args,
    name: &str,
    addresses: &[HostPort],
    claims: impl Claims,
) -> anyhow::Result<Invitation> {
    let keys = Keys::load(&config.keys_dir)?;
    let token = Secret::new(keys.sign(&issue::describe(claims, args.label.clone()))?);
    Ok(Invitation {
        name: name.into(),
        addresses: addresses.to_vec(),
        ca_pem: keys.ca_pem().to_owned(),
        token,
    })
}

fn or_one_of<'a>(names: impl Iterator<Item = &'a Name>) -> String {
    let known = names.map(|name| &**name).collect::<Vec<_>>().join(", ");
    if known.is_empty() { known } else { format!(", or name one of: {known}") }
}
