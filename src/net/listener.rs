//! Listening sockets.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream, UdpSocket};

/// Room for a consuming controller that reconnects everything at once. The kernel may allow less.
const BACKLOG: i32 = 8192;

/// Accepted sockets inherit the options set here, which saves setting them on each.
pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_nonblocking(true)?;
    socket.set_tcp_nodelay(true)?;
    // A watcher may be silent for weeks, so only TCP can tell that its caller has gone.
    let keepalive =
        TcpKeepalive::new().with_time(Duration::from_secs(75)).with_interval(Duration::from_secs(15));
    socket.set_tcp_keepalive(&keepalive)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

pub fn bind_udp(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    UdpSocket::from_std(socket.into())
}

/// Returns the connections that were waiting to be accepted, which just dropping the listener would reset.
pub fn close(listener: TcpListener) -> Vec<(TcpStream, SocketAddr)> {
    let Ok(listener) = listener.into_std() else { return Vec::new() };
    let waiting: Vec<_> = (0..BACKLOG).map_while(|_| listener.accept().ok()).collect();
    drop(listener);
    let register = |(socket, peer): (std::net::TcpStream, _)| {
        socket.set_nonblocking(true).ok()?;
        Some((TcpStream::from_std(socket).ok()?, peer))
    };
    waiting.into_iter().filter_map(register).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn closing_keeps_those_who_had_connected() {
        let listener = bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = listener.local_addr().unwrap();
        let caller = TcpStream::connect(address).await.unwrap();
        let peers: Vec<_> = close(listener).into_iter().map(|(_, peer)| peer).collect();
        assert_eq!(peers, [caller.local_addr().unwrap()]);
    }
}
