//! The file that `invite` writes on a hub and a site names under `[links]`.

use serde_json::{Value, json};

use super::{Invitation, ValueError, pem, values};
use crate::files;
use crate::net::HostPort;
use crate::secret::Secret;

/// Raised only for a change that older sites cannot ignore; they skip fields that they do not know.
const VERSION: u64 = 1;
const REMEDY: &str = "use the file that `cmr-gateway invite` wrote on the hub, unchanged";

impl Invitation {
    pub fn parse(text: &str) -> Result<Self, ValueError> {
        // The parser's own message may quote the token.
        let file: Value = serde_json::from_str(files::without_bom(text)).map_err(|error| {
            ValueError::new(format!("the invitation is not valid JSON at its line {}", error.line()), REMEDY)
        })?;
        let bad = |field: &str| ValueError::new(format!("the invitation has no valid `{field}`"), REMEDY);
        if file["version"].as_u64().filter(|&version| version > 0).ok_or_else(|| bad("version"))? > VERSION {
            return Err(ValueError::new(
                "the invitation is in a newer format",
                "upgrade cmr-gateway on this site",
            ));
        }
        let text = |field| file[field].as_str().map(str::trim).filter(|text| !text.is_empty());
        let hub = |hub: &Value| values::dialled(hub.as_str()?.trim(), None).ok();
        let hubs = file["hubs"].as_array().filter(|hubs| !hubs.is_empty());
        let token = text("token").filter(|token| token.chars().all(|c| c.is_ascii_graphic()));
        Ok(Self {
            site: text("site").and_then(|site| values::name(site).ok()).ok_or_else(|| bad("site"))?,
            hubs: hubs.and_then(|hubs| hubs.iter().map(hub).collect()).ok_or_else(|| bad("hubs"))?,
            ca_pem: text("ca_cert")
                .and_then(|ca| pem::certificates(ca).ok())
                .ok_or_else(|| bad("ca_cert"))?,
            token: token.map(Secret::new).ok_or_else(|| bad("token"))?,
        })
    }

    /// The file's contents, which are a secret.
    pub fn render(&self) -> String {
        let file = json!({
            "version": VERSION,
            "site": self.site,
            "hubs": self.hubs.iter().map(HostPort::text_for_lookup).collect::<Vec<_>>(),
            "ca_cert": self.ca_pem,
            "token": self.token.expose(),
        });
        format!("{file:#}\n")
    }
}
