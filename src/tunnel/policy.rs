//! What one export may dial, and dialling it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use ipnet::IpNet;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until};

use super::cluster::Catalog;
use crate::config::{self, Config, SpaceUse};
use crate::dial::{self, LookupError, Resolver};
use crate::net::{Host, HostPort, Networks, forbidden};
use crate::tunnel::probe::{Outcome, Probe, Reply};

/// How long a candidate's answer waits for those before it. Less than a stub resolver waits for the importer.
const PRECEDENCE: Duration = Duration::from_secs(3);
/// Of one name, no more are dialled.
const MAX_IPS: usize = 32;

pub struct Policy {
    pub export: Arc<config::Export>,
    /// Present in a pod.
    pub catalog: Option<Arc<Catalog>>,
    /// Besides the [`forbidden`] kinds.
    pub(super) never: Networks,
    resolver: Resolver,
    timeout: Duration,
}

impl Policy {
    pub fn new(export: Arc<config::Export>, config: &Config, resolver: Resolver) -> Self {
        let spaces = config.controllers.values().flat_map(|controller| &controller.spaces);
        let never =
            spaces.filter(|space| space.usage == SpaceUse::Never).flat_map(|space| space.cidrs.0.clone());
        // 0.0.0.0/8 and the broadcast address lead to this machine or its whole network.
        let local = [
            IpNet::new_assert(Ipv4Addr::LOCALHOST.into(), 8),
            IpNet::new_assert(Ipv4Addr::UNSPECIFIED.into(), 8),
            IpAddr::from(Ipv4Addr::BROADCAST).into(),
            IpAddr::from(Ipv6Addr::LOCALHOST).into(),
        ];
        Self {
            export,
            catalog: None,
            never: Networks(never.chain(local).collect()),
            resolver,
            timeout: config.health.timeout,
        }
    }

    /// By the name as asked, before `search`.
    pub fn lists(&self, host: &Host, port: Option<u16>) -> Result<(), Reply> {
        let (listed, name) = (&self.export.destinations, &self.export.name);
        match port {
            _ if !listed.has_host(host) => Err(format!("{host} is not in the hosts of export {name}")),
            Some(port) if !listed.has_port(port) => {
                Err(format!("{port} is not in the ports of export {name}"))
            }
            _ => Ok(()),
        }
        .map_err(|detail| Reply::new(Outcome::NotExported, detail))
    }

    pub fn may_dial(&self, ip: IpAddr) -> bool {
        forbidden(ip).is_none() && !self.never.contains(ip)
    }

    pub async fn answer(&self, probe: &Probe) -> Reply {
        let outcome = match probe {
            Probe::Resolve(host) => self.resolve(host, None).await.map(drop),
            Probe::Connect(target) => self.connect(target).await.map(drop),
        };
        outcome.err().unwrap_or_else(|| Reply::new(Outcome::Found, ""))
    }

    pub async fn connect(&self, target: &HostPort) -> Result<TcpStream, Reply> {
        let ips = self.resolve(&target.host, Some(target.port)).await?;
        let addresses: Vec<_> = ips.into_iter().map(|ip| SocketAddr::new(ip, target.port)).collect();
        let unreachable = |failure: dial::Failure| {
            Reply::new(Outcome::Unreachable, format!("{target}: {}", failure.detail))
        };
        dial::tcp_any(&addresses, self.timeout).await.map_err(unreachable)
    }

    /// The IPs that may be dialled. A name that has none does not exist.
    async fn resolve(&self, host: &Host, port: Option<u16>) -> Result<Vec<IpAddr>, Reply> {
        self.lists(host, port)?;
        let found = match host {
            Host::Ip(ip) => Ok(vec![*ip]),
            Host::Name(name) => match port.and_then(|port| self.pods_instead(name, port)) {
                Some(pods) if pods.is_empty() => {
                    return Err(Reply::new(
                        Outcome::Unreachable,
                        format!("the Service {host} has no ready pod"),
                    ));
                }
                Some(pods) => Ok(pods),
                None => self.look_up(name).await,
            },
        };
        let mut ips = match found {
            Ok(ips) => ips,
            Err(error @ LookupError::NoSuchName) => {
                return Err(Reply::new(Outcome::NoSuchName, format!("{host}: {error}")));
            }
            Err(outage) => return Err(Reply::new(Outcome::Unknown, format!("{host}: {outage}"))),
        };
        ips.retain(|&ip| self.may_dial(ip));
        if ips.is_empty() {
            let detail = format!(
                "{host} is loopback, link-local, multicast or in a `never` space, so it is never dialled"
            );
            return Err(Reply::new(Outcome::NoSuchName, detail));
        }
        // So that connections spread over a name's IPs, as they would with the client's own resolver.
        fastrand::shuffle(&mut ips);
        ips.sort_by_key(IpAddr::is_ipv6);
        ips.truncate(MAX_IPS);
        Ok(ips)
    }

    fn pods_instead(&self, name: &str, port: u16) -> Option<Vec<IpAddr>> {
        let snapshot = self.catalog.as_ref()?.snapshot();
        self.candidates(name).find_map(|name| snapshot.pods_instead(&name, port).map(<[_]>::to_vec))
    }

    /// The system's search list does not apply, so that a name reaches only what the export says.
    fn candidates(&self, name: &str) -> impl Iterator<Item = String> {
        let searched = self.export.search.iter().map(move |domain| format!("{name}.{domain}."));
        [format!("{name}.")].into_iter().chain(searched)
    }

    async fn look_up(&self, name: &str) -> Result<Vec<IpAddr>, LookupError> {
        // Asked together, so that a name which gets no answer leaves time for the others.
        let mut asked = FuturesUnordered::new();
        for (place, candidate) in self.candidates(name).enumerate() {
            asked.push(async move { (place, self.resolver.lookup(&candidate).await) });
        }
        let (mut answers, deadline) = (vec![None; asked.len()], Instant::now() + PRECEDENCE);
        while !matches!(answers.iter().find(|answer| !matches!(answer, Some(Err(_)))), None | Some(Some(_))) {
            let has_any = answers.iter().flatten().any(Result::is_ok);
            tokio::select! {
                Some((place, answer)) = asked.next() => answers[place] = Some(answer),
                () = sleep_until(deadline), if has_any => break,
            }
        }
        // A cluster's DNS often fails a short name for want of an upstream, and knows the long one.
        let rank = |answer: &Result<_, _>| (answer.is_err(), *answer == Err(LookupError::NoSuchName));
        answers.into_iter().flatten().min_by_key(rank).unwrap_or(Err(LookupError::NoSuchName))
    }
}
