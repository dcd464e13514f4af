//! The step that needs a gateway in a process of its own: SIGKILL while the controller holds its discharge request.

use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, ensure};

use super::{Demo, GATEWAY_ADDRESS, OFFER_URL, RESTART_DELAY, controller_config, until};
use crate::files;
use crate::sim::{Consumer, Data, Port, Routes};

impl Demo {
    pub(super) async fn kill_in_mid_renewal(&self) -> anyhow::Result<()> {
        let (port, admin) = (Port::reserve(Port::ANY_ON_LOOPBACK)?, Port::reserve(Port::ANY_ON_LOOPBACK)?);
        let config = self.folder.join("replica.toml");
        let text = controller_config(&self.offerer, admin.address(), port.address());
        files::create(&config, format!("state_dir = \"replica\"\n{text}").as_bytes(), files::PUBLIC)?;
        let replica = Replica::start(&config)?;

        // It is the relation's first watch that a failed discharge turns into a suspension.
        self.offerer
            .edit(|world| (world.expires_relation_macaroons, world.holds_relation_discharges) = (true, true));
        let routes = Routes::default();
        routes.add(GATEWAY_ADDRESS, port.address());
        let consumer = Consumer::new(routes, RESTART_DELAY);
        let details =
            self.advertised.user("alice", "alice-password").await?.consume_details(OFFER_URL).await?;
        let relation = consumer.consume(&details)?.relate(Data::of_unit_at("192.168.0.8"));
        until("the discharge request", || self.offerer.history().held_discharges > 0).await?;
        println!(
            "  A second consumer relates through a replica. The controller holds the replica's request to"
        );
        println!(
            "    renew a macaroon. Were that the consumer's request, losing it would suspend the relation."
        );

        let (process, restarts) = (replica.0.id(), consumer.counts().restarts);
        drop(replica);
        until("the consumer to notice", || consumer.counts().restarts > restarts).await?;
        ensure!(relation.view().joins == 0, "the renewal had finished before the kill");
        self.offerer.edit(|world| world.holds_relation_discharges = false);
        let _replica = Replica::start(&config)?;
        self.exchange(&relation, "after the kill").await?;
        self.offerer.edit(|world| world.expires_relation_macaroons = false);
        let counts = consumer.counts();
        ensure!(counts.is_unharmed(), "the relation was harmed: {counts:?}");
        println!(
            "  The replica, process {process}, is killed in mid-renewal with SIGKILL, and started again."
        );
        println!("    The consumer reconnects and data flows. Relations suspended: {}.", counts.suspensions);
        Ok(())
    }
}

/// `cmr-gateway run`. Dropping it sends SIGKILL.
struct Replica(Child);

impl Replica {
    fn start(config: &Path) -> anyhow::Result<Self> {
        let mut command = Command::new(std::env::current_exe().context("cannot find this program's file")?);
        command.arg("run").arg("--config").arg(config);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command.spawn().map(Self).context("cannot start a second gateway")
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
