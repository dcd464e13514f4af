//! The end of a tunnel that dials the workloads.

mod export;
mod port;

pub use export::{Export, ExportSettings};
pub use port::ExportPort;
