//! One RPC connection: login and dispatch.

use std::collections::HashMap;

use futures_util::stream::FuturesUnordered;
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;

use super::bakery::Bakery;
use super::rpc::{Request, RpcConnection, changes};
use super::world::servers;
use super::{Origin, State, World, relations, users};
use crate::sim::{ANONYMOUS, Fault, items, text};

const ANONYMOUS_ON_CONTROLLER: &[&str] = &["CrossController", "NotifyWatcher"];
const ANONYMOUS_ON_MODEL: &[&str] = &[
    "CrossModelRelations",
    "CrossModelSecrets",
    "NotifyWatcher",
    "OfferStatusWatcher",
    "RelationStatusWatcher",
    "RemoteRelationWatcher",
    "SecretsRevisionWatcher",
    "StringsWatcher",
];
const USERS_ON_CONTROLLER: &[&str] = &["ApplicationOffers", "Controller", "ModelManager", "Pinger"];
const USERS_ON_MODEL: &[&str] = &["Application", "Client", "Pinger", "Spaces"];

pub(super) async fn serve<S>(state: &State, origin: Origin, mut socket: WebSocketStream<S>)
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let mut session =
        RpcConnection { state, origin, user_tag: None, watchers: HashMap::new(), watchers_made: 0 };
    let mut waiting = FuturesUnordered::new();
    let mut departure = std::pin::pin!(model_leaves(state, session.origin.model_uuid().map(str::to_owned)));
    loop {
        let (number, outcome) = tokio::select! {
            Some(event) = waiting.next() => event,
            () = &mut departure, if session.user_tag.is_some() => return,
            message = socket.next() => {
                let bytes = match message {
                    Some(Ok(message @ (Message::Text(_) | Message::Binary(_)))) => message.into_data(),
                    Some(Ok(_)) => continue,
                    _ => return,
                };
                let Some(request) = session.receive(&bytes) else { return };
                match session.watchers.get(&request.id) {
                    Some(watcher) if request.method == "Next" && request.facade == watcher.facade => {
                        waiting.push(watcher.clone().next(request.number, state.world.subscribe()));
                        continue;
                    }
                    _ => (request.number, session.answer(&request)),
                }
            }
        };
        let reply = match outcome {
            Ok(response) => json!({"request-id": number, "response": response}),
            Err(fault) => fault.into_reply(number),
        };
        if socket.send(Message::text(format!("{reply}\n"))).await.is_err() {
            return;
        }
    }
}

/// Juju closes a model's connections when it is removed, as it is at the end of a migration.
async fn model_leaves(state: &State, uuid: Option<String>) {
    let Some(uuid) = uuid else { return std::future::pending().await };
    let is_here = |world: &World| world.models.iter().any(|it| it.uuid == uuid && it.migrated_to.is_none());
    drop(state.world.subscribe().wait_for(|world| !is_here(world)).await);
}

