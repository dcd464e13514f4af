//! `demo`: two simulated controllers and a real gateway. A line is printed only once it has been seen to be true.

mod kill;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::json;
use tempfile::TempDir;

use crate::files;
use crate::keys::Keys;
use crate::runtime::Gateway;
use crate::sim::command::Shutdown;
use crate::sim::{
    Consumer, Data, Joined, Offer, Offerer, Port, Relation, Remote, Routes, Saas, SaasStatus, Server,
    eventually,
};
use crate::telemetry::{LogFormat, start_logging};

// These are only data. The simulated consumer's routes lead to loopback, and the gateway dials nothing else.
const OWN_ADDRESSES: [&str; 2] =
    ["10.10.0.5:17070", "controller-service.controller-prod.svc.cluster.local:17070"];
const PUBLIC_ADDRESS: &str = "controller.example:17070";
const GATEWAY_ADDRESS: &str = "gateway.example:17070";
const SERVICE_ADDRESS: &str = "gateway.example:5432";
const CLUSTER_IP: &str = "10.152.183.12";

const OFFER_URL: &str = "admin/db.pg";
const GREETING: &str = "hello from pg/0";
const RESTART_DELAY: Duration = Duration::from_millis(100);

/// Relate two simulated controllers through a real gateway, on loopback, with no set-up
#[derive(clap::Args)]
pub struct Args {
    /// Leave it all running until Ctrl-C, to look at the status page and try other commands
    #[arg(long)]
    keep: bool,
}

/// `folder` receives the temporary folder, for the caller to drop once the gateway's tasks have ended.
pub async fn run(args: Args, folder: &mut Option<TempDir>) -> anyhow::Result<ExitCode> {
    let offerer = Offerer::start(2)?;
    offerer.edit(|world| world.addresses = vec![OWN_ADDRESSES.map(String::from).into()]);
    offerer.edit_offer("pg", |offer| {
        offer.data = Data::of_unit_at(CLUSTER_IP);
        offer.data.set("endpoints", &format!("{CLUSTER_IP}:5432"));
    });
    println!(
        "Two simulated Juju controllers in different clouds. One offers {OFFER_URL}, the other consumes it."
    );

    println!("\nWithout the gateway");
    strand_a_consumer(&offerer).await?;

    println!("\nThrough the gateway");
    let created = tempfile::Builder::new().prefix("cmr-gateway-demo-").tempdir();
    let created = created.context("cannot create a temporary folder; set TMPDIR to a writable one")?;
    let demo = Demo::start(offerer, folder.insert(created).path().to_owned()).await?;
    let relation = demo.relate().await?;
    demo.renew(&relation).await?;
    demo.kill_in_mid_renewal().await?;
    demo.lose_a_node(&relation).await?;
    demo.refuse_a_stranger().await?;

    println!("\nThe application itself");
    let _workload = demo.reach_the_workload(&relation).await?;

    let counts = demo.consumer.counts();
    ensure!(counts.is_unharmed(), "the relation was harmed: {counts:?}");
    println!("\nAll of that was checked as it happened, and no relation was ever suspended.");
    if args.keep {
        demo.keep_running(&relation).await?;
    }
    Ok(ExitCode::SUCCESS)
}

async fn strand_a_consumer(offerer: &Offerer) -> anyhow::Result<()> {
    let routes = Routes::default();
    routes.add(PUBLIC_ADDRESS, offerer.address(0));
    let consumer = Consumer::new(routes, RESTART_DELAY);
    let mut details = offerer.consume_details(OFFER_URL, "alice")?;
    details["external-controller"]["addrs"] = json!([PUBLIC_ADDRESS]);
    let saas = consumer.consume(&details)?;
    until("the new addresses", || stores(&saas, &OWN_ADDRESSES)).await?;
    println!("  The consumer reaches the offerer at {PUBLIC_ADDRESS}, and asks for its addresses.");
    println!("  It overwrites what worked with a management-space address and a cluster-internal name:");
    println!("    {}", OWN_ADDRESSES.join(", "));

    let has_no_route =
        |status| matches!(status, SaasStatus::Error(fault) if fault.message.starts_with("no route"));
    // The address updater can be quicker than the SAAS's first dial, which then already has no route.
    until("the first dial", || saas.status() == SaasStatus::Active || has_no_route(saas.status())).await?;
    offerer.stop_node(0).await;
    offerer.start_node(0)?;
    until("the consumer to be stranded", || has_no_route(saas.status())).await?;
    println!("  After one dropped connection it is stranded: it has no route to either.");
    Ok(())
}

