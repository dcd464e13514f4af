//! The bytes of protocol version 1. Deployed hubs and sites depend on them: add tests, change none.

use proptest::prelude::*;

use crate::link::hello::{Answer, Hello, Purpose, VERSIONS, Welcome, read_head};
use crate::link::message::{Notice, Opening};
use crate::link::protocol::window;
use crate::link::record::{Decoder, Record};
use crate::secret::Secret;

const HELLO: &str = "GET /cmr-gateway/link HTTP/1.1\r\nHost: hub.example.com:443\r\nConnection: Upgrade\r\n\
    Upgrade: cmr-gateway-link\r\nCmr-Versions: 1\r\nCmr-Purpose: serve\r\nCmr-Release: 0.1.0\r\n\
    Authorization: Bearer a.b.c\r\n\r\n";
const WELCOME: &str = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\n\
    Upgrade: cmr-gateway-link\r\nCmr-Version: 1\r\nCmr-Release: 0.1.0\r\n\r\n";
const CHECKED: &str = "HTTP/1.1 204 No Content\r\nConnection: close\r\nCmr-Version: 1\r\n\
    Cmr-Release: 0.1.0\r\nCmr-Targets: postgres, prod\r\n\r\n";
const REFUSAL: &str = "HTTP/1.1 403 Refused\r\nConnection: close\r\nContent-Length: 0\r\n\
    Cmr-Refusal: link_revoked\r\nCmr-Detail: why\r\n\r\n";
const RECORDS: &[u8] = b"\x00\x00\x00\x02hi\x80\x01\x02\x03\x81\x00\x01\x00\x82\x00\x00\x00";

fn with_unknown_header(head: &str) -> Vec<u8> {
    head.replacen("\r\n", "\r\nCmr-Later: 1\r\n", 1).into_bytes()
}

fn decode(mut input: &[u8]) -> Vec<Record<'_>> {
    let mut decoder = Decoder::default();
    std::iter::from_fn(|| decoder.next(&mut input)).collect()
}

#[test]
fn the_hello() {
    let hello = Hello {
        host: "hub.example.com:443".into(),
        versions: vec![1],
        purpose: Purpose::Serve,
        release: "0.1.0".into(),
        token: Secret::new("a.b.c"),
    };
    assert!(VERSIONS.contains(&1));
    assert_eq!(hello.render(), HELLO);
    assert_eq!(Hello::parse(&with_unknown_header(HELLO)).unwrap(), hello);
    assert_eq!(Hello { purpose: Purpose::Check, ..hello }.render(), HELLO.replace("serve", "check"));
}

#[test]
fn the_highest_common_version_wins() {
    let hello = Hello::parse(HELLO.replace("Versions: 1", "Versions: 3, 1, next,2").as_bytes()).unwrap();
    assert_eq!([&[1][..], &[1, 2, 4], &[4]].map(|own| hello.best_version(own)), [Some(1), Some(2), None]);
}

#[test]
fn the_answers() {
    let welcome =
        |purpose, targets| Answer::Welcome(Welcome { purpose, version: 1, release: "0.1.0".into(), targets });
    for (bytes, answer) in [
        (WELCOME, welcome(Purpose::Serve, vec![])),
        (CHECKED, welcome(Purpose::Check, vec!["postgres".into(), "prod".into()])),
        (REFUSAL, Answer::Refusal { status: 403, code: "link_revoked".into(), detail: "why".into() }),
    ] {
        assert_eq!(answer.render(), bytes);
        assert_eq!(Answer::parse(&with_unknown_header(bytes)).unwrap(), answer);
    }
}

