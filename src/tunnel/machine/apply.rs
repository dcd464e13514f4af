//! Installs and removes a [`Setup`], with `nft`, `ip` and `resolvectl`. It is one table and one link, and no file.

use std::io::{self, ErrorKind, Seek, Write};
use std::process::{Command, Stdio};

use super::{LINK, Machine, Setup, TABLE, formats};
use crate::text::excerpt;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("`{0}` is not installed; it is in the package {1}")]
    Missing(String, &'static str),
    #[error("`{0}` failed: {1}")]
    Failed(String, String),
    #[error("only root can change the machine's rules, routes and DNS; run this with sudo")]
    NotRoot,
}

/// Returns whether anything changed.
pub fn apply(setup: &Setup, machine: &Machine) -> Result<bool, Error> {
    if setup.redirects.is_empty() {
        return remove();
    }
    let before = observe(machine.has_resolved);
    run("nft -f -", &formats::nft(setup, Some(machine)))?;
    let creation = (!has_link()).then(formats::link_creation).into_iter().flatten();
    let commands = Vec::from_iter(creation.chain(formats::link_commands()));
    commands.iter().try_for_each(|command| run(command, "").map(drop))?;
    replace_routes(setup)?;
    match setup.machines_dns() {
        _ if !machine.has_resolved => {}
        Some(server) => formats::resolved_commands(setup, &[server])
            .iter()
            .try_for_each(|command| run(command, "").map(drop))?,
        None => drop(run(&format!("resolvectl revert {LINK}"), "")?),
    }
    Ok(observe(machine.has_resolved) != before)
}

/// Returns whether anything was there. The link takes its routes and DNS entry with it.
pub fn remove() -> Result<bool, Error> {
    let (had_table, had_link) = (run(&format!("nft list table {TABLE}"), "").is_ok(), is_applied());
    run("nft -f -", &formats::nft_removal())?;
    if had_link {
        run(&format!("ip link delete {LINK}"), "")?;
    } else if has_link() {
        // The link is that of the unit which `routes` prints. The table may not exist.
        let _ = run(&format!("ip route flush table default dev {LINK}"), "");
    }
    Ok(had_table || had_link)
}

/// An operator may have loaded the table by hand, or made the link with the unit that `routes` prints.
pub fn is_applied() -> bool {
    has_link() && run(&format!("nft list table {TABLE}_dns"), "").is_err()
}

fn has_link() -> bool {
    run(&format!("ip link show {LINK}"), "").is_ok()
}

/// The rule sees only what has a route. The kernel looks in the table `default` last, so these hide no other route.
fn replace_routes(setup: &Setup) -> Result<(), Error> {
    let wanted = Vec::from_iter(setup.networks().into_iter().filter(|network| network.addr().is_ipv4()));
    let listed = run(&format!("ip route show table default dev {LINK}"), "").unwrap_or_default();
    let present = listed.lines().filter_map(|line| line.split(' ').next());
    let stale =
        present.filter(|&old| !wanted.iter().any(|new| new.to_string().trim_end_matches("/32") == old));
    let changes =
        stale.map(|old| format!("delete {old}")).chain(wanted.iter().map(|new| format!("replace {new}")));
    let batch = String::from_iter(changes.map(|change| format!("route {change} dev {LINK} table default\n")));
    run("ip -batch -", &batch).map(drop)
}

fn observe(has_resolved: bool) -> Vec<Option<String>> {
    let own = [format!("nft list table {TABLE}"), format!("ip route show table all dev {LINK}")];
    let dns = ["dns", "domain"].map(|setting| format!("resolvectl {setting} {LINK}"));
    own.iter().chain(dns.iter().filter(|_| has_resolved)).map(|command| run(command, "").ok()).collect()
}

/// No word of `command` holds a space, and no shell reads it.
fn run(command: &str, input: &str) -> Result<String, Error> {
    let mut words = command.split(' ');
    let program = words.next().unwrap_or_default();
    // `sudo` and cron may leave these out.
    let path =
        format!("{}:/usr/sbin:/sbin:/usr/bin:/bin", std::env::var("PATH").unwrap_or("/usr/bin".into()));
    let output = (|| {
        let mut stdin =
            std::fs::File::from(rustix::fs::memfd_create("input", rustix::fs::MemfdFlags::CLOEXEC)?);
        stdin.write_all(input.as_bytes()).and_then(|()| stdin.rewind())?;
        Command::new(program)
            .args(words)
            .env("PATH", path)
            .env("LC_ALL", "C")
            .env_remove("NOTIFY_SOCKET")
            .stdin(Stdio::from(stdin))
            .output()
    })();
    let output = output.map_err(|error: io::Error| match (error.kind(), program) {
        (ErrorKind::NotFound, "nft") => Error::Missing(program.into(), "nftables"),
        (ErrorKind::NotFound, "ip") => Error::Missing(program.into(), "iproute2"),
        (ErrorKind::NotFound, _) => Error::Missing(program.into(), "systemd-resolved"),
        _ => Error::Failed(command.into(), error.to_string()),
    })?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        false if complaint.contains("not permitted") && !rustix::process::geteuid().is_root() => {
            Err(Error::NotRoot)
        }
        false => {
            Err(Error::Failed(command.into(), excerpt(complaint.lines().next().unwrap_or_default(), 300)))
        }
    }
}
