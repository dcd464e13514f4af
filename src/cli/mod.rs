//! The command line: one file per command.

mod access;
mod admit;
mod args;
mod check;
mod completions;
mod consume;
mod credentials;
mod demo;
mod dispatch;
mod doctor;
#[cfg(test)]
mod documented;
mod grant;
mod init;
mod invite;
mod login;
mod offer_file;
mod offers;
mod revoke;
mod rotate_key;
mod routes;
mod run;
mod status;
mod token;

use args::{ConfigFile, Usage};
pub use dispatch::main;
