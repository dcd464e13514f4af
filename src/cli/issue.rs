//! What the commands that issue a credential have in common.

use std::io::{self, Write};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, bail};

use super::Usage;
use crate::access::Author;
use crate::clock::unix_seconds;
use crate::credentials::{Record, issued};
use crate::files;
use crate::keys::LabelledClaims;

/// The claims of a token that is issued now.
pub fn describe<C>(claims: C, label: Option<String>) -> LabelledClaims<C> {
    LabelledClaims { claims, label, issued: Some(unix_seconds(SystemTime::now())), is_own: false }
}

/// The credential works without its record, so a failure is only a warning.
pub fn record(issued_dir: &Path, record: Record) {
    let issued = record.issued.or(Some(unix_seconds(SystemTime::now())));
    let record = Record { issued, issuer: Some(Author::now().by), ..record };
    if let Err(error) = issued::write(issued_dir, &record) {
        let (id, dir) = (record.id, issued_dir.display());
        note!("warning: cannot record {id} in {dir}: {error}; note the id, and check issued_dir");
    }
}

/// The record comes first, so that a command that is killed leaves no credential that is in no list.
pub fn record_and_write(
    issued_dir: &Path,
    new: Record,
    path: &Path,
    text: &str,
    may_replace: bool,
) -> anyhow::Result<()> {
    let record_path = issued::path(issued_dir, &new.id);
    record(issued_dir, new);
    write_secret(path, text, may_replace).inspect_err(|_| {
        // Part of what went to standard output may have been read.
        if !is_stdout(path) {
            let _ = std::fs::remove_file(record_path);
        }
    })
}

pub fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}

/// Writes the file of `--output`.
pub fn write_secret(path: &Path, text: &str, may_replace: bool) -> anyhow::Result<()> {
    let written = match may_replace {
        _ if is_stdout(path) => io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()),
        true => files::replace(path, text.as_bytes(), files::PRIVATE),
        false => files::create(path, text.as_bytes(), files::PRIVATE),
    };
    if written.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists) {
        bail!(Usage(format!(
            "{} exists; choose another --output, or replace it with --force",
            path.display()
        )));
    }
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// Goes to standard error if the file of `--output` has standard output.
pub fn report(output: &Path, text: &str) {
    if is_stdout(output) { note!("{text}") } else { say!("{text}") }
}
