//! One connection that sends as fast as it can.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use crate::contenders::{Contender, run};
use crate::report::Figures;

const MIB: usize = 1024;
/// An exporter dials nothing on loopback, so `benches/run` gives its network namespace these two addresses.
pub const SINK_IP: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
const UNIT_IP: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 2);

pub async fn to_service(contender: &Contender) -> Result<Figures> {
    send(contender, TcpStream::connect(contender.service).await?).await
}

/// Dials the sink itself, under a rule such as `routes` prints.
pub async fn redirected(contender: &Contender) -> Result<Figures> {
    let rule = format!(
        "table ip bench {{ chain output {{ type nat hook output priority -100; \
         ip saddr {UNIT_IP} tcp dport {} redirect to :{}; }}; }}",
        contender.sink.port(),
        contender.service.port()
    );
    run(Command::new("nft").arg(rule))?;
    let socket = TcpSocket::new_v4()?;
    socket.bind(SocketAddr::from((UNIT_IP, 0)))?;
    let figures = send(contender, socket.connect(contender.sink).await?).await;
    run(Command::new("nft").arg("delete table ip bench")).and(figures)
}

async fn send(Contender { processes, .. }: &Contender, mut socket: TcpStream) -> Result<Figures> {
    let block = vec![7; 1 << 20];
    let (cpu, wakes, started) = (processes.cpu()?, processes.wakes()?, Instant::now());
    for _ in 0..MIB {
        socket.write_all(&block).await?;
    }
    socket.shutdown().await?;
    ensure!(socket.read_u64().await? == (MIB as u64) << 20, "the sink lost bytes");
    Ok(vec![
        ("CPU µs per MiB", (processes.cpu()? - cpu).as_secs_f64() * 1e6 / MIB as f64),
        ("wakes per MiB", (processes.wakes()? - wakes) as f64 / MIB as f64),
        ("MiB per second", MIB as f64 / started.elapsed().as_secs_f64()),
    ])
}
