//! Reaching a controller: which addresses may be dialled, which of them work, and dialling the best.
//!
//! [`policy`] judges addresses and [`vitals`] orders them, both without I/O. For each controller an
//! [`Upstream`] keeps a [`roster`] of them, with a [`monitor`] on each that may be dialled.

mod context;
mod dial;
mod dns;
mod endpoint;
mod failure;
mod idle;
mod learned;
mod lookup;
mod monitor;
mod policy;
mod pool;
mod probe;
mod race;
mod request;
mod roster;
mod status;
mod streak;
mod survey;
mod turns;
mod vitals;
mod warm;

pub use dns::{Resolution, Resolver};
pub use endpoint::{Lease, Node};
pub use failure::Stage;
pub use lookup::LookupError;
pub use policy::{AddressOrigin, Eligibility};
pub use pool::Upstream;
pub use request::Reply;
pub use status::{CandidateStatus, ProbeResult, UpstreamStatus};
pub use streak::{HealthState, Streak, jittered};
pub use survey::{Diagnosis, diagnose, dial};

#[cfg(test)]
mod tests;
