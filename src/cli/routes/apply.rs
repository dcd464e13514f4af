//! `routes --apply`, `--watch` and `--remove`.

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, timeout};

use super::{imports_nothing, mistakes};
use crate::cli::ConfigFile;
use crate::config::Config;
use crate::dial::{HostWatcher, Resolution, Resolver};
use crate::files::{self, Stamp};
use crate::net::HostPort;
use crate::telemetry::{LogFormat, start_logging};
use crate::tunnel::machine::{Machine, Setup, apply, needed_addresses};
use crate::tunnel::self_test::{greeting, test_dns, test_rule};

const INTERVAL: Duration = Duration::from_secs(1);
/// While the gateway is stopped every test fails, and applying again changes nothing.
const PAUSE_AFTER_NO_CHANGE: Duration = Duration::from_secs(4);
/// Tests do not see every change, such as a wider rule under the same name.
const REAPPLY_AFTER: Duration = Duration::from_secs(60);
/// A name with no answer by then cannot be dialled now either.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Follows the names of what the rule must spare.
#[derive(Default)]
struct Needed {
    addresses: Vec<HostPort>,
    dns_servers: Vec<SocketAddr>,
    watcher: HostWatcher,
}

impl Needed {
    async fn setup(&mut self, config: &Config) -> Option<(Setup, Machine)> {
        config.importer.as_ref().filter(|_| !config.imports.is_empty())?;
        let machine = Machine::read();
        // Only an imported network can hold their IPs.
        let has_networks =
            config.imports.values().any(|import| import.destinations.networks().next().is_some());
        let addresses =
            Vec::from_iter(needed_addresses(config, &machine).into_iter().filter(|_| has_networks));
        if (&addresses, &config.dns_servers) != (&self.addresses, &self.dns_servers) {
            let hosts = addresses.iter().map(|address| address.host.clone());
            let mut watcher = HostWatcher::new(&Resolver::new(&config.dns_servers), hosts);
            let answered = async {
                while watcher.latest().iter().any(Resolution::is_pending) {
                    watcher.changed().await;
                }
            };
            let _ = timeout(LOOKUP_TIMEOUT, answered).await;
            *self = Self { addresses, dns_servers: config.dns_servers.clone(), watcher };
        }
        let resolved = self.addresses.iter().zip(self.watcher.latest()).flat_map(|(address, found)| {
            found.addresses.into_iter().map(|ip| SocketAddr::new(ip, address.port))
        });
        Some((Setup::of(config, &machine, &Vec::from_iter(resolved))?, machine))
    }
}

pub async fn read_setup(config: &Config) -> Option<(Setup, Machine)> {
    Needed::default().setup(config).await
}

pub async fn once(file: &ConfigFile) -> anyhow::Result<ExitCode> {
    let Some((setup, machine)) = read_setup(&file.load()?).await else {
        return if apply::is_applied() { remove() } else { Err(imports_nothing(file).into()) };
    };
    let is_changed = apply::apply(&setup, &machine)?;
    match is_changed {
        _ if setup.redirects.is_empty() => {}
        true => say!("Applied the imports' rule, routes and DNS entry. They last until a reboot."),
        false => say!("The imports' rule, routes and DNS entry were in place already."),
    }
    for address in &setup.left_out {
        say!("The rule leaves out {address}, which this machine dials for itself.");
    }
    if !setup.mistakes.is_empty() {
        bail!(anyhow::Error::from(mistakes(&setup)).context("this was not applied"));
    }
    Ok(ExitCode::SUCCESS)
}

pub fn remove() -> anyhow::Result<ExitCode> {
    match apply::remove()? {
        true => say!("Removed the imports' rule, routes and DNS entry."),
        false => say!("Nothing was applied on this machine, so nothing was removed."),
    }
    Ok(ExitCode::SUCCESS)
}

