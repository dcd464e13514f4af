//! Renewing a consumer's macaroons for it: take the challenge, have it discharged, and repeat the call.
//!
//! Juju suspends a relation if the consumer's own discharge request fails for any reason. When the gateway
//! makes that request, the worst that a fault can cost is a reconnect.

mod cache;
mod state;
mod steps;

pub use cache::RenewalCache;
pub(super) use state::{CacheKeys, Repeatable};
pub use state::{RenewalOutcome, Spliced};
