//! Finds whole hosts in free text: lists, URLs, connection strings and JSON nested to any depth.
//!
//! The text is read as it stands on the wire, escapes and all, so that a rewrite can replace a span
//! and keep every other byte. A scan takes time in proportion to the text.

mod libpq;
mod mask;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Range;

use crate::config::RewriteSource;
use crate::net::Host;

pub const SHORT: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mention<'a> {
    pub host: Seen<'a>,
    /// The port that a client would dial, if the text tells.
    pub port: Option<u16>,
    pub port_place: PortPlace,
    /// Of the URL whose host this is.
    pub scheme: Option<Scheme>,
    /// The host with its brackets and a joined port.
    pub span: Range<usize>,
    /// Whether an IPv6 address in this place needs brackets even with no port.
    needs_brackets: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PortPlace {
    /// `host:port`.
    Joined,
    /// An `http` or `https` URL implies it.
    Scheme,
    /// The value of a libpq string's `port=`, which no other host shares.
    Field(Range<usize>),
    /// Where a rewrite cannot change it, or nowhere.
    Apart,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Http,
    Https,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen<'a> {
    /// Never IPv4-mapped.
    Ip(IpAddr),
    /// Any other word, in its own case and without a final dot.
    Name(&'a str),
}

impl Mention<'_> {
    pub fn matches(&self, source: &RewriteSource) -> bool {
        match source {
            RewriteSource::Network(network) => matches!(self.host, Seen::Ip(ip) if network.contains(&ip)),
            RewriteSource::Host(host) => self.is(host),
            RewriteSource::Address(address) => self.port == Some(address.port) && self.is(&address.host),
        }
    }

    fn is(&self, host: &Host) -> bool {
        match (self.host, host) {
            (Seen::Ip(ip), Host::Ip(wanted)) => ip == *wanted,
            (Seen::Name(name), Host::Name(wanted)) => name.eq_ignore_ascii_case(wanted),
            _ => false,
        }
    }

    /// As much of `service`, a `host:port` with this `port`, as belongs in this mention's span.
    pub fn replacement<'s>(&self, service: &'s str, port: u16) -> &'s str {
        let host = || service.trim_end_matches(|c| c != ':').trim_end_matches(':');
        match self.port_place {
            PortPlace::Joined => service,
            PortPlace::Scheme if self.port != Some(port) => service,
            _ if self.needs_brackets => host(),
            _ => host().trim_matches(['[', ']']),
        }
    }

    /// In canonical form, unless the word is no valid name.
    pub fn host(&self) -> Option<Host> {
        match self.host {
            Seen::Ip(ip) => Some(Host::Ip(ip)),
            Seen::Name(name) => Host::parse(name).ok(),
        }
    }
}

/// Calls `visit` with every word of `text` that stands where a host may, in order.
///
/// Networks (`10.0.0.0/8`), a URL's scheme, user, password and path, and the values of fields with
/// names like `password` are passed over.
pub fn scan<'a>(text: &'a str, visit: impl FnMut(Mention<'a>)) {
    let (mut on_stack, mut on_heap);
    let plain = if mask::is_needed(text.as_bytes()) {
        let copy = if text.len() <= SHORT {
            on_stack = [0; SHORT];
            &mut on_stack[..text.len()]
        } else {
            on_heap = vec![0; text.len()];
            &mut on_heap[..]
        };
        copy.copy_from_slice(text.as_bytes());
        mask::apply(copy);
        copy
    } else {
        text.as_bytes()
    };
    let (place, scheme, line) = (Place::Elsewhere, Scheme::Other, libpq::Line::default());
    Scanner { text, plain, at: 0, place, scheme, line, no_ipv6_before: 0 }.run(visit);
}

/// Whether a field of this name holds a credential.
pub fn names_a_secret(name: &str) -> bool {
    let last_word = name.rsplit(['-', '_', '.']).next().unwrap_or(name);
    ["pass", "pw", "pwd", "key", "psk"].iter().any(|word| last_word.eq_ignore_ascii_case(word))
        || ["password", "passwords", "passwd", "passphrase", "secret", "token", "credentials", "apikey"]
            .iter()
            .any(|word| has_suffix(name, word))
}

/// Ignores ASCII case.
pub fn has_suffix(text: &str, suffix: &str) -> bool {
    let start = text.len().checked_sub(suffix.len());
    start.is_some_and(|start| text.as_bytes()[start..].eq_ignore_ascii_case(suffix.as_bytes()))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    UrlHosts,
    UrlPath,
    Elsewhere,
}

