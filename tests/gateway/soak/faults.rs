//! What goes wrong. The sleeps here are how long an outage lasts, not waits for anything.

use std::time::Duration;

use fastrand::Rng;
use rustix::process::Signal;
use tokio::time::sleep;

use super::estate::{Estate, NODES, Role};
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
}

impl Trouble {
    pub const ALL: [Self; 13] = [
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
    ];

    /// Returns once it has been mended.
    pub async fn strike(self, estate: &mut Estate, random: &mut Rng) {
        let node = random.usize(..NODES);
        let (one, all) = (node..node + 1, 0..NODES);
        let brief = Duration::from_millis(random.u64(200..3_000));
        // Long enough for a gateway to give an address up for dead, and a first try at a discharge for lost.
        let long = Duration::from_millis(random.u64(10_500..13_000));
        let any = Duration::from_millis(random.u64(200..13_000));
        let outage = [Outage::Silent, Outage::ServerFailure][random.usize(..2)];
        let is_dns_lost = random.u8(..4) == 0 || self == Self::DnsLost;
        estate.dns.set_outage(is_dns_lost.then_some(outage));

        match self {
            Self::NodeKilled => kill(estate, one, brief).await,
            Self::ControllerKilled => kill(estate, all, any).await,
            Self::NodeCutOff => cut_off(estate, one, any).await,
            Self::ControllerCutOff => cut_off(estate, all, long).await,
            Self::ConsumerCutOff => {
                estate.front_cable.set_silent(true);
                last(estate, brief).await;
                estate.front_cable.set_silent(false);
            }
            Self::GatewayKilled => stop(estate, Role::Spare, Signal::KILL, brief).await,
            Self::GatewayRestarted => stop(estate, Role::Spare, Signal::TERM, brief).await,
            Self::HubKilled => stop(estate, Role::Hub, Signal::KILL, brief).await,
            Self::HubRestarted => stop(estate, Role::Hub, Signal::TERM, brief).await,
            Self::SiteKilled => stop(estate, Role::Site, Signal::KILL, brief).await,
            Self::SiteRestarted => stop(estate, Role::Site, Signal::TERM, brief).await,
            Self::Reloaded => {
                let id = uuid::Uuid::from_u128(random.u128(..));
                tokio::join!(reload(&estate.veteran, id), reload(estate.gateway(Role::Spare), id));
            }
            // Longer than the TTL.
            Self::DnsLost => last(estate, brief + Duration::from_secs(1)).await,
        }
        estate.dns.set_outage(None);
    }
}

async fn stop(estate: &mut Estate, role: Role, signal: Signal, outage: Duration) {
    estate.stop(role, signal).await;
    last(estate, outage).await;
    estate.restart(role).await;
}

async fn kill(estate: &mut Estate, nodes: std::ops::Range<usize>, outage: Duration) {
    for node in nodes.clone() {
        estate.offerer.stop_node(node).await;
    }
    last(estate, outage).await;
    nodes.for_each(|node| estate.offerer.start_node(node).unwrap());
}

async fn cut_off(estate: &mut Estate, nodes: std::ops::Range<usize>, outage: Duration) {
    estate.node_cables[nodes.clone()].iter().for_each(|cable| cable.set_silent(true));
    last(estate, outage).await;
    estate.node_cables[nodes].iter().for_each(|cable| cable.set_silent(false));
}

/// Charms go on writing during an outage.
async fn last(estate: &mut Estate, outage: Duration) {
    estate.edit();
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
