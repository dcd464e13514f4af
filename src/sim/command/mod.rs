//! `sim`: the simulators as processes, for Compose and for scripts.

mod consumer;
mod flags;
mod logins;
mod offerer;
mod roles;
mod stage;
mod timer;

pub use roles::{Args, run};
pub use timer::Shutdown;
