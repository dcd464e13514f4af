//! The table of findings in relation data.

use super::model::Status;
use super::sections::{ago, offer};
use super::table::{Table, text};

pub fn findings(status: &Status) -> Table {
    let numbered = || (1..).zip(&status.findings);
    Table::new("Findings in relation data", numbered(), |(number, finding)| {
        [
            ("#", text(number)),
            ("Controller", text(&finding.controller)),
            ("Offer", offer(&finding.offer_url, Some(finding.offer))),
            ("Last seen", text(ago(status, finding.last_seen))),
            ("Finding", text(&finding.summary)),
        ]
    })
    .with_advice(
        numbered().map(|(n, found)| (format!("Finding {n}: {}", found.remedy), found.snippet.clone())),
    )
}
