//! Configures and starts the gateway and its peers.

use std::fmt::Write;
use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::net::TcpStream;

use crate::client::Front;
use crate::messages::{self, controller_uuid};
use crate::processes::Processes;
use crate::{backend, tls};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Gateway {
        controllers: usize,
        cores: &'static str,
    },
    /// A gateway with [`messages::rewrite_rule`].
    Rewriting,
    /// A hub and a site, measured together.
    Linked,
    /// An importer and an exporter, measured together.
    Tunnel,
    HaProxy {
        buffer_kib: usize,
    },
    /// Two HAProxies with TLS between them, measured together.
    HaProxyPair,
    Nginx {
        buffer_kib: usize,
    },
}

pub const GATEWAY: Kind = Kind::Gateway { controllers: 1, cores: FIRST_CORE };
pub const FIRST_CORE: &str = "0";
pub const BOTH_CORES: &str = "0,1";

/// What the contenders are put in front of.
#[derive(Clone)]
pub struct Stage {
    pub dir: PathBuf,
    pub binary: PathBuf,
    /// They challenge a stored macaroon, so the gateway must renew it.
    pub controllers: Vec<SocketAddr>,
    /// It takes the stored macaroon, which the peers cannot renew.
    pub peers_controller: SocketAddr,
    pub sink: SocketAddr,
}

pub struct Contender {
    pub processes: Processes,
    pub front: Front,
    pub service: SocketAddr,
    pub sink: SocketAddr,
}

/// The load comes from one address, and much faster than any controller's.
const LIMITS: &str = "[limits]\nmax_handshakes_per_minute = 10000000\n";

impl Stage {
    pub async fn start(&self, kind: Kind) -> Result<Contender> {
        // The last contender's connections would be counted as this one's.
        self.wait_until(async || backend::open_websockets() == 0).await?;
        fs::write(self.dir.join("log"), "")?;
        let [address, service, admin, between, other_admin] = free_addresses()?;
        let controllers = if let Kind::Gateway { controllers, .. } = kind { controllers } else { 1 };
        let listening = || [address, service].map(|address| format!("listen = \"{address}\""));
        let processes = Processes(match kind {
            Kind::HaProxy { buffer_kib } => vec![self.haproxy(address, service, buffer_kib)?],
            Kind::HaProxyPair => self.haproxy_pair(service, between)?,
            Kind::Nginx { buffer_kib } => vec![self.nginx(address, buffer_kib)?],
            Kind::Gateway { cores, .. } => {
                vec![self.gateway("gateway.toml", cores, &self.config(admin, controllers, listening())?)?]
            }
            Kind::Rewriting => {
                let config = self.config(admin, 1, listening())? + &messages::rewrite_rule();
                vec![self.gateway("gateway.toml", FIRST_CORE, &config)?]
            }
            Kind::Linked => {
                let hub = format!(
                    "[hub]\nlisten = \"{between}\"\nadvertise = [\"{between}\"]\n\
                     sites.site.ports = {{ c0 = \"{address}\", sink = \"{service}\" }}\n"
                );
                let site = self.config(admin, 1, [0; 2].map(|_| "links = [\"hub\"]".to_owned()))?;
                self.invited(other_admin, &hub, "site", &(site + "[links.hub]\ninvitation = \"invite\"\n"))?
            }
            Kind::Tunnel => {
                let exporter = format!(
                    "[exports.sink]\nhosts = [\"{}\"]\nports = [{}]\nlisten = \"{between}\"\nadvertise = [\"{between}\"]\n",
                    self.sink.ip(),
                    self.sink.port()
                );
                let importer = format!(
                    "[admin]\nlisten = \"{admin}\"\n[importer]\nlisten = \"{service}\"\nallow_from = [\"10.0.0.0/8\"]\n\
                     [imports.sink]\ninvitation = \"invite\"\n"
                );
                self.invited(other_admin, &exporter, "--export=sink", &importer)?
            }
        });
        let is_peer = matches!(kind, Kind::HaProxy { .. } | Kind::HaProxyPair | Kind::Nginx { .. });
        let tls = tls::connector(&self.dir.join(if is_peer { "front-ca.pem" } else { "keys/ca.pem" }))?;
        let front = Front { address, tls, controllers };
        self.wait_until(async || match kind {
            Kind::Tunnel | Kind::HaProxyPair => TcpStream::connect(service).await.is_ok(),
            _ => front.open(controllers - 1, "/api").await.is_ok(),
        })
        .await?;
        // Leaves time for the gateway's first health checks, which are no part of any workload.
        tokio::time::sleep(Duration::from_millis(200 + 15 * controllers as u64)).await;
        Ok(Contender { processes, front, service, sink: self.sink })
    }

