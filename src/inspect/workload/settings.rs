//! Replaces hosts in the settings of one unit, application or secret, and observes what will not work.

use super::edits::Edits;
use super::events::EventContext;
use super::hosts::{self, Mention, PortPlace, Scheme, Seen};
use super::interface::{Interface, is_jujus_key};
use super::observation::Coverage;
use super::observation::FindingObserver;
use super::observation::{FindingKind, Observation, Publisher, Rewritable, address};
use super::ports::{PortKeys, before_last_word};
use super::reachability;
use crate::config::{HostRewrite, Rewrite, RewriteSource};
use crate::juju::OfferUuid;
use crate::juju::json::{Json, JsonError};
use crate::net::Host;

/// In one map of settings. Observing costs far more than replacing.
const MAX_REWRITES_OBSERVED: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Offerer,
    OfferersSecret,
    Consumer,
}

/// One pass over one map of settings.
pub struct Pass<'a> {
    origin: Origin,
    rules: &'a [Rewrite],
    coverage: &'a Coverage,
    interface: Interface,
    offer: OfferUuid,
    findings: &'a mut dyn FindingObserver,
    /// If not, it only replaces.
    pub is_observing: bool,
    pub observations: Vec<Observation>,
    rewrites_observed: usize,
}

impl<'a> Pass<'a> {
    pub fn new(
        origin: Origin,
        context: &EventContext<'a>,
        interface: Interface,
        findings: &'a mut dyn FindingObserver,
    ) -> Self {
        let EventContext { offer, rules, coverage, .. } = *context;
        let rules = if origin == Origin::Consumer { &[] } else { rules };
        let observations = Vec::new();
        Self {
            origin,
            rules,
            coverage,
            interface,
            offer,
            findings,
            is_observing: true,
            observations,
            rewrites_observed: 0,
        }
    }

    /// Returns whether a value changed.
    pub fn settings(&mut self, settings: &mut Json<'_>) -> Result<bool, JsonError> {
        if !self.is_observing && self.rules.is_empty() {
            return Ok(false);
        }
        let ports = PortKeys::new(settings.clone(), |value| value.as_str().ok().map(Into::into));
        settings.edit_entries(|key, value| {
            let text = value.unopened().and_then(|raw| raw.strip_prefix('"')?.strip_suffix('"'));
            // A service's address has no character that JSON escapes.
            let new = text.and_then(|text| self.value(key, text, "\"", &ports));
            Ok(new.map(|new| *value = Json::Written(new)).is_some())
        })
    }

    /// Each with whether it is a dry run.
    pub fn rules_for(&self, key: &str) -> impl Iterator<Item = (&'a HostRewrite, bool)> {
        let rules = self.rules.iter().filter_map(|rule| Some((rule.hosts.as_ref()?, rule.dry_run)));
        rules.filter(move |(hosts, _)| hosts.keys.contains(key))
    }

    /// The new value between `quote`s, if it changes. `text` may hold JSON escapes, which stay.
    pub fn value(
        &mut self,
        key: &str,
        text: &str,
        quote: &'static str,
        ports: &PortKeys<'_>,
    ) -> Option<String> {
        let rules: Vec<_> = self.rules_for(key).collect();
        let is_dialled = self.is_observing
            && !self.interface.is_never_dialled
            && !(is_jujus_key(key) && self.ignores_jujus_keys());
        let is_examined = is_dialled && reachability::is_worth_examining(key, text);
        if !is_examined && rules.is_empty() {
            return None;
        }
        if is_examined && self.origin == Origin::Offerer && reachability::is_placeholder_setting(key, text) {
            self.add(Observation::new(FindingKind::PlaceholderPort, key));
        }
        let judges_rewrites = is_dialled && !rules.is_empty() && !reachability::names_a_credential(key);
        let has_dry_run = self.is_observing && rules.iter().any(|(_, dry_run)| *dry_run);
        let (port_beside, mut edits, mut field) = (ports.beside(key), Edits::new(text, quote), key);
        let mut follows_version = false;
        hosts::scan(text, |mut mention| {
            let names_version =
                matches!(mention.host, Seen::Name(word) if before_last_word(word, "version").is_some());
            let is_version = std::mem::replace(&mut follows_version, names_version);
            if mention.scheme.is_none() {
                mention.port = mention.port.or(port_beside);
            }
            if has_dry_run && let Some((rule, true)) = choose(rules.iter(), &mention) {
                self.add(dry_run(key, &mention, rule));
            }
            let wants_ip = || matches!(mention.host, Seen::Ip(_)) && (names_an_ip(key) || names_an_ip(field));
            // A dry run changes nothing, not even which of the other rules applies.
            if let Some((rule, _)) = choose(rules.iter().filter(|(_, dry_run)| !dry_run), &mention) {
                let gives_port = edits.replace(&mention, &rule.to_text, rule.to.port);
                if judges_rewrites && self.rewrites_observed < MAX_REWRITES_OBSERVED {
                    self.observe_rewrite(key, &mention, rule, gives_port, wants_ip());
                }
            } else if is_examined
                && !is_version
                && let Some(kind) = reachability::fault_of(&mention)
            {
                self.observe_unreachable(kind, key, &mention, wants_ip());
            }
            // In nested JSON or YAML, the word before a host is the name of its field.
            if let Seen::Name(word) = mention.host {
                field = word;
            }
        });
        edits.finish()
    }

