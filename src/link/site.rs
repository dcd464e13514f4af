//! The streams that a hub opens to a site, as callers for the rest of the gateway.

use std::sync::Arc;

use tokio::sync::Notify;

use super::Incoming;
use super::message::Opening;
use crate::config::Name;
use crate::net::{Origin, Stream};
use crate::telemetry::{Reason, Refusal};

/// Must not block. If it drops the stream before it returns, the hub is told that the caller was declined, and
/// tries the site's other replicas.
pub type Deliver = Arc<dyn Fn(Arrival) + Send + Sync>;

/// A caller that a hub has passed on.
pub struct Arrival {
    /// The caller's address is on the hub's word.
    pub origin: Origin,
    /// The controller, service or export that the hub asks for. Unchecked text from the hub.
    pub target: String,
    /// Shut it down to close it. Dropped without that, it reaches the caller as a reset.
    pub stream: Stream,
    pub hub: HubDrain,
}

/// What a drain of its hub means for one caller. The hub cannot tell a relay from a discharge request, so
/// the site ends the relays, and the hub stays for their discharges.
pub struct HubDrain {
    /// The hub is draining, and the site has another that is not.
    pub is_replaced: bool,
    is_relay: Arc<Notify>,
}

impl HubDrain {
    /// Resets the stream once the hub drains, or now if it does. No effect on a stream that has been dropped.
    pub fn reset_stream_on_drain(self) {
        self.is_relay.notify_one();
    }
}

pub(super) fn answer(
    link: &Name,
    opening: Opening,
    incoming: Incoming,
    is_replaced: bool,
    deliver: &Deliver,
) -> Result<(), Refusal> {
    let Opening::Caller { target, peer } = opening else {
        return Err(Refusal::new(Reason::LinkStream, "a stream is of a kind that no hub may open"));
    };
    let ((channel, pump), is_relay) = (incoming.channel(), Arc::new(Notify::new()));
    let (origin, hub) =
        (Origin { peer, link: Some(link.clone()) }, HubDrain { is_replaced, is_relay: is_relay.clone() });
    deliver(Arrival { origin, target, stream: channel.into(), hub });
    let hub_draining = incoming.link.peer_draining.clone();
    if pump.is_wanted() {
        incoming
            .accept_with(pump, async move { tokio::join!(is_relay.notified(), hub_draining.cancelled()).0 });
    }
    Ok(())
}
