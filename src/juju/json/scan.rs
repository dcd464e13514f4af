//! One validating pass over JSON, which hands out spans of the text and allocates nothing.

use std::borrow::Cow;

use super::JsonError::{self, Syntax, TooDeep};
use super::value::MAX_DEPTH;

pub struct Scanner<'a> {
    text: &'a str,
    /// The end of `text` that has not been read.
    rest: &'a [u8],
    depth: usize,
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
        read: impl FnOnce(&mut Self) -> Result<T, JsonError>,
    ) -> Result<T, JsonError> {
        let mut scanner = Self { text, rest: text.as_bytes(), depth: 0 };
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
        self.peek();
        let start = self.at();
        self.skip()?;
        Ok(&self.text[start..self.at()])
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
    while let Some((block, rest)) = bytes.split_first_chunk::<16>() {
        // With no branch in it, this loop compiles to a few vector instructions.
        let (mut found, mut at) = ([0; 16], 0);
        while at < 16 {
            found[at] = 0xff * ((block[at] == b'"') | (block[at] == b'\\') | (block[at] < 0x20)) as u8;
            at += 1;
        }
        match u128::from_le_bytes(found) {
            0 => bytes = rest,
            found => return &bytes[found.trailing_zeros() as usize / 8..],
        }
    }
    &bytes[bytes.iter().take_while(|byte| !matches!(byte, b'"' | b'\\' | ..0x20)).count()..]
}
