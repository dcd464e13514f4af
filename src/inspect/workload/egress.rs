//! Tells the offerer which networks its clients' traffic will come from. It adds, and never replaces.

use std::net::IpAddr;
use std::sync::LazyLock;

use ipnet::IpNet;
use memchr::memmem::Finder;

use super::observation::{FindingKind, Observation};
use super::ports::{HOST_WORDS, before_last_word};
use crate::config::{Egress, Rewrite};
use crate::juju::json::{Json, JsonError, Object};

const KEY: &str = "egress-subnets";

/// Whether every unit in the text of a `changed-units` list plainly has `egress-subnets`.
///
/// Inside a JSON string a quote is escaped, so these needles match only keys.
pub fn all_have_it(units: &str) -> bool {
    static UNIT: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(r#""unit-id""#));
    static SUBNETS: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(r#""egress-subnets":""#));
    let units = units.as_bytes();
    let is_filled = |at: &usize| units.get(at + SUBNETS.needle().len()).is_some_and(u8::is_ascii_hexdigit);
    UNIT.find_iter(units).count() == SUBNETS.find_iter(units).filter(is_filled).count()
}

/// What the rules add to each unit of one event, by key.
pub struct UnitAdditions<'r>(Vec<(&'r str, Wanted)>);

impl<'r> UnitAdditions<'r> {
    pub fn new(rules: &'r [Rewrite], source: IpAddr) -> Self {
        let others =
            rules.iter().flat_map(|rule| &rule.egress_keys).map(String::as_str).filter(|key| *key != KEY);
        let of = |key| {
            let rules = rules.iter().filter(move |rule| rule.egress_keys.iter().any(|named| named == key));
            (key, Wanted::new(rules, source))
        };
        Self([KEY].into_iter().chain(others).map(of).collect())
    }

    /// Returns whether the unit's settings changed.
    pub fn apply(
        &self,
        unit: &mut Object<'_>,
        observations: &mut Vec<Observation>,
    ) -> Result<bool, JsonError> {
        let old = unit.field("settings")?.map_or(Json::Unopened("{}"), |settings| settings.clone());
        let mut new: Option<String> = None;
        for (key, wanted) in &self.0 {
            let settings = new.as_deref().map_or_else(|| old.clone(), Json::Unopened);
            new = add_to_key(&settings, key, wanted, observations)?.or(new);
        }
        new.map_or(Ok(false), |new| unit.set_field("settings", Json::Written(new)).map(|()| true))
    }
}

/// The new settings, if they change.
fn add_to_key(
    settings: &Json<'_>,
    key: &str,
    wanted: &Wanted,
    observations: &mut Vec<Observation>,
) -> Result<Option<String>, JsonError> {
    let entry = settings.find_entry(key)?;
    // A value that is no string is left for the offering controller to refuse.
    let Ok(old) = entry.value().filter(|value| !value.is_null()).map(|value| value.as_str()).transpose()
    else {
        return Ok(None);
    };
    let old = old.as_deref().unwrap_or_default().trim_end_matches(|c: char| c == ',' || c.is_whitespace());
    let mut missing = wanted.all();
    old.split(',').for_each(|network| missing.remove(network));
    if !missing.0.is_empty() && !lists_networks(key, old) {
        Observation::new(FindingKind::EgressNotAdded, key).add_to(observations);
        return Ok(None);
    }
    let mut networks = missing.into_additions(key, observations);
    if networks.is_empty() {
        if old.is_empty() && key == KEY {
            Observation::new(FindingKind::MissingEgressSubnets, KEY).add_to(observations);
        }
        return Ok(None);
    }
    if !old.is_empty() {
        networks.insert(0, old);
    }
    Ok(Some(entry.map_with(Json::of(&networks.join(",")))))
}

/// Whether a charm would still understand this setting with `,NETWORK` appended.
fn lists_networks(key: &str, value: &str) -> bool {
    let is_network = |item: &str| item.trim().is_empty() || network_of(item).is_some();
    let names_networks = ["subnet", "network", "cidr"].iter().any(|word| key.contains(word));
    let names_one_host = HOST_WORDS.iter().any(|word| before_last_word(key, word).is_some());
    let looks_like_networks = !names_one_host && (value.is_empty() || value.contains('/'));
    key == KEY || value.split(',').all(is_network) && (names_networks || looks_like_networks)
}

/// Returns whether the item's `networks` changed.
pub fn add_to_networks(
    item: &mut Object<'_>,
    rules: &[Rewrite],
    source: IpAddr,
    observations: &mut Vec<Observation>,
) -> Result<bool, JsonError> {
    if rules.is_empty() {
        return Ok(false);
    }
    let mut networks = item.field("networks")?.map_or(Json::Unopened("[]"), |networks| networks.clone());
    let wanted = Wanted::new(rules.iter(), source);
    let mut missing = wanted.all();
    networks.edit_elements(|network| {
        missing.remove(&network.as_str().unwrap_or_default());
        Ok(false)
    })?;
    let added = missing.into_additions("networks", observations);
    if added.is_empty() {
        return Ok(false);
    }
    networks.append(added.iter().map(Json::of))?;
    item.set_field("networks", networks)?;
    Ok(true)
}

/// The rules' networks, each once.
struct Wanted(Vec<Network>);

struct Network {
    network: IpNet,
    text: String,
    /// No rule that is in force wants it.
    is_dry_run: bool,
}

impl Wanted {
    fn new<'r>(rules: impl Iterator<Item = &'r Rewrite> + Clone, source: IpAddr) -> Self {
        let mut networks = Vec::<Network>::new();
        for is_dry_run in [false, true] {
            for egress in
                rules.clone().filter(|rule| rule.dry_run == is_dry_run).flat_map(|rule| &rule.egress)
            {
                let network = match egress {
                    Egress::Network(network) => network.trunc(),
                    Egress::Source => source.to_canonical().into(),
                };
                if networks.iter().all(|known| known.network != network) {
                    networks.push(Network { network, text: network.to_string(), is_dry_run });
                }
            }
        }
        Self(networks)
    }

    fn all(&self) -> Missing<'_> {
        Missing(self.0.iter().collect())
    }
}

/// Those that the consumer has not listed.
struct Missing<'w>(Vec<&'w Network>);

impl<'w> Missing<'w> {
    fn remove(&mut self, listed: &str) {
        if !self.0.is_empty()
            && let Some(listed) = network_of(listed)
        {
            self.0.retain(|wanted| wanted.network != listed);
        }
    }

    /// Returns those to add. Those of dry runs are only reported.
    fn into_additions(self, key: &str, observations: &mut Vec<Observation>) -> Vec<&'w str> {
        for Network { text, .. } in self.0.iter().filter(|wanted| wanted.is_dry_run) {
            let change = Some(format!("{text} would be added"));
            Observation { change, ..Observation::new(FindingKind::DryRun, key) }.add_to(observations);
        }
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