#[test]
fn the_requests_that_open_streams() {
    let caller = Opening::Caller { target: "prod".into(), peer: "[2001:db8::1]:5".parse().unwrap() };
    for (opening, expected) in [
        (Opening::Control, "POST https://site/control {}"),
        (caller, r#"POST https://site/caller {"cmr-target": "prod", "cmr-caller": "[2001:db8::1]:5"}"#),
    ] {
        let mut request = opening.render().unwrap();
        assert_eq!(format!("{} {} {:?}", request.method(), request.uri(), request.headers()), expected);
        request.headers_mut().insert("cmr-later", 1.into());
        assert_eq!(Opening::parse(&request).unwrap(), opening);
    }
    assert!(Opening::parse(&http::Request::post("https://site/later").body(()).unwrap()).is_err());
}

#[test]
fn the_notices() {
    let notice = Notice { draining: true, other_hubs: false, ends_relays: false, targets: None };
    assert_eq!(notice.render(), b"{\"draining\":true,\"other_hubs\":false}\n");
    assert_eq!(Notice::parse(b"{\"later\":[1],\"draining\":true}\n").unwrap(), notice);
    let line = Notice { ends_relays: true, ..notice.clone() }.render();
    assert_eq!(line, b"{\"draining\":true,\"other_hubs\":false,\"ends_relays\":true}\n");
    let listing = |name: String| Notice { targets: Some([name].into()), ..notice.clone() }.render();
    assert_eq!(listing("pg".into()), b"{\"draining\":true,\"other_hubs\":false,\"targets\":[\"pg\"]}\n");
    assert_eq!(listing("x".repeat(16 << 10)), notice.render(), "a line that is too long would end the link");
}

#[test]
fn the_records() {
    let records = [Record::Data(b"hi"), Record::Credit(0x01_02_03), Record::Return(256), Record::End];
    let mut bytes: Vec<u8> = records.iter().flat_map(Record::header).collect();
    bytes.splice(4..4, *b"hi");
    assert_eq!(bytes, RECORDS);
    assert_eq!(decode(&[b"\x7f\x00\x00\x03\x82\x00\x00\xff\x00\x00\x09", RECORDS].concat()), records);
    assert_eq!(window::INITIAL, 65_536);
}

#[tokio::test]
async fn a_head_is_read_exactly_and_never_without_bound() {
    let input = format!("{WELCOME}PRI *");
    assert_eq!(read_head(&mut input.as_bytes()).await.unwrap(), WELCOME.as_bytes());
    let mut endless = tokio::io::AsyncReadExt::chain(&b"GET /"[..], tokio::io::repeat(b'a'));
    assert!(Hello::parse(&read_head(&mut endless).await.unwrap()).is_err());
}

proptest! {
    #[test]
    fn damaged_heads_never_panic_or_steer_a_terminal(at: prop::sample::Index, damage: Vec<u8>) {
        for head in [HELLO, CHECKED, REFUSAL] {
            let mut head = head.as_bytes().to_vec();
            let at = at.index(head.len());
            head.splice(at..at, damage.iter().copied().take(3));
            let shown = match (Hello::parse(&head), Answer::parse(&head)) {
                (Ok(hello), _) => hello.release,
                (_, Ok(Answer::Welcome(welcome))) => welcome.release + &welcome.targets.concat(),
                (_, Ok(Answer::Refusal { code, detail, .. })) => code + &detail,
                (Err(error), Err(_)) => error.to_string(),
            };
            prop_assert!(!shown.contains(char::is_control));
        }
    }

    #[test]
    fn records_do_not_depend_on_how_bytes_are_cut(
        bytes in prop::collection::vec(prop::sample::select(&[0, 0, 0, 0, 1, 3, 0x80, 0x82][..]), 0..200),
        piece in 1..9usize,
    ) {
        let bytewise = |record| match record {
            Record::Data(data) => data.chunks(1).map(Record::Data).collect(),
            other => vec![other],
        };
        let (mut decoder, mut in_pieces) = (Decoder::default(), Vec::new());
        for mut piece in bytes.chunks(piece) {
            in_pieces.extend(std::iter::from_fn(|| decoder.next(&mut piece)).flat_map(bytewise));
        }
        prop_assert_eq!(in_pieces, decode(&bytes).into_iter().flat_map(bytewise).collect::<Vec<_>>());
    }
}
