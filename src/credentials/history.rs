//! What a running gateway has issued and seen, and its file in `state_dir`.

use std::io;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use lru::LruCache;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::VERSION;
use super::record::Record;
use crate::files;
use crate::juju::OfferUuid;

/// For each of the lists. Whoever can log in can have any number of grants issued.
pub(super) const MAX_RECORDS: NonZeroUsize = NonZeroUsize::new(20_000).unwrap();
const NEWS_SAVED_WITHIN_SECONDS: u64 = 2;
/// Every open connection moves a last use on, for ever, and the file is written whole.
const LAST_USE_SAVED_WITHIN_SECONDS: u64 = 300;

pub struct History(Mutex<Contents>);

struct Contents {
    used: LruCache<String, Record>,
    /// Apart, so that grants which are only fetched cannot push out those in use.
    unused: LruCache<String, Record>,
    offer_urls: LruCache<OfferUuid, String>,
    save_by: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct File {
    version: u64,
    credentials: Vec<Record>,
}

impl Default for History {
    fn default() -> Self {
        Self(Mutex::new(Contents {
            used: LruCache::sparse(MAX_RECORDS),
            unused: LruCache::sparse(MAX_RECORDS),
            offer_urls: LruCache::sparse(MAX_RECORDS),
            save_by: None,
        }))
    }
}

impl Contents {
    /// Returns whether the credential is new, or newly used.
    fn insert(&mut self, mut record: Record) -> bool {
        self.learn_offer_url(&record);
        if let Some(known) = self.used.get_mut(&record.id) {
            // `rotate-key --retire` needs the digest, which an older release did not record.
            let has_first_digest = known.digest.is_none() && record.digest.is_some();
            known.absorb(record);
            return has_first_digest;
        }
        if let Some(known) = self.unused.pop(&record.id) {
            record.absorb(known);
        }
        let list = if record.last_used.is_some() { &mut self.used } else { &mut self.unused };
        list.put(record.id.clone(), record);
        true
    }

    fn learn_offer_url(&mut self, record: &Record) {
        if let (Some(offer), Some(url)) = (record.offer, &record.offer_url) {
            self.offer_urls.put(offer, url.clone());
        }
    }

    fn save_before(&mut self, time: u64) {
        self.save_by = Some(self.save_by.map_or(time, |earlier| earlier.min(time)));
    }
}

impl History {
    pub fn note_issued(&self, record: Record, now: u64) {
        self.note(Record { issued: Some(now), ..record }, now);
    }

    pub fn note_used(&self, record: Record, now: u64) {
        self.note(Record { last_used: Some(now), ..record }, now);
    }

    fn note(&self, record: Record, now: u64) {
        let mut contents = self.0.lock();
        let is_news = contents.insert(record);
        contents.save_before(
            now + if is_news { NEWS_SAVED_WITHIN_SECONDS } else { LAST_USE_SAVED_WITHIN_SECONDS },
        );
    }

    /// For a credential whose use was noted, and goes on.
    pub fn note_still_used(&self, id: &str, now: u64) {
        let mut contents = self.0.lock();
        if let Some(known) = contents.used.get_mut(id) {
            known.last_used = known.last_used.max(Some(now));
            contents.save_before(now + LAST_USE_SAVED_WITHIN_SECONDS);
        }
    }

    /// Any grant for an offer names it for the others: older ones, and admitted macaroons.
    pub fn offer_url(&self, offer: OfferUuid) -> Option<String> {
        self.0.lock().offer_urls.peek(&offer).cloned()
    }

    pub fn learn_offer_urls(&self, records: &[Record]) {
        records.iter().for_each(|record| self.0.lock().learn_offer_url(record));
    }

    /// The least recently used come first, so that [`Self::restore`] keeps their order.
    pub fn records(&self) -> Vec<Record> {
        let contents = self.0.lock();
        contents
            .unused
            .iter()
            .rev()
            .chain(contents.used.iter().rev())
            .map(|(_, record)| record.clone())
            .collect()
    }

    pub fn restore(&self, records: Vec<Record>) {
        records.into_iter().for_each(|record| _ = self.0.lock().insert(record));
    }

    pub fn is_save_due(&self, now: u64) -> bool {
        self.0.lock().save_by.is_some_and(|time| time <= now)
    }

    pub fn path(state_dir: &Path) -> PathBuf {
        state_dir.join("credentials.json")
    }

    /// An error names the file.
    pub fn read(state_dir: &Path) -> Result<Vec<Record>, String> {
        Ok(files::read_versioned::<File>(&Self::path(state_dir), VERSION)?
            .map(|file| file.credentials)
            .unwrap_or_default())
    }

    /// Every record, if any has changed since the last call.
    pub fn take_unsaved(&self) -> Option<Vec<Record>> {
        self.0.lock().save_by.take()?;
        Some(self.records())
    }

    /// Writes the file if anything has changed. A failure makes it due again later.
    pub fn save(&self, state_dir: &Path, now: u64) -> io::Result<()> {
        let Some(credentials) = self.take_unsaved() else { return Ok(()) };
        let text = serde_json::to_vec(&File { version: VERSION, credentials })?;
        std::fs::create_dir_all(state_dir)
            .and_then(|()| files::replace(&Self::path(state_dir), &text, files::PUBLIC))
            .inspect_err(|_| self.0.lock().save_before(now + LAST_USE_SAVED_WITHIN_SECONDS))
    }
}
