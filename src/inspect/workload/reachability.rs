//! Which addresses probably mean nothing in another cloud.

use std::net::{IpAddr, Ipv4Addr};

use super::hosts::{self, Mention, Seen, has_suffix};
use super::observation::{FindingKind, Observation};
use super::settings::before_last_word;
use crate::juju::address::{Scope, is_public, scope_of};
use crate::juju::kubernetes::{PLACEHOLDER_PORT, is_pod_name, is_short_name};
use crate::net::Host;

const PLACEHOLDER: &str = "65535";
/// The bytes of a vector register.
const BLOCK: usize = 16;
/// The last labels that LXD, MAAS, OpenStack and the public clouds give their machines.
const MACHINE_DOMAINS: [&str; 6] = ["lxd", "maas", "internal", "novalocal", "openstacklocal", "localdomain"];
/// Public domains in which a name resolves to the IP that it spells.
const ENCODING_DOMAINS: [&str; 3] = ["nip.io", "sslip.io", "xip.io"];
/// Endings of names such as `postgresql-10.2.0.1.tar.gz`, whose numbers are a version.
const FILE_TYPES: [&str; 12] =
    ["bz2", "charm", "deb", "gz", "jar", "rpm", "snap", "tar", "tgz", "whl", "xz", "zip"];

/// Long values are documents, not addresses, and `egress-subnets` is where traffic comes from.
pub fn is_worth_examining(key: &str, value: &str) -> bool {
    value.len() <= hosts::SHORT
        && key != "egress-subnets"
        && may_hold_internal_address(value, false)
        && !names_a_credential(key)
}

/// Nothing of a credential may reach a finding, and a version such as 10.2.0.1 is no address.
pub fn names_a_credential(key: &str) -> bool {
    let has =
        |part: &str| key.as_bytes().windows(part.len()).any(|w| w.eq_ignore_ascii_case(part.as_bytes()));
    hosts::names_a_secret(key) || ["passw", "secret", "token", "credential", "version"].into_iter().any(has)
}

/// False only if `text`, a value or the JSON of many, holds no such address in a value that is worth examining.
/// Far quicker than a scan.
pub fn may_hold_internal_address(text: &str, ignores_jujus_keys: bool) -> bool {
    const STRETCH: usize = hosts::SHORT + 1;
    let text = text.as_bytes();
    text.chunks(STRETCH).enumerate().any(|(index, stretch)| {
        let is_in_long_value = stretch.len() == STRETCH && memchr::memchr(b'"', stretch).is_none();
        let (mut at, end) = (index * STRETCH, index * STRETCH + stretch.len());
        while at < end && !is_in_long_value {
            let mut places = places_to_check(text, at);
            while places != 0 {
                if is_marker(text, at + places.trailing_zeros() as usize / 8, ignores_jujus_keys) {
                    return true;
                }
                places &= places - 1;
            }
            at += BLOCK;
        }
        false
    })
}

/// A byte for each of the [`BLOCK`] places from `start` on, which is 1 wherever [`is_marker`] could be true.
#[inline(always)]
fn places_to_check(text: &[u8], start: usize) -> u128 {
    let mut padded;
    let window = match start.checked_sub(2).and_then(|from| text.get(from..)?.first_chunk()) {
        Some(window) => window,
        None => {
            let part = &text[start.saturating_sub(2)..text.len().min(start + BLOCK + 1)];
            padded = [0; BLOCK + 3];
            padded[2_usize.saturating_sub(start)..][..part.len()].copy_from_slice(part);
            &padded
        }
    };
    // With no branch in it, this loop compiles to vector instructions.
    let (mut places, mut at) = ([0; BLOCK], 0);
    while at < BLOCK {
        let (earlier, last, byte, next) = (window[at], window[at + 1], window[at + 2], window[at + 3]);
        let ends_number = (last | 2 == b'2') | (earlier | 1 == b'5');
        let is_dot = (byte == b'.') & (ends_number | (next as i8 >= b'A' as i8));
        let is_dash = (byte == b'-') & (ends_number | (last == b'u') | (next == b'e'));
        let is_colon = (byte == b':') & (last != b'"');
        places[at] = u8::from(is_dot | is_dash | is_colon | (byte == b'5') & (last == b'5'));
        at += 1;
    }
    u128::from_le_bytes(places)
}

