//! Tells the offerer which networks its clients' traffic will come from, by adding to the consumer's own.

use std::net::IpAddr;
use std::sync::LazyLock;

use ipnet::IpNet;
use memchr::memmem::Finder;

use super::EventContext;
use super::settings::{HOST_WORDS, before_last_word};
use crate::config::Egress;
use crate::juju::json::{Json, JsonError, Object};

pub const JUJUS_KEY: &str = "egress-subnets";

pub fn add_to_unit(unit: &mut Object<'_>, by_key: &[(&str, Wanted)]) -> Result<bool, JsonError> {
    let old = unit.field("settings")?.map_or(Json::Unopened("{}"), |settings| settings.clone());
    let mut new: Option<String> = None;
    for (key, wanted) in by_key {
        let entry = new.as_deref().map_or_else(|| old.clone(), Json::Unopened).find_entry(key)?;
        let Some(listed) = listed(entry.value()) else { continue };
        let mut networks = wanted.missing_from(&listed).in_force();
        if !networks.is_empty() && lists_networks(key, &listed) {
            networks.splice(..0, (!listed.is_empty()).then_some(&*listed));
            new = Some(entry.map_with(Json::of(&networks.join(","))));
        }
    }
    new.map_or(Ok(false), |new| unit.set_field("settings", Json::Written(new)).map(|()| true))
}

pub fn add_to_firewall(item: &mut Object<'_>, context: &EventContext<'_>) -> Result<bool, JsonError> {
    let wanted = Wanted::new(context, None);
    let added = wanted.missing_from_firewall(item)?.in_force();
    if added.is_empty() {
        return Ok(false);
    }
    let mut networks = firewall_networks(item)?;
    networks.append(added.iter().map(Json::of))?;
    item.set_field("networks", networks).map(|()| true)
}

fn firewall_networks<'a>(item: &mut Object<'a>) -> Result<Json<'a>, JsonError> {
    Ok(item.field("networks")?.map_or(Json::Unopened("[]"), |networks| networks.clone()))
}

/// A setting's text, less any final comma. A value that is no string is left for the controller to refuse.
pub fn listed(value: Option<Json<'_>>) -> Option<String> {
    let text = value.filter(|value| !value.is_null()).map(|value| value.as_str()).transpose().ok()?;
    Some(text.unwrap_or_default().trim_end_matches(|c: char| c == ',' || c.is_whitespace()).to_owned())
}

/// Whether a charm would still understand this setting with `,NETWORK` appended.
pub fn lists_networks(key: &str, value: &str) -> bool {
    if key == JUJUS_KEY {
        return true;
    }
    let is_network = |item: &str| item.trim().is_empty() || network_of(item).is_some();
    let names_networks = ["subnet", "network", "cidr"].iter().any(|word| key.contains(word));
    let names_one_host = HOST_WORDS.iter().any(|word| before_last_word(key, word).is_some());
    let looks_like_networks = !names_one_host && (value.is_empty() || value.contains('/'));
    value.split(',').all(is_network) && (names_networks || looks_like_networks)
}

/// Whether every unit in the text of a `changed-units` list plainly has `egress-subnets`.
///
/// Inside a JSON string a quote is escaped, so these needles match only keys.
pub fn all_have_subnets(units: &str) -> bool {
    static UNIT: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(r#""unit-id""#));
    static SUBNETS: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(r#""egress-subnets":""#));
    let units = units.as_bytes();
    let is_filled = |at: &usize| units.get(at + SUBNETS.needle().len()).is_some_and(u8::is_ascii_hexdigit);
    UNIT.find_iter(units).count() == SUBNETS.find_iter(units).filter(is_filled).count()
}

/// The rules' networks, each once.
pub struct Wanted(Vec<Network>);

pub struct Network {
    network: IpNet,
    pub text: String,
    /// No rule that is in force wants this network.
    pub is_dry_run: bool,
}

impl Wanted {
    /// From the rules that name `key`, or else from all.
    pub fn new(context: &EventContext<'_>, key: Option<&str>) -> Self {
        let mut networks = Vec::<Network>::new();
        let rules = context
            .rules
            .iter()
            .filter(|rule| key.is_none_or(|key| rule.egress_keys.iter().any(|named| named == key)));
        for is_dry_run in [false, true] {
            for egress in
                rules.clone().filter(|rule| rule.dry_run == is_dry_run).flat_map(|rule| &rule.egress)
            {
                let network = match egress {
                    Egress::Network(network) => network.trunc(),
                    Egress::Source => context.source.to_canonical().into(),
                };
                if networks.iter().all(|known| known.network != network) {
                    networks.push(Network { network, text: network.to_string(), is_dry_run });
                }
            }
        }
        Self(networks)
    }

    /// For Juju's key, and then for each other that a rule names.
    pub fn by_key<'r>(context: &EventContext<'r>) -> Vec<(&'r str, Self)> {
        let named = context.rules.iter().flat_map(|rule| &rule.egress_keys).map(String::as_str);
        let keys = [JUJUS_KEY].into_iter().chain(named.filter(|key| *key != JUJUS_KEY));
        keys.map(|key| (key, Self::new(context, Some(key)))).collect()
    }

    /// Whether some network is wanted, and none only by a dry run.
    pub fn is_in_force(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|network| !network.is_dry_run)
    }

    pub fn missing_from(&self, listed: &str) -> Missing<'_> {
        let mut missing = Missing(self.0.iter().collect());
        listed.split(',').for_each(|network| missing.remove(network));
        missing
    }

    /// Nothing is missing from a request that asks for no ingress.
    pub fn missing_from_firewall(&self, item: &mut Object<'_>) -> Result<Missing<'_>, JsonError> {
        if item.field("ingress-required")?.and_then(|flag| flag.unopened()) != Some("true") {
            return Ok(Missing(Vec::new()));
        }
        let mut missing = self.missing_from("");
        firewall_networks(item)?.edit_elements(|network| {
            missing.remove(&network.as_str().unwrap_or_default());
            Ok(false)
        })?;
        Ok(missing)
    }
}

/// The wanted networks that the consumer has not listed.
pub struct Missing<'w>(pub Vec<&'w Network>);

impl<'w> Missing<'w> {
    fn remove(&mut self, listed: &str) {
        if !self.0.is_empty()
            && let Some(listed) = network_of(listed)
        {
            self.0.retain(|wanted| wanted.network != listed);
        }
    }

    fn in_force(self) -> Vec<&'w str> {
        self.0.into_iter().filter(|wanted| !wanted.is_dry_run).map(|wanted| &*wanted.text).collect()
    }
}

fn network_of(text: &str) -> Option<IpNet> {
    let text = text.trim();
    text.parse()
        .map(|network: IpNet| network.trunc())
        .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
        .ok()
}
