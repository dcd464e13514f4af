//! Follows revocations and admissions, apart from reloads.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::access::{Access, AccessStatus};

pub struct AccessState(pub Mutex<Arc<Access>>);

impl AccessState {
    pub fn current(&self) -> Arc<Access> {
        self.0.lock().clone()
    }

    pub fn status(&self) -> AccessStatus {
        AccessStatus::default()
    }
}