    fn ignores_jujus_keys(&self) -> bool {
        match self.origin {
            Origin::Consumer => self.interface.ignores_consumers_keys,
            Origin::Offerer | Origin::OfferersSecret => self.interface.ignores_offerers_keys,
        }
    }

    pub fn add(&mut self, observation: Observation) {
        Observation { was_covered: self.coverage.covers(&observation), ..observation }
            .add_to(&mut self.observations);
    }

    fn observe_unreachable(&mut self, kind: FindingKind, key: &str, mention: &Mention<'_>, wants_ip: bool) {
        // Anything else in a secret may be a credential that only looks like an address.
        if self.origin == Origin::OfferersSecret && mention.scheme.is_none() && !names_an_address(key) {
            return;
        }
        let kind = if self.origin == Origin::Consumer { FindingKind::ConsumerAddress } else { kind };
        let rewritable = match mention.port_place {
            _ if self.interface.is_in_band || wants_ip || mention.scheme == Some(Scheme::Https) => {
                Rewritable::No
            }
            PortPlace::Apart => Rewritable::OnSamePort,
            _ => Rewritable::Yes,
        };
        let observation = Observation::at(kind, key, mention);
        let Some(host) = &observation.host else { return };
        // Juju fills in a unit's own keys, so they are no copies even if the clouds' networks overlap.
        let is_offerer = self.origin != Origin::Consumer;
        let publisher = (is_offerer || !is_jujus_key(key)).then(|| Publisher::of(is_offerer, key));
        if !publisher.is_some_and(|own| own.copies(self.findings.publish(self.offer, host, own))) {
            self.add(Observation { rewritable, publisher, ..observation });
        }
    }

    fn observe_rewrite(
        &mut self,
        key: &str,
        mention: &Mention<'_>,
        rule: &HostRewrite,
        gives_port: bool,
        wants_ip: bool,
    ) {
        self.rewrites_observed += 1;
        self.findings.publish(self.offer, &rule.to.host, Publisher::Offerer);
        let dialled_port = if gives_port { Some(rule.to.port) } else { mention.port };
        let seen = Observation {
            became: Some(address(&rule.to.host, dialled_port)),
            ..Observation::at(FindingKind::MergedAddresses, key, mention)
        };
        // A client that is given no port dials the workload's usual one.
        let port_fits =
            dialled_port.map_or(rule.target_ports.contains(&rule.to.port), |port| port == rule.to.port);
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
}

/// The first rule whose `from` names the port, or else whose service's targets do, or else that matches.
fn choose<'r, 'a: 'r>(
    rules: impl Iterator<Item = &'r (&'a HostRewrite, bool)>,
    mention: &Mention<'_>,
) -> Option<(&'a HostRewrite, bool)> {
    let rank = |rule: &HostRewrite| {
        let matching = rule.from.iter().filter(|from| mention.matches(from));
        let names_port = matching.map(|from| matches!(from, RewriteSource::Address(_))).max()?;
        Some((!names_port, !mention.port.is_some_and(|port| rule.target_ports.contains(&port))))
    };
    rules.filter_map(|rule| Some((rank(rule.0)?, *rule))).min_by_key(|(rank, _)| *rank).map(|(_, rule)| rule)
}

fn dry_run(key: &str, mention: &Mention<'_>, rule: &HostRewrite) -> Observation {
    let observation = Observation::at(FindingKind::DryRun, key, mention);
    let new = address(
        &rule.to.host,
        match mention.port_place {
            PortPlace::Apart => mention.port,
            _ => Some(rule.to.port),
        },
    );
    Observation {
        change: observation.address().map(|old| format!("{old} would become {new}")),
        ..observation
    }
}

fn names_an_ip(name: &str) -> bool {
    ["ip", "ips", "vip", "ipv4", "ipv6", "ip-address", "ip_address", "hostaddr"]
        .iter()
        .any(|word| before_last_word(name, word).is_some())
}

fn names_an_address(key: &str) -> bool {
    ["uri", "url", "endpoint", "host", "addr", "server", "dsn", "conn"].iter().any(|word| key.contains(word))
}
