//! The facades that consuming controllers call on a model.

use serde_json::{Value, json};

use super::bakery::Bakery;
use super::rpc::{Request, RpcConnection, changes, each};
use super::{Joined, Offer, Release, World};
use crate::sim::{Data, Fault, strings, text};

type Method = fn(&mut Item) -> Result<Value, Fault>;

pub(super) fn answer(session: &mut RpcConnection, world: &World, request: &Request) -> Result<Value, Fault> {
    let (array, method): (_, Method) = match (request.facade.as_str(), request.method.as_str()) {
        ("CrossModelRelations", "WatchOfferStatus") => ("args", watch_offer),
        ("CrossModelRelations", "RegisterRemoteRelations") => ("relations", register),
        ("CrossModelRelations", "WatchRelationsSuspendedStatus") => ("args", watch_suspension),
        ("CrossModelRelations", "WatchRelationChanges") => ("args", watch_data),
        ("CrossModelRelations", "PublishRelationChanges") => ("changes", publish_data),
        ("CrossModelRelations", "WatchConsumedSecretsChanges") if world.release != Release::V2_9 => {
            ("relations", watch_secrets)
        }
        ("CrossModelRelations", "PublishIngressNetworkChanges") => ("changes", publish_ingress),
        ("CrossModelRelations", "WatchEgressAddressesForRelations") => ("args", watch_egress),
        ("CrossModelSecrets", "GetSecretAccessScope") => ("relations", secret_scope),
        ("CrossModelSecrets", "GetSecretContentInfo") => ("relations", secret_content),
        _ => return Err(request.unknown()),
    };
    each(&request.params[array], |json| method(&mut Item { session, world, json }))
}

/// One item of a bulk call.
struct Item<'a, 's> {
    session: &'a mut RpcConnection<'s>,
    world: &'a World,
    json: &'a Value,
}

struct Related<'a> {
    token: String,
    key: String,
    offer: &'a Offer,
}

impl<'a> Item<'a, '_> {
    fn field(&self, name: &str) -> &'a str {
        text(&self.json[name])
    }

    fn offer(&self, uuid: &str) -> Result<&'a Offer, Fault> {
        let in_this_model = |offer: &&Offer| self.session.origin.model_uuid() == Some(&offer.model_uuid);
        self.world.offer(uuid).ok().filter(in_this_model).ok_or_else(|| Fault::not_found("offer"))
    }

    fn relation(&self, token: &str) -> Result<Related<'a>, Fault> {
        let history = self.session.state.history.lock();
        let joined = history.relations.get(token).ok_or_else(|| Fault::not_found("relation"))?;
        Ok(Related {
            token: token.to_owned(),
            key: joined.key.clone(),
            offer: self.offer(&joined.offer_uuid)?,
        })
    }

    /// The secrets calls name the consuming application instead.
    fn relation_of_application(&self) -> Result<Related<'a>, Fault> {
        let history = self.session.state.history.lock();
        let application = self.field("application-token");
        let found = history.relations.iter().find(|(_, joined)| joined.application_token == application);
        let token = found.map(|(token, _)| token.clone()).unwrap_or_default();
        drop(history);
        self.relation(&token)
    }

    fn bakery(&self) -> Bakery<'_> {
        Bakery::new(&self.session.state.identity, self.world)
    }

    fn judge(&self, offer: &Offer, relation_key: Option<&str>) -> Result<String, Fault> {
        self.bakery().judge(self.json, offer, relation_key, &self.session.origin.host)
    }

    fn authorised_relation(&self) -> Result<Related<'a>, Fault> {
        let relation = self.relation(self.field("relation-token"))?;
        self.judge(relation.offer, Some(&relation.key))?;
        Ok(relation)
    }

    fn update(&self, change: impl FnOnce(&mut Joined)) -> Result<Value, Fault> {
        let token = self.authorised_relation()?.token;
        self.session.state.history.lock().relations.entry(token).and_modify(change);
        Ok(json!({}))
    }

    /// Watches a view of an offer, which gets `None` once the offer is removed.
    fn watch(
        &mut self,
        facade: &'static str,
        offer: &Offer,
        view: impl Fn(Option<&Offer>) -> Value + Send + 'static,
    ) -> Result<Value, Fault> {
        let uuid = offer.uuid.clone();
        Ok(self.session.watch(facade, self.world, changes(move |world| view(world.offer(&uuid).ok()))))
    }
}

fn watch_offer(item: &mut Item) -> Result<Value, Fault> {
    let offer = item.offer(item.field("offer-uuid"))?;
    item.judge(offer, None)?;
    let name = if item.world.release == Release::V4_0 { &offer.uuid } else { &offer.name }.clone();
    item.watch("OfferStatusWatcher", offer, move |offer| {
        let status = offer.map_or("terminated", |offer| &offer.status);
        json!([{"offer-name": name, "status": {"status": status, "info": "", "since": null}}])
    })
}

