//! One replica's view of the store: what is in force, what the operator must mend, and what is new to audit.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Access, Entries, Memory, Store};
use crate::config::{Action, Change, Subject};
use crate::text::counted;

const MOST_NAMED: usize = 10;
/// In place of an author, for an entry that has no record.
const BY_HAND: &str = "unknown (the file was edited by hand)";

#[derive(Default)]
pub struct Follower {
    memory: Memory,
    pub access: Arc<Access>,
    pub status: AccessStatus,
    /// Until it has read the store once, a replica cannot tell which admissions are new.
    has_read: bool,
}

/// What an operator must know of the stored state.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AccessStatus {
    /// Revocations that are in force, although no file lists them.
    pub missing: usize,
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

/// A line for the audit trail.
#[derive(Debug, PartialEq)]
pub struct AuditEvent {
    pub action: Action,
    pub subject: Subject,
    pub by: String,
    pub at: Option<String>,
}

impl Follower {
    /// Reads the store, calls `enforce` with what is then in force, and saves the memory. `valid` are the entries of
    /// the configuration in force. Its admissions stay, so that a typo cuts no relation.
    pub fn refresh(
        &mut self,
        store: &dyn Store,
        valid: Entries,
        enforce: impl FnOnce(&mut Self, Vec<AuditEvent>),
    ) {
        let (mut entries, saved) = (store.entries(), store.memory());
        let has_baseline = self.has_read || matches!(saved, Ok(Some(_)));
        self.memory.merge(saved.clone().ok().flatten().unwrap_or_default());
        let before = self.memory.revoked.clone();
        self.memory.learn(&entries);
        let mut moves = self.access.moves.write();
        self.memory.merge(Memory { moves: std::mem::take(&mut moves), ..Memory::default() });
        moves.clone_from(&self.memory.moves);
        drop(moves);
        let kept = entries.is_partial.then(|| self.access.admitted.clone());
        for (fingerprint, admissions) in valid.admitted.into_iter().chain(kept.into_iter().flatten()) {
            entries.admitted.entry(fingerprint).or_insert(admissions);
        }

        let mut events = self.new_records(&entries);
        let [revoked, admitted] = [Action::Revoked, Action::Admitted].map(|action| entries.standing(action));
        let by_hand = |action, subject| AuditEvent { action, subject, by: BY_HAND.into(), at: None };
        let new = entries
            .revoked
            .iter()
            .filter(|it| has_baseline && !before.contains_key(it) && !revoked.contains_key(it));
        events.extend(new.map(|subject| by_hand(Action::Revoked, subject.clone())));
        let new = entries.admitted.keys().filter(|id| self.has_read && !self.access.is_admitted(id));
        let new = new.map(|id| Subject::id(id)).filter(|subject| !admitted.contains_key(subject));
        events.extend(new.map(|subject| by_hand(Action::Admitted, subject)));

        // A file that cannot be read is reported by the reload, and may well hold them.
        let missing = if entries.is_partial { Vec::new() } else { self.memory.missing_from(&entries) };
        self.access = Arc::new(Access::new(self.memory.revoked.clone(), entries, self.access.moves.clone()));
        let unread = saved
            .as_ref()
            .err()
            .map(|cause| format!("revocations that left the files are forgotten: {cause}"));
        let problems = self.describe(&missing).into_iter().chain(unread).collect();
        self.status = AccessStatus { missing: missing.len(), problems, warnings: Vec::new() };
        self.has_read = true;
        enforce(self, events);

        // A memory that cannot be read may be a newer release's, so it is never overwritten.
        if saved.is_ok_and(|saved| saved.as_ref() != Some(&self.memory))
            && let Err(cause) = store.save_memory(&self.memory)
            && !self.memory.revoked.is_empty()
        {
            self.status
                .warnings
                .push(format!("{cause}; a restart would forget a revocation that left the files"));
        }
    }

    /// Whether a consumer has been redirected since the last refresh, for a model that was not known to have moved.
    pub fn has_new_moves(&self) -> bool {
        *self.access.moves.read() != self.memory.moves
    }

    /// Whether the audit trail lacks this change. It counts as logged from then on, across restarts.
    pub fn mark_logged(&mut self, change: String) -> bool {
        self.memory.logged.insert(change)
    }

    fn new_records(&mut self, entries: &Entries) -> Vec<AuditEvent> {
        let new = entries.changes.iter().filter(|Change { subject, at, .. }| {
            self.mark_logged(match subject {
                Subject::Id { id } => format!("{at} {id}"),
                Subject::User { user, controller } => format!("{at} {user} {controller}"),
            })
        });
        let event = |Change { action, subject, by, at, .. }| AuditEvent { action, subject, by, at: Some(at) };
        new.cloned().map(event).collect()
    }

    fn describe(&self, missing: &[Subject]) -> Option<String> {
        let flags = missing.iter().take(MOST_NAMED).map(|subject| match subject {
            Subject::Id { id } => format!("\n--id {id}"),
            Subject::User { user, controller } => {
                format!("\n--user {user} --controller {}", self.access.name_of(*controller))
            }
        });
        let more = if missing.len() > MOST_NAMED { "\n..." } else { "" };
        (!missing.is_empty()).then(|| {
            format!(
                "the files have lost {} that nobody undid, which this gateway still enforces; restore the files, or \
                 run `cmr-gateway revoke` for each, with --undo to let it back in:{}{more}",
                counted(missing.len() as u64, "revocation"),
                String::from_iter(flags)
            )
        })
    }
}
