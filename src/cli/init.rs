//! `init`: creates whatever is missing of the configuration and keys.

mod template;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;

use super::ConfigFile;
use crate::juju::DEFAULT_PORT;
use crate::net::HostPort;
use crate::trust::Keys;
use crate::{config, files};

/// Create whatever is missing of the configuration and keys
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// Where consuming controllers reach this gateway; may be repeated
    #[arg(long, value_name = "HOST:PORT", value_parser = |text: &str| config::parse_advertised(text, Some(DEFAULT_PORT)))]
    advertise: Vec<HostPort>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let path = &args.config.path;
    if !path.exists() {
        create(path, &format!("{}{}", template::HEADER, template::example(&args.advertise)))?;
    }
    let keys_dir = config::load_for_setup(path)?.keys_dir;
    let created = Keys::init(&keys_dir)?;
    if !created.is_empty() {
        println!("Created {} in {}.", created.join(", "), keys_dir.display());
    }
    Ok(ExitCode::SUCCESS)
}

fn create(path: &Path, text: &str) -> anyhow::Result<()> {
    std::fs::create_dir_all(files::folder_of(path))
        .and_then(|()| files::create(path, text.as_bytes(), files::PUBLIC))
        .with_context(|| format!("cannot create {}", path.display()))?;
    println!("Created {}.", path.display());
    Ok(())
}
