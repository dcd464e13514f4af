//! Replaces hosts in the settings of one unit or application, and reports those that stay unreachable.

use super::finding::{FindingKind, Observation};
use super::hosts::{self, Mention};
use super::reachability;
use crate::config::{HostRewrite, Rewrite};
use crate::juju::json::{Json, JsonError};

/// Returns whether a value changed.
pub fn rewrite(
    settings: &mut Json<'_>,
    rules: &[Rewrite],
    observations: &mut Vec<Observation>,
) -> Result<bool, JsonError> {
    settings.edit_entries(|key, value| {
        let text = value.unopened().and_then(|raw| raw.strip_prefix('"')?.strip_suffix('"'));
        let Some(new) = text.and_then(|text| rewrite_value(key, text, rules, observations)) else {
            return Ok(false);
        };
        // A service's address has no character that JSON escapes.
        *value = Json::Written(format!("\"{new}\""));
        Ok(true)
    })
}

/// `text` is what stands between the quotes, with its escapes.
fn rewrite_value(
    key: &str,
    text: &str,
    rules: &[Rewrite],
    observations: &mut Vec<Observation>,
) -> Option<String> {
    let rules = rules.iter().filter_map(|rule| {
        rule.hosts.as_ref().filter(|hosts| hosts.keys.contains(key)).map(|hosts| (hosts, rule.dry_run))
    });
    let is_examined = reachability::is_worth_examining(key, text);
    if !is_examined && rules.clone().next().is_none() {
        return None;
    }
    if is_examined && let Some(observation) = reachability::port_setting(key, text) {
        observation.add_to(observations);
    }
    let (mut new, mut copied) = (String::new(), 0);
    hosts::scan(text, |mention| {
        let mut matching =
            rules.clone().filter(|(rule, _)| rule.from.iter().any(|from| mention.matches(from)));
        if let Some((rule, true)) = matching.clone().next() {
            dry_run(key, &mention, rule).add_to(observations);
        }
        // A dry run changes nothing, not even which of the other rules applies.
        if let Some((rule, _)) = matching.find(|(_, dry_run)| !dry_run) {
            new.push_str(&text[copied..mention.span.start]);
            new.push_str(&mention.replacement(&rule.to));
            copied = mention.span.end;
        } else if is_examined && let Some(observation) = reachability::mention(key, &mention) {
            observation.add_to(observations);
        }
    });
    (copied > 0).then(|| new + &text[copied..]).filter(|new| new != text)
}

fn dry_run(key: &str, mention: &Mention<'_>, rule: &HostRewrite) -> Observation {
    let observation = Observation::at(FindingKind::DryRun, key, mention);
    let change =
        observation.address().map(|old| format!("{old} would become {}", mention.replacement(&rule.to)));
    Observation { change, ..observation }
}
