//! The relation events in which addresses travel.
//!
//! Each function returns whether it changed the JSON, and fails only if a rule is in force and the JSON
//! cannot be read: looking for findings never stops a call.

use std::net::IpAddr;
use std::time::SystemTime;

use super::interface::Interface;
use super::observation::Coverage;
use super::observation::{DataPart, FindingKind};
use super::observation::{FindingObserver, RelationId};
use super::settings::{Origin, Pass};
use super::{egress, reachability};
use crate::config::Rewrite;
use crate::juju::OfferUuid;
use crate::juju::json::{Json, JsonError, Object};

/// Once so many units of one event have shown something, the rest are only rewritten.
const MAX_UNITS_OBSERVED: usize = 64;

pub struct EventContext<'a> {
    pub offer: OfferUuid,
    /// Where the consuming controller connects from.
    pub source: IpAddr,
    /// Those of this offer, in the order of the file.
    pub rules: &'a [Rewrite],
    pub coverage: &'a Coverage,
    pub now: SystemTime,
}

/// Notes the interface in one item of `RegisterRemoteRelations`, if it can be read.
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

/// Replaces hosts in an event of the offerer's.
pub fn towards_consumer(
    event: &mut Json<'_>,
    context: &EventContext<'_>,
    findings: &mut dyn FindingObserver,
) -> Result<bool, JsonError> {
    context.under_rules(
        |rule| rule.hosts.is_some(),
        |has_rules| {
            let event = event.fields()?;
            let relation = RelationId::new(context.offer, &event.text("relation-token")?);
            let interface = findings.interface(relation);
            if !has_rules
                && !findings.has_findings(relation)
                && looks_clean(event, interface.ignores_offerers_keys)
            {
                return Ok(false);
            }
            let mut observed = 0;
            let mut visit = |part, settings: Option<&mut Json<'_>>| {
                let mut pass = Pass::new(Origin::Offerer, context, interface, findings);
                pass.is_observing = observed < MAX_UNITS_OBSERVED;
                let changed = settings.map_or(Ok(false), |settings| pass.settings(settings))?;
                observed += usize::from(!pass.observations.is_empty());
                let observations = pass.observations;
                findings.replace(relation, part, observations, context.now);
                Ok(changed)
            };
            let mut changed = false;
            if let Some(settings) = event.field("application-settings")? {
                changed = visit(DataPart::OfferingApplication, Some(settings))?;
            }
            changed |=
                edit_units(event, |id, unit| visit(DataPart::OfferingUnit(id), unit.field("settings")?))?;
            clear_departed(event, relation, DataPart::OfferingUnit, findings)?;
            Ok(changed)
        },
    )
}

/// Adds to each unit's egress keys in one item of `PublishRelationChanges`, and observes its addresses.
pub fn towards_offerer(
    change: &mut Json<'_>,
    context: &EventContext<'_>,
    findings: &mut dyn FindingObserver,
) -> Result<bool, JsonError> {
    context.under_rules(
        |rule| !rule.egress.is_empty(),
        |has_rules| {
            let change = change.fields()?;
            let relation = RelationId::new(context.offer, &change.text("relation-token")?);
            let interface = findings.interface(relation);
            let is_clean = looks_clean(change, interface.ignores_consumers_keys);
            if !has_rules
                && is_clean
                && !findings.has_findings(relation)
                && unparsed_text(change, "changed-units")?.is_some_and(egress::all_have_it)
            {
                return Ok(false);
            }
            let observe = |settings: Option<&mut Json<'_>>, findings: &mut dyn FindingObserver| {
                let mut pass = Pass::new(Origin::Consumer, context, interface, findings);
                // No rule changes these hosts, so settings that cannot be read are the controller's to refuse.
                let _ = settings.filter(|_| !is_clean).map(|settings| pass.settings(settings));
                pass.observations
            };
            if let Ok(settings @ Some(_)) = change.field("application-settings") {
                let observations = observe(settings, findings);
                findings.replace(relation, DataPart::ConsumingApplication, observations, context.now);
            }
            let additions = egress::UnitAdditions::new(context.rules, context.source);
            let (departed, mut observed) = (departed_units(change)?, 0);
            let changed = edit_units(change, |id, unit| {
                if departed.binary_search(&id).is_ok() {
                    return Ok(false);
                }
                let mut observations =
                    observe(unit.field("settings")?.filter(|_| observed < MAX_UNITS_OBSERVED), findings);
                observed += usize::from(!observations.is_empty());
                let changed = additions.apply(unit, &mut observations)?;
                observations.retain(|seen| {
                    !interface.is_never_dialled || seen.kind != FindingKind::MissingEgressSubnets
                });
                findings.replace(relation, DataPart::ConsumingUnit(id), observations, context.now);
                Ok(changed)
            })?;
            drop(departed);
            clear_departed(change, relation, DataPart::ConsumingUnit, findings)?;
            Ok(changed)
        },
    )
}

