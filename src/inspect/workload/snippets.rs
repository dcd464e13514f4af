//! The configuration that would mend a finding. The snippets of one status can all be pasted together,
//! because each takes a name and a port that neither the file nor another snippet has.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};

use toml_edit::Array;

use super::observation::address;
use super::{Coverage, FindingKind, Observation};
use crate::config::Config;
use crate::juju::OfferUuid;
use crate::juju::kubernetes::{PLACEHOLDER_PORT, headless_sibling, is_short_name, wildcard};
use crate::net::{Host, HostPort};

/// Stands for a port that the relation data does not give.
const EXAMPLE_PORT: u16 = 8080;
const EXPORT_PORT: u16 = 17071;
const MAX_EXPORTED: usize = 16;

pub struct Snippets<'c> {
    config: &'c Config,
    coverage: &'c Coverage,
    names: BTreeSet<String>,
    ports: BTreeSet<u16>,
}

impl<'c> Snippets<'c> {
    pub fn new(config: &'c Config, coverage: &'c Coverage) -> Self {
        let (controllers, services, exports) = (&config.controllers, &config.services, &config.exports);
        let names = controllers.keys().chain(services.keys()).chain(exports.keys());
        let names = names.chain(config.imports.keys()).chain(config.links.keys());
        let entrances = (controllers.values().map(|controller| &controller.entrances))
            .chain(services.values().map(|service| &service.entrances))
            .chain(exports.values().map(|export| &export.entrances));
        let hub = config
            .hub
            .iter()
            .flat_map(|hub| hub.sites.values().flat_map(BTreeMap::values).chain([&hub.listen]));
        let importer = config
            .importer
            .iter()
            .flat_map(|importer| importer.dns_listen.into_iter().chain([importer.listen]));
        let sockets = entrances.filter_map(|entrances| entrances.listen).chain(hub.copied()).chain(importer);
        let advertised = (controllers.values().flat_map(|controller| controller.public_addresses()))
            .chain(services.values().map(|service| &service.advertise))
            .chain(exports.values().flat_map(|export| &export.advertise));
        let ports = sockets.chain([config.admin_listen]).map(|socket| socket.port());
        let ports = ports.chain(advertised.map(|address| address.port)).collect();
        Self { config, coverage, names: names.map(ToString::to_string).collect(), ports }
    }

    pub(super) fn write(
        &mut self,
        kind: FindingKind,
        controller: &str,
        offer: OfferUuid,
        seen: &[&Observation],
    ) -> Option<String> {
        use FindingKind::*;
        if matches!(kind, UnreachableSecretBackend | EgressNotAdded | DryRun) {
            return None;
        }
        let mut names = (1..=self.names.len() + 1).map(|number| format!("{:.8}-{number}", offer.to_string()));
        let name = names.find(|name| self.names.insert(name.clone()))?;
        match kind {
            MissingEgressSubnets => {
                Some(format!("[[rewrites]]\noffer = \"{offer}\"\negress = [\"source\"]\n"))
            }
            PlaceholderPort => self.service(&name, controller, offer, seen),
            // All comments, because an import is valid only once its invitation exists.
            ConsumerAddress => Some(commented(&format!(
                "On a gateway in the consumer's cloud, with its own listen and advertise:\n\
                 [exports.{name}]\n{}\
                 Here, beside an [importer], once cmr-gateway invite --export {name} has run there:\n\
                 [imports.{name}]\ninvitation = \"{name}.invite\"",
                destinations(seen)?
            ))),
            _ => {
                let seen: Vec<_> = seen.iter().copied().filter(|seen| !self.coverage.exports(seen)).collect();
                let (destinations, (entrance, advertise)) =
                    (destinations(&seen)?, self.take_entrance(controller, EXPORT_PORT));
                let mut text = format!(
                    "[exports.{name}]  # to import it in the consumer's cloud, run: cmr-gateway invite --export {name}\n\
                     {destinations}{entrance}\nadvertise = [\"{advertise}\"]\n"
                );
                // The other kinds are the faults of a rewrite.
                if matches!(kind, ClusterInternalAddress | PrivateAddress | MachineName) {
                    text += "# Or, if clients dial only what the data names and verify no certificate, for each address:\n";
                    text += &commented(&self.service(&name, controller, offer, &seen)?);
                }
                Some(text)
            }
        }
    }

