//! Looks for findings in a message as it arrived, and in what the rules will make of it. Changes nothing.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};

use super::egress::{self, Missing, Wanted};
use super::hosts::{self, Mention, PortPlace, Scheme, Seen};
use super::observation::address;
use super::rewrite::{Edits, choose, rules_for};
use super::settings::{
    PortKeys, before_last_word, departed_units, edit_units, is_jujus_key, raw_text, secret_data, secret_text,
};
use super::{
    DataPart, EventContext, FindingKind, FindingObserver, Observation, Publisher, RelationId, reachability,
};
use crate::config::HostRewrite;
use crate::juju::OfferUuid;
use crate::juju::json::{Json, JsonError, Object};
use crate::net::Host;

/// Once so many units of one event have shown something, the addresses of the rest are not examined.
const MAX_UNITS_OBSERVED: usize = 64;
/// In one map of settings. Judging a rewrite costs far more than making it.
const MAX_REWRITES_JUDGED: usize = 32;
/// Longer settings are mostly documents, which are quicker to pass over than to hash.
const LONGEST_DIGESTED: usize = 16 << 10;

/// Notes the interface in one item of `RegisterRemoteRelations`, if the item can be read.
pub fn registration(item: &mut Json<'_>, offer: OfferUuid, findings: &mut dyn FindingObserver) {
    let mut read = || -> Result<_, JsonError> {
        let item = item.fields()?;
        let mut endpoint = item.field("remote-endpoint")?.map_or(Json::Unopened("{}"), |json| json.clone());
        let endpoint = endpoint.fields()?;
        let interface =
            Interface::of(&endpoint.text("interface")?, &endpoint.text("role")?, &endpoint.text("name")?);
        Ok((RelationId::new(offer, &item.text("relation-token")?), interface))
    };
    if let Ok((relation, interface)) = read() {
        findings.register(relation, interface);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Offerer,
    OfferersSecret,
    Consumer,
}

/// Examines one message.
pub struct Examiner<'a> {
    origin: Origin,
    context: &'a EventContext<'a>,
    findings: &'a mut dyn FindingObserver,
    interface: Interface,
    /// Of the unit, application or secret in hand.
    observations: Vec<Observation>,
    rewrites_judged: usize,
}

/// What to look for in one event's units.
pub struct UnitChecks<'a> {
    relation: RelationId,
    departed: Vec<i64>,
    has_addresses: bool,
    egress: Vec<(&'a str, Wanted)>,
}

impl<'a> Examiner<'a> {
    pub fn new(origin: Origin, context: &'a EventContext<'a>, findings: &'a mut dyn FindingObserver) -> Self {
        Self {
            origin,
            context,
            findings,
            interface: Interface::default(),
            observations: Vec::new(),
            rewrites_judged: 0,
        }
    }

    /// A change of settings, from either side, that no rule edits.
    pub fn event(&mut self, event: &mut Json<'_>) -> Result<bool, JsonError> {
        let event = event.fields()?;
        let Some(units) = self.application(event)? else { return Ok(false) };
        self.units(event, Some(units), |_, _| Ok(false))
    }

