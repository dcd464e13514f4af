//! A service's targets, and which of them the next caller gets. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use super::{TargetState, TargetStatus};
use crate::config::Name;
use crate::dial::{HealthState, Resolution, Streak};
use crate::net::{HostPort, forbidden};

pub struct Pool {
    service: Name,
    configured: Vec<(HostPort, Resolution)>,
    /// Those that may be dialled, and those that were dropped but still have connections.
    targets: BTreeMap<SocketAddr, Target>,
    picks: u64,
}

#[derive(Default)]
struct Target {
    is_listed: bool,
    streak: Streak,
    last_error: Option<String>,
    /// It has failed or been outrun since it last passed a check. With no connections it would
    /// otherwise be every caller's first choice until its streak ends.
    is_suspect: bool,
    /// Attempts count too, so that a burst of callers spreads out.
    connections: u64,
    last_pick: u64,
}

impl Pool {
    pub fn new(service: Name) -> Self {
        Self { service, configured: Vec::new(), targets: BTreeMap::new(), picks: 0 }
    }

    /// Sets the targets, and keeps what is known of those that stay.
    pub fn configure(&mut self, targets: Vec<(HostPort, Resolution)>) {
        let unresolved = targets.iter().map(|(name, _)| (name.clone(), Resolution::default())).collect();
        let known = std::mem::replace(&mut self.configured, unresolved);
        self.resolve(known.into_iter().chain(targets));
    }

    /// Takes the answers that concern configured targets, and returns the addresses to check.
    pub fn resolve(
        &mut self,
        answers: impl IntoIterator<Item = (HostPort, Resolution)>,
    ) -> BTreeSet<SocketAddr> {
        for (name, answer) in answers.into_iter().filter(|(_, answer)| !answer.is_pending()) {
            for (_, resolution) in self.configured.iter_mut().filter(|(other, _)| *other == name) {
                resolution.clone_from(&answer);
            }
        }
        let listed: BTreeSet<_> = self
            .configured
            .iter()
            .flat_map(|(name, resolution)| {
                resolution.addresses.iter().map(|&ip| SocketAddr::new(ip, name.port))
            })
            .filter(|address| forbidden(address.ip()).is_none())
            .collect();
        self.targets.retain(|address, target| {
            if !listed.contains(address) {
                *target = Target { connections: target.connections, ..Target::default() };
            }
            target.is_listed || target.connections > 0
        });
        for address in &listed {
            self.targets.entry(*address).or_default().is_listed = true;
        }
        listed
    }

    /// Takes the healthiest target with the fewest connections, in turn among equals. When the healthy
    /// ones have been `tried`, the rest follow. Each pick needs a [`Pool::release`].
    pub fn pick(&mut self, tried: &[SocketAddr]) -> Option<SocketAddr> {
        let (address, target) = self
            .targets
            .iter_mut()
            .filter(|(address, target)| target.is_listed && !tried.contains(address))
            .min_by_key(|(_, t)| (t.streak.state(), t.is_suspect, t.connections, t.last_pick))?;
        self.picks += 1;
        (target.connections, target.last_pick) = (target.connections + 1, self.picks);
        Some(*address)
    }

    pub fn release(&mut self, address: SocketAddr) {
        let Some(target) = self.targets.get_mut(&address) else { return };
        target.connections = target.connections.saturating_sub(1);
        if !target.is_listed && target.connections == 0 {
            self.targets.remove(&address);
        }
    }

    /// Takes the result of a check, or a caller's failed dial.
    pub fn record(&mut self, address: SocketAddr, error: Option<String>) {
        let Some(target) = self.targets.get_mut(&address).filter(|target| target.is_listed) else { return };
        let service = &*self.service;
        match target.streak.record(error.is_none()) {
            Some(HealthState::Unhealthy) => tracing::warn!(service, %address, error, "a target is unhealthy"),
            Some(_) => tracing::info!(service, %address, "a target is healthy"),
            None => {}
        }
        target.is_suspect = error.is_some();
        target.last_error = error.or(target.last_error.take());
    }

    pub fn suspect(&mut self, address: SocketAddr) {
        self.targets.entry(address).and_modify(|target| target.is_suspect = true);
    }

    pub fn connections(&self) -> u64 {
        self.targets.values().map(|target| target.connections).sum()
    }

