//! Whom to ask and how, read from resolv.conf and the hosts file as glibc reads them.
//!
//! hickory's own reader drops every server if one search domain is odd, and knows few of the options.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use hickory_resolver::Hosts;
use hickory_resolver::proto::rr::Name;
use resolv_conf::{Config, ScopedIp};

const RESOLV_CONF: &str = "/etc/resolv.conf";
const HOSTS: &str = "/etc/hosts";
/// Where systemd-resolved lists the servers that it asks itself.
const RESOLVED_UPSTREAM: &str = "/run/systemd/resolve/resolv.conf";
pub const RESOLVED_STUB: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 53));
pub const FILES: [&str; 3] = [RESOLV_CONF, HOSTS, RESOLVED_UPSTREAM];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResolvConf {
    pub servers: Vec<NameServer>,
    pub search: Vec<Name>,
    pub ndots: usize,
    /// For each server.
    pub timeout: Duration,
    /// How often the list of servers is gone through.
    pub attempts: usize,
    pub uses_tcp: bool,
    pub uses_edns: bool,
    pub asks_for_ipv6: bool,
    /// Whether a name with no dot is also tried as it is.
    pub tries_bare_label: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameServer {
    pub address: SocketAddr,
    /// The name or number of the interface, for a link-local address.
    pub zone: Option<String>,
}

impl ResolvConf {
    /// This machine's. It blocks.
    pub fn read() -> Self {
        let variable = |name, keyword| std::env::var(name).map(|value| format!("\n{keyword} {value}"));
        let overrides = [variable("LOCALDOMAIN", "search"), variable("RES_OPTIONS", "options")];
        Self::parse(&(read(RESOLV_CONF) + &String::from_iter(overrides.into_iter().flatten())))
    }

    /// [`Self::read`], but with the servers behind systemd-resolved, which may send a question back to its asker.
    pub fn read_upstream() -> Self {
        let own = Self::read();
        if own.ips().any(|ip| ip == RESOLVED_STUB) { Self::parse(&read(RESOLVED_UPSTREAM)) } else { own }
    }

    /// For `dns.servers`.
    pub fn of(servers: &[SocketAddr]) -> Self {
        let servers = servers.iter().map(|&address| NameServer { address, zone: None }).collect();
        Self {
            servers,
            search: Vec::new(),
            timeout: Duration::from_secs(2),
            uses_edns: true,
            ..Self::parse("")
        }
    }

    /// A line that cannot be read is skipped. The bounds and defaults are those of resolv.conf(5).
    pub fn parse(text: &str) -> Self {
        let (file, _) = Config::parse_with_errors(text.as_bytes());
        let servers = file.get_nameservers_or_local().into_iter().map(|ip| NameServer {
            address: (IpAddr::from(&ip), 53).into(),
            zone: if let ScopedIp::V6(_, zone) = ip { zone } else { None },
        });
        let mut listed = Vec::from_iter(file.get_last_search_or_domain().cloned());
        if listed.is_empty() {
            listed.extend(file.get_system_domain());
        }
        let search = listed.iter().filter_map(|domain| Name::from_ascii(domain).ok());
        Self {
            servers: servers.collect(),
            search: search.filter(|domain| domain.num_labels() > 0).collect(),
            ndots: file.ndots.min(15) as usize,
            timeout: Duration::from_secs(file.timeout.clamp(1, 30).into()),
            attempts: file.attempts.clamp(1, 5) as usize,
            uses_tcp: file.use_vc,
            uses_edns: file.edns0,
            asks_for_ipv6: !file.no_aaaa,
            tries_bare_label: !file.no_tld_query,
        }
    }

    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        self.servers.iter().map(|server| server.address.ip())
    }

    /// The absolute names that `name` may stand for, in order.
    pub fn candidates(&self, name: &Name) -> Vec<Name> {
        let search = if name.is_fqdn() { &[] } else { &self.search[..] };
        let mut all =
            Vec::from_iter(search.iter().filter_map(|domain| name.clone().append_domain(domain).ok()));
        let (mut bare, labels) = (name.clone(), usize::from(name.num_labels()));
        bare.set_fqdn(true);
        if self.tries_bare_label || labels > 1 || all.is_empty() {
            all.insert(if labels > self.ndots { 0 } else { all.len() }, bare);
        }
        all
    }
}

impl NameServer {
    /// The address to send from. hickory keeps no zone for a server, but a socket takes its interface from this.
    pub fn source(&self) -> Option<SocketAddr> {
        let zone = self.zone.as_deref()?;
        if_addrs::get_if_addrs().ok()?.into_iter().find_map(|interface| {
            match (interface.ip(), interface.index) {
                (IpAddr::V6(ip), Some(index))
                    if ip.is_unicast_link_local()
                        && (interface.name == zone || zone.parse() == Ok(index)) =>
                {
                    Some(SocketAddrV6::new(ip, 0, 0, index).into())
                }
                _ => None,
            }
        })
    }
}

/// It blocks.
pub fn read_hosts() -> Hosts {
    let mut hosts = Hosts::default();
    // Reading from memory does not fail.
    let _ = hosts.read_hosts_conf(read(HOSTS).as_bytes());
    hosts
}

/// A missing file is an empty one, and a comment in Latin-1 costs nothing.
fn read(path: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tried(text: &str, name: &str) -> Vec<String> {
        let candidates = ResolvConf::parse(text).candidates(&Name::from_ascii(name).unwrap());
        candidates.iter().map(Name::to_ascii).collect()
    }

    #[test]
    fn names_are_tried_as_resolv_conf_says() {
        for (text, name, expected) in [
            ("search a b", "pg", &["pg.a.", "pg.b.", "pg."][..]),
            ("search a b", "pg.db", &["pg.db.", "pg.db.a.", "pg.db.b."]),
            ("search a b", "pg.", &["pg."]),
            ("search a\r\noptions ndots:2 unknown\r\n", "pg.db", &["pg.db.a.", "pg.db."]),
            ("search a\ndomain b", "pg", &["pg.b.", "pg."]),
            ("domain b\nsearch\ta.  # and not c", "pg", &["pg.a.", "pg."]),
            ("search .", "pg", &["pg."]),
            ("search a..b my_lan", "pg", &["pg.my_lan.", "pg."]),
            ("search a\noptions no-tld-query", "pg", &["pg.a."]),
            ("search a\noptions ndots:0", "pg", &["pg.", "pg.a."]),
        ] {
            assert_eq!(tried(text, name), expected, "{text}");
        }
    }

    #[test]
    fn servers_and_options_have_glibcs_defaults_and_bounds() {
        assert_eq!(ResolvConf::parse("search a").ips().next(), Some(Ipv4Addr::LOCALHOST.into()));
        let read = ResolvConf::parse(
            "nameserver nonsense\nnameserver 10.0.0.2 # main\n;nameserver 10.0.0.3\nnameserver fe80::1%eth0\n\
             search a..b\noptions timeout:0 attempts:99 ndots:99\noptions use-vc no-aaaa rotate\n",
        );
        assert_eq!(Vec::from_iter(read.ips().map(|ip| ip.to_string())), ["10.0.0.2", "fe80::1"]);
        assert_eq!(read.servers[1].zone.as_deref(), Some("eth0"));
        assert_eq!((read.timeout.as_secs(), read.attempts, read.ndots), (1, 5, 15));
        assert!(read.uses_tcp && !read.asks_for_ipv6);
    }
}
