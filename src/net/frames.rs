//! WebSocket framing with no I/O and no buffer of its own between messages.
//!
//! tungstenite parses and writes the headers. Its connection type is not used here, because it keeps
//! its buffers at their largest size and cannot say how much it holds.

use std::io::Cursor;

use tokio_tungstenite::tungstenite::protocol::frame::FrameHeader;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Control, Data, OpCode};

const TEXT: OpCode = OpCode::Data(Data::Text);
const MAX_HEADER: usize = 14;
const MAX_CONTROL_PAYLOAD: usize = 125;
/// The most that is allocated for a frame before its payload arrives.
const MAX_RESERVED: usize = 16 << 10;
/// A message has advanced when it has grown by this much. Otherwise a byte now and then would keep it for ever.
const PROGRESS_STEP: usize = 16 << 10;
/// What is encrypted in one go.
const PIECE: usize = 128 << 10;

/// All zeroes for a frame that has none.
type Mask = [u8; 4];

#[derive(Debug, PartialEq, Eq)]
pub enum Received {
    Message(Vec<u8>),
    Ping(Vec<u8>),
    Close,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadFrame {
    TooLarge,
    Protocol,
}

/// The end that we are to the peer. Clients mask their frames, and servers must not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Server,
    Client,
}

pub struct Reader {
    role: Role,
    header: [u8; MAX_HEADER],
    header_len: usize,
    frame: Option<Frame>,
    /// `Some` between a message's first frame and its last.
    message: Option<Vec<u8>>,
    control: Vec<u8>,
    finished: usize,
}

/// Changes whenever an unfinished message advances, or another follows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    message: usize,
    steps: usize,
}

struct Frame {
    opcode: OpCode,
    is_final: bool,
    mask: Mask,
    remaining: usize,
}

impl Reader {
    pub fn new(role: Role) -> Self {
        Self {
            role,
            header: [0; MAX_HEADER],
            header_len: 0,
            frame: None,
            message: None,
            control: Vec::new(),
            finished: 0,
        }
    }

    /// What has arrived of an unfinished message. Spare capacity is untouched, and so takes no memory.
    pub fn held(&self) -> usize {
        self.message.as_ref().map_or(0, Vec::len)
    }

    /// `None` between messages.
    pub fn progress(&self) -> Option<Progress> {
        Some(Progress { message: self.finished, steps: self.message.as_ref()?.len() / PROGRESS_STEP })
    }

    /// Consumes `input` up to the end of the next message, or else all of it.
    pub fn next(&mut self, input: &mut &[u8], limit: usize) -> Result<Option<Received>, BadFrame> {
        loop {
            let mut frame = match self.frame.take() {
                Some(frame) => frame,
                None => match self.read_header(input)? {
                    Some((header, length)) => self.begin(&header, length, limit)?,
                    None => return Ok(None),
                },
            };
            let payload = match frame.opcode {
                OpCode::Data(_) => self.message.get_or_insert_default(),
                OpCode::Control(_) => &mut self.control,
            };
            let (arrived, rest) = input.split_at(frame.remaining.min(input.len()));
            append_masked(payload, arrived, &mut frame.mask);
            *input = rest;
            frame.remaining -= arrived.len();
            if frame.remaining > 0 {
                self.frame = Some(frame);
                return Ok(None);
            }
            match frame.opcode {
                OpCode::Data(_) if frame.is_final => {
                    self.finished = self.finished.wrapping_add(1);
                    return Ok(self.message.take().map(Received::Message));
                }
                OpCode::Data(_) => {}
                OpCode::Control(Control::Close) => return Ok(Some(Received::Close)),
                OpCode::Control(Control::Ping) => {
                    return Ok(Some(Received::Ping(std::mem::take(&mut self.control))));
                }
                OpCode::Control(_) => self.control.clear(),
            }
        }
    }

    fn read_header(&mut self, input: &mut &[u8]) -> Result<Option<(FrameHeader, u64)>, BadFrame> {
        let (before, taken) = (self.header_len, input.len().min(MAX_HEADER - self.header_len));
        self.header[before..before + taken].copy_from_slice(&input[..taken]);
        let mut cursor = Cursor::new(&self.header[..before + taken]);
        let parsed = FrameHeader::parse(&mut cursor).map_err(|_| BadFrame::Protocol)?;
        let used = if parsed.is_some() { cursor.position() as usize - before } else { taken };
        self.header_len = if parsed.is_some() { 0 } else { before + taken };
        *input = &input[used..];
        Ok(parsed)
    }

