//! One pass over JSON, which hands out spans of the text and allocates nothing.

use std::borrow::Cow;

use super::JsonError::{self, Syntax, TooDeep};
use super::skim::after_container;
use super::value::MAX_DEPTH;

pub struct Scanner<'a> {
    text: &'a str,
    /// The end of `text` that has not been read.
    rest: &'a [u8],
    depth: usize,
    unread: Unread,
}

/// What is done with a container that is taken whole. All else is always validated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unread {
    Validate,
    Skim,
}

/// Where a member's key is, between its quotes.
#[derive(Clone, Copy)]
pub struct Key {
    start: usize,
    end: usize,
    has_escape: bool,
}

impl<'a> Scanner<'a> {
    /// Runs `read`, which must take the one value that `text` is.
    pub fn whole<T>(
        text: &'a str,
        unread: Unread,
        read: impl FnOnce(&mut Self) -> Result<T, JsonError>,
    ) -> Result<T, JsonError> {
        let mut scanner = Self { text, rest: text.as_bytes(), depth: 0, unread };
        let value = read(&mut scanner)?;
        if scanner.peek().is_none() { Ok(value) } else { Err(Syntax) }
    }

    /// Passes white space, and returns the byte after it.
    pub fn peek(&mut self) -> Option<u8> {
        while let [b' ' | b'\n' | b'\r' | b'\t', rest @ ..] = self.rest {
            self.rest = rest;
        }
        self.rest.first().copied()
    }

