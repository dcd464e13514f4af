//! Starts, stops and edits the controller's nodes.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::state::{History, Joined, State};
use super::{Offer, World, bakery, http, users};
use crate::sim::{Fault, Port, SERVER_NAME, Server, crypto, new_uuid};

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

#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub uuid: String,
    pub ca_pem: String,
    pub leaf_pem: String,
    pub leaf_key_pem: String,
    pub(super) root_key: String,
}

impl Identity {
    pub fn generate() -> anyhow::Result<Self> {
        let mut ca = CertificateParams::default();
        ca.distinguished_name.push(DnType::CommonName, "juju-ca");
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        ca.key_usages = vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::KeyCertSign];
        let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;

        // Like Juju's leaf, it has these names and no usages.
        let names = ["localhost", SERVER_NAME, "juju-mongodb", "anything"].map(String::from);
        let key = KeyPair::generate()?;
        let leaf = CertificateParams::new(names)?.signed_by(&key, &ca)?;
        Ok(Self {
            uuid: new_uuid(),
            ca_pem: ca.pem(),
            leaf_pem: leaf.pem(),
            leaf_key_pem: key.serialize_pem(),
            root_key: new_uuid(),
        })
    }

    pub fn acceptor(&self) -> anyhow::Result<TlsAcceptor> {
        let chain = [&self.leaf_pem, &self.ca_pem].map(|pem| CertificateDer::from_pem_slice(pem.as_bytes()));
        let config = rustls::ServerConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                chain.into_iter().collect::<Result<_, _>>()?,
                PrivateKeyDer::from_pem_slice(self.leaf_key_pem.as_bytes())?,
            )?;
        Ok(Arc::new(config).into())
    }
}
