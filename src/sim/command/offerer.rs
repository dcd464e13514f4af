//! `sim offerer`.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;
use std::{fs, io};

use anyhow::Context;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::flags::Writes;
use super::timer::WriteTimer;
use crate::files;
use crate::sim::{ExternalSecret, Identity, Joined, Offerer, Release, World};

/// An offering controller, with the users admin and alice (password: NAME-password)
#[derive(clap::Args)]
pub struct Args {
    /// Keeps identity and relations across restarts. Also gets ca.pem, controller-uuid, admin-password, and for
    /// each offer NAME.uuid, NAME.model-uuid and NAME.offer, an offer file that names no gateway
    #[arg(long, value_name = "FOLDER")]
    dir: PathBuf,
    /// One node for each
    #[arg(long, value_name = "IP:PORT", required = true)]
    listen: Vec<SocketAddr>,
    /// The addresses that one node claims to have [default: where the nodes listen]
    #[arg(long, value_name = "HOST:PORT,...")]
    lists: Vec<String>,
    /// The controller's UUID, from which those of its models and offers follow [default: random, then kept]
    #[arg(long)]
    uuid: Option<uuid::Uuid>,
    /// Offered as admin/MODEL.NAME
    #[arg(long, value_name = "MODEL.NAME", default_value = "db.pg")]
    offer: Vec<String>,
    #[arg(long, value_name = "DURATION", default_value = "3m", value_parser = humantime::parse_duration)]
    macaroon_lifetime: Duration,
    #[arg(long, value_name = "VERSION", default_value = "3.6")]
    juju: Release,
    /// Secrets of every offer that a backend holds, as JSON: {ID: {"revision-id", "config": {"type", "params"}}}
    #[arg(long, value_name = "FILE")]
    secrets: Option<PathBuf>,
    #[command(flatten)]
    writes: Writes,
}

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    serial: u64,
    relations: BTreeMap<String, Joined>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    fs::create_dir_all(&args.dir).with_context(|| format!("cannot create {}", args.dir.display()))?;
    let state_file = args.dir.join("state.json");
    let mut saved: Saved = read(&state_file)?.unwrap_or_default();
    let mut timer = WriteTimer::new(&args.writes, saved.serial)?;
    let identity = identity(&args)?;
    let world = world(&args, &identity.uuid, saved.serial)?;
    let offerer = Offerer::start_with(identity, world, saved.relations.clone(), &args.listen)?;
    describe(&offerer, &args.dir)?;
    offerer.addresses().iter().for_each(|address| println!("listening {address}"));

    let offers = offerer.world().offers;
    let (mut running, mut printed_discharges) = (true, 0);
    while running {
        running = timer.tick().await;
        let data = args.writes.data(timer.serial);
        offerer.edit(|world| world.offers.iter_mut().for_each(|offer| offer.data.clone_from(&data)));

        let discharges = offerer.history().discharges;
        if std::mem::replace(&mut printed_discharges, discharges) != discharges {
            args.writes.report(format_args!("counts discharges={discharges}"));
        }
        let relations = offerer.history().relations.clone();
        for (token, joined) in
            relations.iter().filter(|(token, joined)| saved.relations.get(*token) != Some(joined))
        {
            let offer =
                offers.iter().find(|offer| offer.uuid == joined.offer_uuid).map_or("", |offer| &offer.name);
            let relation = &token[..token.floor_char_boundary(8)];
            args.writes.report(format_args!("received offer={offer} relation={relation} {}", joined.data));
        }
        saved = Saved { serial: timer.serial, relations };
        write(&state_file, &serde_json::to_string(&saved)?, files::PRIVATE)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn identity(args: &Args) -> anyhow::Result<Identity> {
    let path = args.dir.join("identity.json");
    let mut identity = read(&path)?.map_or_else(Identity::generate, Ok)?;
    if let Some(uuid) = args.uuid {
        identity.uuid = uuid.to_string();
    }
    write(&path, &serde_json::to_string(&identity)?, files::PRIVATE)?;
    Ok(identity)
}

fn world(args: &Args, controller_uuid: &str, serial: u64) -> anyhow::Result<World> {
    let mut world = World::empty(controller_uuid);
    world.add_user("alice");
    world.release = args.juju;
    world.macaroon_lifetime = args.macaroon_lifetime;
    world.addresses = args.lists.iter().map(|node| node.split(',').map(String::from).collect()).collect();
    let secrets: BTreeMap<String, ExternalSecret> = match &args.secrets {
        Some(path) => read(path)?.with_context(|| format!("{} does not exist", path.display()))?,
        None => BTreeMap::new(),
    };
    for offer in &args.offer {
        let (model, name) = offer.split_once('.').context("write --offer as MODEL.NAME")?;
        let offer = world.add_offer(model, name);
        offer.data = args.writes.data(serial);
        for (id, secret) in &secrets {
            offer.external_secrets.insert(format!("secret://{}/{id}", offer.model_uuid), secret.clone());
        }
    }
    Ok(world)
}

/// `ca.pem` comes last, so that a script can wait for it.
fn describe(offerer: &Offerer, dir: &Path) -> anyhow::Result<()> {
    let world = offerer.world();
    for offer in &world.offers {
        let file = |extension: &str| dir.join(format!("{}.{extension}", offer.name));
        write(&file("uuid"), &offer.uuid, files::PUBLIC)?;
        write(&file("model-uuid"), &offer.model_uuid, files::PUBLIC)?;
        write(&file("offer"), &offerer.consume_details(&offer.url, "alice")?.to_string(), files::PRIVATE)?;
    }
    write(&dir.join("controller-uuid"), offerer.uuid(), files::PUBLIC)?;
    write(&dir.join("admin-password"), &world.users["admin"], files::PRIVATE)?;
    write(&dir.join("ca.pem"), offerer.ca_pem().trim_end(), files::PUBLIC)
}

fn read<T: DeserializeOwned>(path: &Path) -> anyhow::Result<Option<T>> {
    let parsed = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        bytes => bytes.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
    };
    parsed.with_context(|| format!("cannot read {}; remove it to start afresh", path.display()))
}

fn write(path: &Path, line: &str, mode: u32) -> anyhow::Result<()> {
    files::replace(path, format!("{line}\n").as_bytes(), mode)
        .with_context(|| format!("cannot write {}", path.display()))
}
