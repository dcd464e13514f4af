//! What `Application.Consume` will do and has done, from the model's SAAS before and after it.
//!
//! The reply alone does not say. Juju reports success when it adds a SAAS, keeps one or replaces one, and
//! Juju 4 also when it does nothing because the model has the offer under another name.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::juju::canonical_user;
use crate::juju::offer_url::OfferUrl;
use crate::text::excerpt;

/// The part of `Client.FullStatus` that lists SAAS.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Model {
    remote_applications: Option<BTreeMap<String, Saas>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Saas {
    offer_url: String,
    status: Option<SaasStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SaasStatus {
    status: String,
}

/// How a SAAS's URL compares with an offer's. The status gives no UUID.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Likeness {
    Different,
    /// Only the controller's name differs. Such names are local, so it may be the same controller.
    SamePath,
    SameUrl,
}

pub struct Request<'a> {
    /// As the user wrote it.
    pub model: &'a str,
    pub alias: &'a str,
    pub offer: &'a OfferUrl,
    pub is_juju_4: bool,
}

pub struct Plan {
    /// Of the SAAS, in a word.
    pub state: &'static str,
    /// The call is meant to make a SAAS, and not to repoint a live one.
    pub adds: bool,
    pub notes: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub enum Change {
    Added,
    /// A terminated SAAS was made anew, with the file's macaroon.
    Replaced,
    /// Only the controller's addresses and CA were stored.
    Kept,
}

impl Request<'_> {
    /// Fails if the call must not be made.
    pub fn plan(&self, before: &Model) -> Result<Plan, String> {
        let Self { model, alias, .. } = self;
        let Some(saas) = before.get(alias) else {
            let notes = self.others_like(before, Likeness::SamePath).map(|(name, saas)| {
                format!("The SAAS {name} is for {}. If that is this offer, pass --as {name} to move it and add none.", saas.url())
            });
            return Ok(Plan { state: "new", adds: true, notes: notes.collect() });
        };
        let url = saas.url();
        let notes = match saas.likeness(self.offer) {
            // Juju 3 would report success, keep the old offer and add the new one's endpoints to it.
            Likeness::Different => {
                return Err(format!(
                    "{model} already has a SAAS {alias}, for {url}; choose another name with --as"
                ));
            }
            Likeness::SamePath => vec![format!(
                "{alias} was consumed as {url}. If that is another controller, choose another name with --as."
            )],
            Likeness::SameUrl => Vec::new(),
        };
        let adds = saas.is_terminated();
        Ok(Plan { state: if adds { "terminated" } else { "exists" }, adds, notes })
    }

    /// Explains an error of the call. `already exists` is never about a SAAS that Juju could reuse.
    pub fn refused(&self, before: &Model, code: &str, message: &str) -> String {
        let alias = self.alias;
        let remedy = match before.get(alias) {
            _ if code != "already exists" => String::new(),
            Some(saas) if saas.is_terminated() => format!("\n{}", self.remove_terminated()),
            Some(_) => format!(
                "\n{alias} is for another offer or controller, or is being removed; choose another name with --as."
            ),
            None => "\nChoose another name with --as.".to_owned(),
        };
        format!(
            "the controller did not add {alias}: {message}{remedy}\nIt may have stored the addresses and CA all the same."
        )
    }

    /// What a call that reported success did. Fails if the model is left without a working SAAS of that name.
    pub fn change(&self, before: &Model, after: &Model) -> Result<Change, String> {
        let Some(saas) = after.get(self.alias) else {
            return Err(self.not_added(after, Likeness::SamePath));
        };
        // Juju 4 holds an offer once, so if another SAAS has its very URL, the success was about that one.
        let is_held_by_another = self.is_juju_4
            && saas.likeness(self.offer) < Likeness::SameUrl
            && self.others_like(after, Likeness::SameUrl).next().is_some();
        match before.get(self.alias) {
            None => Ok(Change::Added),
            Some(_) if is_held_by_another => Err(self.not_added(after, Likeness::SameUrl)),
            Some(_) if saas.is_terminated() => Err(format!(
                "the controller stored the addresses and CA, but made no new SAAS.\n{}",
                self.remove_terminated()
            )),
            Some(old) if old.is_terminated() => Ok(Change::Replaced),
            Some(_) => Ok(Change::Kept),
        }
    }

    fn not_added(&self, after: &Model, least: Likeness) -> String {
        let Self { model, alias, .. } = self;
        let names: Vec<String> = self.others_like(after, least).map(|(name, _)| name).collect();
        let holder = if names.is_empty() {
            "under another name".to_owned()
        } else {
            format!("as {}", names.join(" or "))
        };
        let cause = match self.is_juju_4 {
            true => format!(
                "Juju 4 consumes an offer once in a model, and {model} has this one {holder}. Use that SAAS, or remove it first."
            ),
            false => format!("See `juju status -m {model}`."),
        };
        format!("the controller stored the addresses and CA, but did not add {alias}.\n{cause}")
    }

