//! `credentials`: who has access.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::time::SystemTime;

use futures_util::future::OptionFuture;

use super::ConfigFile;
use super::gateways::Gateways;
use super::state::State;
use super::status::exit_code;
use crate::clock::unix_seconds;
use crate::credentials::List;
use crate::status::credentials::{partial_table, table};
use crate::status::table::write_messages;

const EXAMPLES: &str = "\
Examples:
  cmr-gateway credentials
  cmr-gateway credentials --admin gw-1:17080 --admin gw-2:17080
  cmr-gateway credentials --json | jq -r '.credentials[] | select(.last_used == null) | .id'";

/// List every grant, invitation, admin token and admitted macaroon
///
/// Joins what commands recorded in issued_dir with what the gateway has issued and seen, and needs no
/// running gateway. Exits with 1 if one that is running, or is listed as a replica, gives no list.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    gateways: Gateways,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let is_remote = !args.gateways.urls.is_empty() && !args.config.path.exists();
    let location = (!is_remote).then(|| args.config.locate()).transpose()?;
    let state = OptionFuture::from(location.map(State::open)).await.transpose();
    let mut list =
        args.gateways.credentials(&args.config, state.as_ref().ok().and_then(Option::as_ref)).await;
    if let Err(error) = state {
        list.partial = true;
        list.warnings.push(error.to_string());
    }
    write_messages(io::stderr(), "warning", &list.warnings)?;
    exit_code(write(&list, args.json), !list.partial)
}

fn write(list: &List, as_json: bool) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    if as_json {
        serde_json::to_writer_pretty(&mut out, list)?;
        writeln!(out)?;
    } else if list.credentials.is_empty() {
        writeln!(out, "No credential is on record. One from an older release is listed once it is used.")?;
    } else {
        let (all, now) = (&list.credentials, unix_seconds(SystemTime::now()));
        if list.partial { partial_table(all, now) } else { table("", all, now) }.write(&mut out)?;
    }
    out.flush()
}
