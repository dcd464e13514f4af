//! `revoke`: shut out a grant, a token or a user.

mod file;
mod matching;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::{bail, ensure};

pub use self::file::credential_in;
use super::Usage;
use super::access::{Editor, controller_uuid, describe};
use super::state::State;
use crate::access::Edit;
use crate::clock::unix_seconds;
use crate::config::{self, Action, Auth, Name, Subject};
use crate::credentials::{List, Record};

const EXAMPLES: &str = "\
Examples:
  cmr-gateway revoke --label \"shop, staging\"
  cmr-gateway revoke --file shop.offer
  cmr-gateway revoke --id 5f0c1e9a7b3d
  cmr-gateway revoke --user bob --controller prod --print
  cmr-gateway revoke --undo --id 5f0c1e9a7b3d";

/// Revoke a grant, an invitation, an admin token, or every grant of a user
///
/// Says what it matched, and adds that to the cluster's state, the access_file or else the configuration. Exits with 0
/// once every gateway enforces it, and with 1 if one does not within 10 s. What matches nothing, or
/// several, changes nothing and exits with 1.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group = clap::ArgGroup::new("subject").required(true))]
pub struct Args {
    /// An id that `credentials` lists, or its first 6 digits or more
    #[arg(long, group = "subject")]
    id: Option<String>,
    /// The label of one credential
    #[arg(long, value_name = "TEXT", group = "subject")]
    label: Option<String>,
    /// An offer file, an invitation or an admin token, or - for standard input
    #[arg(long, value_name = "FILE", group = "subject")]
    file: Option<PathBuf>,
    /// A user of the offering controller
    #[arg(long, value_name = "NAME", group = "subject", requires = "controller")]
    user: Option<String>,
    /// That user's controller, by its name in the configuration or its UUID
    #[arg(long, value_name = "NAME", conflicts_with_all = ["id", "label", "file"], value_parser = config::parse_name)]
    controller: Option<Name>,
    /// Lift the revocation. Deleting its entry from the file does not
    #[arg(long)]
    undo: bool,
    #[command(flatten)]
    editor: Editor,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut state = State::open(args.editor.config.locate()?).await?;
    let mut search = Search { args: &args, state: &state, is_partial: false };
    let (subject, record) = search.subject().await?;
    let is_partial = search.is_partial;
    record.iter().for_each(|record| note!("Matched {}.", record.summary()));
    let edits = [if args.undo { undo(&args, &state, subject).await? } else { Edit::Revoke(subject) }];
    args.editor.make(&mut state, &edits).await?;
    args.editor.confirm(&state.location, &edits).await?;

    let Some(record) = record else { return Ok(ExitCode::SUCCESS) };
    ensure!(!is_partial, "a gateway that did not answer may know another match; run this again when it does");
    let controller = record.name.as_deref().filter(|_| record.offer.is_some());
    if args.undo {
        let access = state.access();
        let user = record.user.as_deref().zip(controller.and_then(|name| access.controller(name)));
        if let Some(Err(refusal)) = user.map(|(user, controller)| access.check_user(user, controller, None)) {
            bail!("its holder stays out, because {refusal}; undo that with --user");
        }
    } else if let Some(name) = controller
        && args
            .editor
            .config
            .load()
            .is_ok_and(|all| all.controllers.get(name).is_some_and(|it| it.auth == Auth::Off))
    {
        bail!("its holder stays in while controllers.{name} has auth = \"off\"; change that");
    }
    Ok(ExitCode::SUCCESS)
}

/// An undo names each revocation that it lifts, and a replica may hold one that this machine never saw.
async fn undo(args: &Args, state: &State, subject: Subject) -> anyhow::Result<Edit> {
    let mut elsewhere = BTreeSet::new();
    if let Ok(replicas) = args.editor.gateways.find(&args.editor.config, true).await {
        let answers = replicas.ask(async |endpoint, token| endpoint.standing(&subject, token).await).await;
        elsewhere
            .extend(answers.into_iter().filter_map(|(_, answer)| answer.ok()).flat_map(|it| it.revocations));
    }
    let is_known = !elsewhere.is_empty()
        || !state.access().standing(&subject).revocations.is_empty()
        || state.with_store(|store| store.entries().standing(Action::Lifted).contains_key(&subject));
    ensure!(is_known, "nothing was changed: {} is not revoked", describe(&subject, &state.location));
    Ok(Edit::Lift(subject, elsewhere))
}

