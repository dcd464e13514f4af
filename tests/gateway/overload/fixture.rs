//! The gateway in its container, and a consumer with a grant that must be served whatever else happens.

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::process::Command;
use tokio::time::sleep;

use crate::harness::raw::offer_item;
use crate::harness::usage::{Usage, need_open_files};
use crate::harness::*;

/// More than `max_strangers` needs, so that this limit is the one that acts.
pub const OPEN_FILES: u64 = 20_000;
const MEMORY: u64 = 1 << 30;

pub struct FloodFixture {
    pub gateway: Gateway,
    /// An offer file whose macaroon has expired, as a stored one has.
    pub details: Value,
    pub model_path: String,
    pub offerer: Offerer,
    consumer: Consumer,
    relation: Relation,
    remote: Remote,
    pid: u32,
}

impl FloodFixture {
    pub async fn start(open_files: u64) -> Self {
        Self::start_in(Folder::empty(), "", open_files).await
    }

    /// With `tables` beside the consumer's controller.
    pub async fn start_in(folder: Folder, tables: &str, open_files: u64) -> Self {
        need_open_files(OPEN_FILES);
        let name = std::env::var("OVERLOAD_NAME").expect("run this with tests/system/overload/run");
        let offerer = offerer(2);
        folder.configure(&(controller("prod", &offerer, "user_logins = true") + "\n" + tables));
        folder.succeed(&["init"]).await;
        let (path, container) = (folder.path(""), format!("{name}-gateway"));
        let mut docker = Command::new("docker");
        docker.args(["run", "--pull=never", "--name", &container, "--workdir=/gateway"]).args([
            format!("--network=container:{name}"),
            format!("--memory={MEMORY}"),
            format!("--memory-swap={MEMORY}"),
            format!("--ulimit=nofile={open_files}"),
            format!("--volume={}:/gateway", path.display()),
        ]);
        docker.args([&name, "/cmr-gateway", "run", "--log-format=json"]).kill_on_drop(true);
        let gateway = Gateway::start_by(docker, folder).await;

        let inspect = Command::new("docker").args(["inspect", &container]).output().await.unwrap();
        let facts = &serde_json::from_slice::<Value>(&inspect.stdout).unwrap()[0];
        assert_eq!(facts["HostConfig"]["Memory"], MEMORY, "this Docker cannot cap memory");
        let pid = facts["State"]["Pid"].as_u64().unwrap().try_into().unwrap();

        let (consumer, details) = (gateway.consumer(), gateway.folder.grant("prod", OFFER_URL, &[]).await);
        offerer.expire_macaroons();
        let (_, relation) = relate(&offerer, &consumer, &details).await;
        let model_path = format!("/model/{}/api", offerer.world().offers[0].model_uuid);
        Self {
            remote: gateway.remote("prod"),
            gateway,
            details,
            model_path,
            offerer,
            consumer,
            relation,
            pid,
        }
    }

    /// The gateway as one of many sources in 127.1.0.0/16 dials it.
    pub fn seen_from(&self, source: u32) -> Remote {
        self.remote.calling_from(Ipv4Addr::from_bits(0x7f01_0001 + source).into())
    }

    /// Checks on the consumer while the load builds up, and then while what it returns is held open.
    /// One of `reasons` must have been reached, or the load has proved nothing.
    pub async fn endure<Held>(&self, load: impl Future<Output = Held>, reasons: &[&str]) {
        let (is_over, start) = (Cell::new(false), Instant::now());
        let load = async {
            let held = load.await;
            sleep(Duration::from_secs(1)).await;
            is_over.set(true);
            held
        };
        let rounds = async {
            let mut rounds = Vec::new();
            while !is_over.get() {
                sleep(Duration::from_millis(200)).await;
                rounds.push(self.serve_consumer(rounds.len()).await);
            }
            rounds
        };
        let (_held, rounds) = tokio::join!(load, rounds);
        let slowest = rounds.iter().max().unwrap();
        self.report(&format!("{:.0?}, {} rounds, the slowest {slowest:.0?}", start.elapsed(), rounds.len()))
            .await;

        assert_unharmed(&self.consumer);
        assert_eq!(self.relation.view().joins, 1, "the consumer's connection was closed");
        let refusals = self.gateway.refusal_counts().await;
        assert!(reasons.iter().any(|reason| refusals.contains_key(*reason)), "no limit was reached");
    }

    /// Data both ways on the open connection, then a new connection and a renewal at the first attempt.
    async fn serve_consumer(&self, round: usize) -> Duration {
        let start = Instant::now();
        exchange(&self.offerer, &self.relation, &format!("round {round}")).await;
        let connection = self.remote.open(&self.model_path).await.unwrap();
        connection.login("user-jujuanonymous", "", Value::Null).await.unwrap();
        let before = self.offerer.history().discharges;
        self.offerer.expire_macaroons();
        connection.call_renewing("WatchOfferStatus", offer_item(&self.details)).await.unwrap();
        assert!(self.offerer.history().discharges > before);
        start.elapsed()
    }

    pub async fn report(&self, what: &str) {
        let (peak, refusals) = (Usage::of(self.pid).peak_mib, self.gateway.refusal_counts().await);
        println!("figures: peak memory {peak:.0} MiB; {what}; refusals {refusals:?}");
    }
}
