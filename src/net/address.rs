//! Hosts, `host:port` pairs and sets of networks, each in one canonical form.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::secret::Secret;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadAddress {
    #[error("the host is neither an IP address nor a DNS name; write HOST:PORT, with IPv6 in brackets")]
    Host,
    #[error("the port is not a number from 1 to 65535; write HOST:PORT, with IPv6 in brackets")]
    Port,
    #[error("the port is missing; write HOST:PORT, with IPv6 in brackets")]
    NoPort,
}

/// An IP address (never IPv4-mapped) or a lower-case DNS name. Only a name that the gateway itself looks up
/// can have a final dot, from [`HostPort::parse_for_lookup`], and it is never displayed.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Host {
    Ip(IpAddr),
    Name(String),
}

impl Host {
    pub fn parse(text: &str) -> Result<Self, BadAddress> {
        if let Ok(ip) = text.parse::<IpAddr>() {
            return Ok(Self::Ip(ip.to_canonical()));
        }
        let name = text.strip_suffix('.').unwrap_or(text);
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && !label.starts_with('-')
                && !label.ends_with('-')
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_')
        };
        // A numeric last label is a mistyped IPv4 address, which some resolvers would still accept.
        let is_numeric = name.rsplit('.').next().is_some_and(|last| last.bytes().all(|b| b.is_ascii_digit()));
        if name.len() > 253 || is_numeric || !name.split('.').all(is_label) {
            return Err(BadAddress::Host);
        }
        Ok(Self::Name(name.to_ascii_lowercase()))
    }

    /// Whether this name means something only inside a Kubernetes cluster.
    pub fn is_cluster_internal(&self) -> bool {
        let name = self.name().unwrap_or_default().trim_end_matches('.');
        name.ends_with(".svc") || name.ends_with(".cluster.local")
    }

    pub fn ip(&self) -> Option<IpAddr> {
        match self {
            &Self::Ip(ip) => Some(ip),
            Self::Name(_) => None,
        }
    }

    /// The name to look up, with its final dot if it has one.
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Ip(_) => None,
            Self::Name(name) => Some(name),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Name(name) => name.trim_end_matches('.').fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostPort {
    pub host: Host,
    pub port: u16,
}

impl HostPort {
    /// For people: the address, and for a name also the IP that it stands for here.
    pub fn label(&self, ip: Option<IpAddr>) -> String {
        match (&self.host, ip) {
            (Host::Name(_), Some(ip)) => format!("{self} ({ip})"),
            _ => self.to_string(),
        }
    }

    /// Reads `host:port` or `[v6]:port`, and with a default port also a host alone.
    pub fn parse(text: &str, default_port: Option<u16>) -> Result<Self, BadAddress> {
        let (host, port) = if let Some(bracketed) = text.strip_prefix('[') {
            let (ip, rest) = bracketed.split_once(']').ok_or(BadAddress::Host)?;
            ip.parse::<Ipv6Addr>().map_err(|_| BadAddress::Host)?;
            (ip, if rest.is_empty() { None } else { Some(rest.strip_prefix(':').ok_or(BadAddress::Port)?) })
        } else if text.parse::<Ipv6Addr>().is_ok() {
            (text, None)
        } else {
            text.rsplit_once(':')
                .filter(|(host, _)| !host.contains(':'))
                .map_or((text, None), |(h, p)| (h, Some(p)))
        };
        let host = Host::parse(host)?;
        let port = match port {
            None => default_port.ok_or(BadAddress::NoPort)?,
            Some(digits) => digits
                .parse()
                .ok()
                .filter(|&port| port != 0 && !digits.starts_with('+'))
                .ok_or(BadAddress::Port)?,
        };
        Ok(Self { host, port })
    }

    /// As [`Self::parse`], but keeps a name's final dot, which keeps it from the DNS search list.
    pub fn parse_for_lookup(text: &str, default_port: Option<u16>) -> Result<Self, BadAddress> {
        Ok(Self::parse(text, default_port)?.with_final_dot_of(text))
    }

    /// Puts back the final dot that parsing `text` has dropped, if any.
    pub fn with_final_dot_of(mut self, text: &str) -> Self {
        if let Host::Name(name) = &mut self.host
            && (text.ends_with('.') || text.contains(".:"))
        {
            name.push('.');
        }
        self
    }

    /// The text from which [`Self::parse_for_lookup`] gives this address again.
    pub fn text_for_lookup(&self) -> String {
        self.host.name().map_or_else(|| self.to_string(), |name| format!("{name}:{}", self.port))
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Ip(IpAddr::V6(ip)) => write!(f, "[{ip}]:{}", self.port),
            host => write!(f, "{host}:{}", self.port),
        }
    }
}

