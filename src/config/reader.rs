//! Walks a TOML document and collects every problem with its line and key.
//!
//! A method that returns `None` for something that is present has already reported why.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::ops::{Deref, Range, RangeInclusive};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ipnet::IpNet;
use toml_edit::{Document, Item, TableLike, Value};

use super::diagnostic::{closest, suggest};
use super::{Config, ConfigError, Diagnostic, Name, ValueError, values};
use crate::files;
use crate::net::Networks;
use crate::text::excerpt;

/// TOML gives a key to the table above it, so these go astray when added at the end of a file.
const TOP_LEVEL_KEYS: [&str; 7] =
    ["version", "keys_dir", "state_dir", "issued_dir", "access_file", "revoked_ids", "access_changes"];

pub struct Reader<'a> {
    path: &'a Path,
    line_ends: Vec<usize>,
    errors: RefCell<Vec<Diagnostic>>,
    warnings: RefCell<Vec<Diagnostic>>,
    files: RefCell<Vec<PathBuf>>,
}

impl<'a> Reader<'a> {
    pub fn new(path: &'a Path, text: &str) -> Self {
        Self {
            path,
            line_ends: memchr::memchr_iter(b'\n', text.as_bytes()).collect(),
            errors: RefCell::default(),
            warnings: RefCell::default(),
            files: RefCell::new(vec![path.to_owned()]),
        }
    }

    pub fn root(&'a self, document: &'a Document<&str>) -> Field<'a> {
        Field { reader: self, key: String::new(), line: None, node: Node::Table(document.as_table()) }
    }

    pub fn resolve(&self, relative: &str) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(relative)
    }

    pub fn finish(&self, config: Option<Config>) -> Result<Config, ConfigError> {
        let in_order = |problems: &RefCell<Vec<Diagnostic>>| {
            let mut problems = problems.take();
            problems.sort_by_key(|diagnostic| diagnostic.line);
            problems
        };
        let problems = in_order(&self.errors);
        let config = config.filter(|_| problems.is_empty()).ok_or(ConfigError { problems })?;
        let warnings = in_order(&self.warnings).iter().map(Diagnostic::to_string).collect();
        Ok(Config { files: self.files.take(), warnings, ..config })
    }

    pub fn line(&self, span: Option<Range<usize>>) -> Option<usize> {
        span.map(|span| 1 + self.line_ends.partition_point(|&end| end < span.start))
    }
}

/// Inline tables and `[tables]` are both `Table`.
#[derive(Clone, Copy)]
enum Node<'a> {
    Table(&'a dyn TableLike),
    Tables(&'a toml_edit::ArrayOfTables),
    Value(&'a Value),
}

impl<'a> Node<'a> {
    fn of_item(item: &'a Item) -> Option<Self> {
        match item {
            Item::None => None,
            Item::Table(table) => Some(Self::Table(table)),
            Item::ArrayOfTables(tables) => Some(Self::Tables(tables)),
            Item::Value(value) => Some(Self::of_value(value)),
        }
    }

    fn of_value(value: &'a Value) -> Self {
        value.as_inline_table().map_or(Self::Value(value), |table| Self::Table(table))
    }

    fn kind(self) -> &'static str {
        match self {
            Self::Table(_) | Self::Value(Value::InlineTable(_)) => "a table",
            Self::Tables(_) => "a list of tables",
            Self::Value(Value::Array(_)) => "a list",
            Self::Value(Value::String(_)) => "text",
            Self::Value(Value::Integer(_)) => "a whole number",
            Self::Value(Value::Float(_)) => "a fraction",
            Self::Value(Value::Boolean(_)) => "true or false",
            Self::Value(Value::Datetime(_)) => "a date",
        }
    }
}

/// A value and its place.
#[derive(Clone)]
pub struct Field<'a> {
    pub reader: &'a Reader<'a>,
    pub key: String,
    pub line: Option<usize>,
    node: Node<'a>,
}

impl<'a> Field<'a> {
    pub fn error(&self, message: impl Into<String>, remedy: impl Into<String>) {
        self.reader.errors.borrow_mut().push(self.diagnostic(ValueError::new(message, remedy)));
    }

    pub fn warn(&self, message: impl Into<String>, remedy: impl Into<String>) {
        self.reader.warnings.borrow_mut().push(self.diagnostic(ValueError::new(message, remedy)));
    }

    pub fn accept<T>(&self, result: Result<T, ValueError>) -> Option<T> {
        result.map_err(|error| self.error(error.message, error.remedy)).ok()
    }

