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
    // Behind a load balancer, each refresh may come from another replica.
    let host = printable(&status.host);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if !is_paused { meta http-equiv="refresh" content=(REFRESH_SECONDS); }
                title { "cmr-gateway on " (host) ": " (state.0) }
                link rel="icon" href="data:,";
                style { (PreEscaped(STYLE)) }
            }
            body {
                header {
                    h1 { "cmr-gateway " small { "on " (host) } }
                    (badge(state))
                    p { (byline) }
                    nav {
                        @if is_paused { a href="?" { "Resume" } } @else { a href={ "?" (PAUSED) } { "Pause" } }
                        a href="v1/status" { "JSON" }
                        a href="metrics" { "Metrics" }
                    }
                }
                main {
                    @for text in &assessment.problems { p.notice.bad { (prose(&printable_lines(text, "\n"))) } }
                    @for text in &assessment.warnings { p.notice.doubtful { (prose(&printable_lines(text, "\n"))) } }
                    (diagram::render(topology::of(status)))
                    @for section in sections::all(status) { (table(&section, is_paused)) }
                }
            }
        }
    };
    page.into_string()
}

fn table(section: &Table, is_paused: bool) -> Markup {
    // People know a credential by its label. A terminal keeps the id first, for scripts.
    let mut columns = Vec::from_iter(section.columns.iter().copied().enumerate());
    columns.sort_by_key(|(_, heading)| *heading != "Label");
    html! {
        section {
            h2 { (section.title) }
            table {
                thead { tr { @for (_, heading) in &columns { th scope="col" { (heading) } } } }
                tbody {
                    @for row in section.rows.iter().take(ROWS_SHOWN) {
                        tr { @for (index, heading) in &columns { (cell(heading, &row[*index])) } }
                    }
                }
            }
            @if section.rows.len() > ROWS_SHOWN {
                p.advice { (section.rows.len() - ROWS_SHOWN) " more are in the output of the commands." }
            }
            @for (text, snippet) in section.advice.iter().take(ROWS_SHOWN) {
                p.advice { (prose(&printable(text))) }
                @if let Some(snippet) = snippet {
                    details open[section.needs_snippets] {
                        summary { "Lines for the configuration" }
                        pre { (printable_lines(snippet, "\n")) }
                        @if !is_paused { a href={ "?" (PAUSED) } { "Pause the page to copy them" } }
                    }
                }
            }
        }
    }
}

/// A narrow screen has no row of headings, so each cell carries its own.
fn cell(column: &str, content: &Cell) -> Markup {
    // Only long text may wrap, or a narrow column would break a name or a number in two.
    let is_long = matches!(content, Cell::Text(text) | Cell::Code(text) if text.chars().count() > 40);
    html! {
        td.long[is_long] data-column=(column) {
            @match content {
                Cell::Text(text) => @if !text.is_empty() { span { (prose(&printable(text))) } },
                Cell::Code(text) => @if !text.is_empty() { code { (printable(text)) } },
                Cell::State(state) => (badge(*state)),
                Cell::History(probes) => @if !probes.is_empty() { (history(probes)) },
            }
        }
    }
}

/// Messages put commands and keys between backticks. Text with an odd one out is shown as it is.
fn prose(text: &str) -> Markup {
    html! {
        @if text.matches('`').count() % 2 == 1 {
            (text)
        } @else {
            @for (index, part) in text.split('`').enumerate() {
                @if index % 2 == 1 { code { (part) } } @else { (part) }
            }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::table::text;

    #[test]
    fn the_page_names_its_replica() {
        let page = render(&Status { host: "gw-<1>".into(), ..Status::default() }, false);
        assert!(
            page.contains("<title>cmr-gateway on gw-&lt;1&gt;") && page.contains("<small>on gw-&lt;1&gt;")
        );
    }

    #[test]
    fn labels_come_first() {
        let section = Table::new("Things", [()], |()| [("Id", text("c0ffee")), ("Label", text("shop"))]);
        let html = table(&section, false).into_string();
        let places = [">Label<", ">Id<", "shop", "c0ffee"].map(|part| html.find(part).unwrap());
        assert!(places.is_sorted(), "{html}");
    }

    #[test]
    fn backticks_become_code_and_all_else_stays_text() {
        assert_eq!(prose("run `a <b>` & c").into_string(), "run <code>a &lt;b&gt;</code> &amp; c");
        assert_eq!(prose("it`s <i>").into_string(), "it`s &lt;i&gt;");
    }
}
