//! Listening sockets that can be stopped and started, and two trivial things to serve on them.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

/// A port that is bound but not listening: callers are refused, and the kernel hands it to nobody who asks
/// for port 0. A listener that names it, with `SO_REUSEADDR`, still gets it.
pub struct Port {
    _socket: TcpSocket,
    address: SocketAddr,
}

impl Port {
    pub const ANY_ON_LOOPBACK: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

    pub fn reserve(address: SocketAddr) -> io::Result<Self> {
        let socket = bind(address)?;
        Ok(Self { address: socket.local_addr()?, _socket: socket })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

/// A listener and its connections, which all end when it is dropped.
pub struct Server {
    address: SocketAddr,
    stop: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl Server {
    /// An application that says `greeting` on a line and then echoes.
    pub fn workload(address: SocketAddr, greeting: &str) -> io::Result<Self> {
        let line = format!("{greeting}\n");
        Self::start(address, move |mut stream| {
            let line = line.clone();
            async move {
                stream.write_all(line.as_bytes()).await?;
                let (mut reader, mut writer) = stream.split();
                tokio::io::copy(&mut reader, &mut writer).await.map(drop)
            }
        })
    }

    /// Passes connections on unread. In front of one offerer, each relay is a node in a process of its own.
    pub fn relay(address: SocketAddr, target: SocketAddr) -> io::Result<Self> {
        Self::start(address, move |mut stream| async move {
            let mut onward = TcpStream::connect(target).await?;
            onward.set_nodelay(true)?;
            tokio::io::copy_bidirectional(&mut stream, &mut onward).await.map(drop)
        })
    }

    /// Runs `serve` on each connection.
    pub fn start<F>(address: SocketAddr, serve: impl Fn(TcpStream) -> F + Send + 'static) -> io::Result<Self>
    where
        F: Future<Output = io::Result<()>> + Send + 'static,
    {
        let listener = bind(address)?.listen(4096)?;
        let (address, stop) = (listener.local_addr()?, CancellationToken::new());
        let stopped = stop.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Some(accepted) = stopped.run_until_cancelled(listener.accept()).await {
                while connections.try_join_next().is_some() {}
                match accepted.and_then(|(stream, _)| stream.set_nodelay(true).map(|()| stream)) {
                    Ok(stream) => drop(connections.spawn(serve(stream))),
                    // Probably out of descriptors: do not spin.
                    Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                }
            }
            drop(listener);
            connections.shutdown().await;
        });
        Ok(Self { address, stop, task: AbortOnDropHandle::new(task) })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns once every socket is closed.
    pub async fn stop(self) {
        self.stop.cancel();
        let _ = self.task.await;
    }
}
