//! The facades that logged-in users call, including those of a consuming controller.

use serde_json::{Value, json};

use super::bakery::Bakery;
use super::session::{Request, each};
use super::{Offer, State, World};
use crate::sim::{Fault, items, text};

pub(super) fn answer(state: &State, world: &World, user: &str, request: &Request) -> Result<Value, Fault> {
    let (params, version) = (&request.params, request.version);
    match (request.facade.as_str(), request.method.as_str()) {
        ("ApplicationOffers", "GetConsumeDetails") => {
            let urls = if version >= 3 { &params["offer-urls"] } else { params };
            let user = match text(&params["user-tag"]).strip_prefix("user-") {
                Some(_) if user != "admin" => return Err(Fault::denied()),
                other => other.unwrap_or(user),
            };
            let bakery_version = urls["bakery-version"].as_u64().unwrap_or(0);
            each(&urls["offer-urls"], |url| {
                consume_details(state, world, text(url), user, bakery_version, version)
            })
        }
        ("ApplicationOffers", "ApplicationOffers") => each(&params["offer-urls"], |url| {
            let offer = visible_offer(world, text(url), user)?;
            Ok(json!({"result": listing(state, world, offer, user, version)}))
        }),
        ("ApplicationOffers", "FindApplicationOffers" | "ListApplicationOffers") => {
            let filters = items(&params["Filters"]);
            let wanted =
                |offer: &Offer| filters.is_empty() || filters.iter().any(|filter| matches(offer, filter));
            let offers = world.offers.iter().filter(|offer| offer.admits(user) && wanted(offer));
            Ok(
                json!({"results": offers.map(|offer| listing(state, world, offer, user, version)).collect::<Value>()}),
            )
        }
        ("Controller", "ControllerConfig") => Ok(json!({"config": controller_config(state, world)})),
        ("ModelManager", "ListModels") => {
            let (owner_key, owner) =
                if version >= 11 { ("qualifier", "admin") } else { ("owner-tag", "user-admin") };
            let models = world.models.iter().map(|model| {
                json!({"model": {"name": model.name, "uuid": model.uuid, "type": "iaas", owner_key: owner}})
            });
            Ok(json!({"user-models": models.collect::<Value>()}))
        }
        ("Spaces", "ListSpaces") if user != "admin" => Err(Fault::denied()),
        ("Spaces", "ListSpaces") => Ok(json!({"results": spaces(world)})),
        ("Application", "Consume") => each(&params["args"], |item| consume(state, item)),
        ("Client", "FullStatus") => {
            let books = state.books.lock();
            let saas = books.saas.iter().map(|(name, item)| {
                (name, json!({"offer-url": item["offer-url"], "offer-name": item["offer-name"]}))
            });
            Ok(json!({"remote-applications": saas.collect::<Value>()}))
        }
        _ => Err(request.unknown()),
    }
}

pub(super) fn consume_details(
    state: &State,
    world: &World,
    url: &str,
    user: &str,
    bakery_version: u64,
    facade_version: u64,
) -> Result<Value, Fault> {
    let offer = visible_offer(world, url, user)?;
    Ok(json!({
        "offer": details(world, offer, user, facade_version),
        "macaroon": Bakery::new(&state.identity, world).issue(offer, user, None, bakery_version),
        "external-controller": {
            "controller-tag": format!("controller-{}", state.identity.uuid),
            "controller-alias": "",
            "addrs": world.addresses.concat(),
            "ca-cert": state.identity.ca_pem,
        },
    }))
}

fn visible_offer<'a>(world: &'a World, url: &str, user: &str) -> Result<&'a Offer, Fault> {
    let url = if url.contains('/') { url.to_owned() } else { format!("{user}/{url}") };
    Some(world.offer_at(&url)?)
        .filter(|offer| offer.admits(user))
        .ok_or_else(|| Fault::not_found("application offer"))
}

fn matches(offer: &Offer, filter: &Value) -> bool {
    let model = text(&filter["model-name"]);
    (model.is_empty() || offer.url.starts_with(&format!("admin/{model}.")))
        && offer.name.contains(text(&filter["offer-name"]).trim_matches(['^', '$']))
}

fn details(world: &World, offer: &Offer, user: &str, facade_version: u64) -> Value {
    let endpoint = |name| json!({"name": name, "role": "provider", "interface": "pgsql", "limit": 0});
    let mut details = json!({
        "source-model-tag": format!("model-{}", offer.model_uuid),
        "offer-uuid": offer.uuid,
        "offer-url": offer.url,
        "offer-name": offer.name,
        "application-description": "A simulated database",
        "endpoints": offer.endpoints.iter().map(endpoint).collect::<Value>(),
        "users": [{"user": user, "display-name": "", "access": if user == "admin" { "admin" } else { "consume" }}],
    });
    if let Some(space) = world.spaces.first().filter(|_| facade_version <= 4) {
        details["spaces"] = spaces(world);
        details["bindings"] = offer.endpoints.iter().map(|name| (name, space.name.as_str())).collect();
    }
    details
}

/// Administrators also see who is connected, and from where.
fn listing(state: &State, world: &World, offer: &Offer, user: &str, facade_version: u64) -> Value {
    let mut listing = details(world, offer, user, facade_version);
    if user == "admin" {
        let books = state.books.lock();
        let joined = books.relations.values().filter(|joined| joined.offer_uuid == offer.uuid);
        listing["application-name"] = offer.name.as_str().into();
        listing["connections"] = joined
            .map(|joined| json!({"username": joined.user, "ingress-subnets": joined.ingress}))
            .collect();
    }
    listing
}

fn spaces(world: &World) -> Value {
    let subnets = |cidrs: &[String]| cidrs.iter().map(|cidr| json!({"cidr": cidr})).collect::<Value>();
    world.spaces.iter().map(|space| json!({"name": space.name, "subnets": subnets(&space.cidrs)})).collect()
}

fn controller_config(state: &State, world: &World) -> Value {
    let mut config =
        json!({"controller-uuid": state.identity.uuid, "ca-cert": state.identity.ca_pem, "api-port": 17070});
    for (key, value) in [
        ("juju-ha-space", &world.ha_space),
        ("juju-mgmt-space", &world.management_space),
        ("public-dns-address", &world.public_dns_address),
    ] {
        if let Some(value) = value {
            config[key] = value.as_str().into();
        }
    }
    config
}

/// The controller's record is overwritten first, and an existing SAAS keeps its macaroon.
fn consume(state: &State, item: &Value) -> Result<Value, Fault> {
    let mut books = state.books.lock();
    let controller = &item["external-controller"];
    if items(&controller["addrs"]).is_empty() {
        return Err(Fault::new("not valid", "empty controller api addresses not valid"));
    }
    books.external_controllers.insert(text(&controller["controller-tag"]).to_owned(), controller.clone());
    let alias = Some(text(&item["application-alias"])).filter(|alias| !alias.is_empty());
    let name = alias.unwrap_or(text(&item["offer-name"]));
    let saas = books.saas.entry(name.to_owned()).or_insert_with(|| item.clone());
    if saas["source-model-tag"] != item["source-model-tag"] {
        return Err(Fault::new("already exists", format!("saas application called {name:?} already exists")));
    }
    Ok(json!({}))
}
