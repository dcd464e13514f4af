//! Parses the command line, runs the command, and turns its outcome into an exit code.

use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, Parser, Subcommand};

use super::{
    Usage, admit, check, completions, consume, credentials, demo, doctor, grant, init, invite, offers,
    reload, revoke, rotate_key, routes, run, status, token,
};
use crate::config;
use crate::sim::command as sim;
use crate::text::printable;

/// A proxy that makes Juju cross-model relations work across clouds.
#[derive(Parser)]
#[command(name = "cmr-gateway", version)]
pub(super) struct Cli {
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
    #[command(hide = true)]
    Reload(reload::Args),
    Invite(invite::Args),
    Routes(routes::Args),
    Check(check::Args),
    Status(status::Args),
    Admit(admit::Args),
    Doctor(doctor::Args),
    Credentials(credentials::Args),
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
    async fn run(self, demo_folder: &mut Option<tempfile::TempDir>) -> anyhow::Result<ExitCode> {
        match self {
            Self::Demo(args) => demo::run(args, demo_folder).await,
            Self::Init(args) => init::run(args).await,
            Self::Offers(args) => offers::run(args).await,
            Self::Grant(args) => grant::run(args).await,
            Self::Consume(args) => consume::run(args).await,
            Self::Run(args) => run::run(args).await,
            Self::Reload(args) => reload::run(&args),
            Self::Invite(args) => invite::run(args).await,
            Self::Routes(args) => routes::run(args).await,
            Self::Check(args) => check::run(args),
            Self::Status(args) => status::run(args).await,
            Self::Admit(args) => admit::run(args).await,
            Self::Doctor(args) => doctor::run(args).await,
            Self::Credentials(args) => credentials::run(args).await,
            Self::Revoke(args) => revoke::run(args).await,
            Self::Token(args) => token::run(args).await,
            Self::RotateKey(args) => rotate_key::run(args).await,
            Self::Completions(args) => completions::run(args, Cli::command()),
            Self::ManPages(args) => completions::write_man_pages(args, Cli::command()),
            Self::Sim(args) => sim::run(args).await,
        }
    }
}

/// Runs the command that the process's arguments name, and returns its exit code.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let outcome = runtime().map_err(Into::into).and_then(|runtime| {
        // Removed only after the runtime has stopped, or a task that saves state would create it again.
        let mut demo_folder = None;
        let outcome = runtime.block_on(cli.command.run(&mut demo_folder));
        // Dropping the runtime would wait for ever for a file system that hangs.
        runtime.shutdown_timeout(Duration::from_secs(1));
        outcome
    });
    match outcome {
        Ok(code) => code,
        Err(error) => {
            let lines: Vec<String> = format!("{error:#}").lines().map(printable).collect();
            let priority = crate::telemetry::journal_priority(tracing::Level::ERROR);
            note!("{priority}error: {}", lines.join(&format!("\n{priority}")));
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
