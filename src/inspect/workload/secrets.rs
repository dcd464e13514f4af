//! A secret on its way to the consumer: its values are settings like any others, or it names a backend.

use std::hash::{DefaultHasher, Hash, Hasher};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::events::EventContext;
use super::interface::Interface;
use super::observation::DataPart;
use super::observation::{FindingObserver, RelationId};
use super::ports::PortKeys;
use super::settings::{Origin, Pass};
use super::{hosts, reachability};
use crate::juju::json::{Json, JsonError};

/// Replaces hosts in `content.data` of one result of `GetSecretContentInfo`. Returns whether it did.
pub fn secret(
    result: &mut Json<'_>,
    context: &EventContext<'_>,
    findings: &mut dyn FindingObserver,
) -> Result<bool, JsonError> {
    context.under_rules(|_| false, |_| observe_backend(result, context, findings).map(|()| false))?;
    context.under_rules(|rule| rule.hosts.is_some(), |_| rewrite_content(result, context, findings))
}

fn rewrite_content(
    result: &mut Json<'_>,
    context: &EventContext<'_>,
    findings: &mut dyn FindingObserver,
) -> Result<bool, JsonError> {
    let Some(content) = result.fields()?.fields("content")? else { return Ok(false) };
    let Some(data) = content.field("data")? else { return Ok(false) };
    let mut pass = Pass::new(Origin::OfferersSecret, context, Interface::default(), findings);
    let (ports, mut keys) = (PortKeys::new(data.clone(), decoded), DefaultHasher::new());
    let is_changed = data.edit_entries(|key, value| {
        key.hash(&mut keys);
        let is_short = value.unopened().is_some_and(|text| text.len() <= 2 * hosts::SHORT);
        let is_read =
            is_short && !reachability::names_a_credential(key) || pass.rules_for(key).next().is_some();
        let new = is_read.then(|| pass.value(key, &decoded(value)?, "", &ports)).flatten();
        Ok(new.map(|new| *value = Json::of(&BASE64_STANDARD.encode(new))).is_some())
    })?;
    // A secret belongs to no one relation.
    let secrets = RelationId::new(context.offer, "secrets");
    let observations = pass.observations;
    findings.replace(secrets, DataPart::Secret(keys.finish()), observations, context.now);
    Ok(is_changed)
}

/// Binary values hold no addresses.
fn decoded(value: &Json<'_>) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(&*value.as_str().ok()?).ok()?).ok()
}

fn observe_backend(
    result: &mut Json<'_>,
    context: &EventContext<'_>,
    findings: &mut dyn FindingObserver,
) -> Result<(), JsonError> {
    if let Some(backend) = result.fields()?.fields("backend-config")?
        && let Some(config) = backend.fields("config")?
    {
        // An offer's relations share its backends, so a backend's type takes a relation's place.
        let backend = RelationId::new(context.offer, &config.text("type")?);
        let params = config.field("params")?.map(Json::map).transpose()?;
        let endpoint = params.and_then(|params| params.entry("endpoint")?.unopened());
        let mut pass = Pass::new(Origin::OfferersSecret, context, Interface::default(), findings);
        if let Some(observation) = endpoint.and_then(reachability::backend) {
            pass.add(observation);
        }
        let observations = pass.observations;
        findings.replace(backend, DataPart::SecretBackend, observations, context.now);
    }
    Ok(())
}
