//! `token`: a JWT for the admin listener.

use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use super::ConfigFile;
use super::issue;
use crate::clock::unix_seconds;
use crate::config::{self, Location};
use crate::credentials::Record;
use crate::keys::{self, AdminToken, Keys};

const EXAMPLES: &str = "\
Examples:
  cmr-gateway token --label grafana > admin.jwt
  curl -H \"Authorization: Bearer $(cmr-gateway token --lifetime 5m)\" http://gw:17080/v1/status";

/// Print a token for reading the status through an admin listener that is not on loopback
///
/// The token goes to standard output. Its id, which `revoke --id` takes, goes to standard error.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// How long the token is valid, such as 15m or 90d, or "forever"
    #[arg(long, value_name = "DURATION", default_value = "30d", value_parser = lifetime)]
    lifetime: Lifetime,
    /// A note that `credentials` shows with this token
    #[arg(long, value_name = "TEXT", value_parser = config::parse_label)]
    label: Option<String>,
    /// Print JSON, with the token and its id
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy)]
struct Lifetime(Option<Duration>);

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = args.config.load()?;
    let keys = Keys::load(&config.keys_dir)?;
    let expires = args.lifetime.0.map(|lifetime| SystemTime::now() + lifetime);
    let described =
        issue::describe(AdminToken { id: keys::new_id(), expires: expires.map(unix_seconds) }, args.label);
    let (token, claims) = (keys.sign(&described)?, &described.claims);
    let location = Location::of(&config, &args.config.path);
    issue::record(&location, Record::of_admin_token(&described).signed(&token)).await;
    if args.json {
        let report = serde_json::json!({
            "id": claims.id, "label": described.label, "expires": claims.expires, "token": token,
        });
        println!("{report:#}");
        return Ok(ExitCode::SUCCESS);
    }
    println!("{token}");
    let end =
        expires.map_or("it is revoked".into(), |end| humantime::format_rfc3339_seconds(end).to_string());
    eprintln!("Token {} is valid until {end}.", claims.id);
    Ok(ExitCode::SUCCESS)
}

fn lifetime(text: &str) -> Result<Lifetime, &'static str> {
    const CENTURY: u64 = 100 * 366 * 86_400;
    match humantime::parse_duration(text) {
        Ok(duration) if (1..=CENTURY).contains(&duration.as_secs()) => Ok(Lifetime(Some(duration))),
        _ if text == "forever" => Ok(Lifetime(None)),
        _ => Err("write a duration from 1s to 100y, such as 90d, or \"forever\""),
    }
}
