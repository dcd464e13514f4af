//! A stretch of network that can fall silent, or break every connection on it.

use std::net::SocketAddr;
use std::pin::pin;

use tokio::net::TcpStream;
use tokio::sync::watch;

use crate::harness::{Port, Server};

pub struct CuttableProxy {
    server: Server,
    state: watch::Sender<State>,
}

#[derive(Clone, Copy, Default)]
struct State {
    is_silent: bool,
    breaks: u64,
}

impl CuttableProxy {
    pub fn to(target: SocketAddr) -> Self {
        let (state, states) = watch::channel(State::default());
        let server = Server::start(Port::ANY_ON_LOOPBACK, move |near| carry(near, target, states.clone()));
        Self { server: server.unwrap(), state }
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    /// As when packets are dropped, nothing is told, and what was sent arrives afterwards.
    pub fn set_silent(&self, is_silent: bool) {
        self.state.send_modify(|state| state.is_silent = is_silent);
    }

    pub fn break_connections(&self) {
        self.state.send_modify(|state| state.breaks += 1);
    }
}

async fn carry(
    mut near: TcpStream,
    target: SocketAddr,
    mut states: watch::Receiver<State>,
) -> std::io::Result<()> {
    let mut state = *states.borrow_and_update();
    let mut copy = pin!(async {
        // Juju tells a reset from an orderly close, so each must arrive as what it was.
        near.set_zero_linger()?;
        let mut far = TcpStream::connect(target).await?;
        far.set_nodelay(true)?;
        tokio::io::copy_bidirectional(&mut near, &mut far).await?;
        socket2::SockRef::from(&near).set_linger(None)
    });
    let breaks = state.breaks;
    while state.breaks == breaks {
        tokio::select! {
            outcome = &mut copy, if !state.is_silent => return outcome,
            changed = states.changed() => changed.map_err(std::io::Error::other)?,
        }
        state = *states.borrow_and_update();
    }
    Ok(())
}
