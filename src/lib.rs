//! A proxy that makes Juju cross-model relations work across clouds.
//!
//! The interface is the command line, the configuration file, the admin routes and the metrics.
//! This library exports [`main`] for the binary. [`internal`] serves the project's own tests,
//! benchmarks and fuzz targets, and is no part of the interface.

#![forbid(unsafe_code)]

// A module uses only those below it.
mod cli;
#[cfg(any(test, fuzzing))]
mod fuzz;

mod sim;

mod runtime;

mod status;

mod tunnel;

mod controller;
mod link;
mod service;

mod inspect;

mod dial;

mod cluster_state;

mod credentials;

mod access;

mod keys;

mod config;

mod juju;

#[cfg(feature = "kubernetes")]
mod kubernetes;
mod net;
mod telemetry;

mod clock;
mod files;
mod secret;
mod text;

pub use cli::main;

#[doc(hidden)]
pub mod internal {
    #[cfg(fuzzing)]
    pub mod fuzz {
        pub use crate::fuzz::*;
    }

    pub mod sim {
        pub use crate::sim::*;
    }
}
