//! The link by which a new controller is reached, for `init --link`.

use std::path::Path;

use anyhow::Context;

use super::template;
use crate::cli::Usage;
use crate::config::{Config, Name, SiteInvitation};
use crate::files;
use crate::net::HostPort;

pub struct NewLink {
    file: SiteInvitation,
    /// Empty if the configuration already has it.
    pub table: String,
}

impl NewLink {
    pub fn read(
        name: &Name,
        invitation: &Path,
        config: &Path,
        existing: Option<&Config>,
    ) -> anyhow::Result<Self> {
        let text = files::read_text(invitation).map_err(|error| Usage(error.to_string()))?;
        let file = SiteInvitation::parse(&text)
            .map_err(|error| Usage(format!("{}: {error}", invitation.display())))?;
        let table = match existing.and_then(|config| config.links.get(name)) {
            Some(link) if link.invitation == file.invitation => String::new(),
            Some(_) => anyhow::bail!(Usage(format!(
                "[links.{name}] has another invitation; replace the file that it names, or choose another --link"
            ))),
            None => template::link(name, &as_seen_from(config, invitation)?),
        };
        Ok(Self { file, table })
    }

    /// Each host of the hub, with the port that it opens for this controller.
    pub fn advertise(&self, controller: &str) -> Result<Vec<HostPort>, Usage> {
        let SiteInvitation { invitation, ports } = &self.file;
        let &port = ports.get(controller).ok_or_else(|| {
            Usage(format!(
                "the invitation has no port for {controller}; add one to `ports` under [hub.sites.{}] on the hub \
                 and `invite` again, or pass --advertise HOST:PORT",
                invitation.name
            ))
        })?;
        let mut all = Vec::new();
        for hub in &invitation.addresses {
            let mut address = hub.clone();
            address.port = port;
            if !all.contains(&address) {
                all.push(address);
            }
        }
        Ok(all)
    }
}

/// Relative if it is in the configuration's folder, so that the folder can be copied to a replica.
fn as_seen_from(config: &Path, file: &Path) -> anyhow::Result<String> {
    let (folder, file) = (std::path::absolute(files::folder_of(config))?, std::path::absolute(file)?);
    let path = file.strip_prefix(folder).unwrap_or(&file).to_str();
    Ok(path.context("the invitation's path is not UTF-8; rename it")?.to_owned())
}
