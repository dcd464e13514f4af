//! Sets of hosts and ports, as an export lists them.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::address::Host;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Destinations {
    pub hosts: Vec<HostSet>,
    pub ports: Vec<PortRange>,
}

impl Destinations {
    pub fn has_host(&self, host: &Host) -> bool {
        self.hosts.iter().any(|pattern| pattern.matches(host))
    }

    pub fn has_port(&self, port: u16) -> bool {
        self.ports.iter().any(|range| range.0.contains(&port))
    }

    pub fn networks(&self) -> impl Iterator<Item = IpNet> {
        self.hosts.iter().filter_map(|pattern| match pattern {
            HostSet::Network(network) => Some(*network),
            _ => None,
        })
    }
}

/// Names are in lower case, with no final dot.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum HostSet {
    Name(String),
    /// One or more labels in front of this name.
    Subdomains(String),
    Network(IpNet),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("neither a name, a name that starts with `*.`, an IP address nor a network")]
pub struct BadHostSet;

impl HostSet {
    pub fn matches(&self, host: &Host) -> bool {
        match (self, host) {
            (Self::Name(own), Host::Name(name)) => own == name.trim_end_matches('.'),
            (Self::Subdomains(zone), Host::Name(name)) => is_under(name.trim_end_matches('.'), zone),
            (Self::Network(network), Host::Ip(ip)) => network.contains(ip),
            _ => false,
        }
    }

    /// What DNS must send to an importer for these names. That takes in some which this does not match.
    pub fn zone(&self) -> Option<&str> {
        match self {
            Self::Name(zone) | Self::Subdomains(zone) => Some(zone),
            Self::Network(_) => None,
        }
    }

    pub fn is_in_zone(&self, name: &str) -> bool {
        self.zone().is_some_and(|zone| name == zone || is_under(name, zone))
    }

    /// Names are given IPv4 addresses.
    pub fn is_ipv6(&self) -> bool {
        matches!(self, Self::Network(IpNet::V6(_)))
    }

    /// Whether this matches every host that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Network(own), Self::Network(other)) => own.contains(other),
            (Self::Subdomains(zone), Self::Name(name)) => is_under(name, zone),
            (Self::Subdomains(zone), Self::Subdomains(other)) => zone == other || is_under(other, zone),
            _ => self == other,
        }
    }

    /// Two patterns share a host only if one covers the other.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.covers(other) || other.covers(self)
    }
}

fn is_under(name: &str, zone: &str) -> bool {
    name.strip_suffix(zone).is_some_and(|labels| labels.ends_with('.'))
}

impl FromStr for HostSet {
    type Err = BadHostSet;

    fn from_str(text: &str) -> Result<Self, BadHostSet> {
        if let Ok(network) = text.parse::<IpNet>() {
            return Ok(Self::Network(network.trunc()));
        }
        let zone = text.strip_prefix("*.");
        match (Host::parse(zone.unwrap_or(text)), zone) {
            (Ok(Host::Name(zone)), Some(_)) => Ok(Self::Subdomains(zone)),
            (Ok(Host::Name(name)), None) => Ok(Self::Name(name)),
            (Ok(Host::Ip(ip)), None) => Ok(Self::Network(IpAddr::into(ip))),
            _ => Err(BadHostSet),
        }
    }
}

impl fmt::Display for HostSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Subdomains(zone) => write!(f, "*.{zone}"),
            Self::Network(network) => network.fmt(f),
        }
    }
}

impl TryFrom<String> for HostSet {
    type Error = BadHostSet;

    fn try_from(text: String) -> Result<Self, BadHostSet> {
        text.parse()
    }
}

impl From<HostSet> for String {
    fn from(pattern: HostSet) -> Self {
        pattern.to_string()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PortRange(pub RangeInclusive<u16>);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("neither a port from 1 to 65535 nor a rising range of them")]
pub struct BadPortRange;

impl FromStr for PortRange {
    type Err = BadPortRange;

    fn from_str(text: &str) -> Result<Self, BadPortRange> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match [first, last].map(|port| port.trim().parse::<u16>()) {
            [Ok(first), Ok(last)] if (1..=last).contains(&first) => Ok(Self(first..=last)),
            _ => Err(BadPortRange),
        }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0.start(), self.0.end()) {
            (first, last) if first == last => first.fmt(f),
            (first, last) => write!(f, "{first}-{last}"),
        }
    }
}

impl TryFrom<String> for PortRange {
    type Error = BadPortRange;

    fn try_from(text: String) -> Result<Self, BadPortRange> {
        text.parse()
    }
}

impl From<PortRange> for String {
    fn from(range: PortRange) -> Self {
        range.to_string()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Few labels, some the ends of others, so that names often nearly match.
    fn labels() -> impl Strategy<Value = Vec<&'static str>> {
        prop::collection::vec(prop::sample::select(&["a", "ba", "b", "a-b"][..]), 1..4)
    }

    fn pattern(is_wild: bool, labels: &[&str]) -> HostSet {
        format!("{}{}", if is_wild { "*." } else { "" }, labels.join(".")).parse().unwrap()
    }

    proptest! {
        #[test]
        fn matching_agrees_with_comparing_labels(is_wild: bool, zone in labels(), name in labels(), shouts: bool) {
            let expected = if is_wild { name.len() > zone.len() && name.ends_with(&zone) } else { name == zone };
            let text = if shouts { name.join(".").to_uppercase() + "." } else { name.join(".") };
            prop_assert_eq!(pattern(is_wild, &zone).matches(&Host::parse(&text).unwrap()), expected);
        }

        #[test]
        fn patterns_overlap_exactly_when_some_name_matches_both(wild: [bool; 2], a in labels(), b in labels()) {
            let (first, second) = (pattern(wild[0], &a), pattern(wild[1], &b));
            let mut names = [a, b].into_iter().flat_map(|labels| [labels.join("."), format!("x.{}", labels.join("."))]);
            let is_shared = names.any(|name| [&first, &second].iter().all(|it| it.matches(&Host::Name(name.clone()))));
            prop_assert_eq!(first.overlaps(&second), is_shared);
            prop_assert_eq!(first.to_string().parse(), Ok(first));
        }
    }

    #[test]
    fn a_network_matches_addresses_and_never_names() {
        let network: HostSet = "10.64.140.0/24".parse().unwrap();
        let matches = |host| network.matches(&Host::parse(host).unwrap());
        assert!(matches("10.64.140.43") && matches("::ffff:10.64.140.43"));
        assert!(!matches("10.64.141.43") && !matches("10.64.140.43.example.com"));
    }

    #[test]
    fn what_is_no_pattern_or_range_is_refused() {
        for text in ["", "*", "*.", "a.*.b", "*a.b", "*.10.0.0.1", "10.0.0.0/33", "db:5432"] {
            assert_eq!(text.parse::<HostSet>(), Err(BadHostSet), "{text}");
        }
        for text in ["", "0", "65536", "9094-9092", "1-2-3", "-5"] {
            assert_eq!(text.parse::<PortRange>(), Err(BadPortRange), "{text}");
        }
        assert_eq!("9092 - 9094".parse(), Ok(PortRange(9092..=9094)));
    }
}
