//! The end of a tunnel that workloads dial.

mod dns;
mod import;
mod names;
pub mod question;
mod redirect;
mod state;
mod table;

pub use import::Import;
pub use question::MAX_QUESTION;
pub use redirect::CHECK_PORT;
pub use state::Importer;
