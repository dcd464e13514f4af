//! The HTTP proxy that the environment names, by the rules of `juju`. They are not quite Go's or curl's.

use ipnet::IpNet;

use crate::config::ValueError;
use crate::controller::upstream::Destination;
use crate::net::{Host, HostPort, HttpProxy};

/// In the order in which they count. Juju takes the HTTP proxy for HTTPS too.
const PROXY: [&str; 4] = ["https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY"];
const NO_PROXY: [&str; 2] = ["no_proxy", "NO_PROXY"];

/// `controller` with the addresses that are dialled directly, then with those that go through the proxy. Either is
/// left out if it has none. An error says why the proxy cannot be used.
pub fn by_proxy(
    controller: &Destination,
    variable: impl Fn(&str) -> Option<String>,
) -> Vec<Result<Destination, String>> {
    let first_set = |names: &[&'static str]| {
        names.iter().find_map(|&name| Some((name, variable(name).filter(|value| !value.is_empty())?)))
    };
    let Some((name, url)) = first_set(&PROXY).filter(|_| controller.proxy.is_none()) else {
        return vec![Ok(controller.clone())];
    };
    let (_, no_proxy) = first_set(&NO_PROXY).unwrap_or_default();
    let (direct, proxied): (Vec<_>, Vec<_>) =
        controller.addresses.iter().cloned().partition(|address| is_exempt(&address.host, &no_proxy));
    let url = if url.contains("://") { url } else { format!("http://{url}") };
    let proxy = url.parse::<HttpProxy>().map(Some).map_err(|ValueError { message, remedy }| {
        format!("the proxy in {name} cannot be used: {message}; {remedy}, or list the controller in NO_PROXY")
    });
    let groups =
        [(direct, Ok(None)), (proxied, proxy)].into_iter().filter(|(addresses, _)| !addresses.is_empty());
    groups
        .map(|(addresses, proxy)| Ok(Destination { addresses, proxy: proxy?, ..controller.clone() }))
        .collect()
}

/// An entry's port is ignored, a domain covers itself with or without a leading dot, and a name is never
/// resolved to be compared with a network.
fn is_exempt(host: &Host, no_proxy: &str) -> bool {
    let text = host.to_string();
    let covers = |entry: &str| {
        let listed = HostPort::parse(entry.strip_prefix('.').unwrap_or(entry), Some(1));
        match (entry.parse::<IpNet>(), host) {
            (Ok(network), Host::Ip(ip)) => network.contains(ip),
            _ => listed.is_ok_and(|listed| format!(".{text}").ends_with(&format!(".{}", listed.host))),
        }
    };
    let is_local = text == "localhost" || matches!(host, Host::Ip(ip) if ip.is_loopback());
    is_local || no_proxy == "*" || no_proxy.split(',').map(str::trim).any(covers)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::CaCert;

    #[test]
    fn no_proxy_takes_networks_addresses_and_domains() {
        for (host, no_proxy, expected) in [
            ("127.0.0.2", "", true),
            ("localhost", "", true),
            ("10.0.0.5", "*", true),
            ("10.0.0.5", "a.test, 10.0.0.0/24,", true),
            ("10.0.1.5", "10.0.0.0/24,,10.0.1.50", false),
            ("10.0.0.5", "10.0.0.5:443", true),
            ("fd00::5", "fd00::/64", true),
            ("fd00::5", "[fd00::5]:17070", true),
            ("juju.corp.test", "CORP.test", true),
            ("corp.test", ".corp.test:80", true),
            ("juju.mycorp.test", "corp.test,10.0.0.0/8", false),
        ] {
            assert_eq!(is_exempt(&Host::parse(host).unwrap(), no_proxy), expected, "{host} in {no_proxy}");
        }
    }

    #[test]
    fn each_address_goes_the_way_that_juju_would_take() {
        let controller = Destination {
            name: "prod".into(),
            uuid: "c0ffee00-0000-4000-8000-000000000001".parse().unwrap(),
            addresses: ["10.0.0.5:1", "juju.test:1"].map(|text| HostPort::parse(text, None).unwrap()).into(),
            ca_cert: CaCert::System,
            proxy: None,
            spaces: Vec::new(),
            subnets: Default::default(),
        };
        for (variables, expected) in [
            ("", &["2 directly"][..]),
            ("HTTPS_PROXY=10.9.0.1:3128 NO_PROXY=10.0.0.0/8", &["1 directly", "1 by 10.9.0.1:3128"]),
            ("HTTPS_PROXY=a:1 https_proxy=http://me:p%40ss@b:2/ no_proxy=x NO_PROXY=*", &["2 by b:2"]),
            ("https_proxy= HTTP_PROXY=c", &["2 by c:80"]),
            ("https_proxy=socks5://a:1 no_proxy=*", &["2 directly"]),
            (
                "https_proxy=https://me:hunter2@a:1",
                &["the proxy in https_proxy cannot be used: only plain HTTP"],
            ),
        ] {
            let variable = |name: &str| {
                variables
                    .split(' ')
                    .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
            };
            let describe = |Destination { addresses, proxy, .. }| match proxy {
                Some(proxy) => format!("{} by {}", addresses.len(), proxy.address),
                None => format!("{} directly", addresses.len()),
            };
            let found =
                by_proxy(&controller, variable).into_iter().map(|way| way.map_or_else(|why| why, describe));
            let found = Vec::from_iter(found);
            assert_eq!(found.len(), expected.len(), "{variables}: {found:?}");
            for (found, expected) in found.iter().zip(expected) {
                assert!(found.starts_with(expected) && !found.contains("hunter2"), "{variables}: {found}");
            }
        }
    }
}
