//! Finds where a container ends, and checks nothing inside it.
//!
//! That is exact for all valid JSON. Juju decodes a whole message before it acts on any of it, so other text can
//! only end the connection that brought it.

use super::scan::after_plain;

/// What follows the container that `rest` is the inside of. `open` is its bracket.
pub fn after_container(mut rest: &[u8], open: u8) -> Option<&[u8]> {
    // Brackets of the other kind balance by themselves.
    let (close, mut depth) = (open + 2, 1_usize);
    while depth > 0 {
        let (before, found) = rest.split_at(memchr::memchr3(open, close, b'\\', rest)?);
        // `before` begins outside any string and has no escape, so each of its quotes opens or closes one.
        rest = match found.split_first()? {
            (&bracket, after) if bracket != b'\\' && has_even_quotes(before) => {
                depth = if bracket == open { depth + 1 } else { depth - 1 };
                after
            }
            _ => after_string(found)?,
        };
    }
    Some(rest)
}

fn has_even_quotes(bytes: &[u8]) -> bool {
    // A count that wraps as a byte compiles to vector instructions.
    bytes.iter().fold(0_u8, |count, &byte| count.wrapping_sub(u8::from(byte == b'"'))) % 2 == 0
}

/// What follows the string that `rest` begins in.
fn after_string(mut rest: &[u8]) -> Option<&[u8]> {
    loop {
        rest = match after_plain(rest) {
            [b'"', after @ ..] => return Some(after),
            [b'\\', _, after @ ..] | [_, after @ ..] => after,
            [] => return None,
        };
    }
}
