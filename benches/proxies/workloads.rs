//! The loads, each bounded in time or count.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::task::JoinSet;

use crate::client::Connection;
use crate::contenders::Contender;
use crate::messages::{Calls, LARGE};
use crate::report::Figures;
use crate::{backend, bulk};

const WARM_UP: Duration = Duration::from_millis(300);
const MEASURED: Duration = Duration::from_millis(1000);

#[derive(Clone, Copy)]
pub enum Workload {
    /// So many tasks take turns on so many connections.
    Calls {
        connections: usize,
        tasks: usize,
        exchange: Exchange,
    },
    Connect,
    /// Memory, idle and after each connection has carried a large message each way.
    Idle {
        connections: usize,
    },
    /// Logins that show no grant and make no call.
    Anonymous {
        connections: usize,
    },
    Bulk,
    RedirectedBulk,
}

#[derive(Clone, Copy)]
pub enum Exchange {
    Pipelined(usize),
    Large,
    Crowded,
    WithFindings,
}

impl Workload {
    pub async fn run(self, contender: &Contender, calls: &Arc<Calls>) -> Result<Figures> {
        match self {
            Self::Calls { connections, tasks, exchange } => {
                let (mut open, memory) = relate(contender, calls, connections).await?;
                let mut shares: Vec<_> =
                    (0..tasks).map(|_| open.split_off(open.len() - connections / tasks)).collect();
                shares = exchange_for(WARM_UP, shares, exchange, calls).await?.0;
                let (cpu, started) = (contender.processes.cpu()?, Instant::now());
                let (_open, latencies) = exchange_for(MEASURED, shares, exchange, calls).await?;
                let mut figures = timing(contender.processes.cpu()? - cpu, started.elapsed(), latencies);
                figures.extend((connections > 500).then_some(("KiB per connection", memory)));
                Ok(figures)
            }
            Self::Connect => {
                connect(contender, calls, 50).await?;
                let (cpu, started) = (contender.processes.cpu()?, Instant::now());
                let latencies = connect(contender, calls, 300).await?;
                Ok(timing(contender.processes.cpu()? - cpu, started.elapsed(), latencies))
            }
            Self::Idle { connections } => {
                let before = contender.processes.memory_kib()?;
                let (open, idle) = relate(contender, calls, connections).await?;
                let exchanges = stream::iter(open).map(|mut connection| async move {
                    exchange_large(&mut connection, calls).await?;
                    connection.shrink().await
                });
                let _open: Vec<_> = exchanges.buffer_unordered(8).try_collect().await?;
                let after = (contender.processes.memory_kib()? - before) / connections as f64;
                Ok(vec![("KiB idle", idle), ("KiB after", after)])
            }
            Self::Anonymous { connections } => {
                // A model's first login must reach the controller.
                contender.front.log_in(0, calls).await?.close().await?;
                tokio::time::sleep(WARM_UP).await;
                let before = backend::open_websockets();
                let logins = stream::iter(0..connections).map(|number| contender.front.log_in(number, calls));
                let _open: Vec<_> = logins.buffer_unordered(8).try_collect().await?;
                tokio::time::sleep(WARM_UP).await;
                Ok(vec![("to the controller", backend::open_websockets() as f64 - before as f64)])
            }
            Self::Bulk => bulk::to_service(contender).await,
            Self::RedirectedBulk => bulk::redirected(contender).await,
        }
    }
}

/// Returns the connections, and the memory that each added.
async fn relate(contender: &Contender, calls: &Calls, count: usize) -> Result<(Vec<Connection>, f64)> {
    let before = contender.processes.memory_kib()?;
    let opening = stream::iter(0..count).map(|number| contender.front.relate(number, calls));
    let open = opening.buffer_unordered(8).try_collect().await?;
    ensure!(backend::open_websockets() >= count, "not every connection is relayed");
    Ok((open, (contender.processes.memory_kib()? - before) / count as f64))
}

async fn connect(contender: &Contender, calls: &Calls, count: usize) -> Result<Vec<Duration>> {
    let once = |number| async move {
        let started = Instant::now();
        let mut connection = contender.front.log_in(number, calls).await?;
        // A login alone would not reach the controller.
        connection.call(&calls.watch).await?;
        let latency = started.elapsed();
        connection.close().await.map(|()| latency)
    };
    stream::iter(0..count).map(once).buffer_unordered(8).try_collect().await
}

/// Returns the connections, and the latency of every call.
async fn exchange_for(
    duration: Duration,
    shares: Vec<Vec<Connection>>,
    exchange: Exchange,
    calls: &Arc<Calls>,
) -> Result<(Vec<Vec<Connection>>, Vec<Duration>)> {
    let (deadline, mut tasks) = (Instant::now() + duration, JoinSet::new());
    for mut share in shares {
        let calls = calls.clone();
        tasks.spawn(async move {
            let mut latencies = Vec::new();
            for turn in (0..share.len()).cycle().take_while(|_| Instant::now() < deadline) {
                exchange_once(&mut share[turn], exchange, &calls, &mut latencies).await?;
            }
            anyhow::Ok((share, latencies))
        });
    }
    let (shares, latencies): (Vec<_>, Vec<_>) = tasks.join_all().await.into_iter().collect::<Result<_>>()?;
    Ok((shares, latencies.concat()))
}

async fn exchange_once(
    connection: &mut Connection,
    exchange: Exchange,
    calls: &Calls,
    latencies: &mut Vec<Duration>,
) -> Result<()> {
    let started = Instant::now();
    match exchange {
        Exchange::Pipelined(depth) => {
            for _ in 0..depth {
                connection.queue(&calls.publish).await?;
            }
            for _ in 0..depth {
                connection.reply().await?;
                latencies.push(started.elapsed());
            }
        }
        Exchange::Crowded => {
            connection.call(&calls.publish_crowded).await?;
            latencies.push(started.elapsed());
        }
        Exchange::WithFindings => {
            static SENT: AtomicUsize = AtomicUsize::new(0);
            let changes = &calls.publish_findings;
            connection.call(&changes[SENT.fetch_add(1, Relaxed) % changes.len()]).await?;
            latencies.push(started.elapsed());
        }
        Exchange::Large => {
            exchange_large(connection, calls).await?;
            latencies.push(started.elapsed());
        }
    }
    Ok(())
}

async fn exchange_large(connection: &mut Connection, calls: &Calls) -> Result<()> {
    connection.call(&calls.publish_large).await?;
    ensure!(connection.call(&calls.next).await?.len() > LARGE, "the event was cut short");
    Ok(())
}

fn timing(cpu: Duration, elapsed: Duration, mut latencies: Vec<Duration>) -> Figures {
    latencies.sort();
    let count = latencies.len();
    let percentile = |percent: usize| latencies[count * percent / 100].as_secs_f64() * 1e3;
    vec![
        ("CPU µs each", cpu.as_secs_f64() * 1e6 / count as f64),
        ("p50 ms", percentile(50)),
        ("p99 ms", percentile(99)),
        ("done per second", count as f64 / elapsed.as_secs_f64()),
    ]
}
