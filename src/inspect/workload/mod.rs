//! What related workloads learn of each other's addresses: the rewrites, and findings where they fall short.

mod edits;
mod egress;
mod events;
mod finding;
mod hosts;
mod interface;
mod observation;
mod ports;
mod reachability;
mod secrets;
mod settings;
mod snippets;
#[cfg(test)]
mod tests;

pub use events::{EventContext, ingress_networks, registration, towards_consumer, towards_offerer};
pub use finding::{Evidence, Finding};
pub use interface::Interface;
pub use observation::{Coverage, DataPart, FindingKind, FindingObserver, Observation, Publisher, RelationId};
pub use secrets::secret;
pub use snippets::Snippets;
