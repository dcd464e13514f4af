//! One side's relation data, and the events that carry its changes.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{items, text};

pub type Settings = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Data {
    pub application: Settings,
    pub units: BTreeMap<u64, Settings>,
}

impl Data {
    /// One unit, with the three keys that Juju derives from its IPv4 address.
    pub fn of_unit_at(address: &str) -> Self {
        let mut data = Self::default();
        data.set_unit(0, "ingress-address", address);
        data.set_unit(0, "private-address", address);
        data.set_unit(0, "egress-subnets", &format!("{address}/32"));
        data
    }

    pub fn set(&mut self, key: &str, value: &str) {
        self.application.insert(key.to_owned(), value.to_owned());
    }

    pub fn set_unit(&mut self, unit: u64, key: &str, value: &str) {
        self.units.entry(unit).or_default().insert(key.to_owned(), value.to_owned());
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.application.get(key).map(String::as_str)
    }

    pub fn get_unit(&self, unit: u64, key: &str) -> Option<&str> {
        self.units.get(&unit)?.get(key).map(String::as_str)
    }

    /// The event that brings a peer from `known` to this: the list of units is a delta, each map is whole.
    pub(super) fn event_since(&self, known: &Self, relation_token: &str, application_token: &str) -> Value {
        let mut event = json!({
            "relation-token": relation_token,
            "application-token": application_token,
            "life": "",
            "unit-count": self.units.len(),
        });
        if self.application != known.application && !self.application.is_empty() {
            event["application-settings"] = json!(self.application);
        }
        let changed = self.units.iter().filter(|(id, settings)| known.units.get(id) != Some(settings));
        let changed: Vec<_> =
            changed.map(|(id, settings)| json!({"unit-id": id, "settings": settings})).collect();
        if !changed.is_empty() {
            event["changed-units"] = changed.into();
        }
        let departed: Vec<_> = known.units.keys().filter(|id| !self.units.contains_key(id)).collect();
        if !departed.is_empty() {
            event["departed-units"] = json!(departed);
        }
        event
    }

    pub(super) fn apply(&mut self, event: &Value) {
        if event["application-settings"].is_object() {
            self.application = settings(&event["application-settings"]);
        }
        for unit in items(&event["changed-units"]) {
            self.units.insert(unit["unit-id"].as_u64().unwrap_or_default(), settings(&unit["settings"]));
        }
        for id in items(&event["departed-units"]).iter().filter_map(Value::as_u64) {
            self.units.remove(&id);
        }
    }
}

fn settings(map: &Value) -> Settings {
    map.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), text(value).to_owned())).collect()
}

/// `key=value` for the application, then `unit/key=value`.
impl fmt::Display for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut pairs: Vec<_> =
            self.application.iter().map(|(key, value)| format!("{key}={value}")).collect();
        for (id, settings) in &self.units {
            pairs.extend(settings.iter().map(|(key, value)| format!("{id}/{key}={value}")));
        }
        f.write_str(&pairs.join(" "))
    }
}
