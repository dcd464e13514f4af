//! Changes to the file that keep everything else in it, comments included.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use toml_edit::{Array, DocumentMut, InlineTable, Item, Key, RawString, Table, Value};

use super::diagnostic::syntax_error;
use super::links::{Invitations, unknown_table};
use super::{Admitted, Config, ConfigError, Name, ValueError, access, load};
use crate::files;

/// One more entry in one of the file's lists.
#[derive(Clone, Debug)]
pub enum Edit {
    RevokeId(String),
    RevokeUser { controller: Name, user: String },
    Admit { controller: Name, fingerprint: String, claims: Admitted },
}

#[derive(Debug, thiserror::Error)]
pub enum EditError {
    #[error(transparent)]
    Invalid(#[from] ConfigError),
    /// The edit makes no sense for this file.
    #[error(transparent)]
    Refused(#[from] ValueError),
    #[error("cannot edit {}: {cause}; use --print, and make the change where the file comes from", path.display())]
    Unwritable { path: PathBuf, cause: io::Error },
}

#[derive(Debug)]
pub struct Outcome {
    /// The configuration, or its `access_file`.
    pub file: PathBuf,
    /// For each edit, whether the file lacked it.
    pub is_new: Vec<bool>,
    /// The keys that change, as they become, in TOML.
    pub snippet: String,
    text: String,
}

/// Writes all of the edits or none, to the configuration at `path` or to its `access_file`.
pub fn apply(edits: &[Edit], path: &Path) -> Result<Outcome, EditError> {
    let file = load::load(path)?.access_file.unwrap_or_else(|| path.to_owned());
    let unwritable = |cause| EditError::Unwritable { path: file.clone(), cause };
    let _lock = lock(&file).map_err(unwritable)?;
    let outcome = preview(edits, path)?;
    if outcome.is_new.contains(&true) {
        let mode = writable_mode(&outcome.file).map_err(unwritable)?;
        files::replace(&outcome.file, outcome.text.as_bytes(), mode).map_err(unwritable)?;
    }
    Ok(outcome)
}

/// What [`apply`] would do.
pub fn preview(edits: &[Edit], path: &Path) -> Result<Outcome, EditError> {
    let main_text = load::read(path)?;
    let mut main = load::parse_main_file(&main_text, path, Invitations::Required)?;
    let (file, mut text) = match &main.access_file {
        Some(file) => (file.clone(), access::read(file)?),
        None => (path.to_owned(), main_text),
    };
    // A revocation that only the main file has is written again, because its template may lose it.
    let whole = main.clone();
    main.revoked_ids = Default::default();
    main.controllers.values_mut().for_each(|controller| Arc::make_mut(controller).revoked_users.clear());
    let load = |base: &Config, text: &str| match base.access_file {
        Some(_) => access::merge(base.clone(), text, &file),
        None => load::parse(text, path),
    };
    let (mut is_new, mut snippets) = (Vec::new(), BTreeMap::new());
    for edit in edits {
        let base = if matches!(edit, Edit::Admit { .. }) { &whole } else { &main };
        let is_in = edit.is_in(&load(base, &text)?)?;
        is_new.push(!is_in);
        if !is_in {
            let ((controller, key, _), edited) = (edit.entry(), edit.edited(&text, &file)?);
            snippets.insert((controller, key), edited.snippet);
            text = edited.file;
        }
    }
    load(&whole, &text)?;
    Ok(Outcome { file, is_new, snippet: snippets.into_values().collect(), text })
}

impl Edit {
    /// Who it is about.
    pub fn subject(&self) -> String {
        match self {
            Self::RevokeId(id) | Self::Admit { fingerprint: id, .. } => id.clone(),
            Self::RevokeUser { controller, user } => format!("{user} on {controller}"),
        }
    }

    fn edited(&self, original: &str, path: &Path) -> Result<Edited, EditError> {
        let parse =
            |text: &str| text.parse::<DocumentMut>().map_err(|error| syntax_error(path, text, &error));
        let (controller, key, entry) = self.entry();
        let mut document = parse(files::without_bom(original))?;
        if controller.is_none() && document.get_values().is_empty() {
            document = parse(&with_first_key(&document.to_string(), key))?;
        }
        let list = match controller {
            Some(name) => &mut controller_table(&mut document, name)[key],
            None => &mut document[key],
        };
        append(list, entry);
        let snippet = snippet(controller, key, list);

        let mut file = document.to_string();
        if original.contains("\r\n") {
            file = file.replace("\r\n", "\n").replace('\n', "\r\n");
        }
        if original.starts_with(files::BOM) {
            file.insert_str(0, files::BOM);
        }
        Ok(Edited { file, snippet })
    }

    fn is_in(&self, config: &Config) -> Result<bool, ValueError> {
        let find = |name: &Name| {
            let controller = config.controllers.get(name);
            controller.ok_or_else(|| unknown_table("controllers", name, config.controllers.keys()))
        };
        match self {
            Self::RevokeId(id) => Ok(config.revoked_ids.contains(id)),
            Self::RevokeUser { controller, user } => Ok(find(controller)?.revoked_users.contains(user)),
            Self::Admit { controller, fingerprint, claims } => {
                let controller = find(controller)?;
                let earlier = controller.admitted.get(fingerprint);
                let (obstacle, key) = if config.revoked_ids.contains(fingerprint) {
                    ("this fingerprint is revoked", "revoked_ids")
                } else if controller.revoked_users.contains(&claims.user) {
                    ("this macaroon's user is revoked", "revoked_users")
                } else if earlier.is_some_and(|earlier| !earlier.has_claims_of(claims)) {
                    ("this fingerprint is already admitted with other claims", "admitted")
                } else if claims.label.is_some()
                    && earlier.is_some_and(|earlier| earlier.label != claims.label)
                {
                    ("this fingerprint is already admitted, without this label", "admitted")
                } else {
                    return Ok(earlier.is_some());
                };
                Err(ValueError::new(obstacle, format!("remove it from `{key}` first")))
            }
        }
    }

    fn entry(&self) -> (Option<&Name>, &'static str, Value) {
        match self {
            Self::RevokeId(id) => (None, "revoked_ids", id.into()),
            Self::RevokeUser { controller, user } => (Some(controller), "revoked_users", user.into()),
            Self::Admit { controller, fingerprint, claims } => {
                let mut entry = InlineTable::from_iter([
                    ("fingerprint", fingerprint.clone()),
                    ("model", claims.model.to_string()),
                    ("offer", claims.offer.to_string()),
                    ("user", claims.user.clone()),
                ]);
                entry.extend(claims.label.iter().map(|label| ("label", label.as_str())));
                (Some(controller), "admitted", entry.into())
            }
        }
    }
}

struct Edited {
    file: String,
    snippet: String,
}

/// An access file has no table for a controller until it needs one.
fn controller_table<'d>(document: &'d mut DocumentMut, name: &str) -> &'d mut Item {
    let mut implicit = Table::new();
    implicit.set_implicit(true);
    let controllers = document.entry("controllers").or_insert(Item::Table(implicit));
    if let Some(controllers) = controllers.as_table_mut() {
        controllers.entry(name).or_insert_with(toml_edit::table);
    }
    &mut controllers[name]
}

