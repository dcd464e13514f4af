//! `sim`: the simulators as processes, for Compose and for scripts.

mod consumer;
mod logins;
mod offerer;
mod stage;

use std::io;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Instant, Interval, MissedTickBehavior};

use crate::sim::{Data, Routes, Server};
use crate::text::printable;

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

/// What a simulated controller's charm writes.
#[derive(clap::Args)]
struct Writes {
    /// How often to raise the application setting `serial`. SIGUSR1 pauses that, and SIGUSR2 resumes it
    #[arg(long, default_value = "1s", value_parser = humantime::parse_duration)]
    interval: Duration,
    /// The unit's address, which gives its ingress-address, private-address and egress-subnets
    #[arg(long, value_name = "IP", default_value = "10.0.0.20")]
    unit_address: String,
    /// An application setting, or as UNIT/KEY=VALUE a unit's. An empty value removes the key
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_setting)]
    set: Vec<(String, String)>,
    /// Stop by itself after this long
    #[arg(long, value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    /// Print no line for each exchange
    #[arg(long)]
    quiet: bool,
}

impl Writes {
    fn data(&self, serial: u64) -> Data {
        let mut data = Data::of_unit_at(&self.unit_address);
        data.set("serial", &serial.to_string());
        for (key, value) in &self.set {
            let (settings, key) =
                match key.split_once('/').and_then(|(unit, key)| Some((unit.parse().ok()?, key))) {
                    Some((unit, key)) => (data.units.entry(unit).or_default(), key),
                    None => (&mut data.application, key.as_str()),
                };
            settings.insert(key.to_owned(), value.clone());
            settings.retain(|_, value| !value.is_empty());
        }
        data
    }

    fn report(&self, line: std::fmt::Arguments) {
        if !self.quiet {
            println!("{}", printable(&line.to_string()));
        }
    }
}

fn parse_setting(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("write KEY=VALUE")
}

/// The only addresses that a simulated consumer can reach.
#[derive(clap::Args)]
struct Network {
    /// Make IP:PORT reachable, under its own address or under HOST:PORT. Nothing else is ever dialled
    #[arg(long, value_name = "[HOST:PORT=]IP:PORT", value_parser = parse_route, required = true)]
    route: Vec<(String, SocketAddr)>,
}

impl Network {
    fn routes(&self) -> Routes {
        let routes = Routes::default();
        self.route.iter().for_each(|(address, socket)| routes.add(address, *socket));
        routes
    }
}

fn parse_route(text: &str) -> Result<(String, SocketAddr), std::net::AddrParseError> {
    let (address, socket) = text.split_once('=').unwrap_or((text, text));
    Ok((address.to_owned(), socket.parse()?))
}

/// Paces a simulated controller, and counts its writes.
struct Metronome {
    serial: u64,
    paused: bool,
    ticks: Interval,
    end: Option<Instant>,
    pause: Signal,
    resume: Signal,
    shutdown: Shutdown,
}

impl Metronome {
    fn new(writes: &Writes, serial: u64) -> io::Result<Self> {
        let mut ticks = tokio::time::interval(writes.interval.max(Duration::from_millis(1)));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            serial,
            paused: false,
            ticks,
            end: writes.duration.map(|duration| Instant::now() + duration),
            pause: signal(SignalKind::user_defined1())?,
            resume: signal(SignalKind::user_defined2())?,
            shutdown: Shutdown::new()?,
        })
    }

    /// Waits for the next beat, and raises the serial unless paused. Returns false when it is time to stop.
    async fn beat(&mut self) -> bool {
        loop {
            tokio::select! {
                now = self.ticks.tick() => {
                    self.serial += u64::from(!self.paused);
                    return self.end.is_none_or(|end| now < end);
                }
                _ = self.pause.recv() => {
                    self.paused = true;
                    println!("paused serial={}", self.serial);
                }
                _ = self.resume.recv() => {
                    self.paused = false;
                    println!("resumed");
                }
                () = self.shutdown.requested() => return false,
            }
        }
    }
}

/// A container's first process ignores the signals that it does not ask for.
pub struct Shutdown([Signal; 2]);

impl Shutdown {
    pub fn new() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn requested(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
