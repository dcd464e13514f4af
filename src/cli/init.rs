//! `init`: creates whatever is missing of the configuration and keys.

mod link;
mod spaces;
mod template;
mod tunnel;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail};

use self::link::NewLink;
use self::spaces::ReservedSpace;
use super::access::NewAccessFile;
use super::login::{self, Account};
use super::{ConfigFile, Usage};
use crate::config::{self, Config, Name};
use crate::files;
use crate::juju::DEFAULT_PORT;
use crate::juju::address::{Scope, scope_of};
use crate::juju::store::{Store, StoredController};
use crate::keys::Keys;
use crate::net::{Host, HostPort, HostSet, PortRange};
use crate::status::table::joined;
use crate::text::printable;

const EXAMPLES: &str = "\
Examples:
  cmr-gateway init --from-juju prod --advertise gw.example.com:17070
  cmr-gateway init --from-juju staging --advertise gw.example.com:17071
  cmr-gateway init --from-juju prod --link public --invitation public.invite
  cmr-gateway init --export db --hosts '*.db.internal' --ports 5432 --advertise gw.example.com:17071
  cmr-gateway init --import db.invite
  cmr-gateway init    # keys for a configuration that you wrote";

/// Create whatever is missing of the configuration and keys
///
/// Nothing that exists is changed, so it is safe to repeat. With --from-juju it logs in as the Juju
/// client does, and appends that controller with its HA and management spaces marked `never`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(group = clap::ArgGroup::new("table").args(["from_juju", "export", "import"]))]
#[command(group = clap::ArgGroup::new("listener").args(["from_juju", "export"]))]
#[command(group = clap::ArgGroup::new("tunnel").args(["export", "import"]))]
pub struct Args {
    /// Add the controller that `juju controllers` lists under this name
    #[arg(long, value_name = "NAME")]
    from_juju: Option<String>,
    /// Add an export of this name
    #[arg(long, value_name = "NAME", requires_all = ["hosts", "ports", "advertise"], value_parser = config::parse_name)]
    export: Option<Name>,
    /// Add the import that `invite --export` wrote to this file, for this machine alone unless it has an importer
    #[arg(long, value_name = "FILE", conflicts_with = "advertise")]
    import: Option<PathBuf>,
    /// The names, `*.` domains, IPs and networks to export, or those of the invitation to import
    #[arg(long, num_args = 1.., value_delimiter = ',', requires = "tunnel", value_parser = config::parse_hosts)]
    hosts: Vec<HostSet>,
    /// Their ports, or ranges such as 9092-9094
    #[arg(long, num_args = 1.., value_delimiter = ',', requires = "tunnel", value_parser = config::parse_ports)]
    ports: Vec<PortRange>,
    /// Domains under which the exporter also looks for a name
    #[arg(long, value_name = "DOMAIN", num_args = 1.., value_delimiter = ',', requires = "export", value_parser = config::parse_domain)]
    search: Vec<String>,
    /// Where consuming controllers, or an export's importers, reach this gateway; may be repeated
    #[arg(long, value_name = "HOST:PORT", value_parser = advertised)]
    advertise: Vec<String>,
    /// Where the gateway listens for them [default: every interface, on the advertised port; with --link, nowhere]
    #[arg(long, value_name = "IP:PORT", requires = "listener", value_parser = config::parse_listen)]
    listen: Option<SocketAddr>,
    /// Serve the controller through a link of this name to a hub, whose port is the default for --advertise
    #[arg(long, value_name = "NAME", requires_all = ["from_juju", "invitation"], value_parser = config::parse_name)]
    link: Option<Name>,
    /// The file that `invite` wrote on that hub. The configuration names it, so it must stay
    #[arg(long, value_name = "FILE", requires = "link")]
    invitation: Option<PathBuf>,
    /// Reach the controller here, and not where the Juju client does; may be repeated
    #[arg(long = "address", value_name = "HOST:PORT", requires = "from_juju", value_parser = login::dialled_address)]
    addresses: Vec<HostPort>,
    /// Let the gateway dial this HA or management space; may be repeated
    #[arg(long = "allow-space", value_name = "NAME", requires = "from_juju")]
    allowed_spaces: Vec<String>,
    /// Go ahead beside existing keys although the revocations are lost, which lets those credentials back in
    #[arg(long)]
    forget_revocations: bool,
    #[command(flatten)]
    config: ConfigFile,
}

fn advertised(text: &str) -> Result<String, config::ValueError> {
    config::parse_advertised(text, Some(DEFAULT_PORT)).map(|_| text.to_owned())
}