/// Keeps other edits out until dropped. It is on the directory, because an edit replaces the file.
pub fn lock(path: &Path) -> io::Result<File> {
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let directory = File::open(files::folder_of(&path))?;
    directory.lock()?;
    Ok(directory)
}

/// Adds tables at the end, with the file's own line ends. Every byte before them stays.
pub fn add_tables(path: &Path, tables: &str) -> anyhow::Result<()> {
    use anyhow::Context;
    let unwritable = || format!("cannot edit {}", path.display());
    let _lock = lock(path).with_context(unwritable)?;
    let mut text = load::read(path)?;
    let line_end = if text.contains("\r\n") { "\r\n" } else { "\n" };
    if !text.ends_with('\n') {
        text += line_end;
    }
    text += &tables.replace('\n', line_end);
    load::parse_with(&text, path, Invitations::MayBeMissing)
        .context("nothing was written, because the result would not be valid")?;
    writable_mode(path).and_then(|mode| files::replace(path, text.as_bytes(), mode)).with_context(unwritable)
}

/// Replacing a file ignores its own permissions, but whoever made it read-only meant it.
fn writable_mode(path: &Path) -> io::Result<u32> {
    let permissions = File::options().write(true).open(path)?.metadata()?.permissions();
    if permissions.readonly() {
        return Err(io::Error::other("the file is read-only"));
    }
    Ok(permissions.mode() & 0o7777)
}

/// Puts a file's first top-level key below its opening comment, which the library would push down.
fn with_first_key(text: &str, key: &str) -> String {
    let opening: Vec<&str> =
        text.split_inclusive('\n').take_while(|line| !line.trim().starts_with('[')).collect();
    let lines = opening.iter().rposition(|line| line.trim().is_empty()).map_or(0, |blank| blank + 1);
    let (above, below) = text.split_at(opening[..lines].concat().len());
    format!("{above}{key} = []\n\n{below}")
}

fn append(list: &mut Item, entry: Value) {
    match (&mut *list, entry) {
        (Item::ArrayOfTables(tables), Value::InlineTable(entry)) => tables.push(entry.into_table()),
        (Item::Value(Value::Array(array)), entry) => push_in_style(array, entry),
        (_, entry) => {
            let mut array = Array::new();
            if let Ok(lone) = std::mem::take(list).into_value() {
                *array.decor_mut() = lone.decor().clone();
                array.push(lone.decorated("", ""));
            }
            push_in_style(&mut array, entry);
            *list = toml_edit::value(array);
        }
    }
}

/// A list with one entry a line stays so, and the comment on its last line stays with that line.
fn push_in_style(array: &mut Array, entry: Value) {
    let raw = |raw: Option<&RawString>| raw.and_then(RawString::as_str).unwrap_or_default().to_owned();
    let (mut prefix, mut tail) = (String::new(), raw(Some(array.trailing())));
    if let Some(last) = array.iter_mut().last() {
        prefix = raw(last.decor().prefix());
        tail.insert_str(0, &raw(last.decor().suffix()));
        last.decor_mut().set_suffix("");
    }
    if !prefix.contains('\n') && !tail.contains('\n') && !entry.is_inline_table() {
        array.push(entry);
        return array.set_trailing(tail);
    }
    let indent = prefix.rsplit_once('\n').map_or("  ", |(_, indent)| indent);
    let (comments, closing_indent) = tail.rsplit_once('\n').unwrap_or_default();
    array.push_formatted(entry.decorated(format!("{comments}\n{indent}"), ""));
    array.set_trailing_comma(true);
    array.set_trailing(format!("\n{closing_indent}"));
}

fn snippet(controller: Option<&Name>, key: &str, list: &Item) -> String {
    let place = match controller {
        Some(name) => format!("[controllers.{}]", Key::new(&**name)),
        None => "# Above the first table:".to_owned(),
    };
    let mut list = list.clone();
    list.make_value();
    format!("{place}\n{key} = {}\n", list.to_string().trim())
}

#[cfg(test)]
mod tests;
