//! Who is at the other end of a connection to a controller's port.

use std::net::SocketAddr;

use crate::config::{self, Name};
use crate::net::Slot;
use crate::telemetry::{ConnectionSpan, Reason, Refusal};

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
        if self.link.as_ref().is_some_and(|link| !controller.entrances.links.contains(link)) {
            return Err(Refusal::new(Reason::NotLinked, "the controller is no longer served over this link"));
        }
        if controller.allows_source(self.peer.ip()) { Ok(()) } else { Err(Refusal::source_not_allowed()) }
    }
}
