//! `check`: everything that would stop `run`, as far as it can be known without a socket.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::SystemTime;

use serde_json::json;

use super::ConfigFile;
use crate::clock::unix_seconds;
use crate::config::{self, Config, ConfigError, Diagnostic, KeyLines, ValueError};
use crate::keys::{Keys, KeysError, tls};
use crate::text::printable;
use crate::tunnel::machine::{Machine, Setup};
use crate::{files, status};

const EXAMPLES: &str = "\
Examples:
  cmr-gateway check
  cmr-gateway check --config new.toml --json";

/// Validate the configuration and the files that it names, without using the network
///
/// Exits with 2 if there is a mistake. Warnings do not change the exit code.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default)]
struct CheckOutput {
    problems: Vec<Diagnostic>,
    warnings: Vec<String>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let path = &args.config.path;
    let loaded = args.config.load();
    let CheckOutput { problems, warnings } = match &loaded {
        Ok(config) => examine(config, path),
        Err(error) => CheckOutput { problems: error.problems.clone(), warnings: Vec::new() },
    };
    if args.json {
        let valid = problems.is_empty();
        println!(
            "{:#}",
            json!({ "format_version": 1, "valid": valid, "errors": problems, "warnings": warnings })
        );
        return Ok(ExitCode::from(if valid { 0 } else { 2 }));
    }
    for warning in &warnings {
        eprintln!("warning: {}", printable(warning));
    }
    let config = loaded.ok().filter(|_| problems.is_empty()).ok_or(ConfigError { problems })?;
    println!("{} is valid: {}.", path.display(), contents(&config));
    Ok(ExitCode::SUCCESS)
}

/// What loading does not judge: whether the tables agree, the imports suit this machine, and keys and certificates are fit for use.
fn examine(config: &Config, path: &Path) -> CheckOutput {
    let mut verdict = CheckOutput { problems: Vec::new(), warnings: config.warnings.clone() };
    let lines = KeyLines::read(path);
    verdict.warnings.extend(config::cross_check(config, &lines).iter().map(Diagnostic::to_string));
    verdict.warnings.extend(exposed_keys(config));
    let setup = Setup::of(config, &Machine::read(), &[]);
    let warnings = setup.iter().flat_map(|setup| &setup.warnings);
    verdict
        .warnings
        .extend(warnings.map(|it| lines.problem_at(&["imports", &it.import], it.error.clone()).to_string()));
    let mut report = |key: &[&str], error| verdict.problems.push(lines.problem_at(key, error));
    for mistake in setup.into_iter().flat_map(|setup| setup.mistakes) {
        report(&["imports", &mistake.import], mistake.error);
    }
    let keys = match Keys::load(&config.keys_dir) {
        Ok(keys) => Some(keys),
        Err(absent @ KeysError::Missing(_)) => {
            verdict.warnings.push(absent.to_string());
            None
        }
        Err(error) => {
            report(&["keys_dir"], error.explain());
            None
        }
    };
    for (name, controller) in &config.controllers {
        if let Err(error) = tls::client_config(&controller.ca_cert) {
            let remedy = "use the ca-cert that `juju show-controller` prints";
            report(&["controllers", name, "ca_cert"], ValueError::new(error.to_string(), remedy));
        }
        if let Some(Err(error)) = controller.tls.as_ref().map(tls::operator_server_config) {
            report(&["controllers", name, "tls"], ValueError::new(error.to_string(), error.remedy()));
        }
    }
    let now = unix_seconds(SystemTime::now());
    let certificates = status::certificates(config, keys.as_ref());
    verdict.warnings.extend(certificates.iter().filter_map(|certificate| certificate.warning(now)));
    verdict
}

/// A group may read them, because that is how Kubernetes gives a Secret to a pod's user.
fn exposed_keys(config: &Config) -> Vec<String> {
    let folder = std::fs::read_dir(&config.keys_dir).into_iter().flatten().flatten();
    let all: BTreeSet<_> = folder.map(|entry| entry.path()).chain(config.files.iter().cloned()).collect();
    let is_exposed = |path: &&PathBuf| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o004 != 0)
            && files::read_text(path).is_ok_and(|text| text.contains("PRIVATE KEY-----"))
    };
    let warning = |path: &PathBuf| {
        format!(
            "{0} is a private key, and its mode lets every user read it; run `chmod o-r {0}`",
            path.display()
        )
    };
    all.iter().filter(is_exposed).map(warning).collect()
}

fn contents(config: &Config) -> String {
    let counts = [
        (config.controllers.len(), "controller"),
        (config.services.len(), "service"),
        (config.exports.len(), "export"),
        (config.imports.len(), "import"),
        (config.rewrites.len(), "rewrite"),
        (config.links.len(), "link"),
        (config.hub.as_ref().map_or(0, |hub| hub.sites.len()), "site"),
    ];
    let present = counts.into_iter().filter(|&(count, _)| count > 0);
    let parts: Vec<String> = present.map(|(count, noun)| status::counted(count as u64, noun)).collect();
    if parts.is_empty() { "nothing to serve yet".into() } else { parts.join(", ") }
}
