//! The IPs of a list of hosts, as DNS changes them.

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::watch;

use super::dns::{Resolution, Resolver};
use crate::net::Host;

/// The names are looked up for as long as this, or a clone of it, lives.
#[derive(Clone, Default)]
pub struct Follower(Vec<watch::Receiver<Resolution>>);

impl Follower {
    pub fn new(resolver: &Resolver, hosts: impl IntoIterator<Item = Host>) -> Self {
        Self(hosts.into_iter().map(|host| resolver.watch_host(&host)).collect())
    }

    /// One for each host, in their order.
    pub fn latest(&mut self) -> Vec<Resolution> {
        self.0.iter_mut().map(|host| host.borrow_and_update().clone()).collect()
    }

    /// Waits for an answer that this follower has not seen. With no names, that is for ever.
    pub async fn changed(&mut self) {
        let mut changes: FuturesUnordered<_> = self.0.iter_mut().map(watch::Receiver::changed).collect();
        while let Some(change) = changes.next().await {
            if change.is_ok() {
                return;
            }
        }
        std::future::pending().await
    }
}
