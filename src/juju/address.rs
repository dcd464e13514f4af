//! How Juju spells and classifies the addresses of a controller.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::net::{BadAddress, Host, HostPort};

/// How far an address reaches, in Juju's words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scope {
    Public,
    LocalCloud,
    LocalFan,
    LocalMachine,
    LinkLocal,
    /// Names, and addresses that are not unicast.
    #[default]
    #[serde(rename = "", other)]
    Unknown,
}

impl Scope {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Public => "public",
            Self::LocalCloud => "local-cloud",
            Self::LocalFan => "local-fan",
            Self::LocalMachine => "local-machine",
            Self::LinkLocal => "link-local",
            Self::Unknown => "",
        }
    }
}

/// The scope that Juju derives from an address. A cloud provider may claim another, which is not trusted.
pub fn scope_of(host: &Host) -> Scope {
    let Host::Ip(ip) = host else { return Scope::Unknown };
    match ip.to_canonical() {
        ip if ip.is_loopback() => Scope::LocalMachine,
        IpAddr::V4(ip) if ip.is_private() => Scope::LocalCloud,
        IpAddr::V6(ip) if ip.is_unique_local() => Scope::LocalCloud,
        IpAddr::V4(ip) if ip.octets()[0] >= 240 => Scope::LocalFan,
        IpAddr::V4(ip) if ip.is_link_local() => Scope::LinkLocal,
        IpAddr::V6(ip) if ip.is_unicast_link_local() => Scope::LinkLocal,
        ip if ip.is_multicast() || ip.is_unspecified() => Scope::Unknown,
        _ => Scope::Public,
    }
}

/// Public as Juju has it, but for 100.64.0.0/10: carriers and clouds use that inside their own networks.
pub fn is_public(ip: IpAddr) -> bool {
    let is_shared = matches!(ip.to_canonical(), IpAddr::V4(ip) if matches!(ip.octets(), [100, 64..=127, ..]));
    scope_of(&Host::Ip(ip)) == Scope::Public && !is_shared
}

/// One address in the `servers` of a Login result or a redirect.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Server {
    pub value: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub scope: Scope,
    pub port: i64,
}

impl From<&HostPort> for Server {
    fn from(address: &HostPort) -> Self {
        let kind = match address.host {
            Host::Ip(IpAddr::V4(_)) => "ipv4",
            Host::Ip(IpAddr::V6(_)) => "ipv6",
            Host::Name(_) => "hostname",
        };
        Self {
            value: address.host.to_string(),
            kind: kind.to_owned(),
            scope: scope_of(&address.host),
            port: address.port.into(),
        }
    }
}

impl TryFrom<&Server> for HostPort {
    type Error = BadAddress;

    fn try_from(server: &Server) -> Result<Self, BadAddress> {
        let port = u16::try_from(server.port).ok().filter(|&port| port != 0).ok_or(BadAddress::Port)?;
        Ok(Self { host: Host::parse(&server.value)?, port })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn scopes_follow_juju_and_public_leaves_out_the_shared_range() {
        for (text, scope, public) in [
            ("127.0.0.2", "local-machine", false),
            ("::1", "local-machine", false),
            ("172.31.0.1", "local-cloud", false),
            ("::ffff:10.0.0.1", "local-cloud", false),
            ("fd00::1", "local-cloud", false),
            ("252.0.0.1", "local-fan", false),
            ("169.254.0.1", "link-local", false),
            ("fe80::1", "link-local", false),
            ("239.0.0.1", "", false),
            ("::", "", false),
            ("100.64.0.1", "public", false),
            ("100.128.0.1", "public", true),
            ("203.0.113.1", "public", true),
            ("2001:db8::1", "public", true),
        ] {
            let ip = text.parse().unwrap();
            assert_eq!((scope_of(&Host::Ip(ip)).as_str(), is_public(ip)), (scope, public), "{text}");
        }
    }

    #[test]
    fn servers_are_spelled_as_login_does() {
        for (text, spelled) in [
            (
                "[2001:db8::1]:5",
                json!({"value": "2001:db8::1", "type": "ipv6", "scope": "public", "port": 5}),
            ),
            ("gw.test:443", json!({"value": "gw.test", "type": "hostname", "scope": "", "port": 443})),
        ] {
            let address = HostPort::parse(text, None).unwrap();
            assert_eq!(json!(Server::from(&address)), spelled);
            assert_eq!(HostPort::try_from(&Server::deserialize(spelled).unwrap()), Ok(address));
        }
        let odd = Server::deserialize(json!({"value": "a", "scope": "new", "port": 70000})).unwrap();
        assert_eq!((odd.scope, HostPort::try_from(&odd)), (Scope::Unknown, Err(BadAddress::Port)));
    }
}
