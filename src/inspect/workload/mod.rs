//! What related workloads learn of each other's addresses: the rewrites, and findings where one is missing.

mod finding;

pub use finding::{Finding, FindingKind};