    /// Examines the application's settings. Returns `None` if a quick look shows that the event has nothing to
    /// observe or to clear.
    pub fn application(&mut self, event: &mut Object<'_>) -> Result<Option<UnitChecks<'a>>, JsonError> {
        let relation = RelationId::new(self.context.offer, &event.text("relation-token")?);
        self.interface = self.findings.interface(relation);
        let (rules, is_consumer) = (self.context.rules, self.origin == Origin::Consumer);
        let [application_has_addresses, has_addresses] = ["application-settings", "changed-units"]
            .map(|name| unparsed_text(event, name).is_none_or(|text| self.may_hold_address(text)));
        let has_egress = is_consumer
            && (rules.iter().any(|rule| !rule.egress.is_empty())
                || !unparsed_text(event, "changed-units").is_some_and(egress::all_have_subnets));
        if !application_has_addresses
            && !has_addresses
            && !has_egress
            && !self.findings.has_findings(relation)
        {
            return Ok(None);
        }
        if let Some(settings) = event.field("application-settings")? {
            let part =
                if is_consumer { DataPart::ConsumingApplication } else { DataPart::OfferingApplication };
            self.part(relation, part, settings, application_has_addresses, &[]);
        }
        let mut egress = if has_egress { Wanted::by_key(self.context) } else { Vec::new() };
        // A rule in force can always add to Juju's key, which leaves nothing to find there.
        egress.retain(|(key, wanted)| *key != egress::JUJUS_KEY || !wanted.is_in_force());
        Ok(Some(UnitChecks { relation, departed: departed_units(event)?, has_addresses, egress }))
    }

    /// One walk over the units, in which each is examined and then given to `edit`.
    pub fn units(
        &mut self,
        event: &mut Object<'_>,
        checks: Option<UnitChecks<'_>>,
        mut edit: impl FnMut(i64, &mut Object<'_>) -> Result<bool, JsonError>,
    ) -> Result<bool, JsonError> {
        let Some(UnitChecks { relation, departed, has_addresses, egress }) = checks else {
            return edit_units(event, edit);
        };
        let part =
            if self.origin == Origin::Consumer { DataPart::ConsumingUnit } else { DataPart::OfferingUnit };
        let mut observed = 0;
        let is_changed = edit_units(event, |id, unit| {
            if departed.binary_search(&id).is_err()
                && let Ok(settings) = unit.field("settings")
            {
                let settings = settings.map_or(&Json::Unopened("{}"), |settings| settings);
                let has_addresses = has_addresses
                    && observed < MAX_UNITS_OBSERVED
                    && settings.unopened().is_some_and(|text| self.may_hold_address(text));
                observed += usize::from(self.part(relation, part(id), settings, has_addresses, &egress));
            }
            edit(id, unit)
        })?;
        if matches!(event.text("life").as_deref(), Ok("dying" | "dead")) {
            self.findings.clear(relation, None);
        }
        departed.into_iter().for_each(|id| self.findings.clear(relation, Some(part(id))));
        Ok(is_changed)
    }

    fn may_hold_address(&self, text: &str) -> bool {
        self.origin != Origin::Consumer && self.context.rules.iter().any(|rule| rule.hosts.is_some())
            || reachability::may_hold_internal_address(text, self.ignores_jujus_keys())
    }

    /// Reports on one map of settings. Returns whether its addresses showed anything.
    fn part(
        &mut self,
        relation: RelationId,
        part: DataPart,
        settings: &Json<'_>,
        has_addresses: bool,
        egress: &[(&str, Wanted)],
    ) -> bool {
        let EventContext { source, coverage, now, .. } = *self.context;
        let text = settings.unopened().filter(|text| has_addresses && text.len() <= LONGEST_DIGESTED);
        let inputs = text.map(|text| (text, self.interface, source, coverage.load));
        let digest = inputs.map(|inputs| BuildHasherDefault::<DefaultHasher>::new().hash_one(inputs));
        if digest.is_some_and(|digest| self.findings.confirm(relation, part, digest, now)) {
            return true;
        }
        if has_addresses {
            self.settings(settings);
        }
        let has_shown = !self.observations.is_empty();
        // Settings that cannot be read are the controller's to refuse.
        let _ = egress.iter().try_for_each(|(key, wanted)| self.egress(settings, key, wanted));
        self.report(relation, part, digest.filter(|_| has_shown));
        has_shown
    }

    pub fn firewall(&mut self, item: &mut Json<'_>) -> Result<(), JsonError> {
        let item = item.fields()?;
        self.dry_egress("networks", Wanted::new(self.context, None).missing_from_firewall(item)?);
        self.report(
            RelationId::new(self.context.offer, &item.text("relation-token")?),
            DataPart::Firewall,
            None,
        );
        Ok(())
    }

    pub fn secret(&mut self, result: &mut Json<'_>) -> Result<(), JsonError> {
        let Some(data) = secret_data(result)? else { return Ok(()) };
        let (ports, mut keys) = (PortKeys::of_secret(data), DefaultHasher::new());
        data.edit_entries(|key, value| {
            key.hash(&mut keys);
            let is_short = value.unopened().is_some_and(|text| text.len() <= 2 * hosts::SHORT);
            let is_read = is_short && !reachability::names_a_credential(key)
                || rules_for(self.context.rules, key).next().is_some();
            if is_read && let Some(text) = secret_text(value) {
                self.value(key, &text, &ports);
            }
            Ok(false)
        })?;
        // A secret belongs to no one relation.
        self.report(RelationId::new(self.context.offer, "secrets"), DataPart::Secret(keys.finish()), None);
        Ok(())
    }

    pub fn secret_backend(&mut self, result: &mut Json<'_>) -> Result<(), JsonError> {
        let Some(backend) = result.fields()?.fields("backend-config")? else { return Ok(()) };
        let Some(config) = backend.fields("config")? else { return Ok(()) };
        // An offer's relations share its backends, so a backend's type takes a relation's place.
        let backend = RelationId::new(self.context.offer, &config.text("type")?);
        let params = config.field("params")?.map(Json::map).transpose()?;
        if let Some(seen) =
            params.and_then(|params| reachability::backend(params.entry("endpoint")?.unopened()?))
        {
            self.add(seen);
        }
        self.report(backend, DataPart::SecretBackend, None);
        Ok(())
    }

    fn settings(&mut self, settings: &Json<'_>) {
        let ports = PortKeys::of_settings(settings);
        // Settings that cannot be read are the controller's to refuse.
        let _ = settings.clone().edit_entries(|key, value| {
            if let Some(text) = raw_text(value) {
                self.value(key, text, &ports);
            }
            Ok(false)
        });
    }

    fn value(&mut self, key: &str, text: &str, ports: &PortKeys<'_>) {
        let rules: Vec<_> =
            rules_for(self.context.rules, key).filter(|_| self.origin != Origin::Consumer).collect();
        let is_dialled = !(self.interface.is_never_dialled || is_jujus_key(key) && self.ignores_jujus_keys());
        let is_examined = is_dialled && reachability::is_worth_examining(key, text);
        let judges_rewrites = is_dialled && !rules.is_empty() && !reachability::names_a_credential(key);
        let has_dry_run = rules.iter().any(|(_, is_dry_run)| *is_dry_run);
        if !is_examined && !judges_rewrites && !has_dry_run {
            return;
        }
        if is_examined && self.origin == Origin::Offerer && reachability::is_placeholder_setting(key, text) {
            self.add(Observation::new(FindingKind::PlaceholderPort, key));
        }
        // In nested JSON or YAML, the last word before a host is the name of its field.
        let (mut edits, mut field, mut follows_version) = (Edits::new(text, ""), key, false);
        ports.scan(key, text, |mention| {
            if has_dry_run && let Some((rule, true)) = choose(&rules, &mention) {
                self.add(dry_run(key, &mention, rule));
            }
            if let Some((rule, _)) = choose(rules.iter().filter(|(_, is_dry_run)| !is_dry_run), &mention) {
                if judges_rewrites && self.rewrites_judged < MAX_REWRITES_JUDGED {
                    let gives_port = edits.replace(&mention, &rule.to_text, rule.to.port);
                    self.judge_rewrite(key, field, &mention, rule, gives_port);
                }
            } else if is_examined
                && !follows_version
                && let Some(kind) = reachability::fault_of(&mention)
            {
                self.unreachable(kind, key, &mention);
            }
            follows_version = false;
            if let Seen::Name(word) = mention.host {
                (field, follows_version) = (word, before_last_word(word, "version").is_some());
            }
        });
    }

    fn unreachable(&mut self, kind: FindingKind, key: &str, mention: &Mention<'_>) {
        // Anything else in a secret may be a credential that only looks like an address.
        if self.origin == Origin::OfferersSecret && mention.scheme.is_none() && !names_an_address(key) {
            return;
        }
        let is_offerer = self.origin != Origin::Consumer;
        let seen =
            Observation::at(if is_offerer { kind } else { FindingKind::ConsumerAddress }, key, mention);
        let Some(host) = &seen.host else { return };
        // Juju fills in a unit's own keys, so they are no copies even if the clouds' networks overlap.
        let publisher = (is_offerer || !is_jujus_key(key)).then(|| Publisher::of(is_offerer, key));
        if !publisher.is_some_and(|own| own.copies(self.findings.publish(self.context.offer, host, own))) {
            self.add(Observation { publisher, ..seen });
        }
    }

    fn judge_rewrite(
        &mut self,
        key: &str,
        field: &str,
        mention: &Mention<'_>,
        rule: &HostRewrite,
        gives_port: bool,
    ) {
        self.rewrites_judged += 1;
        self.findings.publish(self.context.offer, &rule.to.host, Publisher::Offerer);
        let dialled_port = if gives_port { Some(rule.to.port) } else { mention.port };
        let became = Some(address(&rule.to.host, dialled_port));
        let seen = Observation { became, ..Observation::at(FindingKind::MergedAddresses, key, mention) };
        // A client that is given no port dials the workload's usual one.
        let port_fits =
            dialled_port.map_or(rule.target_ports.contains(&rule.to.port), |port| port == rule.to.port);
        let wants_ip = matches!(mention.host, Seen::Ip(_)) && (names_an_ip(key) || names_an_ip(field));
        let is_renamed = seen.host.as_ref() != Some(&rule.to.host);
        for (kind, holds) in [
            (FindingKind::InBandAddresses, self.interface.is_in_band),
            (FindingKind::PortMismatch, !port_fits),
            (FindingKind::NameInIpField, wants_ip && matches!(rule.to.host, Host::Name(_))),
            (FindingKind::RewrittenHttps, is_renamed && mention.scheme == Some(Scheme::Https)),
        ] {
            if holds {
                self.add(Observation { kind, ..seen.clone() });
            }
        }
        self.add(seen);
    }

    fn egress(&mut self, settings: &Json<'_>, key: &str, wanted: &Wanted) -> Result<(), JsonError> {
        let Some(listed) = egress::listed(settings.find_entry(key)?.value()) else { return Ok(()) };
        let missing = wanted.missing_from(&listed);
        let stays_empty = listed.is_empty() && missing.0.iter().all(|network| network.is_dry_run);
        if stays_empty && key == egress::JUJUS_KEY && !self.interface.is_never_dialled {
            self.add(Observation::new(FindingKind::MissingEgressSubnets, key));
        }
        match missing.0.is_empty() || egress::lists_networks(key, &listed) {
            true => self.dry_egress(key, missing),
            false => self.add(Observation::new(FindingKind::EgressNotAdded, key)),
        }
        Ok(())
    }

    fn dry_egress(&mut self, key: &str, missing: Missing<'_>) {
        for network in missing.0.iter().filter(|network| network.is_dry_run) {
            let change = Some(format!("{} would be added", network.text));
            self.add(Observation { change, ..Observation::new(FindingKind::DryRun, key) });
        }
    }

    fn ignores_jujus_keys(&self) -> bool {
        match self.origin {
            Origin::Consumer => self.interface.ignores_consumers_keys,
            Origin::Offerer | Origin::OfferersSecret => self.interface.ignores_offerers_keys,
        }
    }

    fn add(&mut self, seen: Observation) {
        Observation { was_covered: self.context.coverage.covers(&seen), ..seen }
            .add_to(&mut self.observations);
    }

    /// What has been observed since the last report is now all that is true of `part`.
    fn report(&mut self, relation: RelationId, part: DataPart, digest: Option<u64>) {
        self.findings.replace(
            relation,
            part,
            std::mem::take(&mut self.observations),
            digest,
            self.context.now,
        );
        self.rewrites_judged = 0;
    }
}

/// A field's text, to judge the field by without opening it. `None` if it is open already, or misspelt.
fn unparsed_text<'o>(object: &'o mut Object<'_>, name: &'static str) -> Option<&'o str> {
    object.field(name).ok()?.map_or(Some(""), |value| value.unopened())
}

