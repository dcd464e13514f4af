//! Tunnels in a Kubernetes cluster: an exporter lists the names there, and an importer makes Services of them.
//!
//! kube-proxy changes a connection's destination before the pod sees it, so each imported name and port has a
//! port of its own on the importer's pods. The `ledger` says which, and the `reconciler` makes objects match it.

mod api;
mod catalog;
mod importer;
mod ledger;
mod listing;
mod objects;
mod rbac;
mod reconciler;
#[cfg(test)]
#[cfg(feature = "kubernetes")]
mod tests;
mod writer;

pub use catalog::Catalog;
pub use importer::{OnConnection, ServiceImporter};
pub use ledger::MAX_POD_PORTS;
pub use listing::Listing;
pub use rbac::manifests;
