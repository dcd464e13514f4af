//! `sim stage`: the one step of the Compose demo that would need a shell, which its image lacks.

use std::os::unix::fs::chown;
use std::path::PathBuf;
use std::process::ExitCode;
use std::{fs, io};

use anyhow::Context;

use crate::files;

/// Create folders for another user, and put a fresh copy of NAME.toml into the folder NAME
#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,
    /// Where the configuration files are
    #[arg(long, value_name = "FOLDER")]
    from: PathBuf,
    #[arg(long, value_name = "FOLDER")]
    into: PathBuf,
    /// The id of the user, and of the group
    #[arg(long, value_name = "ID")]
    owner: u32,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    for name in &args.names {
        stage(args, name).with_context(|| format!("cannot prepare {}", args.into.join(name).display()))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn stage(args: &Args, name: &str) -> io::Result<()> {
    let folder = args.into.join(name);
    fs::create_dir_all(&folder)?;
    chown(&folder, Some(args.owner), Some(args.owner))?;
    let config = match fs::read(args.from.join(format!("{name}.toml"))) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        config => config?,
    };
    let copy = folder.join("cmr-gateway.toml");
    files::replace(&copy, &config, files::PUBLIC)?;
    chown(&copy, Some(args.owner), Some(args.owner))
}
