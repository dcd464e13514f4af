//! JSON as Go's `encoding/json` reads it into structs. It shares nothing with `juju::json`.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// Every value that Go decodes into one variable, in order.
#[derive(Clone)]
pub struct Variable(Vec<Box<RawValue>>);

impl Variable {
    /// What follows the first value is ignored.
    pub fn of(message: &str) -> Self {
        let first = serde_json::Deserializer::from_str(message).into_iter().next();
        Self(vec![first.unwrap().unwrap()])
    }

    /// Keys match in any case, and repeated objects merge.
    pub fn field(&self, name: &str) -> Self {
        let members = self.0.iter().filter_map(|value| members(value.get())).flatten();
        let matches = |key: &str| key.to_uppercase().to_lowercase() == name;
        Self(members.filter(|(key, _)| matches(key)).map(|(_, value)| value).collect())
    }

    /// A `json.RawMessage`: the last one wins whole.
    pub fn raw(&self) -> Self {
        Self(self.0.last().cloned().into_iter().collect())
    }

    /// The last string wins. A later `null` changes nothing.
    pub fn text(&self) -> String {
        self.0.iter().rev().find_map(|value| serde_json::from_str(value.get()).ok()).unwrap_or_default()
    }

    pub fn number(&self) -> u64 {
        self.0.iter().rev().find_map(|value| value.get().parse().ok()).unwrap_or_default()
    }

    /// The last array gives the length, but decodes into the elements that earlier ones left.
    pub fn elements(&self) -> Vec<Self> {
        let mut merged: Vec<Self> = Vec::new();
        for value in &self.0 {
            let elements: Vec<Box<RawValue>> = serde_json::from_str(value.get()).unwrap_or_default();
            merged.resize(elements.len(), Self(Vec::new()));
            merged.iter_mut().zip(elements).for_each(|(variable, element)| variable.0.push(element));
        }
        merged
    }
}

/// An object's members in order, repeated ones too.
pub fn members(text: &str) -> Option<Vec<(String, Box<RawValue>)>> {
    serde_json::from_str::<Members>(text).ok().map(|members| members.0)
}

struct Members(Vec<(String, Box<RawValue>)>);

impl<'de> Deserialize<'de> for Members {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut access: A) -> Result<Self, A::Error> {
        while let Some(member) = access.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

#[test]
fn it_follows_gos_rules() {
    let message = Variable::of(
        r#"{"type":"a","\u0054YPE":"b","type":null,"to\u212aen":"c","argſ":[{"x":"1"},{}],"args":[{"y":"2"}]} {"#,
    );
    assert_eq!((message.field("type").text(), message.field("token").text()), ("b".into(), "c".into()));
    let [item] = &message.field("args").elements()[..] else { panic!("the last array has one element") };
    assert_eq!((item.field("x").text(), item.field("y").text()), ("1".into(), "2".into()));
}
