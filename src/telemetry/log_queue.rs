//! The lines that wait for the log's reader, and which of them are dropped when there are too many.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use tracing::Metadata;
use tracing_subscriber::fmt::MakeWriter;

pub const AUDIT: &str = "audit";
/// The name of the event that logs a refusal.
pub const REFUSAL: &str = "refusal";
const MAX_LINES: usize = 8192;
const MAX_BYTES: usize = 8 << 20;

/// The least is dropped first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    Ordinary,
    /// Audit lines that a caller with no credential can cause: refusals and workloads' connections.
    Traffic,
    Audit,
}

/// A line's priority and, for an audit line, its event's name, which by default is its place in the source.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Kind(Priority, &'static str);

const ORDINARY: Kind = Kind(Priority::Ordinary, "");

impl Kind {
    fn of(event: &Metadata<'_>) -> Self {
        let priority = match event.target().strip_prefix(AUDIT) {
            Some("::workload") => Priority::Traffic,
            Some("") if event.name() == REFUSAL => Priority::Traffic,
            Some(rest) if rest.is_empty() || rest.starts_with("::") => Priority::Audit,
            _ => return ORDINARY,
        };
        Self(priority, event.name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dropped {
    pub all: u64,
    pub audit: u64,
}

/// A line's number in the log, and its text.
type Line = (u64, Box<[u8]>);

struct Lines {
    /// No list is empty.
    waiting: BTreeMap<Kind, VecDeque<Line>>,
    count: usize,
    bytes: usize,
    next_number: u64,
    is_writing: bool,
    dropped: Dropped,
}

impl Lines {
    /// When full, drops the newest line of the lowest priority, from the kind that has the most lines waiting.
    /// So a flood of one audit message costs only that message's lines.
    fn push(&mut self, kind: Kind, line: Box<[u8]>) {
        (self.count, self.bytes) = (self.count + 1, self.bytes + line.len());
        self.waiting.entry(kind).or_default().push_back((self.next_number, line));
        self.next_number += 1;
        while (self.count > MAX_LINES || self.bytes > MAX_BYTES)
            && let Some((&kind, _)) =
                self.waiting.iter().min_by_key(|(kind, lines)| (kind.0, Reverse(lines.len())))
        {
            self.take(kind, VecDeque::pop_back);
            self.count_dropped(kind);
        }
    }

    fn pop_oldest(&mut self) -> Option<(Kind, Box<[u8]>)> {
        let (&kind, _) =
            self.waiting.iter().min_by_key(|(_, lines)| lines.front().map(|(number, _)| *number))?;
        Some((kind, self.take(kind, VecDeque::pop_front)?))
    }

    fn take(&mut self, kind: Kind, pop: fn(&mut VecDeque<Line>) -> Option<Line>) -> Option<Box<[u8]>> {
        let lines = self.waiting.get_mut(&kind)?;
        let (_, line) = pop(lines)?;
        if lines.is_empty() {
            self.waiting.remove(&kind);
        }
        (self.count, self.bytes) = (self.count - 1, self.bytes - line.len());
        Some(line)
    }

    fn count_dropped(&mut self, kind: Kind) {
        self.dropped.all += 1;
        self.dropped.audit += u64::from(kind != ORDINARY);
    }
}

pub struct LogQueue {
    lines: Mutex<Lines>,
    has_line: Condvar,
    is_flushed: Condvar,
}

impl LogQueue {
    pub const fn new() -> Self {
        let waiting = BTreeMap::new();
        let dropped = Dropped { all: 0, audit: 0 };
        let lines = Lines { waiting, count: 0, bytes: 0, next_number: 0, is_writing: false, dropped };
        Self { lines: Mutex::new(lines), has_line: Condvar::new(), is_flushed: Condvar::new() }
    }

    pub fn dropped(&self) -> Dropped {
        self.lines.lock().dropped
    }

    /// Never returns. Lines are written in the order in which they were logged.
    pub fn write_to(&self, mut out: impl Write) {
        let mut lines = self.lines.lock();
        loop {
            let next = lines.pop_oldest();
            lines.is_writing = next.is_some();
            let Some((kind, line)) = next else {
                self.is_flushed.notify_all();
                self.has_line.wait(&mut lines);
                continue;
            };
            if MutexGuard::unlocked(&mut lines, || out.write_all(&line)).is_err() {
                lines.count_dropped(kind);
            }
        }
    }

    /// Gives the reader `timeout` for all waiting lines, and then as long again for the audit lines alone.
    pub fn flush(&self, timeout: Duration) {
        let mut lines = self.lines.lock();
        let is_busy = |lines: &mut Lines| lines.count > 0 || lines.is_writing;
        self.is_flushed.wait_while_for(&mut lines, is_busy, timeout);
        while lines.take(ORDINARY, VecDeque::pop_back).is_some() {}
        if lines.count > 0 {
            self.is_flushed.wait_while_for(&mut lines, is_busy, timeout);
        }
    }
}

/// The formatter writes each line in one call.
pub struct LineWriter(&'static LogQueue, Kind);

impl Write for LineWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.lines.lock().push(self.1, line.into());
        self.0.has_line.notify_one();
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl MakeWriter<'_> for &'static LogQueue {
    type Writer = LineWriter;

    fn make_writer(&self) -> LineWriter {
        LineWriter(self, ORDINARY)
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> LineWriter {
        LineWriter(self, Kind::of(event))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use tracing::info;

    use super::*;

    /// A queue that nobody has read while `log` ran.
    fn stalled(log: impl FnOnce()) -> &'static LogQueue {
        let queue: &'static LogQueue = Box::leak(Box::new(LogQueue::new()));
        let lines = tracing_subscriber::fmt().with_writer(queue).with_ansi(false).without_time();
        tracing::subscriber::with_default(lines.with_level(false).with_target(false).finish(), log);
        queue
    }

    /// Each run of equal lines, with its length.
    fn runs(queue: &LogQueue) -> Vec<String> {
        let lines: Vec<_> =
            std::iter::from_fn(|| queue.lines.lock().pop_oldest().map(|(_, line)| line)).collect();
        let runs = lines.chunk_by(|one, next| one == next);
        runs.map(|run| format!("{} {}", run.len(), String::from_utf8_lossy(&run[0]).trim())).collect()
    }

    #[test]
    fn audit_lines_displace_ordinary_ones_and_keep_their_order() {
        let queue = stalled(|| {
            info!(target: "audit", "admitted");
            (0..10_000).for_each(|_| info!(target: "auditorium", "ordinary"));
            info!(target: "audit::workload", "connection");
            info!(target: "audit", "revoked");
        });
        assert_eq!(queue.dropped(), Dropped { all: 10_003 - 8192, audit: 0 });
        assert_eq!(runs(queue), ["1 admitted", "8189 ordinary", "1 connection", "1 revoked"]);
    }

    #[test]
    fn floods_of_traffic_displace_no_other_audit_line() {
        let queue = stalled(|| {
            (0..5000).for_each(|_| info!(target: "audit", "secret read"));
            (0..10_000).for_each(|_| info!(target: "audit::workload", "connection"));
            (0..10_000).for_each(|_| info!(name: REFUSAL, target: "audit", "refused"));
            (0..2).for_each(|_| info!(target: "audit", "revoked"));
        });
        assert_eq!(queue.dropped(), Dropped { all: 25_002 - 8192, audit: 25_002 - 8192 });
        assert_eq!(runs(queue), ["5000 secret read", "1595 connection", "1595 refused", "2 revoked"]);
    }

    #[test]
    fn a_flood_of_one_audit_message_costs_only_its_own_lines() {
        let queue = stalled(|| {
            (0..10_000).for_each(|_| info!(target: "audit", "grant used"));
            info!(target: "audit", "revoked");
        });
        assert_eq!(runs(queue), ["8191 grant used", "1 revoked"]);
    }

    #[test]
    fn long_lines_are_bounded_by_their_size() {
        let long = "x".repeat(MAX_BYTES / 8);
        assert_eq!(stalled(|| (0..10).for_each(|_| info!(long))).dropped().all, 3);
    }

    #[test]
    fn a_flush_waits_for_the_writer_and_a_failed_write_is_counted() {
        let (queue, (mut reader, pipe)) = (stalled(|| info!("first")), io::pipe().unwrap());
        std::thread::spawn(|| queue.write_to(pipe));
        let mut line = [0; 6];
        reader.read_exact(&mut line).unwrap();
        assert_eq!(&line, b"first\n");
        drop(reader);
        LineWriter(queue, Kind(Priority::Audit, "")).write_all(b"second\n").unwrap();
        queue.flush(Duration::from_secs(60));
        assert_eq!(queue.dropped(), Dropped { all: 1, audit: 1 });
    }
}
