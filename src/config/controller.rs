//! `[controllers.*]`.

use std::collections::BTreeSet;

use super::links::{EntranceReader, read_proxy_protocol_from};
use super::reader::{Field, Table};
use super::sockets::{SharedSettings, Sockets, User};
use super::{Auth, CaCert, Controller, Name, OperatorTls, Space, SpaceUse, pem, secret_backends, values};
use crate::juju::{DEFAULT_PORT, OfferUuid};
use crate::net::{Host, HostPort, Networks};
use crate::secret::Secret;

/// Juju shuffles its stored list, then reconnects until that matches the advertised order: n! times.
const MOST_USEFUL_ADVERTISED: usize = 3;

pub fn read(
    name: &Name,
    table: &Table,
    entrances: &mut EntranceReader,
    sockets: &mut Sockets,
) -> Option<Controller> {
    let uuid = table.require("uuid", r#""<controller-uuid of `juju show-controller`>""#);
    let uuid = uuid.and_then(|field| field.parse(values::uuid));
    let spaces: Vec<Space> = table.named("spaces", read_space).into_values().flatten().collect();
    let addresses = read_addresses(table, &spaces);
    let ca_cert = table.require("ca_cert", r#""controller-ca.pem""#).and_then(|field| read_ca_cert(&field));
    let advertise = read_advertise(table, &spaces);
    let aliases =
        table.get("aliases").and_then(|field| field.list(|text| values::address(text, Some(DEFAULT_PORT))));
    let aliases = aliases.unwrap_or_default();
    let tls = table.table("tls", read_tls);

    let proxy_protocol_from = read_proxy_protocol_from(table);
    let shared = SharedSettings {
        hosts: advertise.iter().flatten().chain(&aliases).cloned().collect(),
        proxy_protocol_from: proxy_protocol_from.clone(),
        tls: tls.clone(),
    };
    let entrances =
        entrances.read(table, proxy_protocol_from, |field| sockets.claim(field, User::Controller(shared)));

    let (auth, allow_from) = read_auth(table);
    let user_logins = table.flag("user_logins");
    let renew = table.get("renew").and_then(|field| field.boolean()).unwrap_or(true);
    let secret_backends =
        table.get("secret_backends").and_then(|field| secret_backends::read(&field, &spaces));
    let allow_offers = table.get("allow_offers").and_then(|field| read_allow_offers(&field));
    let proxy = table.get("proxy").and_then(|field| field.parse(values::proxy));
    let subnets = table.get("subnets").and_then(|field| field.networks()).unwrap_or_default();
    Some(Controller {
        name: name.clone(),
        uuid: uuid?,
        addresses: addresses?,
        ca_cert: ca_cert?,
        advertise: advertise?,
        aliases,
        entrances,
        auth,
        user_logins,
        renew,
        secret_backends: secret_backends.unwrap_or_default(),
        allow_offers,
        allow_from,
        proxy,
        tls,
        spaces,
        subnets,
    })
}

fn read_space(name: &Name, table: &Table) -> Option<Space> {
    let cidrs = table.require_list("cidrs", r#"["10.10.0.0/24"]"#).and_then(|field| field.networks());
    let uses = [("prefer", SpaceUse::Prefer), ("allow", SpaceUse::Allow), ("never", SpaceUse::Never)];
    let usage =
        table.require("use", r#""never" (or "prefer" or "allow")"#).and_then(|field| field.choice(&uses));
    Some(Space { name: name.clone(), cidrs: cidrs?, usage: usage? })
}

pub(super) fn never_space_of<'a>(address: &HostPort, spaces: &'a [Space]) -> Option<&'a Name> {
    let Host::Ip(ip) = address.host else { return None };
    spaces
        .iter()
        .find(|space| space.usage == SpaceUse::Never && space.cidrs.contains(ip))
        .map(|space| &space.name)
}

fn read_addresses(table: &Table, spaces: &[Space]) -> Option<Vec<HostPort>> {
    table.require_list("addresses", r#"["203.0.113.10:17070"]"#)?.each(|item| {
        let address = item.parse(|text| values::dialled(text, Some(DEFAULT_PORT)))?;
        if let Some(space) = never_space_of(&address, spaces) {
            item.warn(
                format!(r#"{address} is never dialled, because space {space} has use = "never""#),
                "remove it, or change the space",
            );
        } else if let Some(flaw) = values::unusable(&address.host) {
            item.warn(format!("{address} is never dialled, because it is {flaw}"), "remove it");
        }
        Some(address)
    })
}

fn read_advertise(table: &Table, spaces: &[Space]) -> Option<Vec<HostPort>> {
    let field = table.require_list("advertise", r#"["gw.example.com:17070"]"#)?;
    let advertise = field.each(|item| {
        let address = item.parse(|text| values::advertised(text, Some(DEFAULT_PORT)))?;
        if let Some(space) = never_space_of(&address, spaces) {
            item.error(
                format!(r#"{address} is in space {space}, which has use = "never""#),
                "give the name or address at which consumers reach this gateway",
            );
        }
        Some(address)
    })?;
    if advertise.len() > MOST_USEFUL_ADVERTISED {
        field.warn(
            format!("with {} addresses, a consumer reconnects many times before it settles", advertise.len()),
            format!("advertise at most {MOST_USEFUL_ADVERTISED}, and keep the others in `aliases`"),
        );
    }
    Some(advertise)
}

fn read_ca_cert(field: &Field) -> Option<CaCert> {
    match field.text()? {
        text if text.eq_ignore_ascii_case("system") => Some(CaCert::System),
        text if text.contains("-----BEGIN") => field.accept(CaCert::from_pem(text)),
        _ => field.accept(CaCert::from_pem(&field.file()?)),
    }
}

fn read_tls(table: &Table) -> Option<OperatorTls> {
    let read = |key, example, tidy: fn(&str) -> _| {
        let field = table.require(key, example)?;
        field.accept(tidy(&field.file()?))
    };
    let cert = read("cert", r#""leaf.pem""#, pem::certificates);
    let key = read("key", r#""leaf.key""#, pem::private_key);
    let ca = read("ca", r#""ca.pem""#, pem::certificates);
    Some(OperatorTls { cert: cert?, key: Secret::new(key?), ca: ca? })
}

fn read_auth(table: &Table) -> (Auth, Option<Networks>) {
    let modes = [("enforce", Auth::Enforce), ("observe", Auth::Observe), ("off", Auth::Off)];
    let (field, sources) = (table.get("auth"), table.get("allow_from"));
    let auth = field.as_ref().and_then(|field| field.choice(&modes)).unwrap_or(Auth::Enforce);
    let allow_from = sources.clone().and_then(|sources| {
        sources.not_empty("list the consumers' networks, or remove the key to allow all")?.networks()
    });
    if let Some(field) = field.filter(|_| auth != Auth::Enforce) {
        let message = "this lets macaroons through without a grant, from anywhere";
        if sources.is_none() {
            field.error(message, "add `allow_from` with the consuming controllers' networks");
        } else if allow_from.iter().flat_map(|networks| &networks.0).any(|network| network.prefix_len() == 0)
        {
            field.warn(message, "narrow `allow_from` to the consuming controllers' networks");
        }
    }
    (auth, allow_from)
}

fn read_allow_offers(field: &Field) -> Option<BTreeSet<OfferUuid>> {
    let offers = field.set(values::uuid)?;
    if offers.is_empty() {
        field.warn(
            "the list is empty, so every offer is refused",
            "list offers' UUIDs, or remove the key to allow all",
        );
    }
    Some(offers)
}
