//! One validating pass over JSON, which hands out spans of the text and allocates nothing.

use std::borrow::Cow;

use wide::u8x16;

use super::JsonError::{self, Syntax, TooDeep};
use super::value::MAX_DEPTH;

pub struct Scanner<'a> {
    text: &'a str,
    at: usize,
    depth: usize,
}

/// A member's key with its quotes.
#[derive(Clone, Copy)]
pub struct Key<'a> {
    quoted: &'a str,
    has_escape: bool,
}

impl<'a> Key<'a> {
    /// Fails on half a surrogate pair.
    #[inline]
    pub fn decode(self) -> Result<Cow<'a, str>, JsonError> {
        if self.has_escape {
            return serde_json::from_str(self.quoted).map(Cow::Owned).map_err(|_| Syntax);
        }
        Ok(Cow::Borrowed(&self.quoted[1..self.quoted.len() - 1]))
    }
}

impl<'a> Scanner<'a> {
    /// Runs `read`, which must take the one value that `text` is.
    pub fn whole<T>(
        text: &'a str,
        read: impl FnOnce(&mut Self) -> Result<T, JsonError>,
    ) -> Result<T, JsonError> {
        let mut scanner = Self { text, at: 0, depth: 0 };
        let value = read(&mut scanner)?;
        scanner.peek();
        if scanner.at == text.len() { Ok(value) } else { Err(Syntax) }
    }

    /// Passes white space, and returns the byte after it.
    #[inline]
    pub fn peek(&mut self) -> u8 {
        while matches!(self.byte(), b' ' | b'\n' | b'\r' | b'\t') {
            self.at += 1;
        }
        self.byte()
    }

    /// Takes any value.
    #[inline]
    pub fn span(&mut self) -> Result<&'a str, JsonError> {
        self.peek();
        let start = self.at;
        self.skip()?;
        Ok(&self.text[start..self.at])
    }

    /// Takes an object. `member` must take each value.
    #[inline]
    pub fn object(
        &mut self,
        mut member: impl FnMut(&mut Self, Key<'a>) -> Result<(), JsonError>,
    ) -> Result<(), JsonError> {
        self.container(b'{', b'}', |scanner| {
            scanner.expect(b'"')?;
            let start = scanner.at - 1;
            let has_escape = scanner.rest_of_string()?;
            let key = Key { quoted: &scanner.text[start..scanner.at], has_escape };
            scanner.expect(b':')?;
            member(scanner, key)
        })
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
        let mut has_more = self.peek() != close;
        while has_more {
            item(self)?;
            has_more = self.expect(b',').is_ok();
        }
        self.depth -= 1;
        self.expect(close)
    }

    #[inline]
    fn skip(&mut self) -> Result<(), JsonError> {
        if self.expect(b'"').is_ok() { self.rest_of_string().map(drop) } else { self.skip_other() }
    }

    fn skip_other(&mut self) -> Result<(), JsonError> {
        match self.byte() {
            b'{' => self.object(|scanner, _| scanner.skip()),
            b'[' => self.array(Self::skip),
            b't' => self.word(b"true"),
            b'f' => self.word(b"false"),
            b'n' => self.word(b"null"),
            _ => self.number(),
        }
    }

    /// Returns whether it has an escape.
    #[inline(always)]
    fn rest_of_string(&mut self) -> Result<bool, JsonError> {
        let mut has_escape = false;
        loop {
            self.at += plain_length(self.rest());
            if self.take(b'"') {
                return Ok(has_escape);
            }
            self.at += match self.rest() {
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
                [b'\\', b'u', a, b, c, d, ..]
                    if [a, b, c, d].iter().all(|digit| digit.is_ascii_hexdigit()) =>
                {
                    6
                }
                _ => return Err(Syntax),
            };
            has_escape = true;
        }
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
        let count = self.rest().iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += count;
        if count > 0 { Ok(()) } else { Err(Syntax) }
    }

    fn word(&mut self, word: &[u8]) -> Result<(), JsonError> {
        self.rest().starts_with(word).then(|| self.at += word.len()).ok_or(Syntax)
    }

    /// Takes `wanted` after any white space, which Go never writes.
    #[inline]
    fn expect(&mut self, wanted: u8) -> Result<(), JsonError> {
        if self.take(wanted) || self.peek() == wanted && self.take(wanted) { Ok(()) } else { Err(Syntax) }
    }

    #[inline]
    fn take(&mut self, wanted: u8) -> bool {
        let is_next = self.byte() == wanted;
        if is_next {
            self.at += 1;
        }
        is_next
    }

    /// Zero past the end, which is valid nowhere.
    #[inline]
    fn byte(&self) -> u8 {
        self.text.as_bytes().get(self.at).copied().unwrap_or(0)
    }

    #[inline]
    fn rest(&self) -> &'a [u8] {
        self.text.as_bytes().get(self.at..).unwrap_or_default()
    }
}

/// How many bytes come before the first quote, backslash or control character.
#[inline]
pub fn plain_length(bytes: &[u8]) -> usize {
    let (blocks, tail) = bytes.as_chunks::<16>();
    for (index, block) in blocks.iter().enumerate() {
        let block = u8x16::from_array(*block);
        let is_control = block.min(u8x16::splat(0x1f)).simd_eq(block);
        let found = (block.simd_eq(u8x16::splat(b'"')) | block.simd_eq(u8x16::splat(b'\\')) | is_control)
            .to_bitmask();
        if found != 0 {
            return index * 16 + found.trailing_zeros() as usize;
        }
    }
    blocks.len() * 16 + tail.iter().take_while(|byte| !matches!(byte, b'"' | b'\\' | ..0x20)).count()
}
