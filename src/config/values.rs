//! Single values, read as people write them.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use http::Uri;
use ipnet::{IpNet, Ipv4Net};

use super::{Name, ValueError};
use crate::juju::canonical_user;
use crate::net::{BadAddress, Host, HostPort, HttpProxy};
use crate::secret::Secret;

const LONGEST_DURATION: Duration = Duration::from_secs(24 * 60 * 60);

/// The name of a controller, service, site, link or space.
pub fn name(text: &str) -> Result<Name, ValueError> {
    let is_valid = text.len() <= 63
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    is_valid.then(|| text.into()).ok_or_else(|| {
        ValueError::new(
            "not a usable name",
            "use up to 63 letters, digits, `-`, `_` and `.`, starting with a letter or digit",
        )
    })
}

pub fn path(text: &str) -> Result<&str, ValueError> {
    let empty = || ValueError::new("the path is empty", "name a file or directory");
    Some(text).filter(|text| !text.is_empty()).ok_or_else(empty)
}

pub fn uuid<T: FromStr>(text: &str) -> Result<T, ValueError> {
    let canonical = uuid::Uuid::try_parse(text).ok().and_then(|id| id.hyphenated().to_string().parse().ok());
    canonical
        .ok_or_else(|| ValueError::new("not a UUID", "write 32 hexadecimal digits in groups of 8-4-4-4-12"))
}

/// The id of a grant or token, or the fingerprint of an admitted macaroon.
pub fn token_id(text: &str) -> Result<String, ValueError> {
    let remedy = "use the id that `grant`, `invite`, `token` or `status` printed";
    // A token is a JWT, whose header always begins so.
    if text.starts_with("eyJ") {
        return Err(ValueError::new("this is a whole token, not its id", remedy));
    }
    if !(1..=128).contains(&text.len())
        || !text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    {
        return Err(ValueError::new("not an id", remedy));
    }
    // Ids are hexadecimal, and one that was retyped in capitals must still revoke.
    let is_hexadecimal = text.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    Ok(if is_hexadecimal { text.to_ascii_lowercase() } else { text.to_owned() })
}

pub fn fingerprint(text: &str) -> Result<String, ValueError> {
    let is_valid = text.len() == 32 && text.chars().all(|c| c.is_ascii_hexdigit());
    is_valid.then(|| text.to_ascii_lowercase()).ok_or_else(|| {
        ValueError::new("not a fingerprint", "use the 32 hexadecimal digits that `cmr-gateway status` shows")
    })
}

/// The operator's note on a credential.
pub fn label(text: &str) -> Result<String, ValueError> {
    let text = text.trim();
    let is_valid = (1..=100).contains(&text.chars().count()) && crate::text::printable(text) == text;
    is_valid
        .then(|| text.to_owned())
        .ok_or_else(|| ValueError::new("not a usable label", "write up to 100 characters on one line"))
}

pub fn user(text: &str) -> Result<String, ValueError> {
    let user = canonical_user(text);
    let is_valid = (1..=255).contains(&user.len())
        && user.chars().all(|c| c.is_ascii_alphanumeric() || ".+-_@".contains(c));
    is_valid.then_some(user).ok_or_else(|| {
        ValueError::new(
            "not a Juju user's name",
            "write one name as `juju users` shows it, such as bob or bob@external",
        )
    })
}

/// `host:port`, also inside the URL of an API endpoint.
pub fn address(text: &str, default_port: Option<u16>) -> Result<HostPort, ValueError> {
    read_address(text, |authority| HostPort::parse(authority, default_port))
}

/// An address that a gateway looks up and dials, so a name keeps its final dot.
pub fn dialled(text: &str, default_port: Option<u16>) -> Result<HostPort, ValueError> {
    read_address(text, |authority| HostPort::parse_for_lookup(authority, default_port))
}

