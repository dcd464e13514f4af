//! `grant`: an offer file, for `consume` to give to a consuming controller.

mod can_consume;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail};
use serde_json::json;
use serde_json::value::RawValue;

use super::gateways::Gateways;
use super::issue::{self, is_stdout};
use super::login::{self, APPLICATION_OFFERS, Account, LoginFlags, Outcome, Results};
use super::offer_file::{self, OfferFile};
use super::state::State;
use super::{ConfigFile, Usage, revoke};
use crate::access::{Access, Edit};
use crate::config::{self, Auth, Config, Controller, Location, Subject};
use crate::controller::upstream::{self, Eligibility};
use crate::credentials::Record;
use crate::dial::Resolver;
use crate::inspect::offers::{Terms, grant_consume_details, point_consume_details};
use crate::inspect::{Advertised, Credential};
use crate::juju::canonical_user;
use crate::juju::json::{Json, JsonError, Object};
use crate::juju::offer_url::OfferUrl;
use crate::keys::{Grant, Keys};
use crate::net::HostPort;
use crate::telemetry::{LogFormat, start_logging};
use crate::text::{excerpt, printable};

const EXAMPLES: &str = "\
Examples:
  cmr-gateway grant prod:admin/db.pg --user bob --label \"shop, staging\" --output shop.offer
  cmr-gateway grant prod:admin/db.pg --direct --output back.offer";

/// Write an offer file, which lets its holder consume one offer through the gateway
///
/// Logs in as the Juju client does, and prints the grant's id, which `revoke --id` takes.
/// The file is a secret, and does not expire. With --label it is safe to repeat: a file that holds a live
/// grant with the same terms is left as it is.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The offer, with the controller's name in the configuration
    #[arg(value_name = "CONTROLLER:OWNER/MODEL.OFFER")]
    offer: OfferUrl,
    /// The file to write, or - for standard output
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Replace the file if it exists. The grant that it held stays valid
    #[arg(long)]
    force: bool,
    /// As --force, and revoke the grant that the file held
    #[arg(long, conflicts_with = "direct")]
    replace: bool,
    /// The Juju user who consumes; only a superuser may name another [default: the one who logs in]
    #[arg(long, value_name = "NAME", value_parser = login::user_name)]
    user: Option<String>,
    /// A note that `credentials`, status and logs show with this grant
    #[arg(long, value_name = "TEXT", value_parser = config::parse_label)]
    label: Option<String>,
    /// Allow relations only to this endpoint of the offer; may be repeated
    #[arg(long = "endpoint", value_name = "NAME")]
    endpoints: Vec<String>,
    /// Name the controller's own addresses and CA, to take consumers off the gateway
    #[arg(long, conflicts_with_all = ["label", "endpoints"])]
    direct: bool,
    /// With --direct, name this address in place of the usable ones; may be repeated
    #[arg(long = "address", value_name = "HOST:PORT", requires = "direct", value_parser = login::address)]
    addresses: Vec<HostPort>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    login: LoginFlags,
    #[command(flatten)]
    gateways: Gateways,
}

