//! Names, resolved in the background so that no connection waits for DNS.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, Record};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::backoff::Backoff;
use super::lookup::{Answer, Client, Found, LookupError, MAX_RETRY};
use super::resolv_conf::{self, FILES, ResolvConf};
use crate::files::{self, Stamp};
use crate::net::Host;

const MAX_ADDRESSES: usize = 256;
const MIN_REFRESH: Duration = Duration::from_secs(1);
/// Longer TTLs are served from the cache. Looking this often notices an edited hosts file.
const MAX_REFRESH: Duration = Duration::from_secs(30);

/// What is known about a name. Both fields are empty until the first answer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resolution {
    /// Sorted, so IPv4 comes first. During an outage, the last good answer.
    pub addresses: Vec<IpAddr>,
    /// Why the latest lookup failed.
    pub error: Option<LookupError>,
}

impl Resolution {
    pub fn is_pending(&self) -> bool {
        self.addresses.is_empty() && self.error.is_none()
    }

    /// Only NXDOMAIN or an empty answer removes the addresses. A timeout or SERVFAIL keeps them.
    pub fn after(&self, outcome: Result<Vec<IpAddr>, LookupError>) -> Self {
        match outcome {
            Ok(addresses) => Self { addresses, error: None },
            Err(LookupError::NoSuchName) => {
                Self { addresses: Vec::new(), error: Some(LookupError::NoSuchName) }
            }
            Err(outage) => Self { addresses: self.addresses.clone(), error: Some(outage) },
        }
    }
}

type Stamps = [Stamp; FILES.len()];

/// Clones share one cache, and one background task for each watched name.
#[derive(Clone)]
pub struct Resolver(Arc<Shared>);

struct Shared {
    servers: Vec<SocketAddr>,
    /// What applies when there are no `servers`.
    system: fn() -> ResolvConf,
    client: Mutex<Option<(Arc<Client>, Stamps)>>,
    watched: Mutex<HashMap<String, watch::Sender<Resolution>>>,
}

/// Resolvers are equal when they ask the same servers.
impl PartialEq for Resolver {
    fn eq(&self, other: &Self) -> bool {
        self.0.servers == other.0.servers
    }
}

impl Resolver {
    /// With no servers, the system's settings apply. The hosts file always does.
    pub fn new(servers: &[SocketAddr]) -> Self {
        Self::with(servers, ResolvConf::read)
    }

    /// [`Self::new`] for questions that systemd-resolved has sent here, and so must not be asked of it.
    pub fn upstream(servers: &[SocketAddr]) -> Self {
        Self::with(servers, ResolvConf::read_upstream)
    }

    fn with(servers: &[SocketAddr], system: fn() -> ResolvConf) -> Self {
        Self(Arc::new(Shared {
            servers: servers.to_vec(),
            system,
            client: Mutex::default(),
            watched: Mutex::default(),
        }))
    }

    /// Follows a name for as long as a receiver exists. One with a final dot skips the search list.
    fn watch(&self, name: &str) -> watch::Receiver<Resolution> {
        let mut watched = self.0.watched.lock();
        if let Some(sender) = watched.get(name) {
            return sender.subscribe();
        }
        let (sender, receiver) = watch::channel(Resolution::default());
        watched.insert(name.to_owned(), sender.clone());
        tokio::spawn(self.clone().follow(name.to_owned(), sender));
        receiver
    }

    /// For an IP the channel holds that IP, and is closed.
    pub(super) fn watch_host(&self, host: &Host) -> watch::Receiver<Resolution> {
        match host {
            Host::Name(name) => self.watch(name),
            &Host::Ip(ip) => watch::channel(Resolution { addresses: vec![ip], error: None }).1,
        }
    }

    /// [`Self::lookup`], where an IP stands for itself.
    pub async fn lookup_host(&self, host: &Host) -> Result<Vec<IpAddr>, LookupError> {
        match host {
            Host::Name(name) => self.lookup(name).await,
            &Host::Ip(ip) => Ok(vec![ip]),
        }
    }

    /// At least one address, IPv4 first.
    pub async fn lookup(&self, name: &str) -> Result<Vec<IpAddr>, LookupError> {
        Ok(self.find(name, None).await?.addresses)
    }

    async fn follow(self, name: String, sender: watch::Sender<Resolution>) {
        loop {
            tokio::select! {
                () = sender.closed() => {}
                () = self.keep_fresh(&name, &sender) => {}
            }
            // Someone may have subscribed since the last receiver left.
            let mut watched = self.0.watched.lock();
            if sender.is_closed() {
                watched.remove(&name);
                return;
            }
        }
    }

    async fn keep_fresh(&self, name: &str, sender: &watch::Sender<Resolution>) {
        let (mut backoff, mut candidate) = (Backoff::new(MIN_REFRESH, MAX_RETRY), None);
        loop {
            let outcome = self.find(name, candidate.as_ref()).await;
            match &outcome {
                Ok(found) => candidate.clone_from(&found.candidate),
                Err(LookupError::NoSuchName) => candidate = None,
                Err(LookupError::Outage(_)) => {}
            }
            let pause = match &outcome {
                Ok(found) => {
                    backoff.reset();
                    found.ttl.clamp(MIN_REFRESH, MAX_REFRESH)
                }
                Err(_) => backoff.next_pause(),
            };
            sender.send_if_modified(|known| {
                let new = known.after(outcome.map(|found| found.addresses));
                log_change(name, known, &new);
                std::mem::replace(known, new) != *known
            });
            tokio::time::sleep(pause).await;
        }
    }

    /// Asks the name servers one question, of any type.
    pub async fn records(&self, query: &Query) -> Result<Answer<Vec<Record>>, LookupError> {
        Ok(self.client().await?.records(query).await?)
    }

    async fn client(&self) -> Result<Arc<Client>, LookupError> {
        let shared = self.0.clone();
        let client = tokio::task::spawn_blocking(move || shared.client()).await;
        client.map_err(|error| LookupError::Outage(error.to_string()))?
    }

    async fn find(&self, name: &str, known: Option<&Name>) -> Result<Found, LookupError> {
        let mut found = self.client().await?.lookup(name, known).await?;
        found.addresses.iter_mut().for_each(|ip| *ip = ip.to_canonical());
        found.addresses.sort_unstable();
        found.addresses.dedup();
        found.addresses.truncate(MAX_ADDRESSES);
        Ok(found)
    }
}

impl Shared {
    /// Built anew when the system's files change, as they do when a network comes up late. It blocks.
    fn client(&self) -> Result<Arc<Client>, LookupError> {
        let (stamps, mut client) = (FILES.map(|path| files::stamp(path.as_ref())), self.client.lock());
        if let Some((current, _)) = client.as_ref().filter(|(_, seen)| *seen == stamps) {
            return Ok(current.clone());
        }
        let settings = if self.servers.is_empty() { (self.system)() } else { ResolvConf::of(&self.servers) };
        Ok(client.insert((Arc::new(Client::new(settings, resolv_conf::read_hosts())?), stamps)).0.clone())
    }
}

fn log_change(name: &str, old: &Resolution, new: &Resolution) {
    match (&old.error, &new.error) {
        (None, Some(error)) => {
            tracing::warn!(name, %error, addresses_kept = new.addresses.len(), "a name does not resolve");
        }
        (Some(_), None) => tracing::info!(name, addresses = ?new.addresses, "a name resolves again"),
        _ => {}
    }
}

/// The names are looked up for as long as this, or a clone of it, lives.
#[derive(Clone, Default)]
pub struct HostWatcher(Vec<watch::Receiver<Resolution>>);

impl HostWatcher {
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
