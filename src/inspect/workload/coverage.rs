//! Which addresses work across the clouds as they are, because an export or an import carries them.

use super::observation::{FindingKind, Observation};
use super::reachability::encoded_ip;
use crate::config::Config;
use crate::net::{Destinations, Host};

#[derive(Default)]
pub struct Coverage {
    exported: Vec<Destinations>,
    imported: Vec<Destinations>,
}

impl Coverage {
    pub fn of(config: &Config) -> Self {
        Self {
            exported: config.exports.values().map(|export| export.destinations.clone()).collect(),
            imported: config.imports.values().map(|import| import.destinations.clone()).collect(),
        }
    }

    /// What a rewrite has broken stays broken, because the client no longer dials the exported address.
    pub fn mends(&self, seen: &Observation) -> bool {
        use FindingKind::*;
        match seen.kind {
            ConsumerAddress => lists(&self.imported, seen),
            ClusterInternalAddress | PrivateAddress | MachineName => self.exports(seen),
            InBandAddresses | UnreachableSecretBackend => self.exports(seen),
            PlaceholderPort | MissingEgressSubnets | EgressNotAdded | DryRun => false,
            MergedAddresses | PortMismatch | NameInIpField | RewrittenHttps => false,
        }
    }

    pub(super) fn exports(&self, seen: &Observation) -> bool {
        lists(&self.exported, seen)
    }
}

/// Where the data gives no port, the host is enough.
fn lists(all: &[Destinations], seen: &Observation) -> bool {
    let Some(host) = &seen.host else { return false };
    let ip = host.name().and_then(encoded_ip).map(Host::Ip);
    let has_host = |listed: &Destinations| ip.iter().chain([host]).any(|host| listed.has_host(host));
    all.iter().any(|listed| has_host(listed) && seen.port.is_none_or(|port| listed.has_port(port)))
}
