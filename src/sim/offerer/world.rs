//! Everything about a controller that its operator or its charms decide.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde_json::{Value, json};

use crate::sim::macaroon::sign;
use crate::sim::{Data, Fault};

#[derive(Clone, Debug)]
pub struct World {
    controller_uuid: String,
    pub release: Release,
    /// For each node, every `host:port` that it lists. The controller itself never dials them.
    pub addresses: Vec<Vec<String>>,
    pub public_dns_address: Option<String>,
    pub spaces: Vec<Space>,
    pub ha_space: Option<String>,
    pub management_space: Option<String>,
    /// Passwords by user. `admin` is the superuser.
    pub users: BTreeMap<String, String>,
    pub models: Vec<Model>,
    pub offers: Vec<Offer>,
    pub macaroon_lifetime: Duration,
    /// Registration hands out expired macaroons, so that the calls which can suspend a relation are challenged.
    pub expires_relation_macaroons: bool,
    /// While this is set, discharge requests for relations get no answer.
    pub holds_relation_discharges: bool,
    /// The next discharge requests for offers get HTTP 500 with these messages, the last first.
    pub discharge_errors: Vec<String>,
    /// How long a kept-alive HTTP connection may wait for its next request.
    pub idle_connection_timeout: Duration,
    /// Lets macaroons expire without anyone waiting.
    pub clock_ahead: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Release {
    #[value(name = "2.9")]
    V2_9,
    #[value(name = "3.6")]
    V3_6,
    #[value(name = "4.0")]
    V4_0,
}

#[derive(Clone, Debug)]
pub struct Space {
    pub name: String,
    pub cidrs: Vec<String>,
}

/// Every model belongs to `admin`.
#[derive(Clone, Debug)]
pub struct Model {
    pub name: String,
    pub uuid: String,
    pub migrated_to: Option<Redirect>,
}

#[derive(Clone, Debug)]
pub struct Redirect {
    pub controller_uuid: String,
    pub addresses: Vec<String>,
    pub ca_pem: String,
}

#[derive(Clone, Debug)]
pub struct Offer {
    pub name: String,
    pub uuid: String,
    pub model_uuid: String,
    pub url: String,
    pub endpoints: Vec<String>,
    /// Users besides `admin` who may consume it. The discharger refuses all others.
    pub consumers: BTreeSet<String>,
    /// Users who may only read it.
    pub readers: BTreeSet<String>,
    pub status: String,
    pub data: Data,
    pub egress: Vec<String>,
    /// By URI.
    pub secrets: BTreeMap<String, Secret>,
    /// By URI: the secrets whose values a backend holds.
    pub external_secrets: BTreeMap<String, ExternalSecret>,
    /// Relation tokens.
    pub suspended: BTreeSet<String>,
}

#[derive(Clone, Debug, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct ExternalSecret {
    pub revision_id: String,
    /// The backend's `type` and `params`, passed as they are.
    pub config: serde_json::Value,
}

#[derive(Clone, Debug)]
pub struct Secret {
    pub revision: u64,
    /// Juju keeps values in base64; these are passed as they are.
    pub data: BTreeMap<String, String>,
    /// The URL of the Vault that holds it, if the controller does not.
    pub vault: Option<String>,
}

impl World {
    /// The user `admin` and the model `controller`.
    pub fn empty(controller_uuid: &str) -> Self {
        let mut world = Self {
            controller_uuid: controller_uuid.to_owned(),
            release: Release::V3_6,
            addresses: Vec::new(),
            public_dns_address: None,
            spaces: Vec::new(),
            ha_space: None,
            management_space: None,
            users: BTreeMap::new(),
            models: Vec::new(),
            offers: Vec::new(),
            macaroon_lifetime: Duration::from_secs(180),
            expires_relation_macaroons: false,
            holds_relation_discharges: false,
            discharge_errors: Vec::new(),
            idle_connection_timeout: Duration::from_secs(30),
            clock_ahead: Duration::ZERO,
        };
        world.add_user("admin");
        world.add_model("controller");
        world
    }

    /// Adds the offer `admin/db.pg`, which `alice` may consume and `bob` may not.
    pub fn example(controller_uuid: &str) -> Self {
        let mut world = Self::empty(controller_uuid);
        world.add_user("alice");
        world.add_user("bob");
        world.add_offer("db", "pg");
        world
    }

    /// The password is `<name>-password`.
    pub fn add_user(&mut self, name: &str) {
        self.users.insert(name.to_owned(), format!("{name}-password"));
    }

    /// Returns the UUID of the model, which may have existed.
    pub fn add_model(&mut self, name: &str) -> String {
        let uuid = self.uuid_for(name);
        if !self.models.iter().any(|model| model.uuid == uuid) {
            self.models.push(Model { name: name.to_owned(), uuid: uuid.clone(), migrated_to: None });
        }
        uuid
    }

