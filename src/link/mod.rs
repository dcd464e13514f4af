//! Links: a site dials out to a hub, and the hub carries its callers back over that connection.
//!
//! The layers, from the socket up, are TLS, one [`hello`], HTTP/2 with the site as the server, and
//! [`record`]s inside each stream. `docs/link-protocol.md` specifies them.

mod channel;
pub mod hello;
mod hub;
pub mod message;
mod meter;
pub mod record;
mod session;
mod site;
mod status;
#[cfg(test)]
mod tests;
mod window;

pub use hub::Hub;
pub use site::{Arrival, Diagnosis, HubDrain, Site, client_config, diagnose};
pub use status::*;
