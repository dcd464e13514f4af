//! `completions`, and the manual pages that packages ship beside them.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

const EXAMPLES: &str = "\
Examples:
  source <(cmr-gateway completions bash)
  cmr-gateway completions fish > ~/.config/fish/completions/cmr-gateway.fish";

/// Print a shell's completion script
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The shell to complete for
    shell: clap_complete::Shell,
}

/// Write a manual page for each command
#[derive(clap::Args)]
pub struct ManPages {
    /// The folder to write to
    dir: PathBuf,
}

pub fn run(args: Args, mut cli: clap::Command) -> anyhow::Result<ExitCode> {
    // The generator panics on a failed write, so it does not get standard output itself.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut cli, "cmr-gateway", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

pub fn write_man_pages(ManPages { dir }: ManPages, cli: clap::Command) -> anyhow::Result<ExitCode> {
    std::fs::create_dir_all(&dir)
        .and_then(|()| clap_mangen::generate_to(cli, &dir))
        .with_context(|| format!("cannot write to {}", dir.display()))?;
    Ok(ExitCode::SUCCESS)
}
