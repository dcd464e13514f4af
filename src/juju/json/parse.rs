//! From text to the lazy tree, over serde_json's borrowed raw values.

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::value::MAX_DEPTH;
use super::{Json, JsonError, Object};

/// An opened value takes some 64 bytes however short its text, so their count needs a bound of its own.
/// What stays unopened takes nothing, and is not counted.
const MAX_OPENED: usize = 250_000;
/// An object starts with room for this many members.
const USUAL_MEMBERS: usize = 8;

/// Which containers to open while parsing.
pub enum ParsePlan {
    /// An object and these of its members, or an array and none of its elements.
    Members(&'static [(&'static str, ParsePlan)]),
    /// An array and each of its elements.
    Each(&'static ParsePlan),
}

impl ParsePlan {
    pub const TOP: Self = Self::Members(&[]);
}

impl<'a> Json<'a> {
    pub fn parse(text: &'a str) -> Result<Self, JsonError> {
        Self::parse_with(text, &ParsePlan::TOP)
    }

    /// The same result as [`Json::parse`], in one pass where the caller knows what it will open.
    pub fn parse_with(text: &'a str, plan: &ParsePlan) -> Result<Self, JsonError> {
        document(text, plan)
    }

    pub fn array(&mut self) -> Result<&mut Vec<Self>, JsonError> {
        match self.opened('[')? {
            Self::Array(elements) => Ok(elements),
            _ => Err(JsonError::Expected("an array")),
        }
    }

    /// An object whose keys are data, such as relation settings.
    pub fn map(&mut self) -> Result<&mut Object<'a>, JsonError> {
        match self.opened('{')? {
            Self::Object(object) => Ok(object),
            _ => Err(JsonError::Expected("an object")),
        }
    }

    /// An object that Go decodes into a struct, where keys match in any case and repeated ones merge.
    pub fn fields(&mut self) -> Result<&mut Object<'a>, JsonError> {
        let object = self.map()?;
        object.check_distinct()?;
        Ok(object)
    }

    fn opened(&mut self, bracket: char) -> Result<&mut Self, JsonError> {
        if let Self::Unopened(text) = *self
            && text.starts_with(bracket)
        {
            *self = one_level(text)?;
        }
        Ok(self)
    }
}

fn document<'a>(text: &'a str, plan: &ParsePlan) -> Result<Json<'a>, JsonError> {
    check_depth(text.as_bytes())?;
    // Opening fails on too many values, or a scalar in place of a container. The caller may never read those.
    open(text, plan).or_else(|_| match serde_json::from_str::<&RawValue>(text) {
        Ok(raw) => Ok(Json::Unopened(raw.get())),
        Err(_) => Err(JsonError::Syntax),
    })
}

fn one_level(text: &str) -> Result<Json<'_>, JsonError> {
    open(text, &ParsePlan::TOP)
}

fn open<'a>(text: &'a str, plan: &ParsePlan) -> Result<Json<'a>, JsonError> {
    let (mut deserializer, opened) = (serde_json::Deserializer::from_str(text), Cell::new(0));
    let json = Value { plan: Some(plan), opened: &opened }.deserialize(&mut deserializer);
    json.and_then(|json| deserializer.end().map(|()| json))
        .map_err(|_| if opened.get() > MAX_OPENED { JsonError::TooMany } else { JsonError::Syntax })
}

fn check_depth(text: &[u8]) -> Result<(), JsonError> {
    // Most messages have too few brackets to be worth walking.
    if count_opening_brackets(text) <= MAX_DEPTH {
        return Ok(());
    }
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

fn count_opening_brackets(text: &[u8]) -> usize {
    // Sums that fit in a byte compile to vector instructions.
    let in_chunk =
        |chunk: &[u8]| chunk.iter().map(|byte| u8::from(byte | 0x20 == b'{')).fold(0, u8::wrapping_add);
    text.chunks(192).map(|chunk| usize::from(in_chunk(chunk))).sum()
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
pub struct Key<'a>(#[serde(borrow)] pub Cow<'a, str>);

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
