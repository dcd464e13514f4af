//! Reaching a controller: which addresses may be dialled, which of them work, and dialling the best.
//!
//! [`policy`] judges addresses and [`health`] orders them, both without I/O. For each controller an
//! [`Upstream`] keeps an [`address_set`], with a [`monitor`] on each address that may be dialled.
//! Commands use [`check_once`], which starts nothing in the background.

mod address_set;
mod check_once;
mod context;
mod dial;
mod discharge;
mod endpoint;
mod health;
mod idle;
mod learned;
mod monitor;
mod policy;
mod pool;
mod probe;
mod remedies;
mod request;
mod status;
mod warm;

pub use check_once::{CheckOnce, Diagnosis, diagnose};
pub use dial::Destination;
pub use discharge::{Reply, discharge_request};
pub use endpoint::{Lease, Node};
pub use health::ProbeResult;
pub use policy::{AddressOrigin, Eligibility};
pub use pool::Upstream;
pub use status::{CandidateStatus, UpstreamStatus};
pub use warm::is_quiet;

#[cfg(test)]
mod tests;
