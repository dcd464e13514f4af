//! `rotate-key`: a new signing key, in steps so that replicas never refuse each other's grants.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::{anyhow, bail, ensure};

use super::gateways::{Gateways, Replicas};
use super::state::State;
use super::{ConfigFile, Usage, confirm};
use crate::access::Author;
use crate::clock::unix_seconds;
use crate::config::Location;
use crate::credentials::{Kind, Listed};
use crate::keys::{KeyChange, Keys, Rotation};
use crate::status::ReplicaFingerprint;
use crate::text::{counted, printable};

const EXAMPLES: &str = "\
Examples:
  cmr-gateway rotate-key              # add a key, then copy keys_dir to every replica
  cmr-gateway rotate-key --activate   # sign with it, then copy keys_dir again
  cmr-gateway rotate-key --retire 1   # end the old key, then copy keys_dir again";
const COPY: &str = "copy keys_dir to it; if it has these files, see its `cmr-gateway status`";

/// Add a signing key, start signing with it, or retire an old one
///
/// Grants and tokens signed by an older key stay valid until that key is retired. The CA does not change.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// Sign with the newest key from now on. Exits with 1 while a replica lacks it
    #[arg(long)]
    activate: bool,
    /// End signing-N.key. Its grants that are on record keep working; all else that it signed stops, and is listed first
    #[arg(long, value_name = "N", conflicts_with = "activate")]
    retire: Option<u32>,
    /// With --retire, do not ask
    #[arg(long, short, requires = "retire")]
    yes: bool,
    #[command(flatten)]
    gateways: Gateways,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let location = args.config.locate()?;
    let dir = &location.keys_dir;
    if let Some(number) = args.retire {
        return retire(&args, &location, number).await;
    }
    let key = if args.activate { Keys::newest(dir)? } else { Keys::publish_next(dir)? };
    let (name, next) =
        (describe(dir, &key), "Once every replica has it, run `cmr-gateway rotate-key --activate`.");
    match (args.activate, key.changed) {
        (false, true) => say!("Added {name}. It verifies, but does not sign yet.\n{next}"),
        (false, false) => say!("{name} is already waiting, so no key was added.\n{next}"),
        (true, true) => {
            wait_for(&args.gateways.find(&args.config, true).await?, |trust| {
                trust.key_ids.contains(&key.kid)
            })
            .await
            .map_err(|lacking| anyhow!("nothing was changed, because these lack {name}:{lacking}"))?;
            Keys::change(dir, change(key, None))?;
            say!("{name} now signs. The older keys verify until you retire them with --retire.");
        }
        (true, false) => say!("{name} already signs. To add a newer key, run `cmr-gateway rotate-key`."),
    }
    Ok(ExitCode::SUCCESS)
}

async fn retire(args: &Args, location: &Location, number: u32) -> anyhow::Result<ExitCode> {
    let dir = &location.keys_dir;
    let key = Keys::numbered(dir, number)?;
    let key = key.ok_or_else(|| Usage(format!("{} has no signing-{number}.key", dir.display())))?;
    let (name, kid) = (describe(dir, &key), key.kid.clone());
    if Keys::load(dir)?.active_key_id() == kid {
        bail!(
            "{name} signs; first run `cmr-gateway rotate-key`, and then `cmr-gateway rotate-key --activate`"
        );
    }
    let replicas = args.gateways.find(&args.config, true).await?;
    if key.changed {
        // A grant that a replica signed after the list was made would stop unannounced.
        wait_for(&replicas, |trust| !trust.active_key_id.is_empty() && trust.active_key_id != kid)
            .await
            .map_err(|lacking| {
                anyhow!("nothing was changed, because these may still sign with {name}:{lacking}")
            })?;
        let list = args.gateways.credentials(&args.config, Some(&State::open(location.clone()).await?)).await;
        list.warnings.iter().for_each(|warning| note!("warning: {}", printable(warning)));
        ensure!(
            !list.partial,
            "nothing was changed, because a gateway that gave no list may know more grants"
        );
        let kept = announce(&list.credentials, &kid, unix_seconds(SystemTime::now()));
        if !args.yes && !confirm()? {
            say!("Nothing was changed.");
            return Ok(ExitCode::FAILURE);
        }
        Keys::change(dir, change(key, Some(kept)))?;
        say!("{name} is now retired, and its file is deleted.");
    } else {
        Keys::delete_retired(dir, number)?;
        say!("{name} is already retired.");
    }
    let ended = wait_for(&replicas, |trust| !trust.key_ids.contains(&kid)).await;
    ended.map_err(|lacking| anyhow!("this is recorded, but not in force at:{lacking}"))?;
    Ok(ExitCode::SUCCESS)
}

/// Prints what retiring the key does to each credential, and returns the digests of those that keep working.
fn announce(credentials: &[Listed], kid: &str, now: u64) -> BTreeSet<String> {
    let live =
        credentials.iter().filter(|it| !it.revoked && !it.record.has_expired(now)).map(|it| &it.record);
    let (mut kept, mut stopping) = (BTreeSet::new(), 0);
    for record in live {
        match (record.key.as_deref(), &record.digest, record.kind) {
            (Some(key), ..) if key != kid => {}
            (Some(_), Some(digest), _) => {
                say!("Keeps working: {}", record.summary());
                kept.insert(digest.clone());
            }
            // The admission vouches for it, whatever the key.
            (.., Kind::Admitted) => {}
            (key, ..) => {
                say!(
                    "{}: {}",
                    if key.is_some() { "Stops" } else { "Stops if this key signed it" },
                    record.summary()
                );
                stopping += 1;
            }
        }
    }
    say!(
        "Of the credentials on record, {} will keep working and {stopping} may stop. Whatever else this key signed \
         stops too.\nA grant from before release 0.2.0 is kept only if it has been used since the upgrade.",
        counted(kept.len() as u64, "grant")
    );
    kept
}

async fn wait_for(replicas: &Replicas, has: impl Fn(&ReplicaFingerprint) -> bool) -> Result<usize, String> {
    replicas
        .wait_until(async |it, token| Ok(it.status(token).await?.0.trust.as_ref().is_some_and(&has)), COPY)
        .await
}

fn change(Rotation { number, kid, .. }: Rotation, kept: Option<BTreeSet<String>>) -> KeyChange {
    let Author { by, at } = Author::now();
    KeyChange { key: number, kid, by, at, kept }
}

fn describe(dir: &Path, key: &Rotation) -> String {
    format!("{} (kid {})", dir.join(key.file()).display(), key.kid)
}
