//! The state that the listeners, reloads, the drain and the admin routes share.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::SystemTime;

use parking_lot::{Mutex, RwLock};

use super::access::AccessState;
use super::credentials::CredentialFiles;
use super::generation::{Generation, ProcessState};
use super::sockets::Sockets;
use crate::status::ReloadStatus;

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
