//! After `juju migrate` a model's consumers arrive at another controller, where the old one's `allow_from` and
//! `allow_offers` do not hold. Revocations and admissions follow the model by themselves.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::config::Controller;
use crate::juju::ModelUuid;

/// A model that has moved to a controller whose settings lack something of the old one's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MigrationStatus {
    pub model: ModelUuid,
    /// The controller that it moved to.
    pub to: String,
    /// The configuration keys that fall short there.
    pub lacks: Vec<String>,
    /// Each of those keys as it should be, in place of what that controller's table has.
    pub lines: String,
}

/// `consumers` are the addresses that were redirected. Returns `None` if nothing is missing.
pub fn compare(
    model: ModelUuid,
    from: &Controller,
    to: &Controller,
    consumers: &BTreeSet<IpAddr>,
) -> Option<MigrationStatus> {
    let lines =
        [("allow_from", allow_from(from, to, consumers).map(list)), ("allow_offers", allow_offers(from, to))];
    let lines: Vec<_> = lines.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
    (!lines.is_empty()).then(|| MigrationStatus {
        model,
        to: to.name.to_string(),
        lacks: lines.iter().map(|(key, _)| (*key).to_owned()).collect(),
        lines: lines.iter().map(|(key, value)| format!("{key} = {value}\n")).collect(),
    })
}

/// `None` if `wanted` adds nothing.
fn union<'a, T: Ord>(present: &'a BTreeSet<T>, wanted: &'a BTreeSet<T>) -> Option<Vec<&'a T>> {
    (!wanted.is_subset(present)).then(|| present.union(wanted).collect())
}

/// A target with no list lacks the restriction, and one with another list locks the consumers out.
fn allow_from(from: &Controller, to: &Controller, consumers: &BTreeSet<IpAddr>) -> Option<Vec<IpNet>> {
    let wanted = from.allow_from.as_ref().map(|networks| networks.0.clone());
    let Some(present) = &to.allow_from else { return wanted };
    let mut missing = wanted.unwrap_or_else(|| consumers.iter().map(|&ip| ip.into()).collect());
    missing.retain(|network| !present.0.iter().any(|allowed| allowed.contains(network)));
    (!missing.is_empty()).then(|| [present.0.clone(), missing].concat())
}

fn allow_offers(from: &Controller, to: &Controller) -> Option<String> {
    match (from.allow_offers.as_ref()?, &to.allow_offers) {
        (wanted, Some(present)) => union(present, wanted).map(list),
        (wanted, None) => Some(list(wanted) + "  # add this controller's own offers"),
    }
}

fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<toml_edit::Array>().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config;

    const MODEL: &str = "11111111-1111-4111-8111-111111111111";
    const OFFER: &str = "0ffe0ffe-0000-4000-8000-000000000001";

    fn compared(from: &str, to: &str) -> Option<MigrationStatus> {
        let controller = |extra: &str| {
            let text = format!(
                "[controllers.c]\nuuid = '{MODEL}'\naddresses = ['127.0.0.1:1']\nca_cert = 'system'\n\
                 advertise = ['gw.example.com']\nlisten = '127.0.0.1:2'\n{extra}"
            );
            config::parse(&text, "test.toml".as_ref()).unwrap().controllers["c"].clone()
        };
        let consumers = BTreeSet::from(["198.51.100.7".parse().unwrap()]);
        compare(MODEL.parse().unwrap(), &controller(from), &controller(to), &consumers)
    }

    #[test]
    fn the_lines_mend_all_that_the_target_lacks_and_keep_what_it_has() {
        let from = format!("allow_from = ['198.51.100.0/24']\nallow_offers = ['{OFFER}']");
        for to in ["", "allow_from = ['203.0.113.0/24']\nallow_offers = []"] {
            let status = compared(&from, to).unwrap();
            assert_eq!(status.lacks, ["allow_from", "allow_offers"]);
            assert_eq!(compared(&from, &status.lines), None);
            assert_eq!(compared(to, &status.lines).filter(|_| !to.is_empty()), None);
        }
    }

    #[test]
    fn a_redirected_consumer_must_be_allowed_at_the_target() {
        assert_eq!(compared("", "allow_from = ['198.51.100.0/24']"), None);
        let lines = compared("", "allow_from = ['203.0.113.0/24']").unwrap().lines;
        assert_eq!(lines, "allow_from = [\"203.0.113.0/24\", \"198.51.100.7/32\"]\n");
    }
}
