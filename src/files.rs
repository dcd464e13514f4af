//! Reading text files, and writing files so that a crash or a concurrent reader never sees half of one.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

pub const PRIVATE: u32 = 0o600;
pub const PUBLIC: u32 = 0o644;
/// The most that is read of a configuration, or of a file that it names.
const MAX_MIB: u64 = 64;
/// The most that is read of an offer file or a password.
const MAX_INPUT_MIB: u64 = 1;

#[derive(Debug, thiserror::Error)]
#[error("{message}; {remedy}")]
pub struct ReadError {
    pub kind: ErrorKind,
    pub message: String,
    pub remedy: &'static str,
}

/// The text of a UTF-8 file, without its byte order mark.
pub fn read_text(path: &Path) -> Result<String, ReadError> {
    read_utf8(File::open(path), path, MAX_MIB)
}

/// [`read_text`] for a small file on the command line, where `-` is standard input.
pub fn read_input(path: &Path) -> Result<String, ReadError> {
    match path.to_str() {
        Some("-") => read_utf8(Ok(io::stdin()), path, MAX_INPUT_MIB),
        _ => read_utf8(File::open(path), path, MAX_INPUT_MIB),
    }
}

/// One of the gateway's own JSON files, or `None` if there is none. An error names the file.
pub fn read_versioned<T: DeserializeOwned>(path: &Path, newest_version: u64) -> Result<Option<T>, String> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    let text = match read_text(path) {
        Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        text => text.map_err(|error| error.to_string())?,
    };
    // The parser's own message may quote a secret that was put here by mistake.
    let damaged = |error: serde_json::Error| {
        format!("{} is damaged at its line {}; restore or delete it", path.display(), error.line())
    };
    if serde_json::from_str::<Versioned>(&text).map_err(damaged)?.version > newest_version {
        return Err(format!("{} is in a newer format; upgrade cmr-gateway", path.display()));
    }
    serde_json::from_str(&text).map(Some).map_err(damaged)
}

fn read_utf8(source: io::Result<impl Read>, path: &Path, max_mib: u64) -> Result<String, ReadError> {
    let (shown, limit, mut bytes) = (path.display(), max_mib << 20, Vec::new());
    let size = source.and_then(|source| source.take(limit + 1).read_to_end(&mut bytes)).map_err(|error| {
        let remedy = match error.kind() {
            ErrorKind::PermissionDenied => "let the user that runs cmr-gateway read it",
            _ => "check the path",
        };
        ReadError { kind: error.kind(), message: format!("cannot read {shown}: {error}"), remedy }
    })?;
    let invalid = |message, remedy| ReadError { kind: ErrorKind::InvalidData, message, remedy };
    if size as u64 > limit {
        return Err(invalid(
            format!("{shown} is larger than {max_mib} MiB"),
            "check that it is the right file",
        ));
    }
    String::from_utf8(bytes).map(|text| text.trim_start_matches('\u{feff}').to_owned()).map_err(|error| {
        let line = line_of(error.as_bytes(), error.utf8_error().valid_up_to());
        invalid(
            format!("line {line} of {shown} is not UTF-8 text"),
            "save it as UTF-8, not UTF-16 or Latin-1",
        )
    })
}

pub fn line_of(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|&&byte| byte == b'\n').count()
}

/// Writes a file that must not exist yet; otherwise fails with [`ErrorKind::AlreadyExists`].
pub fn create(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    write(path, contents, mode, None, false)
}

pub fn create_for_folders_owner(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    create_for_owner_of(folder_of(path), path, contents, mode)
}

/// [`create`], for a file that the owner of `model` must be able to read even if root writes it.
pub fn create_for_owner_of(model: &Path, path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    write(path, contents, mode, Some(model), false)
}

/// Writes a file in place of any that exists. A symbolic link stays, and its target is replaced.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    write(&path, contents, mode, Some(&path), path.symlink_metadata().is_ok()).or_else(|error| {
        match error.kind() {
            ErrorKind::AlreadyExists => write(&path, contents, mode, Some(&path), true),
            _ => Err(error),
        }
    })
}

/// The file has no name until it is whole, so a process that is killed leaves no stray copy of a secret.
fn write(path: &Path, contents: &[u8], mode: u32, owner_of: Option<&Path>, replaces: bool) -> io::Result<()> {
    let folder = folder_of(path);
    let fill = |mut file: &File| {
        file.set_permissions(Permissions::from_mode(mode))?;
        // A write by root must not lock the service's user out. Others cannot change owners, and need not.
        if let Some(model) = owner_of.and_then(|model| model.metadata().ok()) {
            let _ = fchown(file, Some(model.uid()), Some(model.gid()));
        }
        file.write_all(contents).and_then(|()| file.sync_all())
    };
    let unnamed = rustix::fs::open(folder, OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC, Mode::RUSR);
    match unnamed.ok().filter(|_| Path::new("/proc/self/fd").is_dir()).map(File::from) {
        Some(file) => {
            fill(&file)?;
            let source = format!("/proc/self/fd/{}", file.as_raw_fd());
            let link = |to: &Path| Ok(rustix::fs::linkat(CWD, &source, CWD, to, AtFlags::SYMLINK_FOLLOW)?);
            if replaces {
                tempfile::Builder::new().make_in(folder, link)?.persist(path)?
            } else {
                link(path)?
            }
        }
        // NFS has no unnamed files.
        None => {
            let file = NamedTempFile::new_in(folder)?;
            fill(file.as_file())?;
            if replaces {
                file.persist(path)?
            } else {
                file.persist_noclobber(path)?
            };
        }
    }
    File::open(folder)?.sync_all()
}

/// What changes when a file is written or replaced.
pub type Stamp = Option<(u64, u64, i64, i64)>;

pub fn stamp(path: &Path) -> Stamp {
    path.metadata().ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_utf8_and_anything_else_gets_a_cause_and_a_remedy() {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, "\u{feff}café\r\n").unwrap();
        assert_eq!(read_text(file.path()).unwrap(), "café\r\n");
        assert_eq!(read_input(file.path()).unwrap(), "café\r\n");
        for (bytes, line) in [(&b"\xff\xfea\0"[..], 1), (b"\ncaf\xe9", 2)] {
            fs::write(&file, bytes).unwrap();
            let (error, path) = (read_text(file.path()).unwrap_err(), file.path().display());
            assert_eq!(error.message, format!("line {line} of {path} is not UTF-8 text"));
            assert!(error.remedy.starts_with("save it as UTF-8"));
        }
        assert_eq!(read_text(&file.path().with_extension("absent")).unwrap_err().kind, ErrorKind::NotFound);
    }

    #[test]
    fn create_never_overwrites_and_replace_keeps_links() {
        let dir = tempfile::tempdir().unwrap();
        let (file, link) = (dir.path().join("file"), dir.path().join("link"));
        create(&file, b"one", PRIVATE).unwrap();
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, PRIVATE);
        assert_eq!(create(&file, b"two", PRIVATE).unwrap_err().kind(), ErrorKind::AlreadyExists);

        std::os::unix::fs::symlink(&file, &link).unwrap();
        replace(&link, b"three", PUBLIC).unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read(&file).unwrap(), b"three");
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 2);
    }
}
