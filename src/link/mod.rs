//! Links: one connection between two gateways that carries many streams. A site dials a hub, which opens the
//! streams; an importer dials an exporter, and opens them itself.
//!
//! The layers, from the socket up, are TLS, one [`hello`], HTTP/2 with the opening end as the client, and
//! [`record`]s inside each stream. `docs/link-protocol.md` specifies them.

mod accept;
mod channel;
mod client;
mod diagnosis;
pub mod hello;
mod hub;
pub mod message;
mod meter;
mod opener;
pub mod record;
mod responder;
mod session;
mod site;
mod status;
#[cfg(test)]
mod tests;
mod verify;
mod window;

pub use accept::accept;
pub use channel::Channel;
pub use client::LinkClient;
pub use diagnosis::{Diagnosis, diagnose};
pub use hub::Hub;
pub use meter::LinkCounters;
pub use opener::{Opener, Unserved, best, carry, open};
pub use responder::{Incoming, respond};
pub use session::{LinkConnection, Roles, Upgraded};
pub use site::{Arrival, HubDrain, Site};
pub use status::*;
pub use verify::client_config;
