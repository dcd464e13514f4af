//! Tables for people, and how they are written to a terminal. The page shows the same ones.

use std::fmt::Display;
use std::io::{self, Write};

use textwrap::core::display_width;

use crate::controller::upstream::ProbeResult;
pub use crate::text::counted;
use crate::text::printable;

const PROBES_IN_TERMINAL: usize = 10;
/// Of the terminal, in columns.
const WIDTH: usize = 120;
const INDENT: &str = "  ";
const GAP: &str = "  ";

/// Any text in a table may be a peer's, and is made printable when written.
#[derive(Default)]
pub struct Table {
    pub title: String,
    pub columns: Vec<&'static str>,
    pub rows: Vec<Vec<Cell>>,
    /// What to do about the rows, each perhaps with lines for the configuration.
    pub advice: Vec<(String, Option<String>)>,
    /// The snippets are the remedy of a problem and not a suggestion, so they are never folded away.
    pub needs_snippets: bool,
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

/// The most pressing first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tone {
    Bad,
    Doubtful,
    Good,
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

    /// Leaves out the snippets that are only suggestions. Returns whether there were any.
    pub fn fold_snippets(&mut self) -> bool {
        !self.needs_snippets && self.advice.iter_mut().filter_map(|(_, snippet)| snippet.take()).count() > 0
    }

    /// The table's worst state. Advice means that something is to be done.
    pub fn tone(&self) -> Tone {
        let is_bad = |cell: &Cell| matches!(cell, Cell::State(State(_, Tone::Bad)));
        if self.needs_snippets || self.rows.iter().flatten().any(is_bad) {
            Tone::Bad
        } else if self.advice.is_empty() {
            Tone::Good
        } else {
            Tone::Doubtful
        }
    }

    /// A table with no rows is left out. A titled table is a section of a report, and fits the terminal
    /// but for its snippets, which must stay fit to paste. An untitled one keeps a line for each row, for `grep`.
    pub fn write(&self, out: impl Write) -> io::Result<()> {
        if self.rows.is_empty() {
            return Ok(());
        }
        let mut out = io::BufWriter::new(out);
        let (indent, room) = if self.title.is_empty() { ("", usize::MAX) } else { (INDENT, WIDTH) };
        if !self.title.is_empty() {
            writeln!(out)?;
            write_wrapped(&mut out, "", INDENT, &printable(&self.title))?;
        }
        let headings = self.columns.iter().map(|heading| heading.to_uppercase()).collect();
        let rows = self.rows.iter().map(|row| row.iter().map(Cell::plain).collect());
        let rows: Vec<Vec<String>> = std::iter::once(headings).chain(rows).collect();
        let Layout { beside, below } = Layout::fit(&rows, room - indent.len());
        for (number, row) in rows.iter().enumerate() {
            let padded = beside.iter().map(|&(column, width)| {
                let text = if row[column].is_empty() { "-" } else { &row[column] };
                format!("{text}{}{GAP}", " ".repeat(width.saturating_sub(display_width(text))))
            });
            let line = format!("{indent}{}", padded.collect::<String>().trim_end());
            if display_width(&line) <= room {
                writeln!(out, "{line}")?;
            } else {
                write_wrapped(&mut out, indent, indent, line.trim_start())?;
            }
            for &column in below.iter().filter(|&&column| number > 0 && !row[column].is_empty()) {
                let label = format!("      {}: ", self.columns[column].to_lowercase());
                write_wrapped(&mut out, &label, "        ", &row[column])?;
            }
        }
        for (text, snippet) in &self.advice {
            write_wrapped(&mut out, "  * ", "    ", &printable(text))?;
            if let Some(snippet) = snippet {
                writeln!(out, "      {}", printable_lines(snippet, "\n      "))?;
            }
        }
        out.flush()
    }
}

/// Where each column goes. None is cut or narrowed, so that ids and addresses can be copied whole.
struct Layout {
    /// On the row's line, each with its width.
    beside: Vec<(usize, usize)>,
    /// On lines of their own under the row, unless the cell is empty.
    below: Vec<usize>,
}