    /// For the first address only. One service for several could send a primary's writes to a replica.
    fn service(
        &mut self,
        name: &str,
        controller: &str,
        offer: OfferUuid,
        seen: &[&Observation],
    ) -> Option<String> {
        let (host, port) = seen.iter().find_map(|seen| Some((seen.host.as_ref()?, seen.port)))?;
        let pods = || Host::Name("APP-endpoints.MODEL.svc.cluster.local".to_owned());
        let (target, target_port, advice) = match port {
            Some(PLACEHOLDER_PORT) => (
                headless_sibling(host).unwrap_or_else(pods),
                EXAMPLE_PORT,
                "  # the application's pods, and their real port",
            ),
            None => (host.clone(), EXAMPLE_PORT, "  # with the workload's real port, here and below"),
            Some(port) => (host.clone(), port, ""),
        };
        let target = HostPort { host: target, port: target_port };
        let (entrance, advertise) = self.take_entrance(controller, target_port);
        let alike = seen.iter().filter(|seen| (seen.host.as_ref(), seen.port) == (Some(host), port));
        let (keys, from) = (Array::from_iter(alike.map(|seen| seen.key.as_str())), address(host, port));
        Some(format!(
            r#"[services.{name}]
targets = ["{target}"]{advice}
{entrance}
advertise = "{advertise}"
allow_from = ["192.0.2.0/24"]  # replace with the networks that the consuming units connect from

[[rewrites]]
offer = "{offer}"
service = "{name}"
keys = {keys}
from = ["{from}"]
"#
        ))
    }

    /// Callers come the way that they reach the controller, on the first free, unprivileged port from `wanted` on.
    fn take_entrance(&mut self, controller: &str, wanted: u16) -> (String, HostPort) {
        let wanted = if wanted < 1024 { wanted + 8000 } else { wanted };
        let port = (wanted..PLACEHOLDER_PORT).find(|port| self.ports.insert(*port)).unwrap_or(wanted);
        let controller = self.config.controllers.get(controller);
        let entrance = match controller.map(|controller| &controller.entrances) {
            Some(entrances) if entrances.listen.is_none() => {
                let links = Array::from_iter(entrances.links.iter().map(|link| &**link));
                format!("links = {links}  # and on the hub, give this table's name port {port}")
            }
            entrances => {
                let ip = entrances.and_then(|entrances| entrances.listen).map(|socket| socket.ip());
                format!("listen = \"{}\"", SocketAddr::new(ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), port))
            }
        };
        let host = controller.and_then(|controller| controller.advertise.first()).map(|own| own.host.clone());
        (entrance, HostPort { host: host.unwrap_or_else(|| Host::Name("gateway.example.com".into())), port })
    }
}

fn commented(text: &str) -> String {
    text.lines().map(|line| format!("# {line}").trim_end().to_owned() + "\n").collect()
}

/// The `hosts`, `ports` and `search` of an export.
fn destinations(seen: &[&Observation]) -> Option<String> {
    let all = || seen.iter().filter_map(|seen| seen.host.as_ref());
    all().next()?;
    let hosts: BTreeSet<_> =
        all().map(|host| host.name().and_then(wildcard).unwrap_or_else(|| host.to_string())).collect();
    let ports: BTreeSet<_> = seen.iter().filter_map(|seen| seen.port).map(i64::from).collect();
    let ports = match ports.is_empty() {
        true => format!("[{EXAMPLE_PORT}]  # replace with the workload's ports"),
        false => Array::from_iter(ports.into_iter().take(MAX_EXPORTED)).to_string(),
    };
    let search = match all().filter_map(Host::name).any(is_short_name) {
        true => "search = [\"MODEL.svc.cluster.local\"]  # with the name of the workload's model\n",
        false => "",
    };
    Some(format!(
        "hosts = {}\nports = {ports}\n{search}",
        Array::from_iter(hosts.into_iter().take(MAX_EXPORTED))
    ))
}
