//! What the commands' arguments have in common.

use std::path::PathBuf;

use crate::config::{self, Config};

/// The `--config` flag.
#[derive(clap::Args)]
pub(super) struct ConfigFile {
    /// The configuration file
    #[arg(
        long = "config",
        value_name = "FILE",
        env = "CMR_GATEWAY_CONFIG",
        default_value = "cmr-gateway.toml"
    )]
    pub path: PathBuf,
}

impl ConfigFile {
    pub(super) fn load(&self) -> Result<Config, config::ConfigError> {
        config::load(&self.path)
    }
}

/// A mistake in how a command was called, which exits with 2 like a bad configuration.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Usage(pub String);
