//! An offering controller: several nodes that serve one state.

mod bakery;
mod consume;
mod http;
mod identity;
mod relations;
mod session;
mod users;
mod world;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

pub use self::identity::Identity;
pub use self::world::{Model, Offer, Redirect, Release, Secret, Space, World};
use super::{Data, Fault, Port, Server};

const CALLS_KEPT: usize = 2000;
const CALL_TEXT_KEPT: usize = 16 << 10;

/// Dropping it stops every node.
pub struct Offerer {
    state: Arc<State>,
    acceptor: TlsAcceptor,
    nodes: Vec<Node>,
}

struct Node {
    port: Port,
    server: Mutex<Option<Server>>,
}

struct State {
    identity: Identity,
    /// Watchers wake for changes to this alone, so consumers' writes cost them nothing.
    world: watch::Sender<World>,
    history: Mutex<History>,
}

/// What callers have done to the controller.
#[derive(Default)]
pub struct History {
    /// By relation token.
    pub relations: BTreeMap<String, Joined>,
    /// The latest calls and plain HTTP requests, oldest first.
    pub calls: VecDeque<Call>,
    pub discharges: u64,
    pub refused_discharges: u64,
    /// The requests that [`World::holds_relation_discharges`] has kept waiting.
    pub held_discharges: u64,
    /// The connections that have carried a plain HTTP request.
    pub http_connections: u64,
    /// When it plays a consuming controller: the `Application.Consume` item that made each SAAS.
    pub saas: BTreeMap<String, Value>,
    /// The names in `saas` whose offer has been removed.
    pub terminated_saas: BTreeSet<String>,
    /// Likewise: the latest `external-controller` given for each controller tag.
    pub external_controllers: BTreeMap<String, Value>,
}

/// A relation as the offerer knows it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Joined {
    pub offer_uuid: String,
    pub user: String,
    pub key: String,
    pub application_token: String,
    pub data: Data,
    pub ingress: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub node: usize,
    pub host: String,
    pub path: String,
    /// `Facade.Method`, or the HTTP method of a plain request.
    pub name: String,
    /// The message as it arrived, cut short if it was long.
    pub text: String,
}

impl Offerer {
    /// A new controller on loopback with [`World::example`], listing the addresses of its nodes.
    pub fn start(nodes: usize) -> anyhow::Result<Self> {
        let identity = Identity::generate()?;
        let world = World::example(&identity.uuid);
        Self::start_with(identity, world, BTreeMap::new(), &vec![Port::ANY_ON_LOOPBACK; nodes])
    }

    /// One node for each address. A world with no addresses gets those. `relations` are from an earlier run.
    pub fn start_with(
        identity: Identity,
        mut world: World,
        relations: BTreeMap<String, Joined>,
        listen: &[SocketAddr],
    ) -> anyhow::Result<Self> {
        let mut nodes = Vec::new();
        for &address in listen {
            let port =
                Port::reserve(address).map_err(|error| anyhow::anyhow!("cannot bind {address}: {error}"))?;
            nodes.push(Node { port, server: Mutex::new(None) });
        }
        if world.addresses.is_empty() {
            world.addresses = nodes.iter().map(|node| vec![node.port.address().to_string()]).collect();
        }
        let acceptor = identity.acceptor()?;
        let history = Mutex::new(History { relations, ..History::default() });
        let state = Arc::new(State { identity, world: watch::Sender::new(world), history });
        let offerer = Self { state, acceptor, nodes };
        (0..listen.len()).try_for_each(|node| offerer.start_node(node))?;
        Ok(offerer)
    }

    /// Listens again on the node's old port.
    pub fn start_node(&self, node: usize) -> io::Result<()> {
        let (state, acceptor) = (self.state.clone(), self.acceptor.clone());
        let serve = move |stream| http::serve(state.clone(), acceptor.clone(), node, stream);
        *self.nodes[node].server.lock() = Some(Server::start(self.address(node), serve)?);
        Ok(())
    }

    /// Drops the node's connections and refuses new ones.
    pub async fn stop_node(&self, node: usize) {
        let server = self.nodes[node].server.lock().take();
        if let Some(server) = server {
            server.stop().await;
        }
    }

    pub fn address(&self, node: usize) -> SocketAddr {
        self.nodes[node].port.address()
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.nodes.iter().map(|node| node.port.address()).collect()
    }

    pub fn uuid(&self) -> &str {
        &self.state.identity.uuid
    }

    pub fn ca_pem(&self) -> &str {
        &self.state.identity.ca_pem
    }

    pub fn world(&self) -> World {
        self.state.world.borrow().clone()
    }

    /// Changes the controller. Watchers report what changed.
    pub fn edit(&self, change: impl FnOnce(&mut World)) {
        self.state.world.send_modify(change);
    }

    pub fn edit_offer(&self, name: &str, change: impl FnMut(&mut Offer)) {
        self.edit(|world| world.offers.iter_mut().filter(|offer| offer.name == name).for_each(change));
    }

    /// Moves the controller's clock past the end of every relation and offer macaroon minted so far.
    pub fn expire_macaroons(&self) {
        self.edit(|world| world.clock_ahead += world.macaroon_lifetime + Duration::from_secs(1));
    }

    /// The controller waits while this is held.
    pub fn history(&self) -> MutexGuard<'_, History> {
        self.state.history.lock()
    }

    /// What `GetConsumeDetails` tells `user` with no gateway in between.
    pub fn consume_details(&self, url: &str, user: &str) -> Result<Value, Fault> {
        let world = self.state.world.borrow();
        Ok(users::consume_details(&self.state, &world, users::visible_offer(&world, url, user)?, user, 3, 5))
    }

    /// The macaroon array in the cookie that `juju login` leaves in the client store.
    pub fn login_cookie(&self, user: &str) -> Value {
        bakery::Bakery::new(&self.state.identity, &self.state.world.borrow()).login_cookie(user)
    }
}

impl History {
    pub fn calls_named(&self, name: &str) -> Vec<Call> {
        self.calls.iter().filter(|call| call.name == name).cloned().collect()
    }

    fn record(&mut self, origin: &Origin, name: String, text: &str) {
        if self.calls.len() == CALLS_KEPT {
            self.calls.pop_front();
        }
        let text = text[..text.floor_char_boundary(CALL_TEXT_KEPT)].to_owned();
        self.calls.push_back(Call {
            node: origin.node,
            host: origin.host.clone(),
            path: origin.path.clone(),
            name,
            text,
        });
    }
}

/// Where a request came in.
struct Origin {
    node: usize,
    host: String,
    path: String,
}
