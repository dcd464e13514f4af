//! Wiring: start, reload and drain.
//!
//! A reload makes a [`plan`], binds its [`sockets`], and commits it as a new [`generation`]. Only the first
//! two steps can fail, and only the last starts or stops anything.

mod accept;
mod access;
mod credentials;
mod drain;
mod error;
mod gateway;
mod generation;
mod plan;
mod running;
mod sockets;
mod status;
#[cfg(test)]
mod tests;
mod watch;
mod withdrawn;

pub use error::ApplyError;
pub use gateway::Gateway;
use running::Running;
