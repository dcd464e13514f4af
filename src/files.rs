//! Writing files so that a crash or a concurrent reader never sees half of one.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use tempfile::NamedTempFile;

pub const PRIVATE: u32 = 0o600;
pub const PUBLIC: u32 = 0o644;

/// Writes a file that must not exist yet; otherwise fails with [`io::ErrorKind::AlreadyExists`].
pub fn create(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    staged(path, contents, mode)?.persist_noclobber(path)?;
    File::open(folder_of(path))?.sync_all()
}

/// [`create`], for a file that the folder's owner must be able to read even if root writes it.
pub fn create_for_folders_owner(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let staged = staged(path, contents, mode)?;
    give_to_owner_of(folder_of(path), &staged);
    staged.persist_noclobber(path)?;
    File::open(folder_of(path))?.sync_all()
}

/// Writes a file in place of any that exists. A symbolic link stays, and its target is replaced.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let staged = staged(&path, contents, mode)?;
    give_to_owner_of(&path, &staged);
    staged.persist(&path)?;
    File::open(folder_of(&path))?.sync_all()
}

/// A write by root must not lock the service's user out. Others cannot change owners, and need not.
fn give_to_owner_of(model: &Path, file: &NamedTempFile) {
    if let Ok(model) = fs::metadata(model) {
        let _ = fchown(file.as_file(), Some(model.uid()), Some(model.gid()));
    }
}

fn staged(path: &Path, contents: &[u8], mode: u32) -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::new_in(folder_of(path))?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    Ok(file)
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn create_never_overwrites_and_replace_keeps_links() {
        let dir = tempfile::tempdir().unwrap();
        let (file, link) = (dir.path().join("file"), dir.path().join("link"));
        create(&file, b"one", PRIVATE).unwrap();
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, PRIVATE);
        assert_eq!(create(&file, b"two", PRIVATE).unwrap_err().kind(), io::ErrorKind::AlreadyExists);

        std::os::unix::fs::symlink(&file, &link).unwrap();
        replace(&link, b"three", PUBLIC).unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read(&file).unwrap(), b"three");
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 2);
    }
}
