//! What is wrong with a configuration, where, and what to do about it.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use toml_edit::TomlError;

use crate::files;
use crate::text::printable;

/// Every mistake in a configuration file, in the order of its lines.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct ConfigError {
    pub problems: Vec<Diagnostic>,
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.problems.len() {
            1 => write!(f, "the configuration has 1 mistake")?,
            count => write!(f, "the configuration has {count} mistakes")?,
        }
        self.problems.iter().try_for_each(|diagnostic| write!(f, "\n{diagnostic}"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Diagnostic {
    pub file: PathBuf,
    pub line: Option<usize>,
    /// The whole dotted key, or empty if the problem is the file's.
    pub key: String,
    pub message: String,
    pub remedy: String,
}

impl Diagnostic {
    pub fn in_file(file: &Path, line: Option<usize>, key: &str, error: ValueError) -> Self {
        let (key, message, remedy) = (printable(key), printable(&error.message), printable(&error.remedy));
        Self { file: file.to_owned(), line, key, message, remedy }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.file.display())?;
        if let Some(line) = self.line {
            write!(f, ":{line}")?;
        }
        if !self.key.is_empty() {
            write!(f, ": {}", self.key)?;
        }
        write!(f, ": {}; {}", self.message, self.remedy)
    }
}

/// A problem that does not know its place yet. It never quotes unparsed text, which may be a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}; {remedy}")]
pub struct ValueError {
    pub message: String,
    pub remedy: String,
}

impl ValueError {
    pub fn new(message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { message: message.into(), remedy: remedy.into() }
    }
}

/// Gives the line's number but, unlike the parser's own report, not its text, which may be a secret.
pub(super) fn syntax_error(path: &Path, text: &str, error: &TomlError) -> ConfigError {
    let line = error.span().map(|span| files::line_of(text.as_bytes(), span.start));
    let remedy =
        "write each `key = value` or `[table]` once, on its own line, with plain spaces and no curly quotes";
    let error = ValueError::new(format!("not valid TOML: {}", error.message().trim()), remedy);
    ConfigError { problems: vec![Diagnostic::in_file(path, line, "", error)] }
}

/// The word among `known` of which `written` is most likely a misspelling.
pub(super) fn closest<'a>(written: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let written = written.to_lowercase().replace('-', "_");
    let likeness = |word: &str| {
        let word = word.to_lowercase().replace('-', "_");
        let is_near = strsim::damerau_levenshtein(&written, &word) <= word.len().div_ceil(4);
        let score = strsim::jaro_winkler(&written, &word);
        (is_near || score > 0.88).then_some(score)
    };
    let scored = known.into_iter().filter_map(|word| Some((likeness(word)?, word)));
    scored.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, word)| word)
}

/// The remedy for a word that is not among `known`.
pub(super) fn suggest(written: &str, known: &[&str]) -> String {
    match closest(written, known.iter().copied()) {
        Some(word) => format!("did you mean `{word}`?"),
        None => format!("use one of: {}", known.join(", ")),
    }
}
