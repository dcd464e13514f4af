use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use super::*;

async fn socket_pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    (near, listener.accept().await.unwrap().0)
}

type Copying = JoinHandle<io::Result<(u64, u64)>>;

/// A client and a server with a copy between them, which sees sockets or, as on a link, one other stream.
async fn joined(sockets: bool) -> (TcpStream, TcpStream, Copying) {
    let ((client, a), (b, server)) = (socket_pair().await, socket_pair().await);
    let a = if sockets { Stream::Tcp(a) } else { Stream::Other(Box::new(a)) };
    (client, server, copy(a, Stream::Tcp(b)))
}

fn copy(a: Stream, b: Stream) -> Copying {
    tokio::spawn(async move {
        let traffic = Traffic::default();
        both_ways(a, b, &[&traffic]).await?;
        Ok((traffic.from_caller.into_inner(), traffic.to_caller.into_inner()))
    })
}

async fn rest_of(socket: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut rest = Vec::new();
    socket.read_to_end(&mut rest).await.map(|_| rest)
}

fn reset(socket: TcpStream) {
    socket.set_zero_linger().unwrap();
}

#[tokio::test]
async fn bulk_data_arrives_whole_and_the_reply_follows_a_half_close() {
    let mut sent = vec![0; 8 << 20];
    fastrand::Rng::with_seed(1).fill(&mut sent);
    for sockets in [true, false] {
        let (mut client, mut server, copying) = joined(sockets).await;
        let send = async {
            client.write_all(&sent).await.unwrap();
            client.shutdown().await.unwrap();
        };
        assert!(tokio::join!(send, rest_of(&mut server)).1.unwrap() == sent);
        server.write_all(b"thanks").await.unwrap();
        drop(server);
        assert_eq!(rest_of(&mut client).await.unwrap(), b"thanks");
        assert_eq!(copying.await.unwrap().unwrap(), (8 << 20, 6));
    }
}

#[tokio::test]
async fn a_reset_is_passed_on_as_a_reset() {
    for sockets in [true, false] {
        let (client, mut server, copying) = joined(sockets).await;
        reset(client);
        assert_eq!(rest_of(&mut server).await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
        assert!(copying.await.unwrap().is_err());
    }
}

#[tokio::test]
async fn a_reset_after_a_half_close_ends_the_copy() {
    let (mut client, mut server, copying) = joined(true).await;
    client.shutdown().await.unwrap();
    assert_eq!(rest_of(&mut server).await.unwrap(), b"");
    reset(client);
    assert!(copying.await.unwrap().is_err());
}

#[tokio::test]
async fn a_cancelled_copy_resets_both_ends() {
    let (mut client, mut server, copying) = joined(true).await;
    client.write_u8(1).await.unwrap();
    server.read_u8().await.unwrap();
    copying.abort();
    assert!(rest_of(&mut client).await.is_err() && rest_of(&mut server).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_stops_holds_the_sender_back() {
    let ((mut client, a), (b, _server)) = (tokio::io::duplex(1024), tokio::io::duplex(1024));
    copy(Stream::Other(Box::new(a)), Stream::Other(Box::new(b)));
    let too_much = client.write_all(&[0; 2 * CHUNK]);
    assert!(tokio::time::timeout(Duration::from_secs(60), too_much).await.is_err());
}

#[tokio::test]
async fn stalled_readers_neither_starve_others_nor_leak_their_bytes_to_them() {
    let mut stalled = Vec::new();
    for _ in 0..40 {
        let ((mut client, a), (b, server)) = (socket_pair().await, socket_pair().await);
        SockRef::from(&b).set_send_buffer_size(4096).unwrap();
        let copying = copy(Stream::Tcp(a), Stream::Tcp(b));
        client.write_all(&vec![0xff; 512 << 10]).await.unwrap();
        stalled.push((client, server, copying));
    }
    for _ in 0..2 {
        let (mut client, mut server, _copying) = joined(true).await;
        let send = async move { client.write_all(&vec![7; 2 << 20]).await.unwrap() };
        assert!(tokio::join!(send, rest_of(&mut server)).1.unwrap() == vec![7; 2 << 20]);
        stalled.drain(..).for_each(|(_, _, copying)| copying.abort());
    }
}

#[tokio::test]
async fn urgent_data_does_not_stall_or_cut_the_stream() {
    let (mut client, mut server, _copying) = joined(true).await;
    let send = async move {
        client.write_all(&vec![1; 2 * CHUNK]).await.unwrap();
        client.async_io(Interest::WRITABLE, || SockRef::from(&client).send_out_of_band(b"!")).await.unwrap();
        client.write_all(&vec![1; CHUNK]).await.unwrap();
    };
    assert_eq!(tokio::join!(send, rest_of(&mut server)).1.unwrap().len(), 3 * CHUNK);
}

#[tokio::test]
async fn replies_pass_while_a_transfer_is_held_back() {
    let (mut client, mut server, _copying) = joined(true).await;
    let (mut from_server, mut to_server) = client.split();
    let block = vec![7; 1 << 20];
    let send = async {
        for _ in 0..64 {
            to_server.write_all(&block).await.unwrap();
        }
    };
    // The server reads on only when the client has heard that it may, so the sender is always ahead.
    let receive = async {
        let mut received = block.clone();
        for number in 0..64 {
            server.write_u8(number).await.unwrap();
            assert_eq!(from_server.read_u8().await.unwrap(), number);
            server.read_exact(&mut received).await.unwrap();
            assert!(received == block);
        }
    };
    tokio::join!(send, receive);
}

#[tokio::test]
async fn an_unwatched_socket_misses_nothing() {
    let (mut peer, socket) = socket_pair().await;
    let socket = Socket::new(socket);
    socket.unwatch();
    peer.write_u8(1).await.unwrap();
    assert_eq!(socket.watched().unwrap().peek(&mut [0]).await.unwrap(), 1);

    let in_use = socket.watched().unwrap();
    socket.unwatch();
    assert!(std::sync::Arc::ptr_eq(&in_use, &socket.watched().unwrap()));
}

#[tokio::test]
async fn a_whole_answer_waits_for_its_reader_even_if_the_sender_is_reset_afterwards() {
    let ((mut client, a), (b, mut server)) = (socket_pair().await, socket_pair().await);
    SockRef::from(&client).set_recv_buffer_size(64 << 10).unwrap();
    SockRef::from(&a).set_send_buffer_size(1 << 20).unwrap();
    let (answer, traffic) = (vec![7; 200 << 10], Traffic::default());
    let counts = [&traffic];
    let read_late = async {
        server.write_all(&answer).await.unwrap();
        server.shutdown().await.unwrap();
        while traffic.to_caller.load(Relaxed) < answer.len() as u64 {
            tokio::task::yield_now().await;
        }
        reset(server);
        // The copy sees the reset at its next turn.
        tokio::task::yield_now().await;
        rest_of(&mut client).await.unwrap()
    };
    assert!(tokio::join!(both_ways(Stream::Tcp(a), Stream::Tcp(b), &counts), read_late).1 == answer);
}