fn read_address(
    text: &str,
    parse: impl Fn(&str) -> Result<HostPort, BadAddress>,
) -> Result<HostPort, ValueError> {
    let url = text.parse::<Uri>().ok().filter(|url| {
        has_scheme(url, &["wss", "https", "tcp"]) && matches!(url.path().trim_end_matches('/'), "" | "/api")
    });
    let authority = url.as_ref().and_then(Uri::authority).map_or(text, |authority| authority.as_str());
    if authority.contains('/') {
        return Err(ValueError::new(
            "expected an address, found a URL or a path",
            "write HOST:PORT; only TLS is spoken, and only to a controller at the root of its host",
        ));
    }
    parse(authority).map_err(|error| {
        let message = match error {
            BadAddress::Host if authority.contains('%') => "an IPv6 address with a zone is never dialled",
            BadAddress::Host => "the host is neither an IP address nor a DNS name",
            BadAddress::Port => "the port is not a number from 1 to 65535",
            BadAddress::NoPort => "the port is missing",
        };
        ValueError::new(message, "write one HOST:PORT, with IPv6 in brackets")
    })
}

fn has_scheme(url: &Uri, known: &[&str]) -> bool {
    url.scheme_str().is_some_and(|scheme| known.iter().any(|known| known.eq_ignore_ascii_case(scheme)))
}

/// An address that others are told to dial.
pub fn advertised(text: &str, default_port: Option<u16>) -> Result<HostPort, ValueError> {
    dialable_elsewhere(address(text, default_port)?)
}

pub fn dialable_elsewhere(address: HostPort) -> Result<HostPort, ValueError> {
    let flaw = unusable(&address.host).or(address.host.is_cluster_internal().then_some("cluster-internal"));
    match flaw {
        Some(flaw) => Err(ValueError::new(
            format!("{address} is {flaw}, so a caller elsewhere cannot dial it"),
            "give the name or address at which callers reach this gateway",
        )),
        None => Ok(address),
    }
}

/// Why a host is never dialled, if so.
pub fn unusable(host: &Host) -> Option<&'static str> {
    match host {
        Host::Ip(ip) => crate::net::forbidden(*ip),
        Host::Name(_) => None,
    }
}

pub fn listen(text: &str) -> Result<SocketAddr, ValueError> {
    let parsed = match text.split_once(':') {
        Some(("localhost", port)) => port.parse().map(|port| (Ipv4Addr::LOCALHOST, port).into()).ok(),
        _ => text.parse::<SocketAddr>().ok(),
    };
    let mut address = parsed.ok_or_else(|| {
        ValueError::new(
            "not an IP address and port",
            "write IP:PORT, as in 0.0.0.0:17070 for every IPv4 interface or [::]:17070 for IPv6 too",
        )
    })?;
    address.set_ip(address.ip().to_canonical());
    Ok(address)
}

pub fn dns_server(text: &str) -> Result<SocketAddr, ValueError> {
    match address(text, Some(53))? {
        HostPort { host: Host::Ip(ip), port } => Ok((ip, port).into()),
        _ => Err(ValueError::new("a DNS server cannot be given by name", "write its IP address")),
    }
}

/// A CIDR as it was written, or one address.
pub fn network(text: &str) -> Result<IpNet, ValueError> {
    let (ip, length) = text.split_once('/').map_or((text, None), |(ip, length)| (ip, Some(length)));
    let network = ip.parse::<IpAddr>().ok().and_then(|ip| match length {
        Some(length) => IpNet::new(ip, length.parse().ok()?).ok(),
        None => Some(ip.into()),
    });
    network.map(unmapped).ok_or_else(|| {
        ValueError::new("not a network", "write one CIDR such as 198.51.100.0/24, or one IP address")
    })
}

/// Addresses are compared as IPv4 where they can be, so `::ffff:a.b.c.d/n` must be too.
fn unmapped(network: IpNet) -> IpNet {
    let IpNet::V6(v6) = network else { return network };
    let v4 = v6.addr().to_ipv4_mapped().zip(v6.prefix_len().checked_sub(96));
    v4.and_then(|(ip, length)| Ipv4Net::new(ip, length).ok()).map_or(network, IpNet::V4)
}

