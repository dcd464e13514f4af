//! JSON objects, read either as Go reads a struct (fields) or as it reads a map (entries).

use std::borrow::Cow;
use std::collections::HashSet;

use super::scan::after_plain;
use super::{Json, JsonError, Object};

/// Far more than any Juju struct has.
const MAX_FIELDS: usize = 128;
/// Comparing so few keys each with each is quicker than hashing them.
const FEW_FIELDS: usize = 12;

impl<'a> Object<'a> {
    pub(super) fn with_capacity(members: usize) -> Self {
        Self { members: Vec::with_capacity(members), ..Self::default() }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, key: Cow<'a, str>, value: Json<'a>) {
        self.has_unfolded_key |= may_fold(key.as_bytes());
        self.may_repeat |= self.marks & mark(&key) != 0;
        self.marks |= mark(&key);
        self.members.push((key, value));
    }

    #[inline]
    pub(super) fn check_distinct(&mut self) -> Result<(), JsonError> {
        // Keys with different marks differ, and are too few to need counting.
        if self.is_distinct || !(self.may_repeat || self.has_unfolded_key) {
            Ok(())
        } else {
            self.compare_keys()
        }
    }

    fn compare_keys(&mut self) -> Result<(), JsonError> {
        if self.members.len() > MAX_FIELDS {
            return Err(JsonError::TooMany);
        }
        let keys = || self.members.iter().map(|(key, _)| &**key);
        let is_repeated = if self.members.len() <= FEW_FIELDS && !self.has_unfolded_key {
            keys().enumerate().any(|(index, key)| keys().take(index).any(|other| other == key))
        } else {
            keys().map(folded).collect::<HashSet<_>>().len() < self.members.len()
        };
        if is_repeated {
            return Err(JsonError::RepeatedKey);
        }
        self.is_distinct = true;
        Ok(())
    }

    /// Refuses a key that Go would take for one of these fields although it is spelt otherwise.
    #[inline]
    pub fn check_spelling(&self, names: &[&'static str]) -> Result<(), JsonError> {
        if self.has_unfolded_key { self.check_unfolded_keys(names) } else { Ok(()) }
    }

    fn check_unfolded_keys(&self, names: &[&'static str]) -> Result<(), JsonError> {
        let is_misspelt =
            |name: &'static str| self.members.iter().any(|(key, _)| key != name && folds_alike(key, name));
        names.iter().find(|name| is_misspelt(name)).map_or(Ok(()), |name| Err(JsonError::Misspelt(name)))
    }

    /// A struct's field, by its lower-case name. As in Go, `null` is as good as absent.
    #[inline(always)]
    pub fn field(&mut self, name: &'static str) -> Result<Option<&mut Json<'a>>, JsonError> {
        self.check_spelling(&[name])?;
        Ok(self.entry(name).filter(|value| !value.is_null()))
    }

    /// A string field. As in Go, an absent one is empty.
    #[inline(always)]
    pub fn text(&mut self, name: &'static str) -> Result<Cow<'a, str>, JsonError> {
        self.field(name)?.map_or(Ok(Cow::Borrowed("")), |value| value.as_str())
    }

    /// A field that is itself a struct.
    pub fn fields(&mut self, name: &'static str) -> Result<Option<&mut Self>, JsonError> {
        self.field(name)?.map(Json::fields).transpose()
    }

    /// An array field. As in Go, an absent one is empty.
    pub fn list(&mut self, name: &'static str) -> Result<&mut [Json<'a>], JsonError> {
        self.field(name)?.map_or(Ok(&mut []), |value| Ok(value.array()?))
    }

    /// A map's entry, by its exact key. As in Go, the last of several wins.
    #[inline(always)]
    pub fn entry(&mut self, key: &str) -> Option<&mut Json<'a>> {
        if self.marks & mark(key) == 0 {
            return None;
        }
        // A plain loop is inlined, and then a constant key is compared with no call.
        for (other, value) in self.members.iter_mut().rev() {
            if other == key {
                return Some(value);
            }
        }
        None
    }

    pub fn entries(&mut self) -> impl Iterator<Item = (&str, &mut Json<'a>)> {
        self.members.iter_mut().map(|(key, value)| (&**key, value))
    }

    /// Sets a map's entry. For a struct, use [`Object::set_field`].
    pub fn set_entry(&mut self, key: &'a str, value: Json<'a>) {
        match self.entry(key) {
            Some(old) => *old = value,
            None => {
                self.is_distinct = false;
                self.push(Cow::Borrowed(key), value);
            }
        }
    }

    pub fn set_field(&mut self, name: &'static str, value: Json<'a>) -> Result<(), JsonError> {
        self.check_spelling(&[name])?;
        self.set_entry(name, value);
        Ok(())
    }

    /// Removes a struct's field however it is spelt.
    pub fn remove_field(&mut self, name: &'static str) {
        self.members.retain(|(key, _)| !folds_alike(key, name));
    }
}

/// One of 64 bits, the same for equal keys.
#[inline(always)]
fn mark(key: &str) -> u64 {
    1 << ((key.len() + 5 * usize::from(key.bytes().next().unwrap_or_default())) % 64)
}

/// False only if the key is ASCII with no capital. It looks at a word at a time, and so also takes `_` for one.
#[inline(always)]
fn may_fold(key: &[u8]) -> bool {
    const ONES: u64 = u64::MAX / 0xff;
    let has_odd_byte = |word: &[u8; 8]| u64::from_ne_bytes(*word) & (0xa0 * ONES) != 0x20 * ONES;
    match key.last_chunk() {
        Some(last) => has_odd_byte(last) || key.as_chunks().0.iter().any(has_odd_byte),
        None => key.iter().any(|byte| byte & 0xa0 != 0x20),
    }
}

/// Go matches keys under Unicode simple folding, by which two letters outside ASCII meet ASCII ones.
fn fold(c: char) -> char {
    match c {
        '\u{17f}' => 's',
        '\u{212a}' => 'k',
        c => c.to_ascii_lowercase(),
    }
}

fn folded(key: &str) -> String {
    if key.is_ascii() { key.to_ascii_lowercase() } else { key.chars().map(fold).collect() }
}

/// Reads no more of `key` than `name` is long.
fn folds_alike(key: &str, name: &'static str) -> bool {
    key.chars().map(fold).eq(name.chars().map(fold))
}

impl Object<'_> {
    pub(super) fn push_noting(self, text: &mut String, note: &mut impl FnMut(&str, usize)) {
        text.push('{');
        for (index, (key, value)) in self.members.into_iter().enumerate() {
            text.extend((index > 0).then_some(','));
            if after_plain(key.as_bytes()).is_empty() {
                text.extend(["\"", &key, "\""]);
            } else {
                Json::of(&key).push_to(text);
            }
            text.push(':');
            value.push_noting(text, note);
        }
        text.push('}');
    }
}
