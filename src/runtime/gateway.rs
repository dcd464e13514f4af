//! Starting and reloading: plan, bind, commit.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::SystemTime;

use parking_lot::{Mutex, RwLock};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::task::JoinError;

use super::access::{self, AccessState};
use super::credentials::{self, CredentialFiles};
use super::generation::{Generation, ProcessState};
use super::plan::{Plan, ProcessLimits};
use super::sockets::{OnAccept, Sockets};
use super::{ApplyError, accept};
use crate::config::{self, Config};
use crate::keys::Keys;
use crate::net::{Forwards, SlotTable};
use crate::status::{ReloadStatus, Status, StatusProvider};

/// A running gateway. Dropping it stops its listeners; [`Gateway::drain`] stops it gently.
pub struct Gateway(pub(super) Arc<Running>);

impl Gateway {
    pub async fn start(path: &Path) -> Result<Self, ApplyError> {
        let (path, sockets) = (path.to_owned(), Sockets::default());
        let file = path.clone();
        let plan = blocking(move || {
            let (config, keys) = load(&file)?;
            Plan::new(
                None,
                config,
                keys,
                &ProcessLimits { open_files: raise_open_file_limit(), bound: Vec::new() },
            )
        })
        .await?;
        let access = AccessState::start(&plan.config).await;
        let opened = sockets.open(&plan).await?;
        let running = blocking(move || {
            Arc::new_cyclic(|running| {
                let process = ProcessState {
                    proxy: Arc::default(),
                    on_arrival: access::guard_links(running.clone(), accept::from_links(running.clone())),
                    on_import: accept::from_pod_ports(running.clone()),
                    has_been_ready: AtomicBool::new(false),
                    connections: SlotTable::default(),
                    forwards: Forwards::default(),
                };
                access.refresh(&mut access.follower.lock(), (&path, &plan.config, &plan.keys), |_| {});
                Running {
                    path,
                    started: SystemTime::now(),
                    current: RwLock::new(Generation::commit(plan, None, &process, &access.current())),
                    credential_files: CredentialFiles::new(access.cluster.clone()),
                    access,
                    process,
                    sockets,
                    changing: Arc::default(),
                    reloads: Mutex::default(),
                    is_draining: AtomicBool::new(false),
                }
            })
        })
        .await;
        running.sockets.serve(opened, &running.current(), &on_accept(&running));
        tokio::spawn(credentials::follow(Arc::downgrade(&running)));
        tokio::spawn(access::follow(Arc::downgrade(&running)));
        Ok(Self(running))
    }

    /// Applies the files as they are now, wholly or not at all.
    pub async fn reload(&self) -> Result<(), ApplyError> {
        let outcome = self.apply().await;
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

    pub(super) async fn apply(&self) -> Result<(), ApplyError> {
        let changing = self.0.changing.clone().lock_owned().await;
        let running = self.0.clone();
        let Some(plan) = blocking(move || plan_reload(&running)).await? else { return Ok(()) };
        let (running, on_accept) = (self.0.clone(), on_accept(&self.0));
        let opened = running.sockets.open(&plan).await;
        let opened = opened.inspect_err(|_| running.sockets.resume(&running.current(), &on_accept))?;
        blocking(move || {
            // Held here, because this runs to its end even if the reload is dropped for a drain.
            let _changing = changing;
            let mut follower = running.access.follower.lock();
            // The files may hold a revocation that belongs with the new configuration.
            let enforce = |access: &_| running.current().apply_access(access);
            running.access.refresh(&mut follower, (&running.path, &plan.config, &plan.keys), enforce);
            let new = Generation::commit(plan, Some(&running.current()), &running.process, &follower.access);
            *running.current.write() = new.clone();
            running.sockets.serve(opened, &new, &on_accept);
        })
        .await;
        Ok(())
    }
}

fn on_accept(running: &Arc<Running>) -> OnAccept {
    access::guard_sockets(running, accept::from_sockets(running))
}

/// Reads the files. `None` if they say what is already in force.
fn plan_reload(running: &Running) -> Result<Option<Plan>, ApplyError> {
    let old = running.current();
    // An empty file is a valid configuration, but far more often a copy that went wrong.
    if std::fs::metadata(&running.path).is_ok_and(|file| file.len() == 0) {
        return Err(ApplyError::Emptied);
    }
    let (config, keys) = load(&running.path)?;
    if access::state_name(&config) != access::state_name(&old.config) {
        return Err(ApplyError::OtherState);
    }
    if config == *old.config && keys == *old.keys {
        return Ok(None);
    }
    let process = ProcessLimits { open_files: raise_open_file_limit(), bound: running.sockets.configured() };
    Plan::new(Some(&old), config, keys, &process).map(Some)
}

/// For whatever touches a file, the system's roots included: a file system that hangs must stop no traffic.
pub(super) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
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

/// Returns the limit that is then in force.
fn raise_open_file_limit() -> usize {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // Where this is not allowed, the old limit stays and the warning says what follows from it.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

pub struct Running {
    pub path: PathBuf,
    pub started: SystemTime,
    pub process: ProcessState,
    pub current: RwLock<Arc<Generation>>,
    pub access: AccessState,
    pub sockets: Sockets,
    /// Held for the whole of a reload or a drain.
    pub changing: Arc<tokio::sync::Mutex<()>>,
    pub reloads: Mutex<ReloadStatus>,
    pub credential_files: CredentialFiles,
    pub is_draining: AtomicBool,
}

impl Running {
    pub fn current(&self) -> Arc<Generation> {
        self.current.read().clone()
    }
}
