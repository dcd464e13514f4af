//! `reload`, for the systemd unit. A signal cannot say that a reload failed, so the service answers on a socket.

use std::io::Read;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, bail};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixListener;

use crate::runtime::Gateway;

const DONE: &str = "reloaded";

/// Make the service reload, and fail if that does
#[derive(clap::Args)]
pub struct Args {}

/// Only the service's user and root can connect to it.
fn socket() -> Option<PathBuf> {
    std::env::var_os("RUNTIME_DIRECTORY").map(|folder| PathBuf::from(folder).join("reload"))
}

pub fn run(_: &Args) -> anyhow::Result<ExitCode> {
    let path = socket().context("this is for the systemd unit; run `systemctl reload cmr-gateway`")?;
    let mut outcome = String::new();
    std::os::unix::net::UnixStream::connect(&path)
        .and_then(|mut socket| socket.read_to_string(&mut outcome))
        .with_context(|| format!("the gateway does not answer at {}", path.display()))?;
    match outcome.as_str() {
        DONE => Ok(ExitCode::SUCCESS),
        "" => bail!("the gateway stopped before it had reloaded"),
        error => bail!("the reload failed, so the old configuration is serving: {error}"),
    }
}

/// `None` outside systemd.
pub fn listen() -> Option<UnixListener> {
    let path = socket()?;
    let _ = std::fs::remove_file(&path);
    UnixListener::bind(&path).inspect_err(|error| tracing::warn!(%error, "`systemctl reload` will fail")).ok()
}

pub async fn serve(listener: Option<UnixListener>, gateway: &Gateway) {
    let Some(listener) = listener else { return };
    loop {
        let Ok((mut socket, _)) = listener.accept().await else {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            continue;
        };
        let outcome = gateway.reload().await.map_or_else(|error| error.to_string(), |()| DONE.into());
        let _ = socket.write_all(outcome.as_bytes()).await;
    }
}
