//! Whether adding a SAAS would also move the SAAS that the consuming controller already has.
//!
//! Juju keeps one record of addresses and CA for each offering controller, and `Consume` overwrites it. A user can
//! ask for that record only by the UUID of a model that is consumed from, and a SAAS's status has no UUID.

use futures_util::{StreamExt, stream};
use rustls::pki_types::CertificateDer;
use serde::Deserialize;
use serde_json::json;

use super::outcome::Model;
use super::read_model;
use crate::cli::login::{Account, CONTROLLER, ItemError, Results};
use crate::cli::offer_file::OfferFile;
use crate::config::CaCert;
use crate::juju::offer_url::OfferUrl;
use crate::juju::store::Store;
use crate::juju::{ModelUuid, canonical_user};
use crate::status::table::joined;
use crate::text::excerpt;

const MODELS_AT_ONCE: usize = 8;

/// What an offer file and the Juju client say of the offering controller.
struct Offerer {
    /// What offer URLs may call it.
    names: Vec<String>,
    /// By `owner/model`, the offer's own first.
    models: Vec<(String, ModelUuid)>,
}

/// What the consuming controller has stored for one model of the offerer.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Record {
    addresses: Option<Vec<String>>,
    cacert: String,
    error: Option<ItemError>,
}

#[derive(Debug, PartialEq)]
enum Stored {
    SameCa,
    /// With the stored addresses.
    OtherCa(String),
    /// The offer's model is not consumed from. A model that was not asked about may be.
    NotFound,
    NoAnswer,
}

/// Why adding the file's offer to `model`, which is `owner/model` and holds `saas`, takes `--move`.
pub async fn objection(
    account: &Account,
    store: &Store,
    file: &OfferFile,
    model: &str,
    saas: &Model,
) -> Option<String> {
    let offerer = Offerer::of(file, store);
    let stored = Stored::of(&records(account, &offerer).await.unwrap_or_default(), &file.ca);
    match stored {
        Stored::SameCa => return None,
        Stored::OtherCa(addresses) => {
            return Some(format!("it reaches that controller at {addresses}, under another CA"));
        }
        // Every macaroon works at the controller itself, so a mere doubt does not hold a direct file back.
        _ if file.direct => return None,
        _ => {}
    }
    let mut found = offerer.saas_in(model, saas, &stored);
    for (model, saas) in other_models(account, model).await {
        found.extend(offerer.saas_in(&model, &saas, &stored));
    }
    let found = excerpt(&joined(found), 400);
    (!found.is_empty()).then(|| {
        format!("it has SAAS from that controller, and does not say whether they use this gateway: {found}")
    })
}

/// One for each of the offerer's models, in their order.
async fn records(account: &Account, offerer: &Offerer) -> anyhow::Result<Vec<Record>> {
    let tags = offerer.models.iter().map(|(_, uuid)| json!({"tag": format!("model-{uuid}")}));
    let params = json!({"entities": Vec::from_iter(tags)});
    account.log_in().await?.call(CONTROLLER, "ControllerAPIInfoForModels", params).await.map(Results::all)
}

/// The models that this user can read.
async fn other_models(account: &Account, own: &str) -> Vec<(String, Model)> {
    let warn = |what: &str, error: &anyhow::Error| {
        eprintln!("warning: cannot look for SAAS from that controller in {what}: {error:#}");
    };
    let listed = account.models().await.inspect_err(|error| warn("other models", error));
    let others = listed.unwrap_or_default().into_iter().filter(|(name, _)| name != own);
    let read = stream::iter(others).map(async |(name, uuid)| {
        let saas = async { read_model(&mut account.log_in_to(uuid).await?).await }.await;
        saas.inspect_err(|error| warn(&excerpt(&name, 80), error)).ok().map(|saas| (name, saas))
    });
    read.buffered(MODELS_AT_ONCE).filter_map(std::future::ready).collect().await
}

