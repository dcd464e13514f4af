//! `[exports.*]`, `[importer]` and `[imports.*]`.

use std::collections::BTreeMap;
use std::sync::Arc;

use ipnet::{IpNet, Ipv4Net};

use super::links::{EntranceReader, Invitations, read_invitation, read_proxy_protocol_from};
use super::reader::{Field, Table};
use super::sockets::{Sockets, User};
use super::{
    Export, ExportInvitation, Import, Importer, Kubernetes, Link, Name, ServiceImporter, ValueError, values,
};
use crate::net::{Destinations, Host, HostSet, PortRange};

/// Set aside for benchmarks by RFC 2544, so no real host has such an address.
const DEFAULT_POOL: Ipv4Net = Ipv4Net::new_assert(std::net::Ipv4Addr::new(198, 18, 0, 0), 16);
/// Below the ports that Linux gives to outgoing connections.
const DEFAULT_POD_PORTS: PortRange = PortRange(20000..=29999);
const POOL_PREFIXES: std::ops::RangeInclusive<u8> = 12..=30;

pub fn read_export(
    name: &Name,
    table: &Table,
    entrances: &mut EntranceReader,
    sockets: &mut Sockets,
) -> Option<Export> {
    let hosts = table.require_list("hosts", r#"["*.db.svc.cluster.local", "10.64.140.0/24"]"#);
    let hosts = hosts.and_then(|field| field.each(read_hosts));
    let ports = table.require_list("ports", r#"[5432, "9092-9094"]"#);
    let ports = ports.and_then(|field| field.each(|item| item.quantity(port_range)));
    let search = table.get("search").map_or(Some(Vec::new()), |field| field.list(domain));
    let advertise = table.require_list("advertise", r#"["gw.example.com:17071"]"#);
    let advertise = advertise
        .and_then(|field| field.list(|text| values::dialable_elsewhere(values::dialled(text, None)?)));
    let allow_from = table.get("allow_from");
    let allow_from =
        allow_from.and_then(|field| field.not_empty("remove the key to allow every importer")?.networks());
    let balancers = read_proxy_protocol_from(table);
    let entrances =
        entrances.read(table, balancers.clone(), |field| sockets.claim(field, User::Export(balancers)));
    Some(Export {
        name: name.clone(),
        destinations: Destinations { hosts: hosts?, ports: ports? },
        search: search?,
        advertise: advertise?,
        entrances,
        allow_from,
    })
}

pub fn host_set(text: &str) -> Result<HostSet, ValueError> {
    let remedy =
        r#"write one such as "db.internal", "*.db.svc.cluster.local" or "10.64.140.0/24", with no port"#;
    text.trim().parse().map_err(|error| ValueError::new(format!("{error}"), remedy))
}

fn read_hosts(field: &Field) -> Option<HostSet> {
    let text = field.text()?;
    if text.contains('/') && !text.contains("://") {
        return field.network().map(HostSet::Network);
    }
    field.accept(host_set(text))
}

pub fn port_range(text: &str) -> Result<PortRange, ValueError> {
    text.parse()
        .map_err(|error| ValueError::new(format!("{error}"), r#"write one such as 5432 or "9092-9094""#))
}

pub fn domain(text: &str) -> Result<String, ValueError> {
    match Host::parse(text.trim_start_matches('.')) {
        Ok(Host::Name(name)) => Ok(name),
        _ => Err(ValueError::new("not a DNS domain", "write one such as db.svc.cluster.local, with no `*`")),
    }
}

/// `[importer]`, in whichever mode it has. Every other socket must have been claimed.
pub fn read_importer(
    root: &Table,
    kubernetes: Option<&Kubernetes>,
    sockets: &mut Sockets,
) -> (Option<Importer>, Option<ServiceImporter>) {
    let both = root.table("importer", |table| {
        let modes = [("redirect", false), ("kubernetes", true)];
        match table.get("mode").map_or(Some(false), |field| field.choice(&modes)) {
            Some(false) => return Some((read_redirecting_importer(table, sockets), None)),
            Some(true) if root.get("kubernetes").is_some() => {
                return Some((None, read_service_importer(table, kubernetes, sockets)));
            }
            Some(true) => table.error("this mode needs a [kubernetes] table", "add one; it may be empty"),
            None => {}
        }
        table.ignore_other_keys();
        None
    });
    both.unwrap_or_default()
}

fn read_service_importer(
    table: &Table,
    kubernetes: Option<&Kubernetes>,
    sockets: &Sockets,
) -> Option<ServiceImporter> {
    let allow_from =
        table.require_list("allow_from", r#"["10.42.0.0/16"]"#).and_then(|field| field.networks());
    let short = |text: &str| match kubernetes_name(text)? {
        name if name.len() <= 30 && name.starts_with(char::is_alphabetic) => Ok(name),
        _ => Err(ValueError::new(
            "it cannot start the name of a Service",
            "use at most 30 characters, the first a letter",
        )),
    };
    let name = table.get("name").map_or(Some("cmr-gateway".to_owned()), |field| field.parse(short));
    let pod_ports =
        table.get("pod_ports").map_or(Some(DEFAULT_POD_PORTS), |field| field.quantity(port_range))?;
    if let Some(place) = sockets.place_within(&pod_ports.0) {
        table.error(
            format!("the pod ports, {pod_ports}, hold the port of {place}"),
            "change that, or set `pod_ports`",
        );
    }
    Some(ServiceImporter {
        allow_from: allow_from?,
        name: name?,
        pod_ports,
        cluster_domain: kubernetes?.cluster_domain.clone(),
    })
}

/// Of a namespace or a service account.
pub fn kubernetes_name(text: &str) -> Result<String, ValueError> {
    let is_plain = text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    let is_valid = is_plain && (1..=63).contains(&text.len()) && text.trim_matches('-') == text;
    let remedy = "use up to 63 lower-case letters, digits and inner dashes";
    is_valid.then(|| text.to_owned()).ok_or_else(|| ValueError::new("not a name in Kubernetes", remedy))
}

fn read_redirecting_importer(table: &Table, sockets: &mut Sockets) -> Option<Importer> {
    let listen =
        table.require("listen", r#""0.0.0.0:17072""#).and_then(|field| sockets.claim(&field, User::Other));
    let dns_listen = table.get("dns_listen").map(|field| sockets.claim(&field, User::Other));
    let is_on_loopback =
        listen.iter().chain(dns_listen.iter().flatten()).all(|socket| socket.ip().is_loopback());
    let allow_from = match table.get("allow_from") {
        None if is_on_loopback && listen.is_some() => Some(None),
        _ => table
            .require_list("allow_from", r#"["10.200.0.0/16"]"#)
            .and_then(|field| field.networks())
            .map(Some),
    };
    let pool = table.get("pool").map_or(Some(DEFAULT_POOL), |field| read_pool(&field))?;
    let (listen, allow_from) = (listen?, allow_from?);
    // A network around the pool, such as 0.0.0.0/0, says nothing about where the units are.
    let mut allowed = allow_from.iter().flat_map(|networks| &networks.0);
    if let Some(units) = allowed.find(|units| IpNet::from(pool).contains(*units)) {
        table.error(
            format!("the pool {pool} holds {units} of `allow_from`"),
            "set `pool` to a network that this cloud does not use",
        );
    }
    Some(Importer {
        listen,
        allow_from,
        dns_listen: dns_listen.map_or(Some(None), |read| read.map(Some))?,
        pool,
    })
}

fn read_pool(field: &Field) -> Option<Ipv4Net> {
    match field.network()? {
        IpNet::V4(pool) if POOL_PREFIXES.contains(&pool.prefix_len()) && is_routable(pool) => Some(pool),
        _ => field.accept(Err(ValueError::new(
            "not a routable IPv4 network from /12 to /30",
            format!("use one that this cloud does not, such as {DEFAULT_POOL}"),
        ))),
    }
}

fn is_routable(pool: Ipv4Net) -> bool {
    !pool.network().is_loopback() && crate::net::forbidden(pool.network().into()).is_none()
}

pub fn read_imports(
    root: &Table,
    importer: Option<&Importer>,
    links: &BTreeMap<Name, Option<Link>>,
    invitations: Invitations,
) -> BTreeMap<Name, Option<Import>> {
    let mut earlier: Vec<(Name, HostSet)> = Vec::new();
    let imports = root.named("imports", |name, table| {
        let import = read_import(name, table, invitations)?;
        let keys = ["short_names_in", "external_ips"].into_iter().filter_map(|key| table.get(key));
        for field in keys.filter(|_| importer.is_some()) {
            field.error("only an importer with mode = \"kubernetes\" uses this", "remove it");
        }
        let place = table.get("hosts").unwrap_or_else(|| Field::clone(table));
        for hosts in &import.destinations.hosts {
            if let Some((other, theirs)) = earlier.iter().find(|(_, theirs)| theirs.overlaps(hosts)) {
                place.error(
                    format!("{hosts} overlaps {theirs} of import {other}"),
                    "narrow the `hosts` of one of the two",
                );
            }
            if let Some(error) = importer.and_then(|importer| conflict(importer, hosts)) {
                place.error(error.message, error.remedy);
                break;
            }
        }
        earlier.extend(import.destinations.hosts.iter().map(|hosts| (name.clone(), hosts.clone())));
        Some(import)
    });
    let all_links = imports.values().flatten().map(|import| &*import.link).chain(links.values().flatten());
    for Link { name, invitation, proxy } in all_links {
        let dialled =
            proxy.as_ref().map_or(&invitation.addresses[..], |proxy| std::slice::from_ref(&proxy.address));
        for address in dialled {
            if let Some(((import, _), field)) =
                earlier.iter().find(|(_, hosts)| hosts.matches(&address.host)).zip(root.get("imports"))
            {
                field.error(
                    format!("import {import} holds {address}, so the link of {name} would be sent back to this importer"),
                    "set that import's `hosts` to leave it out",
                );
            }
        }
    }
    match (root.get("imports"), root.get("importer")) {
        (Some(field), None) if !imports.is_empty() => {
            field.error(
                "an import needs an [importer]",
                "add that table, or let `cmr-gateway init --import FILE` write both",
            );
        }
        (_, Some(field)) if imports.is_empty() => {
            field.warn("nothing is imported", "add [imports.NAME] with an `invitation`")
        }
        _ => {}
    }
    imports
}

fn read_import(name: &Name, table: &Table, invitations: Invitations) -> Option<Import> {
    let hosts = table.get("hosts");
    let chosen = hosts.clone().map(|field| field.not_empty("remove the key to import all")?.each(read_hosts));
    let ports = table.get("ports");
    let ports = ports.and_then(|field| {
        field.not_empty("remove the key to import all")?.each(|item| item.quantity(port_range))
    });
    let short_names_in = table.get("short_names_in").and_then(|field| field.list(kubernetes_name));
    let external_ips = table.flag("external_ips");
    let (ExportInvitation { invitation, mut destinations }, proxy) =
        read_invitation(table, invitations, ExportInvitation::parse)?;
    if let Some((field, chosen)) = hosts.zip(chosen) {
        let invited = std::mem::replace(&mut destinations.hosts, chosen?);
        for hosts in
            destinations.hosts.iter().filter(|hosts| !invited.iter().any(|invited| invited.overlaps(hosts)))
        {
            field.warn(
                format!("{hosts} is not in the invitation"),
                "check its spelling; it works only if the export now lists it",
            );
        }
    }
    Some(Import {
        link: Arc::new(Link { name: name.clone(), invitation, proxy }),
        has_own_ports: ports.is_some(),
        destinations: Destinations { ports: ports.unwrap_or(destinations.ports), ..destinations },
        short_names_in: short_names_in.unwrap_or_default(),
        external_ips,
    })
}

/// Why `importer` could not serve these hosts.
fn conflict(importer: &Importer, hosts: &HostSet) -> Option<ValueError> {
    let (message, remedy) = match hosts {
        HostSet::Network(_) if hosts.overlaps(&HostSet::Network(importer.pool.into())) => (
            format!("{hosts} overlaps importer.pool, {}", importer.pool),
            "change the pool, or narrow `hosts`",
        ),
        HostSet::Network(IpNet::V6(_)) if importer.listen_for(false).is_none() => (
            format!("{hosts} is IPv6, and importer.listen is not"),
            r#"listen on "[::]:PORT", or leave it out of `hosts`"#,
        ),
        HostSet::Name(_) | HostSet::Subdomains(_) if importer.dns_listen.is_none() => (
            format!("{hosts} is a name, and the importer answers no DNS"),
            r#"add dns_listen = "IP:53" to [importer]"#,
        ),
        _ => return None,
    };
    Some(ValueError::new(message, remedy))
}
