//! What the tests share: a folder to run commands in, a gateway process, and a whole scene around one.

mod connect_proxy;
mod dns;
mod folder;
mod gateway;
pub mod raw;
pub mod usage;

use std::time::{Duration, Instant};

pub use cmr_gateway::internal::sim::*;
pub use connect_proxy::ConnectProxy;
pub use dns::{Dns, Outage};
pub use folder::{Folder, Output};
pub use gateway::Gateway;
use serde_json::{Value, json};

/// The offer of [`World::example`].
pub const OFFER_URL: &str = "admin/db.pg";

/// A gateway in front of one two-node controller, `prod`, and a consumer that can reach only the gateway.
pub struct Scene {
    pub offerer: Offerer,
    pub gateway: Gateway,
    pub consumer: Consumer,
}

impl Scene {
    /// `extra` continues the controller's table, and may go on to other tables.
    pub async fn start(extra: &str) -> Self {
        let offerer = offerer(2);
        let gateway = Gateway::start(&controller("prod", &offerer, extra)).await;
        Self { consumer: gateway.consumer(), offerer, gateway }
    }

    pub fn offer(&self) -> Offer {
        self.offerer.world().offers.remove(0)
    }

    /// Runs `grant` for alice, and returns the offer file.
    pub async fn grant(&self) -> Value {
        self.gateway.folder.grant("prod", OFFER_URL, &[]).await
    }

    /// Grants, consumes and relates, and returns once data has gone both ways.
    pub async fn relate(&self) -> (Saas, Relation) {
        relate(&self.offerer, &self.consumer, &self.grant().await).await
    }

    /// An anonymous login to the offering model, through the gateway.
    pub async fn connect(&self) -> Connection {
        self.gateway.remote("prod").anonymous(Some(&self.offer().model_uuid)).await.unwrap()
    }

    /// Asks for the offer's status with this macaroon, on a new connection, discharging if need be.
    pub async fn watch_offer(&self, macaroon: &Value) -> Result<Value, Fault> {
        let item = json!({"offer-uuid": self.offer().uuid, "macaroons": [macaroon], "bakery-version": 3});
        self.connect().await.call_renewing("WatchOfferStatus", item).await
    }

    /// [`Self::watch_offer`] must be refused, in the form that `juju status` shows: a challenge with no macaroon.
    pub async fn assert_watch_refused(&self, macaroon: &Value) {
        let Fault { code, message, info } = self.watch_offer(macaroon).await.unwrap_err();
        assert_eq!((&*code, info), (Fault::DISCHARGE_REQUIRED, Value::Null), "{message}");
        assert!(message.starts_with("cmr-gateway: "), "{message}");
    }
}

/// A controller whose nodes also list a private address and a cluster-internal name, which no gateway dials.
pub fn offerer(nodes: usize) -> Offerer {
    let offerer = Offerer::start(nodes).unwrap();
    offerer.edit(|world| {
        for (index, node) in world.addresses.iter_mut().enumerate() {
            node.push(format!("10.10.0.{}:17070", index + 1));
            node.push("controller-service.controller-prod.svc.cluster.local:17070".into());
        }
    });
    offerer
}

/// A controller's table, advertised as `<name>.test:17070`. It listens on `127.0.0.1:0`, which all such tables
/// share, unless `extra` starts with its own `listen` or `links`.
pub fn controller(name: &str, offerer: &Offerer, extra: &str) -> String {
    let addresses: Vec<_> = offerer.addresses().iter().map(ToString::to_string).collect();
    controller_at(name, offerer, &addresses, extra)
}

/// [`controller`], with other `addresses` than those of its nodes.
pub fn controller_at(name: &str, offerer: &Offerer, addresses: &[String], extra: &str) -> String {
    let has_entrance = extra.starts_with("listen") || extra.starts_with("links");
    let listen = if has_entrance { "" } else { "listen = \"127.0.0.1:0\"\n" };
    format!(
        "[controllers.{name}]\nuuid = {:?}\naddresses = {addresses:?}\nca_cert = {:?}\n\
         advertise = [\"{name}.test:17070\"]\n{listen}{extra}\n",
        offerer.uuid(),
        offerer.ca_pem(),
    )
}

pub fn consumer(routes: &Routes) -> Consumer {
    Consumer::new(routes.clone(), Duration::from_millis(100))
}

/// Consumes and relates, and returns once data has gone both ways.
pub async fn relate(offerer: &Offerer, consumer: &Consumer, details: &Value) -> (Saas, Relation) {
    let saas = consumer.consume(details).unwrap();
    let relation = saas.relate(Data::of_unit_at("192.168.0.7"));
    let joined = eventually("the relation", || (relation.view().joins > 0).then_some(())).await;
    joined.unwrap_or_else(|error| panic!("{error}: {:?}", saas.status()));
    exchange(offerer, &relation, "first").await;
    (saas, relation)
}

/// Writes `word` on both sides, and waits until each has the other's.
pub async fn exchange(offerer: &Offerer, relation: &Relation, word: &str) {
    offerer.edit(|world| world.offers.iter_mut().for_each(|offer| offer.data.set("word", word)));
    relation.edit(|data| data.set("word", word));
    until("the offerer's data", || relation.view().data.get("word") == Some(word)).await;
    let arrived = |joined: &Joined| joined.data.get("word") == Some(word);
    until("the consumer's data", || offerer.history().relations.get(relation.token()).is_some_and(arrived))
        .await;
}

pub async fn until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, || condition().then_some(())).await.unwrap();
}

/// [`eventually`] for a probe that itself has to wait.
pub async fn poll<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(found) = probe().await {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

#[track_caller]
pub fn assert_unharmed(consumer: &Consumer) {
    let Counts { suspensions, terminations, losses, .. } = consumer.counts();
    assert_eq!((suspensions, terminations, losses), (0, 0, 0), "suspensions, terminations and losses");
}

/// The JWT that a gateway has put into a macaroon.
pub fn grant_in(macaroon: &Value) -> Option<String> {
    let declared = Macaroon::declared(&[Macaroon::from_json(macaroon)?]);
    declared.into_iter().find(|(key, _)| key.starts_with("cmr-gateway-")).map(|(_, token)| token)
}
