//! `status`: what a running gateway, or each of its replicas, sees.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::Context;
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{ConfigFile, Usage};
use crate::clock::unix_seconds;
use crate::keys::{self, AdminToken, Keys};
use crate::secret::Secret;
use crate::status::table::write_messages;
use crate::status::{Assessment, Endpoint, FetchError, OWN_TOKEN_SECONDS, Status, replicas, sections};
use crate::text::printable;
use crate::{config, files};

const EXAMPLES: &str = "\
Examples:
  cmr-gateway status
  cmr-gateway status --json | jq '.gateways[].status.controllers[].name'
  cmr-gateway status --admin gw-1:17080 --admin gw-2:17080 --token-file admin.jwt
  cmr-gateway status --ready";

/// Show what the running gateway sees
///
/// Exits with 1 if a gateway does not answer or reports a problem.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    gateways: Gateways,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also print the lines that findings suggest for the configuration
    #[arg(long, conflicts_with_all = ["json", "ready"])]
    snippets: bool,
    /// Only ask whether it is listening and not draining, as a container's health check does
    #[arg(long, conflicts_with = "json")]
    ready: bool,
}

/// The flags that say which gateways to ask. The default is the one that runs from the configuration.
#[derive(clap::Args, Default)]
pub struct Gateways {
    /// An admin listener to ask; repeat it for replicas [default: the configuration's]
    #[arg(long = "admin", value_name = "URL")]
    pub endpoints: Vec<Endpoint>,
    /// A file that holds an admin token [default: if one is needed, it is made from the configuration's keys]
    #[arg(long, value_name = "FILE", env = "CMR_GATEWAY_TOKEN_FILE")]
    token_file: Option<PathBuf>,
}

pub struct Answer {
    pub endpoint: Endpoint,
    /// With the document that it was read from.
    pub result: Result<(Status, Value), FetchError>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.ready {
        for endpoint in args.gateways.endpoints(&args.config)? {
            endpoint.ready().await.with_context(|| format!("{endpoint} is not ready"))?;
            println!("{endpoint} is ready.");
        }
        return Ok(ExitCode::SUCCESS);
    }
    let mut answers = args.gateways.ask(&args.config).await?;
    replicas::compare(answers.iter_mut().filter_map(|Answer { endpoint, result }| {
        Some((endpoint.to_string(), &mut result.as_mut().ok()?.0))
    }));
    let is_healthy = answers.iter().all(|answer| answer.problems().is_empty());
    let written =
        if args.json { write_json(&answers, is_healthy) } else { write_tables(&answers, args.snippets) };
    exit_code(written, is_healthy)
}

pub fn exit_code(written: io::Result<()>, is_healthy: bool) -> anyhow::Result<ExitCode> {
    match written {
        // A reader such as `head` may have seen enough.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::from(u8::from(!is_healthy))),
    }
}

fn write_json(answers: &[Answer], is_healthy: bool) -> io::Result<()> {
    let gateways = answers.iter().map(|answer| {
        let status = answer.result.as_ref().ok().map(|(_, document)| document);
        json!({ "admin": answer.endpoint.to_string(), "problems": answer.problems(), "status": status })
    });
    let all = json!({ "format_version": 1, "healthy": is_healthy, "gateways": Vec::from_iter(gateways) });
    writeln!(io::stdout(), "{all:#}")
}

fn write_tables(answers: &[Answer], with_snippets: bool) -> io::Result<()> {
    for (index, Answer { endpoint, result }) in answers.iter().enumerate() {
        match result {
            Ok((status, _)) => {
                if answers.len() > 1 {
                    writeln!(io::stdout(), "{}== {endpoint}", if index > 0 { "\n" } else { "" })?;
                }
                write_status(status, with_snippets, io::stdout())?;
            }
            Err(error) => eprintln!("error: no status from {endpoint}: {}", printable(&error.to_string())),
        }
    }
    Ok(())
}

fn write_status(status: &Status, with_snippets: bool, mut out: impl Write) -> io::Result<()> {
    let assessment = Assessment::of(status);
    let (state, byline) = sections::headline(status, &assessment);
    writeln!(out, "cmr-gateway is {}: {}", state.0, printable(&byline))?;
    write_messages(&mut out, "problem", &assessment.problems)?;
    write_messages(&mut out, "warning", &assessment.warnings)?;
    for mut table in sections::all(status) {
        if !with_snippets && table.fold_snippets() {
            let hint = "`cmr-gateway status --snippets` prints the lines to add to the configuration.";
            table.advice.push((hint.into(), None));
        }
        table.write(&mut out)?;
    }
    Ok(())
}

impl Answer {
    /// Something answered there, if not with a status.
    pub fn is_running(&self) -> bool {
        !matches!(self.result, Err(FetchError::Unreachable(_)))
    }

    pub fn status(&self) -> Option<&Status> {
        self.result.as_ref().ok().map(|(status, _)| status)
    }

    fn problems(&self) -> Vec<String> {
        self.result.as_ref().map_or_else(|error| vec![error.to_string()], |(s, _)| Assessment::of(s).problems)
    }
}

impl Gateways {
    /// Asks all of them at once.
    pub async fn ask(&self, config: &ConfigFile) -> anyhow::Result<Vec<Answer>> {
        let token = &self.given_token()?;
        let answers = self.endpoints(config)?.into_iter().map(|endpoint| async move {
            let mut result = endpoint.status(token.as_ref()).await;
            if token.is_none()
                && matches!(result, Err(FetchError::Unauthorized(_)))
                && let Some(token) =
                    config::locate(&config.path).ok().and_then(|found| own_token(&found.keys_dir))
            {
                result = endpoint.status(Some(&token)).await;
            }
            Answer { endpoint, result }
        });
        Ok(join_all(answers).await)
    }

    fn endpoints(&self, config: &ConfigFile) -> anyhow::Result<Vec<Endpoint>> {
        if !self.endpoints.is_empty() {
            return Ok(self.endpoints.clone());
        }
        let listen = config::locate(&config.path)?.admin_listen;
        if listen.port() == 0 {
            return Err(Usage(
                "[admin] listen has port 0; give the port from the gateway's log with --admin".into(),
            )
            .into());
        }
        Ok(vec![listen.into()])
    }

    pub fn given_token(&self) -> Result<Option<Secret>, Usage> {
        let Some(path) = &self.token_file else { return Ok(None) };
        let text = files::read_input(path).map_err(|error| Usage(error.to_string()))?;
        let token = text.trim();
        if token.is_empty() || !token.chars().all(|c| c.is_ascii_graphic()) {
            let path = path.display();
            return Err(Usage(format!("{path} holds no token; write one with `cmr-gateway token`")));
        }
        Ok(Some(Secret::new(token)))
    }
}

/// Whoever can read the keys could run `token`, so they are spared the step.
pub fn own_token(keys_dir: &Path) -> Option<Secret> {
    let keys = Keys::load(keys_dir).ok()?;
    let expires = Some(unix_seconds(SystemTime::now()) + OWN_TOKEN_SECONDS);
    keys.sign(&AdminToken { id: keys::new_id(), expires }).ok().map(Secret::new)
}
