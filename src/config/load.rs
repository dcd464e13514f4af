//! Reads the file and its top-level keys.

use std::path::Path;
use std::sync::Arc;

use toml_edit::Document;

use super::diagnostic::syntax_error;
use super::links::{self, Invitations};
use super::locate::{read_admin, read_directory, read_dns, read_kubernetes_state};
use super::reader::{self, Reader, Table};
use super::sockets::Sockets;
use super::{
    AccessLists, Config, ConfigError, Diagnostic, Kubernetes, ValueError, access_file, controller, limits,
    service, tunnel,
};
use crate::files;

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
    files::read_text(path).map_err(|mut error| {
        if !path.exists() {
            error.remedy = "name another with --config, or create it with `cmr-gateway init`";
        }
        ConfigError {
            problems: vec![Diagnostic::in_file(path, None, "", ValueError::new(error.message, error.remedy))],
        }
    })
}

pub(super) fn parse_with(text: &str, path: &Path, invitations: Invitations) -> Result<Config, ConfigError> {
    let config = parse_without_access_file(text, path, invitations)?;
    match config.access_file.clone() {
        Some(file) => access_file::merge(config, &file, invitations),
        None => Ok(config),
    }
}

/// For a configuration that `init` is about to write, whose `access_file` may not exist yet.
pub fn parse_main_file(text: &str, path: &Path) -> Result<Config, ConfigError> {
    parse_without_access_file(text, path, Invitations::Required)
}

fn parse_without_access_file(
    text: &str,
    path: &Path,
    invitations: Invitations,
) -> Result<Config, ConfigError> {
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
    let (keys_dir, state_dir) =
        (read_directory(root, "keys_dir", "keys"), read_directory(root, "state_dir", "state"));
    let mut access = AccessLists::default();
    access.read_top(root);

    let mut sockets = Sockets::default();
    let admin_listen = read_admin(root, &mut sockets).map(|(listen, _)| listen);
    let dns_servers = read_dns(root);
    let kubernetes = root.table("kubernetes", read_kubernetes);
    let health = root.table("health", |table| Some(limits::read_health(table)));
    let limits = root.table("limits", |table| Some(limits::read(table)));

    let hub = root.table("hub", |table| links::read_hub(table, &mut sockets));
    let links = root.named("links", |name, table| links::read_link(name, table, invitations));
    let mut entrances = links::EntranceReader::new(links.keys().cloned().collect());
    let controllers = root.named("controllers", |name, table| {
        access.read_controller(name, table);
        controller::read(name, table, &mut entrances, &mut sockets)
    });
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
    let (importer, service_importer) = tunnel::read_importer(root, kubernetes.as_ref(), &mut sockets);
    let imports = tunnel::read_imports(root, importer.as_ref(), &links, invitations);
    let rewrites = service::read_rewrites(root, &services);
    entrances.warn_of_unused_links(root);

    let (issued_dir, access_file) = (read_directory(root, "issued_dir", "issued"), root.get("access_file"));
    Some(Config {
        keys_dir,
        state_dir,
        issued_dir,
        access_file: access_file.and_then(|field| field.path()),
        access,
        kubernetes,
        admin_listen: admin_listen?,
        dns_servers,
        health: health.unwrap_or_default(),
        limits: limits.unwrap_or_default(),
        controllers: reader::those_read(controllers),
        hub: hub.map(Arc::new),
        links: reader::those_read(links),
        services: reader::those_read(services),
        exports: reader::those_read(exports),
        importer: importer.map(Arc::new),
        service_importer: service_importer.map(Arc::new),
        imports: reader::those_read(imports),
        rewrites,
        files: Vec::new(),
        warnings: Vec::new(),
    })
}

fn read_kubernetes(table: &Table) -> Option<Kubernetes> {
    if cfg!(not(feature = "kubernetes")) {
        table.error(
            "this cmr-gateway was built without Kubernetes",
            "use the image or the package, or build with `--features kubernetes`",
        );
    }
    let cluster_domain = table.get("cluster_domain").and_then(|field| field.parse(tunnel::domain));
    let cluster_domain = cluster_domain.unwrap_or_else(|| "cluster.local".to_owned());
    Some(Kubernetes { state: read_kubernetes_state(table), cluster_domain })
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
