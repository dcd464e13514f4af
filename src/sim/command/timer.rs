//! When a simulated controller writes, pauses and stops.

use std::io;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::flags::Writes;

/// Paces a simulated controller, and counts its writes.
pub(super) struct WriteTimer {
    pub serial: u64,
    pub paused: bool,
    pub ticks: Interval,
    pub end: Option<Instant>,
    pub pause: Signal,
    pub resume: Signal,
    pub shutdown: Shutdown,
}

impl WriteTimer {
    pub(super) fn new(writes: &Writes, serial: u64) -> io::Result<Self> {
        let mut ticks = tokio::time::interval(writes.interval.max(Duration::from_millis(1)));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            serial,
            paused: false,
            ticks,
            end: writes.duration.map(|duration| Instant::now() + duration),
            pause: signal(SignalKind::user_defined1())?,
            resume: signal(SignalKind::user_defined2())?,
            shutdown: Shutdown::new()?,
        })
    }

    /// Waits for the next tick, and raises the serial unless paused. Returns false when it is time to stop.
    pub(super) async fn tick(&mut self) -> bool {
        loop {
            tokio::select! {
                now = self.ticks.tick() => {
                    self.serial += u64::from(!self.paused);
                    return self.end.is_none_or(|end| now < end);
                }
                _ = self.pause.recv() => {
                    self.paused = true;
                    println!("paused serial={}", self.serial);
                }
                _ = self.resume.recv() => {
                    self.paused = false;
                    println!("resumed");
                }
                () = self.shutdown.requested() => return false,
            }
        }
    }
}

/// A container's first process ignores the signals that it does not ask for.
pub struct Shutdown([Signal; 2]);

impl Shutdown {
    pub fn new() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn requested(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
