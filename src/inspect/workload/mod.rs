//! What related workloads learn of each other's addresses: the rewrites, and findings where one is missing.

mod egress;
mod events;
mod finding;
mod hosts;
mod observer;
mod reachability;
mod settings;
#[cfg(test)]
mod tests;

pub use events::EventContext;
pub use events::{ingress_networks, secret_backend, towards_consumer, towards_offerer};
#[cfg(test)]
pub use finding::FindingKind;
pub use finding::{DataPart, Evidence, Finding, Observation};
pub use observer::{FindingObserver, RelationId};
