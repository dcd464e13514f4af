//! The interface of each relation that has registered lately.

use std::collections::HashMap;

use crate::inspect::workload::{Interface, RelationId};

/// At least this many of the latest registrations are remembered, and at most twice as many.
const GENERATION: usize = 50_000;

#[derive(Default)]
pub struct Interfaces {
    newer: HashMap<RelationId, Interface>,
    older: HashMap<RelationId, Interface>,
}

impl Interfaces {
    pub fn insert(&mut self, relation: RelationId, interface: Interface) {
        if self.newer.len() == GENERATION {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(relation, interface);
    }

    pub fn get(&self, relation: RelationId) -> Interface {
        self.newer.get(&relation).or_else(|| self.older.get(&relation)).copied().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_registrations_are_kept() {
        let offer = "0ffe0ffe-0000-4000-8000-000000000001".parse().unwrap();
        let relation = |number: usize| RelationId { offer, token_hash: number as u64 };
        let (mut all, kafka) = (Interfaces::default(), Interface::of("kafka_client", "requirer", "kafka"));
        (0..=2 * GENERATION).for_each(|number| all.insert(relation(number), kafka));
        assert_eq!([0, GENERATION].map(|number| all.get(relation(number))), [Interface::default(), kafka]);
    }
}