    fn begin(&mut self, header: &FrameHeader, length: u64, limit: usize) -> Result<Frame, BadFrame> {
        let length = usize::try_from(length).map_err(|_| BadFrame::TooLarge)?;
        let is_in_order = match header.opcode {
            OpCode::Data(kind) => (kind == Data::Continue) == self.message.is_some(),
            OpCode::Control(_) => header.is_final && length <= MAX_CONTROL_PAYLOAD,
        };
        let has_extension = header.rsv1 || header.rsv2 || header.rsv3;
        if !is_in_order || has_extension || header.mask.is_some() != (self.role == Role::Server) {
            return Err(BadFrame::Protocol);
        }
        if let OpCode::Data(_) = header.opcode {
            let message = self.message.get_or_insert_default();
            if length > limit.saturating_sub(message.len()) {
                return Err(BadFrame::TooLarge);
            }
            message.reserve(length.min(MAX_RESERVED));
        }
        let mask = header.mask.unwrap_or_default();
        Ok(Frame { opcode: header.opcode, is_final: header.is_final, mask, remaining: length })
    }
}

/// Frames waiting to be sent together.
pub struct Outbox {
    role: Role,
    bytes: Vec<u8>,
    /// How many of them have been passed on.
    given: usize,
}

impl Outbox {
    pub fn new(role: Role) -> Self {
        Self { role, bytes: Vec::new(), given: 0 }
    }

    pub fn message(&mut self, payload: &[u8]) {
        self.joined_message(&[payload]);
    }

    pub fn joined_message(&mut self, parts: &[&[u8]]) {
        self.push(TEXT, parts);
    }

    /// A large one stays in its own memory, which is quicker than having the kernel clear as much again.
    pub fn owned_message(&mut self, mut payload: Vec<u8>) {
        if !self.is_empty() || payload.len() < PIECE {
            return self.message(&payload);
        }
        let mask = self.push_header(TEXT, payload.len());
        let (words, tail) = payload.as_chunks_mut();
        words.iter_mut().for_each(|word| *word = masked(*word, mask));
        tail.iter_mut().zip(mask).for_each(|(byte, key)| *byte ^= key);
        payload.splice(..0, std::mem::take(&mut self.bytes));
        self.bytes = payload;
    }

    pub fn pong(&mut self, payload: &[u8]) {
        self.push(OpCode::Control(Control::Pong), &[payload]);
    }