impl RpcConnection<'_> {
    /// Records a message, even one that is malformed and so ends the connection.
    fn receive(&self, bytes: &[u8]) -> Option<Request> {
        let request = serde_json::from_slice::<Request>(bytes).ok();
        let name = request.as_ref().map(|request| format!("{}.{}", request.facade, request.method));
        self.state.history.lock().record(
            &self.origin,
            name.unwrap_or_default(),
            &String::from_utf8_lossy(bytes),
        );
        request
    }

    fn answer(&mut self, request: &Request) -> Result<Value, Fault> {
        let state = self.state;
        let world = &*state.world.borrow();
        if let Some(uuid) = self.origin.model_uuid()
            && !world.models.iter().any(|model| model.uuid == uuid)
        {
            return Err(Fault::new("model not found", format!("unknown model: {uuid:?}")));
        }
        let facade = request.facade.as_str();
        let exists = match self.user_tag {
            None => facade == "Admin",
            Some(_) => facade == "Pinger" || self.facades().any(|known| known == facade),
        };
        if !exists || !world.release.versions(facade).contains(&request.version) {
            return Err(request.unknown());
        }
        match (facade, request.method.as_str()) {
            ("Admin", "Login") => self.login(world, &request.params),
            ("Pinger", "Ping") => Ok(json!({})),
            ("CrossController", "ControllerInfo") => Ok(
                json!({"results": [{"addresses": world.client_addresses(), "cacert": state.identity.ca_pem}]}),
            ),
            ("CrossController", "WatchControllerInfo") => {
                let mut addresses = changes(|world| json!(world.client_addresses()));
                let source = Box::new(move |world: &World| addresses(world).map(|_| json!({})));
                Ok(
                    json!({"results": [{"NotifyWatcherId": self.watch("NotifyWatcher", world, source)["watcher-id"]}]}),
                )
            }
            ("CrossModelRelations" | "CrossModelSecrets", _) => relations::answer(self, world, request),
            (_, "Next" | "Stop") => {
                let watcher = self.watchers.get(&request.id).filter(|watcher| watcher.facade == facade);
                watcher.ok_or_else(|| Fault::new(Fault::NOT_FOUND, "unknown watcher id"))?.stop.cancel();
                self.watchers.remove(&request.id);
                Ok(json!({}))
            }
            _ => users::answer(state, world, self.user().unwrap_or_default(), request),
        }
    }

    fn login(&mut self, world: &World, params: &Value) -> Result<Value, Fault> {
        let (tag, password) = (text(&params["auth-tag"]), text(&params["credentials"]));
        if tag != ANONYMOUS || !items(&params["macaroons"]).is_empty() {
            let refused = || Fault::new(Fault::UNAUTHORIZED, "invalid entity name or password");
            let user = tag.strip_prefix("user-").ok_or_else(refused)?;
            let known_password = world.users.get(user).ok_or_else(refused)?;
            let bakery = Bakery::new(&self.state.identity, world);
            if password.is_empty() && !bakery.logs_in(&params["macaroons"], user) {
                let version = params["bakery-version"].as_u64().unwrap_or(0);
                return Ok(bakery.login_challenge(user, &self.origin.host, version));
            }
            if !password.is_empty() && password != known_password {
                return Err(refused());
            }
        }
        let model = world.models.iter().find(|model| Some(model.uuid.as_str()) == self.origin.model_uuid());
        if let Some(target) = model.and_then(|model| model.migrated_to.as_ref()) {
            let info = json!({
                "servers": servers(std::slice::from_ref(&target.addresses)),
                "ca-cert": target.ca_pem,
                "controller-tag": format!("controller-{}", target.controller_uuid),
                "controller-alias": "",
            });
            return Err(Fault { info, ..Fault::new(Fault::REDIRECT, "model has moved") });
        }

        self.user_tag = Some(tag.to_owned());
        let facades = self.facades().map(|name| (name, world.release.versions(name)));
        let facades = facades.filter(|(_, versions)| !versions.is_empty());
        let mut result = json!({
            "servers": servers(&world.addresses),
            "controller-tag": format!("controller-{}", self.state.identity.uuid),
            "server-version": world.release.version(),
            "facades": facades.map(|(name, versions)| json!({"name": name, "versions": versions})).collect::<Value>(),
        });
        if let Some(model) = model {
            result["model-tag"] = format!("model-{}", model.uuid).into();
        }
        if let Some(user) = self.user() {
            let access = if user == "admin" { "superuser" } else { "login" };
            result["user-info"] =
                json!({"identity": tag, "display-name": "", "controller-access": access, "model-access": ""});
        }
        Ok(result)
    }

    fn user(&self) -> Option<&str> {
        self.user_tag.as_deref().filter(|tag| *tag != ANONYMOUS)?.strip_prefix("user-")
    }

    fn facades(&self) -> impl Iterator<Item = &'static str> {
        let (for_all, for_users) = match self.origin.model_uuid() {
            None => (ANONYMOUS_ON_CONTROLLER, USERS_ON_CONTROLLER),
            Some(_) => (ANONYMOUS_ON_MODEL, USERS_ON_MODEL),
        };
        for_all.iter().chain(if self.user().is_some() { for_users } else { &[] }).copied()
    }
}
