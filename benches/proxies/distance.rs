//! A long path, made in user space because not every kernel has netem.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use cmr_gateway::internal::sim::{Port, Server};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::time::{Instant, sleep, sleep_until};

pub fn relay(target: SocketAddr, round_trip: Duration) -> io::Result<Server> {
    Server::start(Port::ANY_ON_LOOPBACK, move |mut near| async move {
        // TCP's own handshake.
        sleep(round_trip).await;
        let mut far = TcpStream::connect(target).await?;
        far.set_nodelay(true)?;
        let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
        tokio::try_join!(delay(from_near, to_far, round_trip / 2), delay(from_far, to_near, round_trip / 2))
            .map(drop)
    })
}

async fn delay(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, by: Duration) -> io::Result<()> {
    let (sender, mut in_transit) = tokio::sync::mpsc::channel(256);
    let read = async move {
        loop {
            let mut chunk = Vec::with_capacity(16 << 10);
            if from.read_buf(&mut chunk).await? == 0
                || sender.send((Instant::now() + by, chunk)).await.is_err()
            {
                return Ok(());
            }
        }
    };
    let write = async {
        while let Some((due, chunk)) = in_transit.recv().await {
            sleep_until(due).await;
            to.write_all(&chunk).await?;
        }
        to.shutdown().await
    };
    tokio::try_join!(read, write).map(drop)
}
