//! Where one call's renewal stands, and how it can end.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::cache::Key;
use crate::inspect::Credential;
use crate::inspect::methods::Item;
use crate::juju::ModelUuid;
use crate::juju::json::{Json, JsonError, Object};
use crate::juju::macaroon::Challenge;

/// Juju's relation tokens are UUIDs.
const LONGEST_TOKEN: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RenewalOutcome {
    Renewed,
    /// The user has lost access to the offer.
    Refused,
    /// The discharger was silent or in trouble, or the controller did not accept its own discharge.
    Failed,
}

/// A one-item call, kept until it is answered in case it has to be repeated.
pub struct Repeatable {
    pub(super) request: Bytes,
    /// Where in `request` the consumer's macaroons are.
    pub(super) macaroons: Range<usize>,
    pub(super) offer_argument: String,
    /// Identifies the credential with its offer or relation.
    pub(super) relation_key: Key,
    /// The key under which the call's renewed macaroons are cached.
    pub(super) key: Key,
    pub(super) state: RenewalState,
}

/// A request that is kept for a renewal, with any renewed macaroons in place of its own. Neither is copied.
#[derive(Debug, PartialEq, Eq)]
pub struct Spliced {
    request: Bytes,
    replaced: Range<usize>,
    macaroons: Bytes,
}

impl Spliced {
    pub fn parts(&self) -> [&[u8]; 3] {
        [&self.request[..self.replaced.start], &self.macaroons, &self.request[self.replaced.end..]]
    }
}

impl From<Bytes> for Spliced {
    fn from(request: Bytes) -> Self {
        Self { request, replaced: 0..0, macaroons: Bytes::new() }
    }
}

/// Makes one connection's cache keys.
pub struct CacheKeys {
    /// A random number, which keeps this connection's cached renewals from other connections.
    connection: u64,
    /// Most calls are about the same relation as the one before, which saves a digest.
    latest: Option<Box<LatestKey>>,
}

struct LatestKey {
    credential: Arc<Credential>,
    is_offer: bool,
    relation: String,
    key: Key,
}

impl CacheKeys {
    pub fn new() -> Self {
        Self { connection: fastrand::u64(..), latest: None }
    }

    /// `model` is the connection's, and so always the same.
    fn of_relation(
        &mut self,
        model: ModelUuid,
        credential: &Arc<Credential>,
        is_offer: bool,
        relation: &str,
    ) -> Key {
        if let Some(latest) = &self.latest
            && Arc::ptr_eq(&latest.credential, credential)
            && (latest.is_offer, &*latest.relation) == (is_offer, relation)
        {
            return latest.key;
        }
        let key = Key::of(&[
            credential.grant().map_or("", |grant| &grant.id).as_bytes(),
            credential.user().unwrap_or_default().as_bytes(),
            model.as_bytes(),
            credential.offer().as_ref().map_or(&[], |offer| offer.as_bytes()),
            &[u8::from(is_offer)],
            relation.as_bytes(),
        ]);
        self.latest = (relation.len() <= LONGEST_TOKEN).then(|| {
            Box::new(LatestKey {
                credential: credential.clone(),
                is_offer,
                relation: relation.to_owned(),
                key,
            })
        });
        key
    }
}

pub(super) enum RenewalState {
    SentAsItCame,
    SentWithCached,
    /// With the reply that held the challenge.
    Renewing(Challenge, String),
    Repeated,
}

impl Repeatable {
    /// `item` was parsed from `request`. Returns `None` if it has no macaroons.
    pub(in crate::inspect) fn new(
        request: &Bytes,
        item: &mut Object<'_>,
        kind: Item,
        model: ModelUuid,
        credential: &Arc<Credential>,
        keys: &mut CacheKeys,
    ) -> Result<Option<Self>, JsonError> {
        let offer_argument = item.text("offer-uuid")?.into_owned();
        let relation = match kind {
            Item::Offer | Item::Endpoint => "".into(),
            Item::SecretUri => item.text("uri")?,
            Item::Relation | Item::Egress | Item::Settings | Item::Networks => item.text("relation-token")?,
        };
        let Some(text) = item.field("macaroons")?.and_then(|list| list.unopened()) else { return Ok(None) };
        let Some(macaroons) = range_in(request, text) else { return Ok(None) };

        let is_offer = matches!(kind, Item::Offer | Item::Endpoint);
        let relation_key = keys.of_relation(model, credential, is_offer, &relation);
        let key = match (credential.grant(), kind) {
            (None, _) => Key::of(&[relation_key.as_bytes(), text.as_bytes(), &keys.connection.to_le_bytes()]),
            // A secret can move to another relation, which only the macaroons would show.
            (Some(_), Item::SecretUri) => Key::of(&[relation_key.as_bytes(), text.as_bytes()]),
            (Some(_), _) => relation_key,
        };
        let (request, state) = (request.clone(), RenewalState::SentAsItCame);
        Ok(Some(Self { request, macaroons, offer_argument, relation_key, key, state }))
    }

    /// Takes and returns the text of `edited`, the request's tree, as what is to be repeated.
    pub(in crate::inspect) fn rewrite(&mut self, edited: &mut Json<'_>) -> Result<Bytes, JsonError> {
        // By address, not by content: a caller could put a copy of its macaroons where the renewed ones would leak.
        let (old, mut moved) = (&self.request[self.macaroons.clone()], None);
        let text = edited.take_message_noting(|value, start| {
            if std::ptr::eq(value.as_bytes(), old) {
                moved = Some(start..start + value.len());
            }
        });
        self.macaroons = moved.ok_or(JsonError::Expected("macaroons that no rule changes"))?;
        self.request = text.into_bytes().into_boxed_slice().into();
        Ok(self.request.clone())
    }

    pub fn size(&self) -> usize {
        let challenge = match &self.state {
            // The challenge was copied out of the reply.
            RenewalState::Renewing(_, reply) => 2 * reply.len(),
            _ => 0,
        };
        size_of::<Self>() + self.request.len() + self.offer_argument.len() + challenge
    }

    pub fn is_renewing(&self) -> bool {
        matches!(self.state, RenewalState::Renewing(..))
    }

    pub(super) fn with(&self, macaroons: &Bytes) -> Spliced {
        Spliced {
            request: self.request.clone(),
            replaced: self.macaroons.clone(),
            macaroons: macaroons.clone(),
        }
    }
}

/// Where `part`, a slice of `whole`, lies in it.
fn range_in(whole: &[u8], part: &str) -> Option<Range<usize>> {
    let start = part.as_ptr().addr().checked_sub(whole.as_ptr().addr())?;
    let range = start..start.checked_add(part.len())?;
    whole.get(range.clone()).map(|_| range)
}
