//! Parsers of byte streams: the result must not depend on how the bytes were cut into reads.

use std::io::Cursor;

use futures_util::FutureExt;
use tokio::io::AsyncReadExt;
use tokio_tungstenite::tungstenite::protocol::frame::FrameHeader;
use tokio_tungstenite::tungstenite::protocol::frame::coding::OpCode;

use crate::link::hello::{self, Answer, Hello};
use crate::link::message::{Notice, Opening};
use crate::link::record::{Decoder, Record};
use crate::net::frames::{BadFrame, Outbox, Reader, Received, Role};
use crate::net::proxy_header;
use crate::text::printable;

/// A size for reads, taken from the input so that the fuzzer varies it.
fn piece(input: &[u8]) -> usize {
    1 + usize::from(input.last().copied().unwrap_or(0) % 16)
}

pub fn proxy_header(input: &[u8]) {
    let read = |cut: usize| {
        let mut stream = (&input[..cut]).chain(&input[cut..]);
        let caller = proxy_header::read(&mut stream).now_or_never().unwrap().ok()?;
        let (first, second) = stream.into_inner();
        Some((caller, input.len() - first.len() - second.len()))
    };
    let whole = read(0);
    assert_eq!(read(input.len().min(piece(input))), whole);
    let Some((caller, consumed)) = whole else { return };
    let length = match input {
        [b'P', ..] => memchr::memmem::find(input, b"\r\n").unwrap() + 2,
        _ => 16 + usize::from(u16::from_be_bytes([input[14], input[15]])),
    };
    assert!(consumed == length && consumed <= 4096);
    assert!(caller.is_none_or(|caller| caller.ip() == caller.ip().to_canonical()));
}

const MESSAGE_LIMIT: usize = 300;

pub fn frames(input: &[u8]) {
    for (role, peer) in [(Role::Server, Role::Client), (Role::Client, Role::Server)] {
        let whole = read_frames(role, input, usize::MAX);
        assert_eq!(read_frames(role, input, piece(input)), whole);
        let mut by_the_book = messages_by_the_book(input).into_iter();
        for received in whole.0 {
            let Received::Message(message) = received else { continue };
            assert!(message.len() <= MESSAGE_LIMIT && by_the_book.next().as_ref() == Some(&message));
            let mut outbox = Outbox::new(peer);
            outbox.message(&message);
            assert_eq!(read_frames(role, &outbox.take(), 7), (vec![Received::Message(message)], None));
        }
    }
}

fn read_frames(role: Role, input: &[u8], piece: usize) -> (Vec<Received>, Option<BadFrame>) {
    let (mut reader, mut received) = (Reader::new(role), Vec::new());
    for mut rest in input.chunks(piece) {
        loop {
            match reader.next(&mut rest, MESSAGE_LIMIT) {
                Ok(Some(Received::Close)) => return (received, None),
                Ok(Some(next)) => received.push(next),
                Ok(None) => break,
                Err(error) => return (received, Some(error)),
            }
        }
        assert!(rest.is_empty() && reader.held() <= 2 * MESSAGE_LIMIT);
    }
    (received, None)
}

/// The plainest reading of whole frames, which checks nothing.
fn messages_by_the_book(input: &[u8]) -> Vec<Vec<u8>> {
    let (mut cursor, mut messages, mut message) = (Cursor::new(input), Vec::new(), Vec::new());
    while let Ok(Some((header, length))) = FrameHeader::parse(&mut cursor) {
        let Some(payload) = input[cursor.position() as usize..].get(..length as usize) else { break };
        cursor.set_position(cursor.position() + length);
        if let OpCode::Data(_) = header.opcode {
            let mask = header.mask.unwrap_or_default();
            message.extend(payload.iter().zip(mask.iter().cycle()).map(|(byte, key)| byte ^ key));
            messages.extend(header.is_final.then(|| std::mem::take(&mut message)));
        }
    }
    messages
}

/// Every header of the link protocol.
pub fn link(input: &[u8]) {
    if let Ok(head) = hello::read_head(&mut &input[..]).now_or_never().unwrap() {
        assert!(input.starts_with(&head) && head.len() <= 8 << 10);
        assert!(memchr::memmem::find(&head, b"\r\n\r\n").is_none_or(|end| end + 4 == head.len()));
    }
    let is_safe = |text: &String| printable(text) == *text;
    if let Ok(hello) = Hello::parse(input) {
        assert!(is_safe(&hello.host) && is_safe(&hello.release));
        let again = Hello::parse(hello.render().as_bytes()).unwrap();
        assert_eq!(
            (again.versions, again.purpose, again.token),
            (hello.versions, hello.purpose, hello.token)
        );
    }
    match Answer::parse(input) {
        Ok(Answer::Welcome(welcome)) => {
            assert!(is_safe(&welcome.release) && welcome.targets.iter().all(is_safe))
        }
        Ok(Answer::Refusal { code, detail, .. }) => assert!(is_safe(&code) && is_safe(&detail)),
        Err(_) => {}
    }
    if let Ok(notice) = Notice::parse(input) {
        assert_eq!(Notice::parse(&notice.render()), Ok(notice));
    }
    let mut lines = input.split(|&byte| byte == b'\n');
    let mut request = http::Request::post(lines.next().unwrap_or_default());
    for (name, value) in ["cmr-target", "cmr-caller"].into_iter().zip(lines) {
        request = request.header(name, value);
    }
    if let Some(opening) = request.body(()).ok().and_then(|request| Opening::parse(&request).ok()) {
        assert_eq!(Opening::parse(&opening.render().unwrap()), Ok(opening));
    }
    assert_eq!(records(input, piece(input)), records(input, usize::MAX));
}

/// The data, and each other record with the offset in the data at which it came.
fn records(input: &[u8], piece: usize) -> (Vec<u8>, Vec<(usize, Record<'_>)>) {
    let (mut decoder, mut data, mut others) = (Decoder::default(), Vec::new(), Vec::new());
    for mut rest in input.chunks(piece) {
        while let Some(record) = decoder.next(&mut rest) {
            match record {
                Record::Data(payload) => data.extend(payload),
                other => others.push((data.len(), other)),
            }
        }
        assert!(rest.is_empty());
    }
    (data, others)
}
