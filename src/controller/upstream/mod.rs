//! Reaching a controller: which addresses may be dialled, which of them work, and dialling the best.
//!
//! [`policy`] judges addresses and [`health`] orders them, both without I/O. For each controller an
//! [`Upstream`] keeps a [`addresses`] of them, with a [`monitor`] on each that may be dialled.

mod address_set;
mod check_once;
mod context;
mod dial;
mod endpoint;
mod failure;
mod health;
mod idle;
mod learned;
mod monitor;
mod policy;
mod pool;
mod probe;
mod request;
mod status;
mod warm;

pub use crate::dial::dns::{Resolution, Resolver};
pub use crate::dial::lookup::LookupError;
pub use crate::dial::streak::{HealthState, Streak, jittered};
pub use check_once::{Diagnosis, diagnose, dial};
pub use endpoint::{Lease, Node};
pub use failure::Stage;
pub use policy::{AddressOrigin, Eligibility};
pub use pool::Upstream;
pub use request::Reply;
pub use status::{CandidateStatus, ProbeResult, UpstreamStatus};

#[cfg(test)]
mod tests;
