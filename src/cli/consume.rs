//! `consume`: gives an offer file to a consuming controller.

mod moving;
mod outcome;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, bail};
use serde_json::json;

use self::outcome::{Change, Model, Request};
use super::login::{self, Account, LoggedIn, Outcome, Results};
use super::offer_file::OfferFile;
use super::{Usage, confirm};
use crate::config::CaCert;
use crate::juju::canonical_user;
use crate::juju::client::Facade;
use crate::juju::offer_url::is_entity_name;
use crate::juju::store::Store;
use crate::keys::tls::fingerprint;
use crate::net::HostPort;
use crate::text::excerpt;

const APPLICATION: Facade = Facade { name: "Application", versions: &[15, 16, 17, 18, 19, 20] };
const CLIENT: Facade = Facade { name: "Client", versions: &[2, 3, 4, 5, 6, 7, 8] };

const EXAMPLES: &str = "\
Examples:
  cmr-gateway consume shop.offer --model west:shop
  cmr-gateway consume shop.offer --model west:alice/shop --as db --yes";

/// Give an offer file to a consuming controller, in place of `juju consume`
///
/// Logs in as the Juju client does, and needs no gateway configuration or keys. Juju keeps one set of
/// addresses for each offering controller, so this repoints every SAAS from that controller in all
/// models. It shows the addresses and asks first, and adds a SAAS that would move others only with --move.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The file that `grant` wrote, or - for standard input
    file: PathBuf,
    /// The consuming model, as `juju -m` takes it
    #[arg(long, short, value_name = "CONTROLLER:MODEL")]
    model: String,
    /// The name of the SAAS in that model [default: the offer's name]
    #[arg(long = "as", value_name = "ALIAS", value_parser = alias)]
    alias: Option<String>,
    /// Add the SAAS although that moves the others from its controller to this file's addresses and CA
    #[arg(long = "move")]
    moves_others: bool,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// Reach the consuming controller here, and not where the Juju client does; may be repeated
    #[arg(long = "address", value_name = "HOST:PORT", value_parser = login::dialled_address)]
    addresses: Vec<HostPort>,
}

fn alias(text: &str) -> Result<String, &'static str> {
    is_entity_name(text).then(|| text.to_owned()).ok_or("write an application name, such as orders-db")
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let file = OfferFile::read(&args.file)?;
    let alias = args.alias.as_deref().unwrap_or(&file.name);
    let store = Store::find()?;
    let (controller, owner, model) = split_model(&args.model, store.current_controller())?;
    let stored = store.controller(controller)?;
    let account = Account::stored(&store, &stored, &args.addresses)?;
    let owner = owner.unwrap_or(account.user());
    let mut session = account.log_in_to_model(&store, owner, model).await?;

    let is_juju_4 = !session.server_version.starts_with("2.") && !session.server_version.starts_with("3.");
    let request = Request { model: &args.model, alias, offer: &file.url, is_juju_4 };
    let before = read_model(&mut session).await?;
    let plan = request.plan(&before).map_err(anyhow::Error::msg)?;
    // A controller keeps no record of itself.
    if plan.adds && !args.moves_others && file.controller != stored.uuid {
        let model = format!("{}/{model}", canonical_user(owner));
        if let Some(objection) = moving::objection(&account, &store, &file, &model, &before).await {
            let harm = match file.direct {
                true => "off the gateway, to addresses that they may not reach",
                false => "onto the gateway, where those without a grant stop working",
            };
            bail!(
                "nothing was changed on {controller}, because {objection}.\n\
                 Adding {alias} would take every SAAS from that controller, in all models, {harm}.\n\
                 Move them first, by consuming one of their offers with --as its SAAS, or pass --move to go ahead."
            );
        }
    }
    describe(&file, controller, &args.model, alias, plan.state);
    plan.notes.iter().for_each(|note| println!("{note}"));
    if !args.yes && !confirm()? {
        println!("Nothing was changed.");
        return Ok(ExitCode::FAILURE);
    }

    let params = json!({"args": [file.consume_item(alias)]});
    let results: Results<Outcome> = session.call(APPLICATION, "Consume", params).await?;
    if let Some(error) = results.only()?.error {
        bail!(request.refused(&before, &error.code, &excerpt(&error.message, 300)));
    }
    let after = read_model(&mut session).await.with_context(|| {
        format!("the controller took the file, but what became of {alias} is unknown; see `juju status`")
    })?;
    let integrate = format!("Next: juju integrate -m {} APPLICATION {alias}", args.model);
    match request.change(&before, &after).map_err(anyhow::Error::msg)? {
        Change::Added => println!("Added {alias}. {integrate}"),
        Change::Replaced => println!("Replaced the terminated SAAS {alias} with a new one. {integrate}"),
        Change::Kept => println!("{}", steps_to_finish(&file, controller, alias)),
    }
    Ok(ExitCode::SUCCESS)
}

async fn read_model(session: &mut LoggedIn) -> anyhow::Result<Model> {
    session.call(CLIENT, "FullStatus", json!({"patterns": []})).await
}

/// `[CONTROLLER:][OWNER/]MODEL`.
fn split_model<'a>(
    text: &'a str,
    current: Option<&'a str>,
) -> Result<(&'a str, Option<&'a str>, &'a str), Usage> {
    let split =
        |text: &'a str, at| text.split_once(at).map_or((None, text), |(left, right)| (Some(left), right));
    let (controller, rest) = split(text, ':');
    let (owner, model) = split(rest, '/');
    let controller = controller.or(current).filter(|name| !name.is_empty() && is_entity_name(model));
    let usage = || Usage("write --model as CONTROLLER:MODEL or CONTROLLER:OWNER/MODEL".into());
    Ok((controller.ok_or_else(usage)?, owner, model))
}

/// Every field of the file that is shown has been checked to be plain text.
fn describe(file: &OfferFile, controller: &str, model: &str, alias: &str, state: &str) {
    let addresses: Vec<String> = file.addresses.iter().map(ToString::to_string).collect();
    let ca = match &file.ca {
        CaCert::Pinned { roots, .. } => roots.iter().map(fingerprint).collect::<Vec<_>>().join(", "),
        CaCert::System => "none: the system's roots apply".into(),
    };
    println!("Offer:       {} ({})", file.url, file.uuid);
    println!("Controller:  {}", file.controller);
    println!("Addresses:   {}", addresses.join(", "));
    println!("CA SHA-256:  {ca}");
    println!("SAAS:        {alias} in {model} ({state})\n");
    println!(
        "Every SAAS from that controller, in every model of {controller}, will use these addresses and CA."
    );
    if !file.direct {
        println!(
            "Those consumed without a grant stop working unless the gateway observes or has admitted them."
        );
    }
}

fn steps_to_finish(file: &OfferFile, controller: &str, alias: &str) -> String {
    let restart = format!(
        "Restart the controller agents of {controller}, one at a time. Until then its open connections stay\n     \
         where they are, and one of them can write the old addresses back."
    );
    let steps = if file.direct {
        format!(
            "  1. {restart}\n  2. When `cmr-gateway status` shows no consumer from {controller}, it has left."
        )
    } else {
        format!(
            "  1. On the gateway, have auth = \"observe\" for this controller.\n  2. {restart}\n  \
             3. Run `cmr-gateway admit` for each fingerprint of yours that `cmr-gateway status` lists.\n  \
             4. Set auth = \"enforce\"."
        )
    };
    format!(
        "Stored the addresses and CA. {alias} keeps its relations and its old macaroon.\n\
         If it used other addresses until now, finish the move:\n{steps}"
    )
}
