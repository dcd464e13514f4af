//! Reloads when a file changes.
//!
//! Looking at the files by their paths works on every file system, and sees through the symbolic links
//! that Kubernetes swaps. Change notifications do neither.

use std::path::PathBuf;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::gateway::{Gateway, blocking};
use crate::config::Config;
use crate::files::{self, Stamp};

const INTERVAL: Duration = Duration::from_millis(250);
/// A reload can fail for reasons outside the watched files: a port in use, or a file yet to arrive.
const RETRY: Duration = Duration::from_secs(2);

type Stamps = Vec<(Stamp, PathBuf)>;

impl Gateway {
    /// Never returns.
    pub async fn follow_files(&self) {
        // The files may have changed since they were first read.
        let mut applied = None;
        let (mut seen, mut next_retry) = (self.stamps().await, Instant::now());
        loop {
            sleep(INTERVAL).await;
            let before = std::mem::replace(&mut seen, self.stamps().await);
            if before != seen {
                // Someone may still be writing.
                continue;
            }
            let is_changed = applied.as_ref().is_some_and(|applied| *applied != seen);
            let error = self.0.reloads.lock().error.clone();
            if is_changed || applied.is_none() || error.is_some() && Instant::now() >= next_retry {
                (applied, next_retry) = (Some(seen.clone()), Instant::now() + RETRY);
                let outcome = self.apply().await;
                if is_changed || outcome.as_ref().err().map(ToString::to_string) != error {
                    self.0.record_reload(&outcome);
                }
            }
        }
    }

    async fn stamps(&self) -> Stamps {
        let config = self.0.current().config.clone();
        blocking(move || stamps(&config)).await
    }
}

fn stamps(config: &Config) -> Stamps {
    let keys = std::fs::read_dir(&config.keys_dir).into_iter().flatten().flatten();
    let mut paths: Vec<PathBuf> =
        keys.map(|entry| entry.path()).chain(config.files.iter().cloned()).collect();
    paths.sort();
    paths.into_iter().map(|path| (files::stamp(&path), path)).collect()
}
