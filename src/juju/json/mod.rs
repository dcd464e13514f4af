//! A JSON tree that opens only as far as it is read, and that refuses what Go would read otherwise.
//!
//! What is never opened is written back byte for byte, so unknown fields and exact numbers survive edits.

mod object;
mod parse;
mod walk;

use std::borrow::Cow;
use std::fmt;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use object::Object;
pub use parse::Opening;

/// Why a message cannot be read. It never quotes the message, which may hold secrets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("not valid JSON")]
    Syntax,
    #[error("JSON nested more than {} deep", parse::MAX_DEPTH)]
    TooDeep,
    #[error("JSON with too many values")]
    TooMany,
    #[error("JSON that a rewrite would make several times as long")]
    Overgrown,
    #[error("expected {0}")]
    Expected(&'static str),
    #[error("a JSON key is repeated, perhaps in another case")]
    RepeatedKey,
    #[error("a JSON key differs from \"{0}\" only in case")]
    Misspelt(&'static str),
}

#[derive(Clone)]
pub enum Json<'a> {
    /// A valid value, as the peer wrote it.
    Unopened(&'a str),
    /// A valid value that we wrote. It cannot be opened.
    Written(String),
    Object(Object<'a>),
    Array(Vec<Json<'a>>),
}

impl<'a> Json<'a> {
    pub fn parse(text: &'a str) -> Result<Self, Malformed> {
        Self::parse_opening(text, &Opening::TOP)
    }

    /// The same result as [`Json::parse`], in one pass where the caller knows what it will open.
    pub fn parse_opening(text: &'a str, opening: &Opening) -> Result<Self, Malformed> {
        parse::document(text, opening)
    }

    pub fn of(value: &(impl Serialize + ?Sized)) -> Self {
        // Only maps whose keys are not strings can fail, and we have none.
        Self::Written(serde_json::to_string(value).unwrap_or_else(|_| "null".to_owned()))
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Unopened("null"))
    }

    pub fn as_str(&self) -> Result<Cow<'a, str>, Malformed> {
        if let Self::Unopened(text) = self
            && let Some(inner) = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'))
            && memchr::memchr(b'\\', inner.as_bytes()).is_none()
        {
            return Ok(Cow::Borrowed(inner));
        }
        self.decode("a string").map(Cow::Owned)
    }

    /// The text of a value that has not been opened: a way to learn its size without decoding it.
    pub fn unopened(&self) -> Option<&str> {
        match self {
            Self::Unopened(text) => Some(text),
            Self::Written(text) => Some(text),
            Self::Object(_) | Self::Array(_) => None,
        }
    }

    /// For scalars and lists of them. Structs go through [`Json::fields`], which knows how Go reads keys.
    pub fn decode<T: DeserializeOwned>(&self, expected: &'static str) -> Result<T, Malformed> {
        match self.unopened() {
            Some(text) => serde_json::from_str(text),
            None => serde_json::from_str(&self.to_string()),
        }
        .map_err(|_| Malformed::Expected(expected))
    }

    pub fn array(&mut self) -> Result<&mut Vec<Self>, Malformed> {
        match self.opened('[')? {
            Self::Array(elements) => Ok(elements),
            _ => Err(Malformed::Expected("an array")),
        }
    }

    /// An object whose keys are data, such as relation settings.
    pub fn map(&mut self) -> Result<&mut Object<'a>, Malformed> {
        match self.opened('{')? {
            Self::Object(object) => Ok(object),
            _ => Err(Malformed::Expected("an object")),
        }
    }

    /// An object that Go decodes into a struct, where keys match in any case and repeated ones merge.
    pub fn fields(&mut self) -> Result<&mut Object<'a>, Malformed> {
        let object = self.map()?;
        object.check_distinct()?;
        Ok(object)
    }

    fn opened(&mut self, bracket: char) -> Result<&mut Self, Malformed> {
        if let Self::Unopened(text) = *self
            && text.starts_with(bracket)
        {
            *self = parse::one_level(text)?;
        }
        Ok(self)
    }
}

impl fmt::Display for Json<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unopened(text) => f.write_str(text),
            Self::Written(text) => f.write_str(text),
            Self::Object(object) => object.fmt(f),
            Self::Array(elements) => {
                f.write_str("[")?;
                for (index, element) in elements.iter().enumerate() {
                    write!(f, "{}{element}", if index == 0 { "" } else { "," })?;
                }
                f.write_str("]")
            }
        }
    }
}

#[cfg(test)]
mod tests;
