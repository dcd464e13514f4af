//! What the commands that issue a credential have in common.

use std::io::{self, Write};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, bail};

use super::Usage;
use crate::access::Author;
use crate::clock::unix_seconds;
use crate::cluster_state::Snapshot;
use crate::config::Location;
use crate::credentials::{Record, issued};
use crate::files;
use crate::keys::LabelledClaims;

/// The claims of a token that is issued now.
pub fn describe<C>(claims: C, label: Option<String>) -> LabelledClaims<C> {
    LabelledClaims { claims, label, issued: Some(unix_seconds(SystemTime::now())), is_own: false }
}

/// For what must go ahead without its record: an admin token, which an outage calls for, and what is in use already.
pub async fn record(location: &Location, record: Record) {
    if let Err(error) = try_record(location, record).await {
        note!("warning: {error}; note the id");
    }
}

/// Fails only with a cluster's state, since `issued_dir` may be read-only by design.
async fn try_record(location: &Location, record: Record) -> anyhow::Result<()> {
    let issued = record.issued.or(Some(unix_seconds(SystemTime::now())));
    let record = Record { issued, issuer: Some(Author::now().by), ..record };
    let (id, dir) = (record.id.clone(), location.issued_dir.display());
    if let Some(state) = &location.kubernetes_state {
        if let Err(error) = Snapshot::record(state, record).await {
            bail!("cannot record {id} in {state}: {error}");
        }
    } else if let Err(error) = issued::write(&location.issued_dir, &record) {
        note!("warning: cannot record {id} in {dir}: {error}; note the id, and check issued_dir");
    }
    Ok(())
}

/// The record comes first, so that a command that is killed leaves no credential that is in no list.
pub async fn record_and_write(
    location: &Location,
    new: Record,
    path: &Path,
    text: &str,
    may_replace: bool,
) -> anyhow::Result<()> {
    // A record in a cluster cannot be taken back, so the usual mistakes are found first.
    if location.kubernetes_state.is_some() && !is_stdout(path) {
        if !may_replace && path.symlink_metadata().is_ok() {
            bail!(exists(path));
        }
        tempfile::tempfile_in(files::folder_of(path))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let record_path = issued::path(&location.issued_dir, &new.id);
    try_record(location, new).await.context("nothing was issued, because it would be in no list")?;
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
        bail!(exists(path));
    }
    written.with_context(|| format!("cannot write {}", path.display()))
}

fn exists(path: &Path) -> Usage {
    Usage(format!("{} exists; choose another --output, or replace it with --force", path.display()))
}

/// Goes to standard error if the file of `--output` has standard output.
pub fn report(output: &Path, text: &str) {
    if is_stdout(output) { note!("{text}") } else { say!("{text}") }
}
