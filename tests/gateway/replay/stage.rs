//! A gateway with both of its peers in the test's hands, and what must hold for each message between them.

use std::time::Duration;

use base64::prelude::*;
use futures_util::{SinkExt, Stream, StreamExt};
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::{Error, Message};

use super::controller::{Scripted, Socket};
use super::recording::{Line, Recording, each_macaroon, grant_caveat, take_macaroons};
use crate::harness::raw::Raw;
use crate::harness::*;

pub struct Stage {
    pub gateway: Gateway,
    scripted: Scripted,
    consumer: Raw,
    /// `None` until a call needs it.
    controller: Option<Socket>,
    /// The consumer's Login and the controller's answer.
    login: [String; 2],
    host: String,
    /// The caveat that every new macaroon must get.
    grant: String,
    /// What no message to the consumer may contain.
    hidden: Vec<String>,
}

/// New keys for the controller whose `controller-tag` is in `json`.
pub fn identity(json: &Value) -> Identity {
    let mut identity = Identity::generate().unwrap();
    identity.uuid = json["controller-tag"].as_str().unwrap().replace("controller-", "");
    identity
}

impl Stage {
    /// Returns once a consumer's WebSocket to `model` has been accepted.
    pub async fn start(identity: &Identity, host: &str, model: &str, extra: &str) -> Self {
        let scripted = Scripted::start(identity);
        let address = scripted.server.address().to_string();
        let gateway = Gateway::start(&format!(
            "[controllers.prod]\nuuid = {:?}\naddresses = [{address:?}]\nca_cert = {:?}\n\
             advertise = [{host:?}]\nlisten = \"127.0.0.1:0\"\n{extra}\n",
            identity.uuid, identity.ca_pem,
        ))
        .await;
        gateway.await_route("/readyz/prod", 200).await;
        let remote = Remote::new(&gateway.routes, vec![host.into()], &gateway.folder.read("keys/ca.pem"));
        let (url, tls) = (format!("wss://{host}/model/{model}/api"), remote.unwrap().tls().await.unwrap());
        let consumer = Raw(tokio_tungstenite::client_async(url, tls).await.unwrap().0);
        let hidden = vec![address, identity.ca_pem.lines().nth(1).unwrap().to_owned()];
        Self {
            gateway,
            scripted,
            consumer,
            controller: None,
            login: Default::default(),
            host: host.into(),
            grant: String::new(),
            hidden,
        }
    }

    /// A stage for a recording, logged in, with a grant for its model, offer and user. Returns the rest to play.
    pub async fn granted(file: &str, extra: &str) -> (Self, Recording) {
        let mut recording = Recording::load(file);
        let (identity, declared) =
            (identity(recording.login()), Macaroon::declared(&[recording.stored_macaroon()]));
        let (model, user) = (&declared["source-model-uuid"], &declared["username"]);
        let mut stage = Self::start(&identity, recording.host(), model, extra).await;

        // `grant` asks a controller, so a simulated one stands in, under a configuration with the same keys.
        let mut world = World::example(&identity.uuid);
        world.add_user(user);
        let offer = &mut world.offers[0];
        (offer.uuid, offer.model_uuid) = (declared["offer-uuid"].clone(), model.clone());
        offer.consumers.insert(user.clone());
        let offerer = Offerer::start_with(identity, world, [].into(), &[Port::ANY_ON_LOOPBACK]).unwrap();
        let (folder, keys) = (Folder::empty(), stage.gateway.folder.path("keys"));
        folder.configure(&format!("keys_dir = {keys:?}\n{}", controller("prod", &offerer, "")));
        folder.write("password", "admin-password\n");
        let offer = format!("prod:{OFFER_URL}");
        let args =
            ["grant", &offer, "--output=-", "--user", user, "--login=admin", "--password-file=password"];
        let granted = Macaroon::from_json(&parse(&folder.succeed(&args).await)["macaroon"]).unwrap();

        recording.regrant(&granted);
        stage.grant = grant_caveat(&granted);
        let servers = recording.login()["servers"].as_array().unwrap();
        let addresses = servers.iter().flat_map(|node| node.as_array().unwrap());
        // In quotes, because a unit's address in relation data can begin like the controller's.
        stage.hidden.extend(addresses.map(|address| address["value"].to_string()));
        let login: Vec<_> = recording.lines.drain(..2).collect();
        let arrived = stage.log_in(&login[0], &login[1]).await;
        stage.assert_passed_on(&arrived, &login[1], login[1].id());
        (stage, recording)
    }

    /// The model is new to the gateway, which asks with a Login of its own. Returns what reaches the consumer.
    pub async fn log_in(&mut self, request: &Line, reply: &Line) -> String {
        self.login = [request.text.clone(), reply.text.clone()];
        self.consumer.0.send(Message::text(&request.text)).await.unwrap();
        let mut shared = soon("the shared Login", self.scripted.sockets.recv()).await.unwrap();
        let asked = parse(&next(&mut shared).await);
        assert_eq!(
            (&asked["request-id"], &asked["params"]["auth-tag"]),
            (&json!(reply.id()), &json!("user-jujuanonymous"))
        );
        shared.send(Message::text(&reply.text)).await.unwrap();
        self.arrival().await
    }

