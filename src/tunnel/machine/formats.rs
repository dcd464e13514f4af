//! A [`Setup`] as each program reads it. No I/O.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ipnet::IpNet;

use super::setup::Redirect;
use super::{LINK, LINK_ADDRESS, LINK_PREFIX, Machine, Setup, TABLE};
use crate::net::HostSet;
use crate::text::joined_by;
use crate::tunnel::self_test::TEST_SOURCES;

/// How many DNS servers the link has addresses for.
pub const MAX_SERVERS: usize = (1 << (32 - LINK_PREFIX)) - 3;
/// The conntrack zone of questions for imported names.
const ZONE: u16 = 17072;
/// Where a question's name starts, after the headers of UDP and DNS.
const NAME_OFFSET: usize = 20;

fn family(ip: IpAddr) -> &'static str {
    if ip.is_ipv4() { "ip" } else { "ip6" }
}

/// Empty if there are no `rules`.
fn chain(name: &str, hook: &str, rules: &[String]) -> String {
    let lines = std::iter::once(hook).filter(|hook| !hook.is_empty()).chain(rules.iter().map(String::as_str));
    let lines = String::from_iter(lines.map(|line| format!("\t\t{line}\n")));
    if rules.is_empty() { String::new() } else { format!("\tchain {name} {{\n{lines}\t}}\n") }
}

/// Declaring a table first lets it be deleted whether or not it was there.
pub fn nft_removal() -> String {
    format!("table {TABLE}\ndelete table {TABLE}\n")
}

/// The redirect rule. With a `machine`, also what that machine needs to use the importer and its DNS itself.
pub fn nft(setup: &Setup, machine: Option<&Machine>) -> String {
    let spared = setup
        .left_out
        .iter()
        .map(|it| format!("{} daddr {} tcp dport {} accept", family(it.ip()), it.ip(), it.port()));
    let redirects = setup.redirects.iter().filter_map(|Redirect { network, ports }| {
        let (family, listen) = (family(network.addr()), setup.importer.listen_for(network.addr().is_ipv4())?);
        let action = match listen.ip().is_unspecified() {
            true => format!("redirect to :{}", listen.port()),
            false => format!("dnat {family} to {listen}"),
        };
        Some(format!("{family} daddr {network} tcp dport {{ {} }} {action}", joined_by(ports, ", ")))
    });
    let mut rules = Vec::from_iter(spared.chain(redirects));
    let mut chains = String::new();
    if !setup.importer.listen.ip().is_loopback() {
        chains += &chain("prerouting", "type nat hook prerouting priority -110", &rules);
    }
    if let Some((machine, server)) = machine.zip(setup.machines_dns()) {
        rules.splice(0..0, link_rules(&[server]));
        if !machine.name_servers.is_empty() {
            rules.insert(0, format!("ct original zone {ZONE} udp dport 53 dnat ip to {server}"));
            chains += &question_chains(&setup.names, &machine.name_servers);
        }
    }
    if let Some(allowed) = machine.and(setup.importer.allow_from.as_ref()) {
        // The machine's own connections may leave by an address that is not the units'.
        let sources =
            allowed.0.iter().copied().filter(|it| it.addr().is_ipv4()).chain([TEST_SOURCES[0].into()]);
        let ports = setup.importer.dns_listen.iter().chain([&setup.importer.listen]).map(SocketAddr::port);
        let rule = format!(
            "oif lo ct status dnat ip saddr != {{ {} }} meta l4proto {{ tcp, udp }} th dport {{ {} }} snat ip to {LINK_ADDRESS}",
            joined_by(IpNet::aggregate(&sources.collect()), ", "),
            joined_by(ports, ", ")
        );
        chains += &chain("postrouting", "type nat hook postrouting priority 90", &[rule]);
    }
    chains += &chain("output", "type nat hook output priority -110", &rules);
    format!("{}table {TABLE} {{\n{chains}}}\n", nft_removal())
}

/// resolv.conf cannot give a domain a server of its own, so these pick the questions out by the end of their name.
/// NAT goes by a socket's ports, and the zone keeps other questions from the same port apart.
fn question_chains(names: &[HostSet], servers: &[IpAddr]) -> String {
    let asked = servers.iter().map(|&ip| format!("{} daddr {ip} udp dport 53 jump names", family(ip)));
    // NAT cannot change the family. A refusal sends the asker on to its next server.
    let imported = ["meta nfproto ipv6 reject".to_owned(), format!("ct original zone set {ZONE} accept")];
    let matches = names.iter().flat_map(name_matches).map(|matches| format!("{matches} goto imported"));
    [
        chain("imported", "", &imported),
        chain("names", "", &Vec::from_iter(matches)),
        chain("questions", "type filter hook output priority raw", &Vec::from_iter(asked)),
    ]
    .concat()
}

