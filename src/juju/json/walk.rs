//! Reads and edits a container one member at a time, so that its length costs no memory.
//!
//! Relation data has no bound on its units or settings but that of the message.

use std::fmt;

use super::parse::next_value;
use super::scan::{Scanner, Unread};
use super::{Json, JsonError, Object, ParsePlan};

/// Edits may make a container this many times as long, and [`SPARE_BYTES`] more.
const MAX_GROWTH: usize = 4;
const SPARE_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
enum Container {
    Array,
    Map,
}

/// A walk needs a container that has been neither opened nor changed. A changed container cannot be read again.
impl<'a> Json<'a> {
    /// `edit` returns whether it changed the element. Returns whether any element changed.
    pub fn edit_elements(
        &mut self,
        mut edit: impl FnMut(&mut Self) -> Result<bool, JsonError>,
    ) -> Result<bool, JsonError> {
        self.edit_members(Container::Array, None, |_, element| edit(element))
    }

    /// [`Json::edit_elements`] for a list of structs. The scan that finds each one's end also opens it.
    pub fn edit_structs(
        &mut self,
        mut edit: impl FnMut(&mut Object<'a>) -> Result<bool, JsonError>,
    ) -> Result<bool, JsonError> {
        self.edit_members(Container::Array, Some(&ParsePlan::TOP), |_, element| edit(element.fields()?))
    }

    /// [`Json::edit_elements`] for an object whose keys are data.
    pub fn edit_entries(
        &mut self,
        edit: impl FnMut(&str, &mut Self) -> Result<bool, JsonError>,
    ) -> Result<bool, JsonError> {
        self.edit_members(Container::Map, None, edit)
    }

    /// A map's entry, by its exact key. As in Go, the last of several wins.
    pub fn find_entry<'k>(&self, key: &'k str) -> Result<Entry<'a, 'k>, JsonError> {
        let mut entry = Entry { map: self.text_of(Container::Map)?, key, value: None };
        walk(entry.map, |other, scanner| {
            let value = scanner.span()?;
            if other == key {
                entry.value = Some(value);
            }
            Ok(())
        })?;
        Ok(entry)
    }

    pub fn append(&mut self, elements: impl Iterator<Item = Self>) -> Result<(), JsonError> {
        let text = self.text_of(Container::Array)?;
        let elements: Vec<_> = elements.map(|element| element.to_string()).collect();
        if !elements.is_empty() {
            *self = Self::Written(with_member(text, elements.join(",")));
        }
        Ok(())
    }

    fn edit_members(
        &mut self,
        container: Container,
        plan: Option<&ParsePlan>,
        mut edit: impl FnMut(&str, &mut Self) -> Result<bool, JsonError>,
    ) -> Result<bool, JsonError> {
        let text = self.text_of(container)?;
        let (mut new, mut copied) = (String::new(), 0);
        walk(text, |key, scanner| {
            let (old, mut member) = scanner.spanning(|scanner| next_value(scanner, plan))?;
            if edit(key, &mut member)? {
                let start = offset(text, old);
                if copied == 0 && old.len() < text.len() / 2 {
                    new.reserve(text.len() + text.len() / 4);
                }
                new.push_str(&text[copied..start]);
                member.push_to(&mut new);
                copied = start + old.len();
            }
            if new.len() > MAX_GROWTH * text.len() + SPARE_BYTES { Err(JsonError::TooLong) } else { Ok(()) }
        })?;
        if copied > 0 {
            *self = Self::Written(new + &text[copied..]);
        }
        Ok(copied > 0)
    }

    fn text_of(&self, container: Container) -> Result<&'a str, JsonError> {
        let (bracket, expected) = match container {
            Container::Array => ('[', "an array"),
            Container::Map => ('{', "an object"),
        };
        match self {
            Self::Unopened(text) if text.starts_with(bracket) => Ok(text),
            _ => Err(JsonError::Expected(expected)),
        }
    }
}

/// One key's place in a map, which may not have it yet.
pub struct Entry<'a, 'k> {
    map: &'a str,
    key: &'k str,
    value: Option<&'a str>,
}

impl<'a> Entry<'a, '_> {
    pub fn value(&self) -> Option<Json<'a>> {
        self.value.map(Json::Unopened)
    }

    /// The text of the whole map, with this value under the key.
    pub fn map_with(&self, value: Json<'_>) -> String {
        let Self { map, key, value: old } = *self;
        let Some(old) = old else { return with_member(map, format_args!("{}:{value}", Json::of(key))) };
        let (start, mut new) = (offset(map, old), String::with_capacity(map.len() + 64));
        new.push_str(&map[..start]);
        value.push_to(&mut new);
        new + &map[start + old.len()..]
    }
}

/// Where `part`, which is borrowed from `whole`, begins in it.
fn offset(whole: &str, part: &str) -> usize {
    part.as_ptr().addr() - whole.as_ptr().addr()
}

fn with_member(container: &str, member: impl fmt::Display) -> String {
    let (before, bracket) = container.split_at(container.len() - 1);
    let comma = if before[1..].trim_ascii().is_empty() { "" } else { "," };
    format!("{before}{comma}{member}{bracket}")
}

/// `visit` gets each member's key, which is empty in an array, and must take its value.
fn walk<'a>(
    text: &'a str,
    mut visit: impl FnMut(&str, &mut Scanner<'a>) -> Result<(), JsonError>,
) -> Result<(), JsonError> {
    Scanner::whole(text, Unread::Skim, |scanner| match scanner.peek() {
        Some(b'[') => scanner.array(|scanner| visit("", scanner)),
        _ => scanner.object(|scanner, key| visit(&scanner.decode(key)?, scanner)),
    })
}
