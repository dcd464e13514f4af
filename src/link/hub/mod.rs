//! The public end of links.

mod callers;
mod handshake;
mod settings;
mod state;

pub use self::state::Hub;
use self::state::{Link, Port, SiteState, State};