    pub fn has_working_target(&self) -> bool {
        self.targets.values().any(|target| target.is_listed && target.streak.is_working())
    }

    pub fn status(&self) -> Vec<TargetStatus> {
        let mut rows = Vec::new();
        for (configured, resolution) in &self.configured {
            let row = |address, state, detail, connections| TargetStatus {
                configured: configured.clone(),
                address,
                state,
                detail,
                connections,
            };
            if resolution.addresses.is_empty() {
                let detail = resolution.error.as_ref().map(ToString::to_string);
                rows.push(row(None, TargetState::Unresolved, detail, 0));
            }
            for address in resolution.addresses.iter().map(|&ip| SocketAddr::new(ip, configured.port)) {
                rows.push(match self.targets.get(&address) {
                    Some(target) => {
                        let (state, detail) = target.verdict();
                        row(Some(address), state, detail, target.connections)
                    }
                    None => row(Some(address), TargetState::Refused, why_refused(address.ip()), 0),
                });
            }
        }
        rows
    }
}

impl Target {
    fn verdict(&self) -> (TargetState, Option<String>) {
        match self.streak.state() {
            HealthState::Healthy => (TargetState::Healthy, None),
            HealthState::Unknown => (TargetState::Unchecked, None),
            HealthState::Unhealthy => (TargetState::Unhealthy, self.last_error.clone()),
        }
    }
}

pub fn why_refused(ip: IpAddr) -> Option<String> {
    let kind = forbidden(ip)?;
    Some(format!("{} {kind} address is never dialled", if kind.starts_with('u') { "an" } else { "a" }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(last: u8) -> SocketAddr {
        SocketAddr::from(([10, 0, 0, last], 5432))
    }

    fn name_with(ips: &[IpAddr]) -> Vec<(HostPort, Resolution)> {
        vec![(HostPort::parse("pg:5432", None).unwrap(), Resolution { addresses: ips.to_vec(), error: None })]
    }

    fn healthy_pool() -> Pool {
        let mut pool = Pool::new("pg".into());
        pool.configure(name_with(&[1, 2, 3].map(|last| address(last).ip())));
        for address in pool.resolve([]) {
            pool.record(address, None);
        }
        pool
    }

    #[test]
    fn the_least_busy_is_picked_and_equals_take_turns() {
        let mut pool = healthy_pool();
        assert_eq!(pool.pick(&[]), Some(address(1)));
        for expected in [2, 3, 2, 3] {
            assert_eq!(pool.pick(&[]), Some(address(expected)));
            pool.release(address(expected));
        }
    }

    #[test]
    fn the_suspect_and_then_the_unhealthy_come_last_but_are_tried() {
        let mut pool = healthy_pool();
        pool.record(address(1), Some("refused".into()));
        pool.record(address(1), Some("refused".into()));
        pool.suspect(address(2));
        let mut tried = Vec::new();
        while let Some(next) = pool.pick(&tried) {
            tried.push(next);
        }
        assert_eq!(tried, [3, 2, 1].map(address));
    }

    #[test]
    fn a_dropped_target_keeps_its_connections_and_gets_no_more() {
        let mut pool = healthy_pool();
        pool.pick(&[]);
        pool.resolve(name_with(&[address(2).ip()]));
        assert_eq!((pool.pick(&[address(2)]), pool.connections()), (None, 1));
        assert_eq!(pool.status()[0].state, TargetState::Healthy);
        pool.release(address(1));
        assert_eq!(pool.targets.len(), 1);
    }

    #[test]
    fn a_name_keeps_its_addresses_while_a_new_resolver_starts() {
        let mut pool = healthy_pool();
        pool.configure(name_with(&[]));
        assert_eq!(pool.resolve([]).len(), 3);
    }

    #[test]
    fn link_local_and_unspecified_addresses_of_a_name_are_refused() {
        let mut pool = Pool::new("pg".into());
        let ips = ["169.254.7.7", "::ffff:169.254.7.7", "fe80::1", "0.0.0.0", "::", "224.0.0.1"];
        pool.configure(name_with(&ips.map(|ip| ip.parse().unwrap())));
        assert!(pool.resolve([]).is_empty());
        assert_eq!(pool.pick(&[]), None);
        assert_eq!(pool.status().iter().filter(|row| row.state == TargetState::Refused).count(), 6);
    }
}
