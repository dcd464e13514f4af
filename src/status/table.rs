//! A status as tables for people. The terminal and the page show the same ones.

use std::fmt::Display;
use std::io::{self, Write};

use tabwriter::TabWriter;

use super::Status;
pub(super) use super::sections::{address_state, link_state, sections, target_state};
use crate::controller::upstream::ProbeResult;
use crate::text::printable;

const PROBES_IN_TERMINAL: usize = 10;

pub(super) struct Section {
    pub title: &'static str,
    pub columns: &'static [&'static str],
    pub rows: Vec<Vec<Cell>>,
    /// What to do about the rows.
    pub advice: Vec<Advice>,
}

/// Text in cells may be a peer's, so it is made printable on the way out.
pub(super) enum Cell {
    Text(String),
    /// Something to copy, such as an address or an id.
    Code(String),
    State(State),
    History(Vec<ProbeResult>),
}

pub(super) struct Advice {
    pub text: String,
    pub snippet: Option<String>,
}

#[derive(Clone, Copy)]
pub(super) struct State(pub &'static str, pub Tone);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tone {
    Good,
    Doubtful,
    Bad,
    Idle,
}

impl State {
    pub fn of_health(is_healthy: bool) -> Self {
        if is_healthy { Self("healthy", Tone::Good) } else { Self("unhealthy", Tone::Bad) }
    }

    pub fn of_gateway(status: &Status) -> Self {
        if status.draining {
            Self("draining", Tone::Doubtful)
        } else {
            Self::of_health(status.problems().is_empty())
        }
    }
}

impl Cell {
    pub fn text(value: impl Display) -> Self {
        Self::Text(value.to_string())
    }

    pub fn code(value: impl Display) -> Self {
        Self::Code(value.to_string())
    }

    fn plain(&self) -> String {
        match self {
            Self::Text(text) | Self::Code(text) if text.is_empty() => "-".into(),
            Self::Text(text) | Self::Code(text) => printable(text),
            Self::State(State(word, _)) => (*word).into(),
            Self::History(probes) if probes.is_empty() => "-".into(),
            Self::History(probes) => {
                let recent = &probes[probes.len().saturating_sub(PROBES_IN_TERMINAL)..];
                recent.iter().map(|probe| if probe.failed_stage.is_some() { 'x' } else { '+' }).collect()
            }
        }
    }
}

/// Writes the whole status for a terminal.
pub fn write(status: &Status, out: impl Write) -> io::Result<()> {
    let mut out = TabWriter::new(out).padding(2);
    writeln!(out, "cmr-gateway is {}: {}", State::of_gateway(status).0, printable(&byline(status)))?;
    for (kind, messages) in [("problem", status.problems()), ("warning", status.cautions())] {
        for message in messages {
            writeln!(out, "{kind}: {}", printable_lines(&message, "\n  "))?;
        }
    }
    for section in sections(status) {
        writeln!(out, "\n{}\n  {}", section.title, section.columns.join("\t").to_uppercase())?;
        for row in &section.rows {
            writeln!(out, "  {}", row.iter().map(Cell::plain).collect::<Vec<_>>().join("\t"))?;
        }
        for Advice { text, snippet } in &section.advice {
            writeln!(out, "  * {}", printable(text))?;
            if let Some(snippet) = snippet {
                writeln!(out, "      {}", printable_lines(snippet, "\n      "))?;
            }
        }
    }
    out.flush()
}

pub(super) fn byline(status: &Status) -> String {
    let uptime = span(status.time.saturating_sub(status.started));
    format!("version {}, gateway id {}, up for {uptime}", status.version, status.gateway_id)
}

pub(super) fn printable_lines(text: &str, separator: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join(separator)
}

/// "1 link", "2 links".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn milliseconds(value: Option<f64>) -> String {
    value.map(|ms| if ms < 10.0 { format!("{ms:.1} ms") } else { format!("{ms:.0} ms") }).unwrap_or_default()
}

pub(super) fn ago(status: &Status, time: u64) -> String {
    format!("{} ago", span(status.time.saturating_sub(time)))
}

fn span(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds} s"),
        120..7_200 => format!("{} min", seconds / 60),
        7_200..172_800 => format!("{} h", seconds / 3_600),
        _ => format!("{} days", seconds / 86_400),
    }
}
