//! Changes to the file that keep everything else in it, comments included.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use toml_edit::{Array, DocumentMut, Item, Key, RawString, Table, TableLike, Value};

use super::diagnostic::syntax_error;
use super::links::Invitations;
use super::{ConfigError, ValueError, access_file, load};
use crate::files;

/// The configuration or its access file, with changes to its lists that are not saved yet.
pub struct Draft {
    pub path: PathBuf,
    document: DocumentMut,
    has_crlf: bool,
    /// The lists that have changed, by their controller and key.
    changed: BTreeSet<(Option<String>, &'static str)>,
}

impl Draft {
    pub fn open(path: &Path) -> Result<Self, ConfigError> {
        let text = access_file::read(path)?;
        let document = text.parse().map_err(|error| syntax_error(path, &text, &error))?;
        Ok(Self {
            path: path.to_owned(),
            document,
            has_crlf: text.contains("\r\n"),
            changed: BTreeSet::new(),
        })
    }

    /// `controller` is `None` for a top-level list.
    pub fn append(
        &mut self,
        controller: Option<&str>,
        key: &'static str,
        entry: impl Into<Value>,
    ) -> Result<(), ValueError> {
        if controller.is_none() && self.document.get_values().is_empty() {
            let text = with_first_key(&self.document.to_string(), key);
            self.document = text.parse().unwrap_or_else(|_| self.document.clone());
        }
        let no_table =
            || ValueError::new("`controllers` is not a table of tables", "run `cmr-gateway check`");
        let table = table_of(&mut self.document, controller).ok_or_else(no_table)?;
        append(table.entry(key).or_insert_with(|| toml_edit::value(Array::new())), entry.into());
        self.changed.insert((controller.map(str::to_owned), key));
        Ok(())
    }

    /// Takes the chosen texts out of a list, and returns whether there were any.
    pub fn remove(
        &mut self,
        controller: Option<&str>,
        key: &'static str,
        is_chosen: impl Fn(&str) -> bool,
    ) -> bool {
        let is_chosen = |value: &Value| value.as_str().is_some_and(|text| is_chosen(text.trim()));
        let has_any = match list_of(&self.document, controller, key).and_then(Item::as_value) {
            Some(Value::Array(array)) => array.iter().any(is_chosen),
            lone => lone.is_some_and(is_chosen),
        };
        if !has_any {
            return false;
        }
        match table_of(&mut self.document, controller).and_then(|table| table.get_mut(key)) {
            Some(Item::Value(Value::Array(array))) => remove_with_comments(array, is_chosen),
            lone => lone.into_iter().for_each(|lone| *lone = toml_edit::value(Array::new())),
        }
        self.changed.insert((controller.map(str::to_owned), key));
        true
    }

    pub fn is_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    /// The keys that change, as they become, in TOML.
    pub fn snippet(&self) -> String {
        let mut text = String::new();
        let mut last_place = None;
        for (controller, key) in &self.changed {
            if last_place.replace(controller) != Some(controller) {
                let table = controller.as_ref().map(|name| format!("[controllers.{}]\n", Key::new(name)));
                text += table.as_deref().unwrap_or("# Above the first table:\n");
            }
            let mut list = list_of(&self.document, controller.as_deref(), key).cloned().unwrap_or_default();
            list.make_value();
            text += &format!("{key} = {}\n", list.to_string().trim());
        }
        text
    }

    pub fn check_writable(&self) -> io::Result<()> {
        writable_mode(&self.path).map(drop)
    }

    /// Hold the [`lock`] from before [`Draft::open`].
    pub fn save(&self) -> io::Result<()> {
        let mut text = self.document.to_string();
        if self.has_crlf {
            text = text.replace("\r\n", "\n").replace('\n', "\r\n");
        }
        files::replace(&self.path, text.as_bytes(), writable_mode(&self.path)?)
    }
}

fn list_of<'d>(document: &'d DocumentMut, controller: Option<&str>, key: &str) -> Option<&'d Item> {
    controller.map_or(Some(document.as_item()), |name| document.get("controllers")?.get(name))?.get(key)
}

/// An access file has no table for a controller until it needs one.
fn table_of<'d>(document: &'d mut DocumentMut, controller: Option<&str>) -> Option<&'d mut dyn TableLike> {
    let Some(name) = controller else { return Some(document.as_table_mut()) };
    let mut implicit = Table::new();
    implicit.set_implicit(true);
    let controllers = document.entry("controllers").or_insert(Item::Table(implicit));
    let new = if controllers.is_table() {
        toml_edit::table()
    } else {
        toml_edit::value(toml_edit::InlineTable::new())
    };
    controllers.as_table_like_mut()?.entry(name).or_insert(new).as_table_like_mut()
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
    let (mut prefix, mut tail) = (String::new(), raw(Some(array.trailing())));
    if let Some(last) = array.len().checked_sub(1).and_then(|last| array.get_mut(last)) {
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

/// A comment at the end of an entry's line is stored before the next entry, and must go or stay with its own.
fn remove_with_comments(array: &mut Array, is_chosen: impl Fn(&Value) -> bool) {
    let chosen: Vec<usize> =
        (0..array.len()).filter(|&index| array.get(index).is_some_and(&is_chosen)).collect();
    for index in chosen.into_iter().rev() {
        let before = raw(array.remove(index).decor().prefix());
        match array.get_mut(index) {
            Some(next) => next.decor_mut().set_prefix(before),
            None => array.set_trailing(
                before.rsplit_once('\n').map_or(String::new(), |(line, _)| format!("{line}\n")),
            ),
        }
    }
}

fn raw(text: Option<&RawString>) -> String {
    text.and_then(RawString::as_str).unwrap_or_default().to_owned()
}