impl Stored {
    /// The record of the offer's own model decides. Another model may have migrated to another controller.
    fn of(records: &[Record], ca: &CaCert) -> Self {
        let is_other = |record: &&Record| {
            let stored = CaCert::from_pem(&record.cacert).unwrap_or(CaCert::System);
            trusted_root(&stored) != trusted_root(ca)
        };
        let Some(own) = records.first() else { return Self::NoAnswer };
        let deciding = if own.error.is_none() { &records[..1] } else { records };
        let mut found = deciding.iter().filter(|record| record.error.is_none());
        match found.clone().find(is_other) {
            Some(other) => Self::OtherCa(excerpt(&joined(other.addresses.iter().flatten()), 200)),
            None if found.next().is_some() => Self::SameCa,
            None if own.error.as_ref().is_some_and(|error| error.code == "not found") => Self::NotFound,
            None => Self::NoAnswer,
        }
    }
}

/// Juju trusts only the first certificate of a CA.
fn trusted_root(ca: &CaCert) -> Option<&CertificateDer<'static>> {
    if let CaCert::Pinned { roots, .. } = ca { roots.first() } else { None }
}

impl Offerer {
    fn of(file: &OfferFile, store: &Store) -> Self {
        let stored = store.names_of(file.controller);
        let cached = stored.iter().flat_map(|name| store.cached_models(name));
        Self {
            models: [(model_of(&file.url), file.model)].into_iter().chain(cached).collect(),
            names: stored.into_iter().chain(file.url.controller.as_deref()).map(str::to_owned).collect(),
        }
    }

    /// The live SAAS of `model` that seem to be from this controller. A controller's name is local to whoever
    /// consumed, so the name of an offering model counts too, unless the records have ruled those models out.
    fn saas_in(&self, model: &str, saas: &Model, stored: &Stored) -> Vec<String> {
        let is_from_here = |url: &OfferUrl| {
            url.controller.as_ref().is_some_and(|name| self.names.contains(name))
                || *stored == Stored::NoAnswer && self.models.iter().any(|(name, _)| *name == model_of(url))
        };
        let found = saas.live_offers().filter(|(_, url)| is_from_here(url));
        found.map(|(name, _)| format!("{name} in {model}")).collect()
    }
}

fn model_of(url: &OfferUrl) -> String {
    format!("{}/{}", canonical_user(url.owner.as_deref().unwrap_or_default()), url.model)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::consume::outcome::tests::model;

    #[test]
    fn the_offers_own_model_decides_and_otherwise_any_other_ca_does() {
        let new_ca = || rcgen::generate_simple_self_signed(["ca".to_owned()]).unwrap().cert.pem();
        let (ours, theirs) = (new_ca(), new_ca());
        let record = |ca: &str| json!({"addresses": ["10.0.0.1:17070"], "cacert": ca});
        let (same, other) = (record(&ours), record(&theirs));
        let error = |code| json!({"addresses": null, "cacert": "", "error": {"code": code}});
        let moves = || Stored::OtherCa("10.0.0.1:17070".into());
        for (records, expected) in [
            (json!([same, other]), Stored::SameCa),
            (json!([record(&format!("{ours}{theirs}").replace('\n', "\r\n"))]), Stored::SameCa),
            (json!([error("not found"), same]), Stored::SameCa),
            (json!([other, same]), moves()),
            (json!([record("")]), moves()),
            (json!([error("not found"), same, other]), moves()),
            (json!([error("not found"), error("not found")]), Stored::NotFound),
            (json!([error("unauthorized access")]), Stored::NoAnswer),
            (json!([]), Stored::NoAnswer),
        ] {
            let found = Stored::of(&Vec::deserialize(&records).unwrap(), &CaCert::from_pem(&ours).unwrap());
            assert_eq!(found, expected, "{records}");
        }
    }

    #[test]
    fn a_saas_is_the_offerers_by_its_name_and_without_records_by_its_model() {
        let uuid = "0de10de1-0000-4000-8000-000000000001".parse().unwrap();
        let offerer = Offerer { names: vec!["prod".into()], models: vec![("admin/db".into(), uuid)] };
        let saas = model(&[
            "logs prod:admin/cos.loki active",
            "ended prod:admin/db.old terminated",
            "renamed east:admin@local/db.redis active",
            "unrelated east:admin/web.site active",
        ]);
        assert_eq!(offerer.saas_in("m", &saas, &Stored::NotFound), ["logs in m"]);
        assert_eq!(offerer.saas_in("m", &saas, &Stored::NoAnswer), ["logs in m", "renamed in m"]);
    }
}
