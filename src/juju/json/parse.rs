//! From text to the lazy tree, over serde_json's borrowed raw values.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{Json, Malformed, Object};

pub const MAX_DEPTH: usize = 64;
/// An opened value takes some 64 bytes however short its text, so the count needs a bound of its own.
const MAX_VALUES: usize = 250_000;

/// Which containers to open while parsing.
pub enum Opening {
    /// An object and these of its members, or an array and none of its elements.
    Members(&'static [(&'static str, Opening)]),
    /// An array and each of its elements.
    Each(&'static Opening),
}

impl Opening {
    pub const TOP: Self = Self::Members(&[]);
}

pub fn document<'a>(text: &'a str, opening: &Opening) -> Result<Json<'a>, Malformed> {
    check_size(text.as_bytes())?;
    // Opening fails on a scalar where a container was expected, which is for the caller to judge.
    open(text, opening).or_else(|_| match serde_json::from_str::<&RawValue>(text) {
        Ok(raw) => Ok(Json::Unopened(raw.get())),
        Err(_) => Err(Malformed::Syntax),
    })
}

pub fn one_level(text: &str) -> Result<Json<'_>, Malformed> {
    open(text, &Opening::TOP).map_err(|_| Malformed::Syntax)
}

fn open<'a>(text: &'a str, opening: &Opening) -> serde_json::Result<Json<'a>> {
    let mut deserializer = serde_json::Deserializer::from_str(text);
    let json = Value(Some(opening)).deserialize(&mut deserializer)?;
    deserializer.end()?;
    Ok(json)
}

fn check_size(text: &[u8]) -> Result<(), Malformed> {
    // Most messages are too short, and have too few brackets, to be worth walking.
    if text.len() <= MAX_VALUES && count_opening_brackets(text) <= MAX_DEPTH {
        return Ok(());
    }
    let (mut depth, mut values, mut rest) = (0_usize, 0, text);
    while let Some((&byte, after)) = rest.split_first() {
        rest = after;
        match byte {
            b'"' => rest = after_string(rest),
            b'[' | b'{' => (depth, values) = (depth + 1, values + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(Malformed::TooDeep);
        }
    }
    if values > MAX_VALUES { Err(Malformed::TooMany) } else { Ok(()) }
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
struct Value<'o>(Option<&'o Opening>);

#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> DeserializeSeed<'a> for Value<'_> {
    type Value = Json<'a>;

    fn deserialize<D: Deserializer<'a>>(self, deserializer: D) -> Result<Json<'a>, D::Error> {
        match self.0 {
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
        let each = Value(match self.0 {
            Some(Opening::Each(opening)) => Some(opening),
            _ => None,
        });
        let mut elements = Vec::new();
        while let Some(element) = access.next_element_seed(each)? {
            elements.push(element);
        }
        Ok(Json::Array(elements))
    }

    fn visit_map<A: MapAccess<'a>>(self, mut access: A) -> Result<Json<'a>, A::Error> {
        let wanted = match self.0 {
            Some(Opening::Members(wanted)) => *wanted,
            _ => &[],
        };
        let mut object = Object::with_capacity(8);
        while let Some(Key(key)) = access.next_key()? {
            let opening = wanted.iter().find(|(name, _)| *name == key).map(|(_, opening)| opening);
            object.push(key, access.next_value_seed(Value(opening))?);
        }
        Ok(Json::Object(object))
    }
}
