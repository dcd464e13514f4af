//! A contender's processes, and what the kernel has counted for them.

use std::fs;
use std::process::Child;
use std::time::Duration;

use anyhow::{Context, Result};

/// Dropping them kills them.
pub struct Processes(pub Vec<Child>);

impl Processes {
    /// User and system time of every thread.
    pub fn cpu(&self) -> Result<Duration> {
        self.scheduler_total(0).map(Duration::from_nanos)
    }

    /// How often a thread was put on a core.
    pub fn wakes(&self) -> Result<u64> {
        self.scheduler_total(2)
    }

    /// Resident memory that no file backs.
    pub fn memory_kib(&self) -> Result<f64> {
        self.status_total("RssAnon:")
    }

    pub fn peak_memory_kib(&self) -> Result<f64> {
        self.status_total("VmHWM:")
    }

    fn scheduler_total(&self, field: usize) -> Result<u64> {
        let mut total = 0;
        for process in &self.0 {
            for thread in fs::read_dir(format!("/proc/{}/task", process.id()))? {
                let stat = fs::read_to_string(thread?.path().join("schedstat"))?;
                total += stat.split_whitespace().nth(field).context("a short schedstat")?.parse::<u64>()?;
            }
        }
        Ok(total)
    }

    fn status_total(&self, name: &str) -> Result<f64> {
        let of = |process: &Child| {
            let status = fs::read_to_string(format!("/proc/{}/status", process.id()))?;
            let line = status.lines().find_map(|line| line.strip_prefix(name)).context("a short status")?;
            Ok(line.trim().trim_end_matches(" kB").parse::<f64>()?)
        };
        self.0.iter().map(of).sum()
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        for process in &mut self.0 {
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}