/// Adds to the networks in one item of `PublishIngressNetworkChanges`.
pub fn ingress_networks(
    item: &mut Json<'_>,
    context: &EventContext<'_>,
    findings: &mut dyn FindingObserver,
) -> Result<bool, JsonError> {
    context.under_rules(
        |rule| !rule.egress.is_empty(),
        |_| {
            let item = item.fields()?;
            let is_required =
                item.field("ingress-required")?.and_then(|flag| flag.unopened()) == Some("true");
            let mut observations = Vec::new();
            let changed = is_required
                && egress::add_to_networks(item, context.rules, context.source, &mut observations)?;
            let relation = RelationId::new(context.offer, &item.text("relation-token")?);
            findings.replace(relation, DataPart::Firewall, observations, context.now);
            Ok(changed)
        },
    )
}

impl EventContext<'_> {
    /// Runs `work`, telling it whether any rule `applies`. Its failure counts only if one is in force.
    pub(super) fn under_rules(
        &self,
        applies: impl Fn(&Rewrite) -> bool,
        work: impl FnOnce(bool) -> Result<bool, JsonError>,
    ) -> Result<bool, JsonError> {
        match work(self.rules.iter().any(&applies)) {
            Err(_) if !self.rules.iter().any(|rule| applies(rule) && !rule.dry_run) => Ok(false),
            outcome => outcome,
        }
    }
}

/// Whether an event's settings plainly hold no internal address.
fn looks_clean(event: &mut Object<'_>, ignores_jujus_keys: bool) -> bool {
    ["application-settings", "changed-units"].into_iter().all(|name| {
        let text = unparsed_text(event, name).ok().flatten();
        text.is_some_and(|text| !reachability::may_hold_internal_address(text, ignores_jujus_keys))
    })
}

/// A field's text, to judge it by without opening it. `None` if it is open already.
fn unparsed_text<'o>(object: &'o mut Object<'_>, name: &'static str) -> Result<Option<&'o str>, JsonError> {
    Ok(object.field(name)?.map_or(Some(""), |value| value.unopened()))
}

/// Only one unit is open at a time. `edit` gets its number, and returns whether it changed the unit.
fn edit_units(
    event: &mut Object<'_>,
    mut edit: impl FnMut(i64, &mut Object<'_>) -> Result<bool, JsonError>,
) -> Result<bool, JsonError> {
    let Some(units) = event.field("changed-units")? else { return Ok(false) };
    units.edit_elements(|unit| {
        let unit = unit.fields()?;
        edit(unit.field("unit-id")?.map_or(Ok(0), |id| id.as_integer("a unit number"))?, unit)
    })
}

/// In ascending order.
fn departed_units(event: &mut Object<'_>) -> Result<Vec<i64>, JsonError> {
    let units = event.field("departed-units")?;
    let mut units: Vec<i64> = units.map_or(Ok(Vec::new()), |units| units.decode("a list of unit numbers"))?;
    units.sort_unstable();
    Ok(units)
}

fn clear_departed(
    event: &mut Object<'_>,
    relation: RelationId,
    unit: fn(i64) -> DataPart,
    findings: &mut dyn FindingObserver,
) -> Result<(), JsonError> {
    if matches!(&*event.text("life")?, "dying" | "dead") {
        findings.clear(relation, None);
    }
    for id in departed_units(event)? {
        findings.clear(relation, Some(unit(id)));
    }
    Ok(())
}
