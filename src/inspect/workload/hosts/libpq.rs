//! Pairs each `host=` of a libpq connection string with its `port=`, which may stand before or after it.

use std::ops::Range;

use memchr::{memchr, memchr2, memrchr2};

/// A longer line is no connection string.
const MAX_LINE: usize = 4096;
/// A list is read again for each of its hosts, so only hosts up to this position get a port.
const MAX_POSITION: usize = 8;
const MAX_LIST: usize = 512;

/// The line with the latest `host=`. Each line is read once.
#[derive(Default)]
pub struct Line {
    end: usize,
    /// Where the values are, in order.
    hosts: Vec<Range<usize>>,
    ports: Vec<Range<usize>>,
}

impl Line {
    /// Reads the line around a `host=` at `at`. A string in JSON is a line of its own.
    pub fn read(&mut self, text: &[u8], at: usize) {
        if at < self.end {
            return;
        }
        let start = self.end + memrchr2(b'\n', b'"', &text[self.end..at]).map_or(0, |offset| offset + 1);
        self.end = memchr2(b'\n', b'"', &text[at..]).map_or(text.len(), |offset| at + offset);
        self.hosts.clear();
        self.ports.clear();
        if self.end - start <= MAX_LINE {
            self.read_fields(&text[..self.end], start);
        }
    }

    fn read_fields(&mut self, text: &[u8], mut at: usize) {
        let is_separator = |byte: &u8| byte.is_ascii_whitespace() || b"&;?\\".contains(byte);
        while let Some(sign) = text.get(at..).and_then(|rest| memchr(b'=', rest)).map(|offset| at + offset) {
            let name = text[at..sign].rsplit(is_separator).next().unwrap_or_default();
            let is_quoted = text.get(sign + 1) == Some(&b'\'');
            let start = sign + 1 + usize::from(is_quoted);
            let ends = |&at: &usize| match is_quoted {
                true => text[at] == b'\'' && text[at - 1] != b'\\',
                false => is_separator(&text[at]),
            };
            at = (start..text.len()).find(ends).unwrap_or(text.len());
            match name {
                b"host" => self.hosts.push(start..at),
                b"port" => self.ports.push(start..at),
                _ => {}
            }
        }
    }

    /// The port of the host at `span`, and where it stands, unless other hosts share it.
    pub fn port_of(&self, text: &str, span: &Range<usize>) -> Option<(u16, Option<Range<usize>>)> {
        if span.start >= self.end || self.hosts.len() != self.ports.len() {
            return None;
        }
        let index = self.hosts.partition_point(|hosts| hosts.end < span.end);
        let (hosts, ports) = (self.hosts.get(index)?, self.ports.get(index)?);
        if hosts.len().max(ports.len()) > MAX_LIST {
            return None;
        }
        let (before, after) = (text.get(hosts.start..span.start)?, text.get(span.end..hosts.end)?);
        let mut listed = text.get(ports.clone())?.split_terminator(',');
        let first = listed.clone().next()?;
        if before.is_empty() && matches!(after, "" | ",") {
            return Some((first.parse().ok()?, Some(ports.start..ports.start + first.len())));
        }
        let commas = memchr::memchr_iter(b',', before.as_bytes()).count();
        let position = Some(commas).filter(|&position| position <= MAX_POSITION)?;
        Some((listed.nth(position).unwrap_or(first).parse().ok()?, None))
    }
}