    /// Takes any value.
    #[inline(always)]
    pub fn span(&mut self) -> Result<&'a str, JsonError> {
        self.spanning(Self::skip).map(|(span, ())| span)
    }

    /// Runs `read`, which must take one value, and gives that value's text too.
    #[inline(always)]
    pub fn spanning<T>(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<T, JsonError>,
    ) -> Result<(&'a str, T), JsonError> {
        self.peek();
        let start = self.at();
        let value = read(self)?;
        Ok((&self.text[start..self.at()], value))
    }

    /// Takes an object. `member` must take each value.
    #[inline]
    pub fn object(
        &mut self,
        mut member: impl FnMut(&mut Self, Key) -> Result<(), JsonError>,
    ) -> Result<(), JsonError> {
        self.container(b'{', b'}', |scanner| {
            scanner.expect(b'"')?;
            let start = scanner.at();
            let has_escape = scanner.rest_of_string()?;
            let key = Key { start, end: scanner.at() - 1, has_escape };
            scanner.expect(b':')?;
            member(scanner, key)
        })
    }

    /// Fails on half a surrogate pair.
    #[inline(always)]
    pub fn decode(&self, Key { start, end, has_escape }: Key) -> Result<Cow<'a, str>, JsonError> {
        if has_escape {
            return serde_json::from_str(&self.text[start - 1..=end]).map(Cow::Owned).map_err(|_| Syntax);
        }
        Ok(Cow::Borrowed(&self.text[start..end]))
    }

    /// Takes an array. `element` must take each value.
    #[inline]
    pub fn array(
        &mut self,
        element: impl FnMut(&mut Self) -> Result<(), JsonError>,
    ) -> Result<(), JsonError> {
        self.container(b'[', b']', element)
    }

    #[inline]
    fn container(
        &mut self,
        open: u8,
        close: u8,
        mut item: impl FnMut(&mut Self) -> Result<(), JsonError>,
    ) -> Result<(), JsonError> {
        self.expect(open)?;
        if self.depth == MAX_DEPTH {
            return Err(TooDeep);
        }
        self.depth += 1;
        let mut has_more = self.peek() != Some(close);
        while has_more {
            item(self)?;
            has_more = self.expect(b',').is_ok();
        }
        self.depth -= 1;
        self.expect(close)
    }

    #[inline(always)]
    fn skip(&mut self) -> Result<(), JsonError> {
        if self.take(b'"') { self.rest_of_string().map(drop) } else { self.skip_other() }
    }

    fn skip_other(&mut self) -> Result<(), JsonError> {
        match self.peek().ok_or(Syntax)? {
            b'"' => self.skip(),
            open @ (b'{' | b'[') if self.unread == Unread::Skim => {
                after_container(&self.rest[1..], open).map(|rest| self.rest = rest).ok_or(Syntax)
            }
            b'{' => self.object(|scanner, _| scanner.skip()),
            b'[' => self.array(Self::skip),
            b't' => self.word(b"true"),
            b'f' => self.word(b"false"),
            b'n' => self.word(b"null"),
            _ => self.number(),
        }
    }

    /// Returns whether the string has an escape.
    #[inline(always)]
    fn rest_of_string(&mut self) -> Result<bool, JsonError> {
        self.rest = after_plain(self.rest);
        if self.take(b'"') { Ok(false) } else { self.rest_with_escapes().map(|()| true) }
    }

    fn rest_with_escapes(&mut self) -> Result<(), JsonError> {
        while !self.take(b'"') {
            self.rest = after_plain(match self.rest {
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', rest @ ..] => rest,
                [b'\\', b'u', a, b, c, d, rest @ ..]
                    if [a, b, c, d].into_iter().all(u8::is_ascii_hexdigit) =>
                {
                    rest
                }
                _ => return Err(Syntax),
            });
        }
        Ok(())
    }

    fn number(&mut self) -> Result<(), JsonError> {
        self.take(b'-');
        if !self.take(b'0') {
            self.digits()?;
        }
        if self.take(b'.') {
            self.digits()?;
        }
        if self.take(b'e') || self.take(b'E') {
            let _sign = self.take(b'+') || self.take(b'-');
            self.digits()?;
        }
        Ok(())
    }

    fn digits(&mut self) -> Result<(), JsonError> {
        let count = self.rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.rest = &self.rest[count..];
        if count > 0 { Ok(()) } else { Err(Syntax) }
    }

    fn word(&mut self, word: &[u8]) -> Result<(), JsonError> {
        self.rest.strip_prefix(word).map(|rest| self.rest = rest).ok_or(Syntax)
    }

    /// Takes `wanted` after any white space, which Go never writes.
    #[inline(always)]
    fn expect(&mut self, wanted: u8) -> Result<(), JsonError> {
        if self.take(wanted) || self.peek().is_some() && self.take(wanted) { Ok(()) } else { Err(Syntax) }
    }

    #[inline(always)]
    fn take(&mut self, wanted: u8) -> bool {
        self.rest
            .split_first()
            .filter(|(next, _)| **next == wanted)
            .map(|(_, rest)| self.rest = rest)
            .is_some()
    }

    fn at(&self) -> usize {
        self.text.len() - self.rest.len()
    }
}

/// What is left from the first quote, backslash or control character on.
#[inline(always)]
pub fn after_plain(mut bytes: &[u8]) -> &[u8] {
    const ONES: u64 = u64::MAX / 0xff;
    // Most strings are short, and a word gives its answer in half the time that a vector does.
    for _ in 0..5 {
        let Some((word, rest)) = bytes.split_first_chunk() else { break };
        let word = u64::from_le_bytes(*word);
        // Flipping that bit puts the quote just above the control characters. Only the first mark is exact.
        let low = (word ^ (2 * ONES)).wrapping_sub(0x21 * ONES);
        let backslash = (word ^ (0x5c * ONES)).wrapping_sub(ONES);
        match (low | backslash) & !word & (0x80 * ONES) {
            0 => bytes = rest,
            found => return &bytes[found.trailing_zeros() as usize / 8..],
        }
    }
    after_long_plain(bytes)
}

fn after_long_plain(mut bytes: &[u8]) -> &[u8] {
    let is_special = |byte: u8| (byte == b'"') | (byte == b'\\') | (byte < 0x20);
    // With no branch in it, the fold compiles to a few vector instructions.
    while let Some((block, rest)) = bytes.split_first_chunk::<16>()
        && !block.iter().fold(false, |any, &byte| any | is_special(byte))
    {
        bytes = rest;
    }
    &bytes[bytes.iter().take_while(|&&byte| !is_special(byte)).count()..]
}
