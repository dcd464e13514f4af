//! The address policy, by example and against a model that follows the documented table row by row.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};

use super::{address, seeded, space};
use crate::config::{Space, SpaceUse};
use crate::controller::upstream::Destination;
use crate::controller::upstream::policy::{Rule, candidates, names};
use crate::dial::{LookupError, Resolution};
use crate::net::{HttpProxy, Networks};

const PUBLIC: [&str; 3] = ["203.0.113.1", "203.0.113.200", "2001:db8::1"];
const PRIVATE: [&str; 7] = ["10.1.0.1", "10.2.0.1", "100.64.0.1", "252.0.0.1", "127.0.0.1", "fd00::1", "::1"];
const UNROUTABLE: [&str; 6] = ["0.0.0.0", "::", "169.254.0.9", "fe80::1", "224.0.0.1", "ff0e::1"];
const NAMES: [&str; 4] = ["a.test", "b.test", "c.ns.svc", "d.ns.svc.cluster.local"];
const CIDRS: [&str; 7] =
    ["0.0.0.0/0", "::/0", "10.0.0.0/8", "10.1.0.0/16", "203.0.113.128/25", "fd00::/8", "127.0.0.0/8"];

fn controller(addresses: &[&str]) -> Destination {
    (&super::controller(addresses)).into()
}

fn ips() -> Vec<&'static str> {
    [&PUBLIC[..], &PRIVATE, &UNROUTABLE].concat()
}

fn answer(ips: &[&str]) -> Resolution {
    let addresses = ips.iter().map(|ip| ip.parse().unwrap()).collect();
    Resolution { addresses, error: ips.is_empty().then_some(LookupError::NoSuchName) }
}

/// No two private IPs here share a network, so an IP is on a configured one only if it is among `configured_ips`.
fn naive_rank(spaces: &[Space], configured_ips: &[&str], is_configured: bool, ip: &str) -> Option<u8> {
    let is_in =
        |usage| spaces.iter().any(|space| space.usage == usage && space.cidrs.contains(ip.parse().unwrap()));
    let rows = [
        (is_in(SpaceUse::Never), None),
        (UNROUTABLE.contains(&ip), None),
        (is_in(SpaceUse::Prefer), Some(1)),
        (is_configured && PUBLIC.contains(&ip), Some(2)),
        (is_configured, Some(3)),
        (PUBLIC.contains(&ip), Some(4)),
        (is_in(SpaceUse::Allow), Some(5)),
        (configured_ips.contains(&ip) && !["127.0.0.1", "::1"].contains(&ip), Some(6)),
    ];
    rows.into_iter().find(|(matches, _)| *matches)?.1
}

fn spaces() -> impl Strategy<Value = Vec<Space>> {
    let usage = select(vec![SpaceUse::Prefer, SpaceUse::Allow, SpaceUse::Never]);
    prop::collection::vec(
        (usage, select(CIDRS.to_vec())).prop_map(|(usage, cidr)| space(cidr, usage, cidr)),
        0..4,
    )
}

fn hosts() -> impl Strategy<Value = Vec<&'static str>> {
    subsequence([ips(), NAMES.to_vec()].concat(), 0..8).prop_shuffle()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn what_is_dialled_and_in_what_order_agrees_with_the_model(
        (configured, learned) in (hosts(), hosts()),
        spaces in spaces(),
        records in prop::collection::vec(subsequence(ips(), 0..3), NAMES.len()),
        has_proxy: bool,
    ) {
        let dns: BTreeMap<_, _> = NAMES.into_iter().zip(records).collect();
        let configured_ips: Vec<_> = configured.iter().flat_map(|&host| dns.get(host).cloned().unwrap_or(vec![host])).collect();
        let (mut expected, mut looked_up) = (Vec::new(), Vec::new());
        for &host in configured.iter().chain(learned.iter().filter(|host| !configured.contains(host))) {
            let is_configured = configured.contains(&host);
            if !is_configured && host.contains(".svc") {
                continue;
            }
            looked_up.extend(dns.contains_key(host).then_some(host));
            let ips = dns.get(host).cloned().unwrap_or(vec![host]);
            let ranks: Option<Vec<u8>> = ips.iter().map(|ip| naive_rank(&spaces, &configured_ips, true, ip)).collect();
            if let Some(ranks) = ranks.filter(|_| is_configured && has_proxy) {
                expected.push((ranks.into_iter().min().unwrap_or(3), address(host)));
                continue;
            }
            expected.extend(ips.iter().filter_map(|ip| Some((naive_rank(&spaces, &configured_ips, is_configured, ip)?, address(ip)))));
        }
        expected.sort_by_key(|(rank, _)| *rank);
        looked_up.sort_unstable();

        let proxy = has_proxy.then(|| HttpProxy { address: address("proxy.test"), credentials: None });
        let controller = Destination { spaces, proxy, ..controller(&configured) };
        let learned: Vec<String> = learned.iter().map(|host| address(host).to_string()).collect();
        let answers = dns.iter().map(|(name, ips)| (name.to_string(), answer(ips))).collect();
        let actual = candidates(&controller, &learned, &answers);
        let dialled: Vec<_> = actual.iter().filter_map(|found| found.rule.rank().zip(found.target())).collect();
        prop_assert_eq!(dialled, expected);
        prop_assert_eq!(Vec::from_iter(names(&controller, &learned)), looked_up);
    }
}

