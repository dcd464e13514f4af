//! The versioned JSON of the files in `issued_dir` and `state_dir`.

use std::io::ErrorKind;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::files;

/// Raised only for a change that older releases cannot ignore; they skip fields that they do not know.
pub(super) const VERSION: u64 = 1;

#[derive(Deserialize)]
struct Versioned {
    version: u64,
}

/// `None` if there is no such file. An error names the file.
pub(super) fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, String> {
    let text = match files::read_text(path) {
        Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        text => text.map_err(|error| error.to_string())?,
    };
    // The parser's own message may quote a secret that was put here by mistake.
    let damaged = |error: serde_json::Error| {
        format!("{} is damaged at its line {}; restore or delete it", path.display(), error.line())
    };
    if serde_json::from_str::<Versioned>(&text).map_err(damaged)?.version > VERSION {
        return Err(format!("{} is in a newer format; upgrade cmr-gateway", path.display()));
    }
    serde_json::from_str(&text).map(Some).map_err(damaged)
}
