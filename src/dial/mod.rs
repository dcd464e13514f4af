//! Dialling: DNS, racing, backoff, health streaks, CONNECT and TLS, and why a dial failed.
//!
//! It knows nothing of Juju. One dial is [`Dialer::connect`] and then [`tls`]; [`tcp`] is for a workload's
//! bytes, with no proxy or keepalive. [`Peers`] keeps a connection to every address of a name. The IPs that
//! are never dialled are [`crate::net::forbidden`].
//!
//! A [`Failure`] is only returned. Whoever dialled decides whether to log it, or keep it for the status.

mod backoff;
mod check;
mod dialer;
mod dns;
mod failure;
mod lookup;
#[cfg(test)]
pub mod name_server;
mod peers;
mod proxy;
mod race;
mod resolv_conf;
mod semaphore;
mod streak;

pub use backoff::{Backoff, jittered};
pub use check::{Check, CheckStage, Fault};
pub use dialer::{Dialer, Route, tcp, tcp_any, tls};
pub use dns::HostWatcher;
pub use dns::{Resolution, Resolver};
pub use failure::{Cause, Failure, Stage, within};
pub use lookup::LookupError;
pub use peers::{Peers, Protocol};
pub use race::{Attempt, Pace, race};
pub use resolv_conf::{RESOLVED_STUB, ResolvConf};
pub use semaphore::{LifoSemaphore, Patience, QueueTime};
pub use streak::{HealthState, Streak};
