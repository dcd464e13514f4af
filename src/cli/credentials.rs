//! `credentials`: who has access.

pub(super) mod editor;
pub(super) mod issue;
pub(super) mod sources;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::time::SystemTime;

use self::sources::Sources;
use super::ConfigFile;
use super::status::exit_code;
use crate::clock::unix_seconds;
use crate::config;
use crate::credentials::List;
use crate::status::credentials::table;
use crate::status::table::write_messages;

const EXAMPLES: &str = "\
Examples:
  cmr-gateway credentials
  cmr-gateway credentials --admin gw-1:17080 --admin gw-2:17080
  cmr-gateway credentials --json | jq -r '.credentials[] | select(.last_used == null) | .id'";

/// List every grant, invitation, admin token and admitted macaroon
///
/// Joins what commands recorded in issued_dir with what the gateway has issued and seen, and needs no
/// running gateway. Exits with 1 if one that is running, or is named with --admin, gives no list.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    sources: Sources,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let is_remote = args.sources.names_gateways() && !args.config.path.exists();
    let config = (!is_remote).then(|| config::load_for_setup(&args.config.path)).transpose()?;
    let (list, is_complete) = args.sources.gather(config.as_ref()).await?;
    write_messages(io::stderr(), "warning", &list.warnings)?;
    exit_code(write(&list, args.json), is_complete)
}

fn write(list: &List, as_json: bool) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    if as_json {
        serde_json::to_writer_pretty(&mut out, list)?;
        writeln!(out)?;
    } else if list.credentials.is_empty() {
        writeln!(out, "No credential is on record. One from an older release is listed once it is used.")?;
    } else {
        table("", &list.credentials, unix_seconds(SystemTime::now())).write(&mut out)?;
    }
    out.flush()
}
