//! How soon relations work, between simulated controllers, with a gateway and without.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cmr_gateway::internal::sim::{Consumer, Data, Identity, Offerer, Port, Remote, Routes, World};
use serde_json::Value;

use crate::contenders::{BOTH_CORES, Stage, free_addresses};
use crate::distance;
use crate::processes::Processes;
use crate::report::Figures;

const OFFER_URL: &str = "admin/db.pg";
/// Juju's, after a worker has failed, as one does that cannot log in within two seconds.
const RESTART_DELAY: Duration = Duration::from_secs(15);

#[derive(Clone, Copy)]
pub struct Start {
    pub saas: usize,
    /// Further workers start as others have logged in.
    pub logins_at_once: usize,
    /// From the consumer to the offering side. A gateway is beside the offerer.
    pub round_trip: Duration,
    pub has_gateway: bool,
}

impl Start {
    /// The simulators get a runtime of their own, on all the cores that this process has.
    pub async fn measure(self, stage: &Stage) -> Result<Figures> {
        let stage = stage.clone();
        tokio::task::spawn_blocking(move || tokio::runtime::Runtime::new()?.block_on(self.run(&stage)))
            .await?
    }

    async fn run(self, stage: &Stage) -> Result<Figures> {
        let offerer = start_offerer(stage)?;
        let (gateway, entrance, details) = if self.has_gateway {
            let (gateway, remote, entrance) = start_gateway(stage, &offerer, self.saas).await?;
            (Some(gateway), entrance, self.consume_details(&remote).await?)
        } else {
            let remote = Remote::at(offerer.address(0), offerer.ca_pem())?;
            (None, offerer.address(0), self.consume_details(&remote).await?)
        };
        let (routes, far) = (Routes::default(), distance::relay(entrance, self.round_trip)?);
        routes.add(&entrance.to_string(), if self.round_trip.is_zero() { entrance } else { far.address() });
        offerer.expire_macaroons();

        let usage = |gateway: &Processes| anyhow::Ok((gateway.peak_memory_kib()?, gateway.cpu()?));
        let before = gateway.as_ref().map(usage).transpose()?;
        let (consumer, started) = (Consumer::new(routes, RESTART_DELAY), Instant::now());
        let mut relations = Vec::new();
        for details in &details {
            while relations.len() >= consumer.counts().logins as usize + self.logins_at_once {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            relations.push(consumer.consume(details)?.relate(Data::of_unit_at("198.51.100.7")));
        }
        for relation in relations {
            relation.subscribe().wait_for(|view| view.joins > 0).await?;
            let has_data = || {
                offerer
                    .history()
                    .relations
                    .get(relation.token())
                    .is_some_and(|joined| !joined.data.units.is_empty())
            };
            while !has_data() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
        let (elapsed, counts) = (started.elapsed(), consumer.counts());
        ensure!(counts.is_unharmed(), "{counts:?}");
        let discharges = offerer.history().discharges;
        let mut figures = vec![
            ("seconds", elapsed.as_secs_f64()),
            ("ms per SAAS", elapsed.as_secs_f64() * 1e3 / self.saas as f64),
            ("discharges", discharges as f64),
            ("restarts of workers", counts.restarts as f64),
        ];
        if let Some((before, after)) = before.zip(gateway.as_ref().map(usage).transpose()?) {
            figures.push(("peak KiB per SAAS", (after.0 - before.0) / self.saas as f64));
            figures.push(("CPU ms per SAAS", (after.1 - before.1).as_secs_f64() * 1e3 / self.saas as f64));
        }
        Ok(figures)
    }

    /// Each SAAS has a grant of its own, so that none gains by another's renewal.
    async fn consume_details(self, remote: &Remote) -> Result<Vec<Value>> {
        let (user, mut details) = (remote.user("alice", "alice-password").await?, Vec::new());
        for _ in 0..self.saas {
            details.push(user.consume_details(OFFER_URL).await?);
        }
        Ok(details)
    }
}

fn start_offerer(stage: &Stage) -> Result<Offerer> {
    let mut identity = Identity::generate()?;
    let chain = std::fs::read_to_string(stage.dir.join("controller.pem"))?;
    identity.ca_pem = std::fs::read_to_string(stage.dir.join("controller-ca.pem"))?;
    (identity.leaf_pem, identity.leaf_key_pem) = (chain.clone(), chain);
    let world = World::example(&identity.uuid);
    Offerer::start_with(identity, world, BTreeMap::new(), &[Port::ANY_ON_LOOPBACK])
}

/// With the default limits, which fit 2,000 SAAS, or with those that the manual says to raise for more.
async fn start_gateway(
    stage: &Stage,
    offerer: &Offerer,
    saas: usize,
) -> Result<(Processes, Remote, SocketAddr)> {
    let [entrance, admin] = free_addresses()?;
    let mut config = format!(
        "[admin]\nlisten = \"{admin}\"\n[controllers.prod]\nuuid = \"{}\"\naddresses = [\"{}\"]\n\
         ca_cert = \"controller-ca.pem\"\nlisten = \"{entrance}\"\nadvertise = [\"{entrance}\"]\nuser_logins = true\n",
        offerer.uuid(),
        offerer.address(0),
    );
    if saas > 2000 {
        config += &format!(
            "[limits]\nmax_strangers = {}\nmax_strangers_per_source = {}\nmax_connections_per_source = {}\n\
             max_handshakes_per_minute = {}\n",
            4 * saas,
            5 * saas / 4,
            5 * saas,
            30 * saas,
        );
    }
    let gateway = Processes(vec![stage.gateway("gateway.toml", BOTH_CORES, &config)?]);
    let remote = Remote::at(entrance, &std::fs::read_to_string(stage.dir.join("keys/ca.pem"))?)?;
    stage.wait_until(async || remote.open("/api").await.is_ok()).await?;
    Ok((gateway, remote, entrance))
}
