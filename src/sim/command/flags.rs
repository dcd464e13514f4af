//! The flags that several roles take.

use std::net::SocketAddr;
use std::time::Duration;

use crate::sim::{Data, Routes};
use crate::text::printable;

/// What a simulated controller's charm writes.
#[derive(clap::Args)]
pub(super) struct Writes {
    /// How often to raise the application setting `serial`. SIGUSR1 pauses that, and SIGUSR2 resumes it
    #[arg(long, default_value = "1s", value_parser = humantime::parse_duration)]
    pub interval: Duration,
    /// The unit's address, which gives its ingress-address, private-address and egress-subnets
    #[arg(long, value_name = "IP", default_value = "10.0.0.20")]
    pub unit_address: String,
    /// An application setting, or as UNIT/KEY=VALUE a unit's. An empty value removes the key
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_setting)]
    pub set: Vec<(String, String)>,
    /// Stop by itself after this long
    #[arg(long, value_parser = humantime::parse_duration)]
    pub duration: Option<Duration>,
    /// Print no line for each exchange
    #[arg(long)]
    pub quiet: bool,
}

impl Writes {
    pub(super) fn data(&self, serial: u64) -> Data {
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

    pub(super) fn report(&self, line: std::fmt::Arguments) {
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
pub(super) struct Network {
    /// Make IP:PORT reachable, under its own address or under HOST:PORT. Nothing else is ever dialled
    #[arg(long, value_name = "[HOST:PORT=]IP:PORT", value_parser = parse_route, required = true)]
    pub route: Vec<(String, SocketAddr)>,
}

impl Network {
    pub(super) fn routes(&self) -> Routes {
        let routes = Routes::default();
        self.route.iter().for_each(|(address, socket)| routes.add(address, *socket));
        routes
    }
}

fn parse_route(text: &str) -> Result<(String, SocketAddr), std::net::AddrParseError> {
    let (address, socket) = text.split_once('=').unwrap_or((text, text));
    Ok((address.to_owned(), socket.parse()?))
}
