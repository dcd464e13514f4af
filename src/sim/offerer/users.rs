//! The facades that logged-in users call.

use serde_json::{Value, json};

use super::bakery::Bakery;
use super::rpc::{Request, each};
use super::{Offer, Release, State, World, consume};
use crate::sim::{Fault, items, text};

pub(super) fn answer(state: &State, world: &World, user: &str, request: &Request) -> Result<Value, Fault> {
    let (params, version) = (&request.params, request.version);
    match (request.facade.as_str(), request.method.as_str()) {
        ("ApplicationOffers", "GetConsumeDetails") => {
            let urls = if version >= 3 { &params["offer-urls"] } else { params };
            let named = text(&params["user-tag"]).strip_prefix("user-");
            if named.is_some() && user != "admin" {
                return Err(Fault::denied());
            }
            let bakery_version = urls["bakery-version"].as_u64().unwrap_or(0);
            each(&urls["offer-urls"], |url| {
                let offer = visible_offer(world, text(url), user)?;
                // That a named user may not consume shows only at the first discharge.
                let may_read = |user: &str| offer.admits(user) || offer.readers.contains(user);
                if world.release != Release::V4_0 && !named.is_none_or(may_read) {
                    return Err(Fault::not_found("application offer"));
                }
                Ok(consume_details(state, world, offer, named.unwrap_or(user), bakery_version, version))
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
        ("ModelManager", "ListModelSummaries") => {
            let models = world.models.iter().map(|model| {
                json!({"result": {"name": model.name, "uuid": model.uuid, "type": "iaas", "owner-tag": "user-admin"}})
            });
            Ok(json!({"results": models.collect::<Value>()}))
        }
        ("Spaces", "ListSpaces") if user != "admin" => Err(Fault::denied()),
        ("Spaces", "ListSpaces") => Ok(json!({"results": spaces(world)})),
        ("Application", "Consume") => {
            each(&params["args"], |item| consume::add(&mut state.history.lock(), world.release, item))
        }
        ("Client", "FullStatus") => Ok(consume::status(&state.history.lock(), world.release)),
        _ => Err(request.unknown()),
    }
}

pub(super) fn consume_details(
    state: &State,
    world: &World,
    offer: &Offer,
    user: &str,
    bakery_version: u64,
    facade_version: u64,
) -> Value {
    let mut described = details(world, offer, user, facade_version);
    if let Some(fields) = described.as_object_mut().filter(|_| world.release == Release::V4_0) {
        fields.remove("users");
        fields.insert("application-description".into(), "".into());
    }
    json!({
        "offer": described,
        "macaroon": Bakery::new(&state.identity, world).issue(offer, user, None, bakery_version),
        "external-controller": {
            "controller-tag": format!("controller-{}", state.identity.uuid),
            "controller-alias": "",
            "addrs": world.addresses.concat(),
            "ca-cert": state.identity.ca_pem,
        },
    })
}

pub(super) fn visible_offer<'a>(world: &'a World, url: &str, user: &str) -> Result<&'a Offer, Fault> {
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
        let history = state.history.lock();
        let joined = history.relations.values().filter(|joined| joined.offer_uuid == offer.uuid);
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
