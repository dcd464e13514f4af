//! Wiring: start, reload and drain.

mod accept;
mod drain;
mod generation;
mod sockets;
mod status;
mod watch;
mod withdrawn;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::SystemTime;

use parking_lot::{Mutex, RwLock};
use tokio::sync::Semaphore;
use tokio::task::JoinError;
use tokio_util::task::TaskTracker;

use self::generation::Generation;
use self::sockets::Sockets;
use crate::config::{self, Config};
use crate::controller::ProxyShared;
use crate::inspect::workload::Findings;
use crate::keys::tls::TlsError;
use crate::keys::{Keys, KeysError};
use crate::net::SlotTable;
use crate::status::{ReloadStatus, Status, StatusProvider};

/// Admin connections are counted apart, so that health checks are answered when the gateway is full.
const MAX_ADMIN_CONNECTIONS: usize = 64;

/// Why a configuration cannot be put into force.
#[derive(Debug, thiserror::Error)]
pub enum ApplyError {
    #[error(transparent)]
    Config(#[from] config::ConfigError),
    #[error(transparent)]
    Keys(#[from] KeysError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("cannot listen on {address} for {role}: {cause}; {}", sockets::remedy(cause))]
    Listen { address: SocketAddr, role: String, cause: std::io::Error },
    #[error("the configuration file is empty; restore it, or stop the gateway if it is to serve nothing")]
    Emptied,
    #[error(
        "keys_dir now holds another CA, which no consumer trusts; restore the keys, or restart to use the new ones"
    )]
    OtherKeys,
}

/// A running gateway. Dropping it stops its listeners; [`Gateway::drain`] stops it gently.
pub struct Gateway(Arc<Running>);

struct Running {
    path: PathBuf,
    started: SystemTime,
    process: Arc<ProcessState>,
    current: RwLock<Arc<Generation>>,
    sockets: Sockets,
    /// Held for the whole of a reload or a drain.
    changing: Arc<tokio::sync::Mutex<()>>,
    reloads: Mutex<ReloadStatus>,
    is_draining: AtomicBool,
    connections: SlotTable,
    admin_slots: Arc<Semaphore>,
    /// Connections to services and to a hub's ports.
    forwards: TaskTracker,
}

/// What every generation shares.
struct ProcessState {
    proxy: Arc<ProxyShared>,
    findings: Findings,
    accept: accept::FromLinks,
}

impl Gateway {
    pub async fn start(path: &Path) -> Result<Self, ApplyError> {
        let process = Arc::new(ProcessState {
            proxy: Arc::default(),
            findings: Findings::default(),
            accept: Default::default(),
        });
        let (file, shared) = (path.to_owned(), process.clone());
        let first = blocking(move || {
            let (config, keys) = load(&file)?;
            Generation::prepare(config, keys, None, &shared)
        })
        .await?;
        let sockets = Sockets::default();
        let opened = sockets.open(&first.listeners).await?;
        let running = Arc::new(Running {
            path: path.to_owned(),
            started: SystemTime::now(),
            process,
            current: RwLock::new(Arc::new(first)),
            sockets,
            changing: Arc::default(),
            reloads: Mutex::default(),
            is_draining: AtomicBool::new(false),
            connections: SlotTable::default(),
            admin_slots: Arc::new(Semaphore::new(MAX_ADMIN_CONNECTIONS)),
            forwards: TaskTracker::new(),
        });
        running.process.accept.deliver_to(&running);
        running.current().log_warnings(None);
        running.sockets.serve(opened, &running);
        Ok(Self(running))
    }

    /// Applies the files as they are now, wholly or not at all.
    pub async fn reload(&self) -> Result<(), ApplyError> {
        let outcome = self.0.apply().await;
        self.0.record_reload(&outcome);
        outcome
    }

    /// Where the controller or service of this name listens, which matters when its port is 0.
    pub fn address_of(&self, name: &str) -> Option<SocketAddr> {
        let config = self.0.config();
        let controller = config.controllers.get(name).map(|controller| &controller.entrances);
        let entrances = controller.or_else(|| config.services.get(name).map(|service| &service.entrances))?;
        self.0.sockets.bound(entrances.listen?)
    }

    pub fn status(&self) -> Status {
        self.0.status()
    }
}

impl Running {
    fn current(&self) -> Arc<Generation> {
        self.current.read().clone()
    }

    async fn apply(self: &Arc<Self>) -> Result<(), ApplyError> {
        let changing = self.changing.clone().lock_owned().await;
        let running = self.clone();
        let Some(new) = blocking(move || running.prepare()).await? else { return Ok(()) };
        let opened = self.sockets.open(&new.listeners).await;
        let opened = opened.inspect_err(|_| self.sockets.resume(self))?;

        let running = self.clone();
        blocking(move || {
            // Held here, because this runs to its end even if the reload is dropped for a drain.
            let _changing = changing;
            let old = running.current();
            new.take_over_from(&old);
            *running.current.write() = new.clone();
            new.log_warnings(Some(&old));
            running.sockets.serve(opened, &running);
        })
        .await;
        Ok(())
    }

    /// Reads the files. `None` if they say what is already in force.
    fn prepare(&self) -> Result<Option<Arc<Generation>>, ApplyError> {
        let old = self.current();
        // An empty file is a valid configuration, but far more often a copy that went wrong.
        if std::fs::metadata(&self.path).is_ok_and(|file| file.len() == 0) {
            return Err(ApplyError::Emptied);
        }
        let (config, keys) = load(&self.path)?;
        if keys.gateway_id() != old.keys.gateway_id() {
            return Err(ApplyError::OtherKeys);
        }
        if config == *old.config && keys == *old.keys {
            return Ok(None);
        }
        Ok(Some(Arc::new(Generation::prepare(config, keys, Some(&old), &self.process)?)))
    }
}

/// For whatever touches a file, the system's roots included: a file system that hangs must stop no traffic.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(JoinError::try_into_panic) {
        Ok(outcome) => outcome,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and will drop this.
        Err(Err(_)) => std::future::pending().await,
    }
}

fn load(path: &Path) -> Result<(Config, Keys), ApplyError> {
    let config = config::load(path)?;
    let keys = Keys::load(&config.keys_dir)?;
    Ok((config, keys))
}
