//! Reads the file and its top-level keys.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use toml_edit::Document;

use super::diagnostic::syntax_error;
use super::links::{self, Invitations};
use super::reader::{self, Reader, Table};
use super::sockets::{Sockets, User};
use super::{
    Config, ConfigError, Diagnostic, ValueError, access, controller, limits, service, tunnel, values,
};
use crate::files;

pub const DEFAULT_ADMIN_LISTEN: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 17080));
/// The newest format of the file that this build reads.
const VERSION: i64 = 1;

/// Reads the file at `path` and every file that it names.
pub fn load(path: &Path) -> Result<Config, ConfigError> {
    parse(&read(path)?, path)
}

/// [`load`] for commands that may run before an invitation has arrived: its link or import is left out.
pub fn load_for_setup(path: &Path) -> Result<Config, ConfigError> {
    parse_with(&read(path)?, path, Invitations::MayBeMissing)
}

/// Reads `text` as if it were the contents of `path`.
pub fn parse(text: &str, path: &Path) -> Result<Config, ConfigError> {
    parse_with(text, path, Invitations::Required)
}

pub(super) fn read(path: &Path) -> Result<String, ConfigError> {
    files::read_text_with_bom(path).map_err(|mut error| {
        if !path.exists() {
            error.remedy = "name another with --config, or create it with `cmr-gateway init`";
        }
        ConfigError {
            problems: vec![Diagnostic::in_file(path, None, "", ValueError::new(error.message, error.remedy))],
        }
    })
}

pub(super) fn parse_with(text: &str, path: &Path, invitations: Invitations) -> Result<Config, ConfigError> {
    let config = parse_main_file(text, path, invitations)?;
    match config.access_file.clone() {
        Some(file) => access::merge(config, &access::read(&file)?, &file),
        None => Ok(config),
    }
}

/// Without the entries of its `access_file`.
pub(super) fn parse_main_file(
    text: &str,
    path: &Path,
    invitations: Invitations,
) -> Result<Config, ConfigError> {
    let text = files::without_bom(text);
    let document = Document::parse(text).map_err(|error| syntax_error(path, text, &error))?;
    let reader = Reader::new(path, text);
    let config = reader.root(&document).table(|root| read_root(root, invitations));
    reader.finish(config)
}

fn read_root(root: &Table, invitations: Invitations) -> Option<Config> {
    if !is_known_version(root) {
        // Whatever else looks wrong may be right in that version.
        root.ignore_other_keys();
        return None;
    }
    let (keys_dir, state_dir) = (read_keys_dir(root), read_directory(root, "state_dir", "state"));
    let revoked_ids = root.get("revoked_ids").and_then(|field| field.set(values::token_id));

    let mut sockets = Sockets::default();
    let admin_listen = read_admin(root, &mut sockets);
    let dns_servers = root.table("dns", |dns| dns.get("servers")?.list(values::dns_server));
    let health = root.table("health", |table| Some(limits::read_health(table)));
    let limits = root.table("limits", |table| Some(limits::read(table)));

    let hub = root.table("hub", |table| links::read_hub(table, &mut sockets));
    let links = root.named("links", |name, table| links::read_link(name, table, invitations));
    let mut entrances = links::EntranceReader::new(links.keys().cloned().collect());
    let controllers =
        root.named("controllers", |name, table| controller::read(name, table, &mut entrances, &mut sockets));
    let services = root.named("services", |name, table| {
        if controllers.contains_key(name) {
            table.error("a controller has the same name", "rename one: a hub's ports name both");
        }
        service::read(name, table, &mut entrances, &mut sockets)
    });
    let exports = root.named("exports", |name, table| {
        if controllers.contains_key(name) || services.contains_key(name) {
            table.error("a controller or service has the same name", "rename one: a hub's ports name both");
        }
        tunnel::read_export(name, table, &mut entrances, &mut sockets)
    });
    let importer = root.table("importer", |table| tunnel::read_importer(table, &mut sockets));
    let imports = tunnel::read_imports(root, importer.as_ref(), &links, invitations);
    let rewrites = service::read_rewrites(root, &services);
    entrances.warn_of_unused_links(root);

    Some(Config {
        keys_dir,
        state_dir,
        issued_dir: read_directory(root, "issued_dir", "issued"),
        access_file: root.get("access_file").and_then(|field| field.path()),
        revoked_ids: Arc::new(revoked_ids.unwrap_or_default()),
        admin_listen,
        dns_servers: dns_servers.unwrap_or_default(),
        health: health.unwrap_or_default(),
        limits: limits.unwrap_or_default(),
        controllers: reader::those_read(controllers),
        hub: hub.map(Arc::new),
        links: reader::those_read(links),
        services: reader::those_read(services),
        exports: reader::those_read(exports),
        importer: importer.map(Arc::new),
        imports: reader::those_read(imports),
        rewrites,
        files: Vec::new(),
        warnings: Vec::new(),
    })
}

fn is_known_version(root: &Table) -> bool {
    let Some(field) = root.get("version") else { return true };
    let is_newer = field.integer(1..=i64::MAX).is_some_and(|version| version > VERSION);
    if is_newer {
        field.error(
            format!("the file is in a newer format than this cmr-gateway reads, which is {VERSION}"),
            "upgrade cmr-gateway",
        );
    }
    !is_newer
}

pub(super) fn read_keys_dir(root: &Table) -> PathBuf {
    read_directory(root, "keys_dir", "keys")
}

fn read_directory(root: &Table, key: &'static str, default: &str) -> PathBuf {
    root.get(key).and_then(|field| field.path()).unwrap_or_else(|| root.reader.resolve(default))
}

pub(super) fn read_admin(root: &Table, sockets: &mut Sockets) -> SocketAddr {
    let chosen = root.table("admin", |admin| sockets.claim(&admin.get("listen")?, User::Other));
    chosen.unwrap_or_else(|| sockets.claim_default("admin.listen", DEFAULT_ADMIN_LISTEN))
}
