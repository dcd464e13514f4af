//! Which port of the importer's pods stands for which imported host and port. Replicas share it in a ConfigMap.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::net::{Host, HostPort};

const VERSION: u64 = 1;
/// These keep the ConfigMap under its 1 MiB, and bound the pods' sockets.
pub const MAX_NAMES: usize = 1000;
pub const MAX_POD_PORTS: usize = 4096;
/// Of `importer.pod_ports`, no more are used, since each may come to be listed as retired.
const MAX_RANGE: usize = 20_000;
/// In seconds: how long a name that has gone keeps its ports and ClusterIP, as a pod's does while it is replaced.
pub const GRACE: u64 = 600;
/// In seconds: how far a pod's clock may be behind the API server's.
pub const CLOCK_MARGIN: u64 = 600;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    /// Rises with each write, so that an old copy that is put back is known for one.
    pub revision: u64,
    /// By host.
    pub entries: BTreeMap<String, Entry>,
    /// Pod ports that a replica may still serve for their old host, and when they were taken from it.
    pub retired: BTreeMap<u16, u64>,
    /// Where objects may have been made, so that they are found when no import names the namespace any more.
    pub namespaces: BTreeSet<String>,
    /// The imports whose exporters the writer does not hear. Any replica that does keeps their entries.
    pub unheard: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// The pod port for each of the host's.
    pub ports: BTreeMap<u16, u16>,
    pub cluster_ip: Option<IpAddr>,
    /// When the exporter stopped listing it.
    pub gone: Option<u64>,
}

pub fn sha256(text: &str) -> String {
    hex::encode(digest(&SHA256, text.as_bytes()))
}

fn version(data: &BTreeMap<String, String>) -> Option<u64> {
    data.get("version")?.parse().ok()
}

impl Ledger {
    /// Whether a later release wrote it.
    pub fn is_newer(data: &BTreeMap<String, String>) -> bool {
        version(data) > Some(VERSION)
    }

    /// `None` if it was edited by hand, or is newer.
    pub fn parse(data: &BTreeMap<String, String>) -> Option<Self> {
        let text = data.get("ledger").filter(|text| data.get("sha256") == Some(&sha256(text)))?;
        serde_json::from_str(text).ok().filter(|_| version(data) == Some(VERSION))
    }

    pub fn render(&self) -> BTreeMap<String, String> {
        let text = serde_json::to_string(self).unwrap_or_default();
        let fields = [("version", VERSION.to_string()), ("sha256", sha256(&text)), ("ledger", text)];
        fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
    }

    /// By pod port.
    pub fn targets(&self) -> BTreeMap<u16, HostPort> {
        let entries = self.entries.iter().filter_map(|(host, entry)| Some((Host::parse(host).ok()?, entry)));
        let targets = entries.flat_map(|(host, entry)| {
            entry
                .ports
                .iter()
                .map(move |(&port, &pod_port)| (pod_port, HostPort { host: host.clone(), port }))
        });
        targets.collect()
    }

    /// Frees the ports that were retired before the oldest pod was made: no pod has known their old hosts.
    pub fn free_ports(&mut self, oldest_pod: u64) {
        self.retired.retain(|_, retired| retired.saturating_add(CLOCK_MARGIN) >= oldest_pod);
    }

    pub fn remove_where(&mut self, now: u64, is_over: impl Fn(&str, &Entry) -> bool) {
        for (_, entry) in self.entries.extract_if(.., |host, entry| is_over(host, entry)) {
            self.retired.extend(entry.ports.values().map(|&pod_port| (pod_port, now)));
        }
    }

    /// Gives each host exactly its ports. Returns the hosts that there is no room for, which stay as they were.
    pub fn assign<'a>(
        &mut self,
        wanted: impl IntoIterator<Item = (&'a str, &'a BTreeSet<u16>)>,
        range: RangeInclusive<u16>,
        now: u64,
    ) -> Vec<&'a str> {
        let used = BTreeSet::from_iter(self.entries.values().flat_map(|entry| entry.ports.values().copied()));
        let free =
            range.take(MAX_RANGE).filter(|port| !used.contains(port) && !self.retired.contains_key(port));
        let mut free = Vec::from_iter(free.take(MAX_POD_PORTS.saturating_sub(used.len()))).into_iter();
        let mut left_out = Vec::new();
        for (host, ports) in wanted {
            let old = self.entries.get(host);
            let new =
                Vec::from_iter(ports.iter().filter(|port| old.is_none_or(|it| !it.ports.contains_key(port))));
            if new.len() > free.len() || old.is_none() && self.entries.len() >= MAX_NAMES {
                left_out.push(host);
                continue;
            }
            let entry = self.entries.entry(host.to_owned()).or_default();
            entry.ports.extend(new.into_iter().copied().zip(&mut free));
            let dropped = entry.ports.extract_if(.., |port, _| !ports.contains(port));
            self.retired.extend(dropped.map(|(_, pod_port)| (pod_port, now)));
        }
        left_out
    }
}
