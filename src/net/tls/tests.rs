use futures_util::FutureExt;
use rustls::version::{TLS12, TLS13};
use rustls::{RootCertStore, SupportedProtocolVersion};
use tokio::io::{AsyncReadExt, duplex};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::*;
use crate::net::Io;

type Configs = (Arc<ServerConfig>, Arc<ClientConfig>);

/// A small `fragment` spreads each handshake message over several records.
fn configs(version: &'static SupportedProtocolVersion, fragment: Option<usize>) -> Configs {
    let issued = rcgen::generate_simple_self_signed(["peer.test".to_owned()]).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(issued.cert.der().clone()).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut server = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[version])
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![issued.cert.der().clone()], issued.signing_key.into())
        .unwrap();
    let mut client = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    (server.max_fragment_size, client.max_fragment_size) = (fragment, fragment);
    // In a narrow pipe the server's handshake would wait for the client to read them.
    server.send_tls13_tickets = 0;
    (server.into(), client.into())
}

fn name() -> ServerName<'static> {
    "peer.test".try_into().unwrap()
}

fn stream(io: impl Io + 'static) -> Stream {
    Stream::Other(Box::new(io))
}

/// Ours and tokio-rustls's, through a pipe that holds `width` bytes.
async fn pair((server, client): Configs, we_serve: bool, width: usize) -> (Tls, TlsStream<impl Io>) {
    let (near, far) = duplex(width);
    if we_serve {
        let both = tokio::try_join!(
            Tls::accept(server, stream(near)),
            TlsConnector::from(client).connect(name(), far)
        );
        both.map(|(ours, theirs)| (ours, theirs.into())).unwrap()
    } else {
        let both = tokio::try_join!(
            Tls::connect(client, name(), stream(near)),
            TlsAcceptor::from(server).accept(far)
        );
        both.map(|(ours, theirs)| (ours, theirs.into())).unwrap()
    }
}

async fn pass(data: &[u8], from: &mut impl Io, to: &mut impl Io) {
    let mut received = vec![0; data.len()];
    let sending = async { from.write_all(data).await.and(from.flush().await) };
    tokio::try_join!(sending, to.read_exact(&mut received)).unwrap();
    assert!(received == data);
}

#[tokio::test]
async fn data_crosses_whole_however_it_is_cut_and_leaves_no_buffer() {
    let data: Vec<u8> = (0..70_000_u32).map(|n| (n % 251) as u8).collect();
    for (version, we_serve) in [(&TLS12, true), (&TLS12, false), (&TLS13, true), (&TLS13, false)] {
        for (fragment, width) in [(None, 1 << 20), (None, 4099), (Some(32), 1000), (Some(100), 7)] {
            let (mut ours, mut theirs) = pair(configs(version, fragment), we_serve, width).await;
            pass(&data, &mut ours, &mut theirs).await;
            pass(&data, &mut theirs, &mut ours).await;
            assert_eq!(
                ours.records.output.capacity() + ours.unread.capacity() + ours.records.unfinished_len(),
                0
            );

            let (shut, read) = tokio::join!(ours.shutdown(), theirs.read_u8());
            assert!(shut.is_ok() && read.is_err());
            assert_eq!(theirs.read(&mut [0]).await.unwrap(), 0);
        }
    }
}

