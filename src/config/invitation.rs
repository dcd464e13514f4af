//! The files that `invite` writes: a hub's for a site's `[links]`, and an exporter's for `[imports]`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{ExportInvitation, Invitation, Name, ValueError, pem, values};
use crate::net::{Destinations, HostPort};
use crate::secret::Secret;

/// Raised only for a change that older gateways cannot ignore; they skip fields that they do not know.
const VERSION: u64 = 1;

/// What tells the two kinds apart.
struct Kind {
    name: &'static str,
    addresses: &'static str,
    /// The remedy for a file of the other kind.
    misplaced: &'static str,
    remedy: &'static str,
}

const SITE: Kind = Kind {
    name: "site",
    addresses: "hubs",
    misplaced: "name it under [links.NAME], or ask for one from `cmr-gateway invite --export`",
    remedy: "use the file that `cmr-gateway invite` wrote on the hub, unchanged",
};
const EXPORT: Kind = Kind {
    name: "export",
    addresses: "addresses",
    misplaced: "name it under [imports.NAME], or ask the hub for one from `cmr-gateway invite SITE`",
    remedy: "use the file that `cmr-gateway invite --export` wrote on the exporter, unchanged",
};

impl Kind {
    fn bad(&self, field: &str) -> ValueError {
        ValueError::new(format!("the invitation has no valid `{field}`"), self.remedy)
    }

    fn parse(&self, other: &Self, text: &str) -> Result<(Invitation, Value), ValueError> {
        // The parser's own message may quote the token.
        let file: Value = serde_json::from_str(text).map_err(|error| {
            ValueError::new(
                format!("the invitation is not valid JSON at its line {}", error.line()),
                self.remedy,
            )
        })?;
        if file["version"].as_u64().filter(|&version| version > 0).ok_or_else(|| self.bad("version"))?
            > VERSION
        {
            return Err(ValueError::new(
                "the invitation is in a newer format",
                "upgrade cmr-gateway on this site",
            ));
        }
        let text = |field| file[field].as_str().map(str::trim).filter(|text| !text.is_empty());
        if text(self.name).is_none() && text(other.name).is_some() {
            return Err(ValueError::new(
                format!("this is the invitation of a gateway's {}", other.name),
                other.misplaced,
            ));
        }
        let address = |address: &Value| values::dialled(address.as_str()?.trim(), None).ok();
        let addresses = file[self.addresses].as_array().filter(|list| !list.is_empty());
        let token = text("token").filter(|token| token.chars().all(|c| c.is_ascii_graphic()));
        let invitation = Invitation {
            name: text(self.name)
                .and_then(|name| values::name(name).ok())
                .ok_or_else(|| self.bad(self.name))?,
            addresses: addresses
                .and_then(|list| list.iter().map(address).collect())
                .ok_or_else(|| self.bad(self.addresses))?,
            ca_pem: text("ca_cert")
                .and_then(|ca| pem::certificates(ca).ok())
                .ok_or_else(|| self.bad("ca_cert"))?,
            token: token.map(Secret::new).ok_or_else(|| self.bad("token"))?,
        };
        Ok((invitation, file))
    }

    fn json(&self, invitation: &Invitation) -> Value {
        json!({
            "version": VERSION,
            self.name: invitation.name,
            self.addresses: invitation.addresses.iter().map(HostPort::text_for_lookup).collect::<Vec<_>>(),
            "ca_cert": invitation.ca_pem,
            "token": invitation.token.expose(),
        })
    }
}

impl Invitation {
    pub fn parse(text: &str) -> Result<Self, ValueError> {
        SITE.parse(&EXPORT, text).map(|(invitation, _)| invitation)
    }

    #[cfg(test)]
    pub fn render(&self) -> String {
        format!("{:#}\n", SITE.json(self))
    }
}

/// A site's invitation, with what only `init` reads of it.
pub struct SiteInvitation {
    pub invitation: Invitation,
    /// The hub's port for each of the site's names, as they were when it was written. Older hubs give none.
    pub ports: BTreeMap<Name, u16>,
}

impl SiteInvitation {
    pub fn parse(text: &str) -> Result<Self, ValueError> {
        let (invitation, file) = SITE.parse(&EXPORT, text)?;
        let ports = Option::deserialize(&file["ports"]).map_err(|_| SITE.bad("ports"))?;
        Ok(Self { invitation, ports: ports.unwrap_or_default() })
    }

    /// The file's contents, which are a secret.
    pub fn render(&self) -> String {
        let mut file = SITE.json(&self.invitation);
        file["ports"] = json!(self.ports);
        format!("{file:#}\n")
    }
}

impl ExportInvitation {
    pub fn parse(text: &str) -> Result<Self, ValueError> {
        fn list<'a, T: Deserialize<'a>>(file: &'a Value, field: &str) -> Result<Vec<T>, ValueError> {
            Vec::deserialize(&file[field])
                .ok()
                .filter(|list| !list.is_empty())
                .ok_or_else(|| EXPORT.bad(field))
        }
        let (invitation, file) = EXPORT.parse(&SITE, text)?;
        Ok(Self {
            invitation,
            destinations: Destinations { hosts: list(&file, "hosts")?, ports: list(&file, "ports")? },
        })
    }

    /// The file's contents, which are a secret.
    pub fn render(&self) -> String {
        let mut file = EXPORT.json(&self.invitation);
        file["hosts"] = json!(self.destinations.hosts);
        file["ports"] = json!(self.destinations.ports);
        format!("{file:#}\n")
    }
}
