//! What this machine already uses, and how it resolves names.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use if_addrs::IfAddr;
use ipnet::IpNet;
use serde::Deserialize;

use super::LINK;
use crate::dial::{RESOLVED_STUB, ResolvConf};
use crate::net::HostPort;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Machine {
    /// Each address of an interface, with its prefix.
    pub addresses: Vec<IpNet>,
    /// Those of resolv.conf, but for systemd-resolved.
    pub name_servers: Vec<IpAddr>,
    /// Those that are asked in the end.
    pub upstream_servers: Vec<IpAddr>,
    pub search_domains: Vec<String>,
    pub has_resolved: bool,
    /// What its Juju agents dial. Only root can read that.
    pub juju_controllers: Vec<HostPort>,
}

impl Machine {
    /// It blocks. What cannot be read is taken to be absent.
    pub fn read() -> Self {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
        let addresses =
            interfaces.filter(|it| it.name != LINK && !it.is_loopback()).filter_map(|it| match it.addr {
                IfAddr::V4(address) => IpNet::new(address.ip.into(), address.prefixlen).ok(),
                IfAddr::V6(address) => IpNet::new(address.ip.into(), address.prefixlen).ok(),
            });
        let settings = ResolvConf::read();
        let (stubs, name_servers): (Vec<_>, _) = settings.ips().partition(|&ip| ip == RESOLVED_STUB);
        Self {
            addresses: addresses.collect(),
            name_servers,
            upstream_servers: ResolvConf::read_upstream().ips().collect(),
            search_domains: settings.search.iter().map(|it| it.to_lowercase().to_ascii()).collect(),
            has_resolved: !stubs.is_empty() || glibc_asks_resolved(),
            juju_controllers: juju_controllers(),
        }
    }
}

/// Its module for that comes before resolv.conf.
fn glibc_asks_resolved() -> bool {
    let switch = fs::read_to_string("/etc/nsswitch.conf").unwrap_or_default();
    let sources = switch.lines().find_map(|line| line.strip_prefix("hosts:")).unwrap_or_default();
    sources.split_whitespace().any(|source| source == "resolve")
        && std::os::unix::net::UnixStream::connect(Path::new("/run/systemd/resolve/io.systemd.Resolve"))
            .is_ok()
}

fn juju_controllers() -> Vec<HostPort> {
    #[derive(Deserialize)]
    struct Agent {
        apiaddresses: Vec<String>,
    }
    let folders = fs::read_dir("/var/lib/juju/agents").into_iter().flatten().flatten();
    let texts = folders.filter_map(|folder| fs::read_to_string(folder.path().join("agent.conf")).ok());
    let agents = texts.filter_map(|text| yaml_serde::from_str::<Agent>(&text).ok());
    agents
        .flat_map(|agent| agent.apiaddresses)
        .filter_map(|address| HostPort::parse(&address, None).ok())
        .collect()
}
