//! What goes wrong. The sleeps here are how long an outage lasts, not waits for anything.

use std::time::Duration;

use fastrand::Rng;
use rustix::process::Signal;
use tokio::time::sleep;

use super::fleet::{Fleet, NODES, Role};
use crate::harness::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trouble {
    NodeKilled,
    ControllerKilled,
    NodeCutOff,
    ControllerCutOff,
    ConsumerCutOff,
    GatewayKilled,
    GatewayRestarted,
    HubKilled,
    HubRestarted,
    SiteKilled,
    SiteRestarted,
    Reloaded,
    DnsLost,
    ModelMigrated,
    ModelRemoved,
}

impl Trouble {
    pub const ALL: [Self; 15] = [
        Self::NodeKilled,
        Self::ControllerKilled,
        Self::NodeCutOff,
        Self::ControllerCutOff,
        Self::ConsumerCutOff,
        Self::GatewayKilled,
        Self::GatewayRestarted,
        Self::HubKilled,
        Self::HubRestarted,
        Self::SiteKilled,
        Self::SiteRestarted,
        Self::Reloaded,
        Self::DnsLost,
        Self::ModelMigrated,
        Self::ModelRemoved,
    ];

    /// Returns once it has been mended.
    pub async fn strike(self, fleet: &mut Fleet, random: &mut Rng) {
        let node = random.usize(..NODES);
        let (one, all) = (node..node + 1, 0..NODES);
        let brief = Duration::from_millis(random.u64(200..3_000));
        // Long enough for a gateway to give an address up for dead, and a first try at a discharge for lost.
        let long = Duration::from_millis(random.u64(10_500..13_000));
        let any = Duration::from_millis(random.u64(200..13_000));
        let outage = [Outage::Silent, Outage::ServerFailure][random.usize(..2)];
        let is_dns_lost = random.u8(..4) == 0 || self == Self::DnsLost;
        fleet.dns.set_outage(is_dns_lost.then_some(outage));

        match self {
            Self::NodeKilled => kill(fleet, one, brief).await,
            Self::ControllerKilled => kill(fleet, all, any).await,
            Self::NodeCutOff => cut_off(fleet, one, any).await,
            Self::ControllerCutOff => cut_off(fleet, all, long).await,
            Self::ConsumerCutOff => {
                fleet.front_cable.set_silent(true);
                last(fleet, brief).await;
                fleet.front_cable.set_silent(false);
            }
            Self::GatewayKilled => stop(fleet, Role::Spare, Signal::KILL, brief).await,
            Self::GatewayRestarted => stop(fleet, Role::Spare, Signal::TERM, brief).await,
            Self::HubKilled => stop(fleet, Role::Hub, Signal::KILL, brief).await,
            Self::HubRestarted => stop(fleet, Role::Hub, Signal::TERM, brief).await,
            Self::SiteKilled => stop(fleet, Role::Site, Signal::KILL, brief).await,
            Self::SiteRestarted => stop(fleet, Role::Site, Signal::TERM, brief).await,
            Self::Reloaded => {
                let id = uuid::Uuid::from_u128(random.u128(..));
                tokio::join!(reload(&fleet.veteran, id), reload(fleet.gateway(Role::Spare), id));
            }
            // Longer than the TTL.
            Self::DnsLost => last(fleet, brief + Duration::from_secs(1)).await,
            Self::ModelMigrated => fleet.migrate_model(),
            Self::ModelRemoved => fleet.remove_model().await,
        }
        fleet.dns.set_outage(None);
    }
}

async fn stop(fleet: &mut Fleet, role: Role, signal: Signal, outage: Duration) {
    fleet.stop(role, signal).await;
    last(fleet, outage).await;
    fleet.restart(role).await;
}

async fn kill(fleet: &mut Fleet, nodes: std::ops::Range<usize>, outage: Duration) {
    for node in nodes.clone() {
        fleet.offerer.stop_node(node).await;
    }
    last(fleet, outage).await;
    nodes.for_each(|node| fleet.offerer.start_node(node).unwrap());
}

async fn cut_off(fleet: &mut Fleet, nodes: std::ops::Range<usize>, outage: Duration) {
    fleet.node_cables[nodes.clone()].iter().for_each(|proxy| proxy.set_silent(true));
    last(fleet, outage).await;
    fleet.node_cables[nodes].iter().for_each(|proxy| proxy.set_silent(false));
}

/// Charms go on writing during an outage.
async fn last(fleet: &mut Fleet, outage: Duration) {
    fleet.edit();
    sleep(outage).await;
}

/// A file with a mistake, then one that revokes a grant which nobody holds.
async fn reload(gateway: &Gateway, id: uuid::Uuid) {
    gateway.folder.edit(|config| config["revoked_ids"] = toml_edit::value(true));
    gateway.reload().await.unwrap_err();
    let ids = toml_edit::Array::from_iter([id.to_string()]);
    gateway.folder.edit(|config| config["revoked_ids"] = toml_edit::value(ids));
    gateway.reload().await.unwrap();
}
