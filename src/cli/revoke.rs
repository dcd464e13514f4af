//! `revoke`: shut out a grant, a token or a user.

use std::process::ExitCode;

use super::{ConfigFile, Usage};
use crate::config::edit::{Edit, EditError};
use crate::config::{self, Name};

const EXAMPLES: &str = "\
Examples:
  cmr-gateway revoke --id 5f0c1e9a7b3d4c21a8e6f0d2b4c6e8a0
  cmr-gateway revoke --user bob --controller prod
  cmr-gateway revoke --user bob --controller prod --print";

/// Revoke a grant, a site's or admin's token, or every grant of a user
///
/// Adds it to the configuration. A gateway that runs from that file notices, and closes the connections
/// that used it. To undo this, remove the entry.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group = clap::ArgGroup::new("subject").required(true))]
pub struct Args {
    /// The id of a grant or token, or the fingerprint of an admitted macaroon
    #[arg(long, group = "subject", value_parser = config::parse_id)]
    id: Option<String>,
    /// A user of the offering controller
    #[arg(long, value_name = "NAME", group = "subject", requires = "controller", value_parser = config::parse_user)]
    user: Option<String>,
    /// That user's controller, as named in the configuration
    #[arg(long, value_name = "NAME", conflicts_with = "id", value_parser = config::parse_name)]
    controller: Option<Name>,
    #[command(flatten)]
    editor: Editor,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (subject, edit) = match (args.id, args.user, args.controller) {
        (Some(id), ..) => (id.clone(), Edit::RevokeId(id)),
        (_, Some(user), Some(controller)) => {
            (format!("{user} on {controller}"), Edit::RevokeUser { controller, user })
        }
        _ => return Err(Usage("give --id, or --user and --controller".into()).into()),
    };
    args.editor.make(&edit, &subject, "revoked")
}

/// The flags of the commands that edit the configuration.
#[derive(clap::Args)]
pub struct Editor {
    #[command(flatten)]
    pub config: ConfigFile,
    /// Show the edit instead of making it, for a file that is read-only or managed elsewhere
    #[arg(long)]
    print: bool,
}

impl Editor {
    /// Makes or prints the edit, after which `subject` is in `state`.
    pub fn make(&self, edit: &Edit, subject: &str, state: &str) -> anyhow::Result<ExitCode> {
        let (path, shown) = (&self.config.path, self.config.path.display());
        if self.print {
            match edit.preview(path).map_err(with_exit_code)? {
                Some(snippet) => print!("{snippet}"),
                None => eprintln!("{subject} is already {state} in {shown}."),
            }
        } else if edit.apply(path).map_err(with_exit_code)? {
            println!(
                "{subject} is now {state} in {shown}. A gateway that runs from this file applies it by itself."
            );
        } else {
            println!("{subject} is already {state} in {shown}.");
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn with_exit_code(error: EditError) -> anyhow::Error {
    match error {
        EditError::Invalid(invalid) => invalid.into(),
        EditError::Refused(mistake) => Usage(mistake.to_string()).into(),
        EditError::Unwritable { .. } => error.into(),
    }
}
