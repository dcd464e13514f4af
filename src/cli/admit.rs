//! `admit`: let a macaroon from before the gateway count as a grant.

use std::process::ExitCode;

use anyhow::bail;

use super::Usage;
use super::revoke::Editor;
use super::status::Gateways;
use crate::config::edit::Edit;
use crate::config::{self, Admitted, Name};
use crate::juju::{ModelUuid, OfferUuid};
use crate::text::printable;

const EXAMPLES: &str = "\
Examples:
  cmr-gateway admit 9c1185a5c5e9fc54612808977ee8f548
  cmr-gateway admit 9c1185a5c5e9fc54612808977ee8f548 --admin gw-1:17080 --admin gw-2:17080 --print
  cmr-gateway admit 9c1185a5c5e9fc54612808977ee8f548 --controller prod --model UUID --offer UUID --user bob";

/// Let an existing relation's macaroon count as a grant
///
/// With auth = "observe", `status` lists the macaroons that have no grant. This asks the running gateway what
/// one of them claims, and records that in the configuration. Admit only those that you recognise.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// As `status` shows it
    #[arg(value_parser = config::parse_fingerprint)]
    fingerprint: String,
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
    gateways: Gateways,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (controller, claims) = match (&args.controller, args.model, args.offer, &args.user) {
        (Some(controller), Some(model), Some(offer), Some(user)) => {
            (controller.clone(), Admitted { model, offer, user: user.clone() })
        }
        _ => find(&args).await?,
    };
    let Admitted { model, offer, user } = &claims;
    eprintln!("Controller  {controller}\nModel       {model}\nOffer       {offer}\nUser        {user}");
    let edit = Edit::Admit { controller, fingerprint: args.fingerprint.clone(), claims };
    args.editor.make(&edit, &args.fingerprint, "admitted")
}

async fn find(args: &Args) -> anyhow::Result<(Name, Admitted)> {
    let Args { fingerprint, editor, .. } = args;
    let is_wanted = |name: &str| args.controller.as_deref().is_none_or(|wanted| wanted == name);
    // A gateway stops listing what has been admitted, and a second `admit` must still succeed.
    for (name, controller) in editor.config.load()?.controllers.iter().filter(|(name, _)| is_wanted(name)) {
        if let Some(claims) = controller.admitted.get(fingerprint) {
            return Ok((name.clone(), claims.clone()));
        }
    }

    let (mut found, mut silent) = (Vec::new(), String::new());
    for answer in args.gateways.ask(&editor.config).await? {
        let controllers = answer.result.map(|(status, _)| status.controllers).unwrap_or_else(|error| {
            silent += &format!("\nno status from {}: {error}", answer.endpoint);
            Vec::new()
        });
        for controller in controllers.iter().filter(|controller| is_wanted(&controller.name)) {
            for seen in controller.traffic.unadmitted.iter().filter(|seen| seen.fingerprint == *fingerprint) {
                eprintln!("Seen from   {} by {}", seen.source, answer.endpoint);
                let Ok(user) = config::parse_user(&seen.user) else {
                    bail!(
                        "it claims the user \"{}\", which Juju would never have issued",
                        printable(&seen.user)
                    );
                };
                let claims = Admitted { model: seen.model, offer: seen.offer, user };
                found.push((config::parse_name(&controller.name)?, claims));
            }
        }
    }
    found.dedup();
    match &found[..] {
        [only] => Ok(only.clone()),
        [] => bail!(
            "no gateway lists this fingerprint; copy it from `cmr-gateway status`, ask other replicas with --admin, \
             or give --controller, --model, --offer and --user{silent}"
        ),
        _ => Err(Usage(
            "it was seen with different claims; give --controller, --model, --offer and --user".into(),
        )
        .into()),
    }
}
