//! The store of a gateway on a machine: entries in the configuration and its `access_file`, and the memory in
//! `state_dir`.

use std::cell::Cell;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::edits::Planner;
use super::{Author, Edit, EditError, Entries, Entry, Memory, Outcome, Store};
use crate::config::edit::{self, Draft};
use crate::config::{self, AccessLists, Action, Change, Location, Subject, ValueError};
use crate::files;

const MEMORY_VERSION: u64 = 1;

pub struct Files<'a>(pub &'a Location);

#[derive(Serialize, Deserialize)]
struct MemoryFile<M> {
    version: u64,
    #[serde(flatten)]
    memory: M,
}

impl Store for Files<'_> {
    fn entries(&self) -> Entries {
        let (mut lists, mut is_partial) = (AccessLists::default(), false);
        // An undo writes the configuration first, so read it last, or its record could be seen beside the old entry.
        for path in self.0.access_file.iter().chain([&self.0.path]) {
            is_partial |= lists.add_file(path).is_err();
        }
        Entries { is_partial, ..Entries::new(lists, self.0.controllers.clone()) }
    }

    fn edit(&self, edits: &[Edit], author: &Author, is_dry_run: bool) -> Result<Outcome, EditError> {
        let unwritable = |path: &Path| {
            let path = path.to_owned();
            move |cause| EditError::Unwritable { path, cause }
        };
        let _lock = (!is_dry_run)
            .then(|| edit::lock(self.target()))
            .transpose()
            .map_err(unwritable(self.target()))?;
        let mut own = AccessLists::default();
        own.add_file(self.target())?;
        let (own, memory) = (Entries::new(own, self.0.controllers.clone()), self.memory().ok().flatten());
        let mut planner = Planner::new(author, own, self.entries(), memory.unwrap_or_default());
        let (mut editor, mut is_new) = (Editor::open(self)?, Vec::new());
        for edit in edits {
            let entries = planner.plan(edit)?;
            editor.write(&entries)?;
            is_new.push(!entries.is_empty());
        }
        let changed: Vec<_> =
            editor.main.iter().chain([&editor.target]).filter(|draft| draft.is_changed()).collect();
        let snippet = |draft: &&Draft| match changed.len() {
            1 => draft.snippet(),
            _ => format!("# In {}\n{}", draft.path.display(), draft.snippet()),
        };
        let snippet = if is_dry_run { changed.iter().map(snippet).collect() } else { String::new() };
        let mut outcome =
            Outcome { place: self.target().display().to_string(), is_new, snippet, warning: None };
        if !is_dry_run && !changed.is_empty() {
            changed.iter().try_for_each(|draft| draft.check_writable().map_err(unwritable(&draft.path)))?;
            changed.iter().try_for_each(|draft| draft.save().map_err(unwritable(&draft.path)))?;
            outcome.warning = self.update_memory().err();
        }
        Ok(outcome)
    }

    fn memory(&self) -> Result<Option<Memory>, String> {
        Ok(files::read_versioned(&self.memory_path(), MEMORY_VERSION)?.map(|file: MemoryFile<_>| file.memory))
    }

    fn save_memory(&self, memory: &Memory) -> Result<(), String> {
        let (path, file) = (self.memory_path(), MemoryFile { version: MEMORY_VERSION, memory });
        fs::create_dir_all(&self.0.state_dir)
            .and_then(|()| files::replace(&path, &serde_json::to_vec(&file)?, files::PUBLIC))
            .map_err(|error| format!("cannot write {}: {error}", path.display()))
    }
}

impl Files<'_> {
    /// The file that edits go to.
    pub fn target(&self) -> &Path {
        self.0.access_file.as_ref().unwrap_or(&self.0.path)
    }

    pub fn memory_path(&self) -> PathBuf {
        self.0.state_dir.join("access.json")
    }

    pub fn is_access_file_lost(&self) -> bool {
        self.0.access_file.as_ref().is_some_and(|file| file.symlink_metadata().is_err())
    }

    /// Makes the access file if it is lost, and writes back the revocations that only the memory has. Returns how
    /// many those are. With no memory it fails, unless `may_be_empty`.
    pub fn restore(&self, may_be_empty: bool, author: &Author) -> anyhow::Result<usize> {
        let (file, memory) = (self.target(), self.memory().ok().flatten());
        if self.is_access_file_lost() {
            ensure!(
                memory.is_some() || may_be_empty,
                "nothing was written: {} has keys, but neither {} nor {} says what was revoked. Restore the lost files \
                 from a backup or a replica. Only if nothing was revoked there, or all of it may come back in, pass \
                 --forget-revocations",
                self.0.keys_dir.display(),
                file.display(),
                self.memory_path().display()
            );
            fs::create_dir_all(files::folder_of(file))
                .and_then(|()| {
                    files::create_for_folders_owner(file, config::NEW_ACCESS_FILE.as_bytes(), files::PUBLIC)
                })
                .with_context(|| format!("cannot create {}", file.display()))?;
        }
        let (mut memory, entries) = (memory.unwrap_or_default(), self.entries());
        memory.learn(&entries);
        let edits = Vec::from_iter(memory.missing_from(&entries).into_iter().map(Edit::Revoke));
        if !edits.is_empty() {
            self.edit(&edits, author, false)?;
        }
        Ok(edits.len())
    }

    /// A gateway that is stopped must know of the edit too, in case the file is rolled back before it starts.
    /// Only a gateway starts a memory, because `init` trusts any that it finds to be complete.
    fn update_memory(&self) -> Result<(), String> {
        let Some(mut memory) = self.memory()? else { return Ok(()) };
        memory.learn(&self.entries());
        self.save_memory(&memory)
    }
}

