//! The table of findings in relation data.

use std::collections::BTreeMap;

use super::model::{FindingStatus, Status};
use super::sections::{ago, offer};
use super::table::{Table, text};

/// Findings that have the same remedy stand together, and the remedy is given once.
pub fn findings(status: &Status) -> Table {
    let mut first_kind = BTreeMap::new();
    for finding in &status.findings {
        let kind = first_kind.entry(&finding.remedy).or_insert(finding.kind);
        *kind = finding.kind.min(*kind);
    }
    let mut sorted = Vec::from_iter(&status.findings);
    sorted.sort_by_key(|finding| (first_kind[&finding.remedy], &finding.remedy));
    let numbered: Vec<_> = (1..).zip(sorted).collect();
    Table::new("Findings in relation data", &numbered, |(number, finding)| {
        [
            ("#", text(number)),
            ("Controller", text(&finding.controller)),
            ("Offer", offer(&finding.offer_url, Some(finding.offer))),
            ("Last seen", text(ago(status, finding.last_seen))),
            ("Finding", text(&finding.summary)),
        ]
    })
    .with_advice(numbered.chunk_by(|(_, one), (_, next)| one.remedy == next.remedy).filter_map(advice))
}

fn advice(alike: &[(usize, &FindingStatus)]) -> Option<(String, Option<String>)> {
    let ((first, finding), (last, _)) = (alike.first()?, alike.last()?);
    let subject =
        if first == last { format!("Finding {first}") } else { format!("Findings {first} to {last}") };
    let snippets = alike.iter().filter_map(|(number, finding)| {
        finding.snippet.as_ref().map(|snippet| format!("# Finding {number}\n{snippet}"))
    });
    let snippets = snippets.reduce(|all, next| all + "\n" + &next);
    Some((format!("{subject}: {}", finding.remedy), snippets))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_remedy_is_given_once_with_the_snippets_of_all_its_findings() {
        let finding = |(kind, remedy, snippet): (&str, &str, Option<&str>)| {
            let finding = json!({
                "kind": kind, "controller": "prod", "offer": "0ffe0ffe-0000-4000-8000-000000000001", "keys": [],
                "addresses": [], "summary": kind, "remedy": remedy, "snippet": snippet, "last_seen": 0,
            });
            serde_json::from_value(finding).unwrap()
        };
        let found = [
            ("machine_name", "Export.", Some("a = 1\n")),
            ("private_address", "Route.", None),
            ("cluster_internal_address", "Export.", None),
            ("machine_name", "Export.", Some("b = 2\n")),
        ];
        let table = findings(&Status { findings: found.map(finding).into(), ..Status::default() });
        let snippets = "# Finding 1\na = 1\n\n# Finding 3\nb = 2\n";
        assert_eq!(table.rows.len(), 4);
        assert_eq!(
            table.advice,
            [("Findings 1 to 3: Export.".into(), Some(snippets.into())), ("Finding 4: Route.".into(), None)]
        );
    }
}
