//! What is sent to the importer, and what must not be. No I/O.

use std::collections::BTreeSet;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::Machine;
use crate::config::{self, Config, Name, ValueError};
use crate::net::{Host, HostPort, HostSet, PortRange};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setup {
    pub importer: Arc<config::Importer>,
    /// Every port of the pool, whose addresses are the importer's own, and each import's ports of its networks.
    pub redirects: Vec<Redirect>,
    /// What the redirects would take from this machine.
    pub left_out: BTreeSet<SocketAddr>,
    pub names: Vec<HostSet>,
    /// These hosts are in none of the above.
    pub mistakes: Vec<Mistake>,
    /// Networks that are imported although this machine's own holds them.
    pub warnings: Vec<Mistake>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Redirect {
    pub network: IpNet,
    pub ports: Vec<PortRange>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mistake {
    pub import: Name,
    pub error: ValueError,
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "import {}: {}", self.import, self.error)
    }
}

/// Whoever writes an invitation must not get what is sent to these, a cloud's metadata service among them.
const LOCAL_NETWORKS: [&str; 6] =
    ["0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "::/127", "fe80::/10", "fd00:ec2::/32"];
const NARROW: &str = "set the import's `hosts` to leave that out";

impl Setup {
    /// `resolved` is what the names among [`needed_addresses`] stand for. `None` if there is no such importer.
    pub fn of(config: &Config, machine: &Machine, resolved: &[SocketAddr]) -> Option<Self> {
        let (importer, needed) = (config.importer.clone()?, needed_addresses(config, machine));
        let (redirects, left_out, names, mistakes, warnings) = Default::default();
        let mut setup = Self { importer, redirects, left_out, names, mistakes, warnings };
        for (name, import) in &config.imports {
            for hosts in &import.destinations.hosts {
                let found = |error| Mistake { import: name.clone(), error };
                match (mistake(hosts, &setup.importer, machine, &needed), hosts) {
                    (Some(error), _) => setup.mistakes.push(found(error)),
                    (None, &HostSet::Network(network)) => {
                        let own = machine.addresses.iter().find(|own| own.contains(&network));
                        setup.warnings.extend(own.map(|own| {
                            let message =
                                format!("{network} hides a part of this machine's network, {}", own.trunc());
                            found(ValueError::new(message, "make sure that nothing here has such an address"))
                        }));
                        setup.redirects.push(Redirect { network, ports: import.destinations.ports.clone() });
                    }
                    (None, _) => setup.names.push(hosts.clone()),
                }
            }
        }
        if !setup.names.is_empty() {
            let pool = Redirect { network: setup.importer.pool.into(), ports: vec![PortRange(1..=u16::MAX)] };
            setup.redirects.insert(0, pool);
        }
        let literal =
            needed.iter().filter_map(|address| Some(SocketAddr::new(address.host.ip()?, address.port)));
        setup.left_out =
            literal.chain(resolved.iter().copied()).filter(|&address| setup.takes(address)).collect();
        Some(setup)
    }

    fn takes(&self, address: SocketAddr) -> bool {
        self.redirects.iter().any(|Redirect { network, ports }| {
            network.contains(&address.ip()) && ports.iter().any(|range| range.0.contains(&address.port()))
        })
    }

    pub fn networks(&self) -> Vec<IpNet> {
        IpNet::aggregate(&self.redirects.iter().map(|redirect| redirect.network).collect())
    }

    pub fn zones(&self) -> BTreeSet<&str> {
        self.names.iter().filter_map(HostSet::zone).collect()
    }

    /// Where this machine's own questions go, if it has any to send and can.
    pub fn machines_dns(&self) -> Option<SocketAddr> {
        self.importer.own_dns().filter(|server| server.is_ipv4() && !self.names.is_empty())
    }

    /// An address that the rule takes, for each network and range of ports.
    pub fn samples(&self) -> impl Iterator<Item = SocketAddr> {
        let all = self.redirects.iter().flat_map(|Redirect { network, ports }| {
            ports.iter().map(|range| SocketAddr::new(network.network(), *range.0.start()))
        });
        all.filter(|address| !self.left_out.contains(address))
    }
}

/// What the gateway and its machine dial for themselves: links, controllers, secret backends, proxies and DNS servers.
pub fn needed_addresses(config: &Config, machine: &Machine) -> BTreeSet<HostPort> {
    let links = config.links.values().chain(config.imports.values().map(|import| &import.link));
    let links = links
        .flat_map(|link| link.invitation.addresses.iter().chain(link.proxy.iter().map(|it| &it.address)));
    let controllers = config.controllers.values().flat_map(|controller| {
        let backends = controller.secret_backends.iter().map(|backend| &backend.dial);
        controller.addresses.iter().chain(backends).chain(controller.proxy.iter().map(|proxy| &proxy.address))
    });
    let system =
        machine.name_servers.iter().chain(&machine.upstream_servers).map(|&ip| SocketAddr::new(ip, 53));
    let servers = system.chain(config.dns_servers.iter().copied()).map(HostPort::from);
    links.chain(controllers).chain(&machine.juju_controllers).cloned().chain(servers).collect()
}

/// How importing `hosts` would cut the machine or its units off.
fn mistake(
    hosts: &HostSet,
    importer: &config::Importer,
    machine: &Machine,
    needed: &BTreeSet<HostPort>,
) -> Option<ValueError> {
    let error = |message: String, remedy: &str| Some(ValueError::new(message, remedy));
    if importer.listen_for(!hosts.is_ipv6()).is_none() {
        return error(
            format!("{hosts} needs IPv4, and importer.listen is IPv6 only"),
            r#"listen on "[::]:PORT""#,
        );
    }
    if let HostSet::Network(network) = hosts {
        if let Some(own) = LOCAL_NETWORKS.iter().find(|own| own.parse().is_ok_and(|own| hosts.overlaps(&own)))
        {
            return error(
                format!("{network} overlaps {own}, which leads to this machine or its own link"),
                NARROW,
            );
        }
        if let Some(own) = machine.addresses.iter().find(|own| network.contains(&own.addr())) {
            return error(format!("{network} covers this machine's own network, {own}"), NARROW);
        }
        let mut units = importer.allow_from.iter().flat_map(|networks| &networks.0);
        let units = units.find(|units| network.contains(*units))?;
        return error(format!("{network} covers the units' network, {units} of importer.allow_from"), NARROW);
    }
    let is_cluster =
        |zone: &str| zone.split('.').next() == Some("svc") || ["cluster.local", "local"].contains(&zone);
    if matches!(hosts, HostSet::Subdomains(zone) if is_cluster(zone)) {
        let remedy =
            r#"set the import's `hosts` to the models that it needs, such as "*.db.svc.cluster.local""#;
        return error(format!("{hosts} covers a cluster's whole domain"), remedy);
    }
    let is_searched = |name: &str| {
        let mut full = machine.search_domains.iter().map(|domain| Host::Name(format!("{name}.{domain}")));
        !name.contains('.') && full.any(|host| hosts.matches(&host))
    };
    if let Some(address) =
        needed.iter().find(|it| hosts.matches(&it.host) || it.host.name().is_some_and(is_searched))
    {
        return error(format!("{hosts} covers {address}, which this machine dials for itself"), NARROW);
    }
    let pool = HostSet::Network(importer.pool.into());
    let own = machine.addresses.iter().find(|own| pool.overlaps(&HostSet::Network(own.trunc())))?;
    error(
        format!(
            "{hosts} would get addresses of importer.pool, {pool}, which overlaps this machine's network, {own}"
        ),
        "set `pool` to a network that this cloud does not use",
    )
}
