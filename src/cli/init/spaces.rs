//! Asking a controller for its subnets, and which of them consumers' traffic must stay out of.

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

/// The HA and management spaces, if the controller has any, and all its subnets, if this user may read them.
pub async fn read(account: &Account, store: &Store) -> anyhow::Result<(Vec<ReservedSpace>, Vec<IpNet>)> {
    let reply: Settings = account.log_in().await?.call(CONTROLLER, "ControllerConfig", json!({})).await?;
    let mut named = BTreeMap::<&str, Vec<_>>::new();
    for setting in SETTINGS {
        if let Some(space) = reply.config[setting].as_str().filter(|space| !space.is_empty()) {
            named.entry(space).or_default().push(setting);
        }
    }
    let listed = match list(account, store).await {
        Err(_) if named.is_empty() => Vec::new(),
        listed => listed.context(
            "cannot read the controller's HA and management spaces, which takes access to its model \
             admin/controller; log in as a superuser, or write the controller's table by hand",
        )?,
    };
    let describe = |(name, settings): (&str, _)| {
        let cidrs = listed.iter().filter(|space| space.name == name).flat_map(Space::cidrs).collect();
        ReservedSpace { name: name.into(), settings, cidrs: Networks(cidrs), allowed: false }
    };
    Ok((named.into_iter().map(describe).collect(), listed.iter().flat_map(Space::cidrs).collect()))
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

impl Space {
    fn cidrs(&self) -> impl Iterator<Item = IpNet> {
        self.subnets.iter().flatten().map(|subnet| subnet.cidr.trunc())
    }
}

#[derive(Deserialize)]
struct Subnet {
    cidr: IpNet,
}
