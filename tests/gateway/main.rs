//! The real binary between simulated controllers. One crate, because each costs a link.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "helpers fail as tests do")]

mod harness;

mod absorb;
mod addresses;
mod admin;
mod check;
mod commands;
mod credentials;
mod demo;
mod doctor;
mod edits;
mod health;
mod limits;
mod links;
mod migration;
mod overload;
mod refusals;
mod relations;
mod reload;
mod renewal;
mod replay;
mod replicas;
mod rewrites;
mod routing;
mod secrets;
mod services;
mod soak;
mod tunnels;
mod users;
