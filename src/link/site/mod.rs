//! The private end of links: one for each address of a hub, as DNS has them.

mod arrival;
mod connection;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustls::ClientConfig;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

pub use self::arrival::{Arrival, HubDrain};
use self::connection::HubLinks;
use super::client::LinkClient;
use super::session::Roles;
use super::status::LinkStatus;
use crate::config;
use crate::dial::{Peers, Resolver};
use crate::telemetry::Refusals;

/// How long a stopping site waits for its last bytes to reach the hub.
const FLUSH: Duration = Duration::from_secs(1);

/// The links of one `[links.*]` table. Dropping it ends them.
pub struct Site {
    links: Arc<HubLinks>,
    _task: AbortOnDropHandle<()>,
}

impl Site {
    /// `tls` is [`super::client_config`] of the invitation's CA.
    ///
    /// `deliver` must not block. If it drops a stream before it returns, the hub is told that the
    /// caller was declined, and tries the site's other replicas.
    pub fn start(
        link: Arc<config::Link>,
        tls: Arc<ClientConfig>,
        resolver: Resolver,
        refusals: Refusals,
        deliver: Arc<dyn Fn(Arrival) + Send + Sync>,
    ) -> Self {
        let (hubs, client) =
            (link.invitation.addresses.clone(), LinkClient::new(link, tls, &resolver, Roles::HUB));
        let links = Arc::new(HubLinks {
            client,
            peers: Peers::new(),
            refusals,
            deliver,
            counters: Arc::default(),
            draining: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            targets: None.into(),
        });
        let task = tokio::spawn(Peers::keep(links.clone(), links.client.dialer.clone(), hubs));
        Self { links, _task: AbortOnDropHandle::new(task) }
    }

    /// Tells hubs what this site serves over the link, so that they can report a port that leads nowhere.
    pub fn set_targets(&self, targets: BTreeSet<String>) {
        *self.links.targets.lock() = Some(targets);
        self.links.peers.notify();
    }

    /// Asks hubs to prefer the site's other replicas. Where there is none, callers still arrive:
    /// those that are already here may need a new connection for a discharge.
    pub fn drain(&self) {
        self.links.draining.store(true, Relaxed);
        self.links.peers.notify();
    }

    /// Declines every new caller, as a closed socket would, so that none is accepted and then cut off.
    pub fn close(&self) {
        self.links.is_closed.store(true, Relaxed);
    }

    /// Waits a moment for what closed streams still hold, such as close frames, to reach the hub.
    pub async fn flush(&self) {
        let is_busy = || self.links.peers.any(|_, session| session.open_streams() > 0);
        let idle = async {
            while is_busy() {
                sleep(FLUSH / 100).await;
            }
        };
        let _ = timeout(FLUSH, idle).await;
    }

    pub fn status(&self) -> LinkStatus {
        let HubLinks { client, peers, counters, .. } = &*self.links;
        LinkStatus {
            name: client.link.name.to_string(),
            site: client.link.invitation.name.to_string(),
            hubs: client.statuses(peers, |session| session.status()),
            totals: counters.totals(),
        }
    }
}
