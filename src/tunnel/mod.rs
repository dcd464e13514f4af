//! Exports and imports: workloads in one cloud reach those of another under their own names, IPs and ports.
//!
//! An importer keeps a link to every address of an exporter, and opens one stream on it for each connection
//! and each DNS question. The exporter alone decides what is dialled.

#[cfg_attr(not(feature = "kubernetes"), allow(dead_code))]
pub mod cluster;
mod diagnosis;
mod export;
mod importer;
pub mod machine;
mod policy;
pub mod probe;
mod status;
#[cfg(test)]
mod tests;

pub use diagnosis::{diagnose_export, diagnose_import};
pub use export::{Export, ExportSettings};
#[cfg(any(test, fuzzing))]
pub use importer::question;
pub use importer::{Import, Importer, MAX_QUESTION, self_test};
pub use policy::Policy;
pub use status::{ExportStatus, ImportStatus, ImporterStatus, ServiceImporterStatus};
