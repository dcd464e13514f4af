//! No test here opens a socket: addresses are data, or nodes of a network in memory on a paused clock.

mod bursts;
mod failover;
mod health;
mod learning;
mod network;
mod policy;
mod requests;

use proptest::test_runner::{Config, RngSeed};

use crate::config::{self, Controller, Space, SpaceUse};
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
    let text = format!(
        "[controllers.prod]\nuuid = '{UUID}'\naddresses = ['127.0.0.1:1']\nca_cert = 'system'\n\
         advertise = ['gw.test']\nlisten = '127.0.0.1:2'"
    );
    let parsed = config::parse(&text, "test.toml".as_ref()).unwrap().controllers["prod"].clone();
    Controller { addresses: addresses.iter().map(|text| address(text)).collect(), ..(*parsed).clone() }
}