    /// Sends a request, and returns what reaches the controller. Before the first comes the consumer's own Login.
    pub async fn request(&mut self, line: &Line) -> String {
        self.consumer.0.send(Message::text(&line.text)).await.unwrap();
        let arrival = async {
            if self.controller.is_none() {
                let mut socket = soon("the dial", self.scripted.sockets.recv()).await.unwrap();
                assert_eq!(next(&mut socket).await, self.login[0]);
                socket.send(Message::text(&self.login[1])).await.unwrap();
                self.controller = Some(socket);
            }
            next(self.controller.as_mut().unwrap()).await
        };
        tokio::select! {
            arrived = arrival => arrived,
            answer = next(&mut self.consumer.0) => panic!("the gateway itself answered {}: {answer}", line.text),
        }
    }

    /// Sends a reply, and returns what reaches the consumer.
    async fn pass_back(&mut self, text: &str) -> String {
        self.controller().send(Message::text(text)).await.unwrap();
        self.arrival().await
    }

    fn controller(&mut self) -> &mut Socket {
        self.controller.as_mut().unwrap()
    }

    async fn arrival(&mut self) -> String {
        let arrived = next(&mut self.consumer.0).await;
        for hidden in &self.hidden {
            assert!(!arrived.contains(hidden), "{hidden} leaked in {arrived}");
        }
        arrived
    }

    /// Sends a reply, which must arrive under `id` with the grant on each macaroon and the gateway's address.
    /// One that has neither must arrive byte for byte.
    pub async fn reply(&mut self, line: &Line, id: u64) {
        let text = self.pass_back(&line.text).await;
        self.assert_passed_on(&text, line, id);
    }

    fn assert_passed_on(&self, text: &str, line: &Line, id: u64) {
        let (mut arrived, mut expected) = (parse(text), line.json.clone());
        expected["request-id"] = id.into();
        each_macaroon(&mut expected, |json| *json = self.stamped(json).to_json());
        each_macaroon(&mut arrived, |json| *json = Macaroon::from_json(json).unwrap().to_json());
        if let Some(servers) = expected.pointer_mut("/response/servers") {
            let server = &arrived["response"]["servers"][0][0];
            assert_eq!(format!("{}:{}", server["value"].as_str().unwrap(), server["port"]), self.host);
            *servers = json!([[server]]);
        }
        assert_eq!(arrived, expected);
        if expected == line.json && line.json["error"].is_null() {
            assert_eq!(text, line.text);
        }
    }

    /// Challenges `call`, serves the discharge that the consumer got for its `retry`, and gives that one's `answer`.
    pub async fn renew(&mut self, call: &Line, challenge: &Line, retry: &Line, answer: &Line) {
        self.controller().send(Message::text(&challenge.text)).await.unwrap();
        let asked = soon("a discharge request", self.scripted.discharges.recv()).await.unwrap();
        let wrapped = &challenge.challenge().unwrap()["bakery-macaroon"];
        let recorded = &retry.item().unwrap()["macaroons"][1];
        let bytes = |encoded: &str| BASE64_URL_SAFE_NO_PAD.decode(encoded).unwrap();
        let served = if let Some(sealed) = wrapped["cdata"].as_object() {
            let (id, caveat) = sealed.iter().next().unwrap();
            assert_eq!(bytes(&asked.form["id64"]), bytes(id));
            assert_eq!(bytes(&asked.form["caveat64"]), bytes(caveat.as_str().unwrap()));
            json!({"m": recorded, "v": 3, "ns": "std:"})
        } else {
            assert_eq!(bytes(&asked.form["id64"]), recorded["identifier"].as_str().unwrap().as_bytes());
            recorded.clone()
        };
        asked.answer.send(json!({"Macaroon": served})).unwrap();

        let repeated = next(self.controller()).await;
        let [primary, discharge] = &Self::assert_same_call(&repeated, call)[..] else { panic!("{repeated}") };
        assert_eq!(primary.to_json(), Macaroon::from_json(wrapped).unwrap().to_json());
        let mut bound = Macaroon::from_json(recorded).unwrap();
        bound.bind_to(primary);
        assert_eq!(discharge.to_json(), bound.to_json());

        let mut json = answer.json.clone();
        json["request-id"] = parse(&repeated)["request-id"].take();
        self.reply(&Line { is_request: false, text: format!("{json}\n"), json }, call.id()).await;
    }

    /// Compares all but the macaroons, which it returns.
    pub fn assert_same_call(arrived: &str, line: &Line) -> Vec<Macaroon> {
        let (mut arrived, mut expected) = (parse(arrived), line.json.clone());
        take_macaroons(&mut expected);
        let macaroons = take_macaroons(&mut arrived);
        assert_eq!(arrived, expected);
        macaroons
    }

    /// One more call shows that neither side has a message waiting.
    pub async fn finish(mut self) {
        let ping = raw::request(1000, "Pinger", 1, "Ping", json!({}));
        assert_eq!(
            self.request(&Line { is_request: true, json: parse(&ping), text: ping.clone() }).await,
            ping
        );
        let pong = r#"{"request-id":1000,"response":{}}"#;
        assert_eq!(self.pass_back(pong).await, pong);
        assert!(self.scripted.discharges.is_empty(), "a discharge that no challenge asked for");
        assert_eq!(self.gateway.logged("refused"), [] as [Value; 0]);
    }

    fn stamped(&self, json: &Value) -> Macaroon {
        let mut macaroon = Macaroon::from_json(json).unwrap();
        macaroon.add_condition(&self.grant);
        macaroon
    }
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

async fn next(socket: &mut (impl Stream<Item = Result<Message, Error>> + Unpin)) -> String {
    soon("a message", socket.next()).await.unwrap().unwrap().to_text().unwrap().to_owned()
}

async fn soon<T>(what: &str, work: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(Duration::from_secs(30), work).await;
    outcome.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}
