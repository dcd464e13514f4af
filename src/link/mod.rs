//! Links: a site dials out to a hub, and the hub carries its callers back over that connection.

mod status;

pub use status::*;
