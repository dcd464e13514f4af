//! Reads what findings and rewrites both need: an event's units, a secret's values, and a host's port in another key.

use std::cell::OnceCell;

use base64::prelude::{BASE64_STANDARD, Engine};
use memchr::memmem;

use super::hosts::{self, Mention};
use crate::juju::json::{Json, JsonError, Object};

const MAX_PORTS: usize = 16;
pub const HOST_WORDS: [&str; 6] = ["hostname", "host", "address", "addr", "vip", "ip"];

/// Only one unit is open at a time. `edit` gets its number, and returns whether it changed the unit.
pub fn edit_units(
    event: &mut Object<'_>,
    mut edit: impl FnMut(i64, &mut Object<'_>) -> Result<bool, JsonError>,
) -> Result<bool, JsonError> {
    let Some(units) = event.field("changed-units")? else { return Ok(false) };
    units.edit_structs(|unit| {
        edit(unit.field("unit-id")?.map_or(Ok(0), |id| id.as_integer("a unit number"))?, unit)
    })
}

/// In ascending order.
pub fn departed_units(event: &mut Object<'_>) -> Result<Vec<i64>, JsonError> {
    let units = event.field("departed-units")?;
    let mut units: Vec<i64> = units.map_or(Ok(Vec::new()), |units| units.decode("a list of unit numbers"))?;
    units.sort_unstable();
    Ok(units)
}

/// A string as it stands between its quotes, escapes and all.
pub fn raw_text<'v>(value: &'v Json<'_>) -> Option<&'v str> {
    value.unopened()?.strip_prefix('"')?.strip_suffix('"')
}

/// The values in a result of `GetSecretContentInfo`.
pub fn secret_data<'r, 'a>(result: &'r mut Json<'a>) -> Result<Option<&'r mut Json<'a>>, JsonError> {
    result.fields()?.fields("content")?.map_or(Ok(None), |content| content.field("data"))
}

/// A binary value holds no address, and has no text.
pub fn secret_text(value: &Json<'_>) -> Option<String> {
    // Go's decoder skips line ends.
    String::from_utf8(BASE64_STANDARD.decode(value.as_str().ok()?.replace(['\r', '\n'], "")).ok()?).ok()
}

/// Whether Juju itself sets this key to a unit's address.
pub fn is_jujus_key(key: &str) -> bool {
    matches!(key, "ingress-address" | "private-address")
}

/// The ports that one map of settings has in keys of their own. The map is read only if a host needs a port.
pub struct PortKeys<'a> {
    settings: Json<'a>,
    decode: fn(&Json<'_>) -> Option<String>,
    /// Each port, with what precedes `port` in its key.
    found: OnceCell<Vec<(String, u16)>>,
}

impl<'a> PortKeys<'a> {
    pub fn of_settings(settings: &Json<'a>) -> Self {
        Self { decode: |value| value.as_str().ok().map(Into::into), ..Self::of_secret(settings) }
    }

    pub fn of_secret(data: &Json<'a>) -> Self {
        Self { settings: data.clone(), decode: secret_text, found: OnceCell::new() }
    }

    /// [`hosts::scan`] of the value of `key`. A host with no port of its own gets the one beside it.
    pub fn scan<'t>(&self, key: &str, text: &'t str, mut visit: impl FnMut(Mention<'t>)) {
        let beside = self.beside(key);
        hosts::scan(text, |mut mention| {
            mention.port = mention.port.or(beside.filter(|_| mention.scheme.is_none()));
            visit(mention);
        });
    }

    /// For `auth_host`, the value of `auth_port`, or else of `port`.
    fn beside(&self, key: &str) -> Option<u16> {
        let prefix = HOST_WORDS.iter().find_map(|word| before_last_word(key, word))?;
        if is_jujus_key(key) {
            return None;
        }
        let found = self.found.get_or_init(|| self.read());
        [prefix, ""].iter().find_map(|prefix| Some(found.iter().find(|(other, _)| other == prefix)?.1))
    }

    fn read(&self) -> Vec<(String, u16)> {
        let mut found = Vec::new();
        if self.settings.unopened().is_some_and(|text| memmem::find(text.as_bytes(), b"port\"").is_some()) {
            // The walk that asks for the port reports settings that cannot be read.
            let _ = self.settings.clone().edit_entries(|key, value| {
                if let Some(prefix) = before_last_word(key, "port").filter(|_| found.len() < MAX_PORTS)
                    && let Some(Ok(port)) = (self.decode)(value).map(|text| text.trim_matches('"').parse())
                {
                    found.push((prefix.to_owned(), port));
                }
                Ok(false)
            });
        }
        found
    }
}

/// `auth_` for `auth_port`, and nothing for `transport`.
pub fn before_last_word<'k>(key: &'k str, word: &str) -> Option<&'k str> {
    key.strip_suffix(word).filter(|prefix| prefix.is_empty() || prefix.ends_with(['-', '_']))
}
