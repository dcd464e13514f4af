//! Workloads' connections: the tasks that carry them, and the audit line of each.

use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::HostPort;
use super::copy::Traffic;

/// A drain waits for those that began before it. Later ones are served meanwhile, and do not prolong it.
#[derive(Clone, Default)]
pub struct Forwards {
    pub awaited: TaskTracker,
    pub late: TaskTracker,
    /// Links' streams, which last until the other end has all that was written to them.
    pub streams: TaskTracker,
    /// Exports' streams, counted apart because an export's link may itself be one of `streams`.
    pub export_streams: TaskTracker,
}

impl Forwards {
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        if self.awaited.is_closed() { &self.late } else { &self.awaited }.spawn(work);
    }

    pub fn start_drain(&self) {
        self.awaited.close();
        self.late.close();
        self.streams.close();
        self.export_streams.close();
    }

    pub async fn all_ended(&self, close_export_links: impl FnOnce()) {
        tokio::join!(self.awaited.wait(), self.late.wait());
        self.export_streams.wait().await;
        close_export_links();
        self.streams.wait().await;
    }
}

/// What carries a workload's connection: its name, and for a tunnel the id of the invitation.
pub enum Carrier<'a> {
    Service(&'a str),
    Import {
        name: &'a str,
        id: Option<&'a str>,
    },
    /// `unit` is the caller's address, on the importer's word.
    Export {
        name: &'a str,
        id: &'a str,
        unit: IpAddr,
    },
}

/// Writes the audit line when it is dropped, so also for a task that is cancelled.
pub struct WorkloadConnection<'a> {
    carrier: Carrier<'a>,
    source: IpAddr,
    target: &'a HostPort,
    since: Instant,
    pub traffic: Traffic,
}

impl<'a> WorkloadConnection<'a> {
    pub fn begin(carrier: Carrier<'a>, source: IpAddr, target: &'a HostPort) -> Self {
        Self { carrier, source, target, since: Instant::now(), traffic: Traffic::default() }
    }
}

impl Drop for WorkloadConnection<'_> {
    fn drop(&mut self) {
        let (service, import, export, id, unit) = match self.carrier {
            Carrier::Service(name) => (Some(name), None, None, None, None),
            Carrier::Import { name, id } => (None, Some(name), None, id, None),
            Carrier::Export { name, id, unit } => (None, None, Some(name), Some(id), Some(unit)),
        };
        tracing::info!(
            target: "audit::workload",
            service,
            import,
            export,
            source = %self.source.to_canonical(),
            unit = unit.map(tracing::field::display),
            host = %self.target.host,
            port = self.target.port,
            id,
            bytes_in = self.traffic.from_caller.load(Relaxed),
            bytes_out = self.traffic.to_caller.load(Relaxed),
            duration = self.since.elapsed().as_millis() as f64 / 1000.0,
            "workload connection"
        );
    }
}
