//! The objects' names, and the format of what each holds.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::Data;
use crate::access::Entry;
use crate::credentials::Record;
use crate::juju::canonical_user;

/// Objects go by these indices. Records are apart, because whoever can log in can have any number of grants issued.
pub const ACCESS: Range<usize> = 0..8;
pub const RECORDS: Range<usize> = 8..16;
pub const ALL: Range<usize> = ACCESS.start..RECORDS.end;
/// The API server takes 1 MiB.
pub const MAX_BYTES: usize = 1_000_000;
const VERSION: u64 = 1;

pub fn name(state: &str, index: usize) -> String {
    match index.checked_sub(RECORDS.start) {
        None => format!("{state}-access-{index}"),
        Some(number) => format!("{state}-records-{number}"),
    }
}

/// Part of the format: every release must look for a record in the same object.
pub fn index_of_record(id: &str) -> usize {
    RECORDS.start + usize::from(digest(&SHA256, id.as_bytes()).as_ref()[0]) % RECORDS.len()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Contents {
    pub access: BTreeSet<Entry>,
    /// By id.
    pub records: BTreeMap<String, Record>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Deleted, emptied or never made.
    Missing,
    Damaged,
    Newer,
}

impl Contents {
    pub fn decode(data: &Data) -> Result<Self, Fault> {
        let text = |key| data.get(key).map(String::as_str);
        match (text("version").map(str::parse), text("entries")) {
            _ if data.is_empty() => Err(Fault::Missing),
            (None, None) if text("forget") == Some("revocations") => Ok(Self::default()),
            (Some(Ok(VERSION)), Some(entries)) if text("sha256") == Some(&checksum(entries)) => {
                serde_json::from_str(entries).map_err(|_| Fault::Damaged)
            }
            (Some(Ok(version)), _) if version > VERSION => Err(Fault::Newer),
            _ => Err(Fault::Damaged),
        }
    }

    pub fn encode(&self) -> Data {
        let entries = serde_json::to_string(self).unwrap_or_default();
        let fields = [("version", VERSION.to_string()), ("sha256", checksum(&entries)), ("entries", entries)];
        fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
    }

    /// Where two records differ, the one that is here stands, so that every pod comes to agree with the object.
    pub fn join(&mut self, other: &Self) {
        self.access.extend(other.access.iter().cloned());
        self.add_records(other.records.values().cloned());
    }

    /// Drops records that do not fit, those that matter least first.
    pub fn add_records(&mut self, records: impl IntoIterator<Item = Record>) {
        for record in records {
            match self.records.get_mut(&record.id) {
                Some(known) => known.absorb(record),
                None => _ = self.records.insert(record.id.clone(), record),
            }
        }
        let mut ranked: Vec<_> = self.records.iter().collect();
        ranked.sort_by_cached_key(|(_, record)| Reverse(rank(record)));
        let mut bytes = 0;
        let over = ranked.into_iter().skip_while(|entry| {
            bytes += size(entry);
            bytes <= MAX_BYTES
        });
        for id in Vec::from_iter(over.map(|(id, _)| id.clone())) {
            self.records.remove(&id);
        }
    }
}

/// Grants that users fetch for themselves push out no other record, and unused ones none that is in use.
fn rank(record: &Record) -> (bool, bool, Option<u64>) {
    let [issuer, user] = [&record.issuer, &record.user].map(|name| name.as_deref().map(canonical_user));
    (issuer.is_some() && issuer != user, record.last_used.is_some(), record.last_used.or(record.issued))
}

pub fn size(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}

/// Shows an edit by hand, which might have taken a revocation out.
fn checksum(entries: &str) -> String {
    hex::encode(digest(&SHA256, entries.as_bytes()))
}
