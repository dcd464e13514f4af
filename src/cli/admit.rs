//! `admit`: let a macaroon from before the gateway count as a grant.

use std::process::ExitCode;

use anyhow::bail;

use super::Usage;
use super::credentials::editor::Editor;
use super::credentials::issue;
use super::credentials::sources::Sources;
use super::status::Answer;
use crate::config::edit::Edit;
use crate::config::{self, Admitted, Config, Name};
use crate::credentials::Record;
use crate::juju::{ModelUuid, OfferUuid};
use crate::text::printable;

const EXAMPLES: &str = "\
Examples:
  cmr-gateway admit 9c1185a5c5e9fc54612808977ee8f548 3f9a0c5e7b1d4a6c8e2f0b9d7c5a3e1f --label shop
  cmr-gateway admit 9c1185a5c5e9fc54612808977ee8f548 --admin gw-1:17080 --admin gw-2:17080 --print
  cmr-gateway admit 9c1185a5c5e9fc54612808977ee8f548 --controller prod --model UUID --offer UUID --user bob";

/// Let existing relations' macaroons count as grants
///
/// With auth = "observe", `status` lists the macaroons that have no grant. This asks the running gateway what
/// each claims, and records all or none in the configuration or its access_file. Admit only those that you recognise.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// As `status` shows it
    #[arg(value_name = "FINGERPRINT", required = true, value_parser = config::parse_fingerprint)]
    fingerprints: Vec<String>,
    /// A note that `credentials` and status show with each
    #[arg(long, value_name = "TEXT", value_parser = config::parse_label)]
    label: Option<String>,
    /// The offering controller, as named in the configuration
    #[arg(long, value_name = "NAME", value_parser = config::parse_name)]
    controller: Option<Name>,
    /// With --controller, --offer and --user: the offering model, so that no gateway is asked
    #[arg(long, value_name = "UUID", requires_all = ["controller", "offer", "user"], value_parser = config::parse_uuid::<ModelUuid>)]
    model: Option<ModelUuid>,
    /// The offer
    #[arg(long, value_name = "UUID", requires = "model", value_parser = config::parse_uuid::<OfferUuid>)]
    offer: Option<OfferUuid>,
    /// The user who consumed it
    #[arg(long, value_name = "NAME", requires = "model", value_parser = config::parse_user)]
    user: Option<String>,
    #[command(flatten)]
    editor: Editor,
    #[command(flatten)]
    sources: Sources,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = args.editor.config.load()?;
    let (mut edits, mut answers) = (Vec::new(), None);
    for fingerprint in &args.fingerprints {
        let (controller, mut claims) = match known(&args, &config, fingerprint) {
            Some(known) => known,
            None => {
                if answers.is_none() {
                    answers = Some(args.sources.gateways.ask(&args.editor.config).await?);
                }
                seen(&args, &config, fingerprint, answers.as_deref().unwrap_or_default())?
            }
        };
        claims.label.clone_from(&args.label);
        let Admitted { model, offer, user, .. } = &claims;
        eprintln!(
            "Macaroon    {fingerprint}\nController  {controller}\nModel       {model}\nOffer       {offer}\nUser        {user}"
        );
        edits.push(Edit::Admit { controller, fingerprint: fingerprint.clone(), claims });
    }
    for edit in args.editor.make(&edits, "admitted")? {
        if let Edit::Admit { controller, fingerprint, claims } = edit {
            issue::record(&config, Record::of_admitted(fingerprint, claims, controller));
        }
    }
    args.editor.check_applied(&args.sources).await?;
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn wants(&self, controller: &str) -> bool {
        self.controller.as_deref().is_none_or(|wanted| wanted == controller)
    }
}

/// The claims that need no gateway.
fn known(args: &Args, config: &Config, fingerprint: &str) -> Option<(Name, Admitted)> {
    if let (Some(controller), Some(model), Some(offer), Some(user)) =
        (&args.controller, args.model, args.offer, &args.user)
    {
        return Some((controller.clone(), Admitted { model, offer, user: user.clone(), label: None }));
    }
    // A gateway stops listing what has been admitted, and a second `admit` must still succeed.
    let mut controllers = config.controllers.iter().filter(|(name, _)| args.wants(name));
    controllers
        .find_map(|(name, controller)| Some((name.clone(), controller.admitted.get(fingerprint)?.clone())))
}

fn seen(
    args: &Args,
    config: &Config,
    fingerprint: &str,
    answers: &[Answer],
) -> anyhow::Result<(Name, Admitted)> {
    let (mut found, mut silent) = (Vec::new(), String::new());
    for answer in answers {
        if let Err(error) = &answer.result {
            silent += &format!("\nno status from {}: {error}", answer.endpoint);
        }
        let controllers = answer.status().into_iter().flat_map(|status| &status.controllers);
        for controller in controllers.filter(|controller| args.wants(&controller.name)) {
            let traffic = &controller.traffic;
            let all = traffic.unadmitted.iter().map(|seen| (seen, false));
            let all = all.chain(traffic.revoked_macaroons.iter().map(|seen| (seen, true)));
            for (seen, is_revoked) in all.filter(|(seen, _)| seen.fingerprint == fingerprint) {
                let grant = seen.grant.as_ref();
                if let Some(grant) = grant.filter(|&id| is_revoked || config.revoked_ids.contains(id)) {
                    bail!("nothing was admitted: {fingerprint} holds grant {grant}, which is revoked");
                }
                let url = seen.offer_url.as_ref().map(|url| format!(", for {}", printable(url)));
                eprintln!("Seen from   {} by {}{}", seen.source, answer.endpoint, url.unwrap_or_default());
                let Ok(user) = config::parse_user(&seen.user) else {
                    let user = printable(&seen.user);
                    bail!("{fingerprint} claims the user \"{user}\", which Juju would never have issued");
                };
                let claims = Admitted { model: seen.model, offer: seen.offer, user, label: None };
                found.push((config::parse_name(&controller.name)?, claims));
            }
        }
    }
    found.dedup();
    match &found[..] {
        [only] => Ok(only.clone()),
        [] => bail!(
            "no gateway lists {fingerprint}; copy it from `cmr-gateway status`, ask other replicas with --admin, \
             or give --controller, --model, --offer and --user{silent}"
        ),
        _ => bail!(Usage(format!(
            "{fingerprint} was seen with different claims; give --controller, --model, --offer and --user"
        ))),
    }
}
