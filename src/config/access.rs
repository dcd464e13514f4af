//! `access_file`: revocations and admissions, apart from a main file that may be made from a template.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use toml_edit::Document;

use super::controller::read_admitted;
use super::diagnostic::syntax_error;
use super::links::unknown_table;
use super::reader::{Reader, Table};
use super::{Config, ConfigError, Diagnostic, Name, ValueError, values};
use crate::files;

const VERSION: i64 = 1;
const NEW_FILE: &str = "\
# `cmr-gateway revoke` and `admit` write here. Back it up, and give every replica the same copy.

version = 1
";

/// Creates the file that the configuration at `path` names, if that is missing, and returns its path.
pub fn create_if_missing(path: &Path) -> anyhow::Result<Option<PathBuf>> {
    // Loading the configuration reports whatever is wrong with it.
    let text = files::read_text(path).unwrap_or_default();
    let Ok(document) = Document::parse(text.as_str()) else { return Ok(None) };
    let named = Reader::new(path, &text).root(&document).table(|root| root.get("access_file")?.path());
    let Some(file) = named.filter(|file| file.symlink_metadata().is_err()) else { return Ok(None) };
    std::fs::create_dir_all(files::folder_of(&file))
        .and_then(|()| files::create_for_folders_owner(&file, NEW_FILE.as_bytes(), files::PUBLIC))
        .with_context(|| format!("cannot create {}", file.display()))?;
    Ok(Some(file))
}

pub(super) fn read(path: &Path) -> Result<String, ConfigError> {
    files::read_text_with_bom(path).map_err(|mut error| {
        if error.kind == ErrorKind::NotFound {
            error.remedy =
                "restore it, or if nothing was ever revoked there, create it with `cmr-gateway init`";
        }
        problem(path, ValueError::new(error.message, error.remedy))
    })
}

/// Adds the entries of `text`, as if it were the contents of `path`.
pub(super) fn merge(mut config: Config, text: &str, path: &Path) -> Result<Config, ConfigError> {
    let text = files::without_bom(text);
    let document = Document::parse(text).map_err(|error| syntax_error(path, text, &error))?;
    // Far more often a copy that went wrong than a wish to lift every revocation.
    if document.is_empty() {
        let remedy = "restore it, or write `version = 1` in it if nothing is to be revoked";
        return Err(problem(path, ValueError::new("the access file has no keys", remedy)));
    }
    let (files, warnings) = (std::mem::take(&mut config.files), std::mem::take(&mut config.warnings));
    let reader = Reader::new(path, text);
    let merged = reader.root(&document).table(|root| read_root(root, config));
    let mut config = reader.finish(merged)?;
    config.files.splice(..0, files);
    config.warnings.splice(..0, warnings);
    Ok(config)
}

fn problem(path: &Path, error: ValueError) -> ConfigError {
    ConfigError { problems: vec![Diagnostic::in_file(path, None, "", error)] }
}

fn read_root(root: &Table, mut config: Config) -> Option<Config> {
    if let Some(field) = root.get("version")
        && field.integer(1..=i64::MAX).is_some_and(|version| version > VERSION)
    {
        field.error("the access file is in a newer format", "upgrade cmr-gateway");
        root.ignore_other_keys();
        return None;
    }
    let ids = root.get("revoked_ids").and_then(|field| field.set(values::token_id));
    Arc::make_mut(&mut config.revoked_ids).extend(ids.into_iter().flatten());
    root.named("controllers", |name, table| {
        read_controller(name, table, &mut config);
        Some(())
    });
    Some(config)
}

fn read_controller(name: &Name, table: &Table, config: &mut Config) {
    let users = table.get("revoked_users").and_then(|field| field.set(values::user)).unwrap_or_default();
    let admitted = table.get("admitted");
    let Some(controller) = config.controllers.get_mut(name).map(Arc::make_mut) else {
        let ValueError { message, remedy } = unknown_table("controllers", name, config.controllers.keys());
        let remedy = format!("rename or remove this table; {remedy}");
        // After a controller is renamed, its revoked users would be let back in.
        return if users.is_empty() { table.warn(message, remedy) } else { table.error(message, remedy) };
    };
    controller.revoked_users.extend(users);
    admitted.iter().for_each(|field| read_admitted(field, &mut controller.admitted));
}

/// An id, or a controller's user, that was revoked and is no longer.
#[derive(Debug, PartialEq)]
pub struct Lifted<'a> {
    pub controller: Option<&'a str>,
    pub subject: &'a str,
}

pub fn lifted_revocations<'a>(old: &'a Config, new: &'a Config) -> Vec<Lifted<'a>> {
    let ids = old.revoked_ids.difference(&new.revoked_ids);
    let mut lifted: Vec<_> = ids.map(|id| Lifted { controller: None, subject: id }).collect();
    for before in old.controllers.values() {
        let after = new.controllers.values().find(|after| after.uuid == before.uuid);
        let after = after.or_else(|| new.controllers.get(&before.name));
        // One that is removed may come back without its list.
        let users = before.revoked_users.iter();
        let users = users.filter(|user| !after.is_some_and(|after| after.revoked_users.contains(*user)));
        lifted.extend(users.map(|user| Lifted { controller: Some(&before.name), subject: user }));
    }
    lifted
}

#[cfg(test)]
mod tests;
