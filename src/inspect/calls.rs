//! The calls in flight on one connection. A reply does not name its method, so it is matched by id.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::methods::Method;
use super::renewal::Repeatable;
use super::secrets::Fetching;
use super::{Credential, SecretRead};
use crate::juju::OfferUuid;

pub(super) struct Call {
    pub method: &'static Method,
    /// One for each item.
    pub credentials: Vec<Arc<Credential>>,
    /// The offer of the relation watcher whose next event the call waits for.
    pub watched_offer: Option<OfferUuid>,
    /// The watcher that the call stops or waits for, unless `watched_offer` says enough.
    pub watcher: Option<String>,
    pub repeatable: Option<Box<Repeatable>>,
    pub fetching: Option<Box<Fetching>>,
    /// The secrets that the call asks for, one for each item, until they are recorded.
    pub reads: Vec<SecretRead>,
}

impl Call {
    pub fn new(method: &'static Method) -> Self {
        Self {
            method,
            credentials: Vec::new(),
            watched_offer: None,
            watcher: None,
            repeatable: None,
            fetching: None,
            reads: Vec::new(),
        }
    }

    /// The controller has replied, and a subrequest is under way.
    pub fn is_held(&self) -> bool {
        self.fetching.is_some() || self.repeatable.as_ref().is_some_and(|kept| kept.is_renewing())
    }

    /// The memory that the call takes.
    pub fn size(&self) -> usize {
        // A B-tree's nodes may be half empty.
        2 * size_of::<Self>()
            + size_of_val(&*self.credentials)
            + self.watcher.as_ref().map_or(0, String::len)
            + self.repeatable.as_ref().map_or(0, |repeatable| repeatable.size())
            + self.fetching.as_ref().map_or(0, |fetching| fetching.size())
            + self.reads.iter().map(SecretRead::size).sum::<usize>()
    }
}

#[derive(Default)]
pub(super) struct Calls {
    by_id: BTreeMap<u64, Call>,
    held: usize,
}

impl Calls {
    pub fn insert(&mut self, id: u64, call: Call) {
        self.held += call.size();
        self.held -= self.by_id.insert(id, call).map_or(0, |old| old.size());
    }

    pub fn remove(&mut self, id: u64) -> Option<Call> {
        self.by_id.remove(&id).inspect(|call| self.held -= call.size())
    }

    pub fn get(&self, id: u64) -> Option<&Call> {
        self.by_id.get(&id)
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    /// The sum of the calls' sizes.
    pub fn held(&self) -> usize {
        self.held
    }

    pub fn iter(&self) -> impl Iterator<Item = &Call> {
        self.by_id.values()
    }

    pub fn into_unanswered(self) -> impl Iterator<Item = (u64, Call)> {
        self.by_id.into_iter()
    }

    /// Removes the chosen calls, and returns their ids.
    pub fn take(&mut self, is_chosen: impl Fn(&Call) -> bool) -> Vec<u64> {
        let chosen = self.by_id.extract_if(.., |_, call| is_chosen(call));
        chosen.inspect(|(_, call)| self.held -= call.size()).map(|(id, _)| id).collect()
    }
}
