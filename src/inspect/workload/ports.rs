//! Ports that a charm publishes in a key of their own, beside the host's.

use std::cell::OnceCell;

use memchr::memmem;

use super::interface::is_jujus_key;
use crate::juju::json::Json;

const MAX_PORTS: usize = 16;
pub const HOST_WORDS: [&str; 6] = ["hostname", "host", "address", "addr", "vip", "ip"];

/// Those of one map of settings, which is read for them only if a host needs one.
pub struct PortKeys<'a> {
    settings: Json<'a>,
    decode: fn(&Json<'_>) -> Option<String>,
    /// Each with what precedes `port` in its key.
    found: OnceCell<Vec<(String, u16)>>,
}

impl<'a> PortKeys<'a> {
    pub fn new(settings: Json<'a>, decode: fn(&Json<'_>) -> Option<String>) -> Self {
        Self { settings, decode, found: OnceCell::new() }
    }

    /// For `auth_host`, the value of `auth_port`, or else of `port`.
    pub fn beside(&self, key: &str) -> Option<u16> {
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