fn is_marker(text: &[u8], at: usize, ignores_jujus_keys: bool) -> bool {
    let Some((before, [byte, after @ ..])) = text.split_at_checked(at) else { return false };
    // The end of a key such as `read-only-endpoints` is no name.
    let is_in_value = |rest: &[u8]| !rest.starts_with(b"\":");
    match (before, byte, after) {
        ([.., b'j', b'u', b'j', b'u'], b'-', rest) | ([.., b'6', b'5'], b'5', [b'3', b'5', rest @ ..]) => {
            is_in_value(rest)
        }
        (_, b'-', [b'e', ..]) => after.strip_prefix(b"endpoints").is_some_and(is_in_value),
        (
            [.., b'1', b'0']
            | [.., b'1', b'0', b'0']
            | [.., b'1', b'7' | b'9', b'2']
            | [.., b'2', b'4' | b'5', _],
            b'.' | b'-',
            [b'0'..=b'9', ..],
        ) => starts_with_three_numbers(after) && !is_in_ignored_key(before, ignores_jujus_keys),
        ([.., b'f' | b'F', _, _, last], b':', _) => last.is_ascii_hexdigit(),
        (_, b'.', [b'A'..=b'z', ..]) => {
            ["svc", "pod", "cluster."].iter().chain(&MACHINE_DOMAINS).chain(&ENCODING_DOMAINS).any(|label| {
                after.get(..label.len()).is_some_and(|start| start.eq_ignore_ascii_case(label.as_bytes()))
            })
        }
        _ => false,
    }
}

/// As the rest of an IPv4 address does, after its first number.
fn starts_with_three_numbers(text: &[u8]) -> bool {
    let start = text.iter().take(8).take_while(|byte| matches!(byte, b'0'..=b'9' | b'.' | b'-'));
    start.filter(|byte| !byte.is_ascii_digit()).count() >= 2
}