    pub fn close(&mut self, code: u16, reason: &str) {
        let reason = &reason[..reason.floor_char_boundary(MAX_CONTROL_PAYLOAD - 2)];
        self.push(OpCode::Control(Control::Close), &[&code.to_be_bytes(), reason.as_bytes()]);
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Nothing is freed before the last piece has been given.
    pub fn held(&self) -> usize {
        self.bytes.len()
    }

    /// Hands the next piece to `send`, so that a large message is never encrypted in one go.
    pub fn give<T>(&mut self, send: impl FnOnce(&[u8]) -> T) -> T {
        let end = self.bytes.len().min(self.given + PIECE);
        let outcome = send(&self.bytes[self.given..end]);
        self.given = end;
        if end == self.bytes.len() {
            *self = Self::new(self.role);
        }
        outcome
    }

    /// All that has not been given.
    pub fn take(&mut self) -> Vec<u8> {
        self.bytes.drain(..std::mem::take(&mut self.given));
        std::mem::take(&mut self.bytes)
    }

    fn push(&mut self, opcode: OpCode, parts: &[&[u8]]) {
        let length = parts.iter().map(|part| part.len()).sum();
        self.bytes.reserve(MAX_HEADER + length);
        let mut mask = self.push_header(opcode, length);
        parts.iter().for_each(|part| append_masked(&mut self.bytes, part, &mut mask));
    }

    /// Returns the mask for the payload.
    fn push_header(&mut self, opcode: OpCode, length: usize) -> Mask {
        let mask = (self.role == Role::Client).then(|| fastrand::u32(..).to_ne_bytes());
        // Writing to a vector cannot fail.
        let _ = FrameHeader { opcode, mask, ..FrameHeader::default() }.format(length as u64, &mut self.bytes);
        mask.unwrap_or_default()
    }
}

/// Leaves `mask` as the next byte needs it. One pass is quicker than a copy even with no mask: on AMD processors,
/// glibc copies twelve times as slowly between addresses that differ by a frame's header and whole pages.
fn append_masked(to: &mut Vec<u8>, bytes: &[u8], mask: &mut Mask) {
    let ((words, tail), key) = (bytes.as_chunks(), *mask);
    to.reserve(bytes.len());
    to.extend(words.iter().flat_map(|word| masked(*word, key)));
    for (byte, key) in tail.iter().zip(key) {
        to.push(byte ^ key);
    }
    *mask = u32::from_le_bytes(key).rotate_right(8 * tail.len() as u32).to_le_bytes();
}

fn masked(word: [u8; 4], mask: Mask) -> [u8; 4] {
    (u32::from_ne_bytes(word) ^ u32::from_ne_bytes(mask)).to_ne_bytes()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tokio_tungstenite::tungstenite::protocol::frame::Frame;
    use tokio_tungstenite::tungstenite::{self, Message, WebSocket};

    use super::*;

    /// What tungstenite sends as a client.
    fn written(frames: Vec<Frame>) -> Vec<u8> {
        let mut client =
            WebSocket::from_raw_socket(Cursor::new(Vec::new()), tungstenite::protocol::Role::Client, None);
        frames.into_iter().for_each(|frame| client.send(Message::Frame(frame)).unwrap());
        client.get_ref().get_ref().clone()
    }

    fn read(bytes: &[u8], chunk: usize, limit: usize) -> Result<Vec<Received>, BadFrame> {
        let (mut reader, mut received) = (Reader::new(Role::Server), Vec::new());
        for mut input in bytes.chunks(chunk) {
            while let Some(next) = reader.next(&mut input, limit)? {
                received.push(next);
            }
        }
        assert_eq!(reader.held(), 0);
        Ok(received)
    }

    fn fragments(parts: &[Vec<u8>]) -> Vec<Frame> {
        let kind = |index| OpCode::Data(if index == 0 { Data::Binary } else { Data::Continue });
        parts
            .iter()
            .enumerate()
            .map(|(i, part)| Frame::message(part.clone(), kind(i), i + 1 == parts.len()))
            .collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn fragments_are_joined_however_the_bytes_arrive(
            parts in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..300), 2..5),
            chunk in 1..400_usize,
        ) {
            let mut frames = fragments(&parts);
            frames.insert(1, Frame::ping(b"hi".to_vec()));
            frames.insert(1, Frame::pong(b"unasked".to_vec()));
            frames.push(Frame::close(None));
            let whole = parts.concat();
            let limit = whole.len();
            let expected = vec![Received::Ping(b"hi".to_vec()), Received::Message(whole), Received::Close];
            prop_assert_eq!(read(&written(frames), chunk, limit), Ok(expected));
        }
    }

    #[test]
    fn tungstenite_reads_what_the_outbox_writes() {
        for size in [0, 125, 126, 65_535, 65_536, PIECE + 1] {
            let (mut outbox, text) = (Outbox::new(Role::Client), "x".repeat(size));
            outbox.owned_message(text.clone().into());
            outbox.owned_message(text.clone().into());
            outbox.joined_message(&[b"a", text.as_bytes(), b"bc"]);
            outbox.close(1011, &"é".repeat(100));
            let stream = Cursor::new(outbox.take());
            let mut server = WebSocket::from_raw_socket(stream, tungstenite::protocol::Role::Server, None);
            for expected in [&text, &text, &format!("a{text}bc")] {
                assert_eq!(server.read().unwrap(), Message::text(expected));
            }
            assert!(
                matches!(server.read().unwrap(), Message::Close(Some(frame)) if u16::from(frame.code) == 1011)
            );
        }
    }

    #[test]
    fn the_limit_counts_all_fragments_and_acts_on_the_header() {
        let bytes = written(fragments(&[vec![0; 60], vec![0; 41]]));
        assert_eq!(read(&bytes[..bytes.len() - 41], 7, 100), Err(BadFrame::TooLarge));
        assert_eq!(read(&[&[0x82, 0xff][..], &[0xff; 12]].concat(), 7, 100), Err(BadFrame::TooLarge));
    }

    #[test]
    fn only_bytes_that_have_arrived_are_held_or_count_as_progress() {
        let bytes = written(fragments(&[vec![0; 1 << 20]]));
        let mut reader = Reader::new(Role::Server);
        let mut feed = |mut input: &[u8]| {
            assert_eq!(reader.next(&mut input, usize::MAX), Ok(None));
            (reader.held(), reader.progress().unwrap())
        };
        let (held, begun) = feed(&bytes[..MAX_HEADER]);
        assert_eq!(held, 0);
        assert_eq!(feed(&[0; PROGRESS_STEP - 1]), (PROGRESS_STEP - 1, begun));
        assert_ne!(feed(&[0]).1, begun);
    }

    #[test]
    fn the_outbox_gives_bounded_pieces_in_order() {
        let (mut outbox, mut sent) = (Outbox::new(Role::Client), Vec::new());
        let large: Vec<u8> = (0..3 * PIECE).map(|n| (n % 251) as u8).collect();
        outbox.message(&large);
        outbox.give(|piece| sent.extend_from_slice(piece));
        assert_eq!(sent.len(), PIECE);
        outbox.message(b"next");
        sent.extend(outbox.take());
        assert!(read(&sent, 4096, usize::MAX) == Ok([large, b"next".to_vec()].map(Received::Message).into()));
    }

    #[test]
    fn frames_out_of_order_or_unmasked_are_refused() {
        let start = Frame::message(vec![1], OpCode::Data(Data::Text), false);
        let continuation = Frame::message(vec![1], OpCode::Data(Data::Continue), true);
        for bytes in [
            written(vec![continuation]),
            written(vec![start.clone(), start]),
            written(vec![Frame::ping(vec![0; 126])]),
            vec![0x81, 0x01, b'x'],
            vec![0xc1, 0x80, 0, 0, 0, 0],
            vec![0x83, 0x80, 0, 0, 0, 0],
        ] {
            assert_eq!(read(&bytes, 3, 100), Err(BadFrame::Protocol), "{bytes:?}");
        }
    }
}
