//! TLS connections opened ahead of need, which spare a dial two of its four round trips. At a far controller
//! the first Login to a model misses its two seconds without one, and each secret read dials.

use std::collections::VecDeque;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::context::Context;
use crate::dial::{Route, jittered};
use crate::net::Tls;

/// Below the minute after which load balancers commonly drop an idle connection.
const LIFETIME: Duration = Duration::from_secs(40);
/// From this round trip on, a consumer that finds no warm connection may run out of time.
const FAR: Duration = Duration::from_millis(100);
const KEPT_NEAR: usize = 2;
const KEPT_FAR: usize = 8;

#[derive(Default)]
pub struct Warm {
    pool: Mutex<Pool>,
    low: Notify,
}

#[derive(Default)]
struct Pool {
    is_wanted: bool,
    /// With the time at which each is due for replacement.
    idle: VecDeque<(Tls, Instant)>,
    /// Tells connections that were being made during a flush from later ones.
    flushes: u64,
}

impl Warm {
    pub fn take(&self) -> Option<Tls> {
        let mut pool = self.pool.lock();
        while let Some((mut stream, _)) = pool.idle.pop_front() {
            self.low.notify_one();
            if is_quiet(&mut stream) {
                return Some(stream);
            }
        }
        None
    }

    pub fn count(&self) -> usize {
        self.pool.lock().idle.len()
    }

    pub fn set_wanted(&self, is_wanted: bool) {
        if std::mem::replace(&mut self.pool.lock().is_wanted, is_wanted) != is_wanted {
            self.flush();
        }
    }

    /// When one idle connection is found broken, the others probably are too.
    pub fn flush(&self) {
        let mut pool = self.pool.lock();
        pool.idle.clear();
        pool.flushes += 1;
        self.low.notify_one();
    }
}

impl Pool {
    /// Returns how many connections to start making. An old one stays in service until it is replaced.
    fn tidy(&mut self, kept: usize, now: Instant) -> usize {
        self.idle.retain_mut(|(stream, due)| now < *due + LIFETIME / 5 && is_quiet(stream));
        while self.idle.len() > kept {
            let oldest = (0..self.idle.len()).min_by_key(|&index| self.idle[index].1);
            self.idle.remove(oldest.unwrap_or(0));
        }
        let fresh = self.idle.iter().filter(|(_, due)| now < *due).count();
        if self.is_wanted { kept.saturating_sub(fresh) } else { 0 }
    }
}

/// Before a request a server sends nothing but close_notify or FIN, so a readable connection is of no use.
pub fn is_quiet(stream: &mut Tls) -> bool {
    stream.read(&mut [0]).now_or_never().is_none()
}

pub async fn keep_warm(warm: &Warm, route: &Route, context: &Context, round_trip: impl Fn() -> Duration) {
    let mut dials = FuturesUnordered::new();
    // Only a consumer or the passing of time starts dials, so a server that hangs up cannot cause a flood.
    let mut may_dial = true;
    loop {
        let settings = context.settings();
        let pause = jittered(settings.health.interval.min(LIFETIME / 10));
        let is_far = round_trip() >= FAR;
        let (missing, flushes, is_wanted) = {
            let mut pool = warm.pool.lock();
            (
                pool.tidy(if is_far { KEPT_FAR } else { KEPT_NEAR }, Instant::now()),
                pool.flushes,
                pool.is_wanted,
            )
        };
        while may_dial && dials.len() < missing {
            let settings = settings.clone();
            dials.push(async move { (settings.dialer.dial(route, settings.health.timeout).await, flushes) });
        }
        may_dial = tokio::select! {
            Some((dialled, flushes)) = dials.next() => {
                let mut pool = warm.pool.lock();
                let is_current = pool.flushes == flushes;
                if let (Ok(stream), true) = (dialled, is_current) {
                    pool.idle.push_back((stream, Instant::now() + jittered(LIFETIME)));
                }
                !is_current
            }
            () = warm.low.notified() => true,
            () = tokio::time::sleep(pause), if is_wanted => true,
        };
    }
}
