//! Revocations and admissions as they are written, in the configuration and in its `access_file`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::ErrorKind;
use std::path::Path;

use serde::{Deserialize, Serialize};
use toml_edit::{Document, InlineTable};

use super::diagnostic::syntax_error;
use super::links::{Invitations, unknown_table};
use super::reader::{Field, Reader, Table};
use super::{Config, ConfigError, Diagnostic, Name, ValueError, values};
use crate::files;
use crate::juju::{ControllerUuid, ModelUuid, OfferUuid};

const VERSION: i64 = 1;
pub const NEW_ACCESS_FILE: &str = "\
# `cmr-gateway revoke` and `admit` write here. Back it up, and give every replica the same copy.

version = 1
";

/// The entries of one file, or of both.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AccessLists {
    pub revoked_ids: BTreeSet<String>,
    /// Each with the name of its controller, and in the form of [`crate::juju::canonical_user`].
    pub revoked_users: BTreeSet<(Name, String)>,
    /// By the name of the controller and the macaroon's fingerprint.
    pub admitted: BTreeMap<(Name, String), Admitted>,
    pub changes: Vec<Change>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Admitted {
    pub model: ModelUuid,
    pub offer: OfferUuid,
    pub user: String,
    pub label: Option<String>,
}

/// What can be revoked. A controller goes by its UUID, so that renaming it lifts nothing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Subject {
    Id { id: String },
    User { user: String, controller: ControllerUuid },
}

/// The record that `revoke` or `admit` leaves in `access_changes`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Change {
    pub action: Action,
    pub subject: Subject,
    pub by: String,
    /// The time, which also tells this change from the subject's others.
    pub at: String,
    /// The `at` of each revocation that is undone. An old copy of this record thus lifts no later one.
    pub lifts: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Revoked,
    Lifted,
    Admitted,
}

const ACTIONS: [(&str, Action); 3] =
    [("revoked", Action::Revoked), ("lifted", Action::Lifted), ("admitted", Action::Admitted)];

impl AccessLists {
    /// Adds every sound entry of the file, whatever mistakes stand beside it. Fails if the file is not TOML.
    pub fn add_file(&mut self, path: &Path) -> Result<(), ConfigError> {
        let text = read(path)?;
        let document = Document::parse(text.as_str()).map_err(|error| syntax_error(path, &text, &error))?;
        Reader::new(path, &text).root(&document).table(|root| {
            root.ignore_other_keys();
            self.read_top(root);
            root.named("controllers", |name, table| {
                table.ignore_other_keys();
                self.read_controller(name, table);
                Some(())
            });
            Some(())
        });
        Ok(())
    }

    pub(super) fn read_top(&mut self, root: &Table) {
        self.revoked_ids.extend(items(root, "revoked_ids").filter_map(|item| item.parse(values::token_id)));
        self.changes.extend(items(root, "access_changes").filter_map(|item| item.table(read_change)));
    }

    /// Returns whether the table revokes a user.
    pub(super) fn read_controller(&mut self, name: &Name, table: &Table) -> bool {
        let users: Vec<_> = items(table, "revoked_users").filter_map(|item| item.parse(users_in)).collect();
        self.revoked_users.extend(users.iter().flatten().map(|user| (name.clone(), user.clone())));
        for item in items(table, "admitted") {
            let Some((fingerprint, entry)) = item.table(read_admission) else { continue };
            let earlier = self.admitted.insert((name.clone(), fingerprint), entry.clone());
            if earlier.is_some_and(|earlier| !earlier.has_claims_of(&entry)) {
                item.error(
                    "this fingerprint is already admitted with other claims",
                    "remove the wrong entry",
                );
            }
        }
        !users.is_empty()
    }
}

/// The users that one entry of `revoked_users` revokes. `user-bob` is Juju's tag for bob, and a valid name too.
pub fn users_in(entry: &str) -> Result<Vec<String>, ValueError> {
    let user = values::user(entry)?;
    let tagged = user.strip_prefix("user-").filter(|_| !entry.to_lowercase().ends_with("@local"));
    Ok(tagged.map(str::to_owned).into_iter().chain([user]).collect())
}

/// Adds the entries of the configuration's `access_file`, and reports every mistake in it.
pub(super) fn merge(
    mut config: Config,
    path: &Path,
    invitations: Invitations,
) -> Result<Config, ConfigError> {
    let text = read(path)?;
    let document = Document::parse(text.as_str()).map_err(|error| syntax_error(path, &text, &error))?;
    // An empty file is far more often a copy that went wrong than a wish.
    if document.is_empty() {
        return Err(problem(
            path,
            ValueError::new(
                "the access file has no keys",
                "restore it from a backup or a replica, or delete it and run `cmr-gateway init`",
            ),
        ));
    }
    let (files, warnings) = (std::mem::take(&mut config.files), std::mem::take(&mut config.warnings));
    let reader = Reader::new(path, &text);
    let merged = reader.root(&document).table(|root| read_root(root, config, invitations));
    let mut config = reader.finish(merged)?;
    config.files.splice(..0, files);
    config.warnings.splice(..0, warnings);
    Ok(config)
}

