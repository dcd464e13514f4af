//! The tables for `init --export` and `init --import`. Each is `None` if the configuration has it already.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, bail};
use toml_edit::{Key, Value};

use super::template::{HEADER, list};
use super::{Args, default_listen};
use crate::cli::Usage;
use crate::config::{self, Config, ExportInvitation, Name};
use crate::files;
use crate::net::Destinations;
use crate::status::table::joined;
use crate::tunnel::machine::{Machine, Setup};

pub const EXPORT_PORT: u16 = 17071;

const LOCAL_IMPORTER: &str = r#"
[importer]  # on loopback and with no allow_from, it serves this machine alone
listen = "127.0.0.1:17072"
dns_listen = "127.0.0.1:17053"
"#;

/// Nothing for an empty list.
fn line(key: &str, items: &[impl ToString]) -> String {
    if items.is_empty() {
        String::new()
    } else {
        format!("{key} = {}\n", list(items.iter().map(ToString::to_string)))
    }
}

pub fn export(args: &Args, name: &Name, existing: Option<&Config>) -> Result<Option<String>, Usage> {
    let (advertise, destinations) =
        (args.advertise(), Destinations { hosts: args.hosts.clone(), ports: args.ports.clone() });
    if let Some(found) = existing.and_then(|config| config.exports.get(name)) {
        let is_same = (&found.destinations, &found.search, &found.advertise)
            == (&destinations, &args.search, &advertise)
            && args.listen.is_none_or(|listen| found.entrances.listen == Some(listen));
        let differs = format!(
            "[exports.{name}] exists and differs, and `init` changes no table; edit it, or choose another name"
        );
        return if is_same { Ok(None) } else { Err(Usage(differs)) };
    }
    let listen =
        args.listen.or(advertise.first().map(default_listen)).map(|it| format!("listen = \"{it}\"\n"));
    let keys = [
        line("hosts", &args.hosts),
        line("ports", &args.ports),
        line("search", &args.search),
        line("advertise", &advertise),
    ];
    Ok(Some(format!("\n[exports.{}]\n{}{}", Key::new(&**name), keys.concat(), listen.unwrap_or_default())))
}

/// Copies the invitation beside the configuration, where the gateway's user can read it.
pub fn import(args: &Args, file: &Path, existing: Option<&Config>) -> anyhow::Result<Option<String>> {
    let text = files::read_input(file).map_err(|error| Usage(error.to_string()))?;
    let invited =
        ExportInvitation::parse(&text).map_err(|error| Usage(format!("{}: {error}", file.display())))?;
    let (name, folder) = (&invited.invitation.name, files::folder_of(&args.config.path));
    let mut imports = existing.iter().flat_map(|config| config.imports.values());
    if let Some(found) = imports.find(|import| import.link.invitation == invited.invitation) {
        let Destinations { hosts, ports } = &found.destinations;
        if !args.hosts.is_empty() && args.hosts != *hosts || !args.ports.is_empty() && args.ports != *ports {
            bail!(Usage(format!(
                "[imports.{}] exists and differs, and `init` changes no table; edit it",
                found.link.name
            )));
        }
        return Ok(None);
    }
    let (file_name, copy) = (format!("{name}.invite"), folder.join(format!("{name}.invite")));
    let is_there =
        files::read_text(&copy).is_ok_and(|there| ExportInvitation::parse(&there).as_ref() == Ok(&invited));
    if existing.is_some_and(|config| config.imports.contains_key(name)) || !is_there && copy.exists() {
        bail!(Usage(format!(
            "import {name} has another invitation, and `init` replaces nothing; to use this one, write it over the file \
             that [imports.{name}] names ({} by default), or add a table with another name",
            copy.display()
        )));
    }
    let has_importer =
        existing.is_some_and(|config| config.importer.is_some() || config.service_importer.is_some());
    let tables = format!(
        "{}\n[imports.{}]\ninvitation = {}\n{}{}",
        if has_importer { "" } else { LOCAL_IMPORTER },
        Key::new(&**name),
        Value::from(file_name),
        line("hosts", &args.hosts),
        line("ports", &args.ports),
    );
    let keys_dir = existing.map_or(folder.join("keys"), |config| config.keys_dir.clone());
    if is_there {
        check(&args.config.path, &tables, name)?;
        // It may be root's own, from `scp`.
        if let Ok(keys) = keys_dir.metadata() {
            let _ = std::os::unix::fs::chown(&copy, Some(keys.uid()), Some(keys.gid()));
        }
        return Ok(Some(tables));
    }
    std::fs::create_dir_all(folder)
        .and_then(|()| files::create_for_owner_of(&keys_dir, &copy, text.as_bytes(), files::PRIVATE))
        .with_context(|| format!("cannot create {}", copy.display()))?;
    check(&args.config.path, &tables, name).inspect_err(|_| _ = std::fs::remove_file(&copy))?;
    println!("Copied the invitation to {}. It is a secret, so delete other copies.", copy.display());
    Ok(Some(tables))
}

fn check(path: &Path, tables: &str, name: &Name) -> anyhow::Result<()> {
    let text = if path.exists() { files::read_text(path)? } else { HEADER.to_owned() };
    let config = config::parse_main_file(&format!("{text}\n{tables}"), path)
        .context("nothing was written, because the result would not be valid; --hosts narrows an import")?;
    let Some(setup) = Setup::of(&config, &Machine::read(), &[]) else { return Ok(()) };
    if let Some(mistake) = setup.mistakes.iter().find(|mistake| mistake.import == *name) {
        bail!(Usage(format!(
            "nothing was written, because {}; name what to import with --hosts",
            mistake.error.message
        )));
    }
    if let Some(Destinations { hosts, ports }) = config.imports.get(name).map(|import| &import.destinations) {
        println!("Import {name} takes {} on {}.", joined(hosts), joined(ports));
    }
    setup.warnings.iter().filter(|it| it.import == *name).for_each(|warning| note!("warning: {warning}"));
    Ok(())
}