/// Turns entries into changes of the files' text.
struct Editor<'a> {
    location: &'a Location,
    target: Draft,
    /// The configuration, if that is not the target. Only an undo changes it.
    main: Option<Draft>,
}

impl<'a> Editor<'a> {
    fn open(store: &Files<'a>) -> Result<Self, EditError> {
        let main = store.0.access_file.as_ref().and_then(|_| Draft::open(&store.0.path).ok());
        Ok(Self { location: store.0, target: Draft::open(store.target())?, main })
    }

    /// The entries of one edit. After a user's undo comes that of the user's tag.
    fn write(&mut self, entries: &[Entry]) -> Result<(), ValueError> {
        let [entry @ (Entry::Change(change) | Entry::Admission { change, .. }), rest @ ..] = entries else {
            return Ok(());
        };
        let mut keeps_tag = false;
        match (entry, &change.subject) {
            (Entry::Admission { controller, claims, .. }, Subject::Id { id }) => {
                let user = Subject::User { user: claims.user.clone(), controller: *controller };
                self.target.append(self.table_of(&user), "admitted", claims.entry(id))?;
            }
            _ if change.action == Action::Lifted => keeps_tag = self.lift(change)?,
            (_, subject) => self.revoke(subject)?,
        }
        self.target.append(None, "access_changes", change.entry())?;
        if keeps_tag { Ok(()) } else { self.write(rest) }
    }

    fn revoke(&mut self, subject: &Subject) -> Result<(), ValueError> {
        let (table, key) = (self.table_of(subject), key_of(subject));
        match subject {
            Subject::Id { id } => self.target.append(None, key, id),
            Subject::User { .. } if table.is_none() => Ok(()),
            Subject::User { user, .. } => {
                let looks_like_tag = user.starts_with("user-") && !user.contains('@');
                self.target.append(
                    table,
                    key,
                    if looks_like_tag { format!("{user}@local") } else { user.clone() },
                )
            }
        }
    }

    /// Returns whether the files had the user's tag as `user-bob@local`, which does not mean bob.
    fn lift(&mut self, change: &Change) -> Result<bool, ValueError> {
        let (subject, has_literal_tag) = (&change.subject, Cell::new(false));
        let names = |entry: &str| match subject {
            Subject::Id { id } => config::parse_id(entry).is_ok_and(|entry| entry == *id),
            Subject::User { user, .. } => config::users_in(entry).is_ok_and(|users| {
                has_literal_tag
                    .update(|has| has || users.iter().all(|it| it.strip_prefix("user-") == Some(user)));
                users.contains(user)
            }),
        };
        let tables = self.tables_of(subject);
        let remove = |draft: &mut Draft| {
            tables.iter().filter(|&&table| draft.remove(table, key_of(subject), names)).count()
        };
        if let Some(main) = &mut self.main
            && remove(main) > 0
        {
            main.append(None, "access_changes", change.entry())?;
        }
        remove(&mut self.target);
        Ok(has_literal_tag.get())
    }

    fn table_of(&self, subject: &Subject) -> Option<&'a str> {
        self.tables_of(subject).into_iter().next().flatten()
    }

    /// The controllers' tables that may list the subject, where `None` is the top level.
    fn tables_of(&self, subject: &Subject) -> Vec<Option<&'a str>> {
        let Subject::User { controller, .. } = subject else { return vec![None] };
        self.location
            .controllers
            .iter()
            .filter(|(_, uuid)| *uuid == controller)
            .map(|(name, _)| Some(&**name))
            .collect()
    }
}

fn key_of(subject: &Subject) -> &'static str {
    if matches!(subject, Subject::Id { .. }) { "revoked_ids" } else { "revoked_users" }
}
