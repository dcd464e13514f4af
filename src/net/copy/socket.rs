//! A socket that can be taken out of the runtime's watch.
//!
//! tokio watches every socket for input all the time. While a slow reader holds a transfer back, each segment
//! that arrives from the sender would wake the thread for nothing.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::TcpStream;

/// `None` after the runtime has failed to add or remove it, which closes it.
pub struct Socket(Mutex<Option<State>>);

enum State {
    Watched(Arc<TcpStream>),
    Unwatched(std::net::TcpStream),
}

impl Socket {
    pub fn new(socket: TcpStream) -> Self {
        Self(Mutex::new(Some(State::Watched(Arc::new(socket)))))
    }

    /// It stays watched for as long as the result is held.
    pub fn watched(&self) -> io::Result<Arc<TcpStream>> {
        let mut state = self.0.lock();
        let socket = match state.take().ok_or(io::ErrorKind::NotConnected)? {
            State::Watched(socket) => socket,
            State::Unwatched(socket) => Arc::new(TcpStream::from_std(socket)?),
        };
        *state = Some(State::Watched(socket.clone()));
        Ok(socket)
    }

    /// Until its next use. It does nothing while the other direction waits on the socket.
    #[cfg(target_os = "linux")]
    pub fn unwatch(&self) {
        let mut state = self.0.lock();
        *state = match state.take() {
            Some(State::Watched(socket)) => match Arc::try_unwrap(socket) {
                Ok(socket) => socket.into_std().ok().map(State::Unwatched),
                Err(in_use) => Some(State::Watched(in_use)),
            },
            other => other,
        };
    }
}
