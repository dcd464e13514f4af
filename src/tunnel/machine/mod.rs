//! What an importer needs of a machine: a redirect rule, routes and DNS entries.
//!
//! [`Setup`] decides them from the configuration and the [`Machine`]'s facts, [`formats`] writes them for the programs
//! that take them, and [`apply`] runs those programs.

pub mod apply;
mod facts;
pub mod formats;
mod setup;
#[cfg(test)]
mod tests;

pub use facts::Machine;
pub use setup::{Setup, needed_addresses};

/// The network interface that holds the imported domains for systemd-resolved. It carries no traffic.
const LINK: &str = "cmr-gateway";
/// Link-local, because Juju would publish any other as one of the machine's. Those after it stand for DNS servers.
pub const LINK_ADDRESS: std::net::Ipv4Addr = std::net::Ipv4Addr::new(169, 254, 117, 65);
const LINK_PREFIX: u8 = 28;
const TABLE: &str = "inet cmr_gateway";
