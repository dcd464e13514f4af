//! Addresses that have left `advertise`, but that consumers still hold.
//!
//! From Juju 3.6.9 a consumer saves a new list of addresses only if it has one that the stored list lacks.

use std::collections::BTreeMap;

use crate::config::{Config, Name};
use crate::net::HostPort;

/// What the consumers of each controller have stored, as far as this process has seen.
pub struct StoredAddresses(BTreeMap<Name, Vec<HostPort>>);

impl StoredAddresses {
    pub fn after(old: Option<&Self>, config: &Config) -> Self {
        let stored = config.controllers.iter().map(|(name, controller)| {
            let before = old.and_then(|old| old.0.get(name)).map_or(&[][..], Vec::as_slice);
            (name.clone(), stored_after(before, &controller.advertise).to_vec())
        });
        Self(stored.collect())
    }

    pub fn warnings(&self, config: &Config) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|(name, stored)| {
            let controller = config.controllers.get(name)?;
            warning(name, stored, &controller.advertise, &controller.aliases)
        })
    }
}

fn stored_after<'a>(stored: &'a [HostPort], advertise: &'a [HostPort]) -> &'a [HostPort] {
    if advertise.iter().all(|address| stored.contains(address)) { stored } else { advertise }
}

fn warning(name: &str, stored: &[HostPort], advertise: &[HostPort], aliases: &[HostPort]) -> Option<String> {
    let removed: Vec<&HostPort> = stored.iter().filter(|address| !advertise.contains(address)).collect();
    let until_then = match removed.iter().all(|address| aliases.contains(address)) {
        true => "Until then, keep it reachable and in `aliases`",
        false => "Until then, keep it reachable and list it in `aliases`",
    };
    let listed = removed.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    (!removed.is_empty()).then(|| {
        format!(
            "controllers.{name}.advertise no longer has {listed}, but consumers on Juju 3.6.9 or later keep \
             dialling a removed address until another is added. {until_then}"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each step is one `advertise`, as its hosts' letters. Returns the warning after the last.
    fn warning_after(steps: &[&str]) -> Option<String> {
        let (mut stored, mut advertise) = (Vec::new(), Vec::new());
        for step in steps {
            advertise =
                step.chars().map(|host| HostPort::parse(&format!("{host}.test:1"), None).unwrap()).collect();
            stored = stored_after(&stored, &advertise).to_vec();
        }
        warning("prod", &stored, &advertise, &[])
    }

    #[test]
    fn a_removal_is_warned_of_until_an_address_is_added() {
        for steps in [&["ab"][..], &["ab", "ba"], &["ab", "ac"], &["ab", "a", "ac"], &["ab", "a", "ab"]] {
            assert_eq!(warning_after(steps), None, "{steps:?}");
        }
        for (steps, removed) in [
            (&["ab", "a"][..], "has b.test:1, but"),
            (&["abc", "ab", "a"], "has b.test:1, c.test:1, but"),
            (&["ab", "a", "b"], "has a.test:1, but"),
        ] {
            assert!(warning_after(steps).unwrap().contains(removed), "{steps:?}");
        }
    }
}