fn register(item: &mut Item) -> Result<Value, Fault> {
    let offer = item.offer(item.field("offer-uuid"))?;
    let user = item.judge(offer, None)?;
    let (endpoint, application) = (item.field("local-endpoint-name"), item.field("application-token"));
    if !offer.endpoints.iter().any(|known| known == endpoint) {
        return Err(Fault::not_found("relation endpoint"));
    }
    let remote_endpoint = text(&item.json["remote-endpoint"]["name"]);
    let key = format!("remote-{}:{remote_endpoint} {}:{endpoint}", application.replace('-', ""), offer.name);
    let macaroon =
        item.bakery().issue(offer, &user, Some(&key), item.json["bakery-version"].as_u64().unwrap_or(0));
    let joined = Joined {
        offer_uuid: offer.uuid.clone(),
        user,
        key,
        application_token: application.to_owned(),
        ..Joined::default()
    };
    item.session
        .state
        .history
        .lock()
        .relations
        .entry(item.field("relation-token").to_owned())
        .or_insert(joined);
    // Misnamed in Juju too: this is the offered application's token.
    Ok(json!({"result": {"relation-token": item.world.uuid_for(&offer.uuid), "macaroon": macaroon}}))
}

fn watch_suspension(item: &mut Item) -> Result<Value, Fault> {
    let Related { token, key, offer } = item.authorised_relation()?;
    item.watch("RelationStatusWatcher", offer, move |offer| {
        let suspended = offer.is_some_and(|offer| offer.suspended.contains(&token));
        let life = if offer.is_some() { "alive" } else { "dying" };
        json!([{"key": key, "life": life, "suspended": suspended, "suspended-reason": ""}])
    })
}

fn watch_data(item: &mut Item) -> Result<Value, Fault> {
    let Related { token, offer, .. } = item.authorised_relation()?;
    let (uuid, application) = (offer.uuid.clone(), item.world.uuid_for(&offer.uuid));
    let mut reported: Option<Data> = None;
    let source = move |world: &World| {
        let data = &world.offer(&uuid).ok()?.data;
        (reported.as_ref() != Some(data)).then(|| {
            let known = reported.replace(data.clone()).unwrap_or_default();
            json!({"watcher-id": "", "changes": data.event_since(&known, &token, &application)})
        })
    };
    Ok(item.session.watch("RemoteRelationWatcher", item.world, Box::new(source)))
}

fn publish_data(item: &mut Item) -> Result<Value, Fault> {
    // 4.0 takes changes for a relation that it does not know, and looks at no macaroon.
    if item.world.release == Release::V4_0 && item.relation(item.field("relation-token")).is_err() {
        return Ok(json!({}));
    }
    item.update(|joined| joined.data.apply(item.json))
}

fn publish_ingress(item: &mut Item) -> Result<Value, Fault> {
    let required = item.json["ingress-required"] == true;
    let networks = if required { strings(&item.json["networks"]) } else { Vec::new() };
    let token = item.authorised_relation()?.token;
    let is_stored = |joined: &Joined| networks.iter().any(|network| joined.ingress.contains(network));
    if item.world.release == Release::V4_0
        && item.session.state.history.lock().relations.get(&token).is_some_and(is_stored)
    {
        return Err(Fault::uncoded("inserting relation network ingress: UNIQUE constraint failed"));
    }
    item.update(|joined| joined.ingress = networks)
}

fn watch_egress(item: &mut Item) -> Result<Value, Fault> {
    let offer = item.authorised_relation()?.offer;
    item.watch("StringsWatcher", offer, |offer| json!(offer.map(|offer| &offer.egress)))
}

fn watch_secrets(item: &mut Item) -> Result<Value, Fault> {
    // Early 3.x consumers send no relation token.
    let offer = match item.field("relation-token") {
        "" => item.relation_of_application()?.offer,
        token => item.relation(token)?.offer,
    };
    item.judge(offer, None)?;
    item.watch("SecretsRevisionWatcher", offer, |offer| {
        let secrets = offer.into_iter().flat_map(|offer| &offer.secrets);
        secrets.map(|(uri, secret)| json!({"uri": uri, "revision": secret.revision})).collect()
    })
}

fn secret_scope(item: &mut Item) -> Result<Value, Fault> {
    let relation = item.relation_of_application()?;
    let (Offer { secrets, external_secrets, .. }, uri) = (relation.offer, item.field("uri"));
    if !secrets.contains_key(uri) && !external_secrets.contains_key(uri) {
        return Err(Fault::not_found("secret"));
    }
    Ok(json!({"result": relation.token}))
}

fn secret_content(item: &mut Item) -> Result<Value, Fault> {
    let relation = item.relation_of_application()?;
    if let Some(secret) = relation.offer.external_secrets.get(item.field("uri")) {
        item.judge(relation.offer, Some(&relation.key))?;
        let Offer { url, model_uuid, .. } = relation.offer;
        let model_name = url.split(['/', '.']).nth(1);
        return Ok(json!({
            "content": {"value-ref": {"backend-id": "external", "revision-id": secret.revision_id}},
            "latest-revision": 1,
            "backend-config": {"model-uuid": model_uuid, "model-name": model_name, "draining": false, "config": secret.config},
        }));
    }
    let secret = relation.offer.secrets.get(item.field("uri")).ok_or_else(|| Fault::not_found("secret"))?;
    item.judge(relation.offer, Some(&relation.key))?;
    Ok(match &secret.vault {
        None => json!({"content": {"data": secret.data}, "latest-revision": secret.revision}),
        Some(endpoint) => json!({
            "content": {"value-ref": {"backend-id": "vault", "revision-id": secret.revision.to_string()}},
            "latest-revision": secret.revision,
            "backend-config": {"config": {"type": "vault", "params": {"endpoint": endpoint, "token": "vault-token"}}},
        }),
    })
}