fn dry_run(key: &str, mention: &Mention<'_>, rule: &HostRewrite) -> Observation {
    let seen = Observation::at(FindingKind::DryRun, key, mention);
    let port = if mention.port_place == PortPlace::Apart { mention.port } else { Some(rule.to.port) };
    let change = seen.address().map(|old| format!("{old} would become {}", address(&rule.to.host, port)));
    Observation { change, ..seen }
}

fn names_an_ip(name: &str) -> bool {
    let words = ["ip", "ips", "vip", "ipv4", "ipv6", "ip-address", "ip_address", "hostaddr"];
    words.iter().any(|word| before_last_word(name, word).is_some())
}

fn names_an_address(key: &str) -> bool {
    ["uri", "url", "endpoint", "host", "addr", "server", "dsn", "conn"].iter().any(|word| key.contains(word))
}

/// Interfaces whose charms dial what they publish themselves, never Juju's `ingress-address` or `private-address`.
const OWN_KEYS_ONLY: &[&str] = &[
    "alertmanager_dispatch",
    "grafana_datasource",
    "ingress",
    "ingress_per_unit",
    "kafka_client",
    "keystone",
    "ldap",
    "loki_push_api",
    "mongodb_client",
    "mysql_client",
    "oauth",
    "opensearch_client",
    "pgsql",
    "postgresql_async",
    "postgresql_client",
    "prometheus_remote_write",
    "prometheus_scrape",
    "s3",
    "tracing",
    "vault-kv",
];
/// The data is all that passes between the applications.
const NOBODY_DIALS: &[&str] = &["certificate_transfer", "grafana_dashboard", "tls-certificates"];
/// The requirer dials the provider at one of Juju's keys.
const DIALS_PROVIDER: &[&str] = &["ceph-client", "rabbitmq"];
const IN_BAND: &[&str] = &["ceph-client", "kafka_client", "keystone", "mongodb_client"];

/// The default is an interface of which nothing is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Interface {
    pub(super) is_never_dialled: bool,
    /// Nobody dials `ingress-address` or `private-address` of the offering units.
    pub(super) ignores_offerers_keys: bool,
    pub(super) ignores_consumers_keys: bool,
    /// The offered workload's protocol tells its clients which addresses to dial next.
    pub(super) is_in_band: bool,
}

impl Interface {
    /// From the consumer's own endpoint, as it registers it.
    pub fn of(interface: &str, role: &str, endpoint: &str) -> Self {
        let (own_keys_only, dials_provider) =
            (OWN_KEYS_ONLY.contains(&interface), DIALS_PROVIDER.contains(&interface));
        let consumer_provides = role == "provider";
        // Of MySQL's clients only MySQL Router, whose endpoint has this name, asks for the members.
        let is_router = (interface, endpoint) == ("mysql_client", "backend-database");
        Self {
            is_never_dialled: NOBODY_DIALS.contains(&interface),
            ignores_offerers_keys: own_keys_only || dials_provider && consumer_provides,
            ignores_consumers_keys: own_keys_only || dials_provider && !consumer_provides,
            is_in_band: !consumer_provides && (IN_BAND.contains(&interface) || is_router),
        }
    }
}
