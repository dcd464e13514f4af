//! What the controller does when it plays a consuming one: `Application.Consume`, and the SAAS in its status.

use serde_json::{Value, json};

use super::{History, Release};
use crate::sim::{Fault, items, text};

/// The offering controller's record is overwritten first, even if the rest fails.
pub(super) fn add(history: &mut History, release: Release, item: &Value) -> Result<Value, Fault> {
    let controller = &item["external-controller"];
    if items(&controller["addrs"]).is_empty() {
        return Err(Fault::new("not valid", "empty controller api addresses not valid"));
    }
    history.external_controllers.insert(text(&controller["controller-tag"]).to_owned(), controller.clone());

    let alias = Some(text(&item["application-alias"])).filter(|alias| !alias.is_empty());
    let name = alias.unwrap_or(text(&item["offer-name"]));
    // In 4.0 this succeeds and makes nothing, whatever name the offer has in the model.
    if release == Release::V4_0 && history.saas.values().any(|saas| saas["offer-uuid"] == item["offer-uuid"])
    {
        return Ok(json!({}));
    }
    let Some(saas) = history.saas.get_mut(name) else {
        history.saas.insert(name.to_owned(), item.clone());
        return Ok(json!({}));
    };
    if release == Release::V4_0 || saas["source-model-tag"] != item["source-model-tag"] {
        return Err(Fault::new("already exists", format!("saas application called {name:?} already exists")));
    }
    if release == Release::V3_6 && history.terminated_saas.remove(name) {
        saas.clone_from(item);
    } else {
        // The macaroon, the offer's UUID and its URL all stay as they were.
        saas["endpoints"] = merge_endpoints(items(&saas["endpoints"]), items(&item["endpoints"]))?.into();
    }
    Ok(json!({}))
}

fn merge_endpoints(stored: &[Value], offered: &[Value]) -> Result<Vec<Value>, Fault> {
    let mut merged = stored.to_vec();
    for endpoint in offered {
        match stored.iter().find(|known| known["name"] == endpoint["name"]) {
            None => merged.push(endpoint.clone()),
            Some(known) if known == endpoint => {}
            Some(_) => {
                return Err(Fault::uncoded(format!("conflicting endpoint {}", text(&endpoint["name"]))));
            }
        }
    }
    Ok(merged)
}

/// `Client.FullStatus`, which has no offer UUIDs.
pub(super) fn status(history: &History, release: Release) -> Value {
    let saas = history.saas.iter().map(|(name, item)| {
        let offer_name = if release == Release::V4_0 { name } else { text(&item["offer-name"]) };
        let status = if history.terminated_saas.contains(name) { "terminated" } else { "active" };
        (
            name,
            json!({"offer-url": item["offer-url"], "offer-name": offer_name, "status": {"status": status}}),
        )
    });
    json!({"remote-applications": saas.collect::<Value>()})
}
