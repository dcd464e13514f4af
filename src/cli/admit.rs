//! `admit`: let a macaroon from before the gateway count as a grant.

use std::process::ExitCode;

use anyhow::bail;

use super::access::{Editor, controller_uuid};
use super::gateways::Answer;
use super::state::State;
use super::{Usage, issue};
use crate::access::{Access, Edit};
use crate::config::{self, Admitted, Location, Name};
use crate::credentials::Record;
use crate::juju::{ControllerUuid, ModelUuid, OfferUuid};
use crate::text::printable;

const EXAMPLES: &str = "\
Examples:
  cmr-gateway admit 9c1185a5c5e9fc54612808977ee8f548 3f9a0c5e7b1d4a6c8e2f0b9d7c5a3e1f --label shop
  cmr-gateway admit 9c1185a5c5e9fc54612808977ee8f548 --admin gw-1:17080 --admin gw-2:17080 --print
  cmr-gateway admit 9c1185a5c5e9fc54612808977ee8f548 --controller prod --model UUID --offer UUID --user bob";

/// Let existing relations' macaroons count as grants
///
/// With auth = "observe", `status` lists the macaroons that have no grant. This asks the running gateway what
/// each claims, and records all or none in the configuration or its access_file. Admit only those that you
/// recognise. Exits with 0 once every gateway enforces it.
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
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Editor { config, gateways, .. } = &args.editor;
    let location = config.locate()?;
    let mut state = State::open(location.clone()).await?;
    let access = state.access();
    let (mut edits, mut answers) = (Vec::new(), None);
    for fingerprint in &args.fingerprints {
        let (controller, mut claims) = match known(&args, &location, &access, fingerprint)? {
            Some(known) => known,
            None => {
                if answers.is_none() {
                    answers = Some(gateways.ask(config).await?);
                }
                seen(&args, &access, fingerprint, answers.as_deref().unwrap_or_default())?
            }
        };
        claims.label.clone_from(&args.label);
        let (Admitted { model, offer, user, .. }, name) = (&claims, access.name_of(controller));
        note!(
            "Macaroon    {fingerprint}\nController  {name}\nModel       {model}\nOffer       {offer}\nUser        {user}"
        );
        edits.push(Edit::Admit { controller, fingerprint: fingerprint.clone(), claims });
    }
    for (edit, is_written) in edits.iter().zip(args.editor.make(&mut state, &edits).await?) {
        if let (Edit::Admit { controller, fingerprint, claims }, true) = (edit, is_written) {
            issue::record(&location, Record::of_admitted(fingerprint, claims, &access.name_of(*controller)))
                .await;
        }
    }
    args.editor.confirm(&location, &edits).await?;
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn wants(&self, controller: &str) -> bool {
        self.controller.as_deref().is_none_or(|wanted| wanted == controller)
    }
}

/// The claims that need no gateway.
fn known(
    args: &Args,
    location: &Location,
    access: &Access,
    fingerprint: &str,
) -> Result<Option<(ControllerUuid, Admitted)>, Usage> {
    let wanted = args.controller.as_ref().map(|name| controller_uuid(location, name)).transpose()?;
    if let (Some(controller), Some(model), Some(offer), Some(user)) =
        (wanted, args.model, args.offer, &args.user)
    {
        return Ok(Some((controller, Admitted { model, offer, user: user.clone(), label: None })));
    }
    // A gateway stops listing what has been admitted, and a second `admit` must still succeed.
    let mut listed =
        access.admissions().filter(|(id, uuid, _)| *id == fingerprint && wanted.is_none_or(|it| it == *uuid));
    Ok(listed.next().map(|(_, controller, entry)| (controller, entry.clone())))
}

fn seen(
    args: &Args,
    access: &Access,
    fingerprint: &str,
    answers: &[Answer],
) -> anyhow::Result<(ControllerUuid, Admitted)> {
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
                if let Some(grant) = grant.filter(|&id| is_revoked || access.is_revoked(id)) {
                    bail!("nothing was admitted: {fingerprint} holds grant {grant}, which is revoked");
                }
                let url = seen.offer_url.as_ref().map(|url| format!(", for {}", printable(url)));
                note!("Seen from   {} by {}{}", seen.source, answer.endpoint, url.unwrap_or_default());
                let Ok(user) = config::parse_user(&seen.user) else {
                    let user = printable(&seen.user);
                    bail!("{fingerprint} claims the user \"{user}\", which Juju would never have issued");
                };
                let claims = Admitted { model: seen.model, offer: seen.offer, user, label: None };
                found.push((controller.uuid, claims));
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
