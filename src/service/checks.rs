//! Follows the targets' names, and checks each of their addresses.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::pool::Pool;
use crate::config::Health;
use crate::dial::{self, HostWatcher, Resolution, Resolver, jittered};
use crate::net::HostPort;

/// The work ends when this is dropped.
pub struct Checks {
    pub resolver: Resolver,
    is_resolved: watch::Receiver<bool>,
    _task: AbortOnDropHandle<()>,
}

impl Checks {
    /// The pool lists the new targets before this returns.
    pub fn start(pool: &Arc<Mutex<Pool>>, targets: &[HostPort], health: Health, resolver: Resolver) -> Self {
        let mut follower = HostWatcher::new(&resolver, targets.iter().map(|target| target.host.clone()));
        pool.lock().configure(resolutions(targets, &mut follower));
        let (sender, is_resolved) = watch::channel(false);
        let task = tokio::spawn(supervise(pool.clone(), targets.to_vec(), follower, health, sender));
        Self { resolver, is_resolved, _task: AbortOnDropHandle::new(task) }
    }

    /// Waits until there is an address to dial, or every name has had its first answer.
    pub fn resolved(&self) -> impl Future<Output = ()> + use<> {
        let mut is_resolved = self.is_resolved.clone();
        async move { drop(is_resolved.wait_for(|is_resolved| *is_resolved).await) }
    }
}

async fn supervise(
    pool: Arc<Mutex<Pool>>,
    targets: Vec<HostPort>,
    mut follower: HostWatcher,
    health: Health,
    is_resolved: watch::Sender<bool>,
) {
    let mut checkers = BTreeMap::new();
    loop {
        let resolutions = resolutions(&targets, &mut follower);
        let all_answered = !resolutions.iter().any(|(_, resolution)| resolution.is_pending());
        let listed = pool.lock().resolve(resolutions);
        is_resolved.send_replace(all_answered || !listed.is_empty());
        checkers.retain(|address, _| listed.contains(address));
        for address in listed {
            let start = || AbortOnDropHandle::new(tokio::spawn(keep_checking(pool.clone(), address, health)));
            checkers.entry(address).or_insert_with(start);
        }
        follower.changed().await;
    }
}

fn resolutions(targets: &[HostPort], follower: &mut HostWatcher) -> Vec<(HostPort, Resolution)> {
    targets.iter().cloned().zip(follower.latest()).collect()
}

async fn keep_checking(pool: Arc<Mutex<Pool>>, address: SocketAddr, health: Health) {
    loop {
        let failure = dial::tcp(address, health.timeout).await.err();
        pool.lock().record(address, failure.map(|failure| failure.detail));
        tokio::time::sleep(jittered(health.interval)).await;
    }
}
