//! Records of who has access. None holds a secret, and none decides anything: losing them loses no access.

mod history;
pub mod issued;
mod list;
mod record;

pub use history::History;
pub use list::{FORMAT_VERSION, List, Listed};
pub use record::{Kind, Record};

/// Of the stored files. Raised only for a change that older releases cannot ignore; they skip unknown fields.
const VERSION: u64 = 1;

#[cfg(test)]
mod tests;
