//! What an exporter tells its importers of an export: one line of JSON at the start, and one after each change.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::time::sleep;

use crate::net::{Destinations, HostSet, PortRange};
use crate::text::excerpt;
use crate::tunnel::Import;

/// Enough for 20,000 names, of which an import's `hosts` may take a few.
const MAX_LINE: usize = 2 << 20;
/// Every imported name is compared with each of these.
const MAX_UNLISTED: usize = 1000;
/// Between two lines, so that an exporter cannot keep an importer busy.
const PAUSE: Duration = Duration::from_millis(100);
/// After the last line from an exporter that cannot list names, which may be upgraded.
const LONG_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    /// Empty if the exporter does not say.
    pub ports: Vec<PortRange>,
    pub names: BTreeSet<String>,
    /// Hosts that may have more names than those, and why.
    pub unlisted: Vec<HostSet>,
    pub why: String,
}

impl Listing {
    /// The exact names of `export`, which need no cluster.
    pub fn exact(export: &Destinations, why: &str) -> Self {
        let hosts = || export.hosts.iter();
        Self {
            ports: export.ports.clone(),
            names: hosts().filter(|it| matches!(it, HostSet::Name(_))).map(ToString::to_string).collect(),
            unlisted: hosts().filter(|it| matches!(it, HostSet::Subdomains(_))).cloned().collect(),
            why: why.to_owned(),
        }
    }

    pub fn render(&self, export: &Destinations) -> Bytes {
        let mut line = serde_json::to_vec(self).unwrap_or_default();
        if line.len() >= MAX_LINE {
            let why = format!("it has {} names, which is too many; narrow its `hosts`", self.names.len());
            line = serde_json::to_vec(&Self::exact(export, &why)).unwrap_or_default();
        }
        line.push(b'\n');
        line.into()
    }

    /// Reports each listing of `import`'s exporter, and `None` while there is none. It never returns.
    pub async fn follow(import: &Import, imported: &Destinations, report: impl Fn(Option<Self>)) {
        loop {
            let is_refused = match import.open_names().await {
                Ok(channel) => Self::read_all(channel, &report).await,
                Err(_) => false,
            };
            report(is_refused.then(|| Self {
                ports: Vec::new(),
                names: BTreeSet::new(),
                unlisted: imported.hosts.clone(),
                why:
                    "its release lists no names that this one reads; upgrade the older of the two".to_owned(),
            }));
            sleep(if is_refused { LONG_PAUSE } else { 3 * PAUSE }).await;
        }
    }

    /// Returns whether the stream held something other than listings.
    pub(super) async fn read_all(stream: impl AsyncRead + Unpin, report: impl Fn(Option<Self>)) -> bool {
        let mut reader = BufReader::new(stream);
        loop {
            let mut line = Vec::new();
            let Ok(1..) = (&mut reader).take(MAX_LINE as u64).read_until(b'\n', &mut line).await else {
                return false;
            };
            let listing = serde_json::from_slice::<Self>(&line).ok();
            let Some(listing) = listing.filter(|it| it.unlisted.len() <= MAX_UNLISTED) else { return true };
            report(Some(Self { why: excerpt(&listing.why, 400), ..listing }));
            sleep(PAUSE).await;
        }
    }
}
