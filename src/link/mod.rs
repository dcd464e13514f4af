//! Links: one connection between two gateways that carries many streams.
//!
//! A [`LinkDialer`] keeps the links of a site or an importer, and an [`Acceptor`] those of a hub's site or an
//! export. Hubs and importers open the streams; sites and exporters answer them.

mod acceptor;
mod client;
mod dialer;
mod hub;
mod port;
mod protocol;
mod site;
mod status;
#[cfg(test)]
mod tests;

pub use acceptor::{AcceptedLink, Acceptor, AcceptorSettings};
pub use client::{client_config, diagnose};
pub use dialer::LinkDialer;
pub use hub::HubSite;
pub use port::LinkPort;
pub use protocol::channel::Channel;
pub use protocol::meter::LinkContext;
#[cfg(any(test, fuzzing))]
pub use protocol::record;
pub use protocol::responder::Incoming;
pub use protocol::{hello, message};
pub use site::{Arrival, Deliver, HubDrain};
pub use status::*;

/// What a link is for, and what messages call its two ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Roles {
    pub listener: &'static str,
    pub dialler: &'static str,
    /// What an invitation is for.
    pub subject: &'static str,
    /// The key that holds the listener's socket.
    listen_key: &'static str,
    /// The command that makes an invitation.
    invite: &'static str,
    /// Of one site to one hub, or of all importers to one export.
    max_links: usize,
}

impl Roles {
    pub const HUB: Self = Self {
        listener: "hub",
        dialler: "site",
        subject: "site",
        listen_key: "hub.listen",
        invite: "cmr-gateway invite SITE",
        max_links: 64,
    };
    pub const TUNNEL: Self = Self {
        listener: "exporter",
        dialler: "importer",
        subject: "export",
        listen_key: "exports.NAME.listen",
        invite: "cmr-gateway invite --export NAME",
        max_links: 256,
    };

    /// For a log line whose field is named after the use: `name` for a hub's link, or else for a tunnel's.
    fn log_fields(self, name: &str) -> (Option<&str>, Option<&str>) {
        if self == Self::HUB { (Some(name), None) } else { (None, Some(name)) }
    }
}