impl Args {
    fn advertise(&self) -> Vec<HostPort> {
        let port = if self.export.is_some() { tunnel::EXPORT_PORT } else { DEFAULT_PORT };
        self.advertise.iter().filter_map(|text| config::parse_advertised(text, Some(port)).ok()).collect()
    }
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let path = &args.config.path;
    let access_file = NewAccessFile { config: path, may_forget: args.forget_revocations };
    if path.exists() {
        access_file.create()?;
    }
    let existing = path.exists().then(|| config::load_for_setup(path)).transpose()?;
    let (table, subject) = match (&args.from_juju, &args.export, &args.import) {
        (Some(name), ..) => (new_table(&args, name, existing.as_ref()).await?, "controller"),
        (_, Some(name), _) => {
            (tunnel::export(&args, name, existing.as_ref())?.map(|it| (it, files::PUBLIC)), "export")
        }
        (.., Some(file)) => {
            (tunnel::import(&args, file, existing.as_ref())?.map(|it| (it, files::PUBLIC)), "import")
        }
        _ => (None, ""),
    };
    match (existing, table) {
        (None, table) => {
            let (body, mode) = table.unwrap_or_else(|| (template::example(&args.advertise()), files::PUBLIC));
            create(path, &body, mode, &access_file)?
        }
        (Some(_), Some((table, _))) => {
            config::edit::add_tables(path, &table)?;
            println!("Added the {subject} to {}.", path.display());
        }
        (Some(_), None) => println!("Left {} as it is.", path.display()),
    }

    let config = config::load_for_setup(path)?;
    match Keys::init(&config.keys_dir)? {
        created if created.is_empty() => {
            println!("Left the keys in {} as they are.", config.keys_dir.display())
        }
        created => println!("Created {} in {}. Back them up.", created.join(", "), config.keys_dir.display()),
    }
    let has_workloads = !config.services.is_empty()
        || !config.exports.is_empty()
        || config.importer.is_some()
        || config.service_importer.is_some();
    let is_packaged = path.starts_with("/etc/cmr-gateway");
    let next = match &args.export {
        Some(name) => format!("cmr-gateway invite --export {name} --output {name}.invite"),
        _ if config.controllers.is_empty() && !has_workloads && config.hub.is_none() => {
            "cmr-gateway init --from-juju NAME --advertise HOST:PORT".into()
        }
        _ if is_packaged => "systemctl enable --now cmr-gateway".into(),
        _ if args.import.is_some() && config.importer.is_some() => {
            "sudo cmr-gateway routes --apply, and cmr-gateway run".into()
        }
        _ => "cmr-gateway run".into(),
    };
    println!("Next: {next}");
    Ok(ExitCode::SUCCESS)
}

fn create(path: &Path, body: &str, mode: u32, access_file: &NewAccessFile) -> anyhow::Result<()> {
    let text = format!("{}{body}", template::HEADER);
    access_file.create_for(&text)?;
    std::fs::create_dir_all(files::folder_of(path))
        .and_then(|()| files::create(path, text.as_bytes(), mode))
        .with_context(|| format!("cannot create {}", path.display()))?;
    println!("Created {}.", path.display());
    Ok(())
}

/// The text, and the mode of a file that is made for it. `None` if the configuration already has that controller.
async fn new_table(
    args: &Args,
    name: &str,
    existing: Option<&Config>,
) -> anyhow::Result<Option<(String, u32)>> {
    let store = Store::find()?;
    let stored = store.controller(name)?;
    let link = args.link.as_ref().zip(args.invitation.as_ref());
    let link = link.map(|(name, file)| NewLink::read(name, file, &args.config.path, existing)).transpose()?;
    if existing.map(|config| is_configured(args, &stored, config)).transpose()? == Some(true) {
        return Ok(None);
    }
    let advertise = match &link {
        Some(link) if args.advertise.is_empty() => link.advertise(&table_name(name))?,
        _ => args.advertise(),
    };
    let Some(advertised) = advertise.first() else {
        bail!(Usage(
            "pass --advertise HOST:PORT, where consuming controllers will reach this gateway".into()
        ));
    };
    let account = Account::stored(&store, &stored, &args.addresses)?;
    let (spaces, mut subnets) = spaces::read(&account, &store).await?;
    let spaces = with_choices(spaces, &args.allowed_spaces)?;
    let reached = account.destination();
    let addresses = usable(reached.addresses.clone(), &spaces, !args.addresses.is_empty())?;
    if !subnets.is_empty() {
        let ips = account.resolve(&addresses).await;
        subnets.retain(|subnet| ips.iter().any(|ip| subnet.contains(ip)));
    }
    let table = template::Table {
        name: &table_name(name),
        uuid: stored.uuid,
        addresses: &addresses,
        subnets: &subnets,
        ca_cert: &reached.ca_cert,
        proxy: reached.proxy.as_ref(),
        advertise: &advertise,
        listen: args.listen.or_else(|| link.is_none().then(|| default_listen(advertised))),
        link: args.link.as_deref(),
        spaces: &spaces,
    };
    let has_password = table.proxy.is_some_and(|proxy| proxy.credentials.is_some());
    let path = args.config.path.display();
    if has_password && args.config.path.metadata().is_ok_and(|file| file.permissions().mode() & 0o004 != 0) {
        bail!(
            "nothing was written, because `proxy` would hold a password and every user can read {path}; \
             run `chmod o-r {path}`, and see that the gateway's user still can"
        );
    }
    if let Some(proxy) = table.proxy {
        println!("The gateway will dial {name} through {}, as this command did; see `proxy`.", proxy.address);
    }
    if stored.is_port_forwarded {
        println!("If the gateway will run inside the cluster, set `addresses` to the controller's Service:");
        println!("  controller-service.controller-{}.svc.cluster.local:17070", table.name);
    }
    if args.advertise.is_empty() {
        println!("Consumers will dial the hub at {}, as the invitation says.", joined(&advertise));
    }
    let mode = if has_password { files::PRIVATE } else { files::PUBLIC };
    Ok(Some((link.map(|link| link.table).unwrap_or_default() + &table.render(), mode)))
}

