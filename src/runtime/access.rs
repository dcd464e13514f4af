//! Applies revocations and admissions as soon as their files or objects change, whatever becomes of the reload.

use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::Running;
use super::gateway::blocking;
use super::plan::AcceptTarget;
use super::sockets::OnAccept;
use crate::access::{Access, AccessStatus, AuditEvent, Entries, Files, Follower, Store};
use crate::cluster_state::Followed;
use crate::config::{Action, Config, Location, Subject};
use crate::files::{self, Stamp};
use crate::keys::Keys;
use crate::link::Deliver;

const INTERVAL: Duration = Duration::from_millis(100);
/// A site that linked before it had read the state would turn away callers that another replica could serve.
const FIRST_READ_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct AccessState {
    /// Held during I/O, so never taken on the runtime. A reload holds it while it commits, so that neither undoes the
    /// other's work.
    pub follower: Mutex<Follower>,
    published: Mutex<(Arc<Access>, AccessStatus)>,
    /// As of the last refresh.
    location: Mutex<Option<Location>>,
    pub cluster: Option<Arc<Followed>>,
    _watching: Option<AbortOnDropHandle<()>>,
}

impl AccessState {
    /// Starts to follow the state in the cluster, if the configuration has it there.
    pub async fn start(config: &Config) -> Self {
        let Some(cluster) = state_name(config).map(Followed::new) else { return Self::default() };
        let watching = AbortOnDropHandle::new(tokio::spawn(cluster.clone().follow()));
        let has_read = async {
            while !cluster.has_read_access() {
                tokio::time::sleep(INTERVAL).await;
            }
        };
        let _ = tokio::time::timeout(FIRST_READ_PATIENCE, has_read).await;
        Self { cluster: Some(cluster), _watching: Some(watching), ..Self::default() }
    }

    pub fn current(&self) -> Arc<Access> {
        self.published.lock().0.clone()
    }

    /// Whether the gateway knows who is revoked.
    pub fn is_ready(&self) -> bool {
        self.published.lock().0.is_known
    }

    pub fn status(&self) -> AccessStatus {
        let mut status = self.published.lock().1.clone();
        status.problems.extend(self.cluster.iter().flat_map(|cluster| cluster.problems()));
        status
    }

    /// Reads the store. `path`, `config` and `keys` are those in force, and `enforce` is given the result.
    pub fn refresh(
        &self,
        follower: &mut Follower,
        (path, config, keys): (&Path, &Config, &Keys),
        enforce: impl FnOnce(&Arc<Access>),
    ) {
        let mut location = Location::of(config, path);
        let valid = Entries::new(config.access.clone(), location.controllers.clone());
        // `revoke` goes by the file as it is now, which may be ahead of a reload that fails.
        if let Ok(latest) = Location::read(path) {
            location.access_file = latest.access_file.filter(|file| file.exists()).or(location.access_file);
            location.controllers = latest.controllers.into_iter().chain(location.controllers).collect();
        }
        match &self.cluster {
            Some(cluster) => {
                cluster.with_journal(&location, |it| self.read(it, follower, valid, keys, enforce))
            }
            None => self.read(&Files(&location), follower, valid, keys, enforce),
        }
        *self.location.lock() = Some(location);
    }

    fn read(
        &self,
        store: &dyn Store,
        follower: &mut Follower,
        valid: Entries,
        keys: &Keys,
        enforce: impl FnOnce(&Arc<Access>),
    ) {
        follower.refresh(store, valid, |follower, events| {
            enforce(&follower.access);
            // Made here, so that no scrape has to.
            follower.access.digest();
            *self.published.lock() = (follower.access.clone(), follower.status.clone());
            events.iter().for_each(|event| audit(event, &follower.access));
            for change in
                keys.changes().iter().filter(|it| follower.mark_logged(format!("{} {}", it.at, it.kid)))
            {
                let (key, kid, by, at) = (change.key, &change.kid, &change.by, &change.at);
                tracing::info!(target: "audit", key, kid, by, at, "key {}", change.action());
            }
        });
        self.published.lock().1 = follower.status.clone();
    }

    fn stamps(&self) -> (Vec<Stamp>, Option<u64>) {
        let Some(location) = self.location.lock().clone() else { return Default::default() };
        let store = Files(&location);
        let files = [&*location.path, store.target(), &store.memory_path()].map(files::stamp);
        (files.into(), self.cluster.as_ref().map(|cluster| cluster.access_changes()))
    }
}

pub fn state_name(config: &Config) -> Option<&str> {
    config.kubernetes.as_ref()?.state.as_deref()
}

/// Until the revocations are known, hangs up on every caller but the admin listener's. Any answer could be a wrong one.
pub fn guard_sockets(running: &Arc<Running>, on_accept: OnAccept) -> OnAccept {
    let running = Arc::downgrade(running);
    Arc::new(move |configured, accepted| {
        let is_admin = |running: &Running| {
            running
                .current()
                .listeners
                .get(&configured)
                .is_some_and(|it| matches!(it.target, AcceptTarget::Admin))
        };
        if running.upgrade().is_some_and(|running| running.access.is_ready() || is_admin(&running)) {
            on_accept(configured, accepted);
        }
    })
}

/// As [`guard_sockets`], for callers that come through a hub.
pub fn guard_links(running: Weak<Running>, on_arrival: Deliver) -> Deliver {
    Arc::new(move |arrival| {
        if running.upgrade().is_some_and(|running| running.access.is_ready()) {
            on_arrival(arrival);
        }
    })
}

impl Running {
    pub(super) fn refresh_access(&self, follower: &mut Follower) {
        let generation = self.current();
        let in_force = (&*self.path, &*generation.config, &*generation.keys);
        self.access.refresh(follower, in_force, |access| generation.apply_access(access));
    }
}

/// Runs for as long as the gateway exists, through its drain too.
pub async fn follow(gateway: Weak<Running>) {
    let (mut applied, mut was_due_last_tick) = (Default::default(), false);
    while let Some(running) = gateway.upgrade() {
        (applied, was_due_last_tick) = blocking(move || {
            let (stamps, mut follower) = (running.access.stamps(), running.access.follower.lock());
            let is_due = stamps != applied || follower.has_new_moves();
            // A file that has just changed may still be half written.
            if !(is_due && was_due_last_tick) {
                return (applied, is_due);
            }
            running.refresh_access(&mut follower);
            (stamps, false)
        })
        .await;
        tokio::time::sleep(INTERVAL).await;
    }
}

fn audit(AuditEvent { action, subject, by, at }: &AuditEvent, access: &Access) {
    let (id, user, controller) = match subject {
        Subject::Id { id } => (Some(id), None, None),
        Subject::User { user, controller } => (None, Some(user.clone()), Some(access.name_of(*controller))),
    };
    let admission = access.standing(subject).admitted.pop();
    let user = user.or_else(|| Some(admission.as_ref()?.user.clone()));
    let (offer, label) = admission.map(|entry| (entry.offer.to_string(), entry.label)).unzip();
    let label = label.flatten();
    match action {
        Action::Lifted => tracing::warn!(target: "audit", id, user, controller, by, at, "revocation lifted"),
        _ => tracing::info!(target: "audit", id, user, controller, offer, label, by, at, "{action}"),
    }
}
