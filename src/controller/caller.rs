//! Who is at the other end of a connection to a controller's port.

use std::net::SocketAddr;

use crate::config::{self, Name};
use crate::net::{Origin, Slot};
use crate::telemetry::{ConnectionSpan, Refusal};

/// One connection, however it arrived.
pub struct Caller {
    pub peer: SocketAddr,
    /// The link that carries it, if any.
    pub link: Option<Name>,
    pub trace: ConnectionSpan,
    pub slot: Slot,
}

impl Caller {
    pub(super) fn check(&self, controller: &config::Controller) -> Result<(), Refusal> {
        let origin = Origin { peer: self.peer, link: self.link.clone() };
        origin.check(controller.allow_from.as_ref(), &controller.entrances.links)
    }
}
