//! Keeps the records of credentials and their files in step, away from the tasks that carry traffic.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use crate::clock::unix_seconds;
use crate::cluster_state::Followed;
use crate::credentials::{History, List, Record, issued};
use crate::status::StatusProvider;

const INTERVAL: Duration = Duration::from_millis(500);
/// A folder that changed this lately may change again with the same time, or hold a file half copied.
const SETTLED_AFTER: Duration = Duration::from_secs(2);
/// A file system that hangs must not hold up the exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// What [`CredentialFiles`] needs of the running gateway.
pub trait CredentialSource: StatusProvider + 'static {
    fn files(&self) -> &CredentialFiles;
    /// A link uses its invitation for as long as it is up.
    fn linked_invitations(&self) -> Vec<Record>;
}

#[derive(Default)]
pub struct CredentialFiles {
    /// Held during I/O, so never taken on the runtime.
    progress: Mutex<Progress>,
    issued: Mutex<Arc<issued::Contents>>,
    history_warning: Mutex<Option<String>>,
    /// Takes the place of the file in `state_dir`.
    cluster: Option<Arc<Followed>>,
    in_cluster: Mutex<Arc<issued::Contents>>,
}

#[derive(Default)]
struct Progress {
    state_dir: Option<PathBuf>,
    issued_dir: Option<(PathBuf, Option<SystemTime>)>,
    cluster_changes: u64,
}

/// Runs for as long as the gateway exists.
pub async fn follow(gateway: Weak<impl CredentialSource>) {
    while let Some(gateway) = gateway.upgrade() {
        let _ = tokio::task::spawn_blocking(move || synchronise(&*gateway, false)).await;
        tokio::time::sleep(INTERVAL).await;
    }
}

pub async fn flush(gateway: Arc<impl CredentialSource>) {
    let cluster = gateway.files().cluster.clone();
    let flushed = async {
        let _ = tokio::task::spawn_blocking(move || synchronise(&*gateway, true)).await;
        if let Some(cluster) = cluster {
            cluster.write().await;
        }
    };
    if tokio::time::timeout(FLUSH_TIMEOUT, flushed).await.is_err() {
        tracing::warn!(
            "state_dir or the API server is slow, so the latest uses of credentials may not be saved"
        );
    }
}

/// Reads no file.
pub fn list(gateway: &impl CredentialSource) -> List {
    let files = gateway.files();
    let stored = [&files.in_cluster, &files.issued].map(|contents| contents.lock().clone());
    let records = stored.iter().flat_map(|it| it.records.iter().cloned()).chain(gateway.history().records());
    let warnings =
        stored.iter().flat_map(|it| it.warnings.clone()).chain(files.history_warning.lock().clone());
    List::new(Some(&gateway.access()), records, warnings.collect())
}

fn synchronise(gateway: &impl CredentialSource, is_last: bool) {
    let (files, history) = (gateway.files(), gateway.history());
    let mut progress = files.progress.lock();
    let (config, now) = (gateway.config(), unix_seconds(SystemTime::now()));
    if progress.state_dir.as_ref() != Some(&config.state_dir) {
        progress.state_dir = Some(config.state_dir.clone());
        files.restore(history, &config.state_dir);
    }
    gateway.linked_invitations().into_iter().for_each(|record| history.note_used(record, now));
    let is_due = is_last || history.is_save_due(now);
    if let Some(cluster) = &files.cluster {
        if is_due && let Some(records) = history.take_unsaved() {
            cluster.add_records(records, is_last);
        }
        if let Some(contents) = cluster.new_records(&mut progress.cluster_changes) {
            history.learn_offer_urls(&contents.records);
            *files.in_cluster.lock() = Arc::new(contents);
        }
    } else if is_due && let Err(error) = history.save(&config.state_dir, now) {
        let path = History::path(&config.state_dir);
        files.warn(format!("cannot write {}: {error}; a restart will forget the last uses", path.display()));
    }
    if !is_last {
        files.read_issued(history, &config.issued_dir, &mut progress);
    }
}

impl CredentialFiles {
    pub fn new(cluster: Option<Arc<Followed>>) -> Self {
        Self { cluster, ..Self::default() }
    }

    fn restore(&self, history: &History, state_dir: &Path) {
        match History::read(state_dir) {
            Ok(records) => history.restore(records),
            Err(problem) => {
                // The next save would replace it.
                let path = History::path(state_dir);
                let kept = path.with_extension("json.unread");
                self.warn(match std::fs::rename(&path, &kept) {
                    Ok(()) => {
                        format!("{problem}. It is now {}, and the history starts again", kept.display())
                    }
                    Err(_) => problem,
                });
            }
        }
    }

    fn warn(&self, warning: String) {
        if self.history_warning.lock().replace(warning.clone()).as_ref() != Some(&warning) {
            tracing::warn!("{warning}");
        }
    }

    fn read_issued(&self, history: &History, dir: &Path, progress: &mut Progress) {
        let modified = std::fs::metadata(dir).and_then(|dir| dir.modified()).ok();
        let stamp = Some((dir.to_owned(), modified));
        if progress.issued_dir == stamp {
            return;
        }
        let is_recent = modified.and_then(|time| time.elapsed().ok()).is_some_and(|age| age < SETTLED_AFTER);
        progress.issued_dir = stamp.filter(|_| !is_recent);
        let contents = Arc::new(issued::read(dir));
        history.learn_offer_urls(&contents.records);
        let before = std::mem::replace(&mut *self.issued.lock(), contents.clone());
        for warning in contents.warnings.iter().filter(|warning| !before.warnings.contains(warning)) {
            tracing::warn!("{warning}");
        }
    }
}
