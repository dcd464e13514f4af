//! The configuration file, parsed once into types that cannot be wrong.

mod model;

use std::path::Path;

pub use model::*;

/// Every mistake in a configuration file.
#[derive(Debug, thiserror::Error)]
#[error("invalid configuration")]
pub struct Invalid;

pub fn load(_path: &Path) -> Result<Config, Invalid> {
    Err(Invalid)
}
