//! Whether a controller's consumers are locked out: one keeps failing, and none gets in. No I/O or clock.

use std::collections::HashMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::config::Name;
use crate::telemetry::Reason;

/// Juju retries every 15 s, so its third failure meets both. A scan is over sooner.
const MIN_FAILURES: u64 = 3;
const MIN_SECONDS: u64 = 20;
/// A caller that has not failed for this long has given up.
const FORGET_SECONDS: u64 = 180;
const MAX_CALLERS: usize = 256;

/// The caller that has been failing longest. Times are in seconds since 1970.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LockoutStatus {
    pub source: IpAddr,
    /// The reason of its latest refusal.
    pub reason: String,
    pub failures: u64,
    pub since: u64,
    pub last_seen: u64,
}

#[derive(Default)]
pub struct Lockouts {
    /// For each controller, the open connections on which a credential has passed. Never 0.
    inside: HashMap<Name, usize>,
    /// By source and the controllers that it may have wanted: TLS fails before a shared port knows which.
    failing: HashMap<(IpAddr, Vec<Name>), LockoutStatus>,
}

impl Lockouts {
    /// Whether the gateway's keys or mode can cause this refusal. Revocations are deliberate, so they do not count.
    pub fn counts(reason: Reason) -> bool {
        matches!(reason, Reason::NoGrant | Reason::InvalidGrant | Reason::GrantMismatch)
    }

    pub fn fail(&mut self, controllers: Vec<Name>, source: IpAddr, reason: Reason, now: u64) {
        if controllers.iter().any(|name| self.inside.contains_key(name)) {
            return;
        }
        self.failing.retain(|_, caller| caller.is_current(now));
        let key = (source, controllers);
        if self.failing.len() >= MAX_CALLERS && !self.failing.contains_key(&key) {
            // So that a scan from many addresses does not push out a consumer that keeps trying.
            let briefest = self.failing.iter().min_by_key(|(_, caller)| (caller.seconds(), caller.last_seen));
            let briefest = briefest.map(|(key, _)| key.clone());
            briefest.and_then(|key| self.failing.remove(&key));
        }
        let (failures, since) = self.failing.get(&key).map_or((1, now), |old| (old.failures + 1, old.since));
        let reason = reason.label().to_owned();
        self.failing.insert(key, LockoutStatus { source, reason, failures, since, last_seen: now });
    }

    /// To be paired with [`Lockouts::leave`].
    pub fn enter(&mut self, controller: &Name) {
        let inside = self.inside.entry(controller.clone()).or_default();
        *inside += 1;
        if *inside == 1 {
            self.failing.retain(|(_, controllers), _| !controllers.contains(controller));
        }
    }

    pub fn leave(&mut self, controller: &Name) {
        match self.inside.get_mut(controller) {
            Some(inside @ 2..) => *inside -= 1,
            _ => drop(self.inside.remove(controller)),
        }
    }

    pub fn of(&self, controller: &Name, now: u64) -> Option<LockoutStatus> {
        let callers = self.failing.iter().filter(|((_, controllers), _)| controllers.contains(controller));
        let persistent = callers.map(|(_, caller)| caller).filter(|caller| {
            caller.is_current(now) && caller.failures >= MIN_FAILURES && caller.seconds() >= MIN_SECONDS
        });
        persistent.min_by_key(|caller| (caller.since, caller.source)).cloned()
    }
}

impl LockoutStatus {
    fn seconds(&self) -> u64 {
        self.last_seen.saturating_sub(self.since)
    }

    fn is_current(&self, now: u64) -> bool {
        now.saturating_sub(self.last_seen) < FORGET_SECONDS
    }

    /// The cause and the remedy.
    pub fn explain(&self) -> String {
        let cause = match &self.reason {
            tls if tls == Reason::Tls.label() => {
                "rejecting the gateway's certificate; restore the CA that it has stored, or give it a new offer file"
            }
            none if none == Reason::NoGrant.label() => "calling with no grant; admit its macaroon",
            _ => "calling with a grant that is not valid here; if keys_dir has changed, restore it",
        };
        format!("{} keeps {cause}", self.source)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fail(
        lockouts: &mut Lockouts,
        controllers: &[&str],
        source: u32,
        times: impl IntoIterator<Item = u64>,
    ) {
        for now in times {
            let controllers = controllers.iter().map(|&name| name.into()).collect();
            lockouts.fail(controllers, IpAddr::V4(source.into()), Reason::Tls, now);
        }
    }

    #[test]
    fn only_a_caller_that_keeps_failing_is_locked_out() {
        for (times, now, expected) in [
            (vec![0, 15, 30], 30, true),
            (vec![0, 15, 30], 209, true),
            (vec![0, 15, 30], 210, false),
            (vec![0, 30], 30, false),
            ((0..20).collect(), 60, false),
            (vec![0, 200, 400], 400, false),
        ] {
            let mut lockouts = Lockouts::default();
            fail(&mut lockouts, &["prod"], 1, times.clone());
            assert_eq!(lockouts.of(&"prod".into(), now).is_some(), expected, "{times:?} at {now}");
            assert_eq!(lockouts.of(&"other".into(), now), None);
        }
    }

    #[test]
    fn a_consumer_that_gets_in_clears_it_for_its_whole_port_until_it_leaves() {
        let (mut lockouts, prod, idle) = (Lockouts::default(), Name::from("prod"), Name::from("idle"));
        fail(&mut lockouts, &["prod", "idle"], 1, [0, 15, 30]);
        assert!(lockouts.of(&idle, 30).is_some());
        lockouts.enter(&prod);
        lockouts.enter(&prod);
        lockouts.leave(&prod);
        fail(&mut lockouts, &["prod", "idle"], 1, [45, 60, 75]);
        lockouts.leave(&prod);
        assert_eq!((lockouts.of(&prod, 75), lockouts.of(&idle, 75)), (None, None));
        fail(&mut lockouts, &["prod", "idle"], 1, [90, 105, 120]);
        assert_eq!(lockouts.of(&prod, 120).unwrap().since, 90);
    }

    #[test]
    fn a_scan_from_many_addresses_is_bounded_and_neither_raises_nor_hides_it() {
        let (mut lockouts, prod) = (Lockouts::default(), Name::from("prod"));
        fail(&mut lockouts, &["prod"], 1, [0, 15]);
        (2..1000).for_each(|source| fail(&mut lockouts, &["prod"], source, [15 + u64::from(source) / 40]));
        assert_eq!((lockouts.failing.len(), lockouts.of(&prod, 40)), (MAX_CALLERS, None));
        fail(&mut lockouts, &["prod"], 1, [45]);
        assert_eq!(lockouts.of(&prod, 45).unwrap().failures, 3);
    }
}
