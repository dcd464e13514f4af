//! An offering controller: several nodes that serve one state.

mod bakery;
mod consume;
mod controller;
mod http;
mod relations;
mod rpc;
mod session;
mod state;
mod users;
mod world;

pub use self::controller::Identity;
pub use self::controller::Offerer;
pub use self::state::{Call, History, Joined};
use self::state::{Origin, State};
pub use self::world::{ExternalSecret, Model, Offer, Redirect, Release, Secret, Space, World};
