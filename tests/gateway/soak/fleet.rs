//! Everything that the soak runs: a controller of three nodes, one consumer that reaches it through two gateways
//! under one name, and another that reaches it through a hub and a site.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use tokio::time::sleep;

use super::models::{self, Models};
use super::proxy::CuttableProxy;
use crate::harness::usage::Usage;
use crate::harness::*;

pub const NODES: usize = 3;
pub const RELATIONS: usize = 500;
const RELATIONS_PER_SAAS: usize = 5;
/// Of the relations, those that go through the hub.
const LINKED: usize = 200;
/// Only a failure takes this long, however busy the machine.
const PATIENCE: Duration = Duration::from_secs(180);

pub struct Fleet {
    pub offerer: Offerer,
    /// From the gateways to each node.
    pub node_cables: Vec<CuttableProxy>,
    pub dns: Dns,
    /// Runs from start to finish, so that a leak would show.
    pub veteran: Gateway,
    /// From the consumer to the veteran.
    pub front_cable: CuttableProxy,
    pub models: Models,
    /// By [`Role`].
    mortals: [Gateway; 3],
    consumers: [Consumer; 2],
    /// With the data that the offerer should come to hold.
    relations: Vec<(Relation, Data)>,
    edits: u64,
    _ports: [Port; 4],
}

/// The processes that are killed and restarted.
#[derive(Clone, Copy)]
pub enum Role {
    /// The veteran's replica.
    Spare,
    Hub,
    Site,
}

impl Fleet {
    pub async fn start() -> Self {
        let (offerer, next, dns) = (offerer(NODES), offerer(1), Dns::start().await);
        let node_cables: Vec<_> = offerer.addresses().into_iter().map(CuttableProxy::to).collect();
        dns.set("nodes.test", &["127.0.0.1"]);
        let addresses: Vec<_> =
            node_cables.iter().map(|proxy| format!("nodes.test:{}", proxy.address().port())).collect();
        let ports = [(); 4].map(|()| Port::reserve(Port::ANY_ON_LOOPBACK).unwrap());
        let [at_veteran, at_spare, for_sites, at_hub] = ports.each_ref().map(Port::address);
        let config = |entrance: String| {
            controller_at("prod", &offerer, &addresses, &format!("{entrance}\n{}", dns.table()))
        };
        let listening_at = |socket| {
            let listen = format!("listen = '{socket}'");
            controller("next", &next, &listen) + &config(listen)
        };
        let veteran = Gateway::start(&listening_at(at_veteran)).await;
        let replica = |config: String| {
            let folder = Folder::empty();
            folder.configure(&format!("keys_dir = {:?}\n{config}", veteran.folder.path("keys")));
            folder
        };
        let spare = Gateway::start_in(replica(listening_at(at_spare)), "info").await;
        let hub = format!(
            "[hub]\nlisten = '{for_sites}'\nadvertise = ['{for_sites}']\n[hub.sites.dc1.ports]\nprod = '{at_hub}'\n"
        );
        let hub = Gateway::start(&hub).await;
        let site =
            replica(config("links = ['public']".into()) + "[links.public]\ninvitation = 'public.invite'\n");
        hub.folder
            .succeed(&["invite", "dc1", "--output", site.path("public.invite").to_str().unwrap()])
            .await;
        let site = Gateway::start_in(site, "info").await;

        let front_cable = CuttableProxy::to(at_veteran);
        let consumers = [&[front_cable.address(), at_spare][..], &[at_hub]].map(|sockets| {
            let routes = Routes::default();
            sockets.iter().for_each(|&socket| routes.add("prod.test:17070", socket));
            Consumer::new(routes, Duration::from_secs(1))
        });
        let details = veteran.folder.grant("prod", OFFER_URL, &[]).await;
        let routes = Routes::default();
        for name in ["prod.test:17070", "next.test:17070"] {
            [front_cable.address(), at_spare].into_iter().for_each(|socket| routes.add(name, socket));
        }
        let models = Models::start(&offerer, next, &veteran.folder, routes).await;
        offerer.expire_macaroons();
        // Every relation then needs a discharge for the very call that would suspend it.
        offerer.edit(|world| world.expires_relation_macaroons = true);
        let mut relations = Vec::new();
        while relations.len() < RELATIONS {
            let consumer = &consumers[usize::from(relations.len() < LINKED)];
            let (saas, data) = (consumer.consume(&details).unwrap(), Data::of_unit_at("192.168.0.7"));
            relations.extend((0..RELATIONS_PER_SAAS).map(|_| (saas.relate(data.clone()), data.clone())));
        }
        Self {
            offerer,
            node_cables,
            dns,
            veteran,
            front_cable,
            models,
            mortals: [spare, hub, site],
            consumers,
            relations,
            edits: 0,
            _ports: ports,
        }
    }