    pub async fn wait_until(&self, is_up: impl AsyncFn() -> bool) -> Result<()> {
        for _ in 0..200 {
            if is_up().await {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        bail!("a contender did not start: {}", fs::read_to_string(self.dir.join("log"))?)
    }

    fn config(&self, admin: SocketAddr, controllers: usize, [front, service]: [String; 2]) -> Result<String> {
        let mut config = format!(
            "[admin]\nlisten = \"{admin}\"\n{LIMITS}[services.sink]\ntargets = [\"{}\"]\n\
             advertise = \"{}:5432\"\nallow_from = [\"127.0.0.0/8\"]\n{service}\n",
            self.sink,
            messages::SERVICE_HOST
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

    pub fn gateway(&self, file: &str, cores: &str, config: &str) -> Result<Child> {
        fs::write(self.dir.join(file), config)?;
        self.command(&self.binary, &["init", "--config", file])?;
        self.spawn(cores, &self.binary, &["run", "--config", file])
    }

    /// A gateway with these tables, and another that dials it with the file `invite`.
    fn invited(&self, admin: SocketAddr, tables: &str, invitee: &str, dialler: &str) -> Result<Vec<Child>> {
        let config = format!("keys_dir = \"other-keys\"\n[admin]\nlisten = \"{admin}\"\n{LIMITS}{tables}");
        fs::write(self.dir.join("other.toml"), &config)?;
        self.command(&self.binary, &["init", "--config", "other.toml"])?;
        let _ = fs::remove_file(self.dir.join("invite"));
        self.command(&self.binary, &["invite", invitee, "--output", "invite", "--config", "other.toml"])?;
        let listener = self.gateway("other.toml", FIRST_CORE, &config)?;
        Ok(vec![listener, self.gateway("gateway.toml", FIRST_CORE, dialler)?])
    }

    fn haproxy(&self, address: SocketAddr, service: SocketAddr, buffer_kib: usize) -> Result<Child> {
        let config = include_str!("haproxy.cfg").replace("$SERVICE", &service.to_string());
        self.haproxy_with("haproxy.cfg", &self.fill(&config, address, buffer_kib))
    }

    fn haproxy_pair(&self, service: SocketAddr, between: SocketAddr) -> Result<Vec<Child>> {
        let half = |file, bind: String, next: String| {
            self.haproxy_with(
                file,
                &include_str!("haproxy-pair.cfg").replace("$BIND", &bind).replace("$NEXT", &next),
            )
        };
        Ok(vec![
            half("far.cfg", format!("{between} ssl crt front.pem"), self.sink.to_string())?,
            half(
                "near.cfg",
                service.to_string(),
                format!("{between} ssl verify required ca-file front-ca.pem"),
            )?,
        ])
    }

    fn haproxy_with(&self, file: &str, config: &str) -> Result<Child> {
        fs::write(self.dir.join(file), config)?;
        self.spawn(FIRST_CORE, Path::new("haproxy"), &["-db", "-f", file])
    }

    fn nginx(&self, address: SocketAddr, buffer_kib: usize) -> Result<Child> {
        fs::write(self.dir.join("nginx.conf"), self.fill(include_str!("nginx.conf"), address, buffer_kib))?;
        let prefix = self.dir.to_str().context("the folder's name is not UTF-8")?;
        self.spawn(FIRST_CORE, Path::new("nginx"), &["-e", "stderr", "-p", prefix, "-c", "nginx.conf"])
    }

    fn fill(&self, template: &str, address: SocketAddr, buffer_kib: usize) -> String {
        let template = template.replace("$BUFFER", &(buffer_kib << 10).to_string());
        let values = [("$FRONT", address), ("$CONTROLLER", self.peers_controller), ("$SINK", self.sink)];
        values.iter().fold(template, |text, (name, value)| text.replace(name, &value.to_string()))
    }

    fn command(&self, program: &Path, arguments: &[&str]) -> Result<()> {
        run(Command::new(program).args(arguments).current_dir(&self.dir))
    }

    fn spawn(&self, cores: &str, program: &Path, arguments: &[&str]) -> Result<Child> {
        let log = fs::OpenOptions::new().create(true).append(true).open(self.dir.join("log"))?;
        let mut command = Command::new("taskset");
        command.args(["-c", cores]).arg(program).args(arguments).current_dir(&self.dir);
        if program == self.binary {
            // As the systemd unit and the image set it.
            let unit = include_str!("../../deploy/systemd/cmr-gateway.service");
            let tunables = unit.lines().find_map(|line| line.strip_prefix("Environment=GLIBC_TUNABLES="));
            command.envs(tunables.map(|value| ("GLIBC_TUNABLES", value)));
        }
        Ok(command.stdout(Stdio::null()).stderr(log).spawn()?)
    }
}

pub fn run(command: &mut Command) -> Result<()> {
    let output = command.output()?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// The peers cannot be given port 0.
pub fn free_addresses<const N: usize>() -> Result<[SocketAddr; N]> {
    let held = (0..N).map(|_| TcpListener::bind("127.0.0.1:0")).collect::<Result<Vec<_>, _>>()?;
    let addresses = held.iter().map(TcpListener::local_addr).collect::<Result<Vec<_>, _>>()?;
    Ok(std::array::from_fn(|index| addresses[index]))
}