impl From<SocketAddr> for HostPort {
    fn from(address: SocketAddr) -> Self {
        Self { host: Host::Ip(address.ip().to_canonical()), port: address.port() }
    }
}

impl TryFrom<String> for HostPort {
    type Error = BadAddress;

    fn try_from(text: String) -> Result<Self, BadAddress> {
        Self::parse(&text, None)
    }
}

impl From<HostPort> for String {
    fn from(address: HostPort) -> Self {
        address.to_string()
    }
}

/// An HTTP CONNECT proxy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpProxy {
    pub address: HostPort,
    /// `user:password`, percent-decoded.
    pub credentials: Option<Secret>,
}

impl HttpProxy {
    /// As the configuration takes it.
    pub fn url(&self) -> Secret {
        let encode = |part| utf8_percent_encode(part, NON_ALPHANUMERIC);
        let credentials =
            self.credentials.as_ref().and_then(|credentials| credentials.expose().split_once(':'));
        let credentials =
            credentials.map(|(user, password)| format!("{}:{}@", encode(user), encode(password)));
        Secret::new(format!("http://{}{}", credentials.unwrap_or_default(), self.address.text_for_lookup()))
    }
}

/// The kind of an IP that is never dialled, if this is one. A name must not lead to a cloud's metadata
/// server, or by way of 0.0.0.0 to this machine.
pub fn forbidden(ip: IpAddr) -> Option<&'static str> {
    match ip.to_canonical() {
        ip if ip.is_unspecified() => Some("unspecified"),
        ip if ip.is_multicast() => Some("multicast"),
        IpAddr::V4(ip) if ip.is_link_local() => Some("link-local"),
        IpAddr::V6(ip) if ip.is_unicast_link_local() => Some("link-local"),
        _ => None,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Networks(pub Vec<IpNet>);

impl Networks {
    /// `::ffff:a.b.c.d`, which dual-stack listeners report, counts as `a.b.c.d`.
    pub fn contains(&self, ip: IpAddr) -> bool {
        self.0.iter().any(|network| network.contains(&ip.to_canonical()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_become_canonical() {
        for (text, canonical) in [
            ("GW.Example.com.:443", "gw.example.com:443"),
            ("gw", "gw:17070"),
            ("203.0.113.1", "203.0.113.1:17070"),
            ("2001:DB8::1", "[2001:db8::1]:17070"),
            ("[2001:db8:0::1]:5", "[2001:db8::1]:5"),
            ("[::ffff:10.0.0.1]:5", "10.0.0.1:5"),
        ] {
            assert_eq!(HostPort::parse(text, Some(17070)).unwrap().to_string(), canonical);
        }
    }

    #[test]
    fn a_final_dot_is_kept_for_the_lookup_and_never_displayed() {
        for (text, kept, shown) in [
            ("PG.db.svc.:1", "pg.db.svc.:1", "pg.db.svc:1"),
            ("pg.db.svc.", "pg.db.svc.:1", "pg.db.svc:1"),
            ("pg.db.svc", "pg.db.svc:1", "pg.db.svc:1"),
        ] {
            let address = HostPort::parse_for_lookup(text, Some(1)).unwrap();
            assert_eq!((address.text_for_lookup(), address.to_string()), (kept.into(), shown.into()));
            assert!(address.host.is_cluster_internal());
        }
    }

    #[test]
    fn malformed_addresses_say_which_part_is_wrong() {
        for text in ["", ":1", "a b:1", "10.0.0.256:1", "10.1:1", "[gw]:1", "a..b:1", "a:b:c", "https://gw:1"]
        {
            assert_eq!(HostPort::parse(text, Some(1)), Err(BadAddress::Host), "{text}");
        }
        for text in ["gw:", "gw:0", "gw:65536", "gw:+1", "[::1]1"] {
            assert_eq!(HostPort::parse(text, Some(1)), Err(BadAddress::Port), "{text}");
        }
        assert_eq!(HostPort::parse("gw", None), Err(BadAddress::NoPort));
    }

    #[test]
    fn mapped_addresses_match_ipv4_networks() {
        let networks = Networks(vec!["10.0.0.0/8".parse().unwrap()]);
        assert!(networks.contains("::ffff:10.1.2.3".parse().unwrap()));
        assert!(!networks.contains("11.0.0.0".parse().unwrap()));
    }
}
