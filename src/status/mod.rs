//! One model of what the gateway sees, and its problems, tables, page, metrics and routes.
//!
//! Something new to show takes a field in `model`, a function each in `sections` and `metrics`, and a line
//! in `problems`.

mod auth;
mod certificates;
mod client;
pub mod credentials;
pub mod findings;
mod link_ends;
mod metrics;
mod model;
mod page;
mod problems;
pub mod replicas;
mod routes;
pub mod sections;
pub mod table;

pub use certificates::{CertificateStatus, certificates};
pub use client::{Endpoint, FetchError};
pub use link_ends::EndKind;
pub use model::*;
pub use problems::Assessment;
pub use replicas::ReplicaFingerprint;
pub use routes::{StatusProvider, serve};
pub use table::counted;
