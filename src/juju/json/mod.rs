//! A JSON tree that opens only as far as it is read, and that refuses what Go would read otherwise.
//!
//! What is never opened is written back byte for byte, so unknown fields and exact numbers survive edits.

mod object;
#[cfg(any(test, fuzzing))]
pub mod oracle;
mod parse;
mod scan;
mod skim;
mod value;
mod walk;

pub use parse::ParsePlan;
pub use value::{Json, JsonError, Object};

#[cfg(test)]
mod tests;