struct Demo {
    offerer: Offerer,
    offer: Offer,
    consumer: Consumer,
    routes: Routes,
    gateway: Gateway,
    /// The gateway, as its callers see it.
    advertised: Remote,
    admin: Port,
    config: PathBuf,
    folder: PathBuf,
}

impl Demo {
    async fn start(offerer: Offerer, folder: PathBuf) -> anyhow::Result<Self> {
        let (config, keys_dir) = (folder.join("cmr-gateway.toml"), folder.join("keys"));
        let admin = Port::reserve(Port::ANY_ON_LOOPBACK)?;
        files::create(&folder.join("prod-ca.pem"), offerer.ca_pem().as_bytes(), files::PUBLIC)?;
        let text = controller_config(&offerer, admin.address(), Port::ANY_ON_LOOPBACK);
        files::create(&config, text.as_bytes(), files::PUBLIC)?;
        Keys::init(&keys_dir)?;
        let gateway = Gateway::start(&config).await?;

        let routes = Routes::default();
        routes.add(GATEWAY_ADDRESS, gateway.address_of("prod").context("the gateway is not listening")?);
        let advertised = Remote::new(&routes, vec![GATEWAY_ADDRESS.into()], Keys::load(&keys_dir)?.ca_pem())?;
        let (offer, consumer) =
            (offerer.world().offers.remove(0), Consumer::new(routes.clone(), RESTART_DELAY));
        Ok(Self { offerer, offer, consumer, routes, gateway, advertised, admin, config, folder })
    }

    async fn relate(&self) -> anyhow::Result<Relation> {
        let details =
            self.advertised.user("alice", "alice-password").await?.consume_details(OFFER_URL).await?;
        ensure!(
            details["macaroon"].to_string().contains("declared cmr-gateway-"),
            "the macaroon has no grant"
        );
        println!("  alice consumes the offer at {GATEWAY_ADDRESS}, and her macaroon gets a grant.");

        let saas = self.consumer.consume(&details)?;
        let relation = saas.relate(Data::of_unit_at("192.168.0.7"));
        self.exchange(&relation, "related").await?;
        let updater = self.advertised.anonymous(None).await?;
        let reported = updater.call_one("CrossController", "ControllerInfo", json!({})).await?;
        let is_hidden =
            reported["addresses"] == json!([GATEWAY_ADDRESS]) && stores(&saas, &[GATEWAY_ADDRESS]);
        ensure!(is_hidden, "the consumer learned the controller's own addresses");
        println!("  Relation data flows both ways. Asked for addresses, the gateway names only itself.");
        Ok(relation)
    }

    async fn renew(&self, relation: &Relation) -> anyhow::Result<()> {
        let before = self.offerer.history().discharges;
        self.offerer.expire_macaroons();
        self.exchange(relation, "renewed").await?;
        ensure!(self.offerer.history().discharges > before, "no macaroon was renewed");
        ensure!(self.consumer.counts().discharges == 0, "the consumer had to renew a macaroon itself");
        println!(
            "  The macaroons expire and are renewed by the gateway, unseen by the consumer. Data still flows."
        );
        Ok(())
    }

    async fn lose_a_node(&self, relation: &Relation) -> anyhow::Result<()> {
        let calls = self.offerer.history().calls_named("CrossModelRelations.PublishRelationChanges");
        let node = calls.last().context("no node carries the relation")?.node;
        self.offerer.stop_node(node).await;
        self.exchange(relation, "failed over").await?;
        self.offerer.start_node(node)?;
        println!("  The controller node that carries the relation stops. The other takes over.");
        Ok(())
    }

    async fn refuse_a_stranger(&self) -> anyhow::Result<()> {
        let calls = || self.offerer.history().calls_named("CrossModelRelations.WatchOfferStatus").len();
        let (before, details) = (calls(), self.offerer.consume_details(OFFER_URL, "alice")?);
        let item =
            json!({"offer-uuid": self.offer.uuid, "macaroons": [details["macaroon"]], "bakery-version": 3});
        let stranger = self.advertised.anonymous(Some(&self.offer.model_uuid)).await?;
        let fault = stranger.call_renewing("WatchOfferStatus", item).await.err();
        let fault = fault.context("a caller with no grant was let through")?;
        ensure!(
            fault.message.contains("no grant") && calls() == before,
            "the gateway did not refuse a caller itself"
        );
        println!("  A caller with no grant is refused, and told why. The controller never sees the call.");
        Ok(())
    }

