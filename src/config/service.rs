//! `[services.*]` and `[[rewrites]]`.

use std::collections::{BTreeMap, BTreeSet};

use super::links::{EntranceReader, read_proxy_protocol_from, unknown_table};
use super::reader::{Field, Table};
use super::sockets::{Sockets, User};
use super::{Egress, HostRewrite, Name, Rewrite, RewriteSource, Service, ValueError, values};
use crate::net::{Host, HostPort};

type Services = BTreeMap<Name, Option<Service>>;

pub fn read(
    name: &Name,
    table: &Table,
    entrances: &mut EntranceReader,
    sockets: &mut Sockets,
) -> Option<Service> {
    let targets = table.require_list("targets", r#"["10.1.0.5:5432"]"#).and_then(|field| field.list(target));
    let advertise = table.require("advertise", r#""gw.example.com:5432""#);
    let advertise = advertise.and_then(|field| field.parse(|text| values::advertised(text, None)));
    let allow_from = table.require_list("allow_from", r#"["198.51.100.0/24"]"#);
    let allow_from = allow_from.and_then(|field| field.networks());
    let entrances =
        entrances.read(table, read_proxy_protocol_from(table), |field| sockets.claim(field, User::Other));
    Some(Service {
        name: name.clone(),
        targets: targets?,
        advertise: advertise?,
        allow_from: allow_from?,
        entrances,
    })
}

fn target(text: &str) -> Result<HostPort, ValueError> {
    let target = values::dialled(text, None)?;
    match values::unusable(&target.host) {
        Some(flaw) => {
            Err(ValueError::new(format!("{target} is {flaw}"), "give the workload's own name or address"))
        }
        None => Ok(target),
    }
}

pub fn read_rewrites(root: &Table, services: &Services) -> Vec<Rewrite> {
    let rules = root.get("rewrites").map(|field| field.items()).unwrap_or_default();
    rules.iter().filter_map(|rule| rule.table(|table| read_rewrite(table, services))).collect()
}

fn read_rewrite(table: &Table, services: &Services) -> Option<Rewrite> {
    let offer = table.require("offer", r#""<uuid from `cmr-gateway offers`>""#);
    let offer = offer.and_then(|field| field.parse(values::uuid));
    let rewrites_hosts = ["service", "keys", "from"].map(|key| table.get(key)).iter().any(Option::is_some);
    let hosts = rewrites_hosts.then(|| read_hosts(table, services)).flatten();
    let egress = table.get("egress").map_or(Some(Vec::new()), |field| field.each(read_egress));
    if !rewrites_hosts && egress.as_ref().is_some_and(Vec::is_empty) {
        table.error("this rule changes nothing", "add `service` with `keys` and `from`, or `egress`");
    }
    let egress_keys = table.get("egress_keys").map_or(Some(vec!["egress-subnets".to_owned()]), |field| {
        let keys = field.list(settings_key)?;
        if keys.is_empty() {
            field
                .error("this list is empty", r#"name a unit's setting, or remove it for ["egress-subnets"]"#);
        } else if rewrites_hosts && egress.as_ref().is_some_and(Vec::is_empty) {
            field.error("there is nothing to add to these keys", "add `egress`, or remove `egress_keys`");
        }
        Some(keys)
    });
    let dry_run = table.flag("dry_run");
    Some(Rewrite { offer: offer?, hosts, egress: egress?, egress_keys: egress_keys?, dry_run })
}

fn read_hosts(table: &Table, services: &Services) -> Option<HostRewrite> {
    let service = table.require("service", r#""postgres""#).and_then(|field| {
        let name = field.parse(values::name)?;
        field
            .accept(services.get(&name).ok_or_else(|| unknown_table("services", &name, services.keys())))?
            .as_ref()
    });
    let keys = table.require_list("keys", r#"["ingress-address", "private-address"]"#);
    let keys = keys.and_then(|field| field.list(settings_key));
    let from = table.require_list("from", r#"["10.152.183.12", "10.1.0.0/16"]"#);
    let from = from.and_then(|field| field.each(read_source));
    let service = service?;
    Some(HostRewrite {
        service: service.name.clone(),
        to: service.advertise.clone(),
        to_text: service.advertise.to_string(),
        target_ports: service.targets.iter().map(|target| target.port).collect(),
        keys: BTreeSet::from_iter(keys?),
        from: from?,
    })
}

fn settings_key(text: &str) -> Result<String, ValueError> {
    if text.is_empty() || text.contains([',', '*']) {
        return Err(ValueError::new(
            "not a key of relation data",
            "name each key in full, as an item of its own",
        ));
    }
    Ok(text.to_owned())
}

fn read_source(field: &Field) -> Option<RewriteSource> {
    let text = field.text()?;
    if text.contains('/') {
        return field.network().map(RewriteSource::Network);
    }
    let host = Host::parse(text.trim_start_matches('[').trim_end_matches(']')).map(RewriteSource::Host);
    field.accept(host.or_else(|_| HostPort::parse(text, None).map(RewriteSource::Address)).map_err(|_| {
        ValueError::new(
            "neither a host nor a network",
            "write a CIDR, or an IP address or a whole DNS name, alone or as HOST:PORT",
        )
    }))
}

fn read_egress(field: &Field) -> Option<Egress> {
    match field.text()? {
        text if text.eq_ignore_ascii_case("source") => Some(Egress::Source),
        text if !text.contains(['.', ':']) => {
            field.accept(Err(ValueError::new("unknown value", r#"write a CIDR, an IP address or "source""#)))
        }
        _ => field.network().map(Egress::Network),
    }
}
