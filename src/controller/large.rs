//! Where large messages wait to be inspected, away from the runtime's threads.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// An inspection makes a few copies of its message, which `max_buffered` does not see.
const BYTES_AT_ONCE: u32 = 64 << 20;
/// So that there are at most 16 threads.
const LEAST_BYTES: u32 = BYTES_AT_ONCE / 16;

pub struct Queue(Arc<Semaphore>);

impl Default for Queue {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(BYTES_AT_ONCE as usize)))
    }
}

impl Queue {
    /// Waits until a message of this size may be inspected. One of any size leaves room for others.
    pub async fn enter(&self, size: usize) -> Option<OwnedSemaphorePermit> {
        let bytes = u32::try_from(size).unwrap_or(u32::MAX).clamp(LEAST_BYTES, BYTES_AT_ONCE * 3 / 4);
        self.0.clone().acquire_many_owned(bytes).await.ok()
    }
}
