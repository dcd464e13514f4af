//! Follows the targets' names, and checks each of their addresses.

use std::collections::BTreeMap;
use std::future::pending;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::dial;
use super::pool::Pool;
use crate::config::Health;
use crate::controller::upstream::{Resolution, Resolver, jittered};
use crate::net::{Host, HostPort};

/// The work ends when this is dropped.
pub struct Checks {
    pub resolver: Resolver,
    is_resolved: watch::Receiver<bool>,
    _task: AbortOnDropHandle<()>,
}

/// A configured target and its addresses. For an IP nothing ever sends on the channel.
type Followed = (HostPort, watch::Receiver<Resolution>);

impl Checks {
    /// The pool lists the new targets before this returns.
    pub fn start(pool: &Arc<Mutex<Pool>>, targets: &[HostPort], health: Health, resolver: Resolver) -> Self {
        let follow = |target: &HostPort| match &target.host {
            Host::Name(name) => (target.clone(), resolver.watch(name)),
            Host::Ip(ip) => {
                (target.clone(), watch::channel(Resolution { addresses: vec![*ip], error: None }).1)
            }
        };
        let mut targets: Vec<Followed> = targets.iter().map(follow).collect();
        pool.lock().configure(resolutions(&mut targets));
        let (sender, is_resolved) = watch::channel(false);
        let task = tokio::spawn(supervise(pool.clone(), targets, health, sender));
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
    mut targets: Vec<Followed>,
    health: Health,
    is_resolved: watch::Sender<bool>,
) {
    let mut checkers = BTreeMap::new();
    loop {
        let resolutions = resolutions(&mut targets);
        let all_answered = !resolutions.iter().any(|(_, resolution)| resolution.is_pending());
        let listed = pool.lock().resolve(resolutions);
        is_resolved.send_replace(all_answered || !listed.is_empty());
        checkers.retain(|address, _| listed.contains(address));
        for address in listed {
            let start = || AbortOnDropHandle::new(tokio::spawn(keep_checking(pool.clone(), address, health)));
            checkers.entry(address).or_insert_with(start);
        }
        any_change(&mut targets).await;
    }
}

fn resolutions(targets: &mut [Followed]) -> Vec<(HostPort, Resolution)> {
    let resolve =
        |(target, resolution): &mut Followed| (target.clone(), resolution.borrow_and_update().clone());
    targets.iter_mut().map(resolve).collect()
}

async fn any_change(targets: &mut [Followed]) {
    let mut changes: FuturesUnordered<_> = targets.iter_mut().map(|(_, name)| name.changed()).collect();
    while let Some(change) = changes.next().await {
        if change.is_ok() {
            return;
        }
    }
    pending().await
}

async fn keep_checking(pool: Arc<Mutex<Pool>>, address: SocketAddr, health: Health) {
    loop {
        let error = dial::connect(address, health.timeout).await.err();
        pool.lock().record(address, error.map(|error| error.to_string()));
        tokio::time::sleep(jittered(health.interval)).await;
    }
}
