//! The admin listener, which is read-only, and the client that commands use to ask it.

mod access;
mod certificates;
mod client;
mod metrics;
mod model;
mod page;
mod routes;
mod sections;
mod table;

use std::sync::Arc;

pub use certificates::{CertificateStatus, certificates};
pub use client::{Endpoint, FetchError};
pub use model::*;
pub use routes::serve;
pub use table::{counted, milliseconds, write};

use crate::config::Config;
use crate::keys::Keys;

/// What the routes need of a running gateway. All but `status` are cheap.
pub trait StatusProvider: Send + Sync {
    fn status(&self) -> Status;
    /// Listening and not draining, whatever the controllers' health.
    fn is_ready(&self) -> bool;
    /// Whether the controller has a healthy address, or `None` if there is no such controller.
    fn is_controller_healthy(&self, name: &str) -> Option<bool>;
    /// The configuration in force.
    fn config(&self) -> Arc<Config>;
    fn keys(&self) -> Arc<Keys>;
}
