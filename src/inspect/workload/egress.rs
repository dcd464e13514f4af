//! Tells the offerer which networks its clients' traffic will come from. It adds, and never replaces.

use std::net::IpAddr;
use std::sync::LazyLock;

use ipnet::IpNet;
use memchr::memmem::Finder;

use super::Context;
use super::finding::{FindingKind, Note};
use crate::config::Egress;
use crate::juju::json::{Json, Malformed, Object};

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
    context: &Context<'_>,
    notes: &mut Vec<Note>,
) -> Result<bool, Malformed> {
    let settings = unit.field("settings")?.map(Json::map).transpose()?;
    let old = settings.and_then(|settings| settings.entry(KEY)).filter(|value| !value.is_null());
    // What is not text is the offerer's to refuse.
    let Ok(old) = old.map(|value| value.as_str()).transpose() else { return Ok(false) };
    let old = old.as_deref().unwrap_or_default().trim_end_matches(|c: char| c == ',' || c.is_whitespace());
    let added = to_add(KEY, old.split(','), context, notes);
    if added.is_empty() {
        if old.is_empty() {
            Note::new(FindingKind::MissingEgressSubnets, KEY).add_to(notes);
        }
        return Ok(false);
    }
    let kept = (!old.is_empty()).then(|| old.to_owned());
    let new =
        Json::of(&kept.into_iter().chain(added.iter().map(IpNet::to_string)).collect::<Vec<_>>().join(","));
    match unit.field("settings")? {
        Some(settings) => settings.map()?.set_entry(KEY, new),
        None => {
            let mut settings = Object::default();
            settings.set_entry(KEY, new);
            unit.set_field("settings", Json::Object(settings))?;
        }
    }
    Ok(true)
}

/// Returns whether the item's `networks` changed.
pub fn add_to_networks(
    item: &mut Object<'_>,
    context: &Context<'_>,
    notes: &mut Vec<Note>,
) -> Result<bool, Malformed> {
    if context.rules.is_empty() {
        return Ok(false);
    }
    let old = item.list("networks")?;
    let added = to_add("networks", old.iter().filter_map(|network| network.as_str().ok()), context, notes);
    if added.is_empty() {
        return Ok(false);
    }
    let networks = old.iter().cloned().chain(added.iter().map(Json::of)).collect();
    item.set_field("networks", Json::Array(networks))?;
    Ok(true)
}

/// The rules' networks that are not `present`. Those of dry runs are only noted.
fn to_add(
    key: &str,
    present: impl Iterator<Item = impl AsRef<str>>,
    context: &Context<'_>,
    notes: &mut Vec<Note>,
) -> Vec<IpNet> {
    let (mut added, mut tried) = (wanted(context, false), wanted(context, true));
    for network in present.filter_map(|text| network_of(text.as_ref())) {
        added.retain(|wanted| *wanted != network);
        tried.retain(|wanted| *wanted != network);
    }
    for network in tried.iter().filter(|network| !added.contains(network)) {
        let change = Some(format!("{network} would be added"));
        Note { change, ..Note::new(FindingKind::DryRun, key) }.add_to(notes);
    }
    added
}

fn wanted(context: &Context<'_>, dry_run: bool) -> Vec<IpNet> {
    let mut networks = Vec::new();
    for egress in context.rules.iter().filter(|rule| rule.dry_run == dry_run).flat_map(|rule| &rule.egress) {
        let network = match egress {
            Egress::Network(network) => network.trunc(),
            Egress::Source => context.source.to_canonical().into(),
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