    /// Text, without the spaces around it.
    pub fn text(&self) -> Option<&'a str> {
        match self.node {
            Node::Value(Value::String(text)) => Some(text.value().trim()),
            _ => self.expected("text", "write one value, in quotes"),
        }
    }

    pub fn parse<T>(&self, parse: impl FnOnce(&str) -> Result<T, ValueError>) -> Option<T> {
        self.accept(parse(self.text()?))
    }

    /// [`Self::parse`] for a value with a unit, where `parse` also judges a bare number.
    pub fn quantity<T>(&self, parse: impl FnOnce(&str) -> Result<T, ValueError>) -> Option<T> {
        match self.node {
            Node::Value(Value::Integer(number)) => self.accept(parse(&number.value().to_string())),
            _ => self.parse(parse),
        }
    }

    pub fn is_table(&self) -> bool {
        matches!(self.node, Node::Table(_))
    }

    pub fn boolean(&self) -> Option<bool> {
        match self.node {
            Node::Value(Value::Boolean(value)) => Some(*value.value()),
            _ => self.expected("true or false", "write it in lower case, without quotes"),
        }
    }

    pub fn integer(&self, range: RangeInclusive<i64>) -> Option<i64> {
        let Node::Value(Value::Integer(number)) = self.node else {
            return self.expected("a whole number", "write digits, without quotes");
        };
        let number = *number.value();
        if number < *range.start() {
            self.error(format!("{number} is too small"), format!("use {} or more", range.start()));
        } else if number > *range.end() {
            self.error(format!("{number} is too large"), format!("use {} or less", range.end()));
        }
        range.contains(&number).then_some(number)
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Option<T> {
        self.parse(|text| {
            let chosen = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
            let words: Vec<&str> = choices.iter().map(|&(word, _)| word).collect();
            chosen
                .map(|&(_, value)| value)
                .ok_or_else(|| ValueError::new("unknown value", suggest(text, &words)))
        })
    }

    pub fn path(&self) -> Option<PathBuf> {
        self.parse(|text| values::path(text).map(|path| self.reader.resolve(path)))
    }

    /// Warns if the CIDR has host bits set.
    pub fn network(&self) -> Option<IpNet> {
        let written = self.parse(values::network)?;
        let network = written.trunc();
        if network != written {
            self.warn(
                format!("{written} means the whole of {network}"),
                format!("write {network}, or {} for that address alone", written.addr()),
            );
        }
        Some(network)
    }

    pub fn networks(&self) -> Option<Networks> {
        self.each(Self::network).map(Networks)
    }

    /// The contents of the file that this names.
    pub fn file(&self) -> Option<String> {
        let path = self.path()?;
        let contents = self.accept(files::read_text(&path).map_err(|mut error| {
            if !path.is_file() && error.kind != ErrorKind::PermissionDenied {
                // The value may be a secret that was pasted in place of its file's name.
                error.message = "there is no such file".into();
                error.remedy = "name a file; a relative path starts at the configuration's directory";
            }
            ValueError::new(error.message, error.remedy)
        }))?;
        let mut files = self.reader.files.borrow_mut();
        if !files.contains(&path) {
            files.push(path);
        }
        Some(contents)
    }

    /// The items of a list. A lone value counts as a list of one.
    pub fn items(&self) -> Vec<Field<'a>> {
        let nodes: Vec<_> = match self.node {
            Node::Value(Value::Array(array)) => array.iter().map(|v| (v.span(), Node::of_value(v))).collect(),
            Node::Tables(tables) => tables.iter().map(|table| (table.span(), Node::Table(table))).collect(),
            _ => return vec![self.clone()],
        };
        let item = |(index, (span, node))| Field {
            reader: self.reader,
            key: format!("{}[{index}]", self.key),
            line: self.reader.line(span).or(self.line),
            node,
        };
        nodes.into_iter().enumerate().map(item).collect()
    }

    /// Reads every item, even after a bad one, and drops repeats.
    pub fn each<T: PartialEq>(&self, read: impl FnMut(&Field<'a>) -> Option<T>) -> Option<Vec<T>> {
        let items: Vec<Option<T>> = self.items().iter().map(read).collect();
        let mut distinct = Vec::new();
        for item in items {
            let item = item?;
            if !distinct.contains(&item) {
                distinct.push(item);
            }
        }
        Some(distinct)
    }

    pub fn list<T: PartialEq>(&self, parse: impl Fn(&str) -> Result<T, ValueError>) -> Option<Vec<T>> {
        self.each(|item| item.parse(&parse))
    }

    /// [`Self::list`] for one that may be long, and whose order does not matter.
    pub fn set<T: Ord>(&self, parse: impl Fn(&str) -> Result<T, ValueError>) -> Option<BTreeSet<T>> {
        let items: Vec<Option<T>> = self.items().iter().map(|item| item.parse(&parse)).collect();
        items.into_iter().collect()
    }

    /// This field, unless it is an empty list.
    pub fn not_empty(self, remedy: &str) -> Option<Self> {
        if self.items().is_empty() {
            self.error("the list is empty", remedy);
            return None;
        }
        Some(self)
    }

    /// Reads a table. Any key that `read` does not ask for is unknown.
    pub fn table<T>(&self, read: impl FnOnce(&Table<'a>) -> Option<T>) -> Option<T> {
        let table = Table {
            field: self.clone(),
            entries: self.entries()?,
            asked: RefCell::default(),
            missing: RefCell::default(),
            ignores_other_keys: Cell::new(false),
        };
        let result = read(&table);
        table.report_keys();
        result
    }

    /// The entries of a table whose keys are the operator's own names.
    pub fn names(&self) -> Vec<(Name, Field<'a>)> {
        let named =
            |(key, field): (&str, Field<'a>)| (field.accept(values::name(key)).unwrap_or(key.into()), field);
        self.entries().unwrap_or_default().into_iter().map(named).collect()
    }

    fn entries(&self) -> Option<Vec<(&'a str, Field<'a>)>> {
        let Node::Table(table) = self.node else {
            return self.expected("a table", "see docs/reference/configuration.md for its form");
        };
        let entry = |(key, item): (&'a str, &'a Item)| {
            let span = table.get_key_value(key).and_then(|(key, _)| key.span());
            let line = self.reader.line(span).or(self.line);
            Some((
                key,
                Field { reader: self.reader, key: self.key_of(key), line, node: Node::of_item(item)? },
            ))
        };
        Some(table.iter().filter_map(entry).collect())
    }

    fn key_of(&self, child: &str) -> String {
        let child = excerpt(child, 64);
        if self.key.is_empty() { child } else { format!("{}.{child}", self.key) }
    }

    fn expected<T>(&self, kind: &str, remedy: &str) -> Option<T> {
        self.error(format!("expected {kind}, found {}", self.node.kind()), remedy);
        None
    }

    fn diagnostic(&self, error: ValueError) -> Diagnostic {
        Diagnostic::in_file(self.reader.path, self.line, &self.key, error)
    }
}

pub struct Table<'a> {
    field: Field<'a>,
    entries: Vec<(&'a str, Field<'a>)>,
    asked: RefCell<Vec<&'static str>>,
    /// Each with an example of its value.
    missing: RefCell<Vec<(&'static str, &'static str)>>,
    ignores_other_keys: Cell<bool>,
}

impl<'a> Deref for Table<'a> {
    type Target = Field<'a>;

    fn deref(&self) -> &Field<'a> {
        &self.field
    }
}

