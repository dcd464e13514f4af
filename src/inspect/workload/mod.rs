//! What related workloads learn of each other's addresses: findings, and then rewrites.
//!
//! `examine` only reads, and never stops a call. `rewrite` and `egress` run after it on each unit, and only under a
//! rule that is in force. They return whether they changed the JSON, and fail if they cannot read it.

mod egress;
mod examine;
mod finding;
mod hosts;
mod observation;
mod reachability;
mod rewrite;
mod settings;
mod snippets;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::time::SystemTime;

pub use examine::Interface;
pub use examine::registration;
use examine::{Examiner, Origin};
pub use finding::{Evidence, Finding};
pub use observation::{Coverage, DataPart, FindingKind, FindingObserver, Observation, Publisher, RelationId};
pub use snippets::Snippets;

use crate::config::Rewrite;
use crate::juju::OfferUuid;
use crate::juju::json::{Json, JsonError};

pub struct EventContext<'a> {
    pub offer: OfferUuid,
    /// Where the consuming controller connects from.
    pub source: IpAddr,
    /// This offer's rules, in the order of the file.
    pub rules: &'a [Rewrite],
    pub coverage: &'a Coverage,
    pub now: SystemTime,
}

/// Replaces hosts in an event of the offerer's.
pub fn towards_consumer(
    event: &mut Json<'_>,
    context: &EventContext<'_>,
    findings: &mut dyn FindingObserver,
) -> Result<bool, JsonError> {
    let mut examiner = Examiner::new(Origin::Offerer, context, findings);
    if !context.replaces_hosts() {
        let _ = examiner.event(event);
        return Ok(false);
    }
    let event = event.fields()?;
    let units = examiner.application(event).unwrap_or_default();
    let is_changed = rewrite::settings(event.field("application-settings")?, context.rules)?;
    Ok(is_changed
        | examiner
            .units(event, units, |_, unit| rewrite::settings(unit.field("settings")?, context.rules))?)
}

/// Replaces hosts in `content.data` of one result of `GetSecretContentInfo`.
pub fn secret(
    result: &mut Json<'_>,
    context: &EventContext<'_>,
    findings: &mut dyn FindingObserver,
) -> Result<bool, JsonError> {
    let mut examiner = Examiner::new(Origin::OfferersSecret, context, findings);
    let _ = (examiner.secret_backend(result), examiner.secret(result));
    Ok(context.replaces_hosts() && rewrite::secret(result, context.rules)?)
}

/// Adds to each unit's egress keys in one item of `PublishRelationChanges`.
pub fn towards_offerer(
    change: &mut Json<'_>,
    context: &EventContext<'_>,
    findings: &mut dyn FindingObserver,
) -> Result<bool, JsonError> {
    let mut examiner = Examiner::new(Origin::Consumer, context, findings);
    if !context.adds_egress() {
        let _ = examiner.event(change);
        return Ok(false);
    }
    let change = change.fields()?;
    let (by_key, departed) = (egress::Wanted::by_key(context), settings::departed_units(change)?);
    let units = examiner.application(change).unwrap_or_default();
    examiner.units(change, units, |id, unit| {
        Ok(departed.binary_search(&id).is_err() && egress::add_to_unit(unit, &by_key)?)
    })
}

/// Adds to the networks in one item of `PublishIngressNetworkChanges`.
pub fn ingress_networks(
    item: &mut Json<'_>,
    context: &EventContext<'_>,
    findings: &mut dyn FindingObserver,
) -> Result<bool, JsonError> {
    let _ = Examiner::new(Origin::Consumer, context, findings).firewall(item);
    Ok(context.adds_egress() && egress::add_to_firewall(item.fields()?, context)?)
}

impl EventContext<'_> {
    fn replaces_hosts(&self) -> bool {
        self.rules.iter().any(|rule| rule.hosts.is_some() && !rule.dry_run)
    }

    fn adds_egress(&self) -> bool {
        self.rules.iter().any(|rule| !rule.egress.is_empty() && !rule.dry_run)
    }
}
