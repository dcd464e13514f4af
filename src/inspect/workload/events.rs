//! The relation events in which addresses travel.
//!
//! Each function returns whether it changed the JSON, and fails only if a rule is in force and the JSON
//! cannot be read: looking for findings never stops a call.

use std::net::IpAddr;
use std::time::SystemTime;

use super::finding::DataPart;
use super::observer::{FindingObserver, RelationId};
use super::{egress, reachability, settings};
use crate::config::Rewrite;
use crate::juju::OfferUuid;
use crate::juju::json::{Json, JsonError, Object};

pub struct EventContext<'a> {
    pub offer: OfferUuid,
    /// Where the consuming controller connects from.
    pub source: IpAddr,
    /// Those of this offer, in the order of the file.
    pub rules: &'a [Rewrite],
    pub now: SystemTime,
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
            let mut has_no_internal_address = |name| {
                Ok(unparsed_text(event, name)?
                    .is_some_and(|text| !reachability::may_hold_internal_address(text)))
            };
            if !has_rules
                && !findings.has_findings(relation)
                && has_no_internal_address("application-settings")?
                && has_no_internal_address("changed-units")?
            {
                return Ok(false);
            }
            let mut visit = |part, settings: Option<&mut Json<'_>>| {
                let mut observations = Vec::new();
                let changed = settings.map_or(Ok(false), |settings| {
                    settings::rewrite(settings, context.rules, &mut observations)
                })?;
                findings.replace(relation, part, observations, context.now);
                Ok(changed)
            };
            let mut changed = false;
            if let Some(settings) = event.field("application-settings")? {
                changed = visit(DataPart::Application, Some(settings))?;
            }
            changed |=
                edit_units(event, |id, unit| visit(DataPart::OfferingUnit(id), unit.field("settings")?))?;
            clear_departed(event, relation, DataPart::OfferingUnit, findings)?;
            Ok(changed)
        },
    )
}

/// Adds to each unit's `egress-subnets` in one item of `PublishRelationChanges`.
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
            if !has_rules
                && !findings.has_findings(relation)
                && unparsed_text(change, "changed-units")?.is_some_and(egress::all_have_it)
            {
                return Ok(false);
            }
            let departed = departed_units(change)?;
            let changed = edit_units(change, |id, unit| {
                if departed.binary_search(&id).is_ok() {
                    return Ok(false);
                }
                let mut observations = Vec::new();
                let changed = egress::add_to_unit(unit, context.rules, context.source, &mut observations)?;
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

/// Reports an unreachable secret backend in one result of `GetSecretContentInfo`. It never changes anything.
pub fn secret_backend(
    result: &mut Json<'_>,
    context: &EventContext<'_>,
    findings: &mut dyn FindingObserver,
) -> Result<bool, JsonError> {
    context.under_rules(
        |_| false,
        |_| {
            if let Some(backend) = result.fields()?.fields("backend-config")?
                && let Some(config) = backend.fields("config")?
            {
                // An offer's relations share its backends, so a backend's type takes a relation's place.
                let backend = RelationId::new(context.offer, &config.text("type")?);
                let params = config.field("params")?.map(Json::map).transpose()?;
                let endpoint = params.and_then(|params| params.entry("endpoint")?.unopened());
                let observations = endpoint.and_then(reachability::backend).into_iter().collect();
                findings.replace(backend, DataPart::SecretBackend, observations, context.now);
            }
            Ok(false)
        },
    )
}

impl EventContext<'_> {
    /// Runs `work`, telling it whether any rule `applies`. Its failure counts only if one is in force.
    fn under_rules(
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
        edit(unit.field("unit-id")?.map_or(Ok(0), |id| id.decode("a unit number"))?, unit)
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
