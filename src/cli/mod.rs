//! The command line: one file per command.

mod admit;
mod check;
mod completions;
mod consume;
mod demo;
mod doctor;
mod grant;
mod init;
mod invite;
mod login;
mod offer_file;
mod offers;
mod revoke;
mod rotate_key;
mod run;
mod status;
mod token;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};

use crate::config::{self, Config};
use crate::sim::command as sim;
use crate::text::printable;

/// A proxy that makes Juju cross-model relations work across clouds.
#[derive(Parser)]
#[command(name = "cmr-gateway", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Demo(demo::Args),
    Init(init::Args),
    Offers(offers::Args),
    Grant(grant::Args),
    Consume(consume::Args),
    Run(run::Args),
    Invite(invite::Args),
    Check(check::Args),
    Status(status::Args),
    Admit(admit::Args),
    Doctor(doctor::Args),
    Revoke(revoke::Args),
    Token(token::Args),
    RotateKey(rotate_key::Args),
    Completions(completions::Args),
    #[command(hide = true)]
    ManPages(completions::ManPages),
    #[command(hide = true)]
    Sim(sim::Args),
}

impl Command {
    async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Demo(args) => demo::run(args).await,
            Self::Init(args) => init::run(args).await,
            Self::Offers(args) => offers::run(args).await,
            Self::Grant(args) => grant::run(args).await,
            Self::Consume(args) => consume::run(args).await,
            Self::Run(args) => run::run(args).await,
            Self::Invite(args) => invite::run(args),
            Self::Check(args) => check::run(args),
            Self::Status(args) => status::run(args).await,
            Self::Admit(args) => admit::run(args).await,
            Self::Doctor(args) => doctor::run(args).await,
            Self::Revoke(args) => revoke::run(args),
            Self::Token(args) => token::run(args),
            Self::RotateKey(args) => rotate_key::run(args),
            Self::Completions(args) => completions::run(args),
            Self::ManPages(args) => completions::write_man_pages(args),
            Self::Sim(args) => sim::run(args).await,
        }
    }
}

/// The `--config` flag.
#[derive(Args)]
struct ConfigFile {
    /// The configuration file
    #[arg(
        long = "config",
        value_name = "FILE",
        env = "CMR_GATEWAY_CONFIG",
        default_value = "cmr-gateway.toml"
    )]
    path: PathBuf,
}

impl ConfigFile {
    fn load(&self) -> Result<Config, config::ConfigError> {
        config::load(&self.path)
    }
}

/// A mistake in how a command was called, which exits with 2 like a bad configuration.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

/// Runs the command that the process's arguments name, and returns its exit code.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let outcome = runtime().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(cli.command.run());
        // Dropping the runtime would wait for ever for a file system that hangs.
        runtime.shutdown_timeout(Duration::from_secs(1));
        outcome
    });
    match outcome {
        Ok(code) => code,
        Err(error) => {
            let lines: Vec<String> = format!("{error:#}").lines().map(printable).collect();
            eprintln!("error: {}", lines.join("\n"));
            ExitCode::from(if error.is::<Usage>() || error.is::<config::ConfigError>() { 2 } else { 1 })
        }
    }
}

fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    // With one core, handing tasks between threads is pure cost.
    let mut builder = match std::thread::available_parallelism().map(usize::from) {
        Ok(1) => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    builder.enable_all().build()
}
