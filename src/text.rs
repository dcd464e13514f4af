//! Text from peers, made safe to print and to keep.

/// Makes a peer's text safe for a terminal or a log line: nothing in it moves the cursor or reorders text.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// [`printable`], cut to a length that is safe to keep.
pub fn excerpt(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => printable(&text[..end]) + "…",
        None => printable(text),
    }
}

pub fn joined_by(items: impl IntoIterator<Item = impl std::fmt::Display>, separator: &str) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(separator)
}

/// "1 link", "2 links".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peers_text_cannot_steer_a_terminal() {
        assert_eq!(printable("é\x1b[2J\nx\u{202e}"), "é\\u{1b}[2J\\nx\\u{202e}");
        assert_eq!(excerpt("ééééé", 3), "ééé…");
    }
}