    async fn reach_the_workload(&self, relation: &Relation) -> anyhow::Result<Server> {
        let unit = Server::workload(Port::ANY_ON_LOOPBACK, GREETING)?;
        let endpoint = || relation.view().data.get("endpoints").unwrap_or_default().to_owned();
        // The Service has no such port, so even a caller with a route to it is refused.
        let missing_port = Port::reserve(Port::ANY_ON_LOOPBACK)?;
        self.routes.add(&endpoint(), missing_port.address());
        ensure!(self.routes.greeting(&endpoint()).await.is_err(), "the ClusterIP answered");
        println!("  It publishes its ClusterIP, {}, where nothing answers:", endpoint());
        println!("    its Kubernetes Service has only Juju's placeholder port, 65535.");
        let findings = json!(self.gateway.status().findings).to_string();
        ensure!(findings.contains(CLUSTER_IP), "the gateway reported no finding");
        println!("  The gateway's status names that address. We add a service and a rewrite, and reload.");

        let port = Port::reserve(Port::ANY_ON_LOOPBACK)?;
        let config = std::fs::read_to_string(&self.config)?
            + &service_config(&self.offer, port.address(), unit.address());
        files::replace(&self.config, config.as_bytes(), files::PUBLIC)?;
        self.gateway.reload().await?;
        self.routes.add(SERVICE_ADDRESS, port.address());
        until("the rewritten endpoint", || endpoint() == SERVICE_ADDRESS).await?;
        let answer = self.routes.greeting(&endpoint()).await?;
        ensure!(answer == GREETING, "something other than the unit answered");
        println!("  The consumer now reads {}, connects, and hears \"{answer}\".", endpoint());
        Ok(unit)
    }

    async fn keep_running(&self, relation: &Relation) -> anyhow::Result<()> {
        let (mut shutdown, config) = (Shutdown::new()?, self.config.display());
        println!("\nStill running, until Ctrl-C. Edits to the configuration take effect.");
        println!("  http://{}/", self.admin.address());
        println!("  cmr-gateway status --config {config}");
        println!("  cmr-gateway revoke --user alice --controller prod --config {config}");
        start_logging(LogFormat::Plain, "info");
        let keep_writing = async {
            for serial in 0_u64.. {
                self.write(relation, &serial.to_string());
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::select! {
            () = shutdown.requested() => {}
            _ = async { tokio::join!(keep_writing, self.gateway.follow_files()) } => {}
        }
        Ok(())
    }

    fn write(&self, relation: &Relation, word: &str) {
        self.offerer.edit_offer("pg", |offer| offer.data.set("word", word));
        relation.edit(|data| data.set("word", word));
    }

    async fn exchange(&self, relation: &Relation, word: &str) -> anyhow::Result<()> {
        self.write(relation, word);
        let has_word = |joined: &Joined| joined.data.get("word") == Some(word);
        let arrived = || self.offerer.history().relations.get(relation.token()).is_some_and(has_word);
        until("relation data", || arrived() && relation.view().data.get("word") == Some(word)).await
    }
}

fn controller_config(offerer: &Offerer, admin: SocketAddr, listen: SocketAddr) -> String {
    let (uuid, addresses) = (offerer.uuid(), json!(offerer.addresses()));
    format!(
        r#"[admin]
listen = "{admin}"

[controllers.prod]
uuid = "{uuid}"
addresses = {addresses}
ca_cert = "prod-ca.pem"
advertise = ["{GATEWAY_ADDRESS}"]
listen = "{listen}"
user_logins = true
"#
    )
}

fn service_config(offer: &Offer, listen: SocketAddr, unit: SocketAddr) -> String {
    let uuid = &offer.uuid;
    format!(
        r#"
[services.pg]
targets = ["{unit}"]
advertise = "{SERVICE_ADDRESS}"
allow_from = ["127.0.0.0/8"]
listen = "{listen}"

[[rewrites]]
offer = "{uuid}"
service = "pg"
keys = ["endpoints", "ingress-address", "private-address"]
from = ["{CLUSTER_IP}"]
"#
    )
}

fn stores(saas: &Saas, addresses: &[&str]) -> bool {
    saas.controller().is_ok_and(|controller| controller.addresses == addresses)
}

async fn until(what: &str, condition: impl Fn() -> bool) -> anyhow::Result<()> {
    eventually(what, || condition().then_some(())).await
}