/// One for each place where the zone can start. The kernel compares 16 bytes at a time, within a packet's first 256.
fn name_matches(hosts: &HostSet) -> impl Iterator<Item = String> {
    let labels = hosts.zone().unwrap_or_default().split('.').chain([""]);
    let name = Vec::from_iter(labels.flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes())));
    let last = 255_usize.saturating_sub(NAME_OFFSET + (name.len() - 1) / 16 * 16);
    let starts = if matches!(hosts, HostSet::Name(_)) { 0..=0 } else { 2..=last };
    starts.map(move |start| {
        let parts = name.chunks(16).enumerate().map(|(index, part)| {
            let mask = Vec::from_iter(
                part.iter().map(|byte| if byte.is_ascii_alphabetic() { 0xdf_u8 } else { 0xff }),
            );
            let (offset, value) = (NAME_OFFSET + start + 16 * index, hex::encode(part.to_ascii_uppercase()));
            format!("@th,{},{} & 0x{} == 0x{value}", 8 * offset, 8 * part.len(), hex::encode(mask))
        });
        joined_by(parts, " ")
    })
}

/// systemd-resolved sends a link's questions out of that link, so each server has an address there that stands for it.
fn on_link(servers: &[SocketAddr]) -> impl Iterator<Item = (Ipv4Addr, &SocketAddr)> {
    (LINK_ADDRESS.to_bits() + 1..).map(Ipv4Addr::from_bits).zip(servers)
}

fn link_rules(servers: &[SocketAddr]) -> Vec<String> {
    let rule =
        |(ip, server)| format!("ip daddr {ip} meta l4proto {{ tcp, udp }} th dport 53 dnat ip to {server}");
    on_link(servers).map(rule).collect()
}

/// A bridge with no ports, because every kernel that runs containers has those.
pub fn link_creation() -> [String; 2] {
    [format!("ip link add {LINK} type bridge"), format!("ip link set {LINK} addrgenmode none multicast off")]
}

pub fn link_commands() -> [String; 2] {
    [
        format!("ip link set {LINK} up"),
        format!("ip address replace {LINK_ADDRESS}/{LINK_PREFIX} dev {LINK} scope site"),
    ]
}

/// The server comes last. Until then the link would be a default route for DNS.
pub fn resolved_commands(setup: &Setup, servers: &[SocketAddr]) -> [String; 5] {
    [
        format!("resolvectl dnssec {LINK} no"),
        format!("resolvectl dnsovertls {LINK} no"),
        format!("resolvectl default-route {LINK} false"),
        format!(
            "resolvectl domain {LINK} {}",
            joined_by(setup.zones().iter().map(|zone| format!("~{zone}")), " ")
        ),
        format!("resolvectl dns {LINK} {}", joined_by(on_link(servers).map(|(ip, _)| ip), " ")),
    ]
}

/// A systemd unit, for another host. A server in resolved.conf would be sent every lookup of that host.
pub fn resolved(setup: &Setup, servers: &[SocketAddr]) -> String {
    let table = format!("{TABLE}_dns");
    let rules = [
        format!("add table {table}"),
        format!("add chain {table} output {{ type nat hook output priority -110; }}"),
        format!("add chain {table} postrouting {{ type nat hook postrouting priority 90; }}"),
        format!("add rule {table} postrouting ip saddr {LINK_ADDRESS} masquerade"),
    ];
    let rules = rules
        .into_iter()
        .chain(link_rules(servers).into_iter().map(|rule| format!("add rule {table} output {rule}")));
    let starts = (link_creation().into_iter().chain(link_commands()))
        .chain(rules.map(|rule| format!("nft '{rule}'")))
        .chain(resolved_commands(setup, servers));
    format!(
        "[Unit]\nDescription=DNS for the imports of cmr-gateway\nAfter=systemd-resolved.service nftables.service\n\
         PartOf=nftables.service\n\n\
         [Service]\nType=oneshot\nRemainAfterExit=yes\n{}\
         ExecStopPost=-ip link delete {LINK}\nExecStopPost=-nft delete table {table}\n\n\
         [Install]\nWantedBy=multi-user.target\n",
        String::from_iter(starts.map(|command| format!("ExecStart={command}\n")))
    )
}

pub fn coredns(setup: &Setup, servers: &[SocketAddr]) -> String {
    let (zones, servers) = (setup.zones(), joined_by(servers, " "));
    zones
        .iter()
        .map(|zone| format!("{zone}:53 {{\n    errors\n    cache 30\n    forward . {servers}\n}}\n"))
        .collect()
}

/// dnsmasq can tell a name from its subdomains, and `#` gives those back to its usual servers.
pub fn dnsmasq(setup: &Setup, servers: &[SocketAddr]) -> String {
    let lines = setup.names.iter().flat_map(|hosts| {
        let below = HostSet::Subdomains(hosts.zone().unwrap_or_default().to_owned());
        let others =
            (!setup.names.iter().any(|it| it.covers(&below))).then(|| format!("server=/{below}/#\n"));
        servers
            .iter()
            .map(move |server| format!("server=/{hosts}/{}#{}\n", server.ip(), server.port()))
            .chain(others)
    });
    lines.collect()
}

/// A drop-in for the `.network` file of a unit's host.
pub fn networkd(routes: &[(IpNet, IpAddr)]) -> String {
    joined_by(
        routes.iter().map(|(network, via)| format!("[Route]\nDestination={network}\nGateway={via}\n")),
        "\n",
    )
}
