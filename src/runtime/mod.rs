//! Wiring: start, reload and drain.
//!
//! A reload makes a [`plan`], binds its [`sockets`], and commits it as a new [`generation`]. Only the first
//! two steps can fail, and only the last starts or stops anything.

mod accept;
mod access;
mod credentials;
mod drain;
mod gateway;
mod generation;
mod plan;
mod sockets;
mod status;
#[cfg(test)]
mod tests;
mod watch;
mod withdrawn;

pub use gateway::Gateway;
use gateway::Running;
pub use plan::ApplyError;
