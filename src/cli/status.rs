//! `status`: what a running gateway, or each of its replicas, sees.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use serde_json::json;

use super::ConfigFile;
use super::gateways::{Answer, Gateways};
use crate::status::table::write_messages;
use crate::status::{Assessment, Status, replicas, sections};
use crate::text::printable;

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

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.ready {
        // A container's health must not depend on the other replicas.
        let endpoints = args.gateways.find(&args.config, false).await?.endpoints;
        ensure!(!endpoints.is_empty(), "[admin] listen has port 0; give the port with --admin");
        for endpoint in endpoints {
            endpoint.ready().await.with_context(|| format!("{endpoint} is not ready"))?;
            println!("{endpoint} is ready.");
        }
        return Ok(ExitCode::SUCCESS);
    }
    let mut answers = args.gateways.ask(&args.config).await?;
    replicas::compare(answers.iter_mut().filter_map(|Answer { endpoint, result }| {
        Some((endpoint.to_string(), &mut result.as_mut().ok()?.0))
    }));
    let is_healthy = answers.iter().all(|answer| problems(answer).is_empty());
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
        json!({ "admin": answer.endpoint.to_string(), "problems": problems(answer), "status": status })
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

fn problems(answer: &Answer) -> Vec<String> {
    answer
        .result
        .as_ref()
        .map_or_else(|error| vec![error.to_string()], |(status, _)| Assessment::of(status).problems)
}
