//! A temporary folder with a configuration and keys, and commands run in it.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Command;
use toml_edit::DocumentMut;

use super::Port;

const CONFIG: &str = "cmr-gateway.toml";
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Folder {
    dir: Arc<TempDir>,
    admin: Arc<Port>,
}

#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Folder {
    pub fn empty() -> Self {
        let admin = Port::reserve(Port::ANY_ON_LOOPBACK).unwrap();
        Self { dir: Arc::new(tempfile::tempdir().unwrap()), admin: Arc::new(admin) }
    }

    /// Writes the configuration and runs `init`.
    pub async fn new(config: &str) -> Self {
        let folder = Self::empty();
        folder.configure(config);
        folder.succeed(&["init"]).await;
        folder
    }

    /// Unless the text has those tables, it gets a free admin port and a DNS server that never answers.
    pub fn configure(&self, config: &str) {
        let (mut text, address) = (config.to_owned(), self.admin.address());
        if !config.contains("[admin]") {
            text += &format!("\n[admin]\nlisten = \"{address}\"\n");
        }
        if !config.contains("[dns]") {
            text += &format!("\n[dns]\nservers = [\"{address}\"]\n");
        }
        self.write(CONFIG, &text);
    }

    pub fn config(&self) -> DocumentMut {
        self.read(CONFIG).parse().unwrap()
    }

    pub fn edit(&self, change: impl FnOnce(&mut DocumentMut)) {
        let mut config = self.config();
        change(&mut config);
        self.write(CONFIG, &config.to_string());
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Atomic, because a gateway may be watching.
    pub fn write(&self, name: &str, text: &str) {
        let (staged, path) = (self.path(".staged"), self.path(name));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&staged, text).unwrap();
        fs::rename(staged, path).unwrap();
    }

    /// The binary, to run here with nothing of the developer's environment. The Juju client store is `juju/`.
    pub fn command(&self, args: &[&str]) -> Command {
        let binary = std::env::var_os("GATEWAY_UNDER_TEST");
        let mut command = Command::new(binary.unwrap_or(env!("CARGO_BIN_EXE_cmr-gateway").into()));
        command.args(args).current_dir(self.dir.path()).env_clear().env("JUJU_DATA", self.path("juju"));
        // Otherwise an installed package's configuration could be the default.
        command.env("CMR_GATEWAY_CONFIG", "cmr-gateway.toml");
        command.stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    pub async fn run(&self, args: &[&str]) -> Output {
        let output =
            tokio::time::timeout(COMMAND_TIMEOUT, self.command(args).output()).await.unwrap().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Output { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// Returns the standard output of a command that must exit with 0.
    pub async fn succeed(&self, args: &[&str]) -> String {
        let output = self.run(args).await;
        assert_eq!(output.code, Some(0), "{args:?}: {}{}", output.stdout, output.stderr);
        output.stdout
    }

    /// Runs `grant` for alice, logged in as admin, and returns the offer file.
    pub async fn grant(&self, controller: &str, url: &str, flags: &[&str]) -> Value {
        self.write("password", "admin-password\n");
        let offer = format!("{controller}:{url}");
        let args =
            ["grant", &offer, "--output=-", "--user=alice", "--login=admin", "--password-file=password"];
        serde_json::from_str(&self.succeed(&[&args, flags].concat()).await).unwrap()
    }
}
