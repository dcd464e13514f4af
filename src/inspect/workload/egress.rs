//! Tells the offerer which networks its clients' traffic will come from. It adds, and never replaces.

use std::net::IpAddr;
use std::sync::LazyLock;

use ipnet::IpNet;
use memchr::memmem::Finder;

use super::observation::{FindingKind, Observation};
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

/// Returns whether the unit's settings changed.
pub fn add_to_unit(
    unit: &mut Object<'_>,
    rules: &[Rewrite],
    source: IpAddr,
    observations: &mut Vec<Observation>,
) -> Result<bool, JsonError> {
    let old = unit.field("settings")?.map_or(Json::Unopened("{}"), |settings| settings.clone());
    let others =
        rules.iter().flat_map(|rule| &rule.egress_keys).map(String::as_str).filter(|key| *key != KEY);
    let mut new: Option<String> = None;
    for key in [KEY].into_iter().chain(others) {
        let settings = new.as_deref().map_or_else(|| old.clone(), Json::Unopened);
        let rules = rules.iter().filter(|rule| rule.egress_keys.iter().any(|named| named == key));
        new = add_to_key(settings, key, Missing::of(rules, source), observations)?.or(new);
    }
    new.map_or(Ok(false), |new| unit.set_field("settings", Json::Written(new)).map(|()| true))
}

/// The new settings, if they change.
fn add_to_key(
    mut settings: Json<'_>,
    key: &str,
    mut missing: Missing,
    observations: &mut Vec<Observation>,
) -> Result<Option<String>, JsonError> {
    let old = settings.find_entry(key)?.filter(|value| !value.is_null());
    // A value that is no string is left for the offering controller to refuse.
    let Ok(old) = old.map(|value| value.as_str()).transpose() else { return Ok(None) };
    let old = old.as_deref().unwrap_or_default().trim_end_matches(|c: char| c == ',' || c.is_whitespace());
    old.split(',').for_each(|network| missing.remove(network));
    let added = missing.into_additions(key, observations);
    if added.is_empty() {
        if old.is_empty() && key == KEY {
            Observation::new(FindingKind::MissingEgressSubnets, KEY).add_to(observations);
        }
        return Ok(None);
    }
    let kept = (!old.is_empty()).then(|| old.to_owned());
    let new =
        Json::of(&kept.into_iter().chain(added.iter().map(IpNet::to_string)).collect::<Vec<_>>().join(","));
    settings.put_entry(key, &new)?;
    Ok(Some(settings.to_string()))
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
    let mut missing = Missing::of(rules.iter(), source);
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

/// The rules' networks that the consumer has not listed.
struct Missing {
    in_force: Vec<IpNet>,
    dry_run: Vec<IpNet>,
}

impl Missing {
    fn of<'r>(rules: impl Iterator<Item = &'r Rewrite> + Clone, source: IpAddr) -> Self {
        Self { in_force: wanted(rules.clone(), source, false), dry_run: wanted(rules, source, true) }
    }

    fn remove(&mut self, listed: &str) {
        if let Some(network) = network_of(listed) {
            self.in_force.retain(|wanted| *wanted != network);
            self.dry_run.retain(|wanted| *wanted != network);
        }
    }

    /// Returns those to add. Those of dry runs are only reported.
    fn into_additions(self, key: &str, observations: &mut Vec<Observation>) -> Vec<IpNet> {
        for network in self.dry_run.iter().filter(|network| !self.in_force.contains(network)) {
            let change = Some(format!("{network} would be added"));
            Observation { change, ..Observation::new(FindingKind::DryRun, key) }.add_to(observations);
        }
        self.in_force
    }
}

fn wanted<'r>(rules: impl Iterator<Item = &'r Rewrite>, source: IpAddr, dry_run: bool) -> Vec<IpNet> {
    let mut networks = Vec::new();
    for egress in rules.filter(|rule| rule.dry_run == dry_run).flat_map(|rule| &rule.egress) {
        let network = match egress {
            Egress::Network(network) => network.trunc(),
            Egress::Source => source.to_canonical().into(),
        };
        if !networks.contains(&network) {
            networks.push(network);
        }
    }
    networks
}

fn network_of(text: &str) -> Option<IpNet> {
    let text = text.trim();
    text.parse()
        .map(|network: IpNet| network.trunc())
        .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
        .ok()
}
