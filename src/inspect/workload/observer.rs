//! How observations leave `inspect`, which keeps none.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::SystemTime;

use super::interface::Interface;
use super::observation::{DataPart, Observation, Publisher};
use crate::juju::OfferUuid;
use crate::net::Host;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RelationId {
    pub offer: OfferUuid,
    /// A hash, because the consumer chooses the token and so its length.
    pub token_hash: u64,
}

impl RelationId {
    pub fn new(offer: OfferUuid, token: &str) -> Self {
        Self { offer, token_hash: BuildHasherDefault::<DefaultHasher>::new().hash_one(token) }
    }
}

pub trait FindingObserver {
    /// Only a registration names the interface, and the relation's later calls may use other connections.
    fn register(&mut self, relation: RelationId, interface: Interface);

    fn interface(&self, relation: RelationId) -> Interface;

    /// Notes that `publisher` names `host` in a relation of `offer`. Returns whose address it is.
    fn publish(&mut self, offer: OfferUuid, host: &Host, publisher: Publisher) -> Publisher;

    /// If not, an event that holds nothing to observe has nothing to clear either, and stays unparsed.
    fn has_findings(&self, relation: RelationId) -> bool;

    /// These observations, which may be none, are now all that is true of `part`.
    fn replace(
        &mut self,
        relation: RelationId,
        part: DataPart,
        observations: Vec<Observation>,
        now: SystemTime,
    );

    /// One part has gone, or with `None` the whole relation.
    fn clear(&mut self, relation: RelationId, part: Option<DataPart>);
}
