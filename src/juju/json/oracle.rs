//! The same tree, built by serde_json. Tests and fuzzing hold the scanner to it.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a panic is how a difference is reported")]

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::parse::{MAX_OPENED, USUAL_MEMBERS};
use super::value::MAX_DEPTH;
use super::{Json, JsonError, Object, ParsePlan};

/// Only skimming takes text that is deeper than [`MAX_DEPTH`].
const DEEPEST_COMPARED: usize = 2 * MAX_DEPTH;

/// Panics unless both parsers refuse `text`, or both find the same keys and spans at every level. Skimming may also
/// take text of which Go reads nothing.
pub fn assert_agreement(text: &str) {
    const NESTED: ParsePlan =
        ParsePlan::Members(&[("params", ParsePlan::TOP), ("a", ParsePlan::Each(&ParsePlan::TOP))]);
    for plan in [&ParsePlan::TOP, &NESTED, &ParsePlan::Each(&NESTED)] {
        match (Json::parse_with(text, plan), document(text, plan)) {
            (Ok(ours), Ok(theirs)) => compare(ours, theirs, 0),
            // Text with both faults may be refused for either.
            (Err(ours), Err(theirs)) => {
                assert!(ours == theirs || serde_json::from_str::<&RawValue>(text).is_err())
            }
            (ours, theirs) => panic!("{:?}, but serde_json gives {:?}", ours.err(), theirs.err()),
        }
        match (Json::skim(text, plan), document_of_any_depth(text, plan)) {
            (Ok(ours), Ok(theirs)) => compare(ours, theirs, 0),
            (Ok(ours), Err(_)) => {
                assert!(!is_read_by_go(text), "what follows a value was let through");
                open_all(ours, 0);
            }
            (Err(ours), _) => assert!(Json::parse_with(text, plan).is_err(), "{ours}"),
        }
    }
}

/// Go decodes a message's first value, if that is valid, and ignores the rest.
pub fn is_read_by_go(text: &str) -> bool {
    matches!(serde_json::Deserializer::from_str(text).into_iter::<&RawValue>().next(), Some(Ok(_)))
}

/// What was skimmed may be no JSON, and reading it may fail, but must not panic.
fn open_all(mut json: Json<'_>, depth: usize) {
    let _ = json.clone().edit_structs(|_| Ok(true));
    let _ = json.find_entry("a").map(|entry| entry.map_with(Json::of("new")));
    if depth < DEEPEST_COMPARED && (json.array().is_ok() || json.map().is_ok()) {
        members_of(&mut json).into_iter().for_each(|(_, member)| open_all(member, depth + 1));
    }
}

fn compare(mut ours: Json<'_>, mut theirs: Json<'_>, depth: usize) {
    if depth == DEEPEST_COMPARED {
        return;
    }
    if let (Json::Unopened(one), Json::Unopened(other)) = (&ours, &theirs) {
        assert!(std::ptr::eq(*one, *other) || (*one, *other) == ("null", "null"), "{one} is not {other}");
    }
    if let Json::Unopened(text) = theirs {
        if !text.starts_with(['[', '{']) {
            return assert_eq!(ours.unopened(), Some(text));
        }
        let (mut walked, mut members) = (Json::Unopened(text), Vec::new());
        let mut note = |key: &str, value: &mut Json<'_>| {
            members.push((key.to_owned(), value.to_string()));
            Ok(false)
        };
        let outcome = match text.starts_with('[') {
            true => walked.edit_elements(|element| note("", element)),
            false => walked.edit_entries(note),
        };
        theirs = match open(text, &ParsePlan::TOP) {
            Ok(opened) => opened,
            Err(error) => {
                return assert!(ours.map().err() == Some(error) || ours.array().err() == Some(error));
            }
        };
        let expected = members_of(&mut theirs).into_iter().map(|(key, value)| (key, value.to_string()));
        assert_eq!((outcome, members), (Ok(false), expected.collect()));
    }
    assert_eq!(ours.array().is_ok(), theirs.array().is_ok());
    let (ours, theirs) = (members_of(&mut ours), members_of(&mut theirs));
    assert!(ours.iter().map(|(key, _)| key).eq(theirs.iter().map(|(key, _)| key)));
    ours.into_iter().zip(theirs).for_each(|((_, ours), (_, theirs))| compare(ours, theirs, depth + 1));
}

