//! What related workloads learn of each other's addresses: the rewrites, and findings where one is missing.
//!
//! The functions here see every relation event. Each returns whether it changed the JSON, and fails
//! only if a rule is in force and the JSON cannot be read: looking for findings never stops a call.

mod egress;
mod finding;
mod hosts;
mod ledger;
mod settings;
mod suspect;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::time::SystemTime;

pub use finding::Finding;
pub use ledger::Findings;

use self::ledger::{Relation, Subject};
use crate::config::{Name, Rewrite};
use crate::juju::OfferUuid;
use crate::juju::json::{Json, Malformed, Object};

pub struct Context<'a> {
    pub controller: &'a Name,
    pub offer: OfferUuid,
    /// Where the consuming controller connects from.
    pub source: IpAddr,
    /// Those of this offer, in the order of the file.
    pub rules: &'a [Rewrite],
    pub findings: &'a Findings,
    pub now: SystemTime,
}

/// Replaces hosts in an event of the offerer's.
pub fn towards_consumer(event: &mut Json<'_>, context: &Context<'_>) -> Result<bool, Malformed> {
    context.under_rules(
        |rule| rule.hosts.is_some(),
        |has_rules| {
            let event = event.fields()?;
            let relation = Relation::of(context, &event.text("relation-token")?);
            let mut is_dull = |name| Ok(unread(event, name)?.is_some_and(|text| !suspect::may_be_in(text)));
            if !has_rules
                && relation.is_clean()
                && is_dull("application-settings")?
                && is_dull("changed-units")?
            {
                return Ok(false);
            }
            let visit = |subject, settings: Option<&mut Json<'_>>| {
                let mut notes = Vec::new();
                let changed = settings
                    .map_or(Ok(false), |settings| settings::rewrite(settings, context.rules, &mut notes))?;
                relation.record(subject, notes);
                Ok(changed)
            };
            let mut changed = false;
            if let Some(settings) = event.field("application-settings")? {
                changed = visit(Subject::Application, Some(settings))?;
            }
            changed |=
                edit_units(event, |id, unit| visit(Subject::OfferingUnit(id), unit.field("settings")?))?;
            forget_what_left(event, &relation, Subject::OfferingUnit)?;
            Ok(changed)
        },
    )
}

/// Adds to each unit's `egress-subnets` in one item of `PublishRelationChanges`.
pub fn towards_offerer(change: &mut Json<'_>, context: &Context<'_>) -> Result<bool, Malformed> {
    context.under_rules(
        |rule| !rule.egress.is_empty(),
        |has_rules| {
            let change = change.fields()?;
            let relation = Relation::of(context, &change.text("relation-token")?);
            if !has_rules
                && relation.is_clean()
                && unread(change, "changed-units")?.is_some_and(egress::all_have_it)
            {
                return Ok(false);
            }
            let departed = departed_units(change)?;
            let changed = edit_units(change, |id, unit| {
                if departed.binary_search(&id).is_ok() {
                    return Ok(false);
                }
                let mut notes = Vec::new();
                let changed = egress::add_to_unit(unit, context, &mut notes)?;
                relation.record(Subject::ConsumingUnit(id), notes);
                Ok(changed)
            })?;
            drop(departed);
            forget_what_left(change, &relation, Subject::ConsumingUnit)?;
            Ok(changed)
        },
    )
}

/// Adds to the networks in one item of `PublishIngressNetworkChanges`.
pub fn ingress_networks(item: &mut Json<'_>, context: &Context<'_>) -> Result<bool, Malformed> {
    context.under_rules(
        |rule| !rule.egress.is_empty(),
        |_| {
            let item = item.fields()?;
            let is_required =
                item.field("ingress-required")?.and_then(|flag| flag.unopened()) == Some("true");
            let mut notes = Vec::new();
            let changed = is_required && egress::add_to_networks(item, context, &mut notes)?;
            Relation::of(context, &item.text("relation-token")?).record(Subject::Firewall, notes);
            Ok(changed)
        },
    )
}

/// Notes an out-of-reach secret store in one result of `GetSecretContentInfo`. It never changes anything.
pub fn secret_backend(result: &mut Json<'_>, context: &Context<'_>) -> Result<bool, Malformed> {
    context.under_rules(
        |_| false,
        |_| {
            if let Some(backend) = result.fields()?.fields("backend-config")?
                && let Some(config) = backend.fields("config")?
            {
                // An offer's relations share its backends, so a backend's type takes a relation's place.
                let backend = Relation::of(context, &config.text("type")?);
                let params = config.field("params")?.map(Json::map).transpose()?;
                let endpoint = params.and_then(|params| params.entry("endpoint")?.unopened());
                backend.record(
                    Subject::SecretBackend,
                    endpoint.and_then(suspect::backend).into_iter().collect(),
                );
            }
            Ok(false)
        },
    )
}

impl Context<'_> {
    /// Runs `work`, telling it whether any rule `applies`. Its failure counts only if one is in force.
    fn under_rules(
        &self,
        applies: impl Fn(&Rewrite) -> bool,
        work: impl FnOnce(bool) -> Result<bool, Malformed>,
    ) -> Result<bool, Malformed> {
        match work(self.rules.iter().any(&applies)) {
            Err(_) if !self.rules.iter().any(|rule| applies(rule) && !rule.dry_run) => Ok(false),
            outcome => outcome,
        }
    }
}

/// A field's text, to judge it by without opening it. `None` if it is open already.
fn unread<'o>(object: &'o mut Object<'_>, name: &'static str) -> Result<Option<&'o str>, Malformed> {
    Ok(object.field(name)?.map_or(Some(""), |value| value.unopened()))
}

/// Only one unit is open at a time. `edit` gets its number, and returns whether it changed the unit.
fn edit_units(
    event: &mut Object<'_>,
    mut edit: impl FnMut(i64, &mut Object<'_>) -> Result<bool, Malformed>,
) -> Result<bool, Malformed> {
    let Some(units) = event.field("changed-units")? else { return Ok(false) };
    units.edit_elements(|unit| {
        let unit = unit.fields()?;
        edit(unit.field("unit-id")?.map_or(Ok(0), |id| id.decode("a unit number"))?, unit)
    })
}

/// Sorted.
fn departed_units(event: &mut Object<'_>) -> Result<Vec<i64>, Malformed> {
    let units = event.field("departed-units")?;
    let mut units: Vec<i64> = units.map_or(Ok(Vec::new()), |units| units.decode("a list of unit numbers"))?;
    units.sort_unstable();
    Ok(units)
}

fn forget_what_left(
    event: &mut Object<'_>,
    relation: &Relation<'_>,
    unit: fn(i64) -> Subject,
) -> Result<(), Malformed> {
    if matches!(&*event.text("life")?, "dying" | "dead") {
        relation.forget();
    }
    for id in departed_units(event)? {
        relation.record(unit(id), Vec::new());
    }
    Ok(())
}
