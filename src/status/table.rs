//! Tables for people, and how they are written to a terminal. The page shows the same ones.

use std::fmt::Display;
use std::io::{self, Write};

use tabwriter::TabWriter;

use crate::controller::upstream::ProbeResult;
use crate::text::printable;

const PROBES_IN_TERMINAL: usize = 10;

/// Any text in it may be a peer's, so it is made printable when it is written.
#[derive(Default)]
pub struct Table {
    pub title: String,
    pub columns: Vec<&'static str>,
    pub rows: Vec<Vec<Cell>>,
    /// What to do about the rows, each perhaps with lines for the configuration.
    pub advice: Vec<(String, Option<String>)>,
}

pub enum Cell {
    Text(String),
    /// Something to copy, such as an address or an id.
    Code(String),
    State(State),
    History(Vec<ProbeResult>),
}

#[derive(Clone, Copy)]
pub struct State(pub &'static str, pub Tone);

#[derive(Clone, Copy, PartialEq)]
pub enum Tone {
    Good,
    Doubtful,
    Bad,
    Idle,
}

impl Table {
    /// One row for each item. `row` gives each cell with the heading of its column.
    pub fn new<T, const N: usize>(
        title: &str,
        items: impl IntoIterator<Item = T>,
        row: impl Fn(T) -> [(&'static str, Cell); N],
    ) -> Self {
        let mut table = Self { title: title.into(), ..Self::default() };
        for item in items {
            let (columns, cells) = row(item).into_iter().unzip();
            table.columns = columns;
            table.rows.push(cells);
        }
        table
    }

    pub fn with_advice(mut self, advice: impl IntoIterator<Item = (String, Option<String>)>) -> Self {
        self.advice.extend(advice);
        self
    }

    pub fn without_columns(mut self, headings: &[&str]) -> Self {
        while let Some(index) = self.columns.iter().position(|column| headings.contains(column)) {
            self.columns.remove(index);
            self.rows.iter_mut().for_each(|row| _ = row.remove(index));
        }
        self
    }

    /// A table with no rows is left out, and one with no title is not indented.
    pub fn write(&self, out: impl Write) -> io::Result<()> {
        if self.rows.is_empty() {
            return Ok(());
        }
        let mut out = TabWriter::new(out).padding(2);
        let indent = if self.title.is_empty() { "" } else { "  " };
        if !self.title.is_empty() {
            writeln!(out, "\n{}", printable(&self.title))?;
        }
        writeln!(out, "{indent}{}", self.columns.join("\t").to_uppercase())?;
        for row in &self.rows {
            writeln!(out, "{indent}{}", row.iter().map(Cell::plain).collect::<Vec<_>>().join("\t"))?;
        }
        for (text, snippet) in &self.advice {
            writeln!(out, "  * {}", printable(text))?;
            if let Some(snippet) = snippet {
                writeln!(out, "      {}", printable_lines(snippet, "\n      "))?;
            }
        }
        out.flush()
    }
}

impl Cell {
    fn plain(&self) -> String {
        let text = match self {
            Self::Text(text) | Self::Code(text) => printable(text),
            Self::State(State(word, _)) => (*word).into(),
            Self::History(probes) => {
                let recent = &probes[probes.len().saturating_sub(PROBES_IN_TERMINAL)..];
                recent.iter().map(|probe| if probe.failed_stage.is_some() { 'x' } else { '+' }).collect()
            }
        };
        if text.is_empty() { "-".into() } else { text }
    }
}

impl State {
    pub fn of_health(is_healthy: bool) -> Self {
        if is_healthy { Self("healthy", Tone::Good) } else { Self("unhealthy", Tone::Bad) }
    }
}

impl Tone {
    /// Its class in the page's style sheet.
    pub fn class(self) -> &'static str {
        match self {
            Self::Good => "good",
            Self::Doubtful => "doubtful",
            Self::Bad => "bad",
            Self::Idle => "idle",
        }
    }
}

pub fn text(value: impl Display) -> Cell {
    Cell::Text(value.to_string())
}

pub fn code(value: impl Display) -> Cell {
    Cell::Code(value.to_string())
}

/// Writes each as "KIND: message".
pub fn write_messages(mut out: impl Write, kind: &str, messages: &[String]) -> io::Result<()> {
    messages.iter().try_for_each(|message| writeln!(out, "{kind}: {}", printable_lines(message, "\n  ")))
}

pub fn printable_lines(text: &str, separator: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join(separator)
}

/// Also turns an `Option` into its text or nothing.
pub fn joined<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// "1 link", "2 links".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn milliseconds(value: Option<f64>) -> String {
    value.map(|ms| if ms < 10.0 { format!("{ms:.1} ms") } else { format!("{ms:.0} ms") }).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(table: Table) -> String {
        let mut out = Vec::new();
        table.write(&mut out).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn a_table_is_aligned_and_printable_and_an_empty_one_is_left_out() {
        let row = |name: &str| [("Name", text(name)), ("Open", text(1)), ("Why", text(""))];
        let table =
            Table::new("Things", ["a\tb", "c"], row).with_advice([("Add:".into(), Some("x\ny".into()))]);
        assert_eq!(
            written(table.without_columns(&["Open"])),
            "\nThings\n  NAME  WHY\n  a\\tb  -\n  c     -\n  * Add:\n      x\n      y\n"
        );
        assert_eq!(written(Table::new("", ["c"], row)), "NAME  OPEN  WHY\nc     1     -\n");
        assert_eq!(written(Table::new("Things", [], row)), "");
    }
}
