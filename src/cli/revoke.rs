//! `revoke`: shut out a grant, a token or a user.

mod file;
mod matching;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::bail;

use super::Usage;
use super::credentials::editor::Editor;
use super::credentials::sources::{Sources, from_files};
use crate::clock::unix_seconds;
use crate::config::edit::Edit;
use crate::config::{self, Auth, Config, Name};
use crate::credentials::{List, Record};
use crate::status::table::write_messages;

const EXAMPLES: &str = "\
Examples:
  cmr-gateway revoke --label \"shop, staging\"
  cmr-gateway revoke --file shop.offer
  cmr-gateway revoke --id 5f0c1e9a7b3d
  cmr-gateway revoke --user bob --controller prod --print";

/// Revoke a grant, an invitation, an admin token, or every grant of a user
///
/// Says what it matched, and adds that to the configuration or its access_file. A gateway that runs from
/// that file notices, and closes the connections that used it. To undo this, remove the entry.
/// What matches nothing, or several, changes nothing and exits with 1.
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
    /// That user's controller, as named in the configuration
    #[arg(long, value_name = "NAME", conflicts_with_all = ["id", "label", "file"], value_parser = config::parse_name)]
    controller: Option<Name>,
    #[command(flatten)]
    editor: Editor,
    #[command(flatten)]
    sources: Sources,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    revoke(&args).await?;
    args.editor.check_applied(&args.sources).await?;
    Ok(ExitCode::SUCCESS)
}

async fn revoke(args: &Args) -> anyhow::Result<()> {
    let config = args.editor.config.load()?;
    let record = match args {
        Args { user: Some(user), controller: Some(controller), .. } => {
            return revoke_user(args, &config, user.trim(), controller).await;
        }
        Args { file: Some(path), .. } => file::credential_in(path, &config)?,
        Args { label: Some(label), .. } => {
            let records = every_record(args, &config).await?;
            let now = unix_seconds(SystemTime::now());
            let record = matching::by_label(&records, label.trim(), &config.revoked_ids, now)?;
            let has_ended = config.revoked_ids.contains(&record.id) || record.has_expired(now);
            if has_ended && !from_files(&config).1.is_empty() {
                bail!(
                    "nothing was revoked: an unreadable record may be a newer one of that label; give its id, or --file"
                );
            }
            record
        }
        Args { id: Some(id), .. } => match config::parse_fingerprint(id.trim()) {
            Err(_) => matching::by_prefix(&every_record(args, &config).await?, id.trim())?,
            Ok(id) => match find(args, &config, &id).await? {
                Some(record) => record,
                None => {
                    eprintln!(
                        "warning: no credential on record has the id {id}; check it against `cmr-gateway credentials`"
                    );
                    return args.editor.make(&[Edit::RevokeId(id)], "revoked").map(drop);
                }
            },
        },
        _ => bail!(Usage("give --id, --label, --file, or --user and --controller".into())),
    };
    eprintln!("Matched {}.", record.summary());
    args.editor.make(&[Edit::RevokeId(record.id.clone())], "revoked")?;
    let controller = record.offer.and(record.name.as_deref()).and_then(|name| config.controllers.get(name));
    if let Some(controller) = controller.filter(|controller| controller.auth == Auth::Off) {
        bail!("its holder stays in while controllers.{} has auth = \"off\"; change that", controller.name);
    }
    Ok(())
}

async fn revoke_user(args: &Args, config: &Config, typed: &str, controller: &Name) -> anyhow::Result<()> {
    let user = config::parse_user(typed).map_err(|error| Usage(format!("--user: {error}")))?;
    if config.controllers.contains_key(controller) {
        let records = records_of(args.sources.gather(Some(config)).await?.0);
        let matched = matching::by_user(&records, typed, controller)?;
        matched.iter().for_each(|record| eprintln!("Matched {}.", record.summary()));
        if matched.is_empty() {
            eprintln!("warning: no credential on record is of {user} on {controller}; check the name");
        }
    }
    args.editor.make(&[Edit::RevokeUser { controller: controller.clone(), user }], "revoked")?;
    Ok(())
}

/// A gateway that is slow to answer delays no revocation that the files explain.
async fn find(args: &Args, config: &Config, id: &str) -> anyhow::Result<Option<Record>> {
    let find = |list: List| records_of(list).into_iter().find(|record| record.id == id);
    Ok(match find(List::new(Some(config), from_files(config).0, Vec::new())) {
        None => find(args.sources.gather(Some(config)).await?.0),
        found => found,
    })
}

async fn every_record(args: &Args, config: &Config) -> anyhow::Result<Vec<Record>> {
    let (list, is_complete) = args.sources.gather(Some(config)).await?;
    write_messages(io::stderr(), "warning", &list.warnings)?;
    if !is_complete {
        bail!(
            "nothing was revoked, because that gateway may know another match; give the whole id, or --file"
        );
    }
    Ok(records_of(list))
}

fn records_of(list: List) -> Vec<Record> {
    list.credentials.into_iter().map(|listed| listed.record).collect()
}
