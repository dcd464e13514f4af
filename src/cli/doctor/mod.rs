//! `doctor`: a fresh, staged diagnosis of everything that the configuration names, with remedies.

mod advertise;
mod checks;
mod command;
mod output;
mod rewrites;
mod tunnels;

pub use command::{Args, run};

/// Enough to get through hundreds of controllers, without a burst that would time out its own checks.
const AT_ONCE: usize = 16;
