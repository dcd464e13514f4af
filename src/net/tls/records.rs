//! Drives rustls's unbuffered connections: bytes in, bytes out, and no I/O.
//!
//! No other file uses that API, which rustls's next major version drops. Then `Tls` can wrap tokio-rustls
//! behind the same methods, at 4 to 32 KiB for each idle connection.

use std::io;
use std::sync::Arc;

use rustls::client::UnbufferedClientConnection;
use rustls::pki_types::ServerName;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{
    ConnectionState, EncodeError, EncodeTlsData, EncryptError, UnbufferedStatus, WriteTraffic,
};
use rustls::{ClientConfig, CommonState, ServerConfig};

/// What rustls allows a handshake message when it does the buffering itself. A record is smaller.
pub const MAX_UNFINISHED: usize = 64 << 10;

pub struct Records {
    side: Side,
    /// The start of a record or handshake message. rustls must be shown it again at every step.
    unfinished: Vec<u8>,
    /// Ciphertext for the peer.
    pub output: Vec<u8>,
    has_peer_closed: bool,
    has_closed: bool,
    failure: Option<rustls::Error>,
}

enum Side {
    Server(UnbufferedServerConnection),
    Client(UnbufferedClientConnection),
}

/// What to do once rustls has no more records to process or send.
#[derive(Clone, Copy)]
enum Then<'a> {
    Wait,
    Encrypt(&'a [u8]),
    Close,
}

enum Step {
    Continue,
    PeerClosed,
    Done,
}

impl Records {
    pub fn server(config: Arc<ServerConfig>) -> io::Result<Self> {
        Self::start(Side::Server(UnbufferedServerConnection::new(config).map_err(invalid)?))
    }

    pub fn client(config: Arc<ClientConfig>, name: ServerName<'static>) -> io::Result<Self> {
        Self::start(Side::Client(UnbufferedClientConnection::new(config, name).map_err(invalid)?))
    }

    fn start(side: Side) -> io::Result<Self> {
        let (unfinished, output) = (Vec::new(), Vec::new());
        let mut records =
            Self { side, unfinished, output, has_peer_closed: false, has_closed: false, failure: None };
        records.emit(Then::Wait).map(|()| records)
    }

    pub fn state(&self) -> &CommonState {
        match &self.side {
            Side::Server(connection) => connection,
            Side::Client(connection) => connection,
        }
    }

    pub fn has_peer_closed(&self) -> bool {
        self.has_peer_closed
    }

    /// Never more than [`MAX_UNFINISHED`].
    pub fn unfinished_len(&self) -> usize {
        self.unfinished.len()
    }

    /// `input` is room for [`Records::unfinished_len`] bytes, followed by what has arrived.
    pub fn decrypt(&mut self, input: &mut [u8], take: &mut dyn FnMut(&[u8])) -> io::Result<()> {
        let unfinished = std::mem::take(&mut self.unfinished);
        input[..unfinished.len()].copy_from_slice(&unfinished);
        let used = self.drive(input, take, Then::Wait)?;
        // Data after close_notify is ignored.
        let rest = if self.has_peer_closed { &[] } else { &input[used..] };
        if rest.len() > MAX_UNFINISHED {
            return Err(self.fail(rustls::InvalidMessage::HandshakePayloadTooLarge.into()));
        }
        self.unfinished = rest.to_vec();
        Ok(())
    }

    pub fn encrypt(&mut self, plaintext: &[u8]) -> io::Result<()> {
        if self.has_closed {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        self.emit(Then::Encrypt(plaintext))
    }

    pub fn close(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.has_closed, true) { Ok(()) } else { self.emit(Then::Close) }
    }

    fn emit(&mut self, then: Then<'_>) -> io::Result<()> {
        let mut unfinished = std::mem::take(&mut self.unfinished);
        // No whole record is among these bytes, so there is no plaintext to lose.
        let used = self.drive(&mut unfinished, &mut |_| {}, then)?;
        unfinished.drain(..used);
        self.unfinished = unfinished;
        Ok(())
    }

