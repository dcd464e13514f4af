//! `consume`: gives an offer file to a consuming controller.

use std::collections::BTreeMap;
use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::bail;
use serde::Deserialize;
use serde_json::json;

use super::Usage;
use super::login::{self, Account, Outcome, Results, Session};
use super::offer_file::OfferFile;
use crate::config::CaCert;
use crate::juju::client::Facade;
use crate::juju::offer_url::{OfferUrl, is_entity_name};
use crate::juju::store::Store;
use crate::net::HostPort;
use crate::telemetry::excerpt;
use crate::trust::tls::fingerprint;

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
/// models. It shows the addresses and asks first.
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
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// Reach the consuming controller here, and not where the Juju client does; may be repeated
    #[arg(long = "address", value_name = "HOST:PORT", value_parser = login::address)]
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
    let account = Account::stored(&store, &stored, login::addresses_of(&stored, &args.addresses)?)?;
    let mut session = account.log_in_to_model(&store, owner.unwrap_or(account.user()), model).await?;

    let status: Status = session.call(CLIENT, "FullStatus", json!({"patterns": []})).await?;
    let saas = status.remote_applications.unwrap_or_default();
    if let Some(other) = saas.get(alias).filter(|other| !other.is_of(&file.url)) {
        // Juju would report success, keep the old offer and add the new one's endpoints to it.
        let url = excerpt(&other.offer_url, 100);
        bail!("{} already has a SAAS {alias}, for {url}; choose another name with --as", args.model);
    }
    let exists = saas.contains_key(alias);

    describe(&file, controller, &args.model, alias, exists);
    if let Some((twin, _)) = saas.iter().find(|(_, saas)| !exists && saas.is_of(&file.url)) {
        println!(
            "The SAAS {0} has the same offer URL. To move it and add none, pass --as {0}.",
            excerpt(twin, 80)
        );
    }
    if !args.yes && !confirm()? {
        println!("Nothing was changed.");
        return Ok(ExitCode::FAILURE);
    }
    consume(&mut session, &file, alias, exists).await?;
    if exists {
        println!("{}", steps_to_finish(&file, controller, alias));
    } else {
        println!("Added {alias}. Next: juju integrate -m {} APPLICATION {alias}", args.model);
    }
    Ok(ExitCode::SUCCESS)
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
fn describe(file: &OfferFile, controller: &str, model: &str, alias: &str, exists: bool) {
    let addresses: Vec<String> = file.addresses.iter().map(ToString::to_string).collect();
    let ca = match &file.ca {
        CaCert::Pinned { roots, .. } => roots.iter().map(fingerprint).collect::<Vec<_>>().join(", "),
        CaCert::System => "none: the system's roots apply".into(),
    };
    println!("Offer:       {} ({})", file.url, file.uuid);
    println!("Controller:  {}", file.controller);
    println!("Addresses:   {}", addresses.join(", "));
    println!("CA SHA-256:  {ca}");
    println!("SAAS:        {alias} in {model} ({})\n", if exists { "exists" } else { "new" });
    println!(
        "Every SAAS from that controller, in every model of {controller}, will use these addresses and CA."
    );
    if !file.direct {
        println!(
            "Those consumed without a grant stop working unless the gateway observes or has admitted them."
        );
    }
}

fn confirm() -> anyhow::Result<bool> {
    if !std::io::stdin().is_terminal() {
        bail!(Usage("there is no terminal to ask on, so nothing was changed; pass --yes to go ahead".into()));
    }
    eprint!("Go ahead? [y/N] ");
    std::io::stderr().flush()?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

async fn consume(session: &mut Session, file: &OfferFile, alias: &str, exists: bool) -> anyhow::Result<()> {
    let params = json!({"args": [file.consume_item(alias)]});
    let results: Results<Outcome> = session.call(APPLICATION, "Consume", params).await?;
    let Some(error) = results.only()?.error else { return Ok(()) };
    // Juju 4 may refuse to reuse a SAAS, but only after it has stored the addresses, which is the point.
    let reuses_saas = session.server_version.starts_with("2.") || session.server_version.starts_with("3.");
    if exists && !reuses_saas && error.code == "already exists" {
        return Ok(());
    }
    bail!(
        "the controller did not add {alias}: {}\nIt may have stored the addresses and CA all the same.",
        excerpt(&error.message, 300)
    )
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

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Status {
    remote_applications: Option<BTreeMap<String, Saas>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Saas {
    offer_url: String,
}

impl Saas {
    /// The status gives no UUID. Controllers' names are local, and Juju 4 respells owners.
    fn is_of(&self, offer: &OfferUrl) -> bool {
        self.offer_url.parse().is_ok_and(|url: OfferUrl| url.model == offer.model && url.offer == offer.offer)
    }
}