/// No failure ends it: each is logged, and `run` reports what follows from it.
pub async fn watch(file: &ConfigFile) -> anyhow::Result<ExitCode> {
    start_logging(LogFormat::Plain, "info");
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut follower = Follower::new();
    let follow = async {
        loop {
            follower.step(file).await;
            let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
            sleep(INTERVAL).await;
        }
    };
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        _ = follow => {}
    }
    if follower.applied.is_some() || apply::is_applied() { remove() } else { Ok(ExitCode::SUCCESS) }
}

struct Follower {
    /// The last that loaded, with the stamps that its files had before. A mistake in a newer one changes nothing.
    config: Option<(Config, Vec<Stamp>)>,
    needed: Needed,
    resolver: Resolver,
    applied: Option<(Setup, Machine)>,
    last_applied: Instant,
    next_repair: Instant,
    logged: Vec<String>,
}

impl Follower {
    fn new() -> Self {
        let (config, needed, applied, logged) = Default::default();
        Self {
            config,
            needed,
            resolver: Resolver::new(&[]),
            applied,
            last_applied: Instant::now(),
            next_repair: Instant::now(),
            logged,
        }
    }

    async fn step(&mut self, file: &ConfigFile) {
        let (is_new, mut problems) = match self.load(file) {
            Ok(is_new) => (is_new, Vec::new()),
            Err(error) => (false, vec![error.to_string()]),
        };
        problems.extend(self.update(is_new).await.err().map(|error| error.to_string()));
        problems.extend(self.applied.iter().flat_map(|(setup, _)| &setup.mistakes).map(ToString::to_string));
        for problem in problems.iter().filter(|problem| !self.logged.contains(problem)) {
            tracing::error!(problem, "not everything is applied");
        }
        self.logged = problems;
    }

    /// Returns whether it read the files anew.
    fn load(&mut self, file: &ConfigFile) -> Result<bool, crate::config::ConfigError> {
        let known = self.config.iter().flat_map(|(config, _)| &config.files);
        let stamps = Vec::from_iter(known.map(|path| files::stamp(path)));
        if self.config.as_ref().is_some_and(|(_, seen)| *seen == stamps) {
            return Ok(false);
        }
        let config = file.load()?;
        // `run` takes an empty file for a copy that went wrong, and so must this.
        if self.config.is_none() || file.path.metadata().is_ok_and(|file| file.len() > 0) {
            self.config = Some((config, stamps));
        }
        Ok(true)
    }

    async fn update(&mut self, is_new: bool) -> Result<(), apply::Error> {
        let Some((config, _)) = &self.config else { return Ok(()) };
        let wanted = self.needed.setup(config).await;
        let Some((setup, machine)) = &wanted else {
            if self.applied.is_some() || is_new && apply::is_applied() {
                apply::remove()?;
                tracing::info!("removed the rule, routes and DNS entry, since nothing is imported");
            }
            self.applied = None;
            return Ok(());
        };
        let (is_same, since) = (wanted == self.applied, self.last_applied.elapsed());
        if is_same && since < REAPPLY_AFTER && (Instant::now() < self.next_repair || self.works(setup).await)
        {
            return Ok(());
        }
        // The gateway has not taken the new file yet, or has refused it.
        if let Some((old, _)) = &self.applied
            && greeting(&old.importer) != greeting(&setup.importer)
            && !old.redirects.is_empty()
            && test_rule(old).await.is_ok()
        {
            return Ok(());
        }
        self.last_applied = Instant::now();
        // So that a failure is tried again, and what it left is removed at the end.
        self.applied = Some((setup.clone(), Machine::default()));
        if apply::apply(setup, machine)? {
            tracing::info!(left_out = ?setup.left_out, "applied the imports' rule, routes and DNS entry");
        } else {
            self.next_repair = Instant::now() + PAUSE_AFTER_NO_CHANGE;
        }
        self.applied = wanted;
        Ok(())
    }

    /// Testing starts no process, and reads no other program's rules.
    async fn works(&self, setup: &Setup) -> bool {
        test_rule(setup).await.is_ok()
            && (setup.machines_dns().is_none() || test_dns(setup, &self.resolver).await.is_ok())
    }
}
