//! The store of a gateway on a machine: entries in the configuration and its `access_file`, and the memory in
//! `state_dir`.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::{Author, Edit, EditError, Entries, Memory, Outcome, Store};
use crate::config::edit::{self, Draft};
use crate::config::{self, AccessLists, Action, Admitted, Change, Location, Subject, ValueError};
use crate::files;
use crate::juju::ControllerUuid;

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
        let mut editor = Editor::open(self, author)?;
        let is_new = edits.iter().map(|edit| editor.make(edit)).collect::<Result<_, _>>()?;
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

/// Turns edits into changes of the files' text.
struct Editor<'a> {
    location: &'a Location,
    author: &'a Author,
    target: Draft,
    /// The configuration, if that is not the target. Only an undo changes it.
    main: Option<Draft>,
    /// The target's own entries. A revocation that only the configuration has is copied to the target, because a
    /// template may write the configuration anew.
    own: Entries,
    all: Entries,
    in_force: Memory,
}

impl<'a> Editor<'a> {
    fn open(store: &Files<'a>, author: &'a Author) -> Result<Self, EditError> {
        let (location, all, mut own) = (store.0, store.entries(), AccessLists::default());
        own.add_file(store.target())?;
        let mut in_force = store.memory().ok().flatten().unwrap_or_default();
        in_force.learn(&all);
        Ok(Self {
            location,
            author,
            target: Draft::open(store.target())?,
            main: location.access_file.as_ref().and_then(|_| Draft::open(&location.path).ok()),
            own: Entries::new(own, location.controllers.clone()),
            all,
            in_force,
        })
    }

    /// Returns whether anything changed.
    fn make(&mut self, edit: &Edit) -> Result<bool, ValueError> {
        match edit {
            Edit::Revoke(subject) => self.revoke(subject),
            Edit::Lift(subject, elsewhere) => self.lift(subject, elsewhere),
            Edit::Admit { controller, fingerprint, claims } => self.admit(*controller, fingerprint, claims),
        }
    }

    fn revoke(&mut self, subject: &Subject) -> Result<bool, ValueError> {
        let (table, key) = (self.table_of(subject), key_of(subject));
        let is_held = match (subject, table) {
            (Subject::User { .. }, None) => self.own.holds()(subject),
            _ => !self.own.revoked.insert(subject.clone()),
        };
        match (subject, table) {
            _ if is_held => return Ok(false),
            (Subject::Id { id }, _) => self.target.append(None, key, id)?,
            (Subject::User { .. }, None) => {}
            (Subject::User { user, .. }, _) => {
                let looks_like_tag = user.starts_with("user-") && !user.contains('@');
                self.target.append(
                    table,
                    key,
                    if looks_like_tag { format!("{user}@local") } else { user.clone() },
                )?
            }
        }
        self.target.append(None, "access_changes", self.record(Action::Revoked, subject).entry())?;
        Ok(true)
    }

    fn lift(&mut self, subject: &Subject, elsewhere: &BTreeSet<String>) -> Result<bool, ValueError> {
        let mut lifts = self.in_force.revoked.remove(subject).unwrap_or_default();
        // A replica that only lacks the file needs no second record.
        let undone =
            self.all.changes.iter().filter(|it| it.action == Action::Lifted && it.subject == *subject);
        let is_named = |at: &String| undone.clone().any(|undo| at.is_empty() || undo.lifts.contains(at));
        lifts.extend(elsewhere.iter().filter(|at| !is_named(at)).cloned());
        if lifts.is_empty() {
            return Ok(false);
        }
        lifts.retain(|at| !at.is_empty());
        let record = Change { lifts, ..self.record(Action::Lifted, subject) }.entry();
        let has_literal_tag = Cell::new(false);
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
            main.append(None, "access_changes", record.clone())?;
        }
        remove(&mut self.target);
        self.target.append(None, "access_changes", record)?;
        // The entry `user-bob` revoked both bob and a user of that very name. `user-bob@local` means only the latter.
        if let Subject::User { user, controller } = subject {
            let tag = Subject::User { user: format!("user-{user}"), controller: *controller };
            if !has_literal_tag.get() && !self.all.standing(Action::Revoked).contains_key(&tag) {
                self.lift(&tag, &BTreeSet::new())?;
            }
        }
        Ok(true)
    }

    fn admit(&mut self, controller: ControllerUuid, id: &str, claims: &Admitted) -> Result<bool, ValueError> {
        let user = Subject::User { user: claims.user.clone(), controller };
        let earlier = self.all.admitted.get(id).and_then(|entries| entries.get(&controller));
        let (undo, remove) =
            ("undo that with `cmr-gateway revoke --undo` first", "remove it from `admitted` first");
        let (obstacle, remedy) = match earlier {
            _ if self.in_force.revoked.contains_key(&Subject::id(id)) => {
                ("this fingerprint is revoked", undo)
            }
            _ if self.in_force.revoked.contains_key(&user) => ("this macaroon's user is revoked", undo),
            Some(earlier) if !earlier.has_claims_of(claims) => {
                ("this fingerprint is already admitted with other claims", remove)
            }
            Some(earlier) if claims.label.is_some() && earlier.label != claims.label => {
                ("this fingerprint is already admitted, without this label", remove)
            }
            Some(_) => return Ok(false),
            None => {
                let unknown = || ValueError::new("no controller has that UUID", "run `cmr-gateway check`");
                self.target.append(
                    Some(self.table_of(&user).ok_or_else(unknown)?),
                    "admitted",
                    claims.entry(id),
                )?;
                self.all.admitted.entry(id.to_owned()).or_default().insert(controller, claims.clone());
                let record = self.record(Action::Admitted, &Subject::id(id));
                return self.target.append(None, "access_changes", record.entry()).map(|()| true);
            }
        };
        Err(ValueError::new(obstacle, remedy))
    }

    fn record(&self, action: Action, subject: &Subject) -> Change {
        let Author { by, at } = self.author.clone();
        Change { action, subject: subject.clone(), by, at, lifts: BTreeSet::new() }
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
