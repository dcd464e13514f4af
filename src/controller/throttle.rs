//! Keeps all the strangers of one source to a part of one core, by making them wait. Nobody is refused.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::net::{ClientPrefix, RateLimiter};

/// One eighth of a core for each source. The documented quarter allows for kernel time that we cannot measure.
const PARTS: u32 = 8;
/// Waking a task, which happens before its turn is timed.
const COST_OF_A_TURN: Duration = Duration::from_micros(20);
/// A source may run this far ahead of its rate before it is paused.
const BURST: Duration = Duration::from_millis(50);
/// Enough for a login and a first call with its macaroons, so a consumer never waits for others at its address.
const FREE_BYTES: usize = 8 << 10;
const FREE_TURNS: u8 = 32;

/// Charges one connection's CPU time to its source.
pub struct Throttle {
    source: ClientPrefix,
    bytes: usize,
    turns: u8,
    paused_until: Option<Instant>,
}

impl Throttle {
    pub fn new(source: ClientPrefix) -> Self {
        Self { source, bytes: 0, turns: 0, paused_until: None }
    }

    /// Until then, nothing may be read from the caller.
    pub fn paused_until(&self, now: Instant) -> Option<Instant> {
        self.paused_until.filter(|&until| until > now)
    }

    pub fn lift(&mut self) {
        self.paused_until = None;
    }

    pub fn count_received(&mut self, bytes: usize) {
        self.bytes = self.bytes.saturating_add(bytes);
    }

    /// Charges one turn of work on this connection.
    pub fn charge(&mut self, table: &Mutex<RateLimiter>, started: Instant, now: Instant) {
        self.turns = self.turns.saturating_add(1);
        if self.turns > FREE_TURNS || self.bytes > FREE_BYTES {
            let paid_at = table.lock().charge(self.source, (now - started + COST_OF_A_TURN) * PARTS, now);
            self.paused_until = paid_at.checked_sub(BURST);
        }
    }

    /// Runs `work` with each of its polls as a turn.
    pub async fn pace<T>(
        &mut self,
        table: &Mutex<RateLimiter>,
        mut work: Pin<&mut impl Future<Output = T>>,
    ) -> T {
        loop {
            let turns = poll_fn(|cx| {
                let started = Instant::now();
                if let Some(until) = self.paused_until(started) {
                    return Poll::Ready(Err(until));
                }
                let polled = work.as_mut().poll(cx);
                self.charge(table, started, Instant::now());
                polled.map(Ok)
            });
            match turns.await {
                Ok(outcome) => return outcome,
                Err(until) => sleep_until(until).await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    const TURN: Duration = Duration::from_micros(500);

    fn throttle(host: u8) -> Throttle {
        Throttle::new(IpAddr::from([192, 0, 2, host]).into())
    }

    /// Gives each connection a turn as soon as it may have one, for a minute. Returns the time worked, and the end.
    fn flood(table: &Mutex<RateLimiter>, connections: usize) -> (Duration, Instant) {
        let start = Instant::now();
        let mut all: std::collections::VecDeque<_> = (0..connections).map(|_| throttle(1)).collect();
        let (mut now, mut worked) = (start, Duration::ZERO);
        while now < start + Duration::from_secs(60) {
            let mut next = all.pop_front().unwrap();
            now = next.paused_until(now).unwrap_or(now) + TURN;
            worked += TURN;
            next.count_received(16 << 10);
            next.charge(table, now - TURN, now);
            all.push_back(next);
        }
        (worked, now)
    }

    #[test]
    fn a_source_gets_an_eighth_over_any_number_of_connections() {
        for connections in [1, 4, 2500] {
            let start = Instant::now();
            let (worked, end) = flood(&Mutex::default(), connections);
            // Each connection has one turn before it is first paused.
            let share = (worked - TURN * connections as u32).div_duration_f64(end - start);
            assert!((0.115..0.126).contains(&share), "{connections}: {share}");
        }
    }

    #[test]
    fn a_flood_holds_back_neither_a_login_from_its_address_nor_another_source() {
        let table = Mutex::default();
        let (_, now) = flood(&table, 2500);
        let (mut neighbour, mut other) = (throttle(1), throttle(2));
        other.count_received(100_000);
        for _ in 0..4 {
            neighbour.count_received(2000);
            neighbour.charge(&table, now - TURN, now);
            other.charge(&table, now - TURN, now);
        }
        assert_eq!((neighbour.paused_until(now), other.paused_until(now)), (None, None));
        neighbour.count_received(2000);
        neighbour.charge(&table, now - TURN, now);
        assert!(neighbour.paused_until(now).is_some());
    }
}