/// An array's keys are empty.
fn members_of<'a>(container: &mut Json<'a>) -> Vec<(String, Json<'a>)> {
    if let Ok(elements) = container.array() {
        return elements.iter().map(|element| (String::new(), element.clone())).collect();
    }
    container.map().unwrap().entries().map(|(key, value)| (key.to_owned(), value.clone())).collect()
}

fn document<'a>(text: &'a str, plan: &ParsePlan) -> Result<Json<'a>, JsonError> {
    check_depth(text.as_bytes())?;
    document_of_any_depth(text, plan)
}

fn document_of_any_depth<'a>(text: &'a str, plan: &ParsePlan) -> Result<Json<'a>, JsonError> {
    // Opening fails on too many values, or a scalar in place of a container. The caller may never read those.
    open(text, plan).or_else(|_| match serde_json::from_str::<&RawValue>(text) {
        Ok(raw) => Ok(Json::Unopened(raw.get())),
        Err(_) => Err(JsonError::Syntax),
    })
}

fn open<'a>(text: &'a str, plan: &ParsePlan) -> Result<Json<'a>, JsonError> {
    let (mut deserializer, opened) = (serde_json::Deserializer::from_str(text), Cell::new(0));
    let json = Value { plan: Some(plan), opened: &opened }.deserialize(&mut deserializer);
    json.and_then(|json| deserializer.end().map(|()| json))
        .map_err(|_| if opened.get() > MAX_OPENED { JsonError::TooMany } else { JsonError::Syntax })
}

fn check_depth(text: &[u8]) -> Result<(), JsonError> {
    let (mut depth, mut rest) = (0_usize, text);
    while let Some((&byte, after)) = rest.split_first() {
        rest = after;
        match byte {
            b'"' => rest = after_string(rest),
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(JsonError::TooDeep);
        }
    }
    Ok(())
}

fn after_string(mut rest: &[u8]) -> &[u8] {
    while let Some(at) = memchr::memchr2(b'"', b'\\', rest) {
        if rest[at] == b'"' {
            return &rest[at + 1..];
        }
        rest = rest.get(at + 2..).unwrap_or_default();
    }
    &[]
}

#[derive(Clone, Copy)]
struct Value<'o> {
    plan: Option<&'o ParsePlan>,
    opened: &'o Cell<usize>,
}

impl Value<'_> {
    fn count<E: Error>(self, values: usize) -> Result<(), E> {
        self.opened.set(self.opened.get() + values);
        if self.opened.get() > MAX_OPENED { Err(E::custom(JsonError::TooMany)) } else { Ok(()) }
    }
}

#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> DeserializeSeed<'a> for Value<'_> {
    type Value = Json<'a>;

    fn deserialize<D: Deserializer<'a>>(self, deserializer: D) -> Result<Json<'a>, D::Error> {
        match self.plan {
            Some(_) => deserializer.deserialize_any(self),
            None => <&RawValue>::deserialize(deserializer).map(|raw| Json::Unopened(raw.get())),
        }
    }
}

impl<'a> Visitor<'a> for Value<'_> {
    type Value = Json<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object, an array or null")
    }

    fn visit_unit<E>(self) -> Result<Json<'a>, E> {
        Ok(Json::Unopened("null"))
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut access: A) -> Result<Json<'a>, A::Error> {
        let plan = match self.plan {
            Some(ParsePlan::Each(plan)) => Some(*plan),
            _ => None,
        };
        let mut elements = Vec::new();
        while let Some(element) = access.next_element_seed(Value { plan, ..self })? {
            self.count::<A::Error>(1)?;
            elements.push(element);
        }
        Ok(Json::Array(elements))
    }

    fn visit_map<A: MapAccess<'a>>(self, mut access: A) -> Result<Json<'a>, A::Error> {
        let wanted = match self.plan {
            Some(ParsePlan::Members(wanted)) => *wanted,
            _ => &[],
        };
        self.count::<A::Error>(USUAL_MEMBERS)?;
        let mut object = Object::with_capacity(USUAL_MEMBERS);
        while let Some(Key(key)) = access.next_key()? {
            let plan = wanted.iter().find(|(name, _)| *name == key).map(|(_, plan)| plan);
            self.count::<A::Error>(1)?;
            object.push(key, access.next_value_seed(Value { plan, ..self })?);
        }
        Ok(Json::Object(object))
    }
}
