//! One lookup of a name, in glibc's order: the hosts file, then each search candidate at each name server.
//!
//! hickory's own order cannot do this. Its servers share one deadline, which a silent first server uses up, it does not
//! go on after REFUSED, and it reports only the last candidate's error.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig, ResolverOpts};
use hickory_resolver::lookup_ip::LookupIp;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::net::{DnsError, NetError};
use hickory_resolver::proto::op::{Query, ResponseCode};
use hickory_resolver::proto::rr::{Name, RecordType};
use hickory_resolver::{Hosts, TokioResolver, system_conf};

use crate::text::excerpt;

const QUERY_TIMEOUT: Duration = Duration::from_secs(2);
/// The longest wait before a name that failed is tried again.
pub const MAX_RETRY: Duration = Duration::from_secs(5);
const FAMILIES: [RecordType; 2] = [RecordType::A, RecordType::AAAA];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LookupError {
    #[error("the name has no address in DNS")]
    NoSuchName,
    #[error("DNS gave no answer: {0}")]
    Outage(String),
}

impl From<NetError> for LookupError {
    fn from(error: NetError) -> Self {
        Self::Outage(excerpt(&error.to_string(), 200))
    }
}

pub struct Found {
    /// Never empty.
    pub addresses: Vec<IpAddr>,
    pub ttl: Duration,
    /// The search candidate that has them, unless the hosts file does.
    pub candidate: Option<Name>,
}

pub struct Client {
    hosts: Hosts,
    /// One for each name server, in the listed order.
    servers: Vec<TokioResolver>,
    search: Vec<Name>,
    ndots: usize,
    /// How often the list of servers is gone through.
    attempts: usize,
}

impl Client {
    /// Reads the system's files, so it blocks. With no `servers`, the system's settings apply.
    pub fn load(servers: &[SocketAddr]) -> Result<Self, NetError> {
        // Without usable system settings there are no servers, and the hosts file still works.
        let system = servers.is_empty().then(system_conf::read_system_conf).and_then(Result::ok);
        let (config, options) = system.unwrap_or_else(|| settings_for(servers));
        Self::new(config, options, Hosts::from_system().unwrap_or_default())
    }

    fn new(config: ResolverConfig, mut options: ResolverOpts, hosts: Hosts) -> Result<Self, NetError> {
        let (domain, search, servers) = config.into_parts();
        let (ndots, attempts) = (options.ndots, std::mem::take(&mut options.attempts).max(1));
        options.use_hosts_file = ResolveHosts::Never;
        options.negative_max_ttl = Some(MAX_RETRY);
        let resolver = |server| {
            let config = ResolverConfig::from_name_servers(vec![server]);
            let builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
            builder.with_options(options.clone()).build()
        };
        let servers = servers.into_iter().map(resolver).collect::<Result<_, _>>()?;
        let search = if search.is_empty() { Vec::from_iter(domain) } else { search };
        Ok(Self { hosts, servers, search, ndots, attempts })
    }

    /// `known` is the candidate that gave the last answer. Once a candidate has failed, no other may take
    /// its place, and the name cannot be said not to exist.
    pub async fn lookup(&self, name: &str, known: Option<&Name>) -> Result<Found, LookupError> {
        let name = Name::from_ascii(name).map_err(|_| LookupError::NoSuchName)?;
        let listed =
            FAMILIES.map(|family| self.hosts.lookup_static_host(&Query::query(name.clone(), family)));
        let addresses: Vec<IpAddr> = listed.into_iter().flatten().flat_map(LookupIp::from).collect();
        if !addresses.is_empty() {
            return Ok(Found { addresses, ttl: Duration::MAX, candidate: None });
        }
        let mut outage = None;
        for candidate in candidates(&name, &self.search, self.ndots) {
            let is_other = known.is_some_and(|known| *known != candidate);
            // Silent servers would be as silent about each search domain, so glibc tries only the bare name.
            let is_searched = candidate.num_labels() > name.num_labels();
            match &outage {
                Some(_) if is_other => continue,
                Some(NetError::Timeout) if is_searched => continue,
                _ => {}
            }
            match self.ask_in_order(&candidate).await {
                Ok(Some(found)) => return Ok(found),
                Ok(None) => {}
                Err(error) => outage = outage.or(Some(error)),
            }
        }
        Err(outage.map_or(LookupError::NoSuchName, LookupError::from))
    }

    /// The answer of the first name server that neither fails nor times out.
    async fn ask_in_order(&self, candidate: &Name) -> Result<Option<Found>, NetError> {
        let mut failure = NetError::NoConnections;
        for server in std::iter::repeat_n(&self.servers, self.attempts).flatten() {
            match ask(server, candidate).await {
                Ok(answer) => return Ok(answer),
                // A server that answers at all is worth asking about the next candidate.
                Err(_) if matches!(failure, NetError::Dns(_)) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}

/// `None` only if both families are denied.
async fn ask(server: &TokioResolver, candidate: &Name) -> Result<Option<Found>, NetError> {
    let answers =
        futures_util::future::join_all(FAMILIES.map(|family| server.lookup(candidate.clone(), family)));
    let (mut addresses, mut ttl, mut failure) = (Vec::new(), Duration::MAX, None);
    for answer in answers.await {
        match answer {
            Ok(records) => {
                ttl = ttl.min(records.valid_until().saturating_duration_since(Instant::now()));
                addresses.extend(LookupIp::from(records));
            }
            Err(NetError::Dns(DnsError::NoRecordsFound(none)))
                if matches!(none.response_code, ResponseCode::NXDomain | ResponseCode::NoError) => {}
            Err(error) => failure = Some(error),
        }
    }
    if addresses.is_empty() {
        return failure.map_or(Ok(None), Err);
    }
    Ok(Some(Found { addresses, ttl, candidate: Some(candidate.clone()) }))
}

/// The absolute names that `name` may stand for, in the order of resolv.conf(5).
fn candidates(name: &Name, search: &[Name], ndots: usize) -> Vec<Name> {
    let search = if name.is_fqdn() { &[] } else { search };
    let mut all: Vec<Name> =
        search.iter().filter_map(|domain| name.clone().append_domain(domain).ok()).collect();
    let mut bare = name.clone();
    bare.set_fqdn(true);
    all.insert(if usize::from(name.num_labels()) > ndots { 0 } else { all.len() }, bare);
    all
}

fn settings_for(servers: &[SocketAddr]) -> (ResolverConfig, ResolverOpts) {
    let name_servers = servers.iter().map(|server| {
        let mut config = NameServerConfig::udp_and_tcp(server.ip());
        config.connections.iter_mut().for_each(|connection| connection.port = server.port());
        config
    });
    let mut options = ResolverOpts::default();
    (options.timeout, options.attempts) = (QUERY_TIMEOUT, 2);
    (ResolverConfig::from_name_servers(name_servers.collect()), options)
}

#[cfg(test)]
mod tests;