/// Whether `text` ends within an IPv4 address that opens the value of a key that nobody dials.
fn is_in_ignored_key(text: &[u8], ignores_jujus_keys: bool) -> bool {
    let digits = text.iter().rev().take(15).take_while(|byte| matches!(byte, b'0'..=b'9' | b'.')).count();
    let before = &text[..text.len() - digits];
    before.ends_with(br#""egress-subnets":""#)
        || ignores_jujus_keys
            && (before.ends_with(br#""ingress-address":""#) || before.ends_with(br#""private-address":""#))
}

pub fn fault_of(mention: &Mention<'_>) -> Option<FindingKind> {
    let kind = match mention.host {
        Seen::Ip(ip) => is_private(ip).then_some(FindingKind::PrivateAddress),
        Seen::Name(name) => fault_of_name(name, mention.port.is_some()),
    };
    // A word with no dot may be anything, such as the user of `user:65535`.
    let is_host = kind.is_some() || !matches!(mention.host, Seen::Name(name) if !name.contains('.'));
    if is_host && mention.port == Some(PLACEHOLDER_PORT) { Some(FindingKind::PlaceholderPort) } else { kind }
}

fn fault_of_name(name: &str, has_port: bool) -> Option<FindingKind> {
    let domain = name.split('.').skip(1);
    if domain.clone().any(|label| label.eq_ignore_ascii_case("svc"))
        || has_suffix(name, ".cluster.local")
        || is_pod_name(name)
        || has_port && is_short_name(name)
        || is_pods_address(name)
    {
        return Some(FindingKind::ClusterInternalAddress);
    }
    let is_machine = match domain.last() {
        Some(last) => MACHINE_DOMAINS.iter().any(|local| last.eq_ignore_ascii_case(local)),
        None => is_machines_label(name),
    };
    if is_machine {
        return Some(FindingKind::MachineName);
    }
    let ip = encoded_ip(name).or_else(|| spelt_ipv4(name));
    ip.is_some_and(is_private).then_some(FindingKind::PrivateAddress)
}

/// Kubernetes's `10-1-2-3.<namespace>.pod`, with or without the cluster's domain.
fn is_pods_address(name: &str) -> bool {
    let mut labels = name.split('.');
    let (first, third) = (labels.next().unwrap_or_default(), labels.nth(1));
    third.is_some_and(|label| label.eq_ignore_ascii_case("pod"))
        && [".", ":"].iter().any(|separator| first.replace('-', separator).parse::<IpAddr>().is_ok())
}

/// What `10.0.0.1.nip.io`, `app-0a000001.nip.io` or `fd00--1.sslip.io` resolves to.
pub fn encoded_ip(name: &str) -> Option<IpAddr> {
    let domain = ENCODING_DOMAINS.iter().find(|domain| has_suffix(name, domain))?;
    let label = name.get(..name.len() - domain.len())?.strip_suffix('.')?.rsplit('.').next()?;
    let hex = label.rsplit('-').next().filter(|digits| digits.len() == 8);
    let hex = hex.and_then(|digits| u32::from_str_radix(digits, 16).ok()).map(Ipv4Addr::from);
    label.replace('-', ":").parse().ok().or_else(|| spelt_ipv4(name)).or(hex.map(IpAddr::V4))
}

/// The last four numbers in a row, as in `web-0.10.0.0.1.example.com` or `host-10-0-0-1`.
fn spelt_ipv4(name: &str) -> Option<IpAddr> {
    let is_number = |part: &&str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let last_label = name.rsplit('.').next()?;
    let is_host =
        last_label.starts_with(|c: char| c.is_ascii_alphabetic()) && !FILE_TYPES.contains(&last_label);
    if !is_host || !name.contains(|c: char| c.is_ascii_digit()) {
        return None;
    }
    let parts: Vec<_> = name.split(['.', '-']).collect();
    let numbers = parts.rsplit(|part| !is_number(part)).find(|numbers| numbers.len() >= 4)?;
    // A year shows that the numbers are a date.
    let octets: Vec<u8> = numbers.iter().map(|number| number.parse().ok()).collect::<Option<_>>()?;
    // Outside a fan network, whose machines have no such names, 240 and above begins no address.
    octets.last_chunk::<4>().filter(|octets| octets[0] < 240).map(|octets| IpAddr::from(*octets))
}

/// Juju's `juju-3f9a1c-0` and `juju-3f9a1c-0-lxd-1`, EC2's `ip-172-31-5-6` or OpenStack's `host-10-0-0-1`.
fn is_machines_label(label: &str) -> bool {
    let is_number = |part: &str| part.parse::<u32>().is_ok();
    let is_model = |part: &str| part.len() == 6 && part.bytes().all(|byte| byte.is_ascii_hexdigit());
    match label.split_once('-') {
        Some(("juju", rest)) => {
            rest.split('-').next().is_some_and(is_model)
                && rest.rsplit_once('-').is_some_and(|(_, last)| is_number(last))
        }
        _ => spelt_ipv4(label).is_some_and(is_private),
    }
}

/// The placeholder as a setting of its own, beside the host's.
pub fn is_placeholder_setting(key: &str, value: &str) -> bool {
    value == PLACEHOLDER && before_last_word(&key.to_ascii_lowercase(), "port").is_some()
}

/// Judges the URL of a secret store. Every consuming unit dials it, so loopback is out of reach too.
pub fn backend(endpoint: &str) -> Option<Observation> {
    let mut first = None;
    hosts::scan(endpoint.get(..hosts::SHORT).unwrap_or(endpoint), |mention| {
        first.get_or_insert(mention);
    });
    let observation = Observation::at(FindingKind::UnreachableSecretBackend, "endpoint", &first?);
    let is_out_of_reach = match observation.host.as_ref()? {
        Host::Ip(ip) => !is_public(*ip),
        Host::Name(name) => !name.contains('.') || fault_of_name(name, true).is_some(),
    };
    is_out_of_reach.then_some(observation)
}

/// Loopback and link-local addresses in settings are meant for the unit itself, and 255.x is a netmask.
fn is_private(ip: IpAddr) -> bool {
    match scope_of(&Host::Ip(ip)) {
        Scope::LocalCloud => true,
        Scope::LocalFan => !matches!(ip, IpAddr::V4(ip) if ip.octets()[0] == 255),
        Scope::Public => !is_public(ip),
        Scope::LocalMachine | Scope::LinkLocal | Scope::Unknown => false,
    }
}
