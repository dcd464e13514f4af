//! The real binary between simulated controllers. One crate, because each costs a link.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "helpers fail as tests do")]

mod harness;

mod demo;
mod refusals;
mod relations;
mod routing;
mod users;
