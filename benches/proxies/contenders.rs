//! Configures, starts and measures the gateway and its peers. Each is pinned to the first core.

use std::fmt::Write;
use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::client::Front;
use crate::messages::controller_uuid;
use crate::tls;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Gateway {
        controllers: usize,
        cores: &'static str,
    },
    /// A hub and a site, measured together.
    Linked,
    HaProxy,
    Nginx,
}

pub const GATEWAY: Kind = Kind::Gateway { controllers: 1, cores: "0" };

/// What the contenders are put in front of.
pub struct Stage {
    pub dir: PathBuf,
    pub binary: PathBuf,
    pub controllers: Vec<SocketAddr>,
    pub sink: SocketAddr,
}

pub struct Contender {
    processes: Vec<Child>,
    pub front: Front,
    pub service: SocketAddr,
}

/// The load comes from one address, and much faster than any controller's.
const LIMITS: &str = "[limits]\nmax_handshakes_per_minute = 10000000\n";

impl Stage {
    pub async fn start(&self, kind: Kind) -> Result<Contender> {
        let [address, service, admin, hub, hub_admin] = free_addresses()?;
        let is_peer = matches!(kind, Kind::HaProxy | Kind::Nginx);
        let controllers = if let Kind::Gateway { controllers, .. } = kind { controllers } else { 1 };
        let processes = match kind {
            Kind::HaProxy => vec![self.haproxy(address, service)?],
            Kind::Nginx => vec![self.nginx(address)?],
            Kind::Gateway { cores, .. } => {
                let entrances = [address, service].map(|address| format!("listen = \"{address}\""));
                vec![self.gateway(
                    "gateway.toml",
                    cores,
                    &self.gateway_config(admin, controllers, entrances)?,
                )?]
            }
            Kind::Linked => {
                let config = format!(
                    "keys_dir = \"hub-keys\"\n[admin]\nlisten = \"{hub_admin}\"\n{LIMITS}[hub]\nlisten = \"{hub}\"\n\
                     advertise = [\"{hub}\"]\nsites.site.ports = {{ c0 = \"{address}\", sink = \"{service}\" }}\n"
                );
                let hub = self.gateway("hub.toml", "0", &config)?;
                let _ = fs::remove_file(self.dir.join("invite"));
                self.command(&["invite", "site", "--output", "invite", "--config", "hub.toml"])?;
                let config = self.gateway_config(admin, 1, [0; 2].map(|_| "links = [\"hub\"]".to_owned()))?;
                vec![
                    hub,
                    self.gateway("gateway.toml", "0", &(config + "[links.hub]\ninvitation = \"invite\"\n"))?,
                ]
            }
        };
        let tls = tls::connector(&self.dir.join(if is_peer { "front-ca.pem" } else { "keys/ca.pem" }))?;
        let contender = Contender { processes, front: Front { address, tls, controllers }, service };
        for _ in 0..200 {
            if contender.front.open(controllers - 1, "/api").await.is_ok() {
                // Leaves time for the gateway's first health checks, which are no part of any workload.
                tokio::time::sleep(Duration::from_millis(200 + 15 * controllers as u64)).await;
                return Ok(contender);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        bail!("a contender did not start: {}", fs::read_to_string(self.dir.join("log"))?)
    }

    fn gateway_config(
        &self,
        admin: SocketAddr,
        controllers: usize,
        [front, service]: [String; 2],
    ) -> Result<String> {
        let mut config = format!(
            "[admin]\nlisten = \"{admin}\"\n{LIMITS}[services.sink]\ntargets = [\"{}\"]\n\
             advertise = \"sink.test:1\"\nallow_from = [\"127.0.0.0/8\"]\n{service}\n",
            self.sink
        );
        for (number, address) in self.controllers.iter().take(controllers).enumerate() {
            writeln!(
                config,
                "[controllers.c{number}]\nuuid = \"{}\"\naddresses = [\"{address}\"]\nca_cert = \"controller-ca.pem\"\n\
                 advertise = [\"c{number}.test:17070\"]\nauth = \"enforce\"\nuser_logins = true\n{front}",
                controller_uuid(number)
            )?;
        }
        Ok(config)
    }

    fn gateway(&self, file: &str, cores: &str, config: &str) -> Result<Child> {
        fs::write(self.dir.join(file), config)?;
        self.command(&["init", "--config", file])?;
        self.spawn(cores, &self.binary, &["run", "--config", file])
    }

    fn haproxy(&self, address: SocketAddr, service: SocketAddr) -> Result<Child> {
        let config = include_str!("haproxy.cfg").replace("$SERVICE", &service.to_string());
        fs::write(self.dir.join("haproxy.cfg"), self.fill(&config, address))?;
        self.spawn("0", Path::new("haproxy"), &["-db", "-f", "haproxy.cfg"])
    }

    fn nginx(&self, address: SocketAddr) -> Result<Child> {
        fs::write(self.dir.join("nginx.conf"), self.fill(include_str!("nginx.conf"), address))?;
        let prefix = self.dir.to_str().context("the folder's name is not UTF-8")?;
        self.spawn("0", Path::new("nginx"), &["-e", "stderr", "-p", prefix, "-c", "nginx.conf"])
    }

    fn fill(&self, template: &str, address: SocketAddr) -> String {
        let values = [("$FRONT", address), ("$CONTROLLER", self.controllers[0]), ("$SINK", self.sink)];
        values.iter().fold(template.to_owned(), |text, (name, value)| text.replace(name, &value.to_string()))
    }

    fn command(&self, arguments: &[&str]) -> Result<()> {
        let output = Command::new(&self.binary).args(arguments).current_dir(&self.dir).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    }

    fn spawn(&self, cores: &str, program: &Path, arguments: &[&str]) -> Result<Child> {
        let log = fs::OpenOptions::new().create(true).append(true).open(self.dir.join("log"))?;
        let mut command = Command::new("taskset");
        command.args(["-c", cores]).arg(program).args(arguments).current_dir(&self.dir);
        Ok(command.stdout(Stdio::null()).stderr(log).spawn()?)
    }
}

/// The peers cannot be given port 0.
fn free_addresses<const N: usize>() -> Result<[SocketAddr; N]> {
    let held = (0..N).map(|_| TcpListener::bind("127.0.0.1:0")).collect::<Result<Vec<_>, _>>()?;
    let addresses = held.iter().map(TcpListener::local_addr).collect::<Result<Vec<_>, _>>()?;
    Ok(std::array::from_fn(|index| addresses[index]))
}

impl Contender {
    /// User and system time of every thread.
    pub fn cpu(&self) -> Result<Duration> {
        let mut nanoseconds = 0;
        for process in &self.processes {
            for thread in fs::read_dir(format!("/proc/{}/task", process.id()))? {
                let stat = fs::read_to_string(thread?.path().join("schedstat"))?;
                nanoseconds += stat.split(' ').next().unwrap_or_default().parse::<u64>()?;
            }
        }
        Ok(Duration::from_nanos(nanoseconds))
    }

    /// Resident memory that no file backs.
    pub fn memory_kib(&self) -> Result<f64> {
        let of = |process: &Child| {
            let status = fs::read_to_string(format!("/proc/{}/status", process.id()))?;
            let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).context("no RssAnon")?;
            Ok(line.trim().trim_end_matches(" kB").parse::<f64>()?)
        };
        self.processes.iter().map(of).sum()
    }
}

impl Drop for Contender {
    fn drop(&mut self) {
        for process in &mut self.processes {
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}
