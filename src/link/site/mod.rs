//! The private end of links: one for each address of a hub, as DNS has them.

mod connection;
mod diagnosis;
mod dial;
mod verify;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

pub use self::diagnosis::{Diagnosis, diagnose};
use self::dial::{DialError, Dialer};
pub use self::verify::client_config;
use super::meter::LinkCounters;
use super::session::LinkConnection;
use super::{HubAddressStatus, LinkStatus};
use crate::config::{self, Name};
use crate::controller::upstream::{LookupError, Resolver};
use crate::net::{HostPort, Stream};
use crate::telemetry::Refusals;

/// How long a stopping site waits for its last bytes to reach the hub.
const FLUSH: Duration = Duration::from_secs(1);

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
    is_replaced: bool,
    is_relay: oneshot::Sender<()>,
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

/// The links of one `[links.*]` table. Dropping it ends them.
pub struct Site {
    shared: Arc<Shared>,
    _stop: DropGuard,
}

struct Shared {
    dialer: Dialer,
    refusals: Refusals,
    deliver: Arc<dyn Fn(Arrival) + Send + Sync>,
    counters: Arc<LinkCounters>,
    state: Mutex<State>,
    draining: AtomicBool,
    is_closed: AtomicBool,
    /// Tells every link that its notice, or the set of wanted addresses, may have changed.
    changes: watch::Sender<()>,
    stopped: CancellationToken,
}

#[derive(Default)]
struct State {
    /// What each of the invitation's hubs stands for, or why its name stands for nothing.
    wanted: BTreeMap<HostPort, Result<Vec<HostPort>, Option<String>>>,
    /// By the address that is dialled, so names that share an IP share its link.
    addresses: BTreeMap<HostPort, HubAddress>,
}

struct HubAddress {
    hub: HostPort,
    session: Option<Arc<LinkConnection>>,
    error: Option<String>,
}

impl Site {
    /// `tls` is [`client_config`] of the invitation's CA.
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
        let shared = Arc::new(Shared {
            dialer: Dialer::new(link, tls, resolver),
            refusals,
            deliver,
            counters: Arc::default(),
            state: Mutex::default(),
            draining: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            changes: watch::Sender::default(),
            stopped: CancellationToken::new(),
        });
        for hub in &shared.dialer.link.invitation.hubs {
            shared.spawn(shared.clone().follow(hub.clone()));
        }
        Self { _stop: shared.stopped.clone().drop_guard(), shared }
    }

    /// Asks hubs to prefer the site's other replicas. Where there is none, callers still arrive:
    /// those that are already here may need a new connection for a discharge.
    pub fn drain(&self) {
        self.shared.draining.store(true, Relaxed);
        self.shared.changes.send_replace(());
    }

    /// Declines every new caller, as a closed socket would, so that none is accepted and then cut off.
    pub fn close(&self) {
        self.shared.is_closed.store(true, Relaxed);
    }

    /// Waits a moment for what closed streams still hold, such as close frames, to reach the hub.
    pub async fn flush(&self) {
        let is_busy = || self.shared.state.lock().sessions().any(|(_, session)| session.open_streams() > 0);
        let idle = async {
            while is_busy() {
                sleep(FLUSH / 100).await;
            }
        };
        let _ = timeout(FLUSH, idle).await;
    }

    pub fn status(&self) -> LinkStatus {
        let (link, state) = (&self.shared.dialer.link, self.shared.state.lock());
        let addresses = state.addresses.iter().map(|(address, addresses)| HubAddressStatus {
            hub: addresses.hub.clone(),
            address: address.clone(),
            session: addresses.session.as_ref().map(|session| session.status()),
            error: addresses.error.clone(),
        });
        let unresolved = state.wanted.iter().filter_map(|(hub, addresses)| {
            let error = addresses.as_ref().err()?.clone();
            Some(HubAddressStatus { hub: hub.clone(), address: hub.clone(), session: None, error })
        });
        LinkStatus {
            name: link.name.to_string(),
            site: link.invitation.site.to_string(),
            hubs: addresses.chain(unresolved).collect(),
            totals: self.shared.counters.totals(),
        }
    }
}

impl Shared {
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.stopped.clone().run_until_cancelled_owned(task));
    }

    async fn follow(self: Arc<Self>, hub: HostPort) {
        let Some(name) = self.dialer.name_to_resolve(&hub) else {
            return self.want(&hub, Ok(vec![hub.clone()]));
        };
        let mut answers = self.dialer.resolver.watch(name);
        loop {
            let answer = answers.borrow_and_update().clone();
            let addresses = match dial::dialable(&answer.addresses) {
                Ok(ips) => Ok(ips.into_iter().map(|ip| SocketAddr::new(ip, hub.port).into()).collect()),
                Err(_) if answer.is_pending() => Err(None),
                Err(_) => {
                    let error = answer.error.unwrap_or(LookupError::NoSuchName);
                    Err(Some(DialError::Dns(hub.host.clone(), error).to_string()))
                }
            };
            self.want(&hub, addresses);
            if answers.changed().await.is_err() {
                return;
            }
        }
    }

    fn want(self: &Arc<Self>, hub: &HostPort, addresses: Result<Vec<HostPort>, Option<String>>) {
        let mut state = self.state.lock();
        for address in addresses.iter().flatten() {
            state.addresses.entry(address.clone()).or_insert_with(|| {
                self.spawn(connection::keep(self.clone(), hub.clone(), address.clone()));
                HubAddress { hub: hub.clone(), session: None, error: None }
            });
        }
        state.wanted.insert(hub.clone(), addresses);
        self.changes.send_replace(());
    }
}

impl State {
    fn is_wanted(&self, address: &HostPort) -> bool {
        self.wanted.values().flatten().any(|addresses| addresses.contains(address))
    }

    fn sessions(&self) -> impl Iterator<Item = (&HostPort, &Arc<LinkConnection>)> {
        self.addresses.iter().filter_map(|(address, addresses)| Some((address, addresses.session.as_ref()?)))
    }
}
