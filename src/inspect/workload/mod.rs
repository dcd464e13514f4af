//! What related workloads learn of each other's addresses: the rewrites, and findings where they fall short.

mod coverage;
mod edits;
mod egress;
mod events;
mod finding;
mod hosts;
mod interface;
mod observation;
mod observer;
mod ports;
mod reachability;
mod secrets;
mod settings;
mod snippets;
#[cfg(test)]
mod tests;

pub use coverage::Coverage;
pub use events::{EventContext, ingress_networks, registration, towards_consumer, towards_offerer};
pub use finding::{Evidence, Finding};
pub use interface::Interface;
pub use observation::{DataPart, FindingKind, Observation, Publisher};
pub use observer::{FindingObserver, RelationId};
pub use secrets::secret;
pub use snippets::Snippets;