pub async fn run(mut args: Args) -> anyhow::Result<ExitCode> {
    args.force |= args.replace;
    start_logging(LogFormat::Plain, "audit=info");
    let config = args.config.load()?;
    let name = args.offer.controller.as_deref();
    let name = name.ok_or_else(|| Usage(format!("name the controller too: CONTROLLER:{}", args.offer)))?;
    let controller = login::controller_named(&config, name)?;
    check_flags(&args, controller)?;
    // --direct must work without keys, because losing them is one reason to use it.
    let keys = (!args.direct).then(|| Keys::load(&config.keys_dir)).transpose()?;
    let location = Location::of(&config, &args.config.path);
    let mut state = State::open(location.clone()).await?;
    let (access, replaced) = (state.access(), replaced_grant(&args, &mut state).await?);

    let account = Account::configured(&config, controller, &args.login)?;
    let user = args.user.as_deref().unwrap_or(account.user());
    if access.check_user(user, controller.uuid, None).is_err() {
        bail!(
            "{user} is in controllers.{name}.revoked_users; run `cmr-gateway revoke --undo`, or choose another --user"
        );
    }
    let details = consume_details(&account, &args.offer, user).await?;
    let original = OfferFile::parse(&offer_file::render(details.get(), name, true)?);
    let original = original.map_err(anyhow::Error::msg).context("the controller's reply")?;
    check_offer(&args, controller, &original)?;
    let warning =
        can_consume::warning(&account, &original, &serde_json::from_str(details.get())?, user).await;

    let mut result = Json::parse(details.get())?;
    let credential = match &keys {
        Some(keys) => {
            let terms = Terms { label: args.label.clone(), endpoints: args.endpoints.clone() };
            grant_consume_details(result.fields()?, controller, keys, &access, terms)?
        }
        None => {
            let addresses = direct_addresses(&args, &config, controller).await?;
            let advertised = Advertised { addresses, ca_pem: own_ca(result.fields()?)? };
            point_consume_details(result.fields()?, controller.uuid, &advertised).map(|()| None)?
        }
    };
    let text = offer_file::render(&result.to_string(), name, args.direct)?;
    match (&keys, &credential) {
        (Some(keys), Some(Credential::Granted { grant, .. }))
            if !args.force && !is_stdout(&args.output) && args.output.exists() =>
        {
            let new = OfferFile::parse(&text).map_err(anyhow::Error::msg)?;
            let (held, token) = held_grant(&args.output, &new, grant, keys, &access)?;
            // The run that wrote the file may have failed to record it.
            if !state.records().0.iter().any(|record| record.id == held.id && record.issuer.is_some()) {
                issue::record(&location, Record::of_grant(&held, Some(name)).signed(&token)).await;
            }
            report(&args, &original, user, Some(&held), false);
        }
        (_, Some(Credential::Granted { grant, token })) => {
            let record = Record::of_grant(grant, Some(name)).signed(token.expose());
            issue::record_and_write(&location, record, &args.output, &text, args.force).await?;
            audit(grant, name, account.user());
            report(&args, &original, user, Some(grant), true);
        }
        _ => {
            issue::write_secret(&args.output, &text, args.force)?;
            report(&args, &original, user, None, true);
        }
    }
    warning.iter().for_each(|warning| note!("warning: {}", printable(warning)));
    if let Some(Edit::Revoke(subject)) = &replaced {
        let (id, edits) = (super::access::describe(subject, &location), replaced.as_slice());
        state
            .edit(edits, false)
            .await
            .with_context(|| format!("the file is replaced, but its old grant {id} is not revoked"))?;
        note!("Revoked {id}, which the file held.");
        note!(
            "{}",
            super::access::wait_until_enforced(&args.gateways, &args.config, &location, edits).await?
        );
    }
    Ok(ExitCode::SUCCESS)
}

/// The grant in the file at `path` with its token, if that serves as well as `new`, which holds `wanted`.
fn held_grant(
    path: &Path,
    new: &OfferFile,
    wanted: &Grant,
    keys: &Keys,
    access: &Access,
) -> Result<(Grant, String), Usage> {
    let unlike = |why: &str| {
        Usage(format!(
            "{} exists, and {why}; choose another file, or pass --replace or --force",
            path.display()
        ))
    };
    let old = OfferFile::read(path).map_err(|_| unlike("cannot be read as an offer file"))?;
    let held =
        old.declared(keys.caveat_key()).and_then(|token| Some((keys.verify::<Grant>(&token).ok()?, token)));
    let (held, token) = held.ok_or_else(|| unlike("holds no valid grant of this gateway"))?;
    let differences = [
        (access.is_revoked(&held.id), "its grant is revoked"),
        (
            (old.controller, held.model, held.offer) != (new.controller, wanted.model, wanted.offer),
            "is for another offer",
        ),
        (canonical_user(&held.user) != canonical_user(&wanted.user), "is for another user"),
        (held.label.as_deref().map(str::trim) != wanted.label.as_deref(), "has another label"),
        (
            BTreeSet::from_iter(&held.endpoints) != BTreeSet::from_iter(&wanted.endpoints),
            "is for other endpoints",
        ),
        (old.addresses != new.addresses, "names other addresses than `advertise`"),
        (old.ca != new.ca, "names another CA"),
    ];
    let difference = differences.into_iter().find(|(differs, _)| *differs);
    difference.map_or(Ok((held, token)), |(_, why)| Err(unlike(why)))
}

/// The revocation of the grant that --replace replaces. It is tried first, so that a mistake changes nothing.
async fn replaced_grant(args: &Args, state: &mut State) -> anyhow::Result<Option<Edit>> {
    if !args.replace || !args.output.exists() {
        return Ok(None);
    }
    let held = revoke::credential_in(&args.output, state);
    let held = held.context(
        "nothing was changed, because what the file holds cannot be revoked; pass --force instead",
    )?;
    let edit = Edit::Revoke(Subject::id(&held.id));
    state.edit(std::slice::from_ref(&edit), true).await?;
    Ok(Some(edit))
}

fn check_flags(args: &Args, controller: &Controller) -> Result<(), Usage> {
    if controller.auth == Auth::Off && (args.label.is_some() || !args.endpoints.is_empty()) {
        let name = &controller.name;
        return Err(Usage(format!("{name} has auth = \"off\", so --label and --endpoint would do nothing")));
    }
    let shown = args.output.display();
    match args.output.symlink_metadata() {
        _ if is_stdout(&args.output) && args.replace => {
            Err(Usage("--replace needs a file as --output".into()))
        }
        Ok(_) if is_stdout(&args.output) => Ok(()),
        Ok(found) if !found.is_file() => Err(Usage(format!("{shown} is not a plain file; choose another"))),
        Ok(_) if !args.force && args.label.is_none() => {
            Err(Usage(format!("{shown} exists; choose another file, or pass --force")))
        }
        _ => Ok(()),
    }
}

