//! The configuration that would mend a finding. The snippets of one status can all be pasted together,
//! because each takes names and ports that neither the file nor another snippet has.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};

use toml_edit::Array;

use super::observation::Coverage;
use super::observation::{FindingKind, Observation, Rewritable, address};
use crate::config::Config;
use crate::juju::OfferUuid;
use crate::juju::kubernetes::{PLACEHOLDER_PORT, headless_sibling, is_short_name, wildcard};
use crate::net::{Host, HostPort};

/// Stands for a port that the relation data does not give.
const EXAMPLE_PORT: u16 = 8080;
const EXPORT_PORT: u16 = 17071;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
/// More addresses than a primary and its standbys are units, which come and go.
const MAX_SERVICES: usize = 2;
const MAX_EXPORTED: usize = 16;

type Observations<'o> = BTreeSet<&'o Observation>;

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
        seen: &Observations<'_>,
    ) -> Option<String> {
        match kind {
            FindingKind::UnreachableSecretBackend | FindingKind::EgressNotAdded | FindingKind::DryRun => None,
            FindingKind::MissingEgressSubnets => {
                Some(format!("[[rewrites]]\noffer = \"{offer}\"\negress = [\"source\"]\n"))
            }
            FindingKind::ConsumerAddress => import(&self.take_name(offer), seen),
            FindingKind::PlaceholderPort => self.services(controller, offer, &forwards(seen)),
            _ => match forwards(seen) {
                forwards if self.can_rewrite(&forwards) => self.services(controller, offer, &forwards),
                _ => self.export(controller, offer, seen),
            },
        }
    }

    fn can_rewrite(&self, forwards: &[Forward<'_>]) -> bool {
        let is_free = |port| port >= FIRST_UNPRIVILEGED_PORT && !self.ports.contains(&port);
        let works = |forward: &Forward<'_>| match forward.rewritable {
            // A service's target must resolve wherever the gateway runs.
            _ if forward.host.name().is_some_and(is_short_name) => false,
            Rewritable::Yes => true,
            Rewritable::OnSamePort => forwards.len() == 1 && forward.port.is_none_or(is_free),
            Rewritable::No => false,
        };
        forwards.len() <= MAX_SERVICES && forwards.iter().all(works)
    }

    /// One for each address. Joining several could send a primary's writes to a replica.
    fn services(&mut self, controller: &str, offer: OfferUuid, forwards: &[Forward<'_>]) -> Option<String> {
        let tables =
            forwards.iter().take(MAX_SERVICES).map(|forward| self.service(controller, offer, forward));
        Some(Vec::from_iter(tables).join("\n")).filter(|text| !text.is_empty())
    }

    fn service(&mut self, controller: &str, offer: OfferUuid, forward: &Forward<'_>) -> String {
        let Forward { host, port, keys, names_port, .. } = forward;
        let pods = || Host::Name("APP-endpoints.MODEL.svc.cluster.local".to_owned());
        let (target, target_port, advice) = match *port {
            Some(PLACEHOLDER_PORT) => {
                let pods = headless_sibling(host).unwrap_or_else(pods);
                (pods, EXAMPLE_PORT, "  # the application's pods, and their real port")
            }
            None => ((*host).clone(), EXAMPLE_PORT, "  # with the workload's real port, here and below"),
            Some(port) => ((*host).clone(), port, ""),
        };
        let (target, name) = (HostPort { host: target, port: target_port }, self.take_name(offer));
        let (entrance, advertise) = self.take_entrance(controller, target_port);
        let (keys, from) =
            (Array::from_iter(keys.iter().copied()), address(host, port.filter(|_| *names_port)));
        format!(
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
        )
    }

    fn export(&mut self, controller: &str, offer: OfferUuid, seen: &Observations<'_>) -> Option<String> {
        let missing = seen.iter().copied().filter(|seen| !self.coverage.exports(seen)).collect();
        let (destinations, name) = (destinations(&missing)?, self.take_name(offer));
        let (entrance, advertise) = self.take_entrance(controller, EXPORT_PORT);
        Some(format!(
            "[exports.{name}]  # then run `cmr-gateway invite --export {name}`, and import it in the consumer's cloud\n\
             {destinations}{entrance}\nadvertise = [\"{advertise}\"]\n"
        ))
    }

    fn take_name(&mut self, offer: OfferUuid) -> String {
        let offer = offer.to_string();
        let mut names = (1..=self.names.len() + 1).map(|number| format!("{offer:.8}-{number}"));
        names.find(|name| self.names.insert(name.clone())).unwrap_or_default()
    }

    /// Callers come the way that they reach the controller, on the first free port from `wanted` on.
    fn take_entrance(&mut self, controller: &str, wanted: u16) -> (String, HostPort) {
        let wanted = if wanted < FIRST_UNPRIVILEGED_PORT { wanted + 8000 } else { wanted };
        let mut ports = (wanted..PLACEHOLDER_PORT).chain(FIRST_UNPRIVILEGED_PORT..wanted);
        let port = ports.find(|port| self.ports.insert(*port)).unwrap_or(wanted);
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

/// What one service would stand for.
struct Forward<'o> {
    host: &'o Host,
    port: Option<u16>,
    keys: BTreeSet<&'o str>,
    rewritable: Rewritable,
    /// Every key gives the port, so the rule can leave the host's other ports alone.
    names_port: bool,
}

/// A host with no port joins the same host with one.
fn forwards<'o>(seen: &Observations<'o>) -> Vec<Forward<'o>> {
    let mut by_host = BTreeMap::<_, Vec<&Observation>>::new();
    for (host, observation) in seen.iter().filter_map(|seen| Some((seen.host.as_ref()?, *seen))) {
        by_host.entry(host).or_default().push(observation);
    }
    let mut forwards = BTreeMap::new();
    for (host, seen) in by_host {
        let usual_port = seen.iter().find_map(|seen| seen.port);
        for seen in seen {
            let (port, rewritable) = (seen.port.or(usual_port), seen.rewritable);
            let new = || Forward { host, port, keys: BTreeSet::new(), rewritable, names_port: true };
            let forward = forwards.entry((host, port)).or_insert_with(new);
            forward.keys.insert(seen.key.as_str());
            forward.rewritable = forward.rewritable.max(rewritable);
            forward.names_port &= seen.port.is_some();
        }
    }
    forwards.into_values().collect()
}

/// All comments, because an import is valid only once its invitation exists.
fn import(name: &str, seen: &Observations<'_>) -> Option<String> {
    let text = format!(
        "On a gateway in the consumer's cloud, with its own `listen` and `advertise`:\n\
         [exports.{name}]\n{}\
         Here, beside an [importer], once `cmr-gateway invite --export {name}` has run there:\n\
         [imports.{name}]\ninvitation = \"{name}.invite\"",
        destinations(seen)?
    );
    Some(text.lines().flat_map(|line| ["# ", line, "\n"]).collect())
}

/// The `hosts`, `ports` and `search` of an export.
fn destinations(seen: &Observations<'_>) -> Option<String> {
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
