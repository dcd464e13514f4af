//! What the commands that edit the configuration have in common.

use super::sources::Sources;
use crate::cli::{ConfigFile, Usage};
use crate::config::edit::{self, Edit, EditError};

#[derive(clap::Args)]
pub struct Editor {
    #[command(flatten)]
    pub config: ConfigFile,
    /// Show the edit instead of making it, for a file that is read-only or managed elsewhere
    #[arg(long)]
    pub print: bool,
}

impl Editor {
    /// Makes or prints all of the edits or none, after which the subject of each is in `state`. Returns
    /// those that were written.
    pub fn make<'e>(&self, edits: &'e [Edit], state: &str) -> anyhow::Result<Vec<&'e Edit>> {
        let make = if self.print { edit::preview } else { edit::apply };
        let outcome = make(edits, &self.config.path).map_err(with_exit_code)?;
        let (file, mut written) = (outcome.file.display(), Vec::new());
        for (edit, is_new) in edits.iter().zip(outcome.is_new) {
            let subject = edit.subject();
            match (self.print, is_new) {
                (true, true) => {}
                (true, false) => eprintln!("{subject} is already {state} in {file}."),
                (false, false) => println!("{subject} is already {state} in {file}."),
                (false, true) => {
                    println!("{subject} is now {state} in {file}.");
                    written.push(edit);
                }
            }
        }
        if self.print {
            print!("{}", outcome.snippet);
        } else if !written.is_empty() {
            println!("A gateway that runs from this file applies it by itself.");
        }
        Ok(written)
    }

    /// Fails if the edits were written and a running gateway cannot take them up.
    pub async fn check_applied(&self, sources: &Sources) -> anyhow::Result<()> {
        if self.print { Ok(()) } else { sources.check_reloads(&self.config).await }
    }
}

fn with_exit_code(error: EditError) -> anyhow::Error {
    match error {
        EditError::Invalid(invalid) => invalid.into(),
        EditError::Refused(mistake) => Usage(mistake.to_string()).into(),
        EditError::Unwritable { .. } => error.into(),
    }
}