    /// An offer with the endpoint `db` and one unit, which `alice` may consume.
    pub fn add_offer(&mut self, model: &str, name: &str) -> &mut Offer {
        let url = format!("admin/{model}.{name}");
        let mut data = Data::of_unit_at("10.0.0.20");
        data.set("endpoints", "10.0.0.20:5432");
        let offer = Offer {
            name: name.to_owned(),
            uuid: self.uuid_for(&url),
            model_uuid: self.add_model(model),
            url,
            endpoints: vec!["db".to_owned()],
            consumers: ["alice".to_owned()].into(),
            readers: BTreeSet::new(),
            status: "active".to_owned(),
            data,
            egress: vec!["10.0.0.20/32".to_owned()],
            secrets: BTreeMap::new(),
            external_secrets: BTreeMap::new(),
            suspended: BTreeSet::new(),
        };
        self.offers.push_mut(offer)
    }

    /// The same on every start, so that a configuration file can name an offer.
    pub(super) fn uuid_for(&self, name: &str) -> String {
        let digest = sign(self.controller_uuid.as_bytes(), name.as_bytes());
        uuid::Builder::from_random_bytes(std::array::from_fn(|index| digest[index])).into_uuid().to_string()
    }

    pub(super) fn offer(&self, uuid: &str) -> Result<&Offer, Fault> {
        self.offers.iter().find(|offer| offer.uuid == uuid).ok_or_else(|| Fault::not_found("offer"))
    }

    pub(super) fn offer_at(&self, url: &str) -> Result<&Offer, Fault> {
        self.offers.iter().find(|offer| offer.url == url).ok_or_else(|| Fault::not_found("application offer"))
    }

    /// What `ControllerInfo` reports.
    pub(super) fn client_addresses(&self) -> Vec<String> {
        self.public_dns_address.iter().chain(self.addresses.iter().flatten()).cloned().collect()
    }
}

impl Offer {
    pub(super) fn admits(&self, user: &str) -> bool {
        user == "admin" || self.consumers.contains(user)
    }
}

impl Release {
    pub(super) fn version(self) -> &'static str {
        match self {
            Self::V2_9 => "2.9.52",
            Self::V3_6 => "3.6.28",
            Self::V4_0 => "4.0.15",
        }
    }

    /// The versions of a facade that this release serves.
    pub(super) fn versions(self, facade: &str) -> &'static [u64] {
        let by_release: [&[u64]; 3] = match facade {
            "Admin" => [&[3]; 3],
            "Application" => [&[14, 15], &[15, 16, 17, 18, 19, 20, 21, 22], &[19, 20, 21, 22]],
            "ApplicationOffers" => [&[1, 2, 3, 4], &[4, 5], &[5, 6]],
            "Client" => [&[5], &[6, 7, 8], &[8]],
            "Controller" => [&[9, 10, 11], &[11, 12], &[12, 13, 14]],
            "CrossModelRelations" => [&[1, 2], &[2, 3], &[3]],
            "CrossModelSecrets" => [&[], &[1, 2], &[1, 2]],
            "ModelManager" => [&[9], &[9, 10], &[10, 11]],
            "SecretsRevisionWatcher" => [&[], &[1], &[1]],
            "Spaces" => [&[6]; 3],
            _ => [&[1]; 3],
        };
        by_release[self as usize]
    }
}

/// Addresses in the form of Login's `servers`.
pub(super) fn servers(nodes: &[Vec<String>]) -> Value {
    nodes.iter().map(|node| node.iter().map(|address| server(address)).collect::<Value>()).collect()
}

fn server(address: &str) -> Value {
    let Ok(socket) = address.parse::<SocketAddr>() else {
        let (name, port) = address.rsplit_once(':').unwrap_or((address, "17070"));
        let scope = if name.ends_with(".cluster.local") { "local-cloud" } else { "" };
        return json!({"value": name, "type": "hostname", "scope": scope, "port": port.parse().unwrap_or(0)});
    };
    let scope = match socket.ip() {
        ip if ip.is_loopback() => "local-machine",
        IpAddr::V4(ip) if ip.is_private() => "local-cloud",
        IpAddr::V6(ip) if ip.is_unique_local() => "local-cloud",
        IpAddr::V4(ip) if ip.is_link_local() => "link-local",
        IpAddr::V4(ip) if ip.octets()[0] >= 240 => "local-fan",
        _ => "public",
    };
    let kind = if socket.is_ipv4() { "ipv4" } else { "ipv6" };
    json!({"value": socket.ip(), "type": kind, "scope": scope, "port": socket.port()})
}
