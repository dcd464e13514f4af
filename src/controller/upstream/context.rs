//! Where a controller is, how it is dialled, and what its background tasks share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio::sync::{Notify, watch};

use super::learned::{Cache, Learned};
use crate::config::{self, CaCert, Controller, Name, Space};
use crate::dial::{self, Dialer, Failure, Pace, Resolver, Route};
use crate::juju::ControllerUuid;
use crate::keys::tls;
use crate::net::{HostPort, HttpProxy, Networks, Stream, Tls};

/// For a hurried caller. Leaves the last attempt some time inside a consumer's two seconds.
pub const PACE: Pace = Pace::AllBy(Duration::from_millis(1200));
/// How soon a cache that could not be written is tried again, or a new `state_dir` is filled.
const CACHE_RETRY: Duration = Duration::from_secs(60);

/// All that is needed to dial a controller.
#[derive(Clone, Debug)]
pub struct Destination {
    pub name: Name,
    pub uuid: ControllerUuid,
    pub addresses: Vec<HostPort>,
    pub ca_cert: CaCert,
    pub proxy: Option<HttpProxy>,
    pub spaces: Vec<Space>,
    pub subnets: Networks,
}

impl From<&Controller> for Destination {
    fn from(controller: &Controller) -> Self {
        let Controller { name, uuid, addresses, ca_cert, proxy, spaces, subnets, .. } = controller.clone();
        Self { name, uuid, addresses, ca_cert, proxy, spaces, subnets }
    }
}

/// A dialer that verifies the controller's certificate. Each `limit` is for one stage.
#[derive(Clone)]
pub struct TlsDialer {
    pub tcp: Dialer,
    pub tls: Arc<ClientConfig>,
    pub ca: CaCert,
}

impl TlsDialer {
    pub async fn dial(&self, route: &Route, limit: Duration) -> Result<Tls, Failure> {
        self.shake_hands(self.tcp.connect(&route.target, limit).await?, route, limit).await
    }

    pub async fn shake_hands(&self, stream: Stream, route: &Route, limit: Duration) -> Result<Tls, Failure> {
        dial::tls(stream, self.tls.clone(), tls::server_name(&self.ca, &route.host.host), limit).await
    }
}

/// Everything that a reload can change.
pub struct Settings {
    pub controller: Arc<Destination>,
    pub health: config::Health,
    pub resolver: Resolver,
    pub dialer: TlsDialer,
    pub cache: Cache,
}

impl Settings {
    /// The round trips of a dial and one exchange.
    pub fn fresh_trips(&self) -> u32 {
        if self.controller.proxy.is_some() { 4 } else { 3 }
    }
}

pub struct Context {
    settings: Mutex<Arc<Settings>>,
    pub learned: watch::Sender<Learned>,
    /// The cache of the current controller has been read.
    is_cache_loaded: AtomicBool,
    pub cache_warning: Mutex<Option<String>>,
    /// A name, the learned addresses or some address's health has changed.
    pub changed: Notify,
    /// The address set has caught up with that.
    pub refreshed: Notify,
    pub counters: Counters,
}

#[derive(Default)]
pub struct Counters {
    pub opened: AtomicU64,
    pub opened_warm: AtomicU64,
    pub failovers: AtomicU64,
    pub unreachable: AtomicU64,
    pub checks: AtomicU64,
    pub failed_checks: AtomicU64,
    pub health_changes: AtomicU64,
}

impl Context {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings: Mutex::new(Arc::new(settings)),
            learned: watch::Sender::default(),
            is_cache_loaded: AtomicBool::new(false),
            cache_warning: Mutex::default(),
            changed: Notify::new(),
            refreshed: Notify::new(),
            counters: Counters::default(),
        }
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.lock().clone()
    }

    /// `from` is who said it, in case a reload has just put another controller under this name.
    pub fn learn(&self, from: ControllerUuid, update: impl FnOnce(&mut Learned)) {
        self.learned.send_if_modified(|learned| {
            let (controller, before) = (self.settings().controller.clone(), learned.clone());
            if controller.uuid == from {
                update(learned);
            }
            if *learned != before {
                let addresses = learned.addresses().join(" ");
                tracing::info!(
                    controller = &*controller.name,
                    addresses,
                    "learned the controller's addresses"
                );
                self.changed.notify_one();
            }
            *learned != before
        });
    }

    /// Forgets what was learned if the settings are for another controller.
    pub fn apply(&self, new: Arc<Settings>) {
        // Under the lock of `learned`, so that one controller's addresses are never saved as another's.
        self.learned.send_if_modified(|learned| {
            let uuid = new.controller.uuid;
            let is_other = std::mem::replace(&mut *self.settings.lock(), new).controller.uuid != uuid;
            if is_other {
                *learned = Learned::default();
                self.is_cache_loaded.store(false, Relaxed);
            }
            is_other
        });
    }

    pub fn is_cache_loaded(&self) -> bool {
        self.is_cache_loaded.load(Relaxed)
    }

    /// Takes the cached addresses, unless the controller itself has been quicker.
    async fn load_cache(&self) {
        let settings = self.settings();
        let (uuid, cache) = (settings.controller.uuid, settings.cache.clone());
        let loaded = tokio::task::spawn_blocking(move || cache.load()).await.unwrap_or(Ok(None));
        self.note_cache(loaded.as_ref().err().map(ToString::to_string));
        self.learned.send_modify(|learned| {
            if self.settings().controller.uuid == uuid {
                if *learned == Learned::default() {
                    *learned = loaded.ok().flatten().unwrap_or_default();
                }
                self.is_cache_loaded.store(true, Relaxed);
            }
        });
        self.changed.notify_one();
    }

    /// Reads the cache, then saves the learned addresses whenever they differ from what is on disk.
    pub async fn keep_cache(self: Arc<Self>) {
        let mut changes = self.learned.subscribe();
        loop {
            let loaded = {
                let learned = changes.borrow_and_update();
                self.is_cache_loaded().then(|| (learned.clone(), self.settings().cache.clone()))
            };
            let Some((learned, cache)) = loaded else {
                self.load_cache().await;
                continue;
            };
            if learned != Learned::default() {
                let saved = tokio::task::spawn_blocking(move || cache.save(&learned)).await;
                self.note_cache(saved.ok().and_then(Result::err).map(|error| error.to_string()));
            }
            let _ = tokio::time::timeout(CACHE_RETRY, changes.changed()).await;
        }
    }

    fn note_cache(&self, warning: Option<String>) {
        let before = std::mem::replace(&mut *self.cache_warning.lock(), warning.clone());
        if let (None, Some(warning)) = (before, warning) {
            tracing::warn!(controller = &*self.settings().controller.name, "{warning}");
        }
    }
}
