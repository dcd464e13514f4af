//! `cmr-gateway run` as a child process.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::process::Stdio;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use super::{Consumer, Folder, Remote, Routes, consumer, eventually, poll, until};

/// Dropping it kills the process, and prints its log if the test is failing.
pub struct Gateway {
    pub folder: Folder,
    /// Leads from each advertised address to the socket that is bound for it.
    pub routes: Routes,
    pub process: Child,
    log: Arc<Mutex<Vec<Value>>>,
}

impl Gateway {
    pub async fn start(config: &str) -> Self {
        Self::start_in(Folder::new(config).await, "info").await
    }

    /// Returns once it is listening.
    pub async fn start_in(folder: Folder, log_level: &str) -> Self {
        let mut command = folder.command(&["run", "--log-format", "json"]);
        command.env("RUST_LOG", log_level);
        Self::start_by(command, folder).await
    }

    /// `command` runs a gateway that logs in JSON.
    pub async fn start_by(mut command: Command, folder: Folder) -> Self {
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stderr.take().unwrap()).lines();
        let log = Arc::new(Mutex::new(Vec::new()));
        let written = log.clone();
        let reader = tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                written.lock().push(serde_json::from_str(&line).unwrap_or(Value::String(line)));
            }
        });
        let gateway = Self { folder, routes: Routes::default(), process, log };
        until("the gateway to start", || reader.is_finished() || !gateway.logged("ready").is_empty()).await;
        assert!(!reader.is_finished(), "the gateway exited");
        gateway.add_routes(&gateway.routes);
        gateway
    }

    /// A folder that holds this gateway's `peer.invite`, made with these flags of `invite`.
    pub async fn invite(&self, flags: &[&str]) -> Folder {
        let folder = Folder::empty();
        let path = folder.path("peer.invite");
        self.folder.succeed(&[&["invite", "--output", path.to_str().unwrap()], flags].concat()).await;
        folder
    }

    /// A site or an importer, whose `config` names `peer.invite`.
    pub async fn start_invited(&self, flags: &[&str], config: &str) -> Self {
        let folder = self.invite(flags).await;
        folder.configure(config);
        folder.succeed(&["init"]).await;
        Self::start_in(folder, "info").await
    }

    /// Adds this gateway's sockets under its advertised addresses, as one more DNS record would.
    pub fn add_routes(&self, routes: &Routes) {
        let config = self.folder.config();
        let tables =
            ["controllers", "services"].into_iter().filter_map(|kind| config.get(kind)?.as_table_like());
        for (_, table) in tables.flat_map(|tables| tables.iter()) {
            let Some(socket) = table.get("listen").and_then(|listen| self.bound(listen.as_str()?)) else {
                continue;
            };
            let advertised =
                table["advertise"].as_array().into_iter().flatten().filter_map(|item| item.as_str());
            advertised.chain(table["advertise"].as_str()).for_each(|address| routes.add(address, socket));
        }
    }

    /// The socket for a `listen` value of the configuration, which may have port 0.
    pub fn bound(&self, configured: &str) -> Option<SocketAddr> {
        let line = self.logged("listening").into_iter().rfind(|line| line["configured"] == configured)?;
        line["address"].as_str()?.parse().ok()
    }

    /// The gateway as a consumer of this controller would store it.
    pub fn remote(&self, controller: &str) -> Remote {
        let addresses = vec![format!("{controller}.test:17070")];
        Remote::new(&self.routes, addresses, &self.folder.read("keys/ca.pem")).unwrap()
    }

    pub fn consumer(&self) -> Consumer {
        consumer(&self.routes)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.process.id().unwrap().cast_signed()).unwrap(), signal).unwrap();
    }

    /// Has the gateway read its files as they are now. The error is what it logged.
    pub async fn reload(&self) -> Result<(), String> {
        let outcomes = || {
            let is_outcome =
                |message: &str| message == "reloaded" || message.starts_with("the reload failed");
            let log = self.log();
            log.into_iter()
                .filter(|line| line["message"].as_str().is_some_and(is_outcome))
                .collect::<Vec<_>>()
        };
        // Twice: the first to finish may be one that the gateway began by itself, before the latest edit.
        for _ in 0..2 {
            let before = outcomes().len();
            self.signal(Signal::HUP);
            until("a reload", || outcomes().len() > before).await;
        }
        outcomes().last().unwrap()["error"].as_str().map_or(Ok(()), |error| Err(error.to_owned()))
    }

    /// Every line so far. One that was not JSON is a string.
    pub fn log(&self) -> Vec<Value> {
        self.log.lock().clone()
    }

    pub fn logged(&self, message: &str) -> Vec<Value> {
        self.log.lock().iter().filter(|line| line["message"] == message).cloned().collect()
    }

    /// Waits for the first refusal with this reason, and returns its log line.
    pub async fn refusal(&self, reason: &str) -> Value {
        let find = || self.logged("refused").into_iter().find(|line| line["reason"] == reason);
        eventually(reason, find).await.unwrap()
    }

    /// On loopback, even if it listens on every interface.
    pub fn admin_address(&self) -> SocketAddr {
        let line = self.logged("listening").into_iter().rfind(|line| line["role"] == "admin").unwrap();
        line["address"].as_str().unwrap().replace("0.0.0.0", "127.0.0.1").parse().unwrap()
    }

    /// The counters of refusals, by reason.
    pub async fn refusal_counts(&self) -> BTreeMap<String, u64> {
        let mut counts = BTreeMap::new();
        for entry in self.status().await["refusal_counts"].as_array().unwrap() {
            *counts.entry(entry["reason"].as_str().unwrap().to_owned()).or_default() +=
                entry["count"].as_u64().unwrap();
        }
        counts
    }

    /// Gets an admin route, and returns the status code and the body.
    pub async fn admin(&self, path: &str) -> (u16, String) {
        let address = self.admin_address();
        let (mut stream, mut answer) = (TcpStream::connect(address).await.unwrap(), String::new());
        stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes()).await.unwrap();
        stream.read_to_string(&mut answer).await.unwrap();
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
    }

    pub async fn status(&self) -> Value {
        serde_json::from_str(&self.admin("/v1/status").await.1).unwrap()
    }

    pub async fn await_route(&self, path: &str, code: u16) {
        poll(path, async || (self.admin(path).await.0 == code).then_some(())).await;
    }

    pub async fn await_status(&self, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
        poll(what, async || Some(self.status().await).filter(&condition)).await
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            log[log.len().saturating_sub(60)..].iter().for_each(|line| eprintln!("gateway: {line}"));
        }
    }
}
