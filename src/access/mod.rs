//! Who is revoked and what is admitted: the rule, and where its state is stored.

mod rule;

pub use rule::Access;

/// What an operator must know of the stored state.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct AccessStatus {
    /// Revocations that are in force, although no file lists them.
    pub missing: usize,
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

pub fn host_name() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned()
}
