//! Chooses the role to run.

use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::Context;

use super::timer::Shutdown;
use super::{consumer, logins, offerer, stage};
use crate::sim::Server;

/// Run a simulated controller or workload
///
/// For demonstrations and tests. No part of the stable interface: flags and output may change in any release.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    role: Role,
}

#[derive(clap::Subcommand)]
enum Role {
    Offerer(offerer::Args),
    Consumer(consumer::Args),
    Logins(logins::Args),
    Stage(stage::Args),
    /// One more node of an offerer in another process. It passes connections on unread, so it can relay anything
    Node {
        #[arg(long, value_name = "IP:PORT")]
        listen: SocketAddr,
        /// Where that offerer listens
        #[arg(long, value_name = "IP:PORT")]
        of: SocketAddr,
    },
    /// An application that greets each caller with one line, then echoes
    Workload {
        #[arg(long, value_name = "IP:PORT")]
        listen: SocketAddr,
        #[arg(long, value_name = "TEXT", default_value = "hello")]
        greeting: String,
    },
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let server = match args.role {
        Role::Offerer(args) => return offerer::run(args).await,
        Role::Consumer(args) => return consumer::run(args).await,
        Role::Logins(args) => return logins::run(args).await,
        Role::Stage(args) => return stage::run(&args),
        Role::Node { listen, of } => Server::relay(listen, of),
        Role::Workload { listen, greeting } => Server::workload(listen, &greeting),
    };
    let (server, mut shutdown) = (server.context("cannot listen")?, Shutdown::new()?);
    println!("listening {}", server.address());
    shutdown.requested().await;
    Ok(ExitCode::SUCCESS)
}
