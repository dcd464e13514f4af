//! The status as one page, with no script and nothing to fetch.

mod diagram;
mod topology;

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::model::Status;
use super::problems::Assessment;
use super::sections;
use super::table::{Cell, State, Table, Tone, milliseconds, printable_lines};
use crate::controller::upstream::ProbeResult;
use crate::text::printable;

const STYLE: &str = include_str!("page/style.css");
const REFRESH_SECONDS: u32 = 5;
/// The query that stops the refresh, so that text can be selected.
pub const PAUSED: &str = "paused";
/// A browser takes long to lay out more, and the page is replaced every few seconds.
const ROWS_SHOWN: usize = 500;

/// Allows the page's own style sheet and empty icon, and nothing else.
pub fn security_policy() -> String {
    let style = STANDARD.encode(digest(&SHA256, STYLE.as_bytes()));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; img-src data:; base-uri 'none'; form-action 'none'; \
         frame-ancestors 'none'"
    )
}

pub fn render(status: &Status, is_paused: bool) -> String {
    let assessment = Assessment::of(status);
    let (state, byline) = sections::headline(status, &assessment);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if !is_paused { meta http-equiv="refresh" content=(REFRESH_SECONDS); }
                title { "cmr-gateway: " (state.0) }
                link rel="icon" href="data:,";
                style { (PreEscaped(STYLE)) }
            }
            body {
                header {
                    h1 { "cmr-gateway" }
                    (badge(state))
                    p { (byline) }
                    nav {
                        @if is_paused { a href="?" { "Resume" } } @else { a href={ "?" (PAUSED) } { "Pause" } }
                        a href="v1/status" { "JSON" }
                        a href="metrics" { "Metrics" }
                    }
                }
                main {
                    @for text in &assessment.problems { p.notice.bad { (printable_lines(text, "\n")) } }
                    @for text in &assessment.warnings { p.notice.doubtful { (printable_lines(text, "\n")) } }
                    (diagram::render(topology::of(status)))
                    @for section in sections::all(status) { (table(&section)) }
                }
            }
        }
    };
    page.into_string()
}

fn table(section: &Table) -> Markup {
    html! {
        section {
            h2 { (section.title) }
            table {
                thead { tr { @for column in &section.columns { th scope="col" { (column) } } } }
                tbody {
                    @for row in section.rows.iter().take(ROWS_SHOWN) {
                        tr { @for content in row { (cell(content)) } }
                    }
                }
            }
            @if section.rows.len() > ROWS_SHOWN {
                p.advice { (section.rows.len() - ROWS_SHOWN) " more are in the JSON." }
            }
            @for (text, snippet) in section.advice.iter().take(ROWS_SHOWN) {
                p.advice { (printable(text)) }
                @if let Some(snippet) = snippet { pre { (printable_lines(snippet, "\n")) } }
            }
        }
    }
}

fn cell(content: &Cell) -> Markup {
    // Only long text may wrap, or a narrow column would break a name or a number in two.
    let wraps = |text: &str| text.chars().count() > 40;
    html! {
        @match content {
            Cell::Text(text) => td.long[wraps(text)] { (printable(text)) },
            Cell::Code(text) => td.long[wraps(text)] { code { (printable(text)) } },
            Cell::State(state) => td { (badge(*state)) },
            Cell::History(probes) => td { @if !probes.is_empty() { (history(probes)) } },
        }
    }
}

fn badge(State(word, tone): State) -> Markup {
    html! { span.badge.(tone.class()) { (word) } }
}

/// One bar for each check, oldest first. A good one is as tall as it was slow, and a failed one is taller.
fn history(probes: &[ProbeResult]) -> Markup {
    const HEIGHT: u32 = 18;
    const PITCH: usize = 4;
    let slowest = probes.iter().filter_map(|probe| probe.round_trip_ms).fold(1.0, f64::max);
    let failed = probes.iter().filter(|probe| probe.failed_stage.is_some()).count();
    html! {
        svg.history width=(probes.len() * PITCH) height=(HEIGHT) role="img"
            aria-label={ (failed) " of the last " (probes.len()) " checks failed" } {
            @for (index, probe) in probes.iter().enumerate() {
                @let (tone, height, title) = match probe.failed_stage {
                    Some(stage) => (Tone::Bad, HEIGHT, format!("failed at {}", stage.as_str())),
                    None => {
                        let share = probe.round_trip_ms.unwrap_or(0.0) / slowest;
                        (Tone::Good, 5 + (share * 8.0) as u32, milliseconds(probe.round_trip_ms))
                    }
                };
                rect.(tone.class()) x=(index * PITCH) y=(HEIGHT - height) width=(PITCH - 1) height=(height) rx="1" {
                    title { (title) }
                }
            }
        }
    }
}
