//! `issued_dir`: one file for each credential that a command issued, so that merging is copying.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::VERSION;
use super::record::Record;
use crate::{config, files};

const MAX_WARNINGS: usize = 20;

#[derive(Clone, Default)]
pub struct Contents {
    pub records: Vec<Record>,
    /// Each names a file that was left out.
    pub warnings: Vec<String>,
}

pub fn path(dir: &Path, id: &str) -> PathBuf {
    dir.join(format!("{id}.json"))
}

pub fn write(dir: &Path, record: &Record) -> io::Result<()> {
    let mut file = serde_json::to_value(record)?;
    if let Value::Object(fields) = &mut file {
        fields.retain(|_, value| !value.is_null());
        fields.insert("version".into(), VERSION.into());
    }
    fs::create_dir_all(dir)?;
    files::replace(&path(dir, &record.id), format!("{file:#}\n").as_bytes(), files::PUBLIC)
}

pub fn read(dir: &Path) -> Contents {
    let mut contents = Contents::default();
    let entries = match fs::read_dir(dir) {
        Ok(entries) => entries,
        Err(error) if error.kind() == ErrorKind::NotFound => return contents,
        Err(error) => {
            contents.warnings.push(format!("cannot read {}: {error}; check issued_dir", dir.display()));
            return contents;
        }
    };
    for entry in entries.flatten() {
        let name = entry.file_name();
        let name = name.as_encoded_bytes();
        // Hidden files are those of editors, of macOS, and of a write in progress.
        if name.starts_with(b".") || !name.ends_with(b".json") {
            continue;
        }
        match read_record(&entry.path()) {
            Ok(record) => contents.records.extend(record),
            Err(warning) => contents.warnings.push(warning),
        }
    }
    contents.warnings.sort();
    if let Some(more @ 1..) = contents.warnings.len().checked_sub(MAX_WARNINGS) {
        contents.warnings.truncate(MAX_WARNINGS);
        contents.warnings.push(format!("{more} more files in {} cannot be read", dir.display()));
    }
    contents
}

fn read_record(path: &Path) -> Result<Option<Record>, String> {
    let Some(record) = files::read_versioned::<Record>(path, VERSION)? else { return Ok(None) };
    // Revoking anything else would report success and shut nobody out.
    let id = config::parse_fingerprint(record.id.trim())
        .map_err(|_| format!("{} has no valid id; restore or delete it", path.display()))?;
    Ok(Some(Record { id, ..record }))
}
