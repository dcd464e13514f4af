//! Everything that the soak runs: a controller of three nodes, two gateways under one name, and a consumer.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use tokio::time::sleep;

use super::cable::Cable;
use crate::harness::usage::Usage;
use crate::harness::*;

pub const NODES: usize = 3;
pub const RELATIONS: usize = 500;
const RELATIONS_PER_SAAS: usize = 5;
/// Only a failure takes this long, however busy the machine.
const PATIENCE: Duration = Duration::from_secs(180);

pub struct Estate {
    pub offerer: Offerer,
    /// From the gateways to each node.
    pub node_cables: Vec<Cable>,
    pub dns: Dns,
    /// Runs from start to finish, so that a leak would show.
    pub veteran: Gateway,
    /// From the consumer to the veteran.
    pub front_cable: Cable,
    /// The replica that is killed and restarted.
    pub spare: Gateway,
    pub consumer: Consumer,
    /// With the data that the offerer should come to hold.
    relations: Vec<(Relation, Data)>,
    edits: u64,
    _ports: [Port; 2],
}

impl Estate {
    pub async fn start() -> Self {
        let (offerer, dns) = (offerer(NODES), Dns::start().await);
        let node_cables: Vec<_> = offerer.addresses().into_iter().map(Cable::to).collect();
        dns.set("nodes.test", &["127.0.0.1"]);
        let addresses: Vec<_> =
            node_cables.iter().map(|cable| format!("nodes.test:{}", cable.address().port())).collect();
        let config = |port: &Port| {
            controller_at(
                "prod",
                &offerer,
                &addresses,
                &format!("listen = '{}'\n{}", port.address(), dns.table()),
            )
        };
        let ports = [(); 2].map(|()| Port::reserve(Port::ANY_ON_LOOPBACK).unwrap());
        let (veteran, folder) = (Gateway::start(&config(&ports[0])).await, Folder::empty());
        folder.configure(&format!("keys_dir = {:?}\n{}", veteran.folder.path("keys"), config(&ports[1])));
        let spare = Gateway::start_in(folder, "info").await;

        let (routes, front_cable) = (Routes::default(), Cable::to(ports[0].address()));
        routes.add("prod.test:17070", front_cable.address());
        routes.add("prod.test:17070", ports[1].address());
        let consumer = Consumer::new(routes, Duration::from_secs(1));
        let details = veteran.folder.grant("prod", OFFER_URL, &[]).await;
        offerer.expire_macaroons();
        let mut relations = Vec::new();
        for _ in 0..RELATIONS / RELATIONS_PER_SAAS {
            let (saas, data) = (consumer.consume(&details).unwrap(), Data::of_unit_at("192.168.0.7"));
            relations.extend((0..RELATIONS_PER_SAAS).map(|_| (saas.relate(data.clone()), data.clone())));
        }
        Self {
            offerer,
            node_cables,
            dns,
            veteran,
            front_cable,
            spare,
            consumer,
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
                && self.offerer.books().relations.get(relation.token()).is_some_and(has_arrived)
        };
        self.await_that("all data to converge", || self.relations.iter().all(is_level)).await;
    }

    /// Breaks every connection, and returns once the consumer has got this far into registering anew.
    pub async fn start_reconnecting(&self, discharges: u64) {
        let goal = self.consumer.counts().discharges + discharges;
        self.node_cables.iter().for_each(Cable::break_connections);
        self.await_that("the consumer to reconnect", || self.consumer.counts().discharges >= goal).await;
    }

    pub async fn stop_spare(&mut self, signal: Signal) {
        self.spare.signal(signal);
        let exit = tokio::time::timeout(PATIENCE, self.spare.process.wait()).await.unwrap().unwrap();
        assert_eq!(exit.success(), signal == Signal::TERM, "{exit}");
    }

    pub async fn start_spare(&mut self) {
        self.spare = Gateway::start_in(self.spare.folder.clone(), "info").await;
    }

    /// What the veteran uses when it carries every relation, once it has at most this many descriptors.
    pub async fn measure(&mut self, most_descriptors: usize) -> Usage {
        self.stop_spare(Signal::TERM).await;
        self.converge().await;
        let usage = || Usage::of(self.veteran.process.id().unwrap());
        let what = format!("the descriptors to fall from {} to {most_descriptors}", usage().descriptors);
        self.await_that(&what, || usage().descriptors <= most_descriptors).await;
        let usage = usage();
        self.start_spare().await;
        usage
    }

    /// What a gateway at rest needs: two for each connection, and a few for itself and its health checks.
    pub const DESCRIPTORS_AT_REST: usize = 2 * (RELATIONS / RELATIONS_PER_SAAS + 1) + 20;

    async fn await_that(&self, what: &str, condition: impl Fn() -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !condition() {
            let counts = self.consumer.counts();
            assert_eq!((counts.terminations, counts.losses), (0, 0), "terminations and losses");
            assert!(Instant::now() < deadline, "gave up waiting for {what}: {counts:?}");
            sleep(Duration::from_millis(20)).await;
        }
    }
}