#[test]
fn every_candidate_keeps_its_reason_and_space() {
    let spaces =
        vec![space("all", SpaceUse::Prefer, "10.0.0.0/8"), space("ha", SpaceUse::Never, "10.1.0.0/16")];
    let controller = Destination { spaces, ..controller(&["both.test", "gone.test", "slow.test"]) };
    let learned = ["", "[fe80::1]:1", "c.ns.svc:1", "[::ffff:192.168.0.1]:1"].map(String::from);
    let answers = [("both.test", answer(&["10.1.0.1", "10.2.0.1"])), ("gone.test", answer(&[]))];
    let found =
        candidates(&controller, &learned, &answers.map(|(name, answer)| (name.into(), answer)).into());
    let verdicts: Vec<_> =
        found.iter().map(|found| (&*found.text, found.rule, found.space.as_deref())).collect();
    let expected = [
        ("both.test:17070", Rule::PreferredSpace, Some("all")),
        ("both.test:17070", Rule::NeverSpace, Some("ha")),
        ("gone.test:17070", Rule::Unresolved, None),
        ("slow.test:17070", Rule::Resolving, None),
        ("", Rule::Malformed, None),
        ("[fe80::1]:1", Rule::NotRoutable, None),
        ("c.ns.svc:1", Rule::ClusterInternal, None),
        ("192.168.0.1:1", Rule::LearnedPrivate, None),
    ];
    assert_eq!(verdicts, expected);
}

#[test]
fn only_the_best_of_very_many_are_dialled() {
    let learned: Vec<String> = (1..=100).map(|n| format!("203.0.113.{n}:1")).collect();
    let found = candidates(&controller(&["10.0.0.1"]), &learned, &BTreeMap::new());
    assert_eq!(found[0].rule, Rule::Configured);
    assert_eq!(found.iter().filter(|found| found.rule == Rule::TooMany).count(), 37);
}

#[test]
fn a_configured_final_dot_reaches_the_lookup_but_not_the_status() {
    let mut controller = controller(&[]);
    controller.addresses.push(crate::net::HostPort::parse_for_lookup("juju.test.:1", None).unwrap());
    let learned = ["juju.test:1".to_owned()];
    assert_eq!(Vec::from_iter(names(&controller, &learned)), ["juju.test."]);
    let answer = Resolution { addresses: vec![[10, 0, 0, 1].into()], error: None };
    let found = candidates(&controller, &learned, &[("juju.test.".to_owned(), answer)].into());
    assert_eq!(
        (found.len(), &*found[0].text, found[0].target()),
        (1, "juju.test:1", Some(address("10.0.0.1:1")))
    );
}

#[test]
fn a_learned_address_is_dialled_last_if_it_is_on_a_configured_network() {
    let answers = [("db.test".into(), answer(&["10.1.0.5"])), ("gone.test".into(), answer(&[]))].into();
    for (configured, subnet, learned, rank) in [
        ("10.1.0.5", "", "10.1.0.6", Some(6)),
        ("10.1.0.5", "", "10.1.1.6", None),
        ("db.test", "", "10.1.0.6", Some(6)),
        ("fd00::5", "", "fd00::1:6", Some(6)),
        ("fd00::5", "", "fd00:0:0:1::6", None),
        ("10.1.0.5", "10.1.0.0/20", "10.1.1.6", Some(6)),
        ("10.1.0.5", "10.1.0.0/28", "10.1.0.99", None),
        ("10.1.0.5", "10.2.0.0/20", "10.2.0.6", None),
        ("gone.test", "10.1.0.0/20", "10.1.1.6", Some(6)),
        ("127.0.0.1", "127.0.0.0/8", "127.0.0.2", None),
        ("10.9.0.200", "", "10.9.0.6", None),
        ("10.9.0.6", "", "10.9.0.200", None),
    ] {
        let spaces = vec![space("ha", SpaceUse::Never, "10.9.0.0/25")];
        let subnets = Networks(subnet.parse().into_iter().collect());
        let controller = Destination { spaces, subnets, ..controller(&[configured]) };
        let found = candidates(&controller, &[address(learned).to_string()], &answers);
        let found = found.iter().find(|found| found.listed == Some(address(learned))).unwrap();
        assert_eq!(found.rule.rank(), rank, "{learned} beside {configured} in {subnet:?}");
        assert_eq!(found.is_still_allowed(&controller, false), rank.is_some());
        assert!(!found.is_still_allowed(&self::controller(&["192.168.0.1"]), false));
    }
}
