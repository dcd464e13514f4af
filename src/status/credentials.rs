//! The table of credentials, for the page and for `credentials`.

use std::time::{Duration, UNIX_EPOCH};

use super::table::{Cell, State, Table, Tone, code, joined, text};
use crate::credentials::Listed;

/// The end of the year 9999, after which a time has no such form.
const LATEST_TIME: u64 = 253_402_300_799;

pub fn table(title: &str, credentials: &[Listed], now: u64) -> Table {
    table_with(title, credentials, now, "never used")
}

/// For a list that lacks a replica's answer, which may be the one that saw a use.
pub fn partial_table(credentials: &[Listed], now: u64) -> Table {
    table_with("", credentials, now, "use unknown")
}

fn table_with(title: &str, credentials: &[Listed], now: u64, if_unused: &'static str) -> Table {
    Table::new(title, credentials, |listed| {
        let record = &listed.record;
        [
            ("Label", text(joined(&record.label))),
            ("Id", code(&record.id)),
            ("Kind", text(record.kind.name())),
            ("State", Cell::State(state(listed, now, if_unused))),
            ("User", text(joined(&record.user))),
            ("For", code(joined(record.target()))),
            ("Issued", text(utc(record.issued, "YYYY-MM-DD"))),
            ("Last used (UTC)", text(utc(record.last_used, "YYYY-MM-DD hh:mm"))),
        ]
    })
}

fn state(Listed { record, revoked }: &Listed, now: u64, if_unused: &'static str) -> State {
    match record.last_used {
        _ if *revoked => State("revoked", Tone::Idle),
        _ if record.has_expired(now) => State("expired", Tone::Idle),
        None => State(if_unused, Tone::Doubtful),
        Some(_) => State("used", Tone::Good),
    }
}

/// As much of the time as `form` has room for.
fn utc(seconds: Option<u64>, form: &str) -> String {
    let time = seconds.map(|seconds| UNIX_EPOCH + Duration::from_secs(seconds.min(LATEST_TIME)));
    joined(time.map(humantime::format_rfc3339_seconds)).replace('T', " ").chars().take(form.len()).collect()
}
