//! The command line: one file per command, and what their arguments have in common.

/// `println!` that does not panic when the output is closed or its disk is full, which would leave work half done.
macro_rules! say {
    ($($text:tt)*) => {{ let _ = std::io::Write::write_fmt(&mut std::io::stdout(), format_args!("{}\n", format_args!($($text)*))); }};
}

/// [`say!`] for standard error.
macro_rules! note {
    ($($text:tt)*) => {{ let _ = std::io::Write::write_fmt(&mut std::io::stderr(), format_args!("{}\n", format_args!($($text)*))); }};
}

mod access;
mod admit;
mod check;
mod completions;
mod consume;
mod credentials;
mod demo;
mod dispatch;
mod doctor;
#[cfg(test)]
mod documented;
mod gateways;
mod grant;
mod init;
mod invite;
mod issue;
mod login;
mod offer_file;
mod offers;
mod reload;
mod revoke;
mod rotate_key;
mod routes;
mod run;
mod state;
mod status;
mod token;

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

pub use dispatch::main;

use crate::config::{self, Config, ConfigError, Location};

/// The `--config` flag.
#[derive(clap::Args)]
struct ConfigFile {
    /// The configuration file [default: cmr-gateway.toml here, or else the package's in /etc/cmr-gateway]
    #[arg(long = "config", value_name = "FILE", env = "CMR_GATEWAY_CONFIG")]
    #[arg(default_value_os_t = default_config(), hide_default_value = true)]
    path: PathBuf,
}

/// The package's counts if it exists, or if this user could create it.
fn default_config() -> PathBuf {
    let (own, packages) = (Path::new("cmr-gateway.toml"), Path::new("/etc/cmr-gateway"));
    let is_usable =
        packages.join(own).exists() || rustix::fs::access(packages, rustix::fs::Access::WRITE_OK).is_ok();
    if own.symlink_metadata().is_err() && is_usable { packages.join(own) } else { own.into() }
}

impl ConfigFile {
    fn load(&self) -> Result<Config, ConfigError> {
        config::load(&self.path)
    }

    /// For a command that must work although the file has a mistake.
    fn locate(&self) -> Result<Location, ConfigError> {
        Location::read(&self.path)
    }
}

/// A mistake in how a command was called, which exits with 2 like a bad configuration.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

/// Asks on the terminal whether to go ahead.
fn confirm() -> anyhow::Result<bool> {
    if !std::io::stdin().is_terminal() {
        anyhow::bail!(Usage(
            "there is no terminal to ask on, so nothing was changed; pass --yes to go ahead".into()
        ));
    }
    eprint!("Go ahead? [y/N] ");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
