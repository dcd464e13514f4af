//! Reaching a controller: which addresses may be dialled, which of them work, and dialling the best.

mod dns;
mod streak;

pub use dns::{LookupError, Resolution, Resolver};
pub use streak::{HealthState, Streak, jittered};
