//! Finding single things in the file without loading it.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use toml_edit::Document;

use super::diagnostic::syntax_error;
use super::load::{read, read_admin, read_keys_dir};
use super::reader::Reader;
use super::sockets::Sockets;
use super::{ConfigError, Diagnostic, ValueError};
use crate::files;

const MOST_SKIPPED_LINES: usize = 20;

pub struct Location {
    pub admin_listen: SocketAddr,
    pub keys_dir: PathBuf,
}

/// Finds the running gateway even if its file is broken, which is when its status matters most.
pub fn locate(path: &Path) -> Result<Location, ConfigError> {
    let original = read(path)?;
    let mut lines: Vec<&str> = files::without_bom(&original).lines().collect();
    let mut problems = Vec::new();
    for _ in 0..=MOST_SKIPPED_LINES {
        let text = lines.join("\n");
        match Document::parse(text.as_str()) {
            Ok(document) => {
                let location = Reader::new(path, &text).root(&document).table(|root| {
                    let admin_listen = read_admin(root, &mut Sockets::default());
                    Some(Location { admin_listen, keys_dir: read_keys_dir(root) })
                });
                return location.ok_or(ConfigError { problems });
            }
            Err(error) => problems.extend(syntax_error(path, &text, &error).problems),
        }
        // An unclosed bracket is noticed further down, so a line that is already blank blames the one above.
        let noticed = problems.last().and_then(|diagnostic| diagnostic.line).unwrap_or(0);
        let Some(line) = lines.iter_mut().take(noticed).rfind(|line| !line.is_empty()) else { break };
        *line = "";
    }
    problems.truncate(1);
    Err(ConfigError { problems })
}

/// Finds the line of `key`, for an error that was found after loading.
pub fn problem_at(path: &Path, key: &[&str], error: ValueError) -> Diagnostic {
    let line = read(path).ok().and_then(|text| {
        let document = Document::parse(files::without_bom(&text)).ok()?;
        let (last, tables) = key.split_last()?;
        let table = tables.iter().try_fold(document.as_item(), |item, name| item.get(name))?;
        let span = table.as_table_like()?.get_key_value(last)?.0.span()?;
        Some(files::line_of(document.raw().as_bytes(), span.start))
    });
    Diagnostic::in_file(path, line, &key.join("."), error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_admin_listener_is_found_in_a_broken_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for broken in ["colour = 1", "[unfinished", "a = \"open", "[dns]\nservers = [\n  '::1',\n\n[health]"]
        {
            std::fs::write(&file, format!("[admin]\nlisten = '127.0.0.9:1'\n{broken}\n")).unwrap();
            assert_eq!(locate(file.path()).unwrap().admin_listen.to_string(), "127.0.0.9:1", "{broken}");
        }
    }
}
