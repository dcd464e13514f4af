//! `[hub]`, `[links.*]`, and the keys that say where a controller or service is reached.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use super::diagnostic::suggest;
use super::reader::{Field, Table};
use super::sockets::{Sockets, User};
use super::{Entrances, Hub, Invitation, Link, Name, ValueError, values};
use crate::net::{HttpProxy, Networks};

const DEFAULT_HUB_PORT: u16 = 443;

#[derive(Clone, Copy, PartialEq)]
pub enum Invitations {
    Required,
    MayBeMissing,
}

pub fn read_hub(table: &Table, sockets: &mut Sockets) -> Option<Hub> {
    let listen =
        table.require("listen", r#""0.0.0.0:443""#).and_then(|field| sockets.claim(&field, User::Other));
    let advertise = table.require_list("advertise", r#"["hub.example.com:443"]"#);
    let advertise = advertise.and_then(|field| {
        field.list(|text| values::dialable_elsewhere(values::dialled(text, Some(DEFAULT_HUB_PORT))?))
    });
    let proxy_protocol_from = read_proxy_protocol_from(table);
    let sites = table.named("sites", |_, site| Some(read_ports(site, sockets)));
    let sites = sites.into_iter().map(|(name, ports)| (name, ports.unwrap_or_default())).collect();
    Some(Hub { listen: listen?, advertise: advertise?, proxy_protocol_from, sites })
}

fn read_ports(site: &Table, sockets: &mut Sockets) -> BTreeMap<Name, SocketAddr> {
    let ports = site.get("ports").map(|ports| ports.names()).unwrap_or_default();
    ports
        .into_iter()
        .filter_map(|(target, field)| Some((target, sockets.claim(&field, User::Other)?)))
        .collect()
}

pub fn read_link(name: &Name, table: &Table, invitations: Invitations) -> Option<Link> {
    let (invitation, proxy) = read_invitation(table, invitations, Invitation::parse)?;
    Some(Link { name: name.clone(), invitation, proxy })
}

/// Reads `invitation` and `proxy`.
pub fn read_invitation<T>(
    table: &Table,
    invitations: Invitations,
    parse: fn(&str) -> Result<T, ValueError>,
) -> Option<(T, Option<HttpProxy>)> {
    let field = table.require("invitation", r#""NAME.invite""#);
    let proxy = table.get("proxy").and_then(|field| field.parse(values::proxy));
    let field = field?;
    if !field.path()?.exists() && invitations == Invitations::MayBeMissing {
        return None;
    }
    Some((field.accept(parse(&field.file()?))?, proxy))
}

pub fn read_proxy_protocol_from(table: &Table) -> Networks {
    let Some(field) = table.get("proxy_protocol_from") else { return Networks::default() };
    let networks = field.networks().unwrap_or_default();
    if networks.0.iter().any(|network| network.prefix_len() == 0) {
        field.warn("any caller can claim any address", "list only your load balancers");
    }
    networks
}

/// Reads `listen` and `links`, and remembers which links are used.
pub struct EntranceReader {
    links: BTreeSet<Name>,
    used: BTreeSet<Name>,
}

impl EntranceReader {
    pub fn new(links: BTreeSet<Name>) -> Self {
        Self { links, used: BTreeSet::new() }
    }

    pub fn read(
        &mut self,
        table: &Table,
        proxy_protocol_from: Networks,
        claim: impl FnOnce(&Field) -> Option<SocketAddr>,
    ) -> Entrances {
        let (listen, links) = (table.get("listen"), table.get("links"));
        if listen.is_none() && links.as_ref().is_none_or(|links| links.items().is_empty()) {
            table.error("nobody can reach this", r#"add listen = "IP:PORT", links = ["NAME"], or both"#);
        }
        if let Some(field) = table.get("proxy_protocol_from")
            && listen.is_none()
            && !proxy_protocol_from.0.is_empty()
        {
            field.warn(
                "this has no effect without `listen`",
                "for callers that come by a link, set it on the hub",
            );
        }
        let links = links.and_then(|field| field.list(|text| self.link(text))).unwrap_or_default();
        self.used.extend(links.iter().cloned());
        Entrances {
            listen: listen.as_ref().and_then(claim),
            proxy_protocol_from,
            links: BTreeSet::from_iter(links),
        }
    }

    pub fn warn_of_unused_links(&self, root: &Table) {
        let Some(field) = root.get("links") else { return };
        for name in self.links.difference(&self.used) {
            field.warn(
                format!("nothing is reached through the link {name}"),
                format!(r#"add links = ["{name}"] to a controller, service or export"#),
            );
        }
    }

    fn link(&self, text: &str) -> Result<Name, ValueError> {
        let name = values::name(text)?;
        if self.links.contains(&name) {
            return Ok(name);
        }
        Err(unknown_table("links", &name, self.links.iter()))
    }
}

/// The mistake of referring to a `[kind.name]` that is not there.
pub fn unknown_table<'a>(kind: &str, name: &str, known: impl Iterator<Item = &'a Name>) -> ValueError {
    let known: Vec<&str> = known.map(|name| &**name).collect();
    let remedy = if known.is_empty() { "add that table".into() } else { suggest(name, &known) };
    ValueError::new(format!("there is no [{kind}.{name}]"), remedy)
}