struct Scanner<'a, 'p> {
    text: &'a str,
    /// `text` with escapes and user information masked, at the same offsets.
    plain: &'p [u8],
    at: usize,
    place: Place,
    /// Of the latest URL.
    scheme: Scheme,
    line: libpq::Line,
    /// The end of the last run of digits and colons that was no IPv6 address. No tail of it is one either.
    no_ipv6_before: usize,
}

impl<'a> Scanner<'a, '_> {
    fn run(mut self, mut visit: impl FnMut(Mention<'a>)) {
        while let Some(&byte) = self.plain.get(self.at) {
            let start = self.at;
            let mention = if let Some(ip) = self.ipv6() {
                self.mention(Seen::Ip(ip.to_canonical()), start, true)
            } else if is_word(byte) {
                self.word().and_then(|host| self.mention(host, start, false))
            } else {
                self.punctuation(byte);
                None
            };
            if let Some(mention) = mention {
                visit(mention);
            }
        }
    }

    fn ipv6(&mut self) -> Option<Ipv6Addr> {
        let start = self.at;
        // The lone colon of `label:fd00::1` starts nothing.
        let may_start = self.byte(start).is_ascii_hexdigit() || self.plain[start..].starts_with(b"::");
        if !may_start || start < self.no_ipv6_before {
            return None;
        }
        let end = self.end_of(start, |byte| IN_IPV6[usize::from(byte)]);
        self.no_ipv6_before = end;
        let run = self.text.get(start..end)?;
        let has_first_group = run.bytes().find(|byte| !byte.is_ascii_hexdigit()) == Some(b':');
        if !has_first_group || is_word(self.byte(end)) || (start > 0 && is_word(self.byte(start - 1))) {
            return None;
        }
        // What follows the address may be punctuation or, after a dotted ending, a port.
        let before_port = run.rsplit_once(':').map(|(host, _)| host).filter(|host| host.contains('.'));
        let (ip, length) = [Some(run), run.strip_suffix(['.', ':']), before_port]
            .into_iter()
            .find_map(|host| Some((host?.parse().ok()?, host?.len())))?;
        self.at = start + length;
        Some(ip)
    }

    fn word(&mut self) -> Option<Seen<'a>> {
        let start = self.at;
        self.at = self.end_of(start, is_word);
        let word = self.text.get(start..self.at)?;
        let name = word.strip_suffix('.').unwrap_or(word);
        if self.byte(start).is_ascii_digit()
            && let Ok(ip) = name.parse::<Ipv4Addr>()
        {
            // A final dot belongs to a name, but after an IP it ends a sentence.
            self.at = start + name.len();
            return Some(Seen::Ip(ip.into()));
        }
        if word == "host" && self.byte(self.at) == b'=' {
            self.line.read(self.plain, start);
        }
        let is_scheme = self.plain[self.at..].starts_with(b"://");
        (!is_scheme && !self.skip_secret_value(word)).then_some(Seen::Name(name))
    }

    /// Completes the host that was just read from `start`, unless its surroundings make it something else.
    fn mention(&mut self, host: Seen<'a>, start: usize, is_ipv6: bool) -> Option<Mention<'a>> {
        let is_enclosed = start > 0 && self.byte(start - 1) == b'[' && self.byte(self.at) == b']';
        // Around anything else, brackets with no port after them are a list.
        let has_brackets = is_enclosed && (is_ipv6 || self.port_at(self.at + 1).is_some());
        self.at += usize::from(has_brackets);
        let needs_brackets = has_brackets || self.place == Place::UrlHosts || self.byte(self.at) == b':';
        let port = self.port_at(self.at).map(|(port, end)| {
            self.at = end;
            port
        });
        // A zone, or percent-encoding that may hide a port.
        let goes_on = self.byte(self.at) == b'%' && is_word(self.byte(self.at + 1));
        let is_network = port.is_none() && matches!(host, Seen::Ip(_)) && self.skip_prefix_length();
        let span = start - usize::from(has_brackets)..self.at;
        if goes_on || is_network || self.place == Place::UrlPath {
            return None;
        }
        let scheme = (self.place == Place::UrlHosts).then_some(self.scheme);
        let (port, port_place) = match (port, scheme) {
            (Some(port), _) => (Some(port), PortPlace::Joined),
            // Something stands for the port, as in `host:{port}`.
            _ if self.byte(self.at) == b':' => (None, PortPlace::Apart),
            (None, Some(Scheme::Http)) => (Some(80), PortPlace::Scheme),
            (None, Some(Scheme::Https)) => (Some(443), PortPlace::Scheme),
            _ => match self.line.port_of(self.text, &span) {
                Some((port, field)) => (Some(port), field.map_or(PortPlace::Apart, PortPlace::Field)),
                None => (None, PortPlace::Apart),
            },
        };
        Some(Mention { host, port, port_place, scheme, span, needs_brackets })
    }

    /// The port of a `:5432` at `colon`, and where it ends.
    fn port_at(&self, colon: usize) -> Option<(u16, usize)> {
        if self.byte(colon) != b':' {
            return None;
        }
        let word = self.text.get(colon + 1..self.end_of(colon + 1, is_word))?;
        let digits = word.strip_suffix('.').unwrap_or(word);
        Some((digits.parse().ok()?, colon + 1 + digits.len()))
    }

    /// Passes a `/24` or `/255.255.255.0`. In a URL that would be a path.
    fn skip_prefix_length(&mut self) -> bool {
        let start = self.end_of(self.at, |byte| byte == b'/');
        let end = self.end_of(start, |byte| byte.is_ascii_digit() || byte == b'.');
        let found =
            self.place == Place::Elsewhere && self.at < start && start < end && !is_word(self.byte(end));
        if found {
            self.at = end;
        }
        found
    }

    /// After the `name` of `password=x`, `password: x` or `"password": "x"`, passes the value.
    fn skip_secret_value(&mut self, name: &str) -> bool {
        let sign = self.end_of(self.at, |byte| matches!(byte, b'\\' | b'"' | b'\'' | b' '));
        if !matches!(self.byte(sign), b'=' | b':') || self.port_at(self.at).is_some() || !names_a_secret(name)
        {
            return false;
        }
        let value = self.end_of(sign + 1, |byte| byte == b' ');
        let plan = &self.plain[value..self.plain.len().min(self.end_of(value, |byte| byte == b'\\') + 1)];
        self.at = if matches!(plan.last(), Some(b'"' | b'\'')) {
            // A quote inside the value has more backslashes than those around it.
            let inside = value + plan.len();
            let closing = memchr::memmem::find_iter(&self.plain[inside..], plan)
                .map(|offset| inside + offset)
                .find(|&at| self.byte(at - 1) != b'\\');
            closing.unwrap_or(self.plain.len())
        } else {
            self.end_of(value, |byte| {
                !byte.is_ascii_whitespace() && !matches!(byte, b'"' | b'&' | b';' | b',')
            })
        };
        true
    }

    fn punctuation(&mut self, byte: u8) {
        if self.plain[self.at..].starts_with(b"://") {
            self.scheme = match self.text.get(..self.at).unwrap_or_default() {
                before if has_suffix(before, "http") => Scheme::Http,
                before if has_suffix(before, "https") => Scheme::Https,
                _ => Scheme::Other,
            };
            (self.place, self.at) = (Place::UrlHosts, self.end_of(self.at + 1, |byte| byte == b'/'));
            return;
        }
        self.at += 1;
        if byte == b',' {
            // An HTTP URL has one host, so this is the next item of a list.
            self.scheme = Scheme::Other;
        }
        self.place = match (self.place, byte) {
            (Place::UrlHosts, b'/') => Place::UrlPath,
            (Place::UrlHosts, b',' | b':' | b'@' | b'[' | b']')
            | (Place::UrlPath, b'/' | b':' | b'@' | b'%' | b'~' | b'+') => self.place,
            _ => Place::Elsewhere,
        };
    }

    /// Zero past the end.
    fn byte(&self, at: usize) -> u8 {
        self.plain.get(at).copied().unwrap_or(0)
    }

    fn end_of(&self, start: usize, belongs: impl Fn(u8) -> bool) -> usize {
        let rest = self.plain.get(start..).unwrap_or_default();
        start + rest.iter().position(|&byte| !belongs(byte)).unwrap_or(rest.len())
    }
}

/// A host is whole only if none of these touches it.
fn is_word(byte: u8) -> bool {
    IN_WORD[usize::from(byte)]
}

/// Which bytes match a pattern. Looking one up is several times quicker than the comparisons.
macro_rules! byte_class {
    ($pattern:pat) => {{
        let (mut class, mut byte) = ([false; 256], 0);
        while byte < 256 {
            class[byte] = matches!(byte as u8, $pattern);
            byte += 1;
        }
        class
    }};
}

static IN_WORD: [bool; 256] =
    byte_class!(b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'_' | b'.' | 0x80..);
static IN_IPV6: [bool; 256] = byte_class!(b'a'..=b'f' | b'A'..=b'F' | b'0'..=b'9' | b':' | b'.');
