//! One lookup of a name, in glibc's order: the hosts file, then each search candidate at each name server.
//!
//! hickory's own order cannot do this. Its servers share one deadline, which a silent first server uses up, it does not
//! go on after REFUSED, and it reports only the last candidate's error.

use std::net::IpAddr;
use std::pin::pin;
use std::time::{Duration, Instant};

use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig, ResolverOpts};
use hickory_resolver::lookup::Lookup;
use hickory_resolver::lookup_ip::LookupIp;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::net::{DnsError, NetError};
use hickory_resolver::proto::op::{Query, ResponseCode};
use hickory_resolver::proto::rr::{Name, Record, RecordType};
use hickory_resolver::{Hosts, TokioResolver};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::resolv_conf::{NameServer, ResolvConf};
use crate::text::excerpt;

/// The longest wait before a name that failed is tried again.
pub const MAX_RETRY: Duration = Duration::from_secs(5);
/// After this the next server is asked too. Whoever waits for a lookup may not wait for a silent server's timeout.
const HEAD_START: Duration = Duration::from_secs(1);
/// The head start of a server that another has overtaken within `LATE_FOR`.
const SHORT_HEAD_START: Duration = Duration::from_millis(100);
const LATE_FOR: Duration = Duration::from_secs(30);
/// How much later than the A answer the AAAA answer may come. Some servers drop that question.
const IPV6_GRACE: Duration = Duration::from_millis(500);

/// What a server said: what was asked for, or NXDOMAIN, or NOERROR if the name has nothing of that type.
pub type Answer<T> = Result<T, ResponseCode>;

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
    settings: ResolvConf,
    /// In the listed order.
    servers: Vec<Server>,
}

struct Server {
    resolver: TokioResolver,
    overtaken: Mutex<Option<Instant>>,
}

impl Client {
    pub fn new(settings: ResolvConf, hosts: Hosts) -> Result<Self, NetError> {
        let servers = settings.servers.iter().map(|server| Server::new(server, &settings));
        Ok(Self { hosts, servers: servers.collect::<Result<_, _>>()?, settings })
    }

    /// `known` is the candidate that gave the last answer. Once a candidate has failed, no other may take
    /// its place, and the name cannot be said not to exist.
    pub async fn lookup(&self, name: &str, known: Option<&Name>) -> Result<Found, LookupError> {
        let name = Name::from_ascii(name).map_err(|_| LookupError::NoSuchName)?;
        let listed = [RecordType::A, RecordType::AAAA]
            .map(|family| self.hosts.lookup_static_host(&Query::query(name.clone(), family)));
        let addresses: Vec<IpAddr> = listed.into_iter().flatten().flat_map(LookupIp::from).collect();
        if !addresses.is_empty() {
            return Ok(Found { addresses, ttl: Duration::MAX, candidate: None });
        }
        let mut outage = None;
        for candidate in self.settings.candidates(&name) {
            let is_other = known.is_some_and(|known| *known != candidate);
            // Silent servers would be as silent about each search domain, so glibc tries only the bare name.
            let is_searched = candidate.num_labels() > name.num_labels();
            match &outage {
                Some(_) if is_other => continue,
                Some(NetError::Timeout) if is_searched => continue,
                _ => {}
            }
            match self.ask_all(&|server| self.addresses(server, &candidate)).await {
                Ok(Ok(found)) => return Ok(found),
                Ok(Err(_)) => {}
                Err(error) => outage = outage.or(Some(error)),
            }
        }
        Err(outage.map_or(LookupError::NoSuchName, LookupError::from))
    }

    /// One question as it is, with no hosts file or search list.
    pub async fn records(&self, query: &Query) -> Result<Answer<Vec<Record>>, NetError> {
        let answer = self.ask_all(&|server| server.ask(query.name.clone(), query.query_type)).await?;
        Ok(answer.map(|lookup| lookup.answers().to_vec()))
    }

    async fn ask_all<'a, T, F: Future<Output = Result<Answer<T>, NetError>>>(
        &'a self,
        ask: &impl Fn(&'a Server) -> F,
    ) -> Result<Answer<T>, NetError> {
        let mut outcome = Err(NetError::NoConnections);
        for _ in 0..self.settings.attempts {
            outcome = first_answer(outcome, ask_in_order(&self.servers, ask)).await;
        }
        outcome
    }

