//! Reading a secret for the consumer: a reference into a listed backend is replaced by the value, so that
//! the backend's address and token stay in their cloud.

mod state;
mod steps;

pub use state::FetchOutcome;
pub(super) use state::Fetching;