/// Finds what the flags mean.
struct Search<'a> {
    args: &'a Args,
    state: &'a State,
    /// A label or a prefix was matched without the list of some gateway.
    is_partial: bool,
}

impl Search<'_> {
    async fn subject(&mut self) -> anyhow::Result<(Subject, Option<Record>)> {
        let record = match self.args {
            Args { user: Some(user), controller: Some(name), .. } => {
                return Ok((self.user(user.trim(), name).await?, None));
            }
            Args { file: Some(path), .. } => credential_in(path, self.state)?,
            Args { label: Some(label), .. } => self.labelled(label.trim()).await?,
            Args { id: Some(id), .. } => match config::parse_fingerprint(id.trim()) {
                Ok(id) => return Ok((Subject::id(&id), self.with_id(&id).await)),
                // The files may revoke an id of any form, or one that is on no record.
                Err(_) if self.args.undo && self.state.access().is_revoked(id) => {
                    return Ok((Subject::id(id), None));
                }
                Err(_) => matching::by_prefix(&self.every_record().await, id.trim())?,
            },
            _ => bail!(Usage("give --id, --label, --file, or --user and --controller".into())),
        };
        Ok((Subject::id(&record.id), Some(record)))
    }

    async fn user(&mut self, typed: &str, name: &Name) -> anyhow::Result<Subject> {
        let user = config::parse_user(typed).map_err(|error| Usage(format!("--user: {error}")))?;
        let controller = controller_uuid(&self.state.location, name)?;
        if !self.args.undo {
            let records = self.every_record().await;
            // A name that the configuration no longer has may be an earlier name of this controller.
            let is_elsewhere =
                |name: &str| self.state.location.controllers.get(name).is_some_and(|it| *it != controller);
            let matched = matching::by_user(&records, typed, name, is_elsewhere)?;
            matched.iter().for_each(|record| note!("Matched {}.", record.summary()));
            if matched.is_empty() {
                note!("warning: no credential on record is of {user} on {name}; check the name");
            }
        }
        Ok(Subject::User { user, controller })
    }

    async fn labelled(&mut self, label: &str) -> anyhow::Result<Record> {
        let records = self.every_record().await;
        let (access, now) = (self.state.access(), unix_seconds(SystemTime::now()));
        let needs_change =
            |record: &Record| access.is_revoked(&record.id) == self.args.undo && !record.has_expired(now);
        // An undo never chooses between two of one label: the revoked one may be a leaked one that was replaced.
        let is_candidate =
            |record: &Record| needs_change(record) || self.args.undo && !record.has_expired(now);
        let record = matching::by_label(&records, label, is_candidate)?;
        ensure!(
            needs_change(&record) || self.state.records().1.is_empty(),
            "nothing was changed: an unreadable record may be a newer one of that label; give its id, or --file"
        );
        Ok(record)
    }

    /// A gateway that is slow to answer delays no revocation that the files explain.
    async fn with_id(&self, id: &str) -> Option<Record> {
        let find = |list: List| {
            list.credentials.into_iter().map(|listed| listed.record).find(|record| record.id == id)
        };
        let found = match find(List::new(None, self.state.records().0, Vec::new())) {
            None => find(self.list().await),
            found => found,
        };
        if found.is_none() && !self.args.undo {
            note!(
                "warning: no credential on record has the id {id}; check it against `cmr-gateway credentials`"
            );
        }
        found
    }

    async fn every_record(&mut self) -> Vec<Record> {
        let list = self.list().await;
        list.warnings.iter().for_each(|warning| note!("warning: {}", crate::text::printable(warning)));
        self.is_partial = list.partial;
        list.credentials.into_iter().map(|listed| listed.record).collect()
    }

    async fn list(&self) -> List {
        self.args.editor.gateways.credentials(&self.args.editor.config, Some(self.state)).await
    }
}
