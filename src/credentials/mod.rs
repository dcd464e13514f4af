//! Records of who has access. None holds a secret, and none decides anything: losing them loses no access.

mod history;
pub mod issued;
mod list;
mod record;
mod stored;

pub use history::History;
pub use list::{FORMAT_VERSION, List, Listed};
pub use record::{Kind, Record};

#[cfg(test)]
mod tests;
