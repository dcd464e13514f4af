//! The real binary between simulated controllers. One crate, because each costs a link.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "helpers fail as tests do")]

mod harness;

mod addresses;
mod demo;
mod doctor;
mod refusals;
mod relations;
mod routing;
mod users;
