//! Holds the manual against the real flags, configuration keys and refusal reasons, in both directions.
//! The metrics are held against a running gateway, in tests/gateway/admin.rs.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use clap::CommandFactory;

use super::dispatch::Cli;
use crate::config;
use crate::telemetry::Reason;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

type Words = BTreeSet<String>;

#[track_caller]
fn assert_agree(real: &Words, documented: &Words) {
    let (undocumented, unreal) = (Vec::from_iter(real - documented), Vec::from_iter(documented - real));
    assert!(!real.is_empty());
    assert!(
        undocumented.is_empty() && unreal.is_empty(),
        "undocumented: {undocumented:?}\nnot real: {unreal:?}"
    );
}

/// Each heading below the title of a reference page, with its text.
fn sections(page: &str) -> Vec<(String, String)> {
    let text = fs::read_to_string(format!("{ROOT}/docs/reference/{page}")).unwrap();
    let all = text.split("\n##").skip(1).filter_map(|section| section.split_once('\n'));
    all.map(|(heading, body)| (heading.trim_matches(['#', ' ']).into(), body.trim().into())).collect()
}

/// What stands between backticks.
fn spans(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

/// The first cell and the rest, of each row of each table.
fn rows(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines().filter_map(|line| line.strip_prefix("| ")?.split_once(" |"))
}

fn flags(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
    words.filter(|word| word.len() > 2 && word.starts_with("--"))
}

/// Each as `COMMAND` and as `COMMAND --FLAG`.
fn real_usages() -> Words {
    let mut all = Words::new();
    for command in Cli::command().get_subcommands().filter(|command| !command.is_hide_set()) {
        let flags =
            command.get_arguments().filter(|flag| !flag.is_hide_set()).filter_map(clap::Arg::get_long);
        all.extend(flags.map(|flag| format!("{command} --{flag}")));
        all.insert(command.to_string());
    }
    all
}

/// A flag is taken to be of every command in its section's heading, unless its span starts with one, its
/// table's heading names one, or its row's description starts with one.
#[test]
fn the_reference_has_the_real_commands_and_flags() {
    let mut real = real_usages();
    // Both are in the page's opening.
    real.retain(|usage| !usage.ends_with(" --config") && usage != "completions");
    let mut documented = Words::new();
    for (heading, body) in sections("commands.md") {
        let commands: Vec<&str> = spans(&heading).collect();
        documented.extend(commands.iter().map(ToString::to_string));
        let named = |text: &str| {
            let word = text.trim_start_matches([' ', '`']).split([' ', '`']).next()?;
            real.get(word).map(|command| vec![command.as_str()])
        };
        for paragraph in body.split("\n\n").filter(|_| !commands.is_empty()) {
            let of_table = paragraph.strip_prefix("| Flag of").and_then(named);
            let parts =
                if paragraph.starts_with('|') { rows(paragraph).collect() } else { vec![("", paragraph)] };
            for (first, rest) in parts {
                let of_row = named(first).or_else(|| named(rest).filter(|_| rest.starts_with(" `")));
                let in_table =
                    (!first.is_empty()).then(|| of_row.or(of_table.clone()).unwrap_or(commands.clone()));
                for (span, is_subject) in
                    spans(first).map(|s| (s, true)).chain(spans(rest).map(|s| (s, false)))
                {
                    let span = span.trim_start_matches("cmr-gateway ");
                    for flag in flags(span).filter(|&flag| flag != "--config" && flag != "--help") {
                        let usage = |command: &&str| format!("{command} {flag}");
                        match (named(span), &in_table) {
                            (Some(owners), _) => documented.extend(owners.iter().map(usage)),
                            (None, _) if !span.starts_with('-') => {}
                            (None, Some(owners)) if is_subject => documented.extend(owners.iter().map(usage)),
                            // A mention, which must be right for one of them.
                            (None, _) => {
                                let all = in_table.as_ref().unwrap_or(&commands).iter().map(usage);
                                let known: Vec<_> = all.filter(|usage| real.contains(usage)).collect();
                                documented.extend(if known.is_empty() {
                                    vec![usage(&&*heading)]
                                } else {
                                    known
                                });
                            }
                        }
                    }
                }
            }
        }
    }
    assert_agree(&real, &documented);
}

fn pages_under(folder: &Path) -> Vec<PathBuf> {
    let mut pages = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            pages.extend(pages_under(&path));
        } else if path.extension().is_some_and(|extension| extension == "md") {
            pages.push(path);
        }
    }
    pages
}