    /// A denial only if both families are denied.
    async fn addresses(&self, server: &Server, candidate: &Name) -> Result<Answer<Found>, NetError> {
        let ask = |family| server.ask(candidate.clone(), family);
        let mut v4 = pin!(ask(RecordType::A));
        let mut v6 = pin!(async {
            if self.settings.asks_for_ipv6 {
                ask(RecordType::AAAA).await
            } else {
                Ok(Err(ResponseCode::NoError))
            }
        });
        let (v4, v6) = tokio::select! {
            v6 = &mut v6 => (v4.await, v6),
            v4 = &mut v4 => match v4 {
                Ok(Ok(_) | Err(ResponseCode::NXDomain)) => {
                    (v4, timeout(IPV6_GRACE, v6).await.unwrap_or(Ok(Err(ResponseCode::NoError))))
                }
                _ => (v4, v6.await),
            },
        };
        let found = Vec::from_iter([&v4, &v6].into_iter().flatten().flatten());
        let addresses = Vec::from_iter(found.iter().flat_map(|&lookup| LookupIp::from(lookup.clone())));
        match found.iter().map(|lookup| lookup.valid_until()).min().filter(|_| !addresses.is_empty()) {
            Some(end) => {
                let ttl = end.saturating_duration_since(Instant::now());
                Ok(Ok(Found { addresses, ttl, candidate: Some(candidate.clone()) }))
            }
            None => v4.and(v6).map(|_| Err(ResponseCode::NXDomain)),
        }
    }
}

/// The answer of the first server that neither fails nor times out. A later one may overtake a server that is late, but
/// not with a denial, since only the first may know a private name.
async fn ask_in_order<'a, T, F: Future<Output = Result<Answer<T>, NetError>>>(
    servers: &'a [Server],
    ask: &impl Fn(&'a Server) -> F,
) -> Result<Answer<T>, NetError> {
    let Some((server, later)) = servers.split_first() else { return Err(NetError::NoConnections) };
    let (mut own, mut others) = (pin!(ask(server)), Box::pin(ask_in_order(later, ask)));
    let is_late = server.overtaken.lock().is_some_and(|time| time.elapsed() < LATE_FOR);
    if let Ok(outcome) = timeout(if is_late { SHORT_HEAD_START } else { HEAD_START }, &mut own).await {
        return first_answer(outcome, others).await;
    }
    tokio::select! {
        biased;
        outcome = &mut own => first_answer(outcome, others).await,
        outcome = &mut others => match outcome {
            Ok(Ok(_)) => {
                if !is_late {
                    *server.overtaken.lock() = Some(Instant::now());
                }
                outcome
            }
            _ => first_answer(own.await, std::future::ready(outcome)).await,
        },
    }
}

/// Of two failures it keeps an answered one, because a server that answers at all is worth asking about the next candidate.
async fn first_answer<T>(
    first: Result<T, NetError>,
    second: impl Future<Output = Result<T, NetError>>,
) -> Result<T, NetError> {
    let Err(failure) = first else { return first };
    second.await.map_err(|error| match (&failure, &error) {
        (NetError::Dns(_), _) | (_, NetError::NoConnections) => failure,
        _ => error,
    })
}

impl Server {
    fn new(server: &NameServer, settings: &ResolvConf) -> Result<Self, NetError> {
        let (ip, source) = (server.address.ip(), server.source());
        let mut config =
            if settings.uses_tcp { NameServerConfig::tcp(ip) } else { NameServerConfig::udp_and_tcp(ip) };
        for connection in &mut config.connections {
            (connection.port, connection.bind_addr) = (server.address.port(), source);
        }
        let mut options = ResolverOpts::default();
        (options.timeout, options.attempts, options.edns0) = (settings.timeout, 0, settings.uses_edns);
        options.use_hosts_file = ResolveHosts::Never;
        options.negative_max_ttl = Some(MAX_RETRY);
        // hickory's own choice of a port would lose the source's interface.
        options.os_port_selection = source.is_some();
        let config = ResolverConfig::from_name_servers(vec![config]);
        let builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        Ok(Self { resolver: builder.with_options(options).build()?, overtaken: Mutex::default() })
    }

    async fn ask(&self, name: Name, kind: RecordType) -> Result<Answer<Lookup>, NetError> {
        match self.resolver.lookup(name, kind).await {
            Err(NetError::Dns(DnsError::NoRecordsFound(none)))
                if matches!(none.response_code, ResponseCode::NXDomain | ResponseCode::NoError) =>
            {
                Ok(Err(none.response_code))
            }
            other => other.map(Ok),
        }
    }
}

#[cfg(test)]
mod tests;