impl<'a> Table<'a> {
    pub fn get(&self, key: &'static str) -> Option<Field<'a>> {
        let mut asked = self.asked.borrow_mut();
        if !asked.contains(&key) {
            asked.push(key);
        }
        self.entries.iter().find(|(name, _)| *name == key).map(|(_, field)| field.clone())
    }

    pub fn require(&self, key: &'static str, example: &'static str) -> Option<Field<'a>> {
        let field = self.get(key);
        if field.is_none() {
            self.missing.borrow_mut().push((key, example));
        }
        field
    }

    pub fn require_list(&self, key: &'static str, example: &'static str) -> Option<Field<'a>> {
        self.require(key, example)?.not_empty(&format!("give at least one, as in {example}"))
    }

    pub fn flag(&self, key: &'static str) -> bool {
        self.get(key).and_then(|field| field.boolean()).unwrap_or(false)
    }

    pub fn table<T>(&self, key: &'static str, read: impl FnOnce(&Table<'a>) -> Option<T>) -> Option<T> {
        self.get(key)?.table(read)
    }

    /// Reads the tables `[key.NAME]`. A name stays even if its table is bad, so that uses of it are not blamed.
    pub fn named<T>(
        &self,
        key: &'static str,
        mut read: impl FnMut(&Name, &Table<'a>) -> Option<T>,
    ) -> BTreeMap<Name, Option<T>> {
        let Some(tables) = self.get(key) else { return BTreeMap::new() };
        let (named, strays): (Vec<_>, Vec<_>) =
            tables.names().into_iter().partition(|(_, field)| !matches!(field.node, Node::Value(_)));
        if let Some((_, stray)) = strays.first() {
            stray.error("this key is in a table with no name", format!("put it under [{}.NAME]", tables.key));
        }
        named
            .into_iter()
            .map(|(name, field)| (name.clone(), field.table(|table| read(&name, table))))
            .collect()
    }

    pub fn ignore_other_keys(&self) {
        self.ignores_other_keys.set(true);
    }

    fn report_keys(&self) {
        if self.ignores_other_keys.get() {
            return;
        }
        let (asked, mut missing) = (self.asked.take(), self.missing.take());
        for (key, field) in self.entries.iter().filter(|(key, _)| !asked.contains(key)) {
            if TOP_LEVEL_KEYS.contains(key) {
                field.error("this key belongs to no table", "move it above the file's first [table]");
                continue;
            }
            // A misspelt required key is reported once, not also as missing.
            let meant = closest(key, asked.iter().copied());
            missing.retain(|&(required, _)| Some(required) != meant);
            field.error("unknown key", suggest(key, &asked));
        }
        for (key, example) in missing {
            let place = Field { key: self.key_of(key), ..self.field.clone() };
            place.error("this key is required", format!("add it, as in {key} = {example}"));
        }
    }
}

pub fn those_read<T>(tables: BTreeMap<Name, Option<T>>) -> BTreeMap<Name, Arc<T>> {
    tables.into_iter().filter_map(|(name, value)| Some((name, Arc::new(value?)))).collect()
}
