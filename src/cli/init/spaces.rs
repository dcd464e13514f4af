//! Asking a controller which of its networks consumers' traffic must stay out of.

use std::collections::BTreeMap;

use anyhow::Context;
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::json;

use crate::cli::login::{Account, CONTROLLER, Results};
use crate::juju::client::Facade;
use crate::juju::store::Store;
use crate::net::{Host, HostPort, Networks};

const SPACES: Facade = Facade { name: "Spaces", versions: &[6] };
const SETTINGS: [&str; 2] = ["juju-ha-space", "juju-mgmt-space"];

pub struct ReservedSpace {
    pub name: String,
    /// The controller's settings that name it.
    pub settings: Vec<&'static str>,
    pub cidrs: Networks,
    /// The operator lets the gateway dial it all the same.
    pub allowed: bool,
}

impl ReservedSpace {
    pub fn forbids(&self, address: &HostPort) -> bool {
        !self.allowed && matches!(address.host, Host::Ip(ip) if self.cidrs.contains(ip))
    }
}

/// The HA and management spaces, if the controller has any.
pub async fn reserved(account: &Account, store: &Store) -> anyhow::Result<Vec<ReservedSpace>> {
    let reply: Settings = account.log_in().await?.call(CONTROLLER, "ControllerConfig", json!({})).await?;
    let mut named = BTreeMap::<&str, Vec<_>>::new();
    for setting in SETTINGS {
        if let Some(space) = reply.config[setting].as_str().filter(|space| !space.is_empty()) {
            named.entry(space).or_default().push(setting);
        }
    }
    if named.is_empty() {
        return Ok(Vec::new());
    }
    let listed = list(account, store).await.context(
        "cannot read the controller's HA and management spaces, which takes access to its model \
         admin/controller; log in as a superuser, or write the controller's table by hand",
    )?;
    let describe = |(name, settings): (&str, _)| {
        let subnets =
            listed.iter().filter(|space| space.name == name).flat_map(|space| space.subnets.iter().flatten());
        let cidrs = Networks(subnets.map(|subnet| subnet.cidr.trunc()).collect());
        ReservedSpace { name: name.into(), settings, cidrs, allowed: false }
    };
    Ok(named.into_iter().map(describe).collect())
}

async fn list(account: &Account, store: &Store) -> anyhow::Result<Vec<Space>> {
    let mut session = account.log_in_to_model(store, "admin", "controller").await?;
    session.call(SPACES, "ListSpaces", json!({})).await.map(Results::all)
}

#[derive(Deserialize)]
struct Settings {
    config: serde_json::Value,
}

#[derive(Deserialize)]
struct Space {
    name: String,
    subnets: Option<Vec<Subnet>>,
}

#[derive(Deserialize)]
struct Subnet {
    cidr: IpNet,
}
