//! Text files as editors save them.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use toml_edit::TomlError;

use super::{ConfigError, Diagnostic, ValueError};

pub const BOM: &str = "\u{feff}";
const MAX_BYTES: u64 = 64 << 20;

pub fn read(path: &Path) -> Result<String, ValueError> {
    let shown = path.display();
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)).map_err(|error| {
        let remedy = match error.kind() {
            ErrorKind::PermissionDenied => "let the user that runs cmr-gateway read it",
            _ => "name a file; a relative path starts at the configuration's directory",
        };
        ValueError::new(format!("cannot read {shown}: {error}"), remedy)
    })?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(ValueError::new(
            format!("{shown} is larger than 64 MiB"),
            "check that it is the right file",
        ));
    }
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return Err(ValueError::new(format!("{shown} is saved as UTF-16"), "save it as UTF-8"));
    }
    String::from_utf8(bytes).map_err(|error| {
        let line = line_of(error.as_bytes(), error.utf8_error().valid_up_to());
        ValueError::new(format!("line {line} of {shown} is not UTF-8 text"), "save it as text, in UTF-8")
    })
}

pub fn without_bom(text: &str) -> &str {
    text.trim_start_matches(BOM)
}

pub fn line_of(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|&&byte| byte == b'\n').count()
}

/// Gives the place of a syntax error but, unlike the parser's own report, not the line's text.
pub fn syntax_error(path: &Path, text: &str, error: &TomlError) -> ConfigError {
    let line = error.span().map(|span| line_of(text.as_bytes(), span.start));
    let source = line.and_then(|line| text.split('\n').nth(line - 1)).unwrap_or_default();
    let remedy = if source.contains(['“', '”', '‘', '’']) {
        "replace the curly quotes with straight ones"
    } else if source.contains(['\u{a0}', '\u{200b}', '\u{feff}']) {
        "retype the line: it holds a no-break or zero-width space"
    } else if source.trim_end().contains(['\r', '\0']) {
        "save the file as UTF-8 with LF or CRLF line ends"
    } else if error.message().contains("duplicate") {
        "keep one of the two"
    } else {
        "write `key = value` or `[table]`, with text in quotes and lists in brackets"
    };
    let error = ValueError::new(format!("not valid TOML: {}", error.message().trim()), remedy);
    ConfigError { problems: vec![Diagnostic::in_file(path, line, "", error)] }
}