#[tokio::test]
async fn close_notify_is_an_end_and_a_cut_is_an_error() {
    let (mut ours, mut theirs) = pair(configs(&TLS13, None), true, 1 << 16).await;
    theirs.write_all(b"last").await.unwrap();
    theirs.shutdown().await.unwrap();
    let mut text = String::new();
    ours.read_to_string(&mut text).await.unwrap();
    assert_eq!(text, "last");
    pass(b"still heard", &mut ours, &mut theirs).await;

    let (mut ours, theirs) = pair(configs(&TLS13, None), true, 1 << 16).await;
    drop(theirs);
    assert_eq!(ours.read(&mut [0]).await.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
}

#[tokio::test]
async fn the_peer_may_change_keys() {
    let (mut ours, TlsStream::Client(mut theirs)) = pair(configs(&TLS13, None), true, 1 << 16).await else {
        panic!("not a client");
    };
    for _ in 0..3 {
        theirs.get_mut().1.refresh_traffic_keys().unwrap();
        pass(b"forth", &mut theirs, &mut ours).await;
        pass(b"back", &mut ours, &mut theirs).await;
    }
}

#[tokio::test]
async fn an_untrusted_server_is_refused_and_told() {
    let ((server, _), (_, client)) = (configs(&TLS13, None), configs(&TLS13, None));
    let (near, far) = duplex(1 << 16);
    let (client, server) =
        tokio::join!(Tls::connect(client, name(), stream(near)), Tls::accept(server, stream(far)));
    let cause = |outcome: io::Result<Tls>| outcome.err().unwrap().downcast::<rustls::Error>().unwrap();
    assert!(matches!(cause(client), rustls::Error::InvalidCertificate(_)));
    assert!(matches!(cause(server), rustls::Error::AlertReceived(_)));
}

#[tokio::test]
async fn a_handshake_message_cannot_grow_without_bound() {
    let (near, mut far) = duplex(1 << 20);
    // A hello of 60,000 bytes, one to a record.
    far.write_all(&[22, 3, 1, 0, 4, 1, 0, 0xea, 0x60]).await.unwrap();
    far.write_all(&[22, 3, 1, 0, 1, 0].repeat(20_000)).await.unwrap();
    let error = Tls::accept(configs(&TLS13, None).0, stream(near)).await.err().unwrap();
    assert_eq!(error.kind(), io::ErrorKind::InvalidData);
}

#[tokio::test]
async fn a_forged_record_fails_for_good() {
    let (mut ours, mut theirs) = pair(configs(&TLS13, None), false, 1 << 16).await;
    theirs.get_mut().0.write_all(&[&[23, 3, 3, 0, 40][..], &[0; 40]].concat()).await.unwrap();
    assert_eq!(ours.read(&mut [0]).await.unwrap_err().kind(), io::ErrorKind::InvalidData);
    assert!(ours.write_all(b"more").now_or_never().unwrap().is_err());
    assert!(theirs.read(&mut [0]).await.unwrap_err().to_string().contains("BadRecordMac"));
}

#[test]
fn a_damaged_handshake_never_panics_or_yields_data() {
    let mut random = fastrand::Rng::with_seed(1);
    for (version, fragment) in [(&TLS12, None), (&TLS13, None), (&TLS12, Some(64)), (&TLS13, Some(64))] {
        let (server, client) = configs(version, fragment);
        let mut failures = 0;
        for _ in 0..200 {
            let mut ends =
                [Records::client(client.clone(), name()).unwrap(), Records::server(server.clone()).unwrap()];
            let damaged_turn = random.usize(..3);
            for turn in 0..6 {
                let mut flight = std::mem::take(&mut ends[turn % 2].output);
                if turn == damaged_turn {
                    let at = random.usize(..flight.len());
                    flight[at] ^= random.u8(1..);
                }
                let end = &mut ends[1 - turn % 2];
                for piece in flight.chunks(random.usize(1..200)) {
                    let mut input = [&vec![0; end.unfinished_len()], piece].concat();
                    failures += usize::from(end.decrypt(&mut input, &mut |_| panic!("data")).is_err());
                }
            }
        }
        assert!(failures > 100);
    }
}

#[tokio::test]
async fn tls_runs_inside_tls() {
    let (server, client) = configs(&TLS13, None);
    let (near, far) = pair((server.clone(), client.clone()), true, 4099).await;
    let inner =
        tokio::try_join!(Tls::accept(server, stream(near)), Tls::connect(client, name(), stream(far)));
    let (mut near, mut far) = inner.unwrap();
    let data: Vec<u8> = (0..200_000_u32).map(|n| (n % 251) as u8).collect();
    pass(&data, &mut near, &mut far).await;
    pass(&data, &mut far, &mut near).await;
}

#[tokio::test(start_paused = true)]
async fn what_is_sent_does_not_stay_in_the_inner_streams_buffer() {
    let ((server, client), (near, far)) = (configs(&TLS13, None), duplex(1 << 16));
    let near = stream(tokio::io::BufWriter::new(near));
    let (mut near, mut far) =
        tokio::try_join!(Tls::accept(server, near), Tls::connect(client, name(), stream(far))).unwrap();
    poll_fn(|cx| near.poll_send(cx, b"x")).await.unwrap();
    let read = tokio::time::timeout(std::time::Duration::from_secs(1), far.read_u8()).await;
    assert_eq!(read.unwrap().unwrap(), b'x');
}
