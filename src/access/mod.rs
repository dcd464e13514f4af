//! Who is revoked and what is admitted.
//!
//! A [`Store`] holds the [`Entries`] that operators make, and each replica's [`Memory`] of them. A [`Follower`]
//! joins the two into the [`Access`] that is in force, which is the one rule that everything else asks.

mod edits;
mod files;
mod follower;
mod journal;
mod memory;
mod rule;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::time::SystemTime;

pub use files::Files;
pub use follower::{AccessStatus, AuditEvent, Follower};
pub use journal::{Entry, Journal};
pub use memory::{Entries, Memory};
pub use rule::{Access, Standing};

use crate::config::{Admitted, ConfigError, Subject, ValueError};
use crate::juju::ControllerUuid;
use crate::text::excerpt;

/// Where the state of access is kept.
pub trait Store {
    /// Every sound entry. What cannot be read is left out, and never lifts anything.
    fn entries(&self) -> Entries;
    /// Makes all of the edits or none. Nothing that another makes at the same time is lost.
    fn edit(&self, edits: &[Edit], author: &Author, is_dry_run: bool) -> Result<Outcome, EditError>;
    /// `None` if nothing was ever saved.
    fn memory(&self) -> Result<Option<Memory>, String>;
    fn save_memory(&self, memory: &Memory) -> Result<(), String>;
}

/// The times of a subject's revocations, by which an undo names them.
pub type Revocations = BTreeMap<Subject, BTreeSet<String>>;

#[derive(Clone, Debug)]
pub enum Edit {
    Revoke(Subject),
    /// With the revocations of the subject that replicas hold, which this store may not know.
    Lift(Subject, BTreeSet<String>),
    Admit {
        controller: ControllerUuid,
        fingerprint: String,
        claims: Admitted,
    },
}

#[derive(Debug)]
pub struct Outcome {
    /// Where the edits are, for a person.
    pub place: String,
    /// For each edit, whether it changed anything.
    pub is_new: Vec<bool>,
    /// What changes, for whoever must make the edit by hand.
    pub snippet: String,
    pub warning: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum EditError {
    #[error(transparent)]
    Unreadable(#[from] ConfigError),
    /// The edit makes no sense.
    #[error(transparent)]
    Refused(#[from] ValueError),
    #[error("cannot edit {}: {cause}; use --print, and make the change where the file comes from", path.display())]
    Unwritable { path: PathBuf, cause: io::Error },
    /// A write that got no answer may have been made.
    #[error("the change may not be recorded, so run this again: {0}")]
    Cluster(String),
}

impl From<String> for EditError {
    fn from(cause: String) -> Self {
        Self::Cluster(cause)
    }
}

/// Who runs a command, and when. The gateway's audit trail repeats it.
#[derive(Clone, Debug)]
pub struct Author {
    pub by: String,
    pub at: String,
}

impl Author {
    pub fn now() -> Self {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        let by = variable("CMR_GATEWAY_OPERATOR").unwrap_or_else(|| {
            let user = ["SUDO_USER", "USER", "LOGNAME"].into_iter().find_map(variable);
            let user = user.unwrap_or_else(|| format!("uid-{}", rustix::process::getuid().as_raw()));
            format!("{user}@{}", host_name())
        });
        // Twice, since making text printable can lengthen it.
        let by = excerpt(&excerpt(by.trim(), 99), 99);
        Self { by, at: humantime::format_rfc3339_micros(SystemTime::now()).to_string() }
    }
}

pub fn host_name() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned()
}