async fn consume_details(account: &Account, offer: &OfferUrl, user: &str) -> anyhow::Result<Box<RawValue>> {
    let owner = offer.owner.clone().unwrap_or_else(|| account.user().to_owned());
    let url = OfferUrl { controller: None, owner: Some(owner), ..offer.clone() }.to_string();
    let mut params = json!({"offer-urls": {"offer-urls": [url], "bakery-version": 3}});
    let mut session = account.log_in().await?;
    let mut asking = format!("cannot get {offer}");
    if canonical_user(user) != canonical_user(account.user()) {
        params["user-tag"] = format!("user-{user}").into();
        asking += &format!(" for {user}, which only a superuser may do");
    }
    let results: Results<Box<RawValue>> =
        session.call(APPLICATION_OFFERS, "GetConsumeDetails", params).await.context(asking)?;
    let details = results.only()?;
    if let Ok(Outcome { error: Some(error) }) = serde_json::from_str(details.get()) {
        bail!(
            "cannot get {offer}: {}; check the name with `cmr-gateway offers`, and that {user} may consume it \
             (`juju grant {user} consume {url}`)",
            excerpt(&error.message, 300)
        );
    }
    Ok(details)
}

fn check_offer(args: &Args, controller: &Controller, offer: &OfferFile) -> anyhow::Result<()> {
    if !controller.allows_offer(offer.uuid) {
        bail!(
            "{} is not allowed; add \"{}\" to controllers.{}.allow_offers",
            args.offer,
            offer.uuid,
            controller.name
        );
    }
    if let Some(unknown) = args.endpoints.iter().find(|name| !offer.has_endpoint(name)) {
        bail!(Usage(format!("{} has no endpoint {unknown:?}; `cmr-gateway offers` lists them", args.offer)));
    }
    Ok(())
}

/// Those that the gateway itself may dial, but for names that mean nothing outside one cluster.
async fn direct_addresses(
    args: &Args,
    config: &Config,
    controller: &Controller,
) -> anyhow::Result<Vec<HostPort>> {
    if !args.addresses.is_empty() {
        return Ok(args.addresses.clone());
    }
    let resolver = Resolver::new(&config.dns_servers);
    let candidates =
        upstream::diagnose(controller, config.health, &resolver, &config.state_dir).await?.candidates;
    let mut addresses = Vec::new();
    for candidate in candidates.iter().filter(|candidate| candidate.verdict == Eligibility::Eligible) {
        let address = login::address(&candidate.address)?;
        if !address.host.is_cluster_internal() && !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    if addresses.is_empty() {
        bail!("{} has no address that is usable from elsewhere; name one with --address", controller.name);
    }
    Ok(addresses)
}

fn own_ca(result: &mut Object<'_>) -> Result<String, JsonError> {
    let controller = result.fields("external-controller")?.ok_or(JsonError::Expected("a controller"))?;
    Ok(controller.text("ca-cert")?.into_owned())
}

fn audit(grant: &Grant, controller: &str, issuer: &str) {
    let (Grant { id, offer, offer_url, label, .. }, user) = (grant, printable(&grant.user));
    tracing::info!(target: "audit", controller, grant = id, %offer, offer_url, user, label, issuer, "grant issued");
}

fn report(args: &Args, details: &OfferFile, user: &str, grant: Option<&Grant>, is_written: bool) {
    let (offer, file) = (&args.offer, args.output.display());
    let user = printable(grant.map_or(user, |grant| &grant.user));
    if args.json {
        let report = json!({
            "id": grant.map(|grant| &grant.id),
            "user": user,
            "label": args.label,
            "offer": details.uuid,
            "offer_url": OfferUrl { controller: None, ..details.url.clone() }.to_string(),
            "file": file.to_string(),
            "changed": is_written,
        });
        return issue::report(&args.output, &format!("{report:#}"));
    }
    let summary = match grant {
        Some(grant) => format!("Grant {} lets {user} consume {offer}.", grant.id),
        None if args.direct => {
            format!("This file leads straight to the controller of {offer}, with no grant.")
        }
        None => format!("This file for {offer} holds no new grant, because the gateway issues none for it."),
    };
    issue::report(&args.output, &summary);
    if !is_written {
        say!("{file} already holds it, and is left as it is.");
    } else if !is_stdout(&args.output) {
        say!("Wrote {file}, a secret. On the consuming side, run:");
        say!("  cmr-gateway consume {file} --model CONTROLLER:MODEL");
    }
}