    fn remove_terminated(&self) -> String {
        let Self { model, alias, .. } = self;
        format!("{alias} is terminated; run `juju remove-saas -m {model} {alias}`, and then this again.")
    }

    fn others_like<'m>(&self, model: &'m Model, least: Likeness) -> impl Iterator<Item = (String, &'m Saas)> {
        let all = model.remote_applications.iter().flatten();
        all.filter(move |(name, saas)| *name != self.alias && saas.likeness(self.offer) >= least)
            .map(|(name, saas)| (excerpt(name, 80), saas))
    }
}

impl Model {
    /// By the name of their SAAS.
    pub fn live_offers(&self) -> impl Iterator<Item = (&String, OfferUrl)> {
        let live = self.remote_applications.iter().flatten().filter(|(_, saas)| !saas.is_terminated());
        live.filter_map(|(name, saas)| Some((name, saas.offer_url.parse().ok()?)))
    }

    fn get(&self, name: &str) -> Option<&Saas> {
        self.remote_applications.as_ref()?.get(name)
    }
}

impl Saas {
    fn url(&self) -> String {
        excerpt(&self.offer_url, 100)
    }

    fn is_terminated(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.status == "terminated")
    }

    fn likeness(&self, offer: &OfferUrl) -> Likeness {
        let Ok(url) = self.offer_url.parse::<OfferUrl>() else { return Likeness::Different };
        let owners = url.owner.as_deref().zip(offer.owner.as_deref());
        let is_same_owner = owners.is_none_or(|(one, other)| canonical_user(one) == canonical_user(other));
        if !is_same_owner || url.model != offer.model || url.offer != offer.offer {
            Likeness::Different
        } else if url.controller == offer.controller {
            Likeness::SameUrl
        } else {
            Likeness::SamePath
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use serde_json::{Value, json};

    use super::*;

    const OURS: &str = "db prod:admin/db.pg active";
    const ENDED: &str = "db prod:admin/db.pg terminated";
    const EAST: &str = "db east:admin/db.pg active";
    const TWIN: &str = "twin prod:admin/db.pg active";
    const EXISTS: &str = "already exists";

    /// Each SAAS is `NAME URL STATUS`.
    pub fn model(all: &[&str]) -> Model {
        let entries = all.iter().map(|saas| saas.split(' ').collect::<Vec<_>>());
        let entries =
            entries.map(|saas| (saas[0], json!({"offer-url": saas[1], "status": {"status": saas[2]}})));
        serde_json::from_value(json!({"remote-applications": entries.collect::<Value>()})).unwrap()
    }

    /// What consuming `prod:admin/db.pg` as `db` comes to, when the call fails with `code` or else succeeds.
    fn consume(major: u32, before: &[&str], code: &str, after: &[&str]) -> Result<Change, String> {
        let offer = "prod:admin/db.pg".parse().unwrap();
        let request = Request { model: "west:app", alias: "db", offer: &offer, is_juju_4: major == 4 };
        request.plan(&model(before))?;
        match code {
            "" => request.change(&model(before), &model(after)),
            code => Err(request.refused(&model(before), code, "no")),
        }
    }

    #[test]
    fn success_is_what_the_model_shows() {
        for (major, before, after, change) in [
            (3, &[][..], &[OURS][..], Change::Added),
            (4, &[], &[OURS], Change::Added),
            (3, &[TWIN], &[TWIN, OURS], Change::Added),
            (4, &["twin east:admin/db.pg active"], &["twin east:admin/db.pg active", OURS], Change::Added),
            (3, &[OURS], &[OURS], Change::Kept),
            (4, &[OURS], &[OURS], Change::Kept),
            (4, &[EAST], &[EAST], Change::Kept),
            (3, &[EAST, TWIN], &[EAST, TWIN], Change::Kept),
            (3, &[ENDED], &[OURS], Change::Replaced),
        ] {
            assert_eq!(consume(major, before, "", after), Ok(change), "{major} {before:?}");
        }
    }

    #[test]
    fn a_call_that_left_no_working_saas_fails_with_a_remedy() {
        for (major, held, code, cause) in [
            (4, &[TWIN][..], "", "has this one as twin"),
            (4, &[EAST, TWIN], "", "has this one as twin"),
            (4, &["twin prod:admin/db.renamed active"], "", "under another name"),
            (3, &[], "", "did not add db"),
            (4, &[OURS], EXISTS, "another offer or controller"),
            (3, &[EAST], EXISTS, "another offer or controller"),
            (4, &[], EXISTS, "another name"),
            (4, &[ENDED], EXISTS, "juju remove-saas -m west:app db"),
            (4, &[ENDED], "", "juju remove-saas -m west:app db"),
            (2, &[ENDED], "", "juju remove-saas -m west:app db"),
            (3, &[OURS], "not valid", "did not add db: no\nIt may have stored"),
            (3, &["db prod:admin/db.redis active"], "", "already has a SAAS db"),
            (3, &["db prod:bob/db.pg active"], "", "already has a SAAS db"),
        ] {
            let error = consume(major, held, code, held).unwrap_err();
            assert!(error.contains(cause), "{major} {held:?}: {error}");
        }
    }
}
