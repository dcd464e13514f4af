//! One relation on the consumer: its worker's calls, and those of the firewaller and the secrets manager.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::Connection;
use super::state::Consumed;
use crate::sim::{Data, Fault, Release, items, new_uuid, strings, text};

#[derive(Clone)]
pub struct Relation(Arc<Inner>);

struct Inner {
    offer: Arc<Consumed>,
    token: String,
    application_token: String,
    /// Replaced at each registration.
    macaroon: Mutex<Value>,
    /// In 4.0 a suspension by the consumer itself never heals.
    is_abandoned: AtomicBool,
    own: watch::Sender<Data>,
    view: watch::Sender<RelationView>,
}

/// What the consumer has learned from the offerer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RelationView {
    pub data: Data,
    /// The latest revision of each secret's URI.
    pub secrets: BTreeMap<String, u64>,
    pub suspended: bool,
    /// How many times its data has been watched, which is once for each connection.
    pub joins: u64,
}

impl Relation {
    pub(super) fn new(offer: Arc<Consumed>, data: Data) -> Self {
        Self(Arc::new(Inner {
            offer,
            token: new_uuid(),
            application_token: new_uuid(),
            macaroon: Mutex::default(),
            is_abandoned: AtomicBool::new(false),
            own: watch::Sender::new(data),
            view: watch::Sender::default(),
        }))
    }

    pub fn token(&self) -> &str {
        &self.0.token
    }

    pub fn application_token(&self) -> &str {
        &self.0.application_token
    }

    /// The stored relation macaroon, which is null until the first registration.
    pub fn macaroon(&self) -> Value {
        self.0.macaroon.lock().clone()
    }

    /// Changes this side's data. The worker publishes it when it can.
    pub fn edit(&self, change: impl FnOnce(&mut Data)) {
        self.0.own.send_modify(change);
    }

