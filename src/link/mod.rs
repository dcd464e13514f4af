//! Links: one connection between two gateways that carries many streams. A site dials a hub, which opens the
//! streams; an importer dials an exporter, and opens them itself.

mod accept;
mod client;
mod diagnosis;
mod hub;
mod protocol;
mod site;
mod status;
#[cfg(test)]
mod tests;
mod verify;

pub use accept::accept;
pub use channel::Channel;
pub use client::LinkClient;
pub use diagnosis::{Diagnosis, diagnose};
pub use hub::Hub;
pub use meter::LinkCounters;
pub use opener::{Opener, Unserved, best, carry, open};
use protocol::{channel, meter, opener, responder, session};
pub use protocol::{hello, message, record};
pub use responder::{Incoming, respond};
pub use session::{LinkConnection, Roles, Upgraded};
pub use site::{Arrival, HubDrain, Site};
pub use status::*;
pub use verify::client_config;
