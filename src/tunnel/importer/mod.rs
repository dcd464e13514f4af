//! The end of a tunnel that workloads dial.

mod dns;
mod forwarder;
mod import;
mod names;
pub mod question;
mod redirect;
pub mod self_test;
mod state;
mod table;

pub use import::Import;
pub use question::MAX_QUESTION;
pub use state::Importer;
