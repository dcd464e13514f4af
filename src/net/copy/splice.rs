//! Moves bytes from socket to socket inside the kernel, through a pipe borrowed for the moment.

use std::future::poll_fn;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{CopyError, unless_blocked};

const PIPE_SIZE: usize = 1 << 20;
/// Together half of what Linux lets an ordinary user keep in pipes.
const MAX_PIPES: usize = 32;
const MAX_IDLE_PIPES: usize = 8;
const FLAGS: SpliceFlags = SpliceFlags::MOVE.union(SpliceFlags::NONBLOCK);

static IDLE: Mutex<Vec<Pipe>> = Mutex::new(Vec::new());
static OPEN: Semaphore = Semaphore::const_new(MAX_PIPES);

/// Waits for data on `from`, and moves up to a pipeful to `to`.
///
/// `None` leaves the next step to a plain read: there is no pipe to be had, or nothing came. Only a
/// plain read can tell why nothing came, because splicing also stops at TCP's urgent mark.
pub async fn once(from: &Socket, to: &Socket) -> Result<Option<usize>, CopyError> {
    let source = from.watched().map_err(CopyError::Read)?;
    poll_fn(|cx| source.poll_read_ready(cx)).await.map_err(CopyError::Read)?;
    let Some(pipe) = Pipe::take() else { return Ok(None) };
    let filled = match splice(&source, None, &pipe.inlet, None, PIPE_SIZE, FLAGS) {
        Ok(filled) => filled,
        // The last three come from sandboxes that have no splice.
        Err(Errno::AGAIN | Errno::INTR | Errno::INVAL | Errno::NOSYS | Errno::PERM) => 0,
        Err(errno) => return Err(CopyError::Read(errno.into())),
    };
    drop(source);
    pipe.drain(filled, to, || from.unwatch()).await.map_err(CopyError::Write)?;
    pipe.give_back();
    Ok((filled > 0).then_some(filled))
}

/// Dropping one closes it, so bytes left by a broken connection never reach another.
struct Pipe {
    outlet: OwnedFd,
    inlet: OwnedFd,
    _counted: SemaphorePermit<'static>,
}

impl Pipe {
    fn take() -> Option<Self> {
        if let Some(idle) = IDLE.lock().pop() {
            return Some(idle);
        }
        let counted = OPEN.try_acquire().ok()?;
        let (outlet, inlet) = pipe_with(PipeFlags::NONBLOCK | PipeFlags::CLOEXEC).ok()?;
        // If the system refuses, the pipe still works at its default size.
        let _ = fcntl_setpipe_size(&inlet, PIPE_SIZE);
        Some(Self { outlet, inlet, _counted: counted })
    }

    async fn drain(&self, mut left: usize, to: &Socket, if_blocked: impl Fn()) -> io::Result<()> {
        let to = &*to.watched()?;
        while left > 0 {
            poll_fn(|cx| to.poll_write_ready(cx)).await?;
            let sent =
                to.try_io(Interest::WRITABLE, || Ok(splice(&self.outlet, None, to, None, left, FLAGS)?));
            match unless_blocked(sent)? {
                Some(0) => return Err(io::ErrorKind::WriteZero.into()),
                Some(sent) => left -= sent,
                None => if_blocked(),
            }
        }
        Ok(())
    }

    /// Only for an empty pipe.
    fn give_back(self) {
        let mut idle = IDLE.lock();
        if idle.len() < MAX_IDLE_PIPES {
            idle.push(self);
        }
    }
}

/// A socket that can be taken out of the runtime's watch. While a slow reader holds a transfer back, each segment
/// that arrives from the sender would otherwise wake the thread for nothing.
///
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
