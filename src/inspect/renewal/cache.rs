//! What one controller's connections remember of renewals. Each table is bounded, and losing an entry costs
//! at most a renewal.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_lc_rs::digest;
use bytes::Bytes;
use lru::LruCache;

use crate::inspect::Credential;
use crate::juju::macaroon::ThirdPartyCaveat;

/// Some 50 MiB when full.
const CAPACITY: NonZeroUsize = NonZeroUsize::new(32_768).unwrap();
/// Juju's own lifetime for a challenge and its discharge.
pub const LIFETIME: Duration = Duration::from_secs(180);
/// Outlasts the minute that Juju's slowest worker waits before it restarts.
const FAILURES_REMEMBERED: Duration = Duration::from_secs(600);

/// Shorter than Juju's pause between tries, so that only a flood is answered from memory.
const REFUSALS_REMEMBERED: Duration = Duration::from_secs(2);

/// A digest, so that a key has one size whatever a peer sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key([u8; 32]);

/// A challenge with its bound discharge.
pub struct Renewed {
    /// The JSON array.
    pub macaroons: Bytes,
    /// The credential on which the macaroons were let through.
    pub credential: Arc<Credential>,
}

#[derive(Default)]
pub struct RenewalCache {
    renewed: Expiring<Key, Arc<Renewed>>,
    /// Renewals in a row that the controller did not accept, for a relation and method.
    failures: Expiring<(Key, &'static str), u32>,
    /// The ids of the grants for which the controller has just refused a discharge.
    refused: Expiring<String, ()>,
    /// Whose challenges were passed on. A discharge request itself names nobody.
    passed_on: Expiring<Key, Arc<Credential>>,
}

impl Key {
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut context = digest::Context::new(&digest::SHA256);
        for part in parts {
            context.update(&part.len().to_le_bytes());
            context.update(part);
        }
        let mut key = [0; 32];
        key.copy_from_slice(context.finish().as_ref());
        Self(key)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    fn of_caveat(caveat: &ThirdPartyCaveat) -> Self {
        Self::of(&[&caveat.id, &caveat.payload])
    }
}

impl RenewalCache {
    pub(super) fn get(&mut self, key: Key, now: SystemTime) -> Option<Arc<Renewed>> {
        self.renewed.get(&key, now)
    }

    pub(super) fn insert(&mut self, key: Key, renewed: Arc<Renewed>, until: SystemTime, now: SystemTime) {
        self.renewed.insert(key, renewed, until, now);
    }

    pub(super) fn remove(&mut self, key: Key) {
        self.renewed.0.pop(&key);
    }

    /// Returns how many there have now been in a row.
    pub(super) fn count_failure(&mut self, relation_key: Key, method: &'static str, now: SystemTime) -> u32 {
        let count = self.failures.get(&(relation_key, method), now).unwrap_or(0).saturating_add(1);
        self.failures.insert((relation_key, method), count, now + FAILURES_REMEMBERED, now);
        count
    }

    pub(super) fn clear_failures(&mut self, relation_key: Key, method: &'static str) {
        // Every reply comes here, and hashing its key would be most of the cost.
        if !self.failures.0.is_empty() {
            self.failures.0.pop(&(relation_key, method));
        }
    }

    /// Only for a grant: other credentials are claims, with which one caller could speak for another.
    pub fn note_refusal(&mut self, credential: &Credential, now: SystemTime) {
        if let Some(grant) = credential.grant() {
            self.refused.insert(grant.id.clone(), (), now + REFUSALS_REMEMBERED, now);
        }
    }

    pub fn was_just_refused(&mut self, credential: &Credential, now: SystemTime) -> bool {
        credential.grant().is_some_and(|grant| self.refused.get(&grant.id, now).is_some())
    }

    pub(in crate::inspect) fn note_passed_on(
        &mut self,
        caveat: &ThirdPartyCaveat,
        credential: Arc<Credential>,
        now: SystemTime,
    ) {
        self.passed_on.insert(Key::of_caveat(caveat), credential, now + LIFETIME, now);
    }

    /// On whose call the challenge with this caveat was passed on.
    pub fn take_passed_on(&mut self, caveat: &ThirdPartyCaveat) -> Option<Arc<Credential>> {
        self.passed_on.0.pop(&Key::of_caveat(caveat)).map(|(credential, _)| credential)
    }
}

struct Expiring<K, V>(LruCache<K, (V, SystemTime)>);

impl<K: std::hash::Hash + Eq, V> Default for Expiring<K, V> {
    fn default() -> Self {
        Self(LruCache::sparse(CAPACITY))
    }
}

impl<K: std::hash::Hash + Eq, V: Clone> Expiring<K, V> {
    fn get(&mut self, key: &K, now: SystemTime) -> Option<V> {
        self.0.get(key).filter(|(_, until)| now < *until).map(|(value, _)| value.clone())
    }

    fn insert(&mut self, key: K, value: V, until: SystemTime, now: SystemTime) {
        while self.0.peek_lru().is_some_and(|(_, (_, until))| *until <= now) {
            self.0.pop_lru();
        }
        self.0.put(key, (value, until));
    }
}