const LOST_REMEDY: &str = "restore it from a backup or a replica, or let `cmr-gateway init` make it again";

pub(super) fn read(path: &Path) -> Result<String, ConfigError> {
    files::read_text(path).map_err(|error| {
        let remedy = if error.kind == ErrorKind::NotFound { LOST_REMEDY } else { error.remedy };
        problem(path, ValueError::new(error.message, remedy))
    })
}

fn problem(path: &Path, error: ValueError) -> ConfigError {
    ConfigError { problems: vec![Diagnostic::in_file(path, None, "", error)] }
}

fn read_root(root: &Table, mut config: Config, invitations: Invitations) -> Option<Config> {
    if let Some(field) = root.get("version")
        && field.integer(1..=i64::MAX).is_some_and(|version| version > VERSION)
    {
        field.error("the access file is in a newer format", "upgrade cmr-gateway");
        root.ignore_other_keys();
        return None;
    }
    config.access.read_top(root);
    root.named("controllers", |name, table| {
        let revokes_users = config.access.read_controller(name, table);
        if !config.controllers.contains_key(name) {
            let ValueError { message, remedy } = unknown_table("controllers", name, config.controllers.keys());
            let remedy = format!("add that controller, or rename this table, or remove it if the controller is gone for good; {remedy}");
            // A renamed controller would let its revoked users in. But `init` adds lost controllers one at a time.
            let is_mistake = revokes_users && invitations == Invitations::Required;
            if is_mistake { table.error(message, remedy) } else { table.warn(message, remedy) }
        }
        Some(())
    });
    Some(config)
}

fn items<'a>(table: &Table<'a>, key: &'static str) -> impl Iterator<Item = Field<'a>> {
    table.get(key).into_iter().flat_map(|field| field.items())
}

fn read_admission(table: &Table) -> Option<(String, Admitted)> {
    let fingerprint = table.require("fingerprint", r#""<from `cmr-gateway status`>""#);
    let fingerprint = fingerprint.and_then(|field| field.parse(values::fingerprint));
    let model = table.require("model", r#""<model uuid>""#).and_then(|field| field.parse(values::uuid));
    let offer = table.require("offer", r#""<offer uuid>""#).and_then(|field| field.parse(values::uuid));
    let user = table.require("user", r#""bob""#).and_then(|field| field.parse(values::user));
    let label = table.get("label").and_then(|field| field.parse(values::label));
    Some((fingerprint?, Admitted { model: model?, offer: offer?, user: user?, label }))
}

fn read_change(table: &Table) -> Option<Change> {
    let action = table.require("action", r#""revoked""#).and_then(|field| field.choice(&ACTIONS));
    let [by, at] = [("by", r#""ann@gw-1""#), ("at", r#""2026-01-31T12:00:00.000000Z""#)]
        .map(|(key, example)| table.require(key, example)?.parse(values::label));
    let lifts = items(table, "lifts").filter_map(|item| item.parse(values::label)).collect();
    let subject = match (table.get("user"), table.get("controller"), table.get("id")) {
        (Some(user), Some(controller), None) => {
            Subject::User { user: user.parse(values::user)?, controller: controller.parse(values::uuid)? }
        }
        _ => Subject::id(&table.require("id", r#""<id>""#)?.parse(values::token_id)?),
    };
    Some(Change { action: action?, subject, by: by?, at: at?, lifts })
}

impl Admitted {
    pub fn has_claims_of(&self, other: &Self) -> bool {
        (self.model, self.offer, &self.user) == (other.model, other.offer, &other.user)
    }

    /// Whether admitting `other` would add nothing.
    pub fn covers(&self, other: &Self) -> bool {
        self.has_claims_of(other) && (other.label.is_none() || self.label == other.label)
    }

    pub fn entry(&self, fingerprint: &str) -> InlineTable {
        let claims =
            [("model", self.model.into()), ("offer", self.offer.into()), ("user", self.user.clone())];
        let label = self.label.clone().map(|label| ("label", label));
        [("fingerprint", fingerprint.to_owned())].into_iter().chain(claims).chain(label).collect()
    }
}

impl Subject {
    pub fn id(id: &str) -> Self {
        Self::Id { id: id.to_owned() }
    }
}

impl Change {
    pub fn entry(&self) -> InlineTable {
        let mut entry = InlineTable::from_iter([("action", self.action.to_string())]);
        match &self.subject {
            Subject::Id { id } => entry.extend([("id", id)]),
            Subject::User { user, controller } => {
                entry.extend([("user", user), ("controller", &controller.to_string())])
            }
        }
        entry.extend([("by", &self.by), ("at", &self.at)]);
        entry.extend((!self.lifts.is_empty()).then(|| ("lifts", toml_edit::Array::from_iter(&self.lifts))));
        entry
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(ACTIONS.iter().find(|(_, action)| action == self).map_or("", |(word, _)| word))
    }
}
