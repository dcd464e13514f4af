//! The tasks that carry workloads' connections.

use tokio_util::task::TaskTracker;

/// A drain waits for those that began before it. Later ones are served meanwhile, and do not prolong it.
#[derive(Clone, Default)]
pub struct Forwards {
    pub awaited: TaskTracker,
    late: TaskTracker,
}

impl Forwards {
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        if self.awaited.is_closed() { &self.late } else { &self.awaited }.spawn(work);
    }

    pub fn start_drain(&self) {
        self.awaited.close();
        self.late.close();
    }

    pub async fn all_ended(&self) {
        tokio::join!(self.awaited.wait(), self.late.wait());
    }
}
