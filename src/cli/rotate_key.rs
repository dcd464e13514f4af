//! `rotate-key`: a new signing key, in two steps so that replicas never refuse each other's grants.

use std::process::ExitCode;

use super::ConfigFile;
use crate::keys::{Keys, Rotation};

const EXAMPLES: &str = "\
Examples:
  cmr-gateway rotate-key              # add a key, then copy keys_dir to every replica
  cmr-gateway rotate-key --activate   # sign with it, then copy keys_dir again";

/// Add a signing key, or start signing with the one that was added
///
/// Grants and tokens signed by an older key stay valid while its file is in keys_dir. The CA does not change.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// Sign with the newest key from now on. Every replica must already have it
    #[arg(long)]
    activate: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let dir = args.config.load()?.keys_dir;
    let step = if args.activate { Keys::activate_newest } else { Keys::publish_next };
    let Rotation { file, kid, changed } = step(&dir)?;
    let key = format!("{} (kid {kid})", dir.join(file).display());
    let activate = "Once every replica has it, run `cmr-gateway rotate-key --activate`.";
    match (args.activate, changed) {
        (false, true) => println!("Added {key}. It verifies, but does not sign yet.\n{activate}"),
        (false, false) => println!("{key} is already waiting, so no key was added.\n{activate}"),
        (true, true) => {
            println!("{key} now signs. Keep the older keys: the grants they signed never expire.")
        }
        (true, false) => println!("{key} already signs. To add a newer key, run `cmr-gateway rotate-key`."),
    }
    Ok(ExitCode::SUCCESS)
}