#[test]
fn every_command_line_in_the_manual_has_real_flags() {
    let (real, mut used) = (real_usages(), Words::new());
    let mut pages = pages_under(&Path::new(ROOT).join("docs"));
    assert!(pages.iter().any(|page| page.ends_with("guide/first-offer.md")));
    pages.push(Path::new(ROOT).join("README.md"));
    for page in pages {
        let text = fs::read_to_string(page).unwrap().replace("\\\n", " ");
        for part in text.split(['`', '\n', '|', '#', ';', '&']) {
            let line = part.rsplit("cmr-gateway ").next().unwrap_or_default();
            let Some(command) = line.split(' ').next().filter(|&word| real.contains(word)) else { continue };
            used.extend(flags(line).filter(|&flag| flag != "--help").map(|flag| format!("{command} {flag}")));
        }
    }
    assert!(used.contains("init --from-juju"));
    assert_eq!(&used - &real, Words::new());
}

/// Every key under `table`, as a dotted path. The loader lists a table's keys when it meets an unknown one.
fn real_keys(table: &str) -> Words {
    let header =
        if table.is_empty() { String::new() } else { format!("[{}]\n", table.trim_end_matches('.')) };
    let problems = config::parse(&format!("{header}zz = 1"), Path::new("gw.toml")).unwrap_err().problems;
    let mut about_it = problems.iter().filter(|problem| problem.key.ends_with("zz"));
    let Some(list) = about_it.find_map(|problem| problem.remedy.strip_prefix("use one of: ")) else {
        return Words::new();
    };
    let below = |key| {
        let mut inner = [".", ".NAME."].into_iter().map(|next| real_keys(&format!("{table}{key}{next}")));
        inner.find(|keys| !keys.is_empty()).unwrap_or_else(|| Words::from([format!("{table}{key}")]))
    };
    list.split(", ").flat_map(below).collect()
}

#[test]
fn the_reference_has_the_real_configuration_keys() {
    let mut documented = Words::new();
    for (heading, body) in sections("configuration.md") {
        let table = match spans(&heading).collect::<Vec<_>>()[..] {
            [only] => format!("{}.", only.trim_matches(['[', ']'])),
            _ => String::new(),
        };
        for (first, rest) in body.split("\n\n").filter(|text| text.starts_with("| Key |")).flat_map(rows) {
            // As in `{ cert, key, ca }`.
            let inner = spans(rest).find_map(|span| span.strip_prefix("{ ")?.strip_suffix(" }"));
            for key in spans(first) {
                match inner.filter(|inner| !inner.contains('=')) {
                    Some(inner) => {
                        documented.extend(inner.split(", ").map(|inner| format!("{table}{key}.{inner}")))
                    }
                    None => documented.extend([format!("{table}{key}")]),
                }
            }
        }
    }
    assert_agree(&real_keys(""), &documented);
}

#[test]
fn the_reference_has_the_real_refusal_reasons() {
    let real: Words = Reason::ALL.iter().map(|reason| reason.label().into()).collect();
    let (_, body) = sections("monitoring.md").into_iter().find(|(heading, _)| heading == "Refusals").unwrap();
    let mut documented: Words =
        rows(&body).skip(1).flat_map(|(first, _)| spans(first)).map(Into::into).collect();
    // One row stands for all of these.
    assert!(documented.remove("[limits]"));
    let limits = real_keys("limits.").into_iter().map(|key| key.replace("limits.", ""));
    documented.extend(limits.filter(|key| real.contains(key)));
    assert_agree(&real, &documented);
}
