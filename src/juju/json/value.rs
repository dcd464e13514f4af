//! The tree's types.

use std::borrow::Cow;
use std::fmt;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(super) const MAX_DEPTH: usize = 64;
const LONG: usize = 64 << 10;

/// Why a message cannot be read. It never quotes the message, which may hold secrets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum JsonError {
    #[error("not valid JSON")]
    Syntax,
    #[error("JSON nested more than {} deep", MAX_DEPTH)]
    TooDeep,
    #[error("JSON with too many values")]
    TooMany,
    #[error("JSON that a rewrite would make several times as long")]
    TooLong,
    #[error("expected {0}")]
    Expected(&'static str),
    #[error("a JSON key is repeated, perhaps in another case")]
    RepeatedKey,
    #[error("a JSON key differs from \"{0}\" only in case")]
    Misspelt(&'static str),
}

#[derive(Clone)]
pub enum Json<'a> {
    /// A value as the peer wrote it. It is valid, unless it is a container that was skimmed.
    Unopened(&'a str),
    /// A valid value that we wrote. It cannot be opened.
    Written(String),
    Object(Object<'a>),
    Array(Vec<Json<'a>>),
}

#[derive(Clone, Default)]
pub struct Object<'a> {
    pub(super) members: Vec<(Cow<'a, str>, Json<'a>)>,
    /// Some key may change when Go folds it. Without one, which is usual, comparing bytes is enough.
    pub(super) has_unfolded_key: bool,
    /// A bit for each key, which rules out most lookups and repeats with no comparison.
    pub(super) marks: u64,
    /// Two keys have the same bit.
    pub(super) may_repeat: bool,
    pub(super) is_distinct: bool,
}

impl<'a> Json<'a> {
    pub fn of(value: &(impl Serialize + ?Sized)) -> Self {
        // Only maps whose keys are not strings can fail, and we have none.
        Self::Written(serde_json::to_string(value).unwrap_or_else(|_| "null".to_owned()))
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Unopened("null"))
    }

    pub fn as_str(&self) -> Result<Cow<'a, str>, JsonError> {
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

    pub fn as_integer(&self, expected: &'static str) -> Result<i64, JsonError> {
        // Some parsers read this as a float.
        let digits = self.unopened().filter(|digits| *digits != "-0");
        digits.and_then(|digits| digits.parse().ok()).ok_or(JsonError::Expected(expected))
    }

    /// For scalars and lists of them. Structs go through [`Json::fields`], which knows how Go reads keys.
    pub fn decode<T: DeserializeOwned>(&self, expected: &'static str) -> Result<T, JsonError> {
        match self.unopened() {
            Some(text) => serde_json::from_str(text),
            None => serde_json::from_str(&self.to_string()),
        }
        .map_err(|_| JsonError::Expected(expected))
    }

    /// Appends the value's text.
    pub fn push_to(self, text: &mut String) {
        self.push_noting(text, &mut |_, _| {});
    }

    /// `note` gets each unopened value, and where in `text` it now begins.
    pub(super) fn push_noting(self, text: &mut String, note: &mut impl FnMut(&str, usize)) {
        match self {
            Self::Unopened(own) => {
                note(own, text.len());
                text.push_str(own);
            }
            // Making room in a long text is quicker than having the kernel clear as much memory again.
            Self::Written(mut own) if own.len() > text.len().max(LONG) => {
                own.insert_str(0, text);
                *text = own;
            }
            Self::Written(own) => text.push_str(&own),
            Self::Object(object) => object.push_noting(text, note),
            Self::Array(elements) => {
                text.push('[');
                for (index, element) in elements.into_iter().enumerate() {
                    text.extend((index > 0).then_some(','));
                    element.push_noting(text, note);
                }
                text.push(']');
            }
        }
    }

    /// The text of a whole message, as Juju ends it. `null` is left in its place.
    pub fn take_message(&mut self) -> String {
        self.take_message_noting(|_, _| {})
    }

    /// `note` gets each unopened value of the tree, and where it begins in the message.
    pub fn take_message_noting(&mut self, mut note: impl FnMut(&str, usize)) -> String {
        let mut text = String::new();
        std::mem::replace(self, Self::Unopened("null")).push_noting(&mut text, &mut note);
        text + "\n"
    }
}

impl fmt::Display for Json<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        self.clone().push_to(&mut text);
        f.write_str(&text)
    }
}
