//! Names, resolved in the background so that no connection waits for DNS.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig, ResolverOpts};
use hickory_resolver::lookup_ip::LookupIp;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::net::{DnsError, NetError};
use hickory_resolver::proto::op::{Query, ResponseCode};
use hickory_resolver::proto::rr::{Name, RecordType};
use hickory_resolver::{Hosts, TokioResolver, system_conf};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::jittered;
use crate::telemetry::excerpt;

const MAX_ADDRESSES: usize = 256;
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);
const MIN_REFRESH: Duration = Duration::from_secs(1);
/// Longer TTLs are served from the cache. Looking this often notices an edited hosts file.
const MAX_REFRESH: Duration = Duration::from_secs(30);
/// The longest wait before a name that failed is tried again.
const MAX_RETRY: Duration = Duration::from_secs(5);
const SYSTEM_FILES: [&str; 2] = ["/etc/resolv.conf", "/etc/hosts"];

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

    /// Only DNS itself can say that a name is gone; its silence changes nothing.
    pub(super) fn after(&self, outcome: Result<Vec<IpAddr>, LookupError>) -> Self {
        match outcome {
            Ok(addresses) => Self { addresses, error: None },
            Err(LookupError::NoSuchName) => {
                Self { addresses: Vec::new(), error: Some(LookupError::NoSuchName) }
            }
            Err(outage) => Self { addresses: self.addresses.clone(), error: Some(outage) },
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LookupError {
    #[error("the name has no address in DNS")]
    NoSuchName,
    #[error("DNS gave no answer: {0}")]
    Outage(String),
}

impl From<NetError> for LookupError {
    fn from(error: NetError) -> Self {
        match &error {
            NetError::Dns(DnsError::NoRecordsFound(none))
                if matches!(none.response_code, ResponseCode::NXDomain | ResponseCode::NoError) =>
            {
                Self::NoSuchName
            }
            _ => Self::Outage(excerpt(&error.to_string(), 200)),
        }
    }
}

/// Clones share one cache, and one background task for each watched name.
#[derive(Clone)]
pub struct Resolver(Arc<Shared>);

struct Shared {
    servers: Vec<SocketAddr>,
    client: Mutex<Option<Arc<Client>>>,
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
        Self(Arc::new(Shared {
            servers: servers.to_vec(),
            client: Mutex::default(),
            watched: Mutex::default(),
        }))
    }

    /// Follows a name for as long as a receiver exists.
    pub fn watch(&self, name: &str) -> watch::Receiver<Resolution> {
        let mut watched = self.0.watched.lock();
        if let Some(sender) = watched.get(name) {
            return sender.subscribe();
        }
        let (sender, receiver) = watch::channel(Resolution::default());
        watched.insert(name.to_owned(), sender.clone());
        tokio::spawn(self.clone().follow(name.to_owned(), sender));
        receiver
    }

    /// At least one address, IPv4 first.
    pub async fn lookup(&self, name: &str) -> Result<Vec<IpAddr>, LookupError> {
        Ok(self.lookup_with_ttl(name).await?.0)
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
        let mut retry = MIN_REFRESH;
        loop {
            let outcome = self.lookup_with_ttl(name).await;
            let pause =
                outcome.as_ref().map_or(jittered(retry), |(_, ttl)| (*ttl).clamp(MIN_REFRESH, MAX_REFRESH));
            retry = if outcome.is_ok() { MIN_REFRESH } else { (retry * 2).min(MAX_RETRY) };
            sender.send_if_modified(|known| {
                let new = known.after(outcome.map(|(addresses, _)| addresses));
                log_change(name, known, &new);
                std::mem::replace(known, new) != *known
            });
            tokio::time::sleep(pause).await;
        }
    }

    async fn lookup_with_ttl(&self, name: &str) -> Result<(Vec<IpAddr>, Duration), LookupError> {
        let (mut addresses, ttl) = self.client()?.lookup(name).await?;
        addresses.iter_mut().for_each(|ip| *ip = ip.to_canonical());
        addresses.sort_unstable();
        addresses.dedup();
        addresses.truncate(MAX_ADDRESSES);
        if addresses.is_empty() { Err(LookupError::NoSuchName) } else { Ok((addresses, ttl)) }
    }

    /// Built anew when the system's files change, as they do when a network comes up late.
    fn client(&self) -> Result<Arc<Client>, LookupError> {
        let file_times =
            SYSTEM_FILES.map(|path| std::fs::metadata(path).and_then(|file| file.modified()).ok());
        let mut client = self.0.client.lock();
        if let Some(current) = client.as_ref().filter(|current| current.file_times == file_times) {
            return Ok(current.clone());
        }
        let (dns, hosts) = (build_client(&self.0.servers)?, Hosts::from_system().unwrap_or_default());
        Ok(client.insert(Arc::new(Client { dns, hosts, file_times })).clone())
    }
}

struct Client {
    dns: TokioResolver,
    hosts: Hosts,
    file_times: [Option<SystemTime>; SYSTEM_FILES.len()],
}

impl Client {
    async fn lookup(&self, name: &str) -> Result<(Vec<IpAddr>, Duration), LookupError> {
        let name = Name::from_ascii(name).map_err(|_| LookupError::NoSuchName)?;
        // Left to itself, hickory would still wait for DNS about the family that the hosts file lacks.
        let listed: Vec<IpAddr> = [RecordType::A, RecordType::AAAA]
            .into_iter()
            .filter_map(|family| self.hosts.lookup_static_host(&Query::query(name.clone(), family)))
            .flat_map(LookupIp::from)
            .collect();
        if !listed.is_empty() {
            return Ok((listed, MAX_REFRESH));
        }
        let answer = match self.dns.lookup_ip(name.clone()).await.map_err(LookupError::from) {
            // That may be the word on a search domain, tried after the name itself got no answer.
            Err(LookupError::NoSuchName) if name.num_labels() > 1 => {
                let mut absolute = name;
                absolute.set_fqdn(true);
                self.dns.lookup_ip(absolute).await?
            }
            other => other?,
        };
        Ok((
            answer.iter().collect(),
            answer.valid_until().saturating_duration_since(std::time::Instant::now()),
        ))
    }
}

fn build_client(servers: &[SocketAddr]) -> Result<TokioResolver, NetError> {
    let name_servers = servers.iter().map(|server| {
        let mut config = NameServerConfig::udp_and_tcp(server.ip());
        config.connections.iter_mut().for_each(|connection| connection.port = server.port());
        config
    });
    // Without usable system settings there are no servers, and the hosts file still works.
    let system = servers.is_empty().then(system_conf::read_system_conf).and_then(Result::ok);
    let (config, mut options) = system.unwrap_or_else(|| {
        let mut options = ResolverOpts::default();
        (options.timeout, options.attempts) = (QUERY_TIMEOUT, 1);
        (ResolverConfig::from_name_servers(name_servers.collect()), options)
    });
    options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
    options.negative_max_ttl = Some(MAX_RETRY);
    TokioResolver::builder_with_config(config, TokioRuntimeProvider::default()).with_options(options).build()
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
