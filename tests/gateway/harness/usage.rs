//! What a process uses, as Linux reports it.

use std::fs;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[derive(Debug)]
pub struct Usage {
    pub resident_mib: f64,
    pub peak_mib: f64,
    pub descriptors: usize,
}

impl Usage {
    pub fn of(pid: u32) -> Self {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("the gateway has died");
        let mib = |name: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(name)).expect("the gateway has died");
            line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
        };
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
        Self { resident_mib: mib("VmRSS:"), peak_mib: mib("VmHWM:"), descriptors }
    }
}

/// Raises this process's own open-file limit as far as it may, which must be at least this far.
pub fn need_open_files(count: u64) {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    assert!(maximum.is_none_or(|limit| limit >= count), "this test needs a hard limit of {count} open files");
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}
