//! Blots out of a copy of the text what would mislead the scanner. Every byte keeps its offset.

use memchr::{memchr, memchr2, memmem, memrchr};

/// Stands for a character that is part of a word but of no host.
const FOREIGN: u8 = 0x80;

pub fn is_needed(text: &[u8]) -> bool {
    memchr2(b'\\', b'@', text).is_some()
}

pub fn apply(text: &mut [u8]) {
    mask_escapes(text);
    let mut searched = 0;
    while let Some(sign) = memchr(b'@', &text[searched..]).map(|offset| searched + offset) {
        let start = searched + user_information(&text[searched..sign]);
        text[start..sign].fill(b'@');
        searched = sign + 1;
    }
}

/// Fills each JSON escape with what it means, so that the `n` of `\n` joins no word. Each level of
/// nesting doubles the backslashes, so their number is ignored. Escaped quotes stay as they are.
fn mask_escapes(text: &mut [u8]) {
    let mut searched = 0;
    while let Some(start) = memchr(b'\\', &text[searched..]).map(|offset| searched + offset) {
        let letter = start + text[start..].iter().take_while(|&&byte| byte == b'\\').count();
        let escape = match &text[letter..] {
            [b'n' | b'r' | b't' | b'b' | b'f', ..] => Some((b'\n', 1)),
            [b'/', ..] => Some((b'/', 1)),
            [b'u', digits @ ..] => digits.get(..4).and_then(meaning_of_code).map(|meaning| (meaning, 5)),
            _ => None,
        };
        searched = letter;
        if let Some((meaning, length)) = escape {
            searched += length;
            text[start..searched].fill(meaning);
        }
    }
}

fn meaning_of_code(digits: &[u8]) -> Option<u8> {
    let mut code = [0; 2];
    hex::decode_to_slice(digits, &mut code).ok()?;
    Some(match code {
        [0, byte @ (b'&' | b'<' | b'>' | b'/' | b'=' | b',' | b'@' | b'+')] => byte,
        [0, ..=b' ' | b'"' | b'\''] | [0x20, 0x28 | 0x29] => b'\n',
        _ => FOREIGN,
    })
}

/// Where the `user:password` begins in the text `before` an `@`.
fn user_information(before: &[u8]) -> usize {
    let after_last = |ends: fn(&u8) -> bool| before.iter().rposition(ends).map_or(0, |at| at + 1);
    let word = after_last(|&byte| byte.is_ascii_whitespace() || byte == b'"');
    if let Some(scheme_end) = memmem::rfind(&before[word..], b"://").map(|offset| word + offset + 1) {
        let start = scheme_end + before[scheme_end..].iter().take_while(|&&byte| byte == b'/').count();
        let rest = &before[start..];
        let authority = rest.split(|byte| b"/?#'".contains(byte)).next().unwrap_or(rest);
        if authority.len() == rest.len() || is_cut_password(authority) {
            return start;
        }
    }
    // No URL starts here: `user:password@host`, perhaps as one of a list.
    word.max(after_last(|byte| b",;/?=(['".contains(byte)))
}

/// Charms put passwords in URLs unescaped. A `/` in one leaves `user:credential`, where `host:port` should be.
fn is_cut_password(authority: &[u8]) -> bool {
    let after_colon = memrchr(b':', authority).map(|colon| &authority[colon + 1..]);
    after_colon.is_some_and(|port| !port.iter().all(u8::is_ascii_digit) && !port.ends_with(b"]"))
}
