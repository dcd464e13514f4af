//! No test here opens a socket: addresses are data, or nodes of a network in memory on a paused clock.

mod bursts;
mod failover;
mod health;
mod learning;
mod network;
mod policy;
mod requests;

use std::collections::{BTreeMap, BTreeSet};

use proptest::test_runner::{Config, RngSeed};

use crate::config::{Auth, CaCert, Controller, Entrances, Space, SpaceUse};
use crate::net::{HostPort, Networks};

const UUID: &str = "c0ffee00-0000-4000-8000-000000000001";
const OTHER_UUID: &str = "c0ffee00-0000-4000-8000-000000000002";

fn seeded() -> Config {
    Config { cases: 512, rng_seed: RngSeed::Fixed(17070), failure_persistence: None, ..Config::default() }
}

fn address(text: &str) -> HostPort {
    HostPort::parse(text, Some(17070)).unwrap()
}

fn space(name: &str, usage: SpaceUse, cidr: &str) -> Space {
    Space { name: name.into(), cidrs: Networks(vec![cidr.parse().unwrap()]), usage }
}

fn controller(addresses: &[&str]) -> Controller {
    Controller {
        name: "prod".into(),
        uuid: UUID.parse().unwrap(),
        addresses: addresses.iter().map(|text| address(text)).collect(),
        ca_cert: CaCert::System,
        advertise: vec![address("gw.test")],
        aliases: Vec::new(),
        entrances: Entrances::default(),
        auth: Auth::Enforce,
        user_logins: false,
        renew: true,
        secret_backends: Vec::new(),
        allow_offers: None,
        allow_from: None,
        proxy: None,
        tls: None,
        revoked_users: BTreeSet::new(),
        admitted: BTreeMap::new(),
        spaces: Vec::new(),
    }
}