    /// Returns how much of `input` is used up.
    fn drive(&mut self, input: &mut [u8], take: &mut dyn FnMut(&[u8]), then: Then<'_>) -> io::Result<usize> {
        if let Some(error) = &self.failure {
            return Err(invalid(error.clone()));
        }
        let mut used = 0;
        loop {
            let (discard, step) = self.step(&mut input[used..], take, then);
            used += discard;
            match step {
                Ok(Step::Continue) => {}
                Ok(Step::PeerClosed) => self.has_peer_closed = true,
                Ok(Step::Done) => return Ok(used),
                Err(error) => {
                    // rustls gives out its alert before it looks at any input.
                    while self.state().wants_write() && self.step(&mut [], take, Then::Wait).1.is_ok() {}
                    return Err(self.fail(error));
                }
            }
        }
    }

    fn step(
        &mut self,
        input: &mut [u8],
        take: &mut dyn FnMut(&[u8]),
        then: Then<'_>,
    ) -> (usize, Result<Step, rustls::Error>) {
        match &mut self.side {
            Side::Server(tls) => follow(tls.process_tls_records(input), take, then, &mut self.output),
            Side::Client(tls) => follow(tls.process_tls_records(input), take, then, &mut self.output),
        }
    }

    /// After this rustls is never called again: it may hold offsets into input that is gone.
    fn fail(&mut self, error: rustls::Error) -> io::Error {
        invalid(self.failure.insert(error).clone())
    }
}

fn follow<Data>(
    UnbufferedStatus { mut discard, state }: UnbufferedStatus<'_, '_, Data>,
    take: &mut dyn FnMut(&[u8]),
    then: Then<'_>,
    output: &mut Vec<u8>,
) -> (usize, Result<Step, rustls::Error>) {
    let step = state.and_then(|state| match (state, then) {
        (ConnectionState::ReadTraffic(mut traffic), _) => {
            while let Some(record) = traffic.next_record().transpose()? {
                discard += record.discard;
                take(record.payload);
            }
            Ok(Step::Continue)
        }
        (ConnectionState::EncodeTlsData(data), _) => append_encoded(data, output).map(|()| Step::Continue),
        (ConnectionState::TransmitTlsData(data), _) => {
            data.done();
            Ok(Step::Continue)
        }
        (ConnectionState::PeerClosed, _) => Ok(Step::PeerClosed),
        (ConnectionState::WriteTraffic(traffic), _) => {
            append_traffic(traffic, then, output).map(|()| Step::Done)
        }
        (ConnectionState::BlockedHandshake | ConnectionState::Closed, Then::Wait | Then::Close) => {
            Ok(Step::Done)
        }
        (other, _) => Err(rustls::Error::General(format!("TLS cannot go on in the state {other:?}"))),
    });
    (discard, step)
}

fn append_encoded<Data>(
    mut data: EncodeTlsData<'_, Data>,
    output: &mut Vec<u8>,
) -> Result<(), rustls::Error> {
    append(output, 0, |room| match data.encode(room) {
        Ok(written) => Ok(written),
        Err(EncodeError::InsufficientSize(short)) => Ok(short.required_size),
        Err(EncodeError::AlreadyEncoded) => Ok(0),
    })
}

fn append_traffic<Data>(
    mut traffic: WriteTraffic<'_, Data>,
    then: Then<'_>,
    output: &mut Vec<u8>,
) -> Result<(), rustls::Error> {
    let size = |outcome| match outcome {
        Ok(written) => Ok(written),
        Err(EncryptError::InsufficientSize(short)) => Ok(short.required_size),
        Err(EncryptError::EncryptExhausted) => Err(rustls::Error::EncryptError),
    };
    match then {
        Then::Wait => Ok(()),
        Then::Encrypt(data) => {
            append(output, data.len() + data.len() / 512 + 32, |room| size(traffic.encrypt(data, room)))
        }
        Then::Close => append(output, 0, |room| size(traffic.queue_close_notify(room))),
    }
}

/// `write` returns the size that it needs, and has written nothing if that is more than it was given.
fn append(
    output: &mut Vec<u8>,
    mut room: usize,
    mut write: impl FnMut(&mut [u8]) -> Result<usize, rustls::Error>,
) -> Result<(), rustls::Error> {
    let start = output.len();
    loop {
        output.resize(start + room, 0);
        let needed = write(&mut output[start..]).inspect_err(|_| output.truncate(start))?;
        if needed <= room {
            output.truncate(start + needed);
            return Ok(());
        }
        room = needed;
    }
}

fn invalid(error: rustls::Error) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}
