//! One list from every record, as `credentials --json` and `/v1/credentials` give it.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use serde::{Deserialize, Serialize};

use super::record::{Kind, Record};
use crate::access::Access;

/// Raised only when a field goes or changes its meaning.
pub const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct List {
    pub format_version: u32,
    /// Those that are not revoked come first, and then the newest.
    pub credentials: Vec<Listed>,
    /// Why the list may be incomplete.
    pub warnings: Vec<String>,
    /// A replica did not answer, and may have seen uses that are not listed.
    #[serde(default)]
    pub partial: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listed {
    #[serde(flatten)]
    pub record: Record,
    pub revoked: bool,
}

impl List {
    /// Lists each credential once. `access` adds those that it admits, and says which are revoked.
    pub fn new(
        access: Option<&Access>,
        records: impl IntoIterator<Item = Record>,
        warnings: Vec<String>,
    ) -> Self {
        Self::with_answers(access, records, Vec::new(), warnings)
    }

    /// What gateways list is revoked only if all of them say so, since any other still lets it in.
    pub fn with_answers(
        access: Option<&Access>,
        records: impl IntoIterator<Item = Record>,
        answers: Vec<Listed>,
        warnings: Vec<String>,
    ) -> Self {
        let mut verdicts = HashMap::<String, bool>::new();
        for Listed { record, revoked } in &answers {
            *verdicts.entry(record.id.clone()).or_insert(true) &= revoked;
        }
        let admitted = access.into_iter().flat_map(|access| {
            access
                .admissions()
                .map(|(id, controller, entry)| Record::of_admitted(id, entry, &access.name_of(controller)))
        });
        let mut by_id = HashMap::<String, Listed>::new();
        for record in admitted.chain(records).chain(answers.into_iter().map(|listed| listed.record)) {
            match by_id.entry(record.id.clone()) {
                Entry::Vacant(place) => _ = place.insert(Listed { record, revoked: false }),
                Entry::Occupied(mut place) => place.get_mut().record.absorb(record),
            }
        }
        let mut credentials: Vec<Listed> = by_id.into_values().collect();
        let named = credentials.iter().filter_map(|c| Some((c.record.offer?, c.record.offer_url.clone()?)));
        let urls: HashMap<_, _> = named.collect();
        for Listed { record, revoked } in &mut credentials {
            record.offer_url = record.offer_url.take().or_else(|| urls.get(&record.offer?).cloned());
            let verdict = verdicts.get(&record.id).copied();
            *revoked = verdict.unwrap_or_else(|| access.is_some_and(|access| is_revoked(record, access)));
        }
        credentials.sort_by_cached_key(|c| (c.revoked, Reverse(c.record.issued), c.record.id.clone()));
        Self { format_version: FORMAT_VERSION, credentials, warnings, partial: false }
    }
}

fn is_revoked(record: &Record, access: &Access) -> bool {
    let user = record.user.as_deref().zip(record.name.as_deref().and_then(|name| access.controller(name)));
    access.is_revoked(&record.id)
        || user.is_some_and(|(user, controller)| access.check_user(user, controller, None).is_err())
        || record.kind == Kind::Admitted && !access.is_admitted(&record.id)
}