fn is_configured(args: &Args, stored: &StoredController, config: &Config) -> Result<bool, Usage> {
    let name = table_name(&stored.name);
    if let Some(found) = config.controllers.values().find(|controller| controller.uuid == stored.uuid) {
        if let Some(link) = args.link.as_ref().filter(|&link| !found.entrances.links.contains(link)) {
            return Err(Usage(format!(
                "[controllers.{}] exists without that link, and `init` changes no table; add \"{link}\" to its \
                 `links`, the hub's port to its `advertise`, and the invitation under [links.{link}]",
                found.name
            )));
        }
        println!("{name} is already configured, as [controllers.{}].", found.name);
        if !args.advertise.is_empty() && args.advertise() != found.advertise {
            println!("It advertises other addresses. To change them, edit the file.");
        }
        return Ok(true);
    }
    if config.controllers.contains_key(name.as_str()) {
        return Err(Usage(format!(
            "[controllers.{name}] is another controller, by its UUID; rename or remove it"
        )));
    }
    Ok(false)
}

/// The Juju client allows more in a controller's name than the configuration does.
fn table_name(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c), "-")
}

fn with_choices(mut spaces: Vec<ReservedSpace>, allowed: &[String]) -> Result<Vec<ReservedSpace>, Usage> {
    if let Some(unknown) = allowed.iter().find(|name| spaces.iter().all(|space| space.name != **name)) {
        return Err(Usage(format!("--allow-space {unknown} is not the controller's HA or management space")));
    }
    for space in &mut spaces {
        space.allowed = allowed.contains(&space.name);
        if space.cidrs.0.is_empty() {
            eprintln!("warning: space {} has no subnets, so it is left out", printable(&space.name));
        }
    }
    spaces.retain(|space| !space.cidrs.0.is_empty());
    Ok(spaces)
}

/// What is configured gets dialled, so addresses that exist only inside the controller's cloud stay out.
fn usable(all: Vec<HostPort>, spaces: &[ReservedSpace], chosen: bool) -> anyhow::Result<Vec<HostPort>> {
    let (mut usable, mut reasons) = (Vec::new(), String::new());
    for address in all {
        let is_internal = address.host.is_cluster_internal()
            || matches!(scope_of(&address.host), Scope::LocalFan | Scope::LinkLocal);
        if let Some(space) = spaces.iter().find(|space| space.forbids(&address)) {
            reasons += &format!("\n  {address} is in space {} ({})", space.name, space.settings.join(", "));
        } else if is_internal && !chosen {
            reasons += &format!("\n  {address} is internal to its cloud");
        } else {
            usable.push(address);
        }
    }
    if usable.is_empty() {
        bail!(
            "nothing was written, because no address would be left for the gateway to dial:{reasons}\n\
             Name one in another space with --address, or let the gateway use a space with --allow-space NAME."
        );
    }
    Ok(usable)
}

fn default_listen(advertised: &HostPort) -> SocketAddr {
    let ip = match advertised.host {
        Host::Ip(ip) if ip.is_loopback() => ip,
        Host::Ip(IpAddr::V6(_)) => Ipv6Addr::UNSPECIFIED.into(),
        _ => Ipv4Addr::UNSPECIFIED.into(),
    };
    (ip, advertised.port).into()
}
