//! Replaces the offerer's hosts with services, and keeps every other byte.

use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::hosts::{Mention, PortPlace};
use super::settings::{PortKeys, raw_text, secret_data, secret_text};
use crate::config::{HostRewrite, Rewrite, RewriteSource};
use crate::juju::json::{Json, JsonError};

/// Of an application or a unit.
pub fn settings(settings: Option<&mut Json<'_>>, rules: &[Rewrite]) -> Result<bool, JsonError> {
    let Some(settings) = settings else { return Ok(false) };
    let ports = PortKeys::of_settings(settings);
    settings.edit_entries(|key, value| {
        // A service's address has no character that JSON escapes.
        let new = raw_text(value).and_then(|text| replace_hosts(key, text, "\"", rules, &ports));
        Ok(new.map(|new| *value = Json::Written(new)).is_some())
    })
}

pub fn secret(result: &mut Json<'_>, rules: &[Rewrite]) -> Result<bool, JsonError> {
    let Some(data) = secret_data(result)? else { return Ok(false) };
    let ports = PortKeys::of_secret(data);
    data.edit_entries(|key, value| {
        let text = rules_for(rules, key).next().and_then(|_| secret_text(value));
        let new = text.and_then(|text| replace_hosts(key, &text, "", rules, &ports));
        Ok(new.map(|new| *value = Json::of(&BASE64_STANDARD.encode(new))).is_some())
    })
}

/// The new value between `quote`s, if it changes.
fn replace_hosts(
    key: &str,
    text: &str,
    quote: &'static str,
    rules: &[Rewrite],
    ports: &PortKeys<'_>,
) -> Option<String> {
    // A dry run changes nothing, not even which of the other rules applies.
    let in_force: Vec<_> = rules_for(rules, key).filter(|(_, is_dry_run)| !is_dry_run).collect();
    if in_force.is_empty() {
        return None;
    }
    let mut edits = Edits::new(text, quote);
    ports.scan(key, text, |mention| {
        if let Some((rule, _)) = choose(&in_force, &mention) {
            edits.replace(&mention, &rule.to_text, rule.to.port);
        }
    });
    edits.finish()
}

/// The rules that name `key`, each with whether it is a dry run.
pub fn rules_for<'r>(rules: &'r [Rewrite], key: &str) -> impl Iterator<Item = (&'r HostRewrite, bool)> {
    let rules = rules.iter().filter_map(|rule| Some((rule.hosts.as_ref()?, rule.dry_run)));
    rules.filter(move |(hosts, _)| hosts.keys.contains(key))
}

/// The first rule whose `from` names the port, or else whose service's targets do, or else that matches.
pub fn choose<'r, 'a: 'r>(
    rules: impl IntoIterator<Item = &'r (&'a HostRewrite, bool)>,
    mention: &Mention<'_>,
) -> Option<(&'a HostRewrite, bool)> {
    let rank = |rule: &HostRewrite| {
        let matching = rule.from.iter().filter(|from| mention.matches(from));
        let names_port = matching.map(|from| matches!(from, RewriteSource::Address(_))).max()?;
        Some((!names_port, !mention.port.is_some_and(|port| rule.target_ports.contains(&port))))
    };
    let ranked = rules.into_iter().filter_map(|rule| Some((rank(rule.0)?, *rule)));
    ranked.min_by_key(|(rank, _)| *rank).map(|(_, rule)| rule)
}

/// Builds a value with some of its addresses replaced, by copying the runs between them.
pub struct Edits<'t> {
    old: &'t str,
    /// Goes before and after the new text.
    quote: &'static str,
    new: String,
    copied: usize,
    is_changed: bool,
    /// A `port=` further on, whose host is replaced already.
    later_port: Option<(Range<usize>, u16)>,
}

impl<'t> Edits<'t> {
    pub fn new(old: &'t str, quote: &'static str) -> Self {
        Self { old, quote, new: String::new(), copied: 0, is_changed: false, later_port: None }
    }

    /// Mentions must come in order. Returns whether the text now gives the service's port too.
    pub fn replace(&mut self, mention: &Mention<'_>, service: &str, port: u16) -> bool {
        self.put_port_before(mention.span.start);
        let gives_port = match &mention.port_place {
            PortPlace::Joined | PortPlace::Scheme => true,
            PortPlace::Field(span) if span.start >= mention.span.end && self.later_port.is_none() => {
                self.later_port = Some((span.clone(), port));
                true
            }
            PortPlace::Field(span) if self.copied <= span.start && span.end <= mention.span.start => {
                self.put(span.clone(), &port.to_string());
                true
            }
            PortPlace::Field(_) | PortPlace::Apart => false,
        };
        self.put(mention.span.clone(), mention.replacement(service, port));
        gives_port
    }

    /// The new text, if it differs.
    pub fn finish(mut self) -> Option<String> {
        self.put_port_before(self.old.len());
        self.is_changed.then(|| self.new + &self.old[self.copied..] + self.quote)
    }

    fn put_port_before(&mut self, end: usize) {
        if let Some((span, port)) = self.later_port.take_if(|(span, _)| span.end <= end)
            && self.copied <= span.start
        {
            self.put(span, &port.to_string());
        }
    }

    fn put(&mut self, span: Range<usize>, text: &str) {
        if self.copied == 0 {
            self.new.reserve(self.old.len() + 64);
            self.new.push_str(self.quote);
        }
        self.new.push_str(&self.old[self.copied..span.start]);
        self.new.push_str(text);
        self.copied = span.end;
        self.is_changed = self.is_changed || *text != self.old[span];
    }
}