impl Layout {
    /// Moves columns below until the rest fit: the empty ones, then the widest. The first row is the headings.
    fn fit(rows: &[Vec<String>], room: usize) -> Self {
        let width = |column: usize| rows.iter().map(|row| display_width(&row[column])).fold(1, usize::max);
        let is_empty = |column: usize| rows.iter().skip(1).all(|row| row[column].is_empty());
        let columns = 0..rows.first().map_or(0, Vec::len);
        let mut beside: Vec<_> = columns.map(|column| (column, width(column))).collect();
        let mut below = Vec::new();
        while beside.iter().map(|(_, width)| width + GAP.len()).sum::<usize>() - GAP.len() > room {
            // The first column names the row, so it stays.
            let moved = (1..beside.len()).max_by_key(|&index| (is_empty(beside[index].0), beside[index].1));
            let Some(index) = moved else { break };
            below.push(beside.remove(index).0);
        }
        below.sort_unstable();
        Self { beside, below }
    }
}

/// Breaks at spaces only, unless one word is wider than the terminal.
fn write_wrapped(mut out: impl Write, first: &str, rest: &str, text: &str) -> io::Result<()> {
    let options = textwrap::Options::new(WIDTH).word_splitter(textwrap::WordSplitter::NoHyphenation);
    writeln!(out, "{}", textwrap::fill(text, options.initial_indent(first).subsequent_indent(rest)))
}

impl Cell {
    fn plain(&self) -> String {
        match self {
            Self::Text(text) | Self::Code(text) => printable(text),
            Self::State(State(word, _)) => (*word).into(),
            Self::History(probes) => {
                let recent = &probes[probes.len().saturating_sub(PROBES_IN_TERMINAL)..];
                recent.iter().map(|probe| if probe.failed_stage.is_some() { 'x' } else { '+' }).collect()
            }
        }
    }
}

impl State {
    pub fn of_health(is_healthy: bool) -> Self {
        if is_healthy { Self("healthy", Tone::Good) } else { Self("unhealthy", Tone::Bad) }
    }
}

impl Tone {
    /// The class in the page's style sheet.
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

/// Writes each message as "KIND: message".
pub fn write_messages(mut out: impl Write, kind: &str, messages: &[String]) -> io::Result<()> {
    let label = format!("{kind}: ");
    let write = |message: &String| write_wrapped(&mut out, &label, INDENT, &printable_lines(message, "\n"));
    messages.iter().try_for_each(write)
}

pub fn printable_lines(text: &str, separator: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join(separator)
}

/// Also turns an `Option` into its text or nothing.
pub fn joined<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    crate::text::joined_by(items, ", ")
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

    #[test]
    fn a_wide_section_loses_its_empty_columns_and_has_its_widest_below_each_row() {
        let why = "word ".repeat(30);
        let row =
            |why: &str| [("Name", text("a")), ("Why", text(why)), ("Label", text("")), ("Open", text(1))];
        let (first, rest) = ("word ".repeat(22), "word ".repeat(8));
        assert_eq!(
            written(Table::new("Things", [why.trim(), ""], row)),
            format!(
                "\nThings\n  NAME  OPEN\n  a     1\n      why: {}\n        {}\n  a     1\n",
                first.trim(),
                rest.trim()
            )
        );
        assert_eq!(written(Table::new("", [why.trim()], row)).lines().count(), 2);
    }

    proptest::proptest! {
        #[test]
        fn any_section_fits_and_loses_no_text(cells in proptest::array::uniform5("[x界]{0,150}( x{1,40}){0,5}")) {
            let table = Table::new("Things", [&cells], |cells| cells.each_ref().map(|cell| ("Column", code(cell))));
            let mut out = written(table.with_advice([(cells[0].clone(), None)])).into_bytes();
            write_messages(&mut out, "problem", &cells).unwrap();
            let out = String::from_utf8(out).unwrap();
            assert!(out.lines().all(|line| display_width(line) <= WIDTH), "{out}");
            let letters = |text: &str| text.matches(['x', '界']).count();
            assert_eq!(letters(&out), 2 * letters(&cells.concat()) + letters(&cells[0]));
        }
    }

    #[test]
    fn only_suggested_snippets_are_folded() {
        for needs_snippets in [false, true] {
            let table = Table::new("Things", [1], |n| [("N", text(n))]);
            let advice = [("Add:".into(), Some("x = 1".into()))];
            let mut table = Table { needs_snippets, ..table }.with_advice(advice);
            assert_eq!(table.fold_snippets(), !needs_snippets);
            assert_eq!(written(table).contains("x = 1"), needs_snippets);
        }
    }
}
