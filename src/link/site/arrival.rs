//! What a site hands to the rest of the gateway.

use std::net::SocketAddr;

use tokio::sync::oneshot;

use crate::config::Name;
use crate::net::Stream;

/// A caller that a hub has passed on.
pub struct Arrival {
    pub link: Name,
    /// The controller or service that the hub asks for. Unchecked text from the hub.
    pub target: String,
    /// The caller's address, on the hub's word.
    pub peer: SocketAddr,
    /// Shut it down to close it. Dropped without that, it reaches the caller as a reset.
    pub stream: Stream,
    pub hub: HubDrain,
}

/// What a drain of its hub means for one caller. The hub cannot tell a relay from a discharge request, so
/// the site ends the relays, and the hub stays for their discharges.
pub struct HubDrain {
    pub(super) is_replaced: bool,
    pub(super) is_relay: oneshot::Sender<()>,
}

impl HubDrain {
    /// Whether the hub is draining, and the site has another that is not.
    pub fn is_replaced(&self) -> bool {
        self.is_replaced
    }

    /// Resets the stream once the hub drains, or now if it does. No effect on one that has been dropped.
    pub fn reset_stream_on_drain(self) {
        let _ = self.is_relay.send(());
    }
}
