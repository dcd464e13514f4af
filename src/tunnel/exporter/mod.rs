//! The end of a tunnel that dials the workloads.

mod export;
mod policy;
mod port;

pub use export::{Export, ExportSettings};
pub use policy::Policy;
pub use port::ExportPort;
