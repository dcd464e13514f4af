//! Which addresses probably mean nothing in the consumer's cloud.

use std::net::IpAddr;

use memchr::{memchr2_iter, memmem};

use super::finding::{FindingKind, Observation};
use super::hosts::{self, Mention, Seen, has_suffix};
use crate::juju::address::{Scope, is_public, scope_of};
use crate::juju::kubernetes::PLACEHOLDER_PORT;
use crate::net::Host;

const PLACEHOLDER: &str = "65535";

/// Long values are documents, not addresses. Nothing of a credential may reach a finding, and a
/// version such as 10.2.0.1 is no address.
pub fn is_worth_examining(key: &str, value: &str) -> bool {
    let has =
        |part: &str| key.as_bytes().windows(part.len()).any(|w| w.eq_ignore_ascii_case(part.as_bytes()));
    value.len() <= hosts::SHORT
        && may_hold_internal_address(value)
        && !hosts::names_a_secret(key)
        && !["passw", "secret", "token", "credential", "version"].into_iter().any(has)
}

/// False only if `text` holds no such address. It is far quicker than a scan.
pub fn may_hold_internal_address(text: &str) -> bool {
    let text = text.as_bytes();
    let is_marker = |at: usize| match (&text[..=at], &text[at + 1..]) {
        ([.., b'1', b'0', b'.'] | [.., b'1', b'0', b'0', b'.'] | [.., b'1', b'7' | b'9', b'2', b'.'], _)
        | ([.., b'2', b'4' | b'5', _, b'.'], _)
        | ([.., b'f' | b'F', _, _, b'0'..=b'9' | b'a'..=b'f' | b'A'..=b'F', b':'], _) => true,
        (_, after) => [&b"svc"[..], b"cluster."]
            .iter()
            .any(|label| after.get(..label.len()).is_some_and(|start| start.eq_ignore_ascii_case(label))),
    };
    memchr2_iter(b'.', b':', text).any(is_marker) || memmem::find(text, PLACEHOLDER.as_bytes()).is_some()
}

pub fn mention(key: &str, mention: &Mention<'_>) -> Option<Observation> {
    let is_placeholder = mention.port == Some(PLACEHOLDER_PORT);
    let kind = match mention.host {
        // A word with no dot may be anything, such as the user of `user:65535`.
        Seen::Name(name) if !name.contains('.') => return None,
        _ if is_placeholder => FindingKind::PlaceholderPort,
        Seen::Ip(ip) if is_private(ip) => FindingKind::PrivateAddress,
        Seen::Name(name) if has_suffix(name, ".svc") || has_suffix(name, ".cluster.local") => {
            FindingKind::ClusterInternalAddress
        }
        _ => return None,
    };
    Some(Observation::at(kind, key, mention)).filter(|observation| observation.host.is_some())
}

/// The placeholder as a setting of its own, beside the host's.
pub fn port_setting(key: &str, value: &str) -> Option<Observation> {
    let is_port = key.rsplit(['-', '_']).next().is_some_and(|word| word.eq_ignore_ascii_case("port"));
    (is_port && value == PLACEHOLDER).then(|| Observation::new(FindingKind::PlaceholderPort, key))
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
        host @ Host::Name(name) => host.is_cluster_internal() || !name.contains('.'),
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
