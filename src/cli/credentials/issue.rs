//! What the commands that issue a credential have in common.

use std::io::{self, Write};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, bail};

use crate::cli::Usage;
use crate::clock::unix_seconds;
use crate::config::Config;
use crate::credentials::{Record, issued};
use crate::files;
use crate::keys::Described;

/// The claims of a token that is issued now.
pub fn describe<C>(claims: C, label: Option<String>) -> Described<C> {
    Described { claims, label, issued: Some(unix_seconds(SystemTime::now())) }
}

/// The credential works without its record, so a failure is only a warning.
pub fn record(config: &Config, record: Record) {
    let record = Record { issued: record.issued.or(Some(unix_seconds(SystemTime::now()))), ..record };
    if let Err(error) = issued::write(&config.issued_dir, &record) {
        let (id, dir) = (record.id, config.issued_dir.display());
        eprintln!("warning: cannot record {id} in {dir}: {error}; note the id, and check issued_dir");
    }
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
    if is_stdout(output) { eprintln!("{text}") } else { println!("{text}") }
}
