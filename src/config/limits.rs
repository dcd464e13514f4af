//! `[limits]` and `[health]`.

use std::time::Duration;

use super::reader::Table;
use super::{Health, Limits, values};

const SHORTEST: Duration = Duration::from_millis(10);
const LARGEST_MESSAGE: usize = 1 << 30;
const LARGEST_COUNT: i64 = 1_000_000_000;

pub fn read_health(table: &Table) -> Health {
    let default = Health::default();
    Health {
        interval: duration(table, "interval", SHORTEST).unwrap_or(default.interval),
        timeout: duration(table, "timeout", SHORTEST).unwrap_or(default.timeout),
    }
}

pub fn read(table: &Table) -> Limits {
    let default = Limits::default();
    let size = |key| table.get(key)?.quantity(values::size);
    let (message, buffered, stranger) =
        (size("max_message"), size("max_buffered"), size("stranger_max_message"));
    let (connections, per_source) =
        (count(table, "max_connections"), count(table, "max_connections_per_source"));
    let strangers = count(table, "max_strangers_per_source");
    let max_message = message.unwrap_or(default.max_message);
    let limits = Limits {
        max_message,
        max_buffered: buffered.unwrap_or(default.max_buffered),
        max_connections: connections.unwrap_or(default.max_connections),
        max_connections_per_source: per_source.unwrap_or(default.max_connections_per_source),
        max_calls_in_flight: count(table, "max_calls_in_flight").unwrap_or(default.max_calls_in_flight),
        handshake_timeout: duration(table, "handshake_timeout", SHORTEST)
            .unwrap_or(default.handshake_timeout),
        stranger_max_message: stranger.unwrap_or(default.stranger_max_message.min(max_message)),
        stranger_timeout: duration(table, "stranger_timeout", SHORTEST).unwrap_or(default.stranger_timeout),
        max_strangers: count(table, "max_strangers").unwrap_or(default.max_strangers),
        max_strangers_per_source: strangers.unwrap_or(default.max_strangers_per_source),
        drain_timeout: duration(table, "drain_timeout", Duration::ZERO).unwrap_or(default.drain_timeout),
        max_handshakes_per_minute: count(table, "max_handshakes_per_minute")
            .unwrap_or(default.max_handshakes_per_minute),
        max_discharges_per_minute: count(table, "max_discharges_per_minute")
            .unwrap_or(default.max_discharges_per_minute),
        max_failed_logins_per_minute: count(table, "max_failed_logins_per_minute")
            .unwrap_or(default.max_failed_logins_per_minute),
    };

    if let Some(field) = table.get("max_message").filter(|_| max_message > LARGEST_MESSAGE) {
        field.error("the size is out of range", r#"use "1GiB" or less"#);
    } else {
        // A message that can never be buffered would wait for ever, so here defaults count too.
        check_order(table, ("max_message", Some(max_message)), ("max_buffered", Some(limits.max_buffered)));
    }
    check_order(table, ("stranger_max_message", stranger), ("max_message", Some(max_message)));
    check_order(table, ("max_connections_per_source", per_source), ("max_connections", connections));
    check_order(table, ("max_strangers_per_source", strangers), ("max_connections_per_source", per_source));
    limits
}

type Limit = (&'static str, Option<usize>);

fn check_order(table: &Table, (part_key, part): Limit, (whole_key, whole): Limit) {
    if let (Some(part), Some(whole)) = (part, whole)
        && part > whole
        && let Some(field) = table.get(part_key).or_else(|| table.get(whole_key))
    {
        field.error(
            format!("{part_key} ({part}) is more than {whole_key} ({whole})"),
            format!("lower {part_key} or raise {whole_key}"),
        );
    }
}

fn duration(table: &Table, key: &'static str, shortest: Duration) -> Option<Duration> {
    table.get(key)?.quantity(|text| values::duration(text, shortest))
}

fn count<T: TryFrom<i64>>(table: &Table, key: &'static str) -> Option<T> {
    table.get(key)?.integer(1..=LARGEST_COUNT)?.try_into().ok()
}
