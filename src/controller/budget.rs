//! Relays share `limits.max_buffered` with the streams of links.

use super::ProxyShared;
pub use crate::net::{Held, MemoryBudget, MemoryShare};

impl ProxyShared {
    pub fn memory_budget(&self) -> &MemoryBudget {
        &self.budget
    }
}
