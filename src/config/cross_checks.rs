//! What loads, but is almost certainly not meant. Only `check` reports it, since a test bench may mean it.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::sockets::covers;
use super::{Config, Diagnostic, KeyLines, ValueError};
use crate::net::{Host, HostPort};

/// A key's path, and what is doubtful about it.
type Doubt<'a> = (Vec<&'a str>, ValueError);

/// `lines` are of the file that `config` was loaded from.
pub fn cross_check(config: &Config, lines: &KeyLines) -> Vec<Diagnostic> {
    if lines.has_no_keys() {
        let remedy = "restore it, or add a controller with `cmr-gateway init --from-juju NAME`";
        let error = ValueError::new("the file is empty, so the gateway would serve nothing", remedy);
        return vec![lines.problem_at(&[], error)];
    }
    doubts(config).into_iter().map(|(key, error)| lines.problem_at(&key, error)).collect()
}

fn doubts(config: &Config) -> Vec<Doubt<'_>> {
    let checks = [own_targets, shared_advertise, loopback_advertise, unreachable_rewrites];
    checks.into_iter().flat_map(|check| check(config)).collect()
}

fn own_targets(config: &Config) -> Vec<Doubt<'_>> {
    let services = config.services.values().filter_map(|service| {
        let is_own = |target: &&HostPort| {
            let is_listened_on = |ip: IpAddr| {
                // Of the IPs that a wildcard covers, only loopback is known to be this machine's.
                (service.entrances.listen)
                    .filter(|listen| listen.port() == target.port && (listen.ip() == ip || ip.is_loopback()))
                    .is_some_and(|listen| covers(listen, (ip, target.port).into()))
            };
            **target == service.advertise || known_ips(&target.host).into_iter().any(is_listened_on)
        };
        let target = service.targets.iter().find(is_own)?;
        let message = format!("{target} is this service itself, so its callers would go round in a loop");
        let error = ValueError::new(message, "give the workload's own address");
        Some((vec!["services", &service.name, "targets"], error))
    });
    services.collect()
}

fn shared_advertise(config: &Config) -> Vec<Doubt<'_>> {
    let services = config.services.values().filter_map(|service| {
        let first = config.services.values().find(|other| other.advertise == service.advertise)?;
        let message =
            format!("service {} has {} too, and callers can reach only one", first.name, first.advertise);
        let error = ValueError::new(message, "give each its own port or host");
        (first.name != service.name).then(|| (vec!["services", &service.name, "advertise"], error))
    });
    services.collect()
}

fn loopback_advertise(config: &Config) -> Vec<Doubt<'_>> {
    let controllers = config.controllers.values().map(|c| (vec!["controllers", &c.name], &c.advertise[..]));
    let services =
        config.services.values().map(|s| (vec!["services", &s.name], std::slice::from_ref(&s.advertise)));
    let exports = config.exports.values().map(|e| (vec!["exports", &e.name], &e.advertise[..]));
    let hub = config.hub.iter().map(|hub| (vec!["hub"], &hub.advertise[..]));
    let all = controllers.chain(services).chain(exports).chain(hub).filter_map(|(mut key, addresses)| {
        let address =
            addresses.iter().find(|address| known_ips(&address.host).iter().any(IpAddr::is_loopback))?;
        key.push("advertise");
        let message = format!("{address} is loopback, so a caller on another machine would dial itself");
        Some((key, ValueError::new(message, "give the name or address at which others reach this gateway")))
    });
    all.collect()
}

fn unreachable_rewrites(config: &Config) -> Vec<Doubt<'_>> {
    let offers: BTreeSet<_> = config.rewrites.iter().map(|rewrite| rewrite.offer).collect();
    let refused =
        offers.into_iter().filter(|&offer| !config.controllers.values().any(|c| c.allows_offer(offer)));
    let doubt = |offer| {
        let message = format!("offer {offer} is in no controller's allow_offers, so its rule never applies");
        (vec!["rewrites"], ValueError::new(message, "add the offer there, or correct the rule's `offer`"))
    };
    refused.map(doubt).collect()
}

/// Without asking DNS.
fn known_ips(host: &Host) -> Vec<IpAddr> {
    match host {
        Host::Ip(ip) => vec![ip.to_canonical()],
        Host::Name(name) if name.rsplit('.').next() == Some("localhost") => {
            vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]
        }
        Host::Name(_) => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::config::load;
    use crate::config::tests::{PROD, UUID};

    fn doubted(text: &str) -> Vec<String> {
        let config = load::parse(text, Path::new("gw.toml")).unwrap();
        doubts(&config).iter().map(|(key, _)| key.join(".")).collect()
    }

    fn service(name: &str, listen: &str, target: &str, advertise: &str) -> String {
        format!(
            "[services.{name}]\nlisten = '{listen}'\ntargets = ['10.9.9.9:1', '{target}']\n\
             advertise = '{advertise}'\nallow_from = '10.0.0.0/8'\n"
        )
    }

    #[test]
    fn a_service_that_targets_itself_is_noticed_however_it_is_spelled() {
        for (listen, target, is_own) in [
            ("10.0.0.1:5432", "10.0.0.1:5432", true),
            ("0.0.0.0:5432", "127.0.0.1:5432", true),
            ("[::]:5432", "127.0.0.2:5432", true),
            ("127.0.0.1:5432", "LOCALHOST:5432", true),
            ("0.0.0.0:5432", "GW.test:6432", true),
            ("0.0.0.0:5432", "10.0.0.2:5432", false),
            ("0.0.0.0:5432", "127.0.0.1:5433", false),
            ("10.0.0.1:5432", "127.0.0.1:5432", false),
        ] {
            let expected = Vec::from_iter(is_own.then_some("services.a.targets"));
            assert_eq!(doubted(&service("a", listen, target, "gw.test:6432")), expected, "{listen} {target}");
        }
    }

    #[test]
    fn an_advertise_is_neither_shared_nor_loopback() {
        let first = service("a", "0.0.0.0:1", "db.test:1", "gw.test:1");
        let with = |advertise| doubted(&(first.clone() + &service("b", "0.0.0.0:2", "db.test:1", advertise)));
        assert_eq!(with("gw.test:2"), [""; 0]);
        for advertise in ["GW.test:1", "127.0.0.9:2", "[::1]:2", "localhost:2"] {
            assert_eq!(with(advertise), ["services.b.advertise"], "{advertise}");
        }
        assert_eq!(doubted(&PROD.replace("gw.example.com", "localhost")), ["controllers.prod.advertise"]);
        assert_eq!(doubted("[hub]\nlisten = '0.0.0.0:443'\nadvertise = '127.0.0.1'"), ["hub.advertise"]);
    }

    #[test]
    fn a_rewrite_needs_a_controller_that_allows_its_offer() {
        let with =
            |keys: &str| doubted(&format!("{PROD}{keys}\n[[rewrites]]\noffer = '{UUID}'\negress = 'source'"));
        assert_eq!(with(""), [""; 0]);
        assert_eq!(with(&format!("allow_offers = '{UUID}'")), [""; 0]);
        assert_eq!(with(&format!("allow_offers = '{}'", UUID.replace('a', "b"))), ["rewrites"]);
    }
}