    /// Changes both sides of every relation. Units travel as deltas, so a later edit cannot hide a lost one.
    pub fn edit(&mut self) {
        self.edits += 1;
        let (unit, edit) = (1 + self.edits % 3, self.edits);
        self.offerer.edit_offer("pg", |offer| offer.data.set_unit(unit, "edit", &edit.to_string()));
        for (number, (relation, expected)) in self.relations.iter_mut().enumerate() {
            expected.set_unit(unit, "edit", &format!("{edit} of relation {number}"));
            relation.edit(|data| data.clone_from(expected));
        }
    }

    /// Makes a last edit, and waits until every relation is active and each side has all of the other's data.
    pub async fn converge(&mut self) {
        self.edit();
        let offered = self.offerer.world().offers.remove(0).data;
        let is_level = |(relation, expected): &(Relation, Data)| {
            let view = relation.view();
            let has_arrived = |joined: &Joined| joined.data == *expected;
            !view.suspended
                && view.data == offered
                && self.offerer.history().relations.get(relation.token()).is_some_and(has_arrived)
        };
        self.await_that("all data to converge", || self.relations.iter().all(is_level)).await;
        self.converge_moving_model().await;
    }

    /// Breaks every connection, and returns once the controller has given so many of the discharges that follow.
    pub async fn start_reconnecting(&self, discharges: u64) {
        let goal = self.offerer.history().discharges + discharges;
        self.offerer.expire_macaroons();
        self.node_cables.iter().for_each(CuttableProxy::break_connections);
        self.await_that("the consumers to reconnect", || self.offerer.history().discharges >= goal).await;
    }

    pub fn gateway(&self, role: Role) -> &Gateway {
        &self.mortals[role as usize]
    }

    pub async fn stop(&mut self, role: Role, signal: Signal) {
        let gateway = &mut self.mortals[role as usize];
        gateway.signal(signal);
        let exit = tokio::time::timeout(PATIENCE, gateway.process.wait()).await.unwrap().unwrap();
        assert_eq!(exit.success(), signal == Signal::TERM, "{exit}");
    }

    pub async fn restart(&mut self, role: Role) {
        self.mortals[role as usize] = Gateway::start_in(self.gateway(role).folder.clone(), "info").await;
    }

    /// Those of the consumer with direct routes, and of the one behind the hub.
    pub fn counts(&self) -> [Counts; 2] {
        self.consumers.each_ref().map(Consumer::counts)
    }

    /// Any suspension fails the soak, and so does a failed discharge, which on another call would have been one.
    pub fn assert_unharmed(&self) {
        for consumer in self.consumers.iter().chain([&self.models.consumer]) {
            assert_eq!(consumer.take_failed_discharges(), [].into(), "failed discharges");
            assert_unharmed(consumer);
            assert_eq!(
                consumer.counts().updaters_ended,
                0,
                "a consumer no longer follows the gateway's addresses"
            );
        }
    }

    /// What the veteran uses when it carries all of its consumer's relations, once it has at most this many descriptors.
    pub async fn measure(&mut self, most_descriptors: usize) -> Usage {
        self.stop(Role::Spare, Signal::TERM).await;
        self.converge().await;
        let usage = || Usage::of(self.veteran.process.id().unwrap());
        let what = format!("the descriptors to fall from {} to {most_descriptors}", usage().descriptors);
        self.await_that(&what, || usage().descriptors <= most_descriptors).await;
        let usage = usage();
        self.restart(Role::Spare).await;
        usage
    }

    /// What a gateway at rest needs: two for each SAAS, one for each address updater, and a few for itself and the
    /// health checks of each controller.
    pub const DESCRIPTORS_AT_REST: usize =
        2 * ((RELATIONS - LINKED) / RELATIONS_PER_SAAS + models::SAAS) + 2 + 20 + 3;

    pub async fn await_that(&self, what: &str, condition: impl Fn() -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !condition() {
            self.assert_unharmed();
            assert!(Instant::now() < deadline, "gave up waiting for {what}: {:?}", self.counts());
            sleep(Duration::from_millis(20)).await;
        }
    }
}