pub fn proxy(text: &str) -> Result<HttpProxy, ValueError> {
    let remedy =
        "write http://HOST:PORT or http://USER:PASSWORD@HOST:PORT, with the password percent-encoded";
    // A `/`, `?` or `#` in the password would make the user's name the host.
    let url =
        text.parse::<Uri>().ok().filter(|url| matches!(url.path(), "" | "/") && !text.contains(['?', '#']));
    let url = url.ok_or_else(|| ValueError::new("not the URL of a proxy", remedy))?;
    if url.scheme().is_some() && !has_scheme(&url, &["http"]) {
        return Err(ValueError::new("only plain HTTP CONNECT proxies are supported", remedy));
    }
    let authority = url.authority().map_or("", |authority| authority.as_str());
    let (credentials, host) =
        authority.rsplit_once('@').map_or((None, authority), |(user, host)| (Some(user), host));
    let address =
        dialled(host, url.scheme().map(|_| 80)).map_err(|error| ValueError::new(error.message, remedy))?;
    let credentials = credentials.map(|encoded| {
        let decoded = percent_encoding::percent_decode_str(encoded).decode_utf8();
        let decoded =
            decoded.map_err(|_| ValueError::new("the credentials are not UTF-8", "write % as %25"))?;
        Ok(Secret::new(if encoded.contains(':') { decoded.into_owned() } else { format!("{decoded}:") }))
    });
    Ok(HttpProxy { address, credentials: credentials.transpose()? })
}

impl FromStr for HttpProxy {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        proxy(text)
    }
}

pub fn duration(text: &str, shortest: Duration) -> Result<Duration, ValueError> {
    let duration = humantime::parse_duration(text).map_err(|_| {
        ValueError::new("not a duration", r#"write a number and its unit, as in "500ms", "10s" or "2m""#)
    })?;
    if !(shortest..=LONGEST_DURATION).contains(&duration) {
        let shortest = humantime::format_duration(shortest);
        return Err(ValueError::new("the duration is out of range", format!("use from {shortest} to 24h")));
    }
    Ok(duration)
}

pub fn size(text: &str) -> Result<usize, ValueError> {
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit: Option<usize> = match unit.trim().to_ascii_lowercase().as_str() {
        "" | "b" => Some(1),
        "kib" | "ki" => Some(1 << 10),
        "mib" | "mi" => Some(1 << 20),
        "gib" | "gi" => Some(1 << 30),
        "kb" => Some(1_000),
        "mb" => Some(1_000_000),
        "gb" => Some(1_000_000_000),
        _ => None,
    };
    let (number, unit) = digits.parse::<usize>().ok().zip(unit).ok_or_else(|| {
        ValueError::new(
            "not a size",
            r#"write a whole number and its unit, as in "256KiB", "32MiB" or "1GiB""#,
        )
    })?;
    let bytes = number.checked_mul(unit).filter(|&bytes| (1 << 10..=1 << 40).contains(&(bytes as u64)));
    bytes.ok_or_else(|| ValueError::new("the size is out of range", r#"use from "1KiB" to "1024GiB""#))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_that_juju_takes_is_read_or_refused_with_its_cause() {
        for (text, expected) in [
            ("WSS://[2001:db8::1]:1/api/", "[2001:db8::1]:1"),
            ("2001:db8::1", "[2001:db8::1]:17070"),
            ("jimm.test:443/prefix", "expected an address, found a URL or a path"),
            ("wss://jimm.test:443/prefix", "expected an address, found a URL or a path"),
            ("ws://juju.test:1", "expected an address, found a URL or a path"),
            ("[fe80::1%eth0]:17070", "an IPv6 address with a zone is never dialled"),
        ] {
            assert_eq!(address(text, Some(17070)).map_or_else(|error| error.message, String::from), expected);
        }
    }

    #[test]
    fn a_proxy_is_read_back_from_its_url_and_a_password_never_becomes_its_host() {
        for text in ["[fd00::1]:3128", "me:p@ss:w@proxy.test.:1", "HTTP://corp%5Cme:%2F%23%C3%A9@proxy/"] {
            let read = proxy(text).unwrap();
            assert_eq!(proxy(read.url().expose()).unwrap(), read);
        }
        for text in ["http://me:12/ss@proxy:1", "http://me:12#ss@proxy:1", "http://me:12?ss@proxy:1"] {
            assert!(proxy(text).unwrap_err().remedy.contains("percent-encoded"), "{text}");
        }
    }
}