    pub fn view(&self) -> RelationView {
        self.0.view.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<RelationView> {
        self.0.view.subscribe()
    }

    /// The firewaller's call for a requirer, on a connection of its own.
    pub async fn publish_ingress(&self, networks: &[&str]) -> Result<(), Fault> {
        let mut item = self.item();
        item["networks"] = json!(networks);
        item["ingress-required"] = (!networks.is_empty()).into();
        self.call(&self.connect().await?, "PublishIngressNetworkChanges", item).await.map(drop)
    }

    /// The firewaller's call for a provider. It names no bakery version, so its challenge is a V1 macaroon.
    pub async fn read_egress(&self) -> Result<Vec<String>, Fault> {
        let item = json!({"relation-token": self.token(), "macaroons": [self.macaroon()]});
        let first = self.call(&self.connect().await?, "WatchEgressAddressesForRelations", item).await?;
        Ok(strings(&first["changes"]))
    }

    /// The two calls of a unit's `secret-get`, on a connection of their own.
    pub async fn read_secret(&self, uri: &str) -> Result<Value, Fault> {
        let connection = self.connect().await?;
        let mut item = json!({"application-token": self.application_token(), "unit-id": 0, "uri": uri});
        let params = json!({"relations": [item]});
        if connection.call_one("CrossModelSecrets", "GetSecretAccessScope", params).await?["result"]
            != self.token()
        {
            return Err(Fault::uncoded("the secret belongs to another relation"));
        }
        item["source-controller-uuid"] = self.0.offer.consumer.model_uuid.as_str().into();
        item["macaroons"] = json!([self.macaroon()]);
        item["bakery-version"] = 3.into();
        item["refresh"] = true.into();
        self.call(&connection, "GetSecretContentInfo", item).await
    }

    /// Runs until an error that should restart the whole worker, or one that ends this relation's part.
    pub(super) async fn run(self, connection: &Connection) -> Result<(), Fault> {
        if self.0.is_abandoned.load(Ordering::Relaxed) {
            return Ok(());
        }
        let outcome = async {
            let offerers_token = self.register(connection).await?;
            let status = self.watch(connection, "WatchRelationsSuspendedStatus").await?;
            let data = self.watch(connection, "WatchRelationChanges").await?;
            self.0.view.send_modify(|view| view.joins += 1);
            tokio::try_join!(
                self.follow(connection, "RelationStatusWatcher", status, |changes| self
                    .status_changed(changes)),
                self.follow(connection, "RemoteRelationWatcher", data, |event| {
                    self.0.view.send_modify(|view| view.data.apply(event));
                }),
                self.follow_secrets(connection, &offerers_token),
                self.publish(connection),
            )
        };
        self.lose_on(&[Fault::NOT_FOUND], outcome.await.map(drop))
    }

    /// In 4.0 each of these watchers is a worker of its own, which restarts alone.
    async fn watch(&self, connection: &Connection, method: &str) -> Result<Value, Fault> {
        let offer = &self.0.offer;
        loop {
            match self.call(connection, method, self.item()).await {
                Err(fault) if offer.is_v4() && fault.code == Fault::DISCHARGE_REQUIRED => {
                    tokio::time::sleep(offer.consumer.restart_delay / 5).await;
                }
                outcome => return outcome,
            }
        }
    }

    /// Returns the offerer's token for its application.
    async fn register(&self, connection: &Connection) -> Result<String, Fault> {
        let offer = &self.0.offer;
        let item = json!({
            "application-token": self.application_token(),
            "relation-token": self.token(),
            "source-model-tag": format!("model-{}", offer.consumer.model_uuid),
            "remote-endpoint": {"name": "db", "role": "requirer", "interface": "pgsql", "limit": 0},
            "offer-uuid": offer.uuid,
            "local-endpoint-name": offer.endpoint,
            "consume-version": 1,
            "macaroons": [offer.macaroon],
            "bakery-version": 3,
        });
        let registered = self.call(connection, "RegisterRemoteRelations", item).await?;
        *self.0.macaroon.lock() = registered["result"]["macaroon"].clone();
        Ok(text(&registered["result"]["relation-token"]).to_owned())
    }

    async fn publish(&self, connection: &Connection) -> Result<(), Fault> {
        let (mut own, mut published) = (self.0.own.subscribe(), Data::default());
        loop {
            let current = own.borrow_and_update().clone();
            let mut event = current.event_since(&published, self.token(), self.application_token());
            event["macaroons"] = json!([self.macaroon()]);
            event["bakery-version"] = 3.into();
            let outcome = self.call(connection, "PublishRelationChanges", event).await;
            self.lose_on(&[Fault::NOT_FOUND, "cannot enter scope"], outcome.map(drop))?;
            published = current;
            own.changed().await.map_err(Fault::uncoded)?;
        }
    }

    async fn follow_secrets(&self, connection: &Connection, offerers_token: &str) -> Result<(), Fault> {
        if self.0.offer.consumer.release == Release::V2_9 {
            return Ok(());
        }
        let mut item = self.item();
        item["application-token"] =
            if self.0.offer.is_v4() { offerers_token } else { self.application_token() }.into();
        item["macaroons"] = json!([self.0.offer.macaroon]);
        let first = match self.call(connection, "WatchConsumedSecretsChanges", item).await {
            Err(fault) if [Fault::NOT_FOUND, Fault::NOT_IMPLEMENTED].contains(&&*fault.code) => return Ok(()),
            first => first?,
        };
        let revised = |changes: &Value| {
            for change in items(changes) {
                let (uri, revision) =
                    (text(&change["uri"]).to_owned(), change["revision"].as_u64().unwrap_or(0));
                self.0.view.send_modify(|view| _ = view.secrets.insert(uri, revision));
            }
        };
        self.follow(connection, "SecretsRevisionWatcher", first, revised).await
    }

    async fn follow(
        &self,
        connection: &Connection,
        facade: &str,
        first: Value,
        changed: impl Fn(&Value),
    ) -> Result<(), Fault> {
        changed(&first["changes"]);
        loop {
            match connection.next(facade, &first["watcher-id"]).await {
                Ok(event) => changed(&event["changes"]),
                Err(fault) => return self.lose_on(&[Fault::NOT_FOUND], Err(fault)),
            }
        }
    }

    fn status_changed(&self, changes: &Value) {
        for change in items(changes) {
            self.set_suspended(change["suspended"] == true);
            if matches!(text(&change["life"]), "dying" | "dead") {
                self.0.offer.consumer.counts.lock().terminations += 1;
            }
        }
    }

    fn set_suspended(&self, suspended: bool) {
        let changed = self
            .0
            .view
            .send_if_modified(|view| std::mem::replace(&mut view.suspended, suspended) != suspended);
        self.0.offer.consumer.counts.lock().suspensions += u64::from(changed && suspended);
    }

    /// Juju takes these codes to mean that the relation is gone, and drops what it was doing without a word.
    fn lose_on(&self, codes: &[&str], outcome: Result<(), Fault>) -> Result<(), Fault> {
        match outcome {
            Err(fault) if codes.contains(&fault.code.as_str()) => {
                self.0.offer.consumer.counts.lock().losses += 1;
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn item(&self) -> Value {
        json!({"relation-token": self.token(), "macaroons": [self.macaroon()], "bakery-version": 3})
    }

    async fn connect(&self) -> Result<Connection, Fault> {
        self.0.offer.controller()?.anonymous(Some(&self.0.offer.model_uuid)).await
    }

    async fn call(&self, connection: &Connection, method: &str, item: Value) -> Result<Value, Fault> {
        let offer = &self.0.offer;
        let outcome = offer.call(connection, method, item).await;
        let suspends = match method {
            "WatchRelationsSuspendedStatus" | "WatchRelationChanges" => !offer.is_v4(),
            "WatchConsumedSecretsChanges" => offer.is_v4(),
            // Here only a second challenge has the code.
            "PublishRelationChanges" => true,
            _ => false,
        };
        if suspends && outcome.as_ref().is_err_and(|fault| fault.code == Fault::DISCHARGE_REQUIRED) {
            self.0.is_abandoned.store(offer.is_v4(), Ordering::Relaxed);
            self.set_suspended(true);
        }
        outcome
    }
}
