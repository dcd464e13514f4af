//! What the commands that change access have in common: the edit, the wait until it is in force, and the access file
//! that `init` makes.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, anyhow, bail};

use super::gateways::Gateways;
use super::state::State;
use super::{ConfigFile, Usage};
use crate::access::{Author, Edit, Files, Outcome, Standing};
use crate::config::{self, Location, Subject};
use crate::juju::ControllerUuid;
use crate::keys::Keys;
use crate::text::counted;

/// The flags of `revoke` and `admit`.
#[derive(clap::Args)]
pub struct Editor {
    #[command(flatten)]
    pub config: ConfigFile,
    /// Show the edit instead of making it, for a file that is read-only or managed elsewhere
    #[arg(long)]
    pub print: bool,
    #[command(flatten)]
    pub gateways: Gateways,
}

impl Editor {
    /// Prints the edits, or makes all of them or none. Returns for each whether it was written.
    pub async fn make(&self, state: &mut State, edits: &[Edit]) -> anyhow::Result<Vec<bool>> {
        if self.print && state.location.kubernetes_state.is_some() {
            bail!(Usage("with kubernetes.state there is no file to edit; leave out --print".into()));
        }
        let Outcome { place, is_new, snippet, .. } = state.edit(edits, self.print).await?;
        let location = &state.location;
        for (edit, &is_new) in edits.iter().zip(&is_new) {
            let (subject, state) = (describe(&subject_of(edit), location), state_after(edit));
            match (self.print, is_new) {
                (true, true) => {}
                (true, false) => note!("{subject} is already {state} in {place}."),
                (false, false) => say!("{subject} is already {state} in {place}."),
                (false, true) => say!("{subject} is now {state} in {place}."),
            }
        }
        if self.print {
            std::io::stdout().write_all(snippet.as_bytes())?;
        }
        Ok(is_new.into_iter().map(|is_new| is_new && !self.print).collect())
    }

    /// Fails unless every gateway enforces the edits that were made.
    pub async fn confirm(&self, location: &Location, edits: &[Edit]) -> anyhow::Result<()> {
        if !self.print {
            say!("{}", wait_until_enforced(&self.gateways, &self.config, location, edits).await?);
        }
        Ok(())
    }
}

/// Returns a line that says where the edits are in force.
pub async fn wait_until_enforced(
    gateways: &Gateways,
    config: &ConfigFile,
    location: &Location,
    edits: &[Edit],
) -> anyhow::Result<String> {
    let replicas = gateways.find(config, true).await;
    let replicas =
        replicas.map_err(|error| anyhow!("this is recorded, but may not be in force: {error:#}"))?;
    let remedy = match location.kubernetes_state {
        Some(_) => "it has not read the change; see its `cmr-gateway status`".into(),
        None => format!(
            "give it {}, and run this again; if it has that file, see its `cmr-gateway status`",
            Files(location).target().display()
        ),
    };
    let enforcing = replicas.wait_until(
        async |endpoint, token| {
            for edit in edits {
                if !is_in_force(edit, &endpoint.standing(&subject_of(edit), token).await?) {
                    return Ok(false);
                }
            }
            Ok(true)
        },
        &remedy,
    );
    Ok(match enforcing.await.map_err(|lacking| anyhow!("this is recorded, but not in force at:{lacking}"))? {
        // Pods made the state, so some may be running, wherever this command is.
        _ if location.kubernetes_state.is_some() && !replicas.are_listed => bail!(
            "this is recorded, but may not be in force: the pods are not known. List them in admin.replicas or \
             with --admin, and run this again"
        ),
        0 if replicas.endpoints.is_empty() => "No gateway was asked, because admin.listen has port 0.".into(),
        0 => "No gateway is running, and admin.replicas lists none. One that starts from this file enforces it.".into(),
        count => format!("It is in force at {}.", counted(count as u64, "gateway")),
    })
}

fn is_in_force(edit: &Edit, standing: &Standing) -> bool {
    match edit {
        Edit::Revoke(_) => !standing.revocations.is_empty(),
        Edit::Lift(..) => standing.revocations.is_empty(),
        Edit::Admit { claims, .. } => {
            standing.revocations.is_empty()
                && standing.admitted.iter().any(|entry| entry.has_claims_of(claims))
        }
    }
}

fn subject_of(edit: &Edit) -> Subject {
    match edit {
        Edit::Revoke(subject) | Edit::Lift(subject, _) => subject.clone(),
        Edit::Admit { fingerprint, .. } => Subject::id(fingerprint),
    }
}

fn state_after(edit: &Edit) -> &'static str {
    match edit {
        Edit::Revoke(_) => "revoked",
        Edit::Lift(..) => "reinstated",
        Edit::Admit { .. } => "admitted",
    }
}

pub fn describe(subject: &Subject, location: &Location) -> String {
    match subject {
        Subject::Id { id } => id.clone(),
        Subject::User { user, controller } => {
            let named = location.controllers.iter().find(|(_, uuid)| *uuid == controller);
            format!(
                "{user} on {}",
                named.map_or_else(|| controller.to_string(), |(name, _)| name.to_string())
            )
        }
    }
}

/// By its name, or by its UUID, which also names one that has left the configuration.
pub fn controller_uuid(location: &Location, name: &str) -> Result<ControllerUuid, Usage> {
    let uuid = location.controllers.get(name).copied().or_else(|| config::parse_uuid(name).ok());
    uuid.ok_or_else(|| {
        Usage(config::unknown_table("controllers", name, location.controllers.keys()).to_string())
    })
}

/// Makes the access file for `init`. Beside existing keys an empty one would let revoked credentials back in.
pub struct NewAccessFile<'a> {
    pub config: &'a Path,
    pub may_forget: bool,
}

impl NewAccessFile<'_> {
    /// For the configuration that exists. Loading it reports whatever is wrong with it.
    pub fn create(&self) -> anyhow::Result<()> {
        let location = Location::read(self.config).ok().filter(|it| Files(it).is_access_file_lost());
        location.map_or(Ok(()), |location| self.restore(&location))
    }

    /// For the configuration that is about to be written as `text`.
    pub fn create_for(&self, text: &str) -> anyhow::Result<()> {
        config::parse_main_file(text, self.config)
            .context("nothing was written, because the result would not be valid")?;
        self.restore(&Location::parse(text, self.config)?)
    }

    fn restore(&self, location: &Location) -> anyhow::Result<()> {
        let (store, is_lost) = (Files(location), Files(location).is_access_file_lost());
        let carried =
            store.restore(self.may_forget || !Keys::exist_in(&location.keys_dir), &Author::now())?;
        if is_lost {
            say!("Created {}.", store.target().display());
        }
        if carried > 0 {
            let (count, memory) = (counted(carried as u64, "revocation"), store.memory_path());
            say!("Carried {count} over from {}. Admissions are not carried over.", memory.display());
        }
        Ok(())
    }
}
