//! Where one call's renewal stands, and how it can end.

use std::ops::Range;

use super::cache::Key;
use crate::inspect::Credential;
use crate::inspect::methods::Item;
use crate::juju::ModelUuid;
use crate::juju::json::{JsonError, Object};
use crate::juju::macaroon::Challenge;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RenewalOutcome {
    Renewed,
    /// The user has lost access to the offer.
    Refused,
    /// No node answered, or the controller did not accept its own discharge.
    Failed,
}

/// A one-item call, kept until it is answered in case it has to be repeated.
pub struct Repeatable {
    pub(super) request: String,
    /// Where in `request` the consumer's macaroons are.
    pub(super) macaroons: Range<usize>,
    pub(super) offer_argument: String,
    /// Identifies the credential with its offer or relation.
    pub(super) relation_key: Key,
    /// Under which its renewed macaroons are cached.
    pub(super) key: Key,
    pub(super) state: RenewalState,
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
        request: &str,
        item: &mut Object<'_>,
        kind: Item,
        model: ModelUuid,
        credential: &Credential,
        connection: u64,
    ) -> Result<Option<Self>, JsonError> {
        let offer_argument = item.text("offer-uuid")?.into_owned();
        let relation = match kind {
            Item::Offer | Item::Endpoint => "".into(),
            Item::SecretUri => item.text("uri")?,
            Item::Relation | Item::Egress | Item::Settings | Item::Networks => item.text("relation-token")?,
        };
        let Some(text) = item.field("macaroons")?.and_then(|list| list.unopened()) else { return Ok(None) };
        let Some(macaroons) = range_in(request, text) else { return Ok(None) };

        let relation_key = Key::of(&[
            credential.grant().map_or("", |grant| &grant.id).as_bytes(),
            credential.user().unwrap_or_default().as_bytes(),
            model.as_bytes(),
            credential.offer().as_ref().map_or(&[], |offer| offer.as_bytes()),
            &[u8::from(matches!(kind, Item::Offer | Item::Endpoint))],
            relation.as_bytes(),
        ]);
        let key = match (credential.grant(), kind) {
            (None, _) => Key::of(&[relation_key.as_bytes(), text.as_bytes(), &connection.to_le_bytes()]),
            // A secret can move to another relation, which only the macaroons would show.
            (Some(_), Item::SecretUri) => Key::of(&[relation_key.as_bytes(), text.as_bytes()]),
            (Some(_), _) => relation_key,
        };
        let (request, state) = (request.to_owned(), RenewalState::SentAsItCame);
        Ok(Some(Self { request, macaroons, offer_argument, relation_key, key, state }))
    }

    pub fn size(&self) -> usize {
        self.request.len()
    }

    pub fn is_renewing(&self) -> bool {
        matches!(self.state, RenewalState::Renewing(..))
    }

    pub(super) fn with(&self, macaroons: &str) -> String {
        [&self.request[..self.macaroons.start], macaroons, &self.request[self.macaroons.end..]].concat()
    }
}

/// Where `part`, a slice of `whole`, lies in it.
fn range_in(whole: &str, part: &str) -> Option<Range<usize>> {
    let start = part.as_ptr().addr().checked_sub(whole.as_ptr().addr())?;
    let range = start..start.checked_add(part.len())?;
    whole.get(range.clone()).map(|_| range)
}
